"""What a NumPy user expects of a buffer, and what a launch makes of views."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import rawcuda
from tests.core.stand_ins import ByDLPack
from tests.support import kernel_of, load, once, refused

CUBE = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
KEYS = arrays.basic_indices(CUBE.shape, allow_newaxis=True)


@given(key=KEYS, pitched=st.booleans())
def test_a_view_its_transpose_and_its_copy_agree_with_numpy(ctx, key, pitched):
    view, expected = ctx.upload(CUBE, pitched=pitched)[key], CUBE[key]
    assert (view.ndim, view.size, view.device) == (expected.ndim, expected.size, ctx.device)
    for ours, theirs in [(view, expected), (view.T, expected.T)]:
        copy = ours.copy()
        assert (ours.shape, ours.download().tolist()) == (theirs.shape, theirs.tolist())
        assert (copy.shape, copy.download().tolist()) == (theirs.shape, theirs.tolist())
        assert ctx.lookup(copy.address).nbytes == theirs.nbytes


@given(key=KEYS, kind=st.sampled_from(["number", "array", "list", "row", "buffer", "foreign"]))
def test_assignment_agrees_with_numpy(ctx, key, kind):
    buffer, expected = ctx.upload(CUBE), CUBE.copy()
    value = np.asarray(-1 - CUBE[key])
    if kind == "number":
        value = -7
    elif kind == "row" and value.ndim and value.size:
        value = value[(0,) * (value.ndim - 1)]
    expected[key] = value
    if kind == "list" and value.size:
        value = value.tolist()
    elif kind in ("buffer", "foreign"):
        value = ctx.upload(value) if kind == "buffer" else ByDLPack(ctx.upload(value))
    buffer[key] = value
    assert buffer.download().tolist() == expected.tolist()


def test_assignment_of_records_and_of_an_overlapping_view(ctx):
    records, row = ctx.zeros(3, "i4,f4"), ctx.upload(CUBE[0, 0])
    records[1:] = 1, 2.5
    records[:2] = [(3, 4), (5, 6)]
    row[1:] = row[:-1]
    assert (records.download().tolist(), row.download().tolist()) == (
        [(3, 4), (5, 6), (1, 2.5)],
        [0, 0, 1, 2],
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (0, [1, 2], "cannot be assigned an array of shape (2,)"),
        (0, 1.5, "takes an integer"),
        (0, np.zeros(4), "convert it with .astype()"),
        (0, None, "got None"),
        (2, 1, "index 2 is outside axis 0"),
        ([0, 1], 1, "integers, slices and ..."),
    ],
)
def test_a_refused_assignment_changes_nothing(ctx, key, value, message):
    buffer = ctx.upload(CUBE)
    with refused(rawcuda.ArgumentError, message):
        buffer[key] = value
    assert np.array_equal(buffer.download(), CUBE)


@given(key=KEYS, shape=st.sampled_from([(-1,), (2, -1), (-1, 1, 2), (3, 4), (), (1, -1, 1)]))
def test_reshape_is_a_view_wherever_numpy_makes_one(ctx, key, shape):
    view = ctx.upload(CUBE)[key]
    try:
        expected = np.reshape(np.asarray(CUBE[key]), shape, copy=False)
    except ValueError:
        with refused(rawcuda.ArgumentError, "cannot reshape"):
            view.reshape(shape)
        return
    for reshaped in (view.reshape(shape), view.reshape(*shape)):
        assert (reshaped.address, reshaped.shape) == (view.address, expected.shape)
        assert reshaped.download().tolist() == expected.tolist()


def test_reshape_counts_in_c_order_whatever_the_buffers_order(ctx):
    fortran = ctx.upload(CUBE, order="F")
    with refused(rawcuda.ArgumentError, "its strides do not allow that without a copy"):
        fortran.reshape(-1)
    assert fortran.T.reshape(-1).download().tolist() == CUBE.T.reshape(-1).tolist()


def test_a_new_last_axis_can_be_viewed_as_bytes(ctx):
    view = ctx.upload(CUBE)[0, 0, :, None].view(np.uint8)
    assert view.download().tolist() == CUBE[0, 0, :, None].view(np.uint8).tolist()


@pytest.mark.parametrize("dtype", ["f4", "i1", "c16", "bfloat16", "i2,f8", "S3"])
@pytest.mark.parametrize("options", [{}, {"order": "F"}, {"pitched": True}], ids=str)
def test_zeros(ctx, dtype, options):
    ctx.upload(np.full(4096, 255, np.uint8))  # The next allocation may get this memory.
    assert not any(ctx.zeros((3, 5), dtype, **options).download().tobytes())


def test_a_copy_is_independent_and_comes_after_its_streams_work(ctx, latch):
    x, side = ctx.upload(np.int32([0])), ctx.create_stream(non_blocking=True)
    latch.hold(side)
    once(latch.kernels["store"], x, 5, stream=side)
    latch.open_soon()
    copy = x.copy(stream=side)
    x.close()
    assert copy.download() == 5


VIEWS = {
    "gaps": (lambda x: x[1, :, ::2], "gaps or a reversed axis"),
    "reversed": (lambda x: x[::-1], "gaps or a reversed axis"),
    "transposed": (lambda x: x[1].T, "transposed axes"),
}


@pytest.mark.parametrize(("select", "flaw"), VIEWS.values(), ids=VIEWS)
def test_a_strided_launch_gets_the_first_element_of_any_view(ctx, select, flaw):
    copy, out, view = load(ctx, "timing").kernels["copy"], ctx.alloc(1, np.int32), select(ctx.upload(CUBE))
    for launch in (
        lambda array: once(copy, out, array, strided=True),
        lambda array: copy.prepare(grid=1, block=1, strided=True)(out, array),
    ):
        for array in (view, view, ByDLPack(view)):
            out.fill(-1)
            launch(array)
            assert out.download() == select(CUBE).flat[0]
        with refused(rawcuda.ArgumentError, "takes int32 data"):
            launch(view.view(np.float32))
    with refused(rawcuda.ArgumentError, f"with {flaw}, which a pointer cannot describe"):
        once(copy, out, view)


def test_another_librarys_transposed_array_gives_one_warning(ctx):
    kernel, transposed = kernel_of(ctx, "_Z1kPi"), ByDLPack(ctx.upload(CUBE[0]).T)
    with pytest.warns(rawcuda.LayoutWarning, match="argument 1 .* in Fortran order") as warned:
        once(kernel, transposed)
    once(kernel, transposed)
    once(kernel_of(ctx, "_Z1kPi"), ctx.upload(CUBE, order="F"))
    assert [warning.filename.endswith("support.py") for warning in warned] == [True]
