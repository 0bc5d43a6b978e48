"""Tensor maps: their rules, and kernels that copy through them."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rawcuda
from rawcuda import raw
from rawcuda.core.tensor_map import Tiling, driver_arguments, violations
from rawcuda.core.types.layout import Layout, Region
from tests.support import is_allocated, load, once, only_gpu, refused

MATRIX = np.arange(40 * 64, dtype=np.float32).reshape(40, 64)


@pytest.fixture
def kernels(ctx):
    if ctx.device.compute_capability < (9, 0):
        pytest.skip("needs compute capability 9.0")
    return load(ctx, "tensor_maps").kernels


def read_box(ctx, kernels, tensor_map, y, x, dtype=np.float32):
    out = ctx.zeros(tensor_map.box_bytes, np.uint8)
    once(kernels["read_box"], tensor_map, tensor_map.box_bytes, x, y, out)
    return out.download().view(dtype).reshape(-1, tensor_map.box[-1])


@pytest.mark.parametrize(
    ("view", "box", "options", "message"),
    [
        (lambda b: b.view(np.complex128), (8, 8), {}, "an element must have 1, 2, 4 or 8 bytes, and has 16"),
        (lambda b: b[0, 0], (), {}, "must have 1 to 5 axes, and has 0"),
        (lambda b: b[None, None, None, None], (1, 1, 1, 1, 8, 8), {}, "must have 1 to 5 axes, and has 6"),
        (lambda b: b[:0], (8, 8), {}, "an axis must have 1 to 2**32 elements, and axis 0 has 0"),
        (lambda b: b[:, ::2], (8, 8), {}, "the last axis must be contiguous, and its stride is 8 bytes"),
        (lambda b: b.T, (8, 8), {}, "its stride is 256 bytes; map buffer.T instead"),
        (lambda b: b[:, 1:], (8, 8), {}, "the address must be a multiple of 16 bytes"),
        (lambda b: b[::-1], (8, 8), {}, "from 0 to 2**40 - 1 bytes, and that of axis 0 is -256"),
        (lambda b: b.reshape(-1, 10), (8, 8), {}, "a multiple of 16 bytes, and that of axis 0 is 40; pad"),
        (None, 8, {}, "box must have a number for each of the buffer's axes, and has 1"),
        (None, (257, 8), {}, "box[0] must be 1 to 256, and is 257"),
        (None, (8, 0), {}, "box[1] must be 1 to 256, and is 0"),
        (None, (8, 8.0), {}, "box is an integer or a sequence of them"),
        (None, (8, 6), {}, "a row of the box must be a multiple of 16 bytes, and box[-1] = 6 makes it 24"),
        (None, (256, 256), {}, "bytes of shared memory, and (256, 256) is 262,144"),
        (None, (8, 32), {"swizzle": 64}, "with swizzle=64 a row of the box must be at most that many bytes"),
        (None, (8, 8), {"swizzle": "128B"}, "swizzle is None, 32, 64 or 128, got '128B'"),
        (None, (8, 8), {"steps": (9, 1)}, "steps[0] must be 1 to 8, and is 9"),
        (None, (8, 8), {"steps": (1, 2)}, "the last axis cannot be stepped"),
        (None, (8, 8), {"interleave": 16}, "interleave needs a buffer with at least 3 axes"),
        (lambda b: b[None], (1, 8, 8), {"interleave": 32}, "interleave=32 needs swizzle=32, got None"),
        (lambda b: b[None, :, 4:], (1, 8, 8), {"interleave": 32, "swizzle": 32}, "a multiple of 32 bytes"),
        (None, (8, 8), {"l2_promotion": [64]}, "l2_promotion is None, 64, 128 or 256"),
        (lambda b: b.view(np.int32), (8, 8), {"fill": "nan"}, 'fill="nan" needs one of the dtypes float16'),
    ],
)
def test_a_broken_rule_is_named(ctx, view, box, options, message):
    buffer = ctx.alloc(MATRIX.shape, np.float32)
    with refused(rawcuda.ArgumentError, message):
        (view(buffer) if view else buffer).tensor_map(box, **options)


def mostly(random, usual, odd):
    return random.choice(odd if random.random() < 0.04 else usual)


def random_map(random, address):
    """Return a map whose every field is most often right, and otherwise just on or beyond a limit."""
    dtype = np.dtype(random.choice(["u1", "i2", "f2", "i4", "f4", "u8", "f8"]))
    outer = range(mostly(random, [0, 1, 1, 2, 2, 3, 4], [5]))
    shape = [mostly(random, [1, 8, 100], [0, 2**32, 2**32 + 1]) for _ in [*outer, -1]]
    strides = [mostly(random, [0, 32, 4096], [8, 16, 48, 2**40 - 32, 2**40]) for _ in outer]
    box = [mostly(random, [1, 2, 8, 57, 64], [0, 256, 257]) for _ in outer]
    box.append(mostly(random, [nbytes // dtype.itemsize for nbytes in (16, 32, 64, 128)], [1, 3, 256, 272]))
    steps = [mostly(random, [1, 1, 1, 2, 8], [0, 9]) for _ in outer] + [mostly(random, [1], [2])]
    region = Region(
        address + mostly(random, [0], [8, 16, 32]), Layout((*shape,), (*strides, dtype.itemsize), dtype, "C")
    )
    return region, Tiling(
        (*box,),
        (*steps,),
        interleave=random.choice([None, None, None, 16, 32]),
        swizzle=random.choice([None, None, 32, 64, 128]),
        l2_promotion=random.choice([None, 64, 128, 256]),
        fill=mostly(random, ["zero"], ["nan"]),
    )


@settings(max_examples=20)
@given(st.randoms(use_true_random=True))
def test_our_verdicts_are_the_drivers(cu, ctx, kernels, random):
    buffer, limit = ctx.alloc(64, np.uint8), ctx.device.attributes["max_shared_memory_per_multiprocessor"]
    verdicts = set()
    for _ in range(250):
        region, tiling = random_map(random, buffer.address)
        with ctx.activate():
            status = cu.unchecked.cuTensorMapEncodeTiled(raw.CUtensorMap(), *driver_arguments(region, tiling))
        problem = next(violations(region, tiling, limit), "")
        verdicts.add(bool(problem))
        # The driver lets three things pass. It ignores a step of the last axis, overlooks what cuda.h asks of
        # interleave=32, and rounds a stepped box down when it checks the size, though copies round it up.
        is_overlooked = "cannot be stepped" in problem or "needs swizzle=32" in problem
        if "shared memory" in problem:
            counted = math.prod(length // step for length, step in zip(tiling.box, tiling.steps, strict=True))
            is_overlooked = counted * region.layout.dtype.itemsize <= limit
        assert is_overlooked or bool(problem) == bool(status), (region, tiling, problem)
    assert verdicts == {False, True}


def test_a_kernel_reads_boxes(ctx, kernels):
    buffer = ctx.upload(MATRIX)
    plain = buffer.tensor_map((4, 8), l2_promotion=128)
    assert (plain.box, plain.box_bytes, len(bytes(plain))) == ((4, 8), 128, 128)
    np.testing.assert_array_equal(read_box(ctx, kernels, plain, 2, 12), MATRIX[2:6, 12:20])
    stepped = buffer[1::2, 4:].tensor_map((5, 8), steps=(2, 1))
    np.testing.assert_array_equal(read_box(ctx, kernels, stepped, 0, 0), MATRIX[1:10:4, 4:12])
    for fill, value in [("zero", 0), ("nan", np.nan)]:
        found = read_box(ctx, kernels, buffer.tensor_map((4, 8), fill=fill), 38, 60)
        np.testing.assert_array_equal(
            found, np.pad(MATRIX[38:, 60:], [(0, 2), (0, 4)], constant_values=value)
        )


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_a_swizzle_permutes_the_chunks_of_each_row(ctx, kernels, swizzle):
    found = read_box(ctx, kernels, ctx.upload(MATRIX).tensor_map((8, swizzle // 4), swizzle=swizzle), 0, 0)
    chunks = np.arange(8 * swizzle // 16)
    unswizzled = found.reshape(-1, 4)[chunks ^ (chunks >> 3) % (swizzle // 16)]
    np.testing.assert_array_equal(unswizzled.reshape(8, -1), MATRIX[:8, : swizzle // 4])


@only_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int16", "float8_e4m3fn"])
def test_pytorch_tensors_are_copied_through_maps(ctx, kernels, torch, dtype):
    source = (torch.arange(70 * 208, device="cuda") % 113).reshape(70, 208).to(getattr(torch, dtype))[:, 16:]
    target = torch.zeros(source.shape, device="cuda").to(source.dtype)
    to, start = (ctx.as_buffer(tensor).tensor_map((16, 32), swizzle=128) for tensor in (target, source))
    kernels["copy_boxes"].launch(to, start, to.box_bytes, *to.box, grid=(6, 5), block=1)
    assert torch.equal(target.float(), source.float())


def test_a_map_and_a_graph_keep_the_buffer_alive(ctx, kernels):
    buffer, out = ctx.upload(MATRIX), ctx.zeros(32, np.uint8)
    address, tensor_map = buffer.address, buffer.tensor_map((1, 8))
    del buffer
    with ctx.capture() as graph:
        once(kernels["read_box"], tensor_map, 32, 0, 1, out)
    del tensor_map
    ctx.synchronize()
    graph.launch()
    np.testing.assert_array_equal(out.download().view(np.float32), MATRIX[1, :8])
    graph.close()
    assert not is_allocated(address)


def test_a_launch_checks_the_map(ctx, kernels, other_ctx):
    buffer, out = ctx.upload(MATRIX), ctx.zeros(32, np.uint8)
    tensor_map = buffer.tensor_map((1, 8))
    with refused(
        rawcuda.ArgumentError, "argument 5 (char*) got a tensor map, which needs a parameter declared"
    ):
        once(kernels["read_box"], tensor_map, 32, 0, 0, tensor_map)
    with refused(rawcuda.ArgumentError, "got a tensor map of another context"):
        once(kernels["read_box"], other_ctx.upload(MATRIX).tensor_map((1, 8)), 32, 0, 0, out)
    buffer.close()
    with refused(rawcuda.ClosedError, "is unusable: a buffer (float32[40, 64]) was closed"):
        once(kernels["read_box"], tensor_map, 32, 0, 0, out)


def test_it_works_in_debug_mode(kernels, debugged):
    tensor_map = debugged.upload(MATRIX).tensor_map((4, 8))
    found = read_box(debugged, load(debugged, "tensor_maps").kernels, tensor_map, 2, 12)
    np.testing.assert_array_equal(found, MATRIX[2:6, 12:20])
