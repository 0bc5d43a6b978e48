"""The kinds of the CPU driver's reports in debug mode, and the finer points of unwritten values."""

import numpy as np
import pytest

import rawcuda
from rawcuda.shipped import ptx_path
from tests.cpu.checking import HEADER, checked_context, mistake_of
from tests.support import load


@pytest.fixture
def ctx():
    with checked_context() as context:
        yield context


@pytest.fixture
def is_unwritten(ctx):
    """Return a function that says whether a kernel gets a report for adding up some floats."""
    axpy = ctx.load(ptx_path("vector")).kernels["axpy"]

    def is_unwritten(x):
        error = mistake_of(axpy, ctx.upload(np.zeros(x.size, np.float32)), x, 1, x.size, grid=1, block=x.size)
        assert error is None or error.kind == "uninitialized"
        return error is not None

    return is_unwritten


KINDS = {
    "before a buffer": (lambda x: ("store", x, -3), "out_of_bounds"),
    "far from all memory": (lambda x: ("store", 0x1234_0000_0000, 0), "out_of_bounds"),
    "past a global": (lambda x: ("past_a_global", 5), "out_of_bounds"),
    "past shared memory": (lambda x: ("past_shared", x, 8), "out_of_bounds"),
    "below local memory": (lambda x: ("past_local", x, -2), "out_of_bounds"),
    "past a block from malloc": (lambda x: ("misuse_heap", x, 0), "out_of_bounds"),
    "a freed block": (lambda x: ("misuse_heap", x, 1), "freed"),
    "a second free": (lambda x: ("misuse_heap", x, 2), "freed"),
    "a vector": (lambda x: ("load4", x, x.address + 4), "misaligned"),
    "a constant": (lambda x: ("to_a_constant",), "read_only"),
    "a skipped barrier": (lambda x: ("skip_barrier", x), "barrier"),
    "two barriers": (lambda x: ("two_barriers",), "barrier"),
    "a deadlock": (lambda x: ("crossed_waits",), "barrier"),
    "a stack overflow": (lambda x: ("endless_recursion", x), "other"),
    "a trap": (lambda x: ("trap",), "other"),
}


@pytest.mark.parametrize("case", KINDS)
def test_each_mistake_has_its_kind_and_leaves_the_context_usable(case):
    with checked_context(races=False, uninitialized=False) as ctx:
        launch, kind = KINDS[case]
        kernels, x = load(ctx, "mistakes").kernels, ctx.upload(np.ones(64, np.int32))
        name, *arguments = launch(x)
        assert (
            mistake_of(kernels[name], *arguments, grid=1, block=64 if kind == "barrier" else 1).kind == kind
        )
        x.write(np.zeros(64, np.int32))
        assert mistake_of(kernels["store"], x, 63, grid=1, block=1) is None
        assert x.download()[63] == 1


def test_copies_and_fills_write_exactly_their_bytes(ctx, is_unwritten):
    x = ctx.alloc(8, np.float32)
    x[:3].write([1, 2, 3])
    x[4:].fill(0)
    assert [is_unwritten(x[i : i + 1]) for i in range(8)] == [i == 3 for i in range(8)]


def test_a_copy_on_the_device_carries_what_was_never_written(ctx, is_unwritten):
    source, target = ctx.alloc(4, np.float32), ctx.upload(np.zeros(4, np.float32))
    source[:2].fill(1)
    target.copy_from(source)
    assert (is_unwritten(target[:2]), is_unwritten(target[2:])) == (False, True)


def test_data_that_looks_like_the_poison_is_written(ctx, is_unwritten):
    assert not is_unwritten(ctx.upload(np.full(16, 0xCD, np.uint8).view(np.float32)))


def test_memory_that_the_host_can_write_counts_as_written(ctx, is_unwritten):
    x = ctx.alloc(4, np.float32)
    np.from_dlpack(x).view(np.uint8)[:] = 0xCD
    assert not is_unwritten(x)


def test_a_block_from_a_pool_starts_unwritten_each_time(ctx, is_unwritten):
    pool = ctx.create_pool()
    with pool.alloc(4, np.float32) as first:
        first.fill(1)
        assert not is_unwritten(first)
    assert is_unwritten(pool.alloc(4, np.float32))


