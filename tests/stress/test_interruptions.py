"""Ctrl-C comes at random moments.

It may leak, in doubt. It must not hang, corrupt, warn, or turn into another error.
"""

import gc
import random
import signal
import sys
import time
import warnings
from itertools import pairwise

import numpy as np
import pytest

import rawcuda
from tests.graphs.conftest import adder, integer
from tests.stress.workout import MIB, each_workout, like_a_gpu, workout
from tests.support import AT_FULL_SIZE, in_child, only_cpu, only_linux

pytestmark = only_linux


def interrupt(program, times):
    """Run a program again and again, until Ctrl-C has ended it that many times. Then run it once more."""
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", ResourceWarning)  # Ctrl-C can land between any open() and its `with`.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    # Python can only print a Ctrl-C that lands in a weak reference's callback.
    sys.unraisablehook = lambda problem: problem.exc_type is KeyboardInterrupt or print(problem)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    program()
    chance, usual_seconds = random.Random(0), 60  # This stands until a run has been timed.
    while times:
        start = time.perf_counter()
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 1.2 * usual_seconds))
            program()
            signal.setitimer(signal.ITIMER_REAL, 0)
            usual_seconds = time.perf_counter() - start
        except KeyboardInterrupt:
            times -= 1
        gc.collect(1)
    program()
    print("survived")


def survives(runner, subject, times):
    """Return whether `runner(subject, times)` succeeds in a child. Below full size, `times` is an eighth."""
    imports = [f"from {each.__module__} import {each.__name__}\n" for each in (runner, subject)]
    call = f"{runner.__name__}({subject.__name__}, {times if AT_FULL_SIZE else times // 8})"
    return in_child("".join([*imports, call]), timeout=600) == "survived\n"


def interrupt_workout(program, times):
    driver = like_a_gpu(rawcuda.raw.load())

    def in_new_context():
        with rawcuda.Context(driver=driver) as ctx:
            program(ctx)

    with rawcuda.Context(driver=driver):  # The driver's context, and all that rawcuda knows of it, lasts.
        interrupt(in_new_context, times)


@each_workout
def test_a_workout(cu, on_gpu, program):
    if on_gpu and program is not workout:
        pytest.skip("a GPU would take minutes over all the workouts")
    assert survives(interrupt_workout, program, 120)


# Each of these four makes some objects, and returns a step that uses them and checks the result.


def large_copies(ctx):
    large = np.arange(5_000_000)
    target = ctx.upload(large)

    def step():
        target.write(content := target.download())
        assert np.array_equal(content, large)

    return step


def one_pool(ctx):
    pool, chance, live = ctx.create_pool(keep_bytes=MIB), random.Random(0), {}

    def step():
        for _ in range(20):
            live[chance.randrange(30)] = pool.alloc(int(2 ** chance.uniform(0, 22)), np.uint8)
        if chance.random() < 0.1:
            chance.choice([pool.trim, ctx.synchronize])()
        spans = sorted((buffer.address, buffer.address + buffer.nbytes) for buffer in live.values())
        assert all(end <= start for (_, end), (start, _) in pairwise(spans))
        buffer = chance.choice(list(live.values()))
        buffer[-1:].fill(1)
        assert ctx.lookup(buffer.address + buffer.nbytes - 1).address == buffer.address

    return step


def one_reservation(ctx):
    cache, chance, live = ctx.reserve((6, MIB // 2), np.int32), random.Random(0), {}
    cache.resize(1)[0, :1].fill(7)

    def step():
        live[chance.randrange(2)] = cache.resize(chance.randint(1, 6))
        if chance.random() < 0.3:
            ctx.synchronize()
        for rows in live.values():
            rows[-1, -1:].fill(1)
            assert rows[0, :1].download() == 7

    return step


def one_graph(ctx):
    add, chance, first = adder(ctx), random.Random(0), integer(ctx, 0)
    with ctx.capture() as graph:
        add(first, 1)

    def step():
        graph.launch()  # The graph has kept its argument alive, whichever update came last.
        x, amount = integer(ctx, 0), chance.randrange(100)
        graph.launches[0].update(x, 1, block=1)
        graph.launches[0].update_argument(1, amount)
        graph.launch()
        assert x.download() == amount

    return step


def interrupt_steps(prepare, times):
    interrupt(prepare(rawcuda.Context(driver=like_a_gpu(rawcuda.raw.load()))), times)


def test_a_large_copy(cu):
    assert survives(interrupt_steps, large_copies, 40)


@only_cpu
@pytest.mark.parametrize("prepare", [one_pool, one_reservation, one_graph])
def test_an_object_that_outlives_every_interruption(cu, prepare):
    assert survives(interrupt_steps, prepare, 1000)
