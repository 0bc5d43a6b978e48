"""Updates of a graph's kernel launches."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rawcuda
from tests.core.stand_ins import ByInterface
from tests.graphs.conftest import integer
from tests.support import in_thread, is_allocated, load, once, refused


def test_the_size_changes_with_or_without_the_arguments(either):
    kernel, x = load(either, "graphs").kernels["add"], either.zeros(6, np.int32)
    with either.capture() as graph:
        once(kernel, x, 1)
    [launch] = graph.launches
    for change, expected in [
        (lambda: launch.update(grid=2), [1, 1, 0, 0, 0, 0]),
        (lambda: launch.update(block=[3]), [1] * 6),
        (lambda: launch.update(x[2:], 5, grid=(1, 1)), [0, 0, 5, 5, 5, 0]),
        (lambda: launch.update_argument(-1, 7), [0, 0, 7, 7, 7, 0]),
        (lambda: launch.update_argument(np.int8(0), x), [7, 7, 7, 0, 0, 0]),
    ]:
        x.fill(0)
        change()
        graph.launch()
        assert x.download().tolist() == expected
    assert (launch.grid, launch.block) == ((1, 1, 1), (3, 1, 1))


def test_a_refused_update_changes_nothing(ctx, add, x):
    other = integer(ctx, 0)
    with ctx.capture() as graph:
        add(x, 1)
        with refused(ValueError, "still being captured"):
            graph.launches[0].update(other, 2)
    [launch] = graph.launches
    for mistake, kind, message in [
        (lambda: launch.update(other, 2**31), ValueError, "argument 2 (int)"),
        (lambda: launch.update(other, 2, block=4096), ValueError, "block.x takes 1 to 1024"),
        (lambda: launch.update(other, 2.5, grid=9), TypeError, "argument 2 (int)"),
        (lambda: launch.update(grid=0), ValueError, "grid.x takes 1 to"),
        (lambda: launch.update(), TypeError, "takes 2 arguments, got 0"),
        (lambda: launch.update_argument(0, other.view(np.float32)), TypeError, "takes int32 data"),
        (lambda: launch.update_argument(1, other), TypeError, "argument 2 (int)"),
        (lambda: launch.update_argument(2, 1), IndexError, "has 2 arguments, so none has index 2"),
        (lambda: launch.update_argument("x", 1), TypeError, "index is an integer"),
        (lambda: launch.update_argument(np.arange(2), 1), TypeError, "index is an integer"),
    ]:
        with refused(kind, message):
            mistake()
    graph.launch()
    assert (x.download(), other.download()) == (1, 0)
    graph.close()
    with refused(rawcuda.ClosedError, "a graph was closed"):
        launch.update_argument(1, 1)


@settings(max_examples=25)
@given(
    index=st.integers(1, 4),
    value=st.sampled_from(
        [0, 1, 2, -3, 2**63, 1.5, 1e39, True, None, "1", np.float32(2), np.int64(4), (1, 2)]
    ),
)
def test_an_update_takes_exactly_what_a_launch_takes(ctx, index, value):
    kernel, out = load(ctx, "graphs").kernels["mixed"], ctx.zeros(1, np.float64)
    arguments = [out, 0.5, False, 100, (8, 16)]
    with ctx.capture() as graph:
        once(kernel, *arguments)
        once(kernel, *arguments)
    arguments[index] = value

    def outcome(change, run):
        try:
            change()
        except rawcuda.ArgumentError as error:
            return str(error)
        run()
        return out.download()[0]

    expected = outcome(lambda: once(kernel, *arguments), ctx.synchronize)
    assert outcome(lambda: graph.launches[1].update_argument(index, value), graph.launch) == expected
    assert outcome(lambda: graph.launches[1].update(*arguments), graph.launch) == expected


def test_a_buffer_lives_until_its_last_argument_is_replaced(ctx, add, x):
    buffer = integer(ctx, 0)
    address = buffer.address
    with ctx.capture() as graph:
        add(buffer, 1)
        add(x, 1)
    graph.launches[1].update(buffer, 1)
    del buffer
    alive = []
    for launch in graph.launches:
        launch.update_argument(1, 3)
        launch.update_argument(0, x)
        gc.collect()
        ctx.synchronize()
        alive.append(is_allocated(address))
    assert alive == [True, False]


def test_another_librarys_array_lives_until_its_launches_are_done(ctx, latch):
    arrays = [ByInterface(integer(ctx, value)) for value in range(3)]
    watched, out = list(map(weakref.ref, arrays)), arrays[0].buffer

    def alive():
        return [each() is not None for each in watched]

    with ctx.capture() as graph:
        once(latch.kernels["copy"], arrays[0], arrays[1])
    latch.hold()
    graph.launch()
    graph.launches[0].update_argument(1, arrays[2])
    del arrays
    graph.launch()
    assert alive() == [True, True, True]
    latch.open()
    ctx.synchronize()
    assert (alive(), out.download()) == ([True, False, True], 2)
    graph.launches[0].update(out, out)
    ctx.synchronize()
    assert alive() == [False] * 3


def test_a_buffer_that_came_with_an_update_stops_the_graph_when_closed(ctx, add, x):
    with ctx.capture() as graph:
        add(x, 1)
    graph.launches[0].update_argument(0, other := integer(ctx, 0))
    other.close()
    with refused(rawcuda.ClosedError, "the graph cannot be launched"):
        graph.launch()
    with refused(rawcuda.ClosedError, "argument 1 (int*) is unusable"):
        graph.launches[0].update_argument(0, other)
    graph.launches[0].update_argument(0, x)
    in_thread(graph.launch)
    assert x.download() == 1


def test_the_driver_is_never_given_a_kernel_that_was_unloaded(ctx, x):
    with load(ctx, "graphs") as module:
        with ctx.capture() as graph:
            once(module.kernels["add"], x, 1)
        graph.launches[0].update(x, 2)
    for use in (graph.launch, lambda: graph.handle, lambda: rawcuda.diagram(graph)):
        with refused(rawcuda.ClosedError, "graphs.ptx was closed"):
            use()


@pytest.mark.parametrize("handle_first", [False, True])
def test_a_raw_launch_sees_updates(cu, ctx, add, x, handle_first):
    with ctx.capture() as graph:
        add(x, 1)
    handle = handle_first and graph.handle
    in_thread(lambda: graph.launches[0].update(x, 5))
    with ctx.activate():
        cu.cuGraphLaunch(handle or graph.handle, ctx.stream.handle)
    assert x.download() == 5


def test_the_driver_hears_only_of_what_changed(spy):
    with rawcuda.Context.create(driver=spy) as ctx:
        kernel, x = load(ctx, "graphs").kernels["add"], integer(ctx, 0)
        with ctx.capture() as graph:
            for _ in range(20):
                once(kernel, x, 1)
        graph.launches[3].update(x, 2)
        graph.launches[3].update_argument(1, 3)
        graph.launch()
        graph.launch()
        assert (spy.calls.count("cuGraphExecKernelNodeSetParams"), x.download()) == (1, 44)
