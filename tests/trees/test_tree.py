"""Trees with kernels, views, buffers and mistakes."""

import numpy as np
import pytest

import rawcuda
from rawcuda.trees import Struct, Tree, layout, short2
from tests.support import is_allocated, load, once, refused
from tests.trees.test_round_trip import Hub, Link
from tests.trees.types import Node, Path, Point, Span

NEXT, SAMPLES = (layout(Node).offsets[name] for name in ("next", "samples"))


@pytest.fixture
def module(ctx):
    return load(ctx, "structures")


@pytest.fixture
def set_pointer(module):
    return lambda place, target: once(module.kernels["set_pointer"], place, target)


def chain(*values):
    return Node(values[0], chain(*values[1:]), np.float32([values[0], 0, 0])) if values else None


def test_kernels_read_each_form(ctx, module):
    whole, real = ctx.alloc((), np.int32), ctx.alloc((), np.float32)
    path = Path(Point(0, 1), [Point(0, 0), Point(20, 0)], 2, [Point(0, 0), Point(300, 0)])
    for name, value, out, expected in [
        ("sum_list", chain(1, 2, 3), whole, 6),
        ("deep", [None, [np.int32([4, 5, 6])]], whole, 6),
        ("walk", path, real, 321),
    ]:
        once(module.kernels[name], out, ctx.upload_tree(value))
        assert out.download() == expected


def test_the_way_back_follows_a_kernels_relinking(ctx, module):
    tree = ctx.upload_tree([chain(1, 2, 3)])
    once(module.kernels["reverse_list"], tree)
    (head,) = tree.download()
    assert [head.value, head.next.value, head.next.next.value, head.next.next.next] == [3, 2, 1, None]
    assert tree[0]["next"]["samples"].download().tolist() == [2, 0, 0]


def test_one_row_or_field_is_read_or_rewritten_alone(ctx):
    tree = ctx.upload_tree(
        [np.arange(3), np.ones((2, 2)), None, Path(Point(1, 2), [Point(3, 4)], 1, [Point(5, 6)] * 2)]
    )
    tree[0].write([7, 8, 9])
    tree[-1]["corners", 1]["y"].write(60)
    assert (len(tree), tree[1].shape, tree[2]) == (4, (2, 2), None)
    assert repr(tree[3]["points"][0].download()) == "Point(x=3.0, y=4.0)"
    first, *_, path = tree.download()
    assert (first.tolist(), [corner.y for corner in path.corners]) == ([7, 8, 9], [6, 60])
    tree[3].close()
    assert not tree.closed
    for take, kind, message in [
        (lambda: tree[4], IndexError, "index 4 is outside axis 0"),
        (lambda: tree[:2], TypeError, "root is taken one item at a time, as in tree[0]"),
        (
            lambda: tree[3]["corners"],
            TypeError,
            "root[3].corners is taken one item at a time, as in tree['corners', 0]",
        ),
        (
            lambda: tree[3]["corner"],
            KeyError,
            "Path has no field 'corner'; it has origin, points, count, corners",
        ),
    ]:
        with refused(kind, message):
            take()


def test_a_tree_goes_wherever_a_buffer_goes(ctx, module):
    rows, out = module.globals["rows_global"], ctx.alloc((), np.int32)
    ctx.resident["rows"] = ctx.upload_tree([np.int32([4])])
    rows.point_to(ctx.resident.pop("rows"))
    once(module.kernels["first_of_global_rows"], out)
    assert out.download() == 4
    address = rows.target().detach()
    found = ctx.lookup(float(address))
    assert isinstance(found, Tree)
    assert found.download()[0].tolist() == [4]
    found.close()
    with refused(rawcuda.ClosedError, "global 'rows_global' points to a tree (uint64[1]) that was closed"):
        once(module.kernels["first_of_global_rows"], out)


def test_a_tree_of_the_wrong_numbers_is_refused(ctx):
    first_of_rows, out = load(ctx, "arguments").kernels["first_of_rows"], ctx.alloc(1, np.int32)
    once(first_of_rows, out, ctx.upload_tree([np.int32([1])]))
    with refused(rawcuda.ArgumentError, "argument 2 (int**) takes int32**, got a tree of float32**"):
        once(first_of_rows, out, ctx.upload_tree([np.float32([1])]))
    with refused(rawcuda.ArgumentError, "got a list; ctx.upload_tree() puts a structure on the device"):
        once(first_of_rows, out, [np.int32([1])])


def test_a_buffer_is_pointed_to_and_kept_alive(ctx):
    buffer = ctx.upload(np.float32([1, 2, 3]))
    tree, address = ctx.upload_tree(Node(0, None, view := buffer[1:])), buffer.address
    assert tree.download().samples is tree["samples"] is view
    del buffer, view
    ctx.synchronize()
    assert tree["samples"].download().tolist() == [2, 3]
    tree.close()
    assert not is_allocated(address)


