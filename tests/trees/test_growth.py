"""Work on one part of a tree does not depend on the rest, and nothing recurses on the user's depth."""

import gc

import numpy as np
import pytest
from hypothesis import given

import rawcuda
from rawcuda.trees import Pointer, Struct, layout, serialization
from rawcuda.trees import tree as tree_module
from rawcuda.trees.tree import path_of, tree_layout_of
from tests.support import is_allocated, load, once, refused
from tests.trees.test_round_trip import assert_alike, hubs, nested_lists
from tests.trees.types import Node

BALLAST = list(np.zeros((40_000, 1), np.int8))


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of each read that a `Tree` makes itself, which leaves out those of a small part's nodes."""
    sizes, read = [], tree_module.read_region

    def read_and_count(owner, region):
        sizes.append(region.layout.nbytes)
        return read(owner, region)

    monkeypatch.setattr(tree_module, "read_region", read_and_count)
    return sizes


@given(nested_lists() | hubs())
def test_a_small_part_comes_back_without_the_rest(ctx, bytes_read, value):
    with ctx.upload_tree([value, np.zeros(1, np.int8)]) as tree, pytest.MonkeyPatch.context() as patch:
        patch.setattr("rawcuda.trees.partial_decode._BYTES_PER_STEP", 1)
        part = tree[0]
        bytes_read.clear()
        assert_alike(value, part.download())
        assert bytes_read == []


def test_only_a_large_part_reads_the_whole_block(ctx, bytes_read):
    tree = ctx.upload_tree([Node(1, Node(2), np.float32([3])), BALLAST])
    small, large = tree[0], tree[1]
    bytes_read.clear()
    assert (small.download().next.value, bytes_read) == (2, [])
    assert (len(large.download()), bytes_read) == (len(BALLAST), [tree_layout_of(tree).nbytes])


def test_a_small_part_follows_moved_pointers(ctx):
    tree, other = ctx.upload_tree([Node(1, None, np.float32([1, 2, 3])), BALLAST]), ctx.alloc(2, np.float32)
    set_pointer, slot = load(ctx, "structures").kernels["set_pointer"], layout(Node).offsets["samples"]
    node = tree[0]
    once(set_pointer, node.address + slot, node["samples"].address + 4)
    assert node.download().samples.tolist() == [2, 3]
    once(set_pointer, node.address + slot, other)
    assert node.download().samples.address == other.address
    once(set_pointer, node.address + slot, 0xDEAD0)
    with refused(rawcuda.AddressError, "root[0].samples points to 0xdead0"):
        node.download()


def chain_of_trees(ctx):
    first = head = ctx.upload(np.ones(2))
    for _ in range(1500):
        head = ctx.upload_tree([head])
    return first, head


def test_a_long_chain_of_trees_can_be_closed_at_its_far_end(ctx):
    first, head = chain_of_trees(ctx)
    set_pointer = load(ctx, "structures").kernels["set_pointer"]
    first.close()
    with refused(rawcuda.ClosedError, "root[0] points to a buffer (float64[2]) that was closed"):
        once(set_pointer, head, None)
    ctx.close()
    assert head.closed


def test_closing_the_head_frees_a_long_chain_of_trees(ctx):
    first, head = chain_of_trees(ctx)
    address = first.address
    del first
    head.close()
    assert not is_allocated(address)


def test_the_path_of_a_deep_view_stays_short(ctx):
    head = None
    for value in range(500):
        head = Node(value, head)
    view = ctx.upload_tree([head])[0]
    while following := view["next"]:
        view = following
    assert path_of(view).startswith("root[0].next")
    assert len(path_of(view)) <= 400


def struct_of(hint):
    return type("Outer", (Struct,), {"__annotations__": {"inner": hint}})


@pytest.mark.parametrize(
    ("wrap", "message"), [(struct_of, "more than 100 levels deep"), (lambda hint: Pointer[hint], "Outer")]
)
def test_types_that_nest_too_deeply_are_refused(ctx, wrap, message):
    hint = np.int32
    for depth in range(1, 1500):
        hint = wrap(hint)
        if depth == 99:
            assert ctx.alloc(1, struct_of(hint)).nbytes in (4, 8)
        if depth in (101, 1499):
            with refused(rawcuda.ArgumentError, message):
                layout(struct_of(hint))


def test_loading_unknown_structs_leaves_nothing_for_later_loads_to_search(ctx):
    saved = serialization.dump(tree_layout_of(ctx.upload_tree(Node(1)))).replace(b'"Node"', b'"Knot"')
    gc.collect()
    before = Struct.__subclasses__()
    loaded = serialization.load(saved)
    assert (loaded.root.group.element.name, Struct.__subclasses__()) == ("Knot", before)
