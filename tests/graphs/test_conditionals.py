"""Conditions and loops that the device decides."""

from contextlib import ExitStack, suppress

import numpy as np
import pytest

import rawcuda
from tests.graphs.conftest import adder, integer
from tests.support import in_thread, load, once, refused


def test_the_device_reads_the_flag_at_each_launch(either):
    add, x, flag = adder(either), integer(either, 0), integer(either, 0)
    with either.capture() as graph:
        with graph.if_(flag):
            add(x, 10)
        add(x, 1)
    seen = []
    for value in (0, 5, 0, -1):
        flag.write([value])
        graph.launch()
        seen.append(x.download()[0])
    assert (seen, len(graph.launches)) == ([1, 12, 13, 24], 2)


@pytest.mark.parametrize("rounds", [0, 1, 7])
def test_loops_and_conditions_nest(either, rounds):
    add = adder(either)
    x, outer, inner = (integer(either, value) for value in (0, rounds, 0))
    with either.capture() as graph:
        with graph.while_(outer):
            add(outer, -1)
            inner.copy_from(outer)
            with graph.while_(inner):
                add(inner, -1)
                add(x, 1)
            with graph.if_(outer):
                add(x, 100)
            with graph.if_(outer):
                pass
        add(x, 10_000)
    graph.launch()
    assert x.download() == 10_000 + sum(range(rounds)) + 100 * max(rounds - 1, 0)


def test_blocks_nest_deeply(ctx, add, x):
    flag = integer(ctx, 1)
    with ctx.capture() as graph, ExitStack() as blocks:
        for _ in range(12):
            blocks.enter_context(graph.if_(flag))
            add(x, 1)
    graph.launch()
    assert x.download() == 12


@pytest.mark.parametrize("value", [np.bool_(True), np.int8(-128), np.uint16(256), np.int64(1 << 40)])
def test_every_bit_of_the_flag_counts_and_none_beside_it(ctx, add, x, value):
    flags = ctx.upload(np.array([value, 0, value], value.dtype))
    with ctx.capture() as graph:
        with graph.if_(flags[:1]):
            add(x, 1)
        with graph.if_(flags[1:2]):
            add(x, 10)
    graph.launch()
    assert x.download() == 1


def test_a_launch_in_a_body_can_be_updated(either):
    add, x, count = adder(either), integer(either, 0), integer(either, 3)
    with either.capture() as graph, graph.while_(count):
        add(count, -1)
        add(x, 1)
    graph.launches[1].update_argument(1, 5)
    graph.launch()
    assert x.download() == 15


def test_the_graphs_stream_and_other_streams_serve_inside_and_outside(ctx):
    kernel, x, count = load(ctx, "graphs").kernels["add"], ctx.upload(np.int32([0, 0])), integer(ctx, 4)
    side, out = ctx.create_stream(non_blocking=True), ctx.pinned(2, np.int32)

    def fork(stream):
        side.wait(ctx.stream.record())
        once(kernel, x, 1, stream=side)
        once(kernel, x[1:], 2, stream=stream)
        ctx.stream.wait(side)

    with ctx.capture() as graph:
        stream = graph.stream
        fork(stream)
        with graph.while_(count):
            once(kernel, count, -1)
            fork(stream)
            x.download_async(out)
        fork(stream)
    graph.launch()
    assert (x.download().tolist(), out.tolist()) == ([6, 12], [5, 10])


def test_the_graph_keeps_its_flag_alive(ctx, add, x):
    flags = [integer(ctx, 1)]
    address = flags[0].address
    with ctx.capture() as graph, graph.if_(flags.pop()):
        add(x, 1)
    ctx.synchronize()
    graph.launch()
    assert x.download() == 1
    ctx.lookup(address).close()
    with refused(rawcuda.ClosedError, "the graph cannot be launched: a buffer (int32[1]) was closed"):
        graph.launch()


