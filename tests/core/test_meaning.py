"""Host data arrives with its meaning, or is refused, whichever way it takes to the device."""

import ctypes

import numpy as np
import pytest

import rawcuda
from tests.core.stand_ins import ByDLPack, ByInterface
from tests.support import HEADER, kernel_of, once, refused


def through_global(ctx, array, native):
    text = f"{HEADER}.visible .global .align 8 .b8 g[{native.nbytes}];"
    variable = ctx.load(text.encode()).globals["g"]
    variable.write(array)
    return ctx.lookup(variable.address)


def through_parameter(ctx, array, native):
    body = "".join(f"ld.param.u8 %h, [x+{i}]; st.u8 [%out+{i}], %h;" for i in range(native.nbytes))
    kernel = kernel_of(ctx, "k", f".param .align 8 .b8 x[{native.nbytes}]", body)
    once(kernel, out := ctx.alloc(native.nbytes, np.uint8), array)
    return out


def through_method(store):
    def route(ctx, array, native):
        store(buffer := ctx.alloc(native.shape, native.dtype), array)
        return buffer

    return route


# Each route takes a value and an array of its shape and native dtype, and returns the buffer that got it.
ROUTES = {
    "upload": lambda ctx, array, native: ctx.upload(array),
    "upload with a dtype": lambda ctx, array, native: ctx.upload(array, native.dtype),
    "a pool's upload": lambda ctx, array, native: ctx.create_pool().upload(array),
    "write": through_method(rawcuda.Buffer.write),
    "write_async": through_method(rawcuda.Buffer.write_async),
    "assignment": through_method(lambda buffer, array: buffer.__setitem__(..., array)),
    "a global": through_global,
    "a parameter": through_parameter,
}
every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)

BIG_ENDIAN = {
    "plain": ">f4",
    "complex": ">c8",
    "a record": [("a", ">i2"), ("b", "<i2")],
    "an array field": [("p", ">f4", (3,))],
    "an array of records": [("p", [("q", ">u2", (2, 2)), ("r", "u1", (2,))], (2,))],
}


def counting(dtype):
    """Return two elements in native byte order whose bytes are all different."""
    native = np.dtype(dtype).newbyteorder("=")
    return np.arange(1, 1 + 2 * native.itemsize, dtype=np.uint8).view(native)


@every_route
@pytest.mark.parametrize("dtype", BIG_ENDIAN.values(), ids=BIG_ENDIAN)
def test_big_endian_data_lands_in_native_order(ctx, route, dtype):
    native = counting(dtype)
    assert route(ctx, native.astype(dtype), native).download().tobytes() == native.tobytes()


@pytest.mark.parametrize("dtype", BIG_ENDIAN.values(), ids=BIG_ENDIAN)
def test_big_endian_data_is_swapped_for_fill_and_refused_where_it_would_be_shared(ctx, dtype):
    native = counting(dtype)
    swapped, buffer, pinned = native.astype(dtype), ctx.upload(native), ctx.pinned(2, dtype)
    buffer.fill(swapped[1:].reshape(()))
    assert buffer.download().tobytes() == 2 * native[1].tobytes()
    foreign = ByInterface(buffer, typestr=swapped.dtype.str, descr=swapped.dtype.descr)
    for share, array in [
        (ctx.register, swapped),
        (ctx.as_buffer, pinned.view(dtype)),
        (ctx.as_buffer, foreign),
    ]:
        with refused(rawcuda.ArgumentError, "the other byte order"):
            share(array)
    with refused(rawcuda.ArgumentError, "that shape and dtype"):
        buffer.download(swapped)


def test_a_big_endian_ctypes_array_is_swapped(ctx):
    assert ctx.upload((ctypes.c_int32.__ctype_be__ * 2)(1, 2)).download().tolist() == [1, 2]


def test_a_global_takes_the_bytes_of_ctypes_arrays_that_numpy_cannot_read(ctx):
    variable = ctx.load(f"{HEADER}.visible .global .align 8 .b8 g[16];".encode()).globals["g"]
    for first, wrap in enumerate((lambda array: array, memoryview)):
        variable.write(wrap((ctypes.c_void_p * 2)(first, 7)))
        assert variable.read(np.uint64).tolist() == [first, 7]


