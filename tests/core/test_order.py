"""Whatever reads or writes memory comes after the work that the manual names, and waits for no other work."""

import weakref

import numpy as np
import pytest

import rawcuda
from tests.core.stand_ins import ByDLPack, ByInterface
from tests.support import HEADER, needs_package, once, only_cpu

SQUARE = np.int32([[1, 2], [3, 4]])


@pytest.fixture(params=["ours", "theirs", "wrapped"])
def side(request, ctx, their_stream):
    """A stream that is not ordered with the context's own."""
    if request.param == "theirs":
        yield their_stream
        return
    with ctx.wrap_stream(their_stream) if request.param == "wrapped" else non_blocking(ctx) as stream:
        yield stream


def non_blocking(ctx):
    return ctx.create_stream(non_blocking=True)


def in_global(ctx):
    variable = ctx.load(f"{HEADER}.visible .global .align 4 .s32 cells[2][2];".encode()).globals["cells"]
    return ctx.lookup(variable.address), variable


READS = {
    "download": lambda x: x.download(),
    "download into an array": lambda x: x.download(np.zeros((2, 2), np.int32, order="F")),
    "download of a view": lambda x: x.T[::-1].download()[::-1].T,
    "DLPack": lambda x: np.from_dlpack(x, device="cpu"),
    "as_array": lambda x: x.as_array().copy(),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_comes_after_work_on_any_stream(ctx, latch, side, read):
    x = ctx.as_buffer(ctx.pinned((2, 2), np.int32)) if read == "as_array" else ctx.alloc((2, 2), np.int32)
    x.write(SQUARE)
    latch.hold(side)
    once(latch.kernels["store"], x, 9, stream=side)
    latch.open_soon()
    assert READS[read](x).tolist() == [[9, 2], [3, 4]]


@pytest.mark.parametrize("content", [SQUARE, SQUARE.tolist(), SQUARE.copy("F")], ids=["C", "list", "F"])
def test_a_write_comes_after_work_on_any_stream(ctx, latch, side, content):
    x, seen = ctx.upload(0 * SQUARE), ctx.alloc(1, np.int32)
    latch.hold(side)
    once(latch.kernels["copy"], seen, x, stream=side)
    once(latch.kernels["store"], x, 9, stream=side)
    latch.open_soon()
    x.write(content)
    assert (seen.download(), x.download().tolist()) == (0, SQUARE.tolist())


VIEWS_OF_PINNED = {
    "as it is": lambda array: array,
    "transposed": lambda array: array.T,
    "reversed": lambda array: array[::-1],
    "big-endian": lambda array: array.view(">i4"),
    "a memoryview": lambda array: memoryview(array.T),
}


@pytest.mark.parametrize("view", VIEWS_OF_PINNED)
@pytest.mark.parametrize("call", ["write_async", "write", "write on a stream", "upload", "global"])
def test_a_pinned_array_is_read_after_the_work_that_fills_it(ctx, latch, call, view):
    stream, source, pinned = non_blocking(ctx), ctx.upload(SQUARE), ctx.pinned((2, 2), np.int32)
    target, variable = in_global(ctx)
    pinned[:] = 0
    latch.hold(stream)
    source.download_async(pinned, stream=stream)
    latch.open_soon()
    array = VIEWS_OF_PINNED[view](pinned)
    if call == "write_async":
        target.write_async(array, stream=stream)
    elif call == "upload":
        target = ctx.upload(array)
    elif call == "global":
        variable.write(np.asarray(array))
    else:
        target.write(array, stream=None if call == "write" else stream)
    assert target.download().tolist() == np.asarray(VIEWS_OF_PINNED[view](SQUARE)).tolist()


def through_surface(ctx, array):
    surface = ctx.surface((2, 2), np.int32)
    surface.write(array)
    return surface.download()


def through_texture(ctx, array):
    texture, out = ctx.texture(array), ctx.alloc((2, 2), np.int32)
    fetch = "__global__ void k(int* out, cudaTextureObject_t t) { int i = threadIdx.x;"
    fetch += "out[i] = tex2D<int>(t, i % 2, i / 2); }"
    once(ctx.compile(fetch).kernels["k"], out, texture, block=4)
    return out.download()


def through_list(ctx, array, write):
    write(target := ctx.alloc((2, 2), np.int32), list(array))
    return target.download()


OTHER_UPLOADS = {
    "a surface": through_surface,
    "a tree": lambda ctx, array: ctx.upload_tree([array]).download()[0],
    "flat rows": lambda ctx, array: ctx.upload_flat(array).download(),
    "upload of a list": lambda ctx, array: ctx.upload(list(array), np.int32).download(),
    "write of a list": lambda ctx, array: through_list(ctx, array, rawcuda.Buffer.write),
    "write_async of a list": lambda ctx, array: through_list(ctx, array, rawcuda.Buffer.write_async),
}


@only_cpu  # It runs work only when something waits for it, so a missing wait shows without a latch.
@pytest.mark.parametrize("view", ["as it is", "transposed", "big-endian"])
@pytest.mark.parametrize(
    "route", [*OTHER_UPLOADS, pytest.param("a texture", marks=needs_package("cuda-bindings"))]
)
def test_every_other_upload_reads_a_pinned_array_after_the_work_that_fills_it(ctx, route, view):
    source, pinned = ctx.upload(SQUARE), ctx.pinned((2, 2), np.int32)
    pinned[:] = 0
    source.download_async(pinned, stream=None if "write_async" in route else non_blocking(ctx))
    result = OTHER_UPLOADS.get(route, through_texture)(ctx, VIEWS_OF_PINNED[view](pinned))
    assert np.array_equal(result, VIEWS_OF_PINNED[view](SQUARE))


@pytest.mark.parametrize("call", ["upload", "write"])
def test_a_small_copy_waits_for_its_stream_before_it_drops_its_source(spy, call):
    with rawcuda.Context(driver=spy) as ctx:
        x = ctx.upload(SQUARE)
        spy.calls.clear()
        x = ctx.upload(SQUARE + 1) if call == "upload" else x.write(SQUARE + 1) or x
        assert "cuStreamSynchronize" in spy.calls[spy.calls.index("cuMemcpyHtoDAsync") :]
        assert x.download().tolist() == (SQUARE + 1).tolist()


def test_a_copy_with_a_stream_comes_after_that_streams_work(ctx, latch, side):
    x, seen = ctx.upload(SQUARE), ctx.alloc(1, np.int32)
    latch.hold(side)
    once(latch.kernels["store"], x, 9, stream=side)
    latch.open_soon()
    assert x.download(stream=side)[0, 0] == 9
    latch.hold(side)
    once(latch.kernels["copy"], seen, x, stream=side)
    latch.open_soon()
    x.write(SQUARE, stream=side)
    assert (seen.download(), x.download().tolist()) == (9, SQUARE.tolist())


@pytest.mark.parametrize("busy", ["the context's stream", "another stream"])
def test_a_copy_with_a_stream_waits_for_no_other(ctx, latch, side, busy):
    x, pitched, garbage = ctx.upload(SQUARE), ctx.upload(SQUARE, pitched=True), [ctx.alloc(1, np.int8)]
    with latch.holding(ctx.stream if busy == "the context's stream" else non_blocking(ctx)):
        garbage.clear()
        for buffer in (x, x.T, pitched):
            buffer.write(SQUARE + 1, stream=side)
            assert buffer.download(stream=side).tolist() == (SQUARE + 1).tolist()


def test_a_large_copy_with_a_stream_waits_for_no_other(ctx, latch):
    array, stream = np.arange(9 << 20, dtype=np.int32), non_blocking(ctx)
    x = ctx.alloc(array.shape, array.dtype)
    with latch.holding(ctx.stream):
        x.write(array, stream=stream)
        assert np.array_equal(x.download(stream=stream), array)


def test_waiting_for_a_stream_or_an_event_waits_for_no_other(ctx, latch, their_stream):
    stream, garbage = non_blocking(ctx), [ctx.alloc(65 << 20, np.int8)]
    event = stream.record()
    with latch.holding(their_stream):
        garbage.clear()
        stream.synchronize()
        event.synchronize()


IMPORTS = {
    "DLPack": lambda ctx, owner: ctx.as_buffer(owner),
    "interface": lambda ctx, owner: ctx.as_buffer(owner),
    "wrap": lambda ctx, owner: ctx.wrap(owner.buffer.address, 1, np.int32, owner=owner),
}


@pytest.mark.parametrize("how", IMPORTS)
def test_closing_borrowed_memory_waits_for_nothing_and_keeps_its_owner_meanwhile(ctx, latch, side, how):
    memory, garbage = ctx.upload(np.int32([0])), [ctx.alloc(1, np.int8)]
    owner = ByDLPack(memory) if how == "DLPack" else ByInterface(memory)
    watched = weakref.ref(owner)
    with latch.holding(side):
        garbage.clear()
        with IMPORTS[how](ctx, owner) as buffer, ctx.borrow(memory.address, 1, np.int32):
            once(latch.kernels["store"], buffer, 5, stream=side)
        del owner
        assert watched()
    ctx.synchronize()
    assert (watched(), memory.download()) == (None, 5)
