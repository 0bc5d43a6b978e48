"""An access is checked against the one object that its pointer came from."""

import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rawcuda
from rawcuda.core.types.layout import Layout, Region
from rawcuda.debug.mode.kernels.bounds import Bounds
from tests.debug.support import caught, mistake, only_on_gpu
from tests.support import load, once, only_linux


@pytest.fixture
def ctx(checking):
    return checking()


@pytest.fixture
def kernels(ctx):
    return {**load(ctx, "mistakes").kernels, **load(ctx, "bounds").kernels}


def zeros(ctx, shape=4):
    return ctx.upload(np.zeros(shape, np.int32))


def distance(start, end):
    return (end.address - start.address) // 4


@pytest.mark.parametrize("source", ["context", "pool"])
def test_a_jump_into_a_live_neighbour(ctx, kernels, source):
    allocator = ctx if source == "context" else ctx.create_pool()
    x, neighbour = allocator.alloc(4, np.int32), allocator.alloc(4, np.int32)
    neighbour.fill(0)
    kind, text = mistake(kernels["poke"], x, distance(x, neighbour))
    assert kind == "out_of_bounds"
    assert f"of an allocation (16 bytes at {x.address:#x}), at PTX line" in text
    assert "(bounds.cu:9)" in text
    assert f"\n  the address is 0 bytes into an allocation (16 bytes at {neighbour.address:#x})" in text
    assert neighbour.download().tolist() == [0] * 4


def test_a_pointer_in_a_struct_has_its_own_object(ctx, kernels):
    class Pair(ctypes.Structure):
        _fields_ = [("count", ctypes.c_int), ("left", ctypes.c_void_p), ("right", ctypes.c_void_p)]

    left, right = zeros(ctx), zeros(ctx)
    pair = Pair(4, left.address, right.address)
    once(kernels["poke_right"], pair, 3)
    assert (
        f"(16 bytes at {right.address:#x}), at"
        in mistake(kernels["poke_right"], pair, distance(right, left))[1]
    )
    assert (left.download().tolist(), right.download().tolist()) == ([0] * 4, [0, 0, 0, 7])


def test_a_jump_from_a_global_into_a_buffer(ctx):
    module, x = load(ctx, "bounds"), zeros(ctx)
    _, text = mistake(module.kernels["poke_global"], distance(module.globals["first_global"], x))
    assert "of global 'first_global' (16 bytes" in text
    assert x.download().tolist() == [0] * 4


def test_a_pointer_that_walks_keeps_its_object(ctx, kernels):
    x = zeros(ctx, 21)
    _, text = mistake(kernels["walk"], x, 23)
    assert "is 0 bytes past the end" in text
    assert "2 accesses were skipped" in text
    assert x.download().tolist() == [7] * 21


