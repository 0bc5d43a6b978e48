"""Pool allocations, timing events and launches of other graphs inside a capture."""

import gc

import numpy as np

import rawcuda
from rawcuda.raw.capabilities import CAPABILITIES_SYMBOL
from tests.graphs.conftest import adder, integer
from tests.support import is_allocated, load, once, refused


def test_a_temporary_can_be_closed_and_the_graph_goes_on(either):
    add, x, pool = adder(either), integer(either, 1), either.create_pool()
    with either.capture() as graph:
        for _ in range(3):
            with pool.alloc(1, np.int32) as temporary:
                temporary.copy_from(x)
                add(temporary, 2)
                x.copy_from(temporary)
        result = pool.alloc(1, np.int32)
        result.copy_from(x)
    later = [pool.upload(np.int32([-1])) for _ in range(4)]
    graph.launch()
    graph.launch()
    assert [buffer.download()[0] for buffer in (result, *later)] == [13, -1, -1, -1, -1]


def test_a_dropped_temporary_is_reused_and_a_live_one_is_not(ctx):
    pool, addresses = ctx.create_pool(), []
    with ctx.capture():
        for _ in range(5):
            temporary = pool.alloc(100, np.float32)
            temporary.fill(1)
            addresses.append(temporary.address)
    assert len(set(addresses)) == 2
    assert addresses[:3] == addresses[2:]


def test_a_block_serves_every_size_of_its_class(spy):
    spy.missing.add(CAPABILITIES_SYMBOL)  # The CPU driver then gets blocks of the sizes that a GPU gets.
    with rawcuda.Context.create(driver=spy) as ctx:
        pool, addresses = ctx.create_pool(), []
        with ctx.capture() as graph:
            for size in (0, 1, 100, 100_000, 100_001):
                with pool.alloc(size, np.int8) as temporary:
                    temporary.fill(1)
                    addresses.append(temporary.address)
            (kept := pool.alloc(100_002, np.int8)).fill(2)
        graph.launch()
        assert (len(set(addresses)), kept.address, kept.download().sum()) == (2, addresses[-1], 200_004)


def test_a_loop_does_not_reuse_what_its_next_round_reads(ctx, add, x):
    pool, count = ctx.create_pool(), integer(ctx, 2)
    with ctx.capture() as graph:
        constant = pool.alloc(1, np.int32)
        constant.fill(7)
        with graph.while_(count):
            x.copy_from(constant)
            constant.close()
            pool.alloc(1, np.int32).fill(0)
            add(count, -1)
    graph.launch()
    assert x.download() == 7


def test_the_memory_lasts_as_long_as_the_graph_or_the_buffer(ctx):
    pool = ctx.create_pool()
    with ctx.capture() as graph:
        kept, dropped = (pool.alloc(1 << 20, np.int32) for _ in range(2))
        kept.fill(3)
        dropped.fill(4)
    addresses = kept.address, dropped.address
    del dropped
    pool.close()
    graph.launch()
    assert list(map(is_allocated, addresses)) == [True, True]
    graph.close()
    assert (list(map(is_allocated, addresses)), kept[0].download()) == ([True, False], 3)
    kept.close()
    ctx.synchronize()
    assert not is_allocated(addresses[0])


def test_a_pool_of_a_stream_outside_the_capture_works_as_usual(ctx):
    pool = ctx.create_pool(stream=ctx.create_stream(non_blocking=True))
    with ctx.capture():
        buffer = pool.alloc(1000, np.int8)
    assert pool.used_bytes >= buffer.nbytes


def test_too_large_a_temporary_spoils_nothing(ctx, add, x):
    pool = ctx.create_pool()
    with ctx.capture() as graph:
        with refused(rawcuda.OutOfMemoryError, "no room for"):
            pool.alloc(1 << 45, np.int8)
        add(x, 1)
    graph.launch()
    assert x.download() == 1


def test_debug_mode_checks_the_bounds_of_a_temporary(debugged):
    pool, store = debugged.create_pool(), load(debugged, "mistakes").kernels["store"]
    with debugged.capture() as graph:
        once(store, pool.alloc(1, np.int32), 1)
    with refused(rawcuda.KernelError, "the 4-byte write"):
        graph.launch()


