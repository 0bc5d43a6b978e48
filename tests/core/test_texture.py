"""Textures and surfaces as objects. tests/cpu/test_textures.py compares their values with a GPU's."""

import itertools

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from tests.support import load, once, only_gpu, refused

SHAPES = [(8,), (3, 8), (2, 3, 8), (1, 8), (2, 1, 8)]


@pytest.fixture
def kernels(ctx):
    return load(ctx, "textures").kernels


def numbered(shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def places(points, dtype):
    """Return coordinates that are given in NumPy's order as rows of x, y and z."""
    return np.array([(*point[::-1], 0, 0)[:3] for point in points], dtype)


def sample(ctx, kernels, texture, points, dimensions=None):
    out, at = ctx.alloc((len(points), 4), np.float32), ctx.upload(places(points, np.float32))
    dimensions = len(points[0]) if dimensions is None else dimensions
    kernels["sample"].launch(texture, dimensions, at, out, grid=1, block=len(points))
    return out.download()


def move(ctx, kernel, surface, points, values, *, writes):
    at, values = ctx.upload(places(points, np.int32)), ctx.upload(values)
    kernel.launch(surface, len(points[0]), writes, at, values, grid=1, block=len(points))
    return values.download()


def centres(shape):
    return np.array(list(np.ndindex(shape))) + 0.5


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("channels", [1, 2, 4])
def test_a_texture_has_a_copy_of_a_host_array(ctx, kernels, shape, channels):
    data = np.asfortranarray(numbered(shape + (channels,) * (channels > 1), ">f4"))
    texture = ctx.texture(data, channels=channels)
    expected, data[:] = data.reshape(-1, channels).copy(), 0
    assert (texture.shape, texture.dtype, texture.channels) == (data.shape, np.float32, channels)
    np.testing.assert_array_equal(sample(ctx, kernels, texture, centres(shape))[:, :channels], expected)


@pytest.mark.parametrize(
    ("options", "xs", "expected"),
    [
        ({}, [-3, 1.9, 9], [10, 20, 40]),
        ({"filter": "linear"}, [0, 1, 1.75], [10, 15, 22.5]),
        ({"filter": "linear", "address": "border"}, [0, 1.5, 9], [5, 20, 0]),
        ({"address": "wrap", "normalized": True}, [-0.1, 0.3, 1.1], [40, 20, 10]),
        ({"address": "mirror", "normalized": True}, [-0.1, 0.3, 1.1], [10, 20, 40]),
    ],
)
def test_sampling_options(ctx, kernels, options, xs, expected):
    texture = ctx.texture(np.float32([10, 20, 30, 40]), **options)
    assert sample(ctx, kernels, texture, [(x,) for x in xs])[:, 0].tolist() == expected


def test_address_modes_are_in_numpys_order(ctx, kernels):
    texture = ctx.texture(numbered((2, 3)), address=("border", "clamp"))
    assert sample(ctx, kernels, texture, [(5, 0), (0, 5)])[:, 0].tolist() == [0, 3]


def test_a_texture_over_a_buffer_sees_its_changes(ctx, kernels):
    line, image = ctx.upload(numbered(9)), ctx.upload(numbered((3, 5, 2)).reshape(3, 10), pitched=True)
    textures = ctx.texture(line), ctx.texture(image.reshape(3, 5, 2), channels=2), ctx.texture(line[None])
    line[4], image[2, 9] = -1, -2
    assert sample(ctx, kernels, textures[0], [(3,), (4,), (9,)], 0)[:, 0].tolist() == [4, -1, 0]
    assert sample(ctx, kernels, textures[1], [(2, 4)])[0, :2].tolist() == [29, -2]
    assert sample(ctx, kernels, textures[2], [(0, 4), (0, 20)])[:, 0].tolist() == [-1, 9]


@only_gpu
def test_pytorch_tensors_feed_textures_and_surfaces(ctx, kernels, torch):
    image = torch.arange(64.0, device="cuda").reshape(4, 16)
    texture = ctx.texture(image + 1, filter="linear")
    torch.zeros_like(image)  # This would take over the temporary's memory, if the texture had let it go.
    assert sample(ctx, kernels, texture, [(1, 1)])[0, 0] == 9.5
    surface, back = ctx.surface((4, 16), torch.float32), torch.empty_like(image)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        surface.copy_from(image * 2, stream="current")
        surface.copy_to(back, stream="current")
        assert torch.equal(back, image * 2)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_surface_is_written_and_read_from_every_side(ctx, kernels, shape):
    data, points = numbered(shape), list(np.ndindex(shape))
    surface, kernel = ctx.surface(shape, np.float32), kernels["move_4_trap"]
    surface.write(data)
    np.testing.assert_array_equal(move(ctx, kernel, surface, points, data * 0, writes=False), data)
    move(ctx, kernel, surface, points, -data, writes=True)
    np.testing.assert_array_equal(surface.download(), -data)
    np.testing.assert_array_equal(
        sample(ctx, kernels, ctx.texture(surface), centres(shape))[:, 0], -data.ravel()
    )

    padded, stream = ctx.zeros([length + 2 for length in shape], np.float32), ctx.create_stream()
    inner = padded[tuple(slice(1, -1) for _ in shape)]
    surface.copy_to(inner)
    np.testing.assert_array_equal(padded.download(), np.pad(-data, 1))
    inner.write(data * 3)
    surface.copy_from(inner, stream=stream)
    out = np.empty(shape, np.float32, "F")
    assert surface.download(out, stream=stream) is out
    np.testing.assert_array_equal(out, data * 3)


@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
@pytest.mark.parametrize(
    ("name", "dtype", "channels"),
    [
        ("move_1_zero", "u1", 1),
        ("move_2_clamp", "f2", 1),
        ("move_4_zero", "u1", 4),
        ("move_8_clamp", "i4", 2),
        ("move_16_zero", "f4", 4),
    ],
)
def test_outside_a_surface_kernels_get_zeros_or_the_edge(ctx, kernels, shape, name, dtype, channels):
    data, clamps = numbered((*shape, channels), dtype), name.endswith("clamp")
    surface = ctx.surface(data.shape[: len(shape) + (channels > 1)], dtype, channels=channels)
    surface.write(data.reshape(surface.shape))
    points = list(itertools.product(*(range(-1, length + 1) for length in shape)))
    expected = np.pad(data, [(1, 1)] * len(shape) + [(0, 0)], "edge" if clamps else "constant")
    found = move(ctx, kernels[name], surface, points, np.ones_like(expected), writes=False)
    np.testing.assert_array_equal(found, expected)

    move(ctx, kernels[name], surface, [shape], np.zeros(channels, dtype), writes=True)
    data[(-1,) * len(shape)] *= not clamps
    np.testing.assert_array_equal(surface.download().reshape(data.shape), data)


@pytest.mark.parametrize(
    ("shape", "size"), [((8,), [8, 1, 0, 8, 0, 0]), ((3, 8), [8, 3, 0] * 2), ((2, 3, 8), [8, 3, 2] * 2)]
)
def test_a_kernel_can_ask_for_the_size(ctx, kernels, shape, size):
    surface, out = ctx.surface((*shape, 2), np.int16, channels=2), ctx.zeros(6, np.uint32)
    once(kernels["measure"], ctx.texture(surface), surface, out)
    assert out.download().tolist() == size


def test_handles_can_go_in_a_table(ctx, kernels):
    textures, out = [ctx.texture(np.float32([value])) for value in (3, 4, 5)], ctx.alloc(3, np.float32)
    table = ctx.upload([texture.handle for texture in textures], np.uint64)
    kernels["sample_table"].launch(table, out, grid=1, block=3)
    assert out.download().tolist() == [3, 4, 5]


def test_queued_work_and_graphs_keep_everything_alive(ctx, kernels, latch):
    out, kernel, row = ctx.zeros(3, np.float32), kernels["first_texel"], ctx.upload(np.float32([[8, 0]]))
    surface, queued = ctx.surface(2, np.float32), ctx.texture(np.float32([7]))
    textures = [ctx.texture(surface), ctx.texture(row)]
    with ctx.capture() as graph:
        surface.copy_from(row[0])
        once(kernel, textures[0], out[1:])
        once(kernel, textures[1], out[2:])
        with refused(rawcuda.CudaError, "a capture only records work"):
            surface.download()
        with refused(rawcuda.CudaError, "so it cannot create a texture"):
            ctx.texture(row)
    with latch.holding(ctx.stream):
        once(kernel, queued, out)
        del queued, textures, surface, row
        ctx.free_bytes()
    ctx.synchronize()
    graph.launch()
    assert out.download().tolist() == [7, 8, 8]


def test_making_them_does_not_spoil_another_librarys_capture(cu, ctx, their_stream):
    stream, buffer = ctx.wrap_stream(their_stream), ctx.zeros(4, np.float32)
    cu.cuStreamBeginCapture(stream.handle, raw.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        made = [ctx.texture(numbered(4)), ctx.texture(buffer), ctx.surface(4, np.float32)]
        made[-1].copy_from(buffer, stream=stream)
    finally:
        cu.cuStreamEndCapture(stream.handle, graph := raw.CUgraph())
    assert graph
    cu.cuGraphDestroy(graph)
    stream.close()


def test_closing_what_a_texture_reads_makes_it_unusable(ctx, kernels):
    out = ctx.zeros(1, np.float32)
    for memory, name in [
        (ctx.zeros((1, 4), np.float32), "buffer"),
        (ctx.surface((1, 4), np.float32), "surface"),
    ]:
        texture = ctx.texture(memory)
        once(kernels["first_texel"], texture, out)
        memory.close()
        with refused(rawcuda.ClosedError, f"is unusable: a {name} (float32[1, 4]) was closed"):
            once(kernels["first_texel"], texture, out)
        with refused(rawcuda.ClosedError, f"a {name} (float32[1, 4]) was closed"):
            ctx.texture(memory)


def test_closing_destroys_each_driver_object_once(spy):
    with rawcuda.Context(driver=spy) as ctx:
        for thing in ctx.texture(numbered(4)), ctx.surface(4, np.int8):
            spy.calls.clear()
            thing.close()
            destroyed = [name for name in spy.calls if "Destroy" in name and "Event" not in name]
            assert destroyed == [
                f"cu{'Tex' if thing.dtype == 'f4' else 'Surf'}ObjectDestroy",
                "cuArrayDestroy",
            ]


def test_the_parameter_must_be_a_handle(ctx, kernels, other_ctx):
    texture, out = ctx.texture(numbered(4)), ctx.zeros(4, np.float32)
    for arguments in [(texture, texture, out, out), (texture, 1, texture, out)]:
        with refused(rawcuda.ArgumentError, "which needs a parameter of type cudaTextureObject_t"):
            once(kernels["sample"], *arguments)
    with refused(rawcuda.ArgumentError, "got a texture (float32[4]) of another context"):
        once(kernels["first_texel"], other_ctx.texture(numbered(4)), out)
    typed = kernels["first_texel"].typed("cudaTextureObject_t texture, float* out")
    once(typed, texture, out)
    with refused(
        rawcuda.ArgumentError, "got a surface (float32[4]), which needs a parameter of type cudaSurf"
    ):
        once(typed, ctx.surface(4, np.float32), out)
    with refused(rawcuda.ArgumentError, "is no pointer"):
        once(typed, out, out)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "message"),
    [
        (4, "f8", {}, "a texel's dtype is one of uint8, "),
        ((2, 2, 3), "u1", {"channels": 3}, "never 3; pad the last axis to 4"),
        ((2, 2), "u1", {"channels": 4}, "with channels=4 the last axis must have that length"),
        ((2, 2, 2, 2), "f4", {}, "have 1 to 3 dimensions, and float32[2, 2, 2, 2] with channels=1 has 4"),
        ((0, 2), "f4", {}, "at least one texel"),
        ((1 << 18,), "u1", {}, "the width of a 1-dimensional texture is at most 131,072"),
        (4, "f4", {"filter": "cubic"}, "filter is 'nearest' or 'linear', got 'cubic'"),
        (4, "f4", {"address": "repeat"}, "address is 'clamp', 'border', 'wrap' or 'mirror'"),
        (4, "f4", {"address": ("clamp",) * 2}, "one for each dimension; got 2 for 1"),
        (4, "f4", {"address": "wrap"}, "address='wrap' needs normalized=True"),
        (4, "u1", {"filter": "linear"}, "uint8[4] needs as_float=True"),
        (4, "i4", {"as_float": True}, "32-bit integers can be neither filtered nor read as floats"),
    ],
)
def test_a_bad_texture_is_refused(ctx, shape, dtype, options, message):
    with refused(rawcuda.ArgumentError, message):
        ctx.texture(np.zeros(shape, dtype), **options)


