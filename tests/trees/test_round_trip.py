"""Random structures go up and come back with the same values, sharing and cycles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawcuda
from rawcuda.trees import Array, Pointer, Struct, Tree, double2, float4, layout
from tests.core.test_buffer import RECORD, distinct
from tests.support import load, once
from tests.trees.types import Node, Point


class Link(Struct):
    tag: np.uint8
    to: Pointer["Hub"]


class Hub(Struct, alignas=32):
    small: np.int8
    pair: double2
    link: Link
    links: Array[Link, 2]
    hubs: Array[Pointer["Hub"], 2]
    inner: Pointer[Link]
    points: Pointer[Point]
    quads: Pointer[float4]
    rows: Pointer[Pointer[np.int16]]
    anything: Pointer[None]


def assert_alike(sent, received):
    """The same values, and one received object for each one sent."""
    twins, pending = {}, [(sent, received)]
    while pending:
        a, b = pending.pop()
        if not isinstance(a, Struct | list | np.ndarray):
            assert a == b
        elif id(a) in twins:
            assert twins[id(a)] is b
        else:
            twins[id(a)] = b
            assert type(a) is type(b)
            if isinstance(a, np.ndarray):
                assert (b.shape, b.dtype) == (a.shape, a.dtype.newbyteorder("="))
                assert np.array_equal(a, b)
            elif isinstance(a, list):
                pending += zip(a, b, strict=True)
            else:
                pending += ((getattr(a, name), getattr(b, name)) for name in layout(type(a)).offsets)
    assert len({id(twin) for twin in twins.values()}) == len(twins)


PADDED = np.dtype([("a", "i1"), ("b", "f8")], align=True)
ARRAYS = st.builds(
    lambda shape, dtype, seed, step: distinct(shape, np.dtype(dtype), seed)[
        (*[slice(None, None, step)] * len(shape), ...)
    ],
    st.lists(st.integers(0, 3), max_size=2).map(tuple),
    st.sampled_from(["u1", "i4", ">i4", "f8", "c8", RECORD, PADDED]),
    st.integers(0, 9),
    st.sampled_from([1, 1, -2]),
)


@st.composite
def nested_lists(draw):
    lists = [[] for _ in range(draw(st.integers(1, 5)))]
    pool = [None, *lists, *draw(st.lists(ARRAYS, max_size=6)), Node(1), Point(1, 2)]
    for items in lists:
        items += [pool[index] for index in draw(st.lists(st.integers(0, len(pool) - 1), max_size=5))]
    return lists[0]


@st.composite
def hubs(draw):
    def one_of(choices):
        return [None, *choices][draw(st.integers(0, len(choices)))]

    every = [
        Hub(draw(st.integers(-128, 127)), np.array([index, 0.5])) for index in range(draw(st.integers(1, 4)))
    ]
    links = [Link(draw(st.integers(0, 255)), one_of(every)) for _ in range(3 * len(every) + 1)]
    rows = [np.arange(length, dtype=np.int16) for length in (0, 1, 3)]
    for index, hub in enumerate(every):
        hub.link, *hub.links = links[3 * index : 3 * index + 3]
        hub.hubs, hub.inner = [one_of(every), one_of(every)], one_of(links)
        hub.points = one_of([[], [Point(index, n) for n in range(3)]])
        hub.quads = one_of([distinct((n, 4), np.dtype("f4")) for n in (0, 2)])
        hub.rows = one_of([[], [one_of(rows), one_of(rows)]])
        hub.anything = one_of([*every, draw(ARRAYS), [one_of(every)]])
    return draw(st.sampled_from([every, every[0], links[0]]))


@given(nested_lists() | hubs())
def test_any_structure_makes_the_round_trip(ctx, value):
    with ctx.upload_tree(value) as tree:
        assert_alike(value, received := tree.download())
    with ctx.upload_tree(received) as again:
        assert_alike(value, again.download())


@given(hubs())
def test_every_node_is_aligned(ctx, value):
    with ctx.upload_tree([np.zeros(1, np.int8), value]) as tree:
        first = (
            tree[1][0] if isinstance(value, list) else tree[1] if isinstance(value, Hub) else tree[1]["to"]
        )
        for node, alignment in [(first, 32), *([(first["quads"], 16), (first["rows"], 8)] if first else [])]:
            assert node is None or node.address % alignment == 0


@given(
    st.lists(st.integers(0, 4), min_size=14, max_size=40),
    st.sampled_from(["plain", "shared", "mixed", "2-d"]),
)
def test_many_rows(ctx, lengths, kind):
    rows = [np.arange(index, index + length, dtype=np.int32) for index, length in enumerate(lengths)]
    rows += {"shared": rows[:2], "mixed": [np.ones(2)], "2-d": [np.ones((2, 2), np.int32)]}.get(kind, [])
    with ctx.upload_tree([rows, rows[3]]) as tree:
        assert_alike([rows, rows[3]], tree.download())


@pytest.mark.parametrize(
    "odd", [np.ones(0), np.ones((), "i4"), np.ones((0, 2), "i4"), np.ones(2, ">i4"), None], ids=repr
)
def test_one_odd_row_far_down_a_large_table(ctx, odd):
    rows = [np.arange(index % 5, dtype=np.int32) for index in range(3000)]
    rows[2500] = odd
    assert_alike(rows, ctx.upload_tree(rows).download())


@given(st.lists(st.lists(st.integers(-9, 9), max_size=4), min_size=1))
def test_flat_form(ctx, rows):
    flat = ctx.upload_flat(np.array(row, np.int16) for row in rows)
    assert flat.offsets.download().tolist() == np.cumsum([0, *map(len, rows)]).tolist()
    assert [row.tolist() for row in flat.download()] == rows
    with flat:
        assert not flat.values.closed
    assert (flat.values.closed, flat.offsets.closed) == (True, True)


def test_a_tree_is_one_allocation_and_one_copy(spy):
    with rawcuda.Context(driver=spy) as ctx:
        tree = ctx.upload_tree([[np.ones(3)] * 2, Node(1, Node(2), np.ones(2, np.float32))])
        assert isinstance(tree, Tree)
    assert [call for call in spy.calls if call.startswith(("cuMemAlloc", "cuMemcpy"))] == [
        "cuMemAlloc",
        "cuMemcpyHtoD",
    ]


def test_lists_nest_past_the_recursion_limit(ctx):
    value = []
    for _ in range(5000):
        value = [value]
    assert_alike(value, ctx.upload_tree(value).download())


def test_a_linked_list_of_a_million_nodes(ctx, on_gpu):
    head = None
    for value in range(1_000_000):
        head = Node(value % 7, head)
    tree = ctx.upload_tree(head)
    node, count = tree.download(), 0
    while node:
        node, count = node.next, count + node.value
    assert count == 2_999_997
    if on_gpu:  # one thread's million steps take the CPU driver minutes
        once(load(ctx, "structures").kernels["sum_list"], out := ctx.alloc((), np.int32), tree)
        assert out.download() == count
