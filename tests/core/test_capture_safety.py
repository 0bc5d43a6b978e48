"""Nothing that is allowed during a graph capture may invalidate it, be it ours or another library's."""

import gc
import re
from contextlib import contextmanager

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from tests.core.stand_ins import ByDLPack, ByInterface, ForeignStream, foreign_capture
from tests.support import ROOT, in_thread, is_allocated, kernel_of, load, once, only_gpu, refused


@pytest.fixture(params=["ours", "global", "thread-local", "global, of a blocking stream"])
def capturing(request, cu, ctx):
    """A `with` block that captures the stream that it gives, and runs the graph at its end."""
    flags = raw.CU_STREAM_DEFAULT if "blocking" in request.param else raw.CU_STREAM_NON_BLOCKING
    mode = raw.CU_STREAM_CAPTURE_MODE_GLOBAL
    if request.param == "thread-local":
        mode = raw.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    with ctx.activate():
        cu.cuStreamCreate(handle := raw.CUstream(), flags)

    @contextmanager
    def capture():
        if request.param == "ours":
            with ctx.capture() as graph:
                yield None
            graph.launch()
        else:
            with foreign_capture(ctx, stream := ForeignStream(handle.value), mode):
                yield stream

    yield capture
    cu.cuStreamDestroy(handle)


@pytest.fixture
def surviving(ctx, capturing):
    """A `with` block between two captured fills, both of which must still run when the graph does."""
    cells = ctx.upload(np.int32([0, 0]))

    @contextmanager
    def block():
        with capturing() as stream:
            cells[0].fill(1, stream=stream)
            yield stream
            cells[1].fill(2, stream=stream)
        assert cells.download().tolist() == [1, 2]

    return block


MAKERS = {
    "buffer": lambda ctx: ctx.upload(np.ones(4)),
    "pinned": lambda ctx: ctx.as_buffer(ctx.pinned(4, np.int8)),
    "registered": lambda ctx: ctx.register(np.ones(1024)),
    "managed": lambda ctx: ctx.alloc_managed(4, np.int8),
    "pooled": lambda ctx: ctx.create_pool(keep_bytes=0).alloc(4, np.int8),
    "module": lambda ctx: load(ctx, "timing"),
    "stream": lambda ctx: ctx.create_stream(),
    "event": lambda ctx: ctx.stream.record(),
}


def one_of_everything(ctx):
    return [make(ctx) for make in MAKERS.values()]


def close_all(things):
    for thing in things:
        thing.close()


def test_a_first_launch_with_much_shared_memory(ctx, capturing):
    kernel, out = load(ctx, "launching").kernels["through_shared"], ctx.upload(np.int32([0]))
    with capturing() as stream:
        once(kernel, out, 24_999, shared_bytes=100_000, stream=stream)
    assert out.download() == 24_999


def test_the_driver_is_given_no_launch_that_it_would_refuse(spy):
    with rawcuda.Context(driver=spy) as ctx:
        kernel, out = load(ctx, "launching").kernels["through_shared"], ctx.upload(np.int32([0]))
        with ctx.capture():
            once(kernel, out, 0, shared_bytes=100_000)
        assert spy.calls.count("cuLaunchKernelEx") == 1


def test_a_kernel_is_looked_up_prepared_and_asked_about(ctx, surviving):
    module, out = load(ctx, "launching"), ctx.upload(np.int32([9, 9]))
    with surviving() as stream:
        iota = module.kernels["iota"]
        assert iota.occupancy(iota.best_block(), shared_bytes=60_000) >= 1
        iota.prepare(elements=2, stream=stream)(out, 2)
    assert out.download().tolist() == [0, 1]


def test_launches_that_are_refused_and_caught(ctx, surviving):
    iota, out = load(ctx, "launching").kernels["iota"], ctx.alloc(1, np.int32)
    mistakes = [
        *({"block": block} for block in (2048, (1, 1, 128), (32, 32, 2), 0)),
        *({"grid": grid} for grid in (0, (1, 70_000), 2**31)),
        {"shared_bytes": 1 << 20},
        {"grid": 3, "cluster": 2},
        {"grid": 64, "cluster": 64},
        {"grid": 1 << 20, "cooperative": True},
    ]
    with surviving() as stream:
        for options in mistakes:
            with pytest.raises(rawcuda.Error, match="cannot launch iota"):
                once(iota, out, 1, stream=stream, **options)
        with refused(rawcuda.ArgumentError, "argument 2"):
            once(iota, out, 1.5, stream=stream)


