import ctypes

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import rawcuda
from rawcuda import raw
from tests.support import is_allocated, refused

RECORD = np.dtype([("id", ">i2"), ("position", "f4", 3), ("tag", "S1")])
DTYPES = st.sampled_from(["u1", "<i2", ">i4", "f8", "c16", "S3", RECORD]).map(np.dtype)
SHAPES = npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)


def distinct(shape, dtype, seed=0):
    """Random bytes that are no NaN in any float."""
    count = int(np.prod(shape)) * dtype.itemsize
    return np.random.default_rng(seed).integers(1, 120, count, np.uint8).view(dtype).reshape(shape)


def assert_same(found, expected):
    assert found.shape == expected.shape
    assert found.dtype == expected.dtype.newbyteorder("=")
    assert found.tobytes() == expected.astype(found.dtype).tobytes()


@st.composite
def keys(draw, shape):
    key = draw(npst.basic_indices(shape, allow_ellipsis=False))
    return (*key, ...) if isinstance(key, tuple) else (key, ...)


@st.composite
def placements(draw, shape):
    return {"order": draw(st.sampled_from("CF")), "pitched": len(shape) > 1 and draw(st.booleans())}


@given(st.data(), SHAPES, DTYPES)
def test_any_array_makes_the_round_trip(ctx, data, shape, dtype):
    array = distinct(shape, dtype)[data.draw(keys(shape))]
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    with ctx.upload(array, **data.draw(placements(array.shape))) as buffer:
        assert (buffer.shape, buffer.nbytes) == (array.shape, array.nbytes)
        assert_same(buffer.download(), array)


@given(st.data(), SHAPES, DTYPES)
def test_a_view_reads_writes_and_fills_just_its_elements(ctx, data, shape, dtype):
    mirror, key = distinct(shape, dtype), data.draw(keys(shape))
    with ctx.upload(mirror, **data.draw(placements(shape))) as buffer:
        view = buffer[key]
        assert_same(view.download(), mirror[key])
        mirror[key] = distinct(view.shape, dtype, seed=1)
        view.write(mirror[key])
        assert_same(buffer.download(), mirror)
        element = data.draw(st.sampled_from([np.zeros((), dtype), distinct((), dtype, seed=2)]))
        mirror[key] = element
        view.fill(element)
        assert_same(buffer.download(), mirror)


@given(st.data(), SHAPES, DTYPES)
def test_copies_between_any_two_layouts(ctx, data, shape, dtype):
    key, content = data.draw(keys(shape)), distinct(shape, dtype, seed=1)
    mirror = distinct(shape, dtype)
    flips = (*(slice(None, None, data.draw(st.sampled_from([1, 1, -1]))) for _ in mirror[key].shape), ...)
    target, source = (ctx.upload(array, **data.draw(placements(shape))) for array in (mirror, content))
    target[key].copy_from(source[key][flips])
    mirror[key] = content[key][flips]
    assert_same(target.download(), mirror)


@pytest.mark.parametrize(
    ("dtype", "value"), [("S3", b"ab"), (np.longdouble, 1.5), (bool, True), ("c16", 1 - 2j)]
)
def test_fill_takes_a_python_value_of_any_dtype(ctx, dtype, value):
    (buffer := ctx.alloc(3, dtype)).fill(value)
    assert buffer.download().tolist() == [value] * 3


def test_a_copy_may_overlap_itself(ctx):
    buffer = ctx.upload(np.arange(100_000))
    buffer[1:].copy_from(buffer[:-1])
    assert buffer.download().tolist() == [0, *range(99_999)]


def test_a_2d_copy_that_the_driver_refuses_goes_through_the_host(spy):
    with rawcuda.Context(driver=spy) as ctx:
        target, source = ctx.alloc((3, 2), np.int64), ctx.upload(np.arange(12).reshape(3, 4))
        spy.fail_once("cuMemcpy2DAsync", raw.CUDA_ERROR_INVALID_VALUE)
        target.copy_from(source[:, :2])
        assert not spy.hooks
        assert target.download().tolist() == [[0, 1], [4, 5], [8, 9]]