def test_closing_a_leaf_refuses_launches_until_no_pointer_leads_to_it(ctx, module, set_pointer):
    leaf, out = ctx.upload(np.float32([1])), ctx.alloc((), np.int32)
    inner = ctx.upload_tree(Node(2, None, leaf))
    outer, slot = ctx.upload_tree(Node(1, inner)), inner.address + SAMPLES
    sum_list = module.kernels["sum_list"].prepare(grid=1, block=1)
    sum_list(out, outer)
    holder = load(ctx, "structures")
    holder.globals["rows_global"].point_to(outer)
    leaf.close()
    for use in (
        lambda: sum_list(out, inner),
        lambda: sum_list(out, outer),
        lambda: once(holder.kernels["sum_list"], out, None),
        inner.download,
        lambda: inner["samples"],
    ):
        with refused(rawcuda.ClosedError, "root.samples points to a buffer (float32[1]) that was closed"):
            use()
    set_pointer(slot, None)
    once(holder.kernels["sum_list"], out, outer)
    assert out.download() == 3


def test_pointers_that_a_kernel_moved_to_other_valid_places(ctx, set_pointer):
    tree, other = ctx.upload_tree(chain(1, 2, 3)), ctx.upload(np.float32([7, 8, 9]))
    set_pointer(tree.address + SAMPLES, tree["samples"].address + 4)
    set_pointer(tree["next"].address + SAMPLES, other.address + 4)
    node = tree.download()
    assert node.samples.tolist() == tree["samples"].download().tolist() == [0, 0]
    assert node.next.samples.download().tolist() == [8, 9]


@pytest.mark.parametrize(
    ("field", "target", "message"),
    [
        (
            SAMPLES,
            lambda tree: 0xDEAD0,
            "root[1].next.samples points to 0xdead0, which is neither in the tree nor in",
        ),
        (SAMPLES, lambda tree: 2**64 - 8, "root[1].next.samples points to 0xfffffffffffffff8"),
        (SAMPLES, lambda tree: tree[1].address, "root[1].next.samples is a pointer to float32, but 0x"),
        (SAMPLES, lambda tree: tree[1]["samples"].address + 1, "bytes into the tree's float32[3]"),
        (NEXT, lambda tree: tree[1].address + 8, "is 8 bytes into the tree's Node"),
    ],
)
def test_a_pointer_that_leads_nowhere_is_an_error_with_its_path(ctx, set_pointer, field, target, message):
    tree = ctx.upload_tree([None, chain(1, 2)])
    set_pointer(tree[1]["next"].address + field, target(tree))
    for follow in (
        tree.download,
        tree[1].download,
        lambda: tree[1]["next"]["samples" if field == SAMPLES else "next"],
    ):
        with refused(rawcuda.AddressError, message):
            follow()
    set_pointer(tree[1].address + NEXT, None)
    assert tree.download()[1].next is None  # what cannot be reached does not matter


def long_chain_ending_in(node):
    for _ in range(2000):
        node = Node(0, node)
    return node


class Spot(Struct):
    at: short2


