"""No operation on one item costs work in proportion to all items.

Work is counted in function calls, which do not depend on the machine. The growth benchmark measures time.
"""

import itertools
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.core.lifetime import synchronize
from rawcuda.cpu import CpuDriver
from tests.core.stand_ins import ByInterface
from tests.support import HEADER, ROOT, once

CASES = {}


def case(prepare):
    """Register a function that takes a context and a count, and returns work on that many items."""
    CASES[prepare.__name__] = prepare
    return prepare


def calls_outside_the_driver(work):
    calls = itertools.count()

    def count(frame, event, _argument):
        if event in ("call", "c_call") and not frame.f_globals.get("__name__", "").startswith("rawcuda.cpu"):
            next(calls)

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls)


@case
def repointing_globals(ctx, count):
    text = HEADER + "".join(f".visible .global .align 8 .u64 g{i};\n" for i in range(count))
    pointers = list(ctx.load(text.encode()).globals.values())

    def work():
        for pointer in pointers:
            pointer.point_to(ctx.alloc(4, np.float32))

    work()
    return work


@case
def allocating_from_a_pool_that_keeps_nothing(ctx, count):
    pool = ctx.create_pool(keep_bytes=0)
    return lambda: [pool.alloc(i + 1, np.uint8) for i in range(count)]


@case
def freeing_to_a_pool_that_keeps_nothing(ctx, count):
    pool = ctx.create_pool(keep_bytes=0)
    buffers = [pool.alloc(512 * i + 1, np.uint8) for i in range(count)]
    return lambda: [buffer.close() for buffer in buffers]


@case
def making_using_and_closing_streams(ctx, count):
    x = ctx.alloc(1, np.int32)

    def work():
        streams = [ctx.create_stream() for _ in range(count)]
        for stream in streams:
            x.fill(1, stream=stream)
        for stream in streams:
            x.download()
            stream.close()

    return work


@case
def updating_the_launches_of_a_graph(ctx, count):
    scale, x = ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"], ctx.alloc(1, np.float32)
    with ctx.capture() as graph:
        for _ in range(count):
            once(scale, x, 1, 1)
    return lambda: [graph.launches[i].update(x, 2, 1) for i in range(count)]


@case
def importing_finding_and_closing_arrays(ctx, count):
    memory = ctx.alloc(count, np.int32)

    def work():
        buffers = [ctx.as_buffer(ByInterface(memory[i:][:1])) for i in range(count)]
        for buffer in buffers:
            ctx.lookup(buffer.address)
            buffer.close()

    return work


@case
def waiting_for_a_stream_while_frees_are_queued(ctx, count):
    [ctx.alloc(1, np.int8) for _ in range(count)]
    return lambda: [ctx.stream.synchronize() for _ in range(count)]


@case
def asking_for_resident_names(ctx, count):
    ctx.resident.update(dict.fromkeys(map(str, range(count)), ctx.alloc(1, np.int8)))
    return lambda: [(f"absent {i}" in ctx.resident, ctx.resident[str(i)]) for i in range(count)]


@case
def growing_a_reservation_and_keeping_each_buffer(ctx, count):
    cache = ctx.reserve((count, 1 << 20), np.int8)
    return lambda: [ctx.lookup(rows.address) for rows in [cache.resize(i + 1) for i in range(count)]]


@case
def shrinking_a_reservation_under_its_buffers(ctx, count):
    cache = ctx.reserve((count, 1 << 20), np.int8)
    buffers = [cache.resize(i + 1) for i in range(count)]

    def work():
        for rows in reversed(range(count)):
            cache.resize(rows)
            buffers.pop().close()

    return work


@case
def looking_up_the_buffers_that_a_reservation_has_shrunk_under(ctx, count):
    cache = ctx.reserve((count, 1024), np.int8)
    buffers = [cache.resize(i + 1) for i in range(count)]
    cache.resize(0)
    return lambda: [ctx.lookup(rows[-1].address) for rows in buffers]