def test_a_pitched_matrix_takes_one_driver_call_each_way(spy):
    with rawcuda.Context(driver=spy) as ctx:
        ctx.upload(np.zeros((7, 100, 20), np.float32), pitched=True).download()
    assert sum(call.startswith("cuMemcpy") for call in spy.calls) == 2


@pytest.mark.parametrize(("order", "stored"), [("C", [0, 1, 2, 3, 4, 5]), ("F", [0, 3, 1, 4, 2, 5])])
def test_the_order_on_the_device_is_the_one_asked_for(ctx, order, stored):
    for host_order in "CF":
        buffer = ctx.upload(np.arange(6).reshape(2, 3).copy(host_order), order=order)
        assert ctx.borrow(buffer.address, 6, buffer.dtype).download().tolist() == stored
        assert buffer.download().flags[f"{order}_CONTIGUOUS"]


def test_pitch(ctx):
    pitched = ctx.upload(np.arange(60, dtype=np.float32).reshape(3, 20), pitched=True)
    assert pitched.pitch_bytes == pitched.pitch_elements * 4 == pitched.strides[0] > 80
    assert ctx.borrow(pitched.address + pitched.pitch_bytes, (), np.float32).download() == 20
    assert ctx.alloc((3, 20), np.float32).pitch_elements == 20
    with refused(rawcuda.ArgumentError, "is no whole number of its 15-byte elements; step by pitch_bytes"):
        _ = ctx.alloc((2, 2), RECORD, pitched=True).pitch_elements
    with refused(rawcuda.ArgumentError, "only a buffer with rows can be pitched"):
        ctx.alloc(5, np.int8, pitched=True)


def test_views_as_other_types(ctx):
    buffer = ctx.upload(np.ones((2, 2), np.float32))
    assert buffer.view(np.uint32).download().tolist() == [[0x3F800000] * 2] * 2
    assert buffer.view(np.complex64).download().tolist() == [[1 + 1j]] * 2
    assert buffer.view(np.float32, 4).shape == (4,)
    for view, arguments, message in [
        (buffer, (np.float32, 5), "float32[2, 2] is 16 bytes, but float32[5] is 20"),
        (buffer, (np.complex128,), "rows of 8 bytes do not divide into complex128"),
        (buffer[:, 0], (np.float32, 2), "has gaps, so it cannot take another shape"),
        (buffer[:, 0], (np.uint8,), "has no contiguous rows to view as uint8"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            view.view(*arguments)


def test_a_view_keeps_the_memory_and_closes_alone(ctx):
    buffer = ctx.upload(np.arange(4))
    address, (first, second) = buffer.address, (buffer[:2], buffer[2:])
    del buffer
    first.close()
    assert (first.closed, second.closed) == (True, False)
    assert second.download().tolist() == [2, 3]
    ctx.lookup(address).close()
    assert second.closed
    assert not is_allocated(address)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ([[1, 2], [3, 4]], np.float32, np.float32([[1, 2], [3, 4]])),
        (range(3), np.uint8, np.uint8([0, 1, 2])),
        ([], np.int32, np.int32([])),
        (1j, np.complex64, np.complex64(1j)),
        ([(1, 2.5)], "i2,f4", np.array([(1, 2.5)], "i2,f4")),
        ([(b"ab", "é")], "S3,U1", np.array([(b"ab", "é")], "S3,U1")),
        (b"ab", None, np.uint8([97, 98])),
        ((ctypes.c_float * 2)(1, 2), None, np.float32([1, 2])),
        (np.timedelta64(3, "s"), None, np.timedelta64(3, "s")),
        (np.broadcast_to(np.int8(1), (2, 3)), None, np.ones((2, 3), np.int8)),
    ],
)
def test_other_things_that_upload(ctx, value, dtype, expected):
    assert_same(ctx.upload(value, dtype).download(), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ([1, 2],),
            "upload cannot tell which C type a list stands for; say it, as in np.array(..., np.float32)",
        ),
        (([1.5], np.int32), "upload takes an integer, got the float 1.5"),
        (([300], np.uint8), "upload takes 0 to 255, got 300"),
        (([1e39], np.float32), "upload takes float32, which 1e+39 overflows"),
        (([[1], [2, 3]], np.int32), "upload takes rows of one length, got ragged ones"),
        (([np.ones(2), np.ones((2, 3))], float), "upload takes rows of one length, got ragged ones"),
        (([b"long"], "S3"), "upload takes |S3, got b'long'"),
        (([(1, 2, 3)], "i2,f4"), "takes records as tuples of (f0, f1), got (1, 2, 3)"),
        ((np.array([None]),), "upload cannot take dtype object, which has no bytes of its own"),
        ((np.ma.array([1], mask=[True]),), "would lose a masked array's mask"),
        (("text",), "upload takes a NumPy, ctypes or bytes value, got a str"),
    ],
)
def test_what_does_not_upload(ctx, arguments, message):
    with refused(rawcuda.ArgumentError, message):
        ctx.upload(*arguments)