SHARED = np.ones((1, 4), np.float32)
BAD = {
    "root[1].next.samples takes float32, got an array of float64": [None, Node(1, Node(2, None, np.ones(2)))],
    "root.next.value has no value": Node(1, Node()),
    "root.points has no value": Path(Point(0, 0)),
    "root[1].value takes -2147483648 to 2147483647, got 2147483648": [Node(1), Node(2**31)],
    "root.value takes an integer, got the float 1.5": Node(1.5),
    "root.value takes shape (), got (2,)": Node([1, 2]),
    "root[1].at takes shape (2,), got (3,)": [Spot((1, 2)), Spot((1, 2, 3))],
    "root.at takes int16, got an array of int64": Spot(np.int64([1, 2])),
    "root.at takes -32768 to 32767, got 40000": Spot((1, 40000)),
    "root.x takes float32, which 1e+39 overflows": Point(1e39, 0),
    "root[0][1] cannot take dtype object": [[None, np.array([None])]],
    "root[0][0] takes an array, a list, a Struct, a Buffer or None, got the int 1; numbers go in an array": [
        [1, 2]
    ],
    "root.next is a Node*, which cannot point to a Point": Node(1, Point(0, 0)),
    "root.next is a Node*, which cannot point to the int 4096": Node(1, 4096),
    "root.origin takes a Point, got None": Path(None, None, 0, []),
    "root.points[1] takes a Point, got a tuple": Path(
        Point(0, 0), [Point(0, 0), (0, 0)], 0, [Point(0, 0)] * 2
    ),
    "root.corners takes a list of 2, got 1 items": Path(Point(0, 0), None, 0, [Point(0, 0)]),
    "root(.next x 2,000).value takes an integer, got the float 0.5": long_chain_ending_in(Node(0.5)),
    "root is a list, an array or a Struct, got None": None,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_with_its_path_before_anything_is_allocated(spy, message):
    with rawcuda.Context(driver=spy) as ctx, refused(rawcuda.ArgumentError, message):
        ctx.upload_tree(BAD[message])
    assert "cuMemAlloc" not in spy.calls


def test_leaves_that_cannot_be_pointed_to(ctx, other_ctx):
    def hub(quads, anything=None):
        links = [Link(0, None) for _ in range(3)]
        return Hub(0, (0, 0), links[0], links[1:], [None, None], None, None, quads, None, anything)

    (closed := ctx.alloc(1, np.float32)).close()
    for value, message in [
        (Span(ctx.alloc(1, np.int32), 1), "root.data takes float32, got a buffer (int32[1])"),
        (Span(ctx.alloc(4, np.float32)[::2], 1), "root.data got a view (float32[2]) with gaps"),
        ([other_ctx.alloc(1, np.int8)], "root[0] got a buffer (int8[1]) of another context"),
        ([closed], "root[0] is unusable: a buffer (float32[1]) was closed"),
        (hub(np.ones(6, np.float32)), "root.quads is a float4*, so its shape must end in (4,), got (6,)"),
        (hub(ctx.alloc(8, np.float32)[1:]), "root.quads needs 16-byte alignment"),
        (hub(SHARED, SHARED), "root.anything points to it as float32, but another pointer has it as float4"),
    ]:
        with refused(rawcuda.Error, message):
            ctx.upload_tree(value)


def test_a_struct_by_value(ctx, module):
    scale, data = module.kernels["scale_span"], ctx.upload(np.float32([1, 2]))
    once(scale, Span(data, 2), 10)
    assert data.download().tolist() == [1, 20]
    data.close()
    for value, message in [
        (
            Span(np.float32([1]), 1),
            "argument 1 (Span) cannot be passed: root.data points to host data; give it a Buffer",
        ),
        (
            Span(data, 2),
            "argument 1 (Span) is unusable: root.data is unusable: a buffer (float32[2]) was closed",
        ),
        (Span(None, 0.5), "root.count takes an integer"),
        (Point(0, 0), "takes 16 bytes, got a Point of 8"),
    ]:
        with refused(rawcuda.Error, message):
            once(scale, value, 1)


@pytest.mark.parametrize("on_device", [False, True])
def test_a_struct_in_a_global_keeps_what_it_points_to(ctx, module, on_device):
    span, data = module.globals["span"], np.float32([1, 2])
    span.write(Span(ctx.upload(data) if on_device else data, 2))
    ctx.synchronize()
    once(module.kernels["scale_global_span"], 10)
    address, count = span.read(Span).tolist()
    assert (span.target(offset=0).download().tolist(), count) == ([1, 20], 2)
    with refused(rawcuda.ArgumentError, "global 'span' has 16 bytes, but a Node takes 24 bytes"):
        span.write(Node(1))
    span.write(Span(None, 0))
    assert not is_allocated(address)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "upload_flat takes one row or more"),
        ([np.ones(2), np.ones(2, np.float32)], "rows[1] is float32, but rows[0] is float64"),
        ([np.ones(2), [1.0]], "rows[1] cannot tell which C type a list stands for"),
        ([np.ones((2, 2))], "rows[0] has shape (2, 2), but a row has one axis"),
        ([np.array([None])], "rows[0] cannot take dtype object"),
    ],
)
def test_rows_that_have_no_flat_form(ctx, rows, message):
    with refused(rawcuda.ArgumentError, message):
        ctx.upload_flat(rows)


def test_assignment_writes_numbers_and_never_pointers(ctx):
    tree = ctx.upload_tree([chain(1, 2), np.int32([1, 2]), None, [np.int32([3])]])
    tree[0]["value"], tree[0]["samples"], tree[1] = 7, 0.5, ctx.upload(np.int32([8, 9]))
    for holder, key, value, reason in [
        (tree, 2, [1], "it is a null pointer"),
        (tree, 1, None, "None would change a pointer"),
        (tree, 3, 0, "it is a table or a struct"),
        (tree[0], "next", tree[0], "it is a table or a struct"),
    ]:
        with refused(rawcuda.ArgumentError, f"{reason}. Assignment only writes numbers"):
            holder[key] = value
    node, row, _, table = tree.download()
    assert (node.value, node.next.value, node.samples.tolist()) == (7, 2, [0.5] * 3)
    assert (row.tolist(), table[0].tolist()) == ([8, 9], [3])


def test_only_a_node_without_pointers_can_be_copied(ctx):
    tree = ctx.upload_tree([Path(Point(1, 2), None, 0, [Point(0, 0)] * 2)])
    assert tree[0]["origin"].copy().download().tolist() == (1, 2)
    for node in (tree, tree[0]):
        with refused(rawcuda.ArgumentError, "the copy would point into the original"):
            node.copy()


def test_reshaping_a_tree_gives_a_plain_view_of_its_root(ctx):
    tree = ctx.upload_tree([np.int32([1]), None])
    for view in (tree.T, tree.reshape(-1, 1), tree.view(np.uint64)):
        assert (type(view), view.download().ravel().tolist()) == (rawcuda.Buffer, [tree[0].address, 0])
