"""Data keeps its meaning in a tree: byte order, padding, masks, narrow floats and PyTorch's tensors."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import rawcuda
from rawcuda.core.types.dtypes import NARROW_FLOATS
from rawcuda.trees import Array, Pointer, Struct, layout, nv_bfloat162, serialization
from rawcuda.trees.tree import tree_layout_of
from tests.support import load, once, only_gpu, refused
from tests.trees.types import Node, Span

BFLOAT16, BFLOAT16_RECORD = np.dtype(ml_dtypes.bfloat16), NARROW_FLOATS["bfloat16"]
VALUES = np.array([1.5, -2], BFLOAT16)


class Layer(Struct):
    scale: ml_dtypes.float8_e5m2
    bias: ml_dtypes.bfloat16
    pair: nv_bfloat162
    table: Array[ml_dtypes.float8_e4m3fn, 2]
    weights: Pointer[BFLOAT16_RECORD] = None


class Vector(Struct):
    values: Array[np.float32, 2]


@pytest.mark.parametrize("count", [1, 40])  # Many rows take another route than a few.
def test_a_record_of_big_endian_arrays_is_swapped(ctx, count):
    rows = [np.array([([1, 2, 3],)], [("position", ">f4", (3,))]) for _ in range(count)]
    assert ctx.upload_tree(rows)[-1].view(np.float32, 3).download().tolist() == [1, 2, 3]
    assert ctx.upload_flat(rows).values[-1:].view(np.float32, 3).download().tolist() == [1, 2, 3]


@pytest.mark.parametrize("count", [1, 40])
def test_a_record_keeps_its_padding(ctx, count):
    padded = np.dtype({"names": ["a", "b"], "formats": ["i1", "i4"], "offsets": [0, 4], "itemsize": 12})
    rows = [np.array([(1, 2)], padded) for _ in range(count)]
    for buffer in (ctx.upload_tree(rows)[0], ctx.upload_flat(rows).values):
        assert (buffer.dtype, buffer.download()[0].tolist()) == (padded, (1, 2))


MASKED = np.ma.array(np.float32([1, 2]), mask=[True, False])
PLAIN_ROWS = list(np.ones((2000, 2), np.float32))
WITH_MASKS = {
    "root": MASKED,
    "root[0]": [MASKED],
    "root[2000]": [*PLAIN_ROWS, MASKED],
    "root.data": Span(MASKED, 2),
    "root.samples": Node(1, None, [1.0, np.ma.masked]),
    "root.value": Node(np.ma.masked),
    "root[1].value": [Node(1), Node(np.ma.array(np.int32(1), mask=True))],
    "root[1].values": [Vector(np.float32([1, 2])), Vector(MASKED)],
    "root.values": Vector(list(MASKED)),
}


@pytest.mark.parametrize("path", WITH_MASKS)
def test_a_mask_is_never_dropped_on_the_way_up(ctx, path):
    with refused(rawcuda.ArgumentError, f"{path} would lose a masked array's mask"):
        ctx.upload_tree(WITH_MASKS[path])


def test_a_mask_is_never_dropped_by_the_other_routes(ctx):
    tree, module = ctx.upload_tree(PLAIN_ROWS[:1]), load(ctx, "structures")
    for route in [
        lambda: ctx.upload_flat([*PLAIN_ROWS, MASKED]),
        lambda: ctx.upload_flat(MASKED.reshape(1, 2)),
        lambda: tree.__setitem__(0, MASKED),
        lambda: module.globals["span"].write(Span(MASKED, 2)),
        lambda: once(module.kernels["scale_span"], Span(None, np.ma.masked), 1),
    ]:
        with refused(rawcuda.ArgumentError, "would lose a masked array's mask"):
            route()


def test_narrow_floats_are_fields_like_any_other(ctx):
    assert layout(Layer).offsets == {"scale": 0, "bias": 2, "pair": 4, "table": 8, "weights": 16}
    tree = ctx.upload_tree(Layer(0.5, 1.5, (1, 2), [3, 4], [1.5, -2]))
    assert tree["bias"].view(np.uint16).download() == 0x3FC0
    tree["scale"] = 0.25
    layer = tree.download()
    assert (layer.scale, layer.bias, layer.pair.tolist(), layer.table.tolist()) == (0.25, 1.5, [1, 2], [3, 4])
    assert (layer.weights.dtype, layer.weights.tolist()) == (BFLOAT16, [1.5, -2])
    assert repr(ctx.upload_tree(layer).download()) == repr(layer)


@pytest.mark.parametrize("dtype", [BFLOAT16, BFLOAT16_RECORD], ids=["ml_dtypes", "record"])
def test_both_spellings_are_one_type(ctx, dtype):
    array = VALUES.view(dtype)
    for weights in (array, ctx.upload(array)):
        tree = ctx.upload_tree(Layer(1, 1, array, [0, 0], weights))
        assert tree["weights"].download().tobytes() == tree["pair"].download().tobytes() == VALUES.tobytes()
    assert ctx.upload_flat([array, VALUES]).values.download().tobytes() == 2 * VALUES.tobytes()

    rows = ctx.upload_tree([array.copy() for _ in range(40)])
    saved = serialization.load(serialization.dump(tree_layout_of(rows)))
    assert rows.download()[39].dtype == saved.groups[1].element.dtype == dtype


def test_another_float_is_not_taken_for_a_narrow_one(ctx):
    for value, message in [
        (
            Layer(1, 1, (1, 1), [0, 0], np.float16([1])),
            "root.weights takes bfloat16, got an array of float16",
        ),
        (Layer(1, 1, (1, 1), [0, 0], ctx.alloc(1, np.float16)), "root.weights takes bfloat16, got a buffer"),
        (Layer(1e6, 1, (1, 1), [0, 0]), "root.scale takes float8_e5m2, which 1000000.0 overflows"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            ctx.upload_tree(value)
    rows = ctx.upload_tree([VALUES, VALUES.view(BFLOAT16_RECORD)])
    with refused(rawcuda.ArgumentError, "takes int32**, got a tree of bfloat16**"):
        once(load(ctx, "arguments").kernels["first_of_rows"], ctx.alloc(1, np.int32), rows)


def test_a_kept_tree_of_narrow_floats_comes_back_as_it_was(ctx, keeper):
    keeper.put("layer", Layer(0.5, 1.5, (1, 2), [3, 4], VALUES))
    layer = keeper.get("layer").download()
    assert (type(layer), layer.bias, layer.weights.tolist()) == (Layer, 1.5, [1.5, -2])


def test_host_tensors_are_arrays(ctx):
    torch = pytest.importorskip("torch")
    matrix, weights = torch.arange(6.0).reshape(2, 3), torch.tensor([1.5, -2], dtype=torch.bfloat16)
    rows = ctx.upload_tree([matrix.T, torch.nn.Parameter(matrix), weights, weights]).download()
    assert [rows[0].tolist(), rows[1].tolist()] == [matrix.T.tolist(), matrix.tolist()]
    assert (rows[2].tobytes(), rows[2] is rows[3]) == (VALUES.tobytes(), True)
    layer = ctx.upload_tree(Layer(1, weights[0], weights, [0, 0], weights)).download()
    assert (layer.bias, layer.pair.tolist(), layer.weights.tolist()) == (1.5, [1.5, -2], [1.5, -2])
    assert ctx.upload_tree(matrix).download().tolist() == matrix.tolist()
    assert [row.tolist() for row in ctx.upload_flat(matrix).download()] == matrix.tolist()
    with refused(rawcuda.ArgumentError, "root.data takes float32, got an array of bfloat16"):
        ctx.upload_tree(Span(weights, 2))
    with (
        warnings.catch_warnings(action="ignore"),
        refused(rawcuda.ArgumentError, "root[0] would lose a masked"),
    ):
        ctx.upload_tree([torch.masked.masked_tensor(matrix, matrix > 1)])


@only_gpu
def test_device_tensors_are_pointed_to_and_pinned_ones_are_copied(ctx):
    torch = pytest.importorskip("torch")
    weights = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    with ctx.activate():  # PyTorch would otherwise leave the context current.
        on_device, pinned = weights.cuda(), weights.pin_memory()
        tree = ctx.upload_tree([Layer(1, 1, (0, 0), [0, 0], on_device), pinned])
        assert tree[0]["weights"].address == on_device.data_ptr()
        assert tree[1].download().tobytes() == VALUES.tobytes()