@case
def making_and_closing_textures_over_one_buffer(ctx, count):
    x = ctx.alloc(4, np.float32)
    return lambda: [texture.close() for texture in [ctx.texture(x) for _ in range(count)]]


@case
def copying_a_batch(ctx, count):
    targets, sources = (list(ctx.alloc((count, 2), np.int8)) for _ in range(2))
    return lambda: ctx.copy_batch(targets, sources)


@case
def capturing_conditions_with_temporaries(ctx, count):
    pool, flag = ctx.create_pool(), ctx.zeros(1, np.int32)

    def work():
        with ctx.capture() as graph:
            for _ in range(count):
                with graph.if_(flag):
                    pool.alloc(1, np.int32).fill(1)

    return work


@case
def replacing_an_argument_before_each_launch_of_a_graph(ctx, count):
    scale, x = ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"], ctx.alloc(1, np.float32)
    with ctx.capture() as graph:
        once(scale, x, 1, 1)
    buffers = [ctx.alloc(1, np.float32) for _ in range(count)]
    return lambda: [(graph.launches[0].update_argument(0, each), graph.launch()) for each in buffers]


@case
def recording_and_waiting_for_events(ctx, count):
    side = ctx.create_stream()
    return lambda: [side.wait(event) for event in [ctx.stream.record() for _ in range(count)]]


@pytest.mark.parametrize("prepare", CASES.values(), ids=CASES)
def test_ten_times_the_items_take_about_ten_times_the_calls(prepare):
    def calls(count):
        with rawcuda.Context(driver=CpuDriver()) as ctx:
            return calls_outside_the_driver(prepare(ctx, count))

    assert calls(300) < 15 * calls(30)


def test_repointing_a_table_of_pointers_does_not_read_it_each_time(spy):
    count = 2048
    with rawcuda.Context(driver=spy) as ctx:
        table = ctx.load(f"{HEADER}.visible .global .align 8 .u64 table[{count}];".encode()).globals["table"]
        shared = ctx.alloc(1, np.int8)
        for index in range(count):
            table.point_to(shared, offset=8 * index)
        spy.calls.clear()
        for _ in range(40):
            table.point_to(ctx.alloc(1, np.int8), offset=0)
        assert 0 < sum(call.startswith("cuMemcpyDtoH") for call in spy.calls) <= 10


def test_a_wait_for_many_streams_does_not_sleep_for_each(monkeypatch):
    now, sleeps = [0.0], []

    def tick():
        now[0] += 0.0005
        return now[0]

    monkeypatch.setattr(synchronize, "time", SimpleNamespace(monotonic=tick, sleep=sleeps.append))
    answers = itertools.cycle([False, True])
    monkeypatch.setattr(synchronize, "is_done", lambda *_: next(answers))
    synchronize.poll_until_done(None, "cuEventQuery", range(100), timeout=None)
    assert now[0] > 0.05
    assert sleeps == []


def test_queuing_a_copy_does_not_ask_about_every_busy_stream(spy):
    with rawcuda.Context(driver=spy) as ctx:
        x, streams = ctx.alloc(1, np.int32), [ctx.create_stream() for _ in range(100)]
        arrays = [np.zeros(1, np.int32) for _ in streams]
        watched = [weakref.ref(array) for array in arrays]
        spy.hooks["cuEventQuery"] = lambda: raw.CUDA_ERROR_NOT_READY
        for stream in streams:
            x.write_async(arrays.pop(), stream=stream)
        del spy.hooks["cuEventQuery"]
        assert spy.calls.count("cuEventQuery") < 10 * len(streams)
        with ctx.activate():
            raw.load(spy).cuCtxSynchronize()
        for _ in range(20):
            x.fill(0)
        assert [reference for reference in watched if reference() is not None] == []


def test_a_long_chain_of_borrowed_buffers_is_closed_without_recursion():
    with rawcuda.Context(driver=CpuDriver()) as ctx:
        first = last = ctx.alloc(1, np.int8)
        for _ in range(sys.getrecursionlimit() + 200):
            last = ctx.admit(last)
        first.close()
        with pytest.raises(rawcuda.ClosedError):
            last.download()