@pytest.mark.parametrize(
    ("view", "options", "message"),
    [
        (lambda b: b.reshape(2, 2, 128), {}, "has 1 or 2 dimensions; pass channels="),
        (lambda b: b[:, ::2], {}, "the texels of a row must be contiguous"),
        (lambda b: b[:, 4:], {}, "the address must be a multiple of 512 bytes"),
        (lambda b: b.reshape(-1, 4), {}, "between rows must be a multiple of 32 bytes, and is 16; pad"),
        (lambda b: b[::-1], {}, "between rows must be 512 to 2,097,120 bytes, and is -512"),
        (lambda b: b[0], {"filter": "linear"}, "it is read with tex1Dfetch, which has no filter"),
    ],
)
def test_a_buffer_that_cannot_be_a_texture_is_refused(ctx, view, options, message):
    with refused(rawcuda.ArgumentError, message):
        ctx.texture(view(ctx.alloc((4, 128), np.float32)), **options)


def test_rows_that_are_too_far_apart_for_the_driver(ctx, monkeypatch):
    surface, far_apart = ctx.surface((2, 1), np.uint8), ctx.alloc((2, 65), np.uint8)[:, :1]
    # The real limit is 2 GiB, which would be slow to allocate.
    with monkeypatch.context() as patch:
        patch.setattr(ctx._resource.state, "device_attribute", {raw.CU_DEVICE_ATTRIBUTE_MAX_PITCH: 64}.get)
        with refused(rawcuda.ArgumentError, "copy_from takes rows that are at most 64 bytes apart"):
            surface.copy_from(far_apart)