def test_a_wrong_flag_is_refused_and_spoils_nothing(ctx, other_ctx, add, x):
    closed = integer(ctx, 1)
    closed.close()
    mistakes = [
        (True, TypeError, "if_ takes a buffer, which the device reads at each launch; got the bool True"),
        (np.int32([1]), TypeError, "if_ takes a buffer"),
        (ctx.alloc(2, np.int32), ValueError, "must be one integer or bool, got a buffer (int32[2])"),
        (ctx.alloc(1, np.float32), ValueError, "must be one integer or bool, got a buffer (float32[1])"),
        (integer(other_ctx, 1), ValueError, "another context"),
        (closed, rawcuda.ClosedError, "was closed"),
    ]
    with ctx.capture() as graph:
        for flag, kind, message in mistakes:
            with refused(kind, message), graph.if_(flag):
                pass
        with refused(ValueError, "works only inside this graph's `with ctx.capture()` block, on its thread"):
            in_thread(graph.if_(x).__enter__)
        add(x, 1)
    with refused(ValueError, "while_ works only inside"), graph.while_(x):
        pass
    graph.launch()
    assert x.download() == 1


def test_what_a_body_cannot_have_is_refused_and_spoils_nothing(ctx, add, x):
    flag, rule = integer(ctx, 1), "the block of if_ or while_ can have only kernels"
    with ctx.capture() as with_callback:
        ctx.stream.call(print)
    with ctx.capture() as graph:
        before = ctx.stream.record()
        with graph.if_(flag):
            for mistake, what in [
                (lambda: ctx.stream.call(print), "cannot have a Python callback"),
                (with_callback.launch, "cannot have a Python callback"),
                (lambda: x.write_async(np.int32([1])), "host memory that is not pinned"),
                (lambda: x.download_async(np.int32([1])), rule),
                (lambda: ctx.stream.wait(before), "on the other side of the start or end of an if_"),
            ]:
                with refused(rawcuda.CudaError, what):
                    mistake()
            inside = ctx.stream.record()
            add(x, 1)
    graph.launch()
    assert (x.download(), before.is_done()) == (1, True)
    with refused(rawcuda.CudaError, "outside if_ and while_"):
        inside.milliseconds_since(before)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("trouble", ["an exception", "a raw wait", "a branch in it", "a branch before it"])
def test_a_failed_block_discards_the_graph_and_runs_nothing(cu, ctx, add, x, trouble, depth):
    flag, side = integer(ctx, 1), ctx.create_stream(non_blocking=True)

    def branch():
        side.wait(ctx.stream)
        x.fill(9, stream=side)

    with refused(rawcuda.CudaError, "the graph was discarded, because"), ctx.capture() as graph:
        with graph.if_(flag) if depth == 2 else ExitStack():
            with suppress(ZeroDivisionError if trouble == "an exception" else rawcuda.CudaError):
                if trouble == "a branch before it":
                    branch()
                with graph.while_(flag):
                    add(x, 1)
                    if trouble == "a raw wait":
                        cu.unchecked.cuStreamSynchronize(graph.stream.handle)
                    branch() if trouble == "a branch in it" else trouble == "an exception" and 1 / 0
            add(x, 10)
        add(x, 100)
    assert (graph.closed, x.download()) == (True, 0)
    with ctx.capture() as graph, graph.if_(flag):
        add(x, 2)
    graph.launch()
    assert x.download() == 2


def test_a_branch_that_is_left_open_gets_the_rule(ctx, x):
    side = ctx.create_stream(non_blocking=True)
    with refused(rawcuda.CudaError, "before any if_ or while_ block begins or ends"), ctx.capture() as graph:
        side.wait(ctx.stream)
        x.fill(1, stream=side)
        graph.if_(x).__enter__()


def test_a_block_must_end_before_the_capture(ctx, add, x):
    with ExitStack() as blocks, refused(rawcuda.CudaError, "ended inside a block"), ctx.capture() as graph:
        blocks.enter_context(graph.if_(x))
        add(x, 1)
    assert (graph.closed, x.download()) == (True, 0)


def test_an_old_driver_is_named(spy):
    spy.missing.add("cuGraphConditionalHandleCreate")
    with rawcuda.Context(driver=spy) as ctx:
        flag = integer(ctx, 1)
        with ctx.capture() as graph, refused(rawcuda.DriverError, "a driver for CUDA 12.4 or later"):
            graph.if_(flag).__enter__()


def test_debug_mode_checks_the_kernels_of_a_body(debugged):
    x, store = integer(debugged, 1), load(debugged, "mistakes").kernels["store"]
    with debugged.capture() as graph, graph.if_(x):
        once(store, x, 1)
    with refused(rawcuda.KernelError, "kernel store, block (0, 0, 0), thread (0, 0, 0): the 4-byte write"):
        graph.launch()
