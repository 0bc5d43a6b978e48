"""Two streams, or a stream and the host, that use the same memory with no order between them."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rawcuda
from rawcuda.debug.mode.ordering.footprint import PAGE_BYTES, Footprint
from rawcuda.raw.kernel_checks import AccessKind
from tests.debug.support import caught, mistake, only_on_gpu
from tests.support import load, once

HERE = r"tests/debug/test_stream_races\.py:(\d+)"


@pytest.fixture
def ctx(checking):
    return checking(races=True)


@pytest.fixture
def kernels(ctx):
    return load(ctx, "bounds").kernels


@pytest.fixture
def streams(ctx):
    return ctx.create_stream(), ctx.create_stream()


@pytest.fixture
def x(ctx):
    return ctx.upload(np.zeros(64, np.int32))


def test_the_whole_report(ctx, kernels, streams, x):
    y, (first, second) = ctx.alloc(64, np.int32), streams
    kernels["set_every"].launch(x, 5, 1, 7, grid=1, block=8, stream=first)
    kind, text = caught(lambda: kernels["copy_ints"].launch(y, x, grid=1, block=64, stream=second))
    headline, earlier, later, advice, *_ = text.split("\n  ")
    assert kind == "stream_race"
    assert headline.startswith(
        "kernel copy_ints reads memory that kernel set_every writes on another stream, "
        f"and nothing orders them: {x.address + 20:#x} is 20 bytes into "
        f"an allocation (256 bytes at {x.address:#x}), allocated at tests/"
    )
    lines = [
        int(re.fullmatch(rf"kernel {name} was queued at {HERE}, on the stream made at {HERE}", line)[1])
        for name, line in [("set_every", earlier), ("copy_ints", later)]
    ]
    assert lines[1] == lines[0] + 1
    assert "second_stream.wait(first_stream.record())" in advice


ORDERS = {
    "an event": lambda ctx, first, second: second.wait(first.record()),
    "a wait for the stream": lambda ctx, first, second: first.synchronize(),
    "a wait for an event": lambda ctx, first, second: first.record().synchronize(),
    "a wait for the context": lambda ctx, first, second: ctx.synchronize(),
    "polling": lambda ctx, first, second: any(iter(first.is_done, None)),
    "a download": lambda ctx, first, second: ctx.alloc(1, np.int8).download(),
    "a third stream": lambda ctx, first, second: (
        ctx.stream.wait(first.record()),
        second.wait(ctx.stream.record()),
    ),
}
NON_ORDERS = {
    "a wait for the other stream": lambda ctx, first, second: second.synchronize(),
    "a wait the wrong way round": lambda ctx, first, second: first.wait(second.record()),
    "rawcuda's own bookkeeping": lambda ctx, first, second: [ctx.alloc(1, np.int8).address for _ in range(5)],
}


@pytest.mark.parametrize("between", [*ORDERS, *NON_ORDERS])
def test_what_orders_two_streams(ctx, kernels, streams, x, between):
    once(kernels["poke"], x, 0, stream=streams[0])
    (ORDERS | NON_ORDERS)[between](ctx, *streams)
    if between in ORDERS:
        once(kernels["poke"], x, 0, stream=streams[1])
    else:
        assert mistake(kernels["poke"], x, 0, stream=streams[1])[0] == "stream_race"


def test_an_event_orders_only_what_came_before_it(kernels, streams, x):
    first, second = streams
    once(kernels["poke"], x, 0, stream=first)
    event = first.record()
    once(kernels["poke"], x, 1, stream=first)
    second.wait(event)
    once(kernels["poke"], x, 0, stream=second)
    assert "is 4 bytes into" in mistake(kernels["poke"], x, 1, stream=second)[1]


def test_disjoint_parts_reads_and_atomics_do_not_conflict(ctx, kernels, streams, x):
    source, counter, matrix = (ctx.upload(np.zeros(shape, np.int32)) for shape in (8, 1, (4, 4)))
    for index, stream in enumerate(streams):
        once(kernels["set_every"], x, index, 2, index, block=16, stream=stream)
        once(kernels["copy_ints"], x[32 + 8 * index :], source, block=8, stream=stream)
        once(kernels["add_atomically"], counter, stream=stream)
        matrix[:, 2 * index : 2 * index + 2].fill(index, stream=stream)
    assert "atomically updates" in caught(counter.fill, 0, stream=streams[0])[1]
    assert caught(source.fill, 0, stream=streams[0])[1].startswith(
        "the fill writes memory that kernel copy_ints reads"
    )
    assert x[:4].download().tolist() == [0, 1, 0, 1]


def test_a_copy_against_a_kernel(ctx, kernels, streams, x):
    x.write_async(np.ones(64, np.int32), stream=streams[0])
    assert "that the copy writes" in mistake(kernels["poke"], x, 63, stream=streams[1])[1]


def test_the_default_stream_is_ordered_with_blocking_streams_only(ctx, kernels, streams, x):
    once(kernels["poke"], x, 0)
    once(kernels["poke"], x, 0, stream=ctx.wrap_stream(rawcuda.raw.CU_STREAM_LEGACY))
    once(kernels["poke"], x, 0)
    assert "on the context's own stream" in mistake(kernels["poke"], x, 0, stream=streams[0])[1]


def test_a_graph_is_one_piece_of_work(ctx, kernels, streams, x):
    with ctx.capture() as graph:
        once(kernels["poke"], x, 0)
        x[8:16].fill(1)
    for index in (0, 8):
        graph.launch(stream=streams[0])
        once(kernels["poke"], x, 1, stream=streams[1])
        assert "that a graph writes" in mistake(kernels["poke"], x, index, stream=streams[1])[1]
        ctx.synchronize()


def test_pooled_memory_that_is_reused_is_another_object(checking):
    ctx = checking(races=True, quarantine_bytes=0)
    poke = load(ctx, "bounds").kernels["poke"]
    for stream in [ctx.create_stream() for _ in range(3)]:
        with ctx.create_pool(stream=stream) as pool:
            once(poke, pool.alloc(4, np.int32), 0, stream=stream)


@pytest.mark.parametrize("direction", ["from", "to"])
def test_a_pinned_array_that_changes_while_its_copy_is_queued(ctx, streams, x, direction):
    host, stream = ctx.pinned(64, np.int32), streams[0]
    host[:] = 1
    (x.write_async if direction == "from" else x.download_async)(host, stream=stream)
    host[3] = 2
    kind, text = caught(stream.synchronize)
    assert kind == "stream_race"
    assert text.startswith(f"the host changed pinned memory while a copy {direction} it was still queued")
    assert re.search(rf"\n  the copy was queued at {HERE}, on the stream made at", text)
    stream.synchronize()


def test_a_pinned_array_that_is_refilled_in_a_loop(ctx, streams, x):
    host, stream = ctx.pinned(64, np.int32), streams[0]

    def send(values, wait):
        for value in values:
            host[:] = value
            x.write_async(host, stream=stream)
            wait()

    send([1, 2, 3], lambda: stream.record().synchronize())
    assert caught(send, [1, 2, 1], lambda: None)[0] == "stream_race"


def test_the_device_may_change_a_pinned_array_in_stream_order(ctx, kernels, streams, x):
    host, stream = ctx.pinned(64, np.int32), streams[0]
    host[:] = 1
    x.write_async(host, stream=stream)
    once(kernels["poke"], x, 0, stream=stream)
    x.download_async(host, stream=stream)
    once(kernels["poke"], ctx.as_buffer(host), 1, stream=stream)
    stream.synchronize()
    assert host[:3].tolist() == [7, 7, 1]


@only_on_gpu
def test_large_footprints_and_staged_copies(ctx, streams):
    store, count = load(ctx, "mistakes").kernels["store"], 1 << 24
    x = ctx.upload(np.zeros(2 * count, np.int32))
    for half, stream in enumerate(streams):
        store.launch(x, half * count, grid=count // 256, block=256, stream=stream)
    assert f"is {4 * count - 4:,} bytes into" in mistake(store, x, count - 1, block=2, stream=streams[1])[1]
    assert x.download().sum() == 2 * count


@settings(max_examples=40)
@given(
    st.sampled_from([1, 4, 16, 48]),
    st.sampled_from([50, 1 << 16]),
    st.lists(st.integers(0, 1 << 16), max_size=9),
)
def test_a_footprint_has_exactly_the_bytes_that_were_used(nbytes, reach, indices):
    addresses, footprint = [nbytes * (10**6 + index % reach) for index in indices], Footprint()
    footprint.add_accesses(AccessKind.READ, np.array(addresses, np.uint64), nbytes)
    found = {
        page * PAGE_BYTES + byte
        for page, _, mask in footprint
        for byte in np.flatnonzero(
            np.unpackbits(
                np.frombuffer(mask.to_bytes(PAGE_BYTES // 8, "little"), np.uint8), bitorder="little"
            )
        ).tolist()
    }
    assert found == {address + byte for address in addresses for byte in range(nbytes)}
