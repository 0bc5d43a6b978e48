"""Streams that run on some of the device's multiprocessors."""

import asyncio

import numpy as np
import pytest

import rawcuda
from tests.graphs.test_await import awaiting
from tests.support import in_child, load, needs_package, only_cpu, only_gpu, refused

COUNT = 8  # Every GPU that has green contexts can give out this many.


@pytest.fixture
def where(either):
    """Runs a large grid through `run(kernel, seen)`, and returns the multiprocessors that it ran on."""
    kernel, seen = load(either, "graphs").kernels["note_multiprocessor"], either.alloc(1024, np.int32)

    def multiprocessors(run):
        seen.write(np.zeros(1024, np.int32))
        run(lambda stream: kernel.launch(seen, grid=20_000, block=32, stream=stream))
        return set(np.flatnonzero(seen.download()))

    return multiprocessors


@only_gpu
def test_kernels_are_confined_and_streams_do_not_overlap(either, where):
    total = either.device.attributes["multiprocessor_count"]
    streams = [either.create_stream(multiprocessors=count) for count in (COUNT, 2 * COUNT, total)]
    small, large, whole = (where(lambda launch, stream=stream: launch(stream)) for stream in streams)
    assert (len(small), len(large), len(whole), small & large) == (COUNT, 2 * COUNT, total, set())
    streams[0].close()
    assert where(lambda launch: launch(either.create_stream(multiprocessors=COUNT))) == small


@only_gpu
def test_a_graph_is_confined_by_capturing_on_the_stream(either, where):
    graphs = []

    def capture(launch):
        with either.create_stream(multiprocessors=COUNT) as green:
            with either.capture() as graph:
                green.wait(either.stream)
                launch(green)
                either.stream.wait(green)
            graph.launch(stream=green)
        graphs.append(graph)

    confined = where(capture)
    graphs[0].launches[0].update(grid=30_000)
    assert (len(confined), where(lambda _: graphs[0].launch())) == (COUNT, confined)
    with either.capture() as outer:
        graphs[0].launch()
    assert where(lambda _: outer.launch()) == confined
    with refused(ValueError, "would not confine them; capture them on it"):
        graphs[0].launch(stream=either.create_stream(multiprocessors=COUNT))


@only_gpu
def test_it_serves_as_any_stream_does(ctx, latch, x):
    green = ctx.create_stream(multiprocessors=COUNT, priority=-1)
    buffer = ctx.create_pool(stream=green).alloc(1, np.int32)
    start = green.record()
    latch.hold(green)
    buffer.fill(4, stream=green)
    ctx.stream.wait(green)
    x.copy_from(buffer)
    assert not ctx.stream.is_done()
    latch.open()
    asyncio.run(awaiting(green))
    assert (x.download(), green.record().milliseconds_since(start) > 0) == (4, True)
    with ctx.capture() as graph, graph.if_(x), refused(rawcuda.CudaError, "a stream on part of the device"):
        green.wait(ctx.stream)


@only_gpu
@needs_package("torch")
def test_pytorch_shares_the_stream(cu):
    script = """
        import torch
        ctx = rawcuda.Context()
        kernel = load(ctx, "graphs").kernels["note_multiprocessor"]
        green = ctx.create_stream(multiprocessors=8)
        theirs = torch.cuda.ExternalStream(green.handle)
        for stream in (green, theirs, "current"):
            with torch.cuda.stream(theirs if stream == "current" else None):
                seen = torch.zeros(1024, dtype=torch.int32, device="cuda")
                kernel.launch(seen, grid=20_000, block=32, stream=stream)
            green.synchronize()
            print(seen.sum().item())
    """
    assert in_child(script).split() == ["8"] * 3


@only_gpu
def test_a_number_that_cannot_be_met_gets_the_rule(ctx, other_ctx):
    total = ctx.device.attributes["multiprocessor_count"]
    for count, message in [
        (7, "so a stream cannot have 7; the next possible number is 8"),
        (total - 1, f"the next possible number is {total}"),
        (total + 1, f"has {total} multiprocessors, so a stream cannot have {total + 1}"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            ctx.create_stream(multiprocessors=count)
    with refused(rawcuda.ArgumentError, "a part of the device's primary context"):
        other_ctx.create_stream(multiprocessors=COUNT)


@pytest.mark.parametrize("count", [0, -8, 8.0, True, "8"])
def test_the_number_is_a_positive_integer(ctx, count):
    with refused(rawcuda.ArgumentError, "multiprocessors takes a positive integer"):
        ctx.create_stream(multiprocessors=count)


@only_cpu
def test_the_cpu_driver_says_what_is_needed(ctx):
    with refused(rawcuda.DriverError, "a GPU with a driver for CUDA 12.5 or later; this is the CPU driver"):
        ctx.create_stream(multiprocessors=1)
