"""Pointer structures, whose inner pointers must hold in every process."""

import pickle

import numpy as np
import pytest

import rawcuda
from rawcuda.trees import Pointer, Struct, Tree
from tests.keeper.support import entries, started
from tests.support import in_child, load, once, only_linux, refused
from tests.trees.types import Node, Path, Point

pytestmark = only_linux


def chain(count):
    head = None
    for value in range(count, 0, -1):
        head = Node(value, head, np.float32([value]))
    return head


def test_a_kernel_in_another_process_follows_the_pointers(keeper):
    keeper.put("list", chain(100))
    printed = in_child(
        started("""
        tree, out = keeper.get("list", read_only=True), ctx.alloc(1, np.int32)
        once(load(ctx, "structures").kernels["sum_list"], out, tree)
        head = tree.download()
        print(out.download(), type(head).__name__, head.next.value, head.next.samples, end=" ")
        print(tree["next"]["value"].download())
    """)
    )
    assert printed == "[5050] Node 2 [2.] 2\n"


def test_the_classes_of_this_process_are_used(keeper):
    points = [Point(1, 2), Point(3, 4)]
    keeper.put("x", [Path(Point(5, 6), points, 2, [Point(7, 8), points[0]]), chain(2), np.eye(2), None, []])
    path, head, eye, null, empty = keeper.get("x").download()
    assert (type(path), type(path.origin), type(head.next)) == (Path, Point, Node)
    assert ([point.y for point in path.points], path.corners[1].x) == ([2, 4], 1)
    assert (eye.tolist(), null, empty) == ([[1, 0], [0, 1]], None, [])


def test_a_class_of_the_same_name_but_another_layout_is_not(keeper):
    class Cell(Struct):
        value: np.int32
        origin: Pointer[Point]

    in_child(
        started("""
        from rawcuda.trees import Pointer, Struct
        from tests.trees.types import Point
        class Cell(Struct):
            value: np.float32
            origin: Pointer[Point]
        keeper.put("x", Cell(1.5, Point(2, 3)))
    """)
    )
    cell = keeper.get("x").download()
    assert (type(cell) is Cell, cell.value, type(cell.origin), cell.origin.y) == (False, 1.5, Point, 3)


def test_a_device_tree_is_kept_as_kernels_left_it(ctx, keeper):
    kernels, tree = load(ctx, "structures").kernels, ctx.upload_tree([chain(3), np.int32([1, 2, 3]), None])
    once(kernels["reverse_list"], tree)
    once(kernels["set_pointer"], tree.address + 16, tree[1][1:])
    keeper.put("whole", tree)
    keeper.put("part", tree[0])
    tree.close()
    kept = keeper.get("whole")
    head, numbers, rest = kept.download()
    assert ([head.value, head.next.value, head.next.next.value], rest.tolist()) == ([3, 2, 1], [2, 3])
    assert kept[2].address == kept[1].address + 4
    assert numbers.tolist() == [1, 2, 3]
    assert keeper.get("part").download().next.value == 2


def test_it_is_checked_as_any_tree_is(ctx, keeper):
    keeper.put("rows", [np.float32([1]), np.float32([2, 3])])
    rows, out = keeper.get("rows"), ctx.alloc(2, np.int32)
    assert isinstance(ctx.lookup(rows.address), Tree)
    with refused(rawcuda.ArgumentError, "takes int32**, got a tree of float32**"):
        once(ctx.load("ptx/rows.ptx").kernels["sum_rows"], sums := out, rows, sums, 2)


@pytest.mark.parametrize("is_uploaded", [False, True])
def test_it_cannot_point_outside_itself(ctx, keeper, is_uploaded):
    value = [np.int32([1]), Node(1, None, ctx.alloc(3, np.float32))]
    with refused(
        rawcuda.ArgumentError, "cannot point outside itself, but root[1].samples points to <Buffer float32[3]"
    ):
        keeper.put("x", ctx.upload_tree(value) if is_uploaded else value)
    assert entries(keeper) == []


def test_a_wild_pointer_is_not_kept(ctx, keeper):
    tree = ctx.upload_tree([None])
    once(load(ctx, "structures").kernels["set_pointer"], tree, 0x1234)
    with refused(rawcuda.AddressError, "root[0] points to 0x1234"):
        keeper.put("x", tree)


def test_a_large_layout_and_views_of_a_tree_pickle(keeper):
    rows = [np.arange(length % 7, dtype=np.int32) for length in range(20_000)]
    keeper.put("x", [rows, chain(3)])
    kept = keeper.get("x")
    with kept[1]["next"] as node, kept[0][19_998] as row:
        twins = pickle.loads(pickle.dumps([node, row]))
        assert [twin.address for twin in twins] == [node.address, row.address]
    assert (twins[0].download().next.value, twins[1].download().tolist()) == (3, rows[19_998].tolist())
    del twins