def test_pointers_whose_origin_is_in_doubt_give_no_false_report(ctx, kernels):
    a, b = zeros(ctx), zeros(ctx)
    for name, *arguments in [
        ("poke_either", a, b, True),
        ("poke_by_distance", a, b),
        ("poke_by_offset", ctx.upload([b.address - 8], np.uint64), 8),
        ("poke", b.address - 4, 1),
        ("poke", None, b.address // 4),
    ]:
        b.fill(0)
        once(kernels[name], *arguments)
        assert (a.download().tolist(), b.download().tolist()) == ([0] * 4, [7, 0, 0, 0]), name
    once(kernels["poke_before"], a.address + 16)
    assert a.download().tolist() == [0, 0, 0, 7]
    assert "0 bytes past the end" in mistake(kernels["poke_either"], a, b, True, block=5)[1]


def test_a_borrowed_part_of_an_allocation_is_its_own_object(ctx, kernels):
    whole = zeros(ctx, 8)
    part = ctx.borrow(whole.address, 4, np.int32)
    assert "0 bytes past the end of a buffer of int32[4] (16 bytes" in mistake(kernels["poke"], part, 4)[1]
    once(kernels["poke"], whole[:4], 4)


def test_each_launch_in_a_graph_has_its_own_objects(ctx, kernels):
    a, b = zeros(ctx), zeros(ctx)
    with ctx.capture() as graph:
        once(kernels["poke"], a, 0)
        once(kernels["poke"], b, 1)
    graph.launch()
    graph.launches[0].update(a, distance(a, b))
    _, text = caught(graph.launch)
    assert f"(16 bytes at {a.address:#x}), at PTX line" in text
    assert "\n  the kernel was given its arguments at tests/" in text
    assert (a.download().tolist(), b.download().tolist()) == ([7, 0, 0, 0], [0, 7, 0, 0])


def test_the_kinds(ctx, kernels):
    x = zeros(ctx, 8)
    with zeros(ctx) as gone:
        stale = gone.address
    launches = {
        "freed": ("poke", stale, 0),
        "misaligned": ("poke", x.address + 2, 0),
        "out_of_bounds": ("poke", None, 0),
    }
    assert [mistake(kernels[name], *rest)[0] for name, *rest in launches.values()] == list(launches)
    assert mistake(kernels["to_a_constant"])[0] == "read_only"


@pytest.mark.parametrize(
    ("name", "argument", "kind", "message"),
    [
        (
            "past_shared",
            8,
            "out_of_bounds",
            "0 bytes past the end of shared variable 'past_shared(int*, int)::first'",
        ),
        ("past_shared", -1, "out_of_bounds", "4 bytes before the start of shared variable"),
        ("past_shared", 101, "out_of_bounds", "4 bytes past the end of the dynamic shared memory (0 bytes"),
        ("past_local", 9, "out_of_bounds", "4 bytes past the end of a local variable (32 bytes"),
        ("read_constant", 4, "out_of_bounds", "0 bytes past the end of global 'constants' (16 bytes"),
        (
            "misuse_heap",
            0,
            "out_of_bounds",
            "0 bytes past the end of a block from a kernel's malloc (16 bytes",
        ),
        ("misuse_heap", 1, "freed", "0 bytes into a block from a kernel's malloc (16 bytes"),
        ("misuse_heap", 2, "freed", "which was freed"),
    ],
)
def test_the_other_kinds_of_memory(ctx, kernels, name, argument, kind, message):
    out = zeros(ctx)
    found, text = mistake(kernels[name], out, argument)
    assert (found, message in text, text.endswith("the context is still usable")) == (kind, True, True), text
    once(kernels["read_constant"], out, 3)
    assert out[0].download() == 9


@only_on_gpu
def test_a_shared_pointer_of_unknown_origin_stays_in_shared_memory(ctx, kernels):
    out = zeros(ctx)
    once(kernels["read_either_shared"], out, 7, True, block=8)
    assert out[0].download() == 2
    assert (
        "of the block's shared memory"
        in mistake(kernels["read_either_shared"], out, 100_000, True, block=8)[1]
    )


def test_exact_views(checking):
    ctx = checking(exact_views=True)
    poke, matrix = load(ctx, "bounds").kernels["poke"], zeros(ctx, (4, 6))
    once(poke, matrix[1], 5)
    assert (
        "0 bytes past the end of argument 1, a view of int32[6] (24 bytes" in mistake(poke, matrix[1], 6)[1]
    )
    assert "4 bytes before the start of argument 1" in mistake(poke, matrix[1], -1)[1]
    once(poke, matrix[:, 1:3], 7, strided=True)
    assert "falls between the elements of a view" in mistake(poke, matrix[:, 1:3], 8, strided=True)[1]
    assert np.flatnonzero(matrix.download()).tolist() == [8, 11]


def test_the_padding_of_a_pitched_row_counts_only_with_exact_views(checking):
    for exact_views in (False, True):
        ctx = checking(exact_views=exact_views)
        poke, rows = load(ctx, "bounds").kernels["poke"], ctx.alloc((3, 5), np.int32, pitched=True)
        once(poke, rows, rows.pitch_elements + 4)
        if exact_views:
            assert mistake(poke, rows, 5)[0] == "out_of_bounds"
        else:
            once(poke, rows, 5)


@settings(max_examples=60)
@given(st.data())
def test_a_views_bounds_admit_exactly_its_elements(data):
    whole = np.arange(4 * 5 * 6, dtype=np.int32).reshape(4, 5, 6)
    view = whole[tuple(data.draw(st.slices(n)) for n in whole.shape)].transpose(
        data.draw(st.permutations(range(3)))
    )
    bounds = Bounds.of_view(
        Region(view.ctypes.data, Layout.strided(view.shape, view.strides, view.dtype)), ""
    )
    addresses = whole.ctypes.data + 4 * np.arange(whole.size, dtype=np.uint64)
    is_inside = (bounds.start <= addresses) & (addresses < bounds.end) & ~bounds.is_in_gap(addresses, 4)
    assert np.flatnonzero(is_inside).tolist() == sorted(view.ravel())


def test_a_pytorch_storage_in_pinned_memory(ctx, kernels):
    torch = pytest.importorskip("torch")
    memory = ctx.pinned(8, np.int32)
    memory[:] = 0
    tensor = ctx.as_buffer(torch.from_numpy(memory[:4])[:2])
    once(kernels["poke"], tensor, 3)
    assert (
        "0 bytes past the end of the storage of a Tensor of int32[2] (16 bytes"
        in mistake(kernels["poke"], tensor, 4)[1]
    )
    assert memory.tolist() == [0, 0, 0, 7, 0, 0, 0, 0]
    found = rawcuda.explain(torch.from_numpy(memory[2:6])[1:], ctx)
    assert (found.base, found.offset, found.nbytes) == (memory.ctypes.data + 8, 4, 16)


@only_linux
def test_the_pieces_of_a_reservation_are_one_object(ctx, kernels):
    piece = (2 << 20) // 4
    with ctx.reserve(8 * piece, np.int32) as reservation:
        first = reservation.resize(piece)
        reservation.resize(2 * piece).close()
        reservation.resize(3 * piece).close()
        once(kernels["poke"], first, 3 * piece - 1)
        once(kernels["poke_by_offset"], ctx.upload([first.address], np.uint64), 4 * piece)
        assert "past the end of a mapping" in mistake(kernels["poke"], first, 8 * piece - 1)[1]
