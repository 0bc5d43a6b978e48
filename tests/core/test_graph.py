import gc
import weakref
from contextlib import suppress

import numpy as np
import pytest

import rawcuda
from rawcuda.trees import Pointer, Struct
from tests.support import ROOT, in_thread, is_allocated, load, once, refused


@pytest.fixture
def scale(ctx):
    return ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"]


@pytest.fixture
def x(ctx):
    return ctx.upload(np.float32([1, 2]))


def test_work_is_recorded_not_run_and_then_replayed(ctx, scale, x):
    double, y, calls = scale.prepare(grid=1, block=2), ctx.alloc(2, np.float32), []
    source, out = ctx.pinned(2, np.float32), ctx.pinned(2, np.float32)
    with ctx.capture() as graph:
        y.write_async(source)
        x.copy_from(y)
        double(x, 2, 2)
        scale.launch(x, 5, 1, elements=1, stream=graph.stream)
        x[1:].fill(7)
        x.download_async(out)
        ctx.stream.call(lambda: calls.append(out.tolist()))
    assert (x.download().tolist(), calls, repr(graph), graph.stream.closed) == (
        [1, 2],
        [],
        "<Graph of 2 kernels>",
        True,
    )
    for value in (1, 3):
        source[:] = value
        graph.launch()
        ctx.synchronize()
    assert calls == [[10, 7], [30, 7]]
    double(x, 2, 2)
    assert x.download().tolist() == [60, 14]


def test_arguments_are_updated_and_checked(ctx, scale, x, latch):
    y = ctx.upload(np.float32([1, 1]))
    with ctx.capture() as graph:
        once(scale, x, 2, 1)
        once(scale, x, 3, 2, block=2)
    latch.hold()
    graph.launch()
    graph.launches[1].update(y, 10, 2)
    graph.launch()
    latch.open()
    assert (x.download().tolist(), y.download().tolist()) == ([12, 6], [10, 10])
    with refused(rawcuda.ArgumentError, "argument 1 (float*) takes float32 data"):
        graph.launches[0].update(y.view(np.int32), 1, 1)
    with refused(rawcuda.ArgumentError, "takes 3 arguments, got 1"):
        graph.launches[0].update(y)


class Span(Struct):
    data: Pointer[np.float32]
    count: np.int32


def test_it_keeps_alive_what_it_uses_and_no_more(ctx):
    buffers = [ctx.upload(np.float32([1])) for _ in range(3)]
    addresses, array = [buffer.address for buffer in buffers], ctx.pinned(1, np.float32)
    watched, structures, vector = (
        weakref.ref(array),
        load(ctx, "structures"),
        ctx.load(ROOT / "ptx/vector.ptx"),
    )
    with ctx.capture() as graph:
        once(vector.kernels["scale"], buffers[0], 2, 1)
        once(structures.kernels["scale_span"], Span(buffers[1], 1), 3)
        buffers[2].download_async(array)
    del buffers, array, structures, vector
    gc.collect()
    graph.launch()
    ctx.synchronize()
    assert [ctx.lookup(address).download()[0] for address in addresses] == [2, 3, 1]
    assert watched()[0] == 1
    graph.launches[0].update(None, 0, 0)
    ctx.synchronize()
    assert list(map(is_allocated, addresses)) == [False, True, True]
    graph.close()
    assert (any(map(is_allocated, addresses)), watched()) == (False, None)


def test_a_closed_buffer_stops_it_until_that_is_replaced(ctx, scale, x):
    with ctx.capture() as graph:
        once(scale, x, 2, 1)
    x.close()
    with refused(rawcuda.ClosedError, "the graph cannot be launched: a buffer (float32[2]) was closed"):
        graph.launch()
    graph.launches[0].update(y := ctx.upload(np.float32([4])), 2, 1)
    graph.launch()
    assert y.download() == 8


def test_other_threads_go_on(ctx, scale, x):
    double = scale.prepare(grid=1, block=2)

    def elsewhere():
        own = ctx.upload(np.float32([5]))
        double(own, 2, 1)
        ctx.alloc(3, np.int8).close()
        ctx.synchronize()
        with ctx.capture() as theirs:
            double(own, 3, 1)
        theirs.launch()
        return own.download()

    with ctx.capture() as graph:
        double(x, 2, 2)
        assert in_thread(elsewhere) == 30
        double(x, 2, 2)
    graph.launch()
    assert (len(graph.launches), x.download().tolist()) == (2, [4, 8])


def test_streams_fork_and_join(ctx, scale, x):
    side = ctx.create_stream(non_blocking=True)
    on_the_side = scale.prepare(grid=1, block=1, stream=side)
    with ctx.capture() as graph:
        side.wait(ctx.stream)
        on_the_side(x[1:], 10, 1)
        once(scale, x, 3, 1)
        ctx.stream.wait(side)
    graph.launch(stream=side)
    graph.launches[0].update(x[1:], 2, 1)
    graph.launch(stream=side)
    assert x.download().tolist() == [9, 40]
    with (
        refused(rawcuda.CudaError, "A stream that joined the capture must be waited for in it"),
        ctx.capture(),
    ):
        side.wait(ctx.stream)
        on_the_side(x, 0, 1)
    on_the_side(x, 2, 1)
    assert x.download().tolist() == [18, 40]


MISTAKES = {
    "wait for the device": lambda ctx, x: x.download(),
    "wait for the device;": lambda ctx, x: ctx.stream.synchronize(),
    "allocate": lambda ctx, x: ctx.alloc(1, np.int8),
    "ask how far the device is": lambda ctx, x: ctx.stream.is_done(),
    "hold another capture": lambda ctx, x: ctx.capture().__enter__(),
}


def test_waits_for_events_and_uploads_are_refused_too(ctx):
    event, pool = ctx.stream.record(), ctx.create_pool()
    with ctx.capture():
        for mistake in (
            event.is_done,
            event.synchronize,
            lambda: event.milliseconds_since(event),
            lambda: pool.upload(np.int8([1])),
        ):
            with refused(rawcuda.CudaError, "a capture only records work"):
                mistake()


@pytest.mark.parametrize("what", MISTAKES)
def test_what_cannot_be_recorded_is_refused_and_spoils_nothing(ctx, scale, x, what):
    with ctx.capture() as graph:
        with refused(rawcuda.CudaError, f"a capture only records work, so it cannot {what}"):
            MISTAKES[what](ctx, x)
        with refused(rawcuda.ArgumentError, "still being captured"):
            graph.launch()
        once(scale, x, 2, 1)
    graph.launch()
    assert x.download().tolist() == [2, 2]


@pytest.mark.parametrize("trouble", ["an exception", "a raw wait"])
def test_a_failed_capture_leaves_the_context_usable(cu, ctx, scale, x, trouble):
    with (
        suppress(ZeroDivisionError if trouble == "an exception" else rawcuda.CudaError),
        ctx.capture() as graph,
    ):
        once(scale, x, 0, 1)
        1 / 0 if trouble == "an exception" else cu.unchecked.cuStreamSynchronize(graph.stream.handle)
    once(scale, x, 3, 1)
    assert (graph.closed, x.download().tolist()) == (True, [3, 2])


def test_debug_mode_checks_a_graphs_kernels(debugged):
    x, store = debugged.alloc(1, np.int32), load(debugged, "mistakes").kernels["store"]
    with debugged.capture() as graph:
        once(store, x, 1)
    with refused(rawcuda.KernelError, "kernel store, block (0, 0, 0), thread (0, 0, 0): the 4-byte write"):
        graph.launch()