def test_events_time_each_launch(ctx, latch):
    end = ctx.create_event()
    with ctx.capture() as graph:
        start = ctx.stream.record()
        latch.hold()
        ctx.stream.record(end)
    with refused(ValueError, "has no time until the graph is launched"):
        end.milliseconds_since(start)
    graph.launch()
    with refused(TimeoutError, "still busy"):
        end.synchronize(timeout=0.1)
    latch.open()
    held = end.milliseconds_since(start)
    graph.launch()
    assert 0 < end.milliseconds_since(start) != held


def test_a_timed_event_also_orders_and_may_be_closed(either):
    add, x, y = adder(either), integer(either, 0), integer(either, 0)
    side = either.create_stream(non_blocking=True)
    with either.capture() as graph:
        add(x, 1)
        with either.stream.record() as event:
            side.wait(event)
        y.copy_from(x, stream=side)
        either.stream.wait(side.record())
    del event
    either.synchronize()
    graph.launch()
    assert y.download() == 1


def test_debug_mode_knows_that_a_graphs_event_orders_other_streams(cu):
    with rawcuda.Context(driver=rawcuda.debug.Debugger(cu.driver, races=True)) as ctx:
        x, y, side = integer(ctx, 0), integer(ctx, 0), ctx.create_stream(non_blocking=True)
        with ctx.capture() as graph:
            x.fill(5)
            filled = ctx.stream.record()
        graph.launch()
        side.wait(filled)
        y.copy_from(x, stream=side)
        assert y.download() == 5
        graph.launch()
        with refused(rawcuda.KernelError, "nothing orders them"):
            y.copy_from(x, stream=side)


def test_an_untimed_event_only_orders(ctx):
    event = ctx.create_event(timing=False)
    with ctx.capture():
        ctx.stream.record(event)
        with refused(rawcuda.CudaError, "a graph cannot record an interprocess event"):
            ctx.stream.record(ctx.create_event(interprocess=True))
    with refused(rawcuda.CudaError, "only orders the graph's nodes and never happens"):
        event.is_done()
    with refused(rawcuda.CudaError, "recorded in a capture that has ended"):
        ctx.stream.wait(event)
    ctx.stream.record(event).synchronize()
    assert event.is_done()


def test_a_graph_is_copied_into_another_with_its_present_arguments(either):
    add, x, count = adder(either), integer(either, 0), integer(either, 3)
    with either.capture() as step:
        add(x, 1)
    with either.capture() as outer:
        step.launch()
        step.launches[0].update_argument(1, 10)
        with outer.while_(count):
            step.launch()
            add(count, -1)
    step.launches[0].update_argument(1, 1000)
    with either.capture() as outermost:
        x.fill(5)
        step.launch()
    outermost.launch()
    outer.launch()
    step.launch()
    assert (x.download(), len(outer.launches)) == (2036, 1)


def test_the_copy_keeps_what_the_inner_graph_used(ctx, add, x):
    pool, out, calls = ctx.create_pool(), integer(ctx, 0), []
    address = out.address
    with ctx.capture() as inner:
        (temporary := pool.alloc(1, np.int32)).fill(4)
        out.copy_from(temporary)
        ctx.stream.call(calls.append, "called")
        event = ctx.stream.record()
    with ctx.capture() as outer:
        inner.launch()
    inner.close()
    del temporary, out
    gc.collect()
    ctx.synchronize()
    outer.launch()
    event.synchronize()
    assert (calls, ctx.lookup(address).download()) == (["called"], 4)
    ctx.lookup(address).close()
    with refused(rawcuda.ClosedError, "the graph cannot be launched"):
        outer.launch()


def test_a_graph_that_cannot_be_copied_is_refused_and_spoils_nothing(ctx, add, x):
    closed = integer(ctx, 0)
    with ctx.capture() as branching, branching.if_(x):
        add(x, 1)
    with ctx.capture() as broken:
        add(closed, 1)
    closed.close()
    with ctx.capture() as graph:
        with refused(rawcuda.CudaError, "cannot put a graph that has if_ or while_ inside another graph"):
            branching.launch()
        with refused(rawcuda.ClosedError, "the graph cannot be launched"):
            broken.launch()
        add(x, 2)
    graph.launch()
    assert x.download() == 2