def test_waits_on_the_captured_stream_that_are_refused_and_caught(ctx, surviving):
    x = ctx.upload(np.int32([1, 2]))
    with surviving() as stream:
        for mistake in (
            lambda: x.download(stream=stream),
            lambda: x.write([3, 4], stream=stream),
            lambda: x.copy_from(x[::-1], stream=stream),
        ):
            with pytest.raises(rawcuda.Error, match="captur"):
                mistake()
    assert x.download().tolist() == [1, 2]


@pytest.mark.parametrize("run", [lambda work: work(), in_thread], ids=["this thread", "another thread"])
def test_things_are_closed(ctx, surviving, run):
    things = one_of_everything(ctx)
    address = things[0].address
    with surviving():
        run(lambda: close_all(things))
    ctx.synchronize()
    assert not is_allocated(address)


def test_the_release_queue_runs(ctx, surviving):
    things, trigger = [*one_of_everything(ctx), ctx.alloc(65 << 20, np.int8)], ctx.alloc(1, np.int8)
    address = things[-1].address
    with surviving():
        things.clear()
        gc.collect()
        trigger.close()
        ctx.free_bytes()
    ctx.synchronize()
    assert not is_allocated(address)


@pytest.mark.parametrize("run", [lambda work: work(), in_thread], ids=["this thread", "another thread"])
def test_a_second_context_is_used(other_ctx, surviving, run):
    def work():
        close_all(one_of_everything(other_ctx))
        assert other_ctx.upload(np.int32([7]))[::-1].download() == 7
        other_ctx.synchronize()

    with surviving():
        run(work)


@pytest.mark.parametrize("run", [lambda work: work(), in_thread], ids=["this thread", "another thread"])
def test_a_second_context_is_created_and_destroyed(surviving, run):
    with surviving():
        run(lambda: rawcuda.Context.create().close())


def test_another_thread_goes_on_with_the_same_context(ctx, surviving):
    pointer = ctx.load(ROOT / "ptx/population.ptx").globals["population"]

    def work():
        close_all(one_of_everything(ctx))
        matrix = ctx.upload(np.ones((3, 3), np.float32), pitched=True)
        matrix[1] = [4, 5, 6]
        pointer.point_to(matrix)
        ctx.synchronize()
        assert pointer.target().download().sum() == 21
        matrix.__dlpack__()

    with surviving():
        in_thread(work)


@pytest.mark.parametrize("foreign", [ByDLPack, ByInterface])
def test_arrays_are_exchanged(ctx, surviving, foreign):
    source, target = ctx.upload(np.int32([5])), ctx.alloc(1, np.int32)
    theirs = foreign(source)
    with surviving() as stream:
        with ctx.as_buffer(theirs, stream=stream) as imported:
            assert imported.address == source.address
        target.copy_from(theirs, stream=stream)
    assert target.download() == 5


def test_a_change_of_limit_is_refused(other_ctx):
    cell, before = other_ctx.upload(np.int32([0])), other_ctx.limits["stack_size"]
    with other_ctx.capture() as graph:
        cell.fill(1)
        with refused(rawcuda.CudaError, "capture"):
            other_ctx.limits["stack_size"] = 2 * before
    graph.launch()
    assert (cell.download(), other_ctx.limits["stack_size"]) == (1, before)


@only_gpu
def test_a_cooperative_launch_of_clusters_says_how_many_fit(ctx):
    kernel = kernel_of(ctx, "k", directives=".explicitcluster .reqnctapercluster 4, 1, 1")
    options = {"block": 256, "shared_bytes": 200_000, "cooperative": True}
    with pytest.raises(rawcuda.CudaError, match="can run at once") as caught:
        kernel.launch(None, grid=4096, **options)
    fitting = int(re.search(r"([\d,]+) such blocks", str(caught.value))[1].replace(",", ""))
    kernel.launch(None, grid=fitting, **options)
    ctx.synchronize()
