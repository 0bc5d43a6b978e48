"""The reports of races, and the search for them in kernels that were not written to have any."""

import re

import numpy as np
import pytest

import rawcuda
from rawcuda.shipped import ptx_path
from tests.cpu import test_programs
from tests.cpu.checking import HEADER, checked_context, mistake_of, three_buffers
from tests.cpu.test_compilers import varied
from tests.support import KERNELS, needs_package

BARRIER = re.compile(rb"\bbar(?:rier)?(?:\.warp)?\.sync[^;]*;")


@pytest.fixture
def ctx():
    with checked_context() as context:
        yield context


def without_each_barrier(ptx, name):
    """Yield copies of a module, in each of which one kernel lacks another of its barriers."""
    start = ptx.index(b".entry " + rawcuda.ptx.parse(ptx).kernels[name].name.encode() + b"(")
    for barrier in BARRIER.finditer(ptx, start, ptx.index(b"\n}", start)):
        yield ptx[: barrier.start()] + ptx[barrier.end() :]


def floats(ctx, count):
    return ctx.upload(np.random.default_rng(count).random(count, np.float32))


def pointers_to_rows(ctx, count):
    """Return a table of pointers. The rows follow it in the same buffer, which keeps them alive."""
    memory = ctx.upload(np.random.default_rng(count).integers(0, 2**40, 3 * count, np.uint64))
    memory[:count].write(memory.address + 8 * count + 16 * np.arange(count, dtype=np.uint64))
    return memory


# For each shipped kernel that has barriers, this gives the arguments and the geometry of a launch.
SHIPPED = {
    ("matrix", "multiply"): lambda ctx: (
        [floats(ctx, 40 * 40), floats(ctx, 40 * 40), floats(ctx, 40 * 40), 40],
        {"grid": (3, 3), "block": (16, 16)},
    ),
    ("matrix", "sum"): lambda ctx: ([floats(ctx, 1), floats(ctx, 700), 700], {"grid": 3, "block": 256}),
    ("rows", "sort_rows"): lambda ctx: ([pointers_to_rows(ctx, 100), 100], {"grid": 1, "block": 64}),
}


def test_no_shipped_kernel_with_a_barrier_is_left_out():
    modules = {path.stem: path.read_bytes() for path in ptx_path("matrix").parent.glob("*.ptx")}
    assert set(SHIPPED) == {
        (module, name)
        for module, ptx in modules.items()
        for name in rawcuda.ptx.parse(ptx).kernels
        if any(without_each_barrier(ptx, name))
    }


@pytest.mark.parametrize(("module", "name"), SHIPPED)
def test_each_barrier_of_a_shipped_kernel_is_missed(ctx, module, name):
    def kind_of_mistake(ptx):
        arguments, geometry = SHIPPED[module, name](ctx)
        error = mistake_of(ctx.load(ptx).kernels[name], *arguments, **geometry)
        return error and error.kind

    ptx = ptx_path(module).read_bytes()
    assert kind_of_mistake(ptx) is None
    assert set(map(kind_of_mistake, without_each_barrier(ptx, name))) == {"race"}


def test_the_whole_report(ctx):
    ptx = f"""{HEADER}.file 1 "swap.cu"
        .entry swap() {{
            .shared .align 4 .u32 cells[64]; .reg .b32 id, at, base;
            mov.u32 id, %tid.x; mov.u32 base, cells; mad.lo.u32 at, id, 4, base;
            .loc 1 5 0
            st.shared.u32 [at], id;
            xor.b32 at, at, 128;
            .loc 1 6 0
            ld.shared.u32 id, [at];
        }}"""
    error = mistake_of(ctx.load(ptx.encode()).kernels["swap"], grid=1, block=64)
    assert str(error).splitlines()[:4] == [
        "kernel swap, block (0, 0, 0), thread (0, 0, 0): the 4-byte read at shared address 0x180080 races "
        "with another thread's write, at PTX line 12 (swap.cu:6): ld.shared.u32 id, [at]",
        "  the other is the 4-byte write of block (0, 0, 0), thread (32, 0, 0), "
        "at PTX line 9 (swap.cu:5): st.shared.u32 [at], id",
        "  the address is 128 bytes into shared variable 'cells' (256 bytes at 0x180000)",
        "  the threads are in one block, with no __syncthreads() between the accesses",
    ]
    assert "test_races.py" in str(error) or "checking.py" in str(error)


def test_without_the_option_a_racy_kernel_looks_right():
    ptx = next(without_each_barrier(ptx_path("matrix").read_bytes(), "sum"))
    with checked_context(races=False) as ctx:
        total = ctx.upload(np.float32(0))
        ctx.load(ptx).kernels["sum"].launch(
            total, ctx.upload(np.ones(512, np.float32)), 512, grid=2, block=256
        )
        assert total.download() == 512


def test_the_end_of_a_kernel_orders_all_its_accesses(ctx):
    axpy, x, y = ctx.load(ptx_path("vector")).kernels["axpy"], floats(ctx, 512), floats(ctx, 512)
    assert mistake_of(axpy, y, x, 1, 512, grid=2, block=256) is None
    assert mistake_of(axpy, x, y[1:], 1, 511, grid=8, block=64) is None


def test_arguments_that_overlap_race(ctx):
    axpy, x = ctx.load(ptx_path("vector")).kernels["axpy"], floats(ctx, 512)
    assert mistake_of(axpy, x, x, 1, 512, grid=2, block=256) is None
    assert mistake_of(axpy, x[1:], x, 1, 511, grid=2, block=256).kind == "race"


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc -G"])
def test_correct_programs_get_no_report(ctx, compiler):
    kernels = ctx.load(test_programs.compiled(compiler, KERNELS / "programs.cu")).kernels
    for name in test_programs.IN_PLACE:
        test_programs.test_a_kernel_that_works_in_place(kernels, ctx, name)
    test_programs.test_atomics(kernels, ctx)
    test_programs.test_threads_that_wait_for_each_other(kernels, ctx)


def test_kernels_from_clang_get_no_report(ctx):
    from tests.cpu.test_compilers import results

    assert len(results(ctx, varied("clang"))) == 16


@needs_package("triton")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_kernels_from_triton_get_a_report_only_without_their_barriers(ctx):
    from tests.cpu.foreign import triton_checked

    def kind_of_mistake(ptx):
        kernel = ctx.load(ptx).kernels[function.__name__]
        data, flags, fresh = three_buffers(ctx)
        data.write(np.arange(data.size, dtype=np.int32) % 50)
        error = mistake_of(
            kernel, data, flags, fresh, None, None, grid=3, block=128, shared_bytes=shared_bytes
        )
        return error and error.kind

    for function in triton_checked.KERNELS:
        ptx, shared_bytes = triton_checked.compiled(function)
        assert kind_of_mistake(ptx) is None
        assert not BARRIER.search(ptx) or kind_of_mistake(BARRIER.sub(b"", ptx)) == "race"