def test_reading_device_bytes_in_the_other_order_gives_a_warning(ctx):
    swapped = np.array([1], ">u4")
    in_global = ctx.load(f"{HEADER}.visible .global .align 4 .b8 g[4];".encode()).globals["g"]
    for read in (ctx.upload(swapped.tobytes()).view, in_global.read):
        with pytest.warns(rawcuda.LayoutWarning, match="read as uint32, not as >u4") as warned:
            read(">u4")
        assert warned[0].filename == __file__
    assert ctx.upload(swapped).view(swapped.dtype).download() == 1


class Variable:
    """As a netCDF variable does, this gives a masked array to NumPy."""

    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array


class OtherMaskedArray(np.ndarray):
    """As Astropy's masked arrays do, this has a mask but does not come from numpy.ma."""

    mask = property(lambda self: self > 1)


MASKED = np.ma.array(np.float32([1, 2]), mask=[False, True])


@every_route
@pytest.mark.parametrize(
    "array", [MASKED, Variable(MASKED), MASKED.data.view(OtherMaskedArray)], ids=lambda a: type(a).__name__
)
def test_a_mask_is_never_dropped(ctx, route, array):
    with refused(rawcuda.ArgumentError, "mask"):
        route(ctx, array, MASKED.data)


def test_a_mask_is_not_dropped_by_the_other_ways_in_or_out(ctx):
    vector, matrix, pinned = (
        ctx.alloc(2, np.float32),
        ctx.alloc((1, 2), np.float32),
        ctx.pinned(2, np.float32),
    )
    real = kernel_of(ctx, "_Z1kPff", ".param .f32 x")
    for mistake in (
        lambda: matrix.write([MASKED]),
        lambda: matrix.write([Variable(MASKED)]),
        lambda: vector.write([1, np.ma.masked]),
        lambda: vector.fill(np.ma.masked),
        lambda: vector.fill(np.ma.array(np.float32(1), mask=True)),
        lambda: ctx.upload([(MASKED,)], [("p", "f4", 2)]),
        lambda: vector.download(MASKED.copy()),
        lambda: vector.download_async(MASKED.copy()),
        lambda: ctx.register(MASKED.copy()),
        lambda: ctx.as_buffer(np.ma.array(pinned, mask=[False, True])),
        lambda: vector.copy_from(ByInterface(vector, mask=vector)),
    ):
        with refused(rawcuda.ArgumentError, "mask"):
            mistake()
    with refused(rawcuda.ArgumentError, "takes float32"):
        once(real, vector, np.ma.masked)


def test_a_record_may_have_a_field_called_mask(ctx):
    records = np.rec.array([(1, 2)], [("value", "i4"), ("mask", "i4")])
    assert ctx.upload(records).download().tolist() == [(1, 2)]


@pytest.mark.parametrize("flag", ["is_neg", "is_conj"])
def test_a_device_array_that_is_lazily_negated_or_conjugated_is_refused(ctx, flag):
    x = ctx.alloc(1, np.float32)
    lazy = ByDLPack(x)
    setattr(lazy, flag, lambda: True)
    pointer = ctx.load(f"{HEADER}.visible .global .align 8 .u64 g;".encode()).globals["g"]
    for use in (ctx.as_buffer, x.copy_from, pointer.point_to, lambda a: once(kernel_of(ctx, "_Z1kPf"), a)):
        with refused(rawcuda.ArgumentError, f"pass its .resolve_{flag[3:]}()"):
            use(lazy)


@pytest.mark.parametrize("dtype", ["i4", "i4,i4"])
def test_lists_that_are_nested_without_end_are_refused(ctx, dtype):
    deep, endless = [], []
    endless.append(endless)
    for _ in range(5000):
        deep = [deep]
    for value in (deep, endless):
        with pytest.raises(rawcuda.ArgumentError):
            ctx.upload(value, dtype)
