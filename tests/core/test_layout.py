"""Views, against NumPy's. None of this needs a driver."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import rawcuda
from rawcuda.core.types.layout import Layout, packer_for
from tests.support import refused


@given(st.data(), npst.array_shapes(min_dims=0, min_side=0, max_side=5), st.sampled_from("CF"))
def test_slicing_agrees_with_numpy(data, shape, order):
    array = np.empty(shape, np.int32, order)
    key = data.draw(npst.basic_indices(shape))
    key = key if isinstance(key, tuple) else (key,)
    view = array[key if ... in key else (*key, ...)]
    offset, layout = Layout.packed(shape, np.int32, order).select(key)
    assert layout.shape == view.shape
    assert layout.is_contiguous == view.flags[f"{order}_CONTIGUOUS"]
    if view.size:
        assert offset == view.ctypes.data - array.ctypes.data
        assert all(n == 1 or a == b for n, a, b in zip(view.shape, view.strides, layout.strides, strict=True))


@pytest.mark.parametrize(
    ("key", "is_whole"),
    [
        (..., True),
        (np.s_[1:3], True),
        (2, True),
        (np.s_[::2], False),
        (np.s_[:, :4], False),
        (np.s_[::-1], False),
    ],
)
def test_whole_rows_of_a_pitched_layout_have_no_gaps(key, is_whole):
    assert (
        Layout.packed((4, 5), np.int32).with_pitch(512).select(key)[1].is_addressable_by_pointer == is_whole
    )


@pytest.mark.parametrize(
    ("key", "kind", "message"),
    [
        (4, IndexError, "index 4 is outside axis 0 of int32[4, 5]"),
        ((0, -6), IndexError, "index -6 is outside axis 1"),
        ((0, 0, 0), IndexError, "too many indices for int32[4, 5]"),
        ([0, 1], TypeError, "a view is taken with integers, slices and ..., not list"),
        (True, TypeError, "not bool"),
        ((..., ...), TypeError, "not ellipsis"),
        (np.s_[::0], ValueError, "slice step cannot be zero"),
    ],
)
def test_bad_indices(key, kind, message):
    with refused(kind, message):
        Layout.packed((4, 5), np.int32).select(key)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1, np.int8), "a shape has no negative lengths"),
        ((2.0, np.int8), "a shape is an integer or a sequence of them, got 2.0"),
        (([1] * 65, np.int8), "at most 64 axes"),
        (((0, 2**63), np.int8), "more bytes than an address can count"),
        ((2, None), "a dtype is needed"),
        ((2, "floaty"), "'floaty' is not a dtype"),
        ((2, object), "dtype object has no bytes of its own"),
        ((2, np.int8, "K"), "order is 'C' or 'F'"),
    ],
)
def test_bad_shapes_and_dtypes(arguments, message):
    with refused(rawcuda.ArgumentError, message):
        Layout.packed(*arguments)


@given(
    st.integers(0, 9) | npst.array_shapes(min_dims=0, min_side=0, max_side=5),
    st.sampled_from(["u1", "f8", "i2,f4", "(2,3)f4"]),
)
def test_a_pools_quick_layout_is_the_general_one(shape, dtype):
    assert packer_for(dtype)(shape) == (Layout.packed(shape, dtype), np.empty(shape, dtype).nbytes)