def test_a_surface_refuses_what_does_not_fit(ctx):
    surface, buffer = ctx.surface((4, 4), np.float32), ctx.alloc((4, 4), np.float32)
    for mistake, message in [
        (lambda: surface.write(np.zeros(4, np.float32)), "takes shape (4, 4), got (4,)"),
        (lambda: surface.write(buffer), "for a device array, use copy_from"),
        (lambda: surface.copy_from(buffer.view(np.int32)), "copy_from takes float32[4, 4], got int32[4, 4]"),
        (lambda: surface.copy_to(buffer.T), "whose only gaps are between rows"),
        (lambda: ctx.texture(surface, channels=4), "got channels=4 for a surface with 1 channel"),
        (lambda: ctx.surface(1 << 16, np.uint8), "the width of a 1-dimensional surface is at most 32,768"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            mistake()


def test_they_work_in_debug_mode(debugged):
    kernels, data = load(debugged, "textures").kernels, numbered((3, 8))
    surface = debugged.surface(data.shape, np.float32)
    surface.copy_from(debugged.upload(data))
    move(debugged, kernels["move_4_trap"], surface, [(0, 0)], np.float32([1]), writes=True)
    np.testing.assert_array_equal(surface.download(), data)
    for source in (data, surface, debugged.upload(data)):
        found = sample(debugged, kernels, debugged.texture(source), centres(data.shape))
        np.testing.assert_array_equal(found[:, 0], data.ravel())