def test_a_refused_change_changes_nothing(ctx, other_ctx):
    buffer = ctx.upload(np.float32([1, 2]))
    for change, value, message in [
        (buffer.write, np.zeros(2), "a buffer (float32[2]) takes float32, got an array of float64"),
        (buffer.write, np.float32([1, 2, 3]), "takes shape (2,), got (3,)"),
        (buffer.write, 0, "to set every element, use fill"),
        (buffer.write, buffer, "to copy between buffers, use copy_from"),
        (buffer.fill, [1, 2], "is filled with one value"),
        (buffer.copy_from, np.float32([3, 4]), "for host data, use write"),
        (buffer.copy_from, ctx.alloc(2, np.int32), "cannot copy int32[2] to float32[2]"),
        (buffer.copy_from, other_ctx.alloc(2, np.float32), "of another context"),
        (np.asarray, buffer, "is on the device; download() gives a NumPy array"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            change(value)
    assert buffer.download().tolist() == [1, 2]


def test_out_of_memory(ctx):
    with refused(MemoryError, "no room for uint8[1125899906842624]: 1,125,899,906,842,624 bytes asked"):
        ctx.alloc(2**50, np.uint8)
    with refused(rawcuda.ArgumentError, "needs more bytes than an address can count"):
        ctx.alloc((2**40, 2**40), np.uint8)


def test_garbage_is_collected_before_memory_is_said_to_be_out(spy):
    with rawcuda.Context(driver=spy) as ctx:
        cycle = [ctx.alloc(1, np.int8)]
        cycle.append(cycle)
        del cycle
        spy.hooks["cuMemAlloc"] = lambda: None if "cuMemFree" in spy.calls else raw.CUDA_ERROR_OUT_OF_MEMORY
        assert ctx.alloc(2, np.int8).shape == (2,)


def test_more_than_4_gib(ctx):
    if ctx.free_bytes() < 16 << 30:
        pytest.skip("needs 16 GiB of device memory")
    array = np.zeros(2**29 + 8, np.int64)
    array[:: 2**26] = np.arange(1, 10)
    with ctx.upload(array) as buffer:
        assert buffer[:: 2**28].download().tolist() == [1, 5, 9]  # further apart than any pitch
        buffer[-3:].fill(2**40 + 1)
        array[-3:] = 2**40 + 1
        assert np.array_equal(buffer.download(), array)
        buffer.view(np.uint8).fill(1)
        assert buffer[-1].download() == 0x0101010101010101


def test_a_column_of_many_rows(ctx):
    array = np.arange(400_000, dtype=np.int32).reshape(-1, 2)
    buffer = ctx.upload(array)
    buffer[:, 0].fill(7)
    column = ctx.alloc(len(buffer), np.int32)
    column.copy_from(buffer[:, 1])
    assert np.array_equal(column.download(), array[:, 1])
    assert set(buffer[:, 0].download()) == {7}