def test_unwritten_values_pass_without_the_option():
    with checked_context(uninitialized=False) as ctx:
        axpy, x = ctx.load(ptx_path("vector")).kernels["axpy"], ctx.alloc(4, np.float32)
        assert mistake_of(axpy, x, x, 1, 4, grid=1, block=4) is None


def kernel(ctx, body):
    text = f"""{HEADER}.entry k(.param .u64 x, .param .u32 n) {{
        .shared .align 16 .b8 tile[128]; .reg .b64 p, step; .reg .b32 id, limit, at, value; .reg .pred q;
        ld.param.u64 p, [x]; ld.param.u32 limit, [n]; mov.u32 id, %tid.x;
        mul.wide.u32 step, id, 4; add.u64 p, p, step; mov.u32 at, tile;
        {body} }}"""
    return ctx.load(text.encode()).kernels["k"]


def test_ldmatrix_gives_each_thread_only_its_own_unwritten_part(ctx):
    # The first 20 words of the tile are written, and thread i receives word i.
    fragments = kernel(
        ctx,
        """mad.lo.u32 value, id, 4, at; setp.lt.u32 q, id, 20; @q st.shared.u32 [value], id;
        bar.warp.sync -1; mad.lo.u32 at, id, 16, at;
        ldmatrix.sync.aligned.m8n8.x1.shared.b16 {value}, [at];
        setp.lt.u32 q, id, limit; @q st.global.u32 [p], value;""",
    )
    x = ctx.alloc(32, np.uint32)
    assert mistake_of(fragments, x, 20, grid=1, block=32) is None
    assert "thread (20, 0, 0)" in str(mistake_of(fragments, x, 21, grid=1, block=32)).splitlines()[0]


@pytest.mark.parametrize(("half", "is_reported"), [("low", False), ("high", True)])
def test_the_halves_of_a_packed_float_are_separate(ctx, half, is_reported):
    halves = kernel(
        ctx,
        f""".reg .b16 low, high; st.shared.u16 [at], 0; ld.shared.u32 value, [at];
        add.f16x2 value, value, value; mov.b32 {{low, high}}, value; st.global.u16 [p], {half};""",
    )
    assert bool(mistake_of(halves, ctx.alloc(1, np.uint32), 0, grid=1, block=1)) == is_reported


def test_a_guard_that_was_never_written_matters_only_if_its_choice_is_used(ctx):
    guarded = kernel(
        ctx,
        """ld.shared.u32 value, [at]; setp.eq.u32 q, value, 7; @q mov.u32 id, 1;
        setp.ne.u32 q, limit, 0; @q st.global.u32 [p], id;""",
    )
    x = ctx.alloc(1, np.uint32)
    assert mistake_of(guarded, x, 0, grid=1, block=1) is None
    assert "0 bytes into shared variable 'tile'" in str(mistake_of(guarded, x, 1, grid=1, block=1))


def test_a_named_local_variable_is_an_object_of_its_own(ctx):
    locals_ = kernel(
        ctx,
        """.local .align 4 .b8 first[8], second[8];
        mov.u64 p, first; cvt.u64.u32 step, limit; add.u64 p, p, step; st.local.u32 [p], 1;""",
    )
    assert mistake_of(locals_, None, 4, grid=1, block=1) is None
    error = mistake_of(locals_, None, 8, grid=1, block=1)
    assert "is 0 bytes past the end of local variable 'first' (8 bytes" in str(error)


def test_alignment_is_that_of_the_base_plus_the_offset(ctx):
    store = kernel(ctx, "cvt.u64.u32 step, limit; add.u64 p, p, step; st.global.u32 [p+2], id;")
    x = ctx.alloc(8, np.uint32)
    assert mistake_of(store, x, 2, grid=1, block=4) is None
    error = mistake_of(store, x, 0, grid=1, block=4)
    assert error.kind == "misaligned"
    assert "4 accesses were skipped" in str(error)


def test_a_replayed_graph_is_checked_each_time(ctx):
    racy = kernel(ctx, "ld.global.u32 value, [p]; setp.ne.u32 q, value, 0; @q st.shared.u32 [at], id;")
    x = ctx.upload(np.zeros(2, np.uint32))
    with ctx.capture() as graph:
        racy.launch(x, 0, grid=1, block=2, stream=graph.stream)
    graph.launch()
    x.fill(1)
    with pytest.raises(rawcuda.KernelError, match="store different values in the same instruction"):
        graph.launch()
