"""Runs whole kernels from real compilers on both drivers, and compares them with what Python computes."""

import functools
import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rawcuda
from tests.support import HEADER, KERNELS, in_child, once

FOREIGN = Path(__file__).with_name("foreign")
BLOCKS, BLOCK = 3, 64
X = np.random.default_rng(0).integers(1, 1000, (BLOCKS, BLOCK), np.int32)


@functools.cache
def compiled(compiler, source=KERNELS / "programs.cu"):
    if compiler == "nvrtc":
        return source.with_suffix(".ptx").read_bytes()
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    command = [*compiler.split(), "-w", "-ptx", "-arch=sm_80", source, "-o", "-"]
    return subprocess.check_output(command)


@functools.cache
def loaded(shared_context, compiler):
    return shared_context.load(compiled(compiler))


@pytest.fixture(params=["nvrtc", "nvcc -O3", "nvcc -G"])
def kernels(request, cu):
    """Load the kernels once for all tests. List this fixture before `ctx`, which would see a leak."""

    if rawcuda.Device().compute_capability < (8, 0):
        pytest.skip("needs sm_80")
    module = loaded(rawcuda.shared_context(), request.param)
    return module.kernels


def each(function):
    return lambda x: np.vectorize(lambda value: function(int(value)))(x)


def collatz(n):
    steps = 0
    while n != 1:
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return steps


def tangled(v):
    total = 0
    for i, j in ((i, j) for i in range(v % 7) if i != 2 for j in range(5)):
        if i * j == 6 and v % 2:
            break
        total = {0: total + 3, 1: (total ^ 5) * 2, 2: total * 2}.get((v + j) % 5, total - i)
    return total


def wide_integers(x):
    v = 0x9E3779B97F4A7C15 * x % 2**64
    return ((v * v >> 64) // 1000003 + v.bit_count() + (x & ~255 | abs(x % 256 - 0x40))) % 100000


def groups(x):
    return np.array([[warp[warp % 3 == v % 3].max() for v in warp] for warp in x.reshape(-1, 32)])


IN_PLACE = {
    "collatz": each(collatz),
    "tangled": each(tangled),
    "recursion": lambda x: np.array([0, 1, 1, 2, 3, 5, 8, 13, 21])[x % 9],
    "function_pointers": lambda x: np.where(x % 2, x * x, 2 * x),
    "virtual_calls": lambda x: np.where(x % 3, x * x, 0),
    "structs_by_value": lambda x: 2 * x + 20 + 3 * (x % 3 == 1),
    "local_sort": each(lambda v: sorted(v * (i + 3) % 17 for i in range(8))[v % 8]),
    "tables": lambda x: np.array([2, 3, 5, 7, 11])[x % 5] * np.where(x % 2, ord("n"), ord("e")),
    "generic_addresses": lambda x: np.choose(x % 3, [x + 100, x + 1200, 2 * x + 10000]),
    "scan": lambda x: x.cumsum(axis=1),
    "early_return": lambda x: np.hstack([x[:, 39::-1], x[:, 40:]]),
    "uneven_blocks": lambda x: [
        [sum((row % (i + 2) == 0).sum() for i in range(b + 1))] * BLOCK for b, row in enumerate(x)
    ],
    "named_barriers": lambda x: np.hstack([x[:, 32:], x[:, 32:]]),
    "warp_sums": lambda x: x.reshape(-1, 32).sum(axis=1).repeat(32),
    "shuffles_in_branches": lambda x: x[:, np.arange(BLOCK) ^ 1] + 1000 * (x % 2 == 0),
    "groups": groups,
    "vectors": lambda x: x.reshape(-1, 4)[:, ::-1],
    "async_copies": lambda x: x[:, ::-1] + x % 256,
    "wide_integers": each(wide_integers),
    "lists": each(lambda v: sum(v + i for i in range(v % 4))),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_kernel_that_works_in_place(kernels, ctx, name):
    x = ctx.upload(X)
    kernels[name].launch(x, grid=BLOCKS, block=BLOCK, shared_bytes=4 * BLOCK)
    assert x.download().ravel().tolist() == np.ravel(IN_PLACE[name](X)).tolist()


@pytest.mark.parametrize(("grid", "block"), [((2, 3, 2), (5, 3, 3)), ((50, 2, 1), (1000, 1, 1))])
def test_every_thread_of_a_grid_runs_once(kernels, ctx, grid, block):
    count = math.prod(grid) * math.prod(block)
    kernels["coordinates"].launch(out := ctx.alloc(count, np.int32), grid=grid, block=block)
    assert np.array_equal(out.download(), 2 * np.arange(count) + 1)


def test_atomics(kernels, ctx):
    values = np.random.default_rng(1).integers(0, 1000, 5003, np.int32)
    counts, total, wraps = (
        ctx.upload(np.zeros(100, np.int32)),
        ctx.upload(np.float32(0)),
        ctx.upload(np.uint32(0)),
    )
    kernels["histogram"].launch(counts, total, wraps, ctx.upload(values), len(values), grid=8, block=128)
    assert (
        counts.download().tolist()
        == np.bincount(np.where(values % 2, 0, values % 100), minlength=100).tolist()
    )
    assert (total.download(), wraps.download()) == ((values % 4).sum(), 3)
    kernels["tickets"].launch(ctx.upload(np.int32(0)), out := ctx.alloc(500, np.int32), grid=5, block=100)
    assert sorted(out.download()) == list(range(500))


def test_threads_that_wait_for_each_other(kernels, ctx):
    lock, count, turn = (ctx.upload(np.int32(0)) for _ in range(3))
    kernels["spin_lock"].launch(lock, count, grid=3, block=40)
    kernels["relay"].launch(turn, order := ctx.alloc(80, np.int32), grid=2, block=40)
    assert count.download() == 120
    assert order.download().tolist() == list(reversed(range(80)))


@pytest.mark.parametrize(("cxx", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_the_math_library(kernels, ctx, cxx, dtype):
    x = np.random.default_rng(2).uniform(0.01, 20, 64).astype(dtype)
    kernels[f"mathematics<{cxx}>"].launch(out := ctx.alloc((64, 10), dtype), ctx.upload(x), grid=1, block=64)
    v = x.astype(float)
    expected = [np.sin(v), np.cos(v * 2**20), np.exp(v), np.log(v), v**2.5, np.tanh(v), v**-0.5]
    expected += [np.arctan2(v, 3), v % 0.75, np.floor(v + 0.5)]
    np.testing.assert_allclose(out.download().T, expected, rtol=4 * np.finfo(dtype).eps)


def test_malloc_gives_null_when_the_heap_is_full(kernels, ctx):
    once(kernels["too_greedy"], out := ctx.alloc((), np.int32))
    assert out.download() == 1


def test_printf(cu):
    printed = in_child("""
        with rawcuda.Context() as ctx:
            once(load(ctx, "programs").kernels["print"], ctx.upload(b"text\\0"), block=2)
    """)
    assert printed == "-1|    2|ff  |010|-5000000000|a|text|xy|   3.142|1e+10|5.000000e-01|%|0x10\n" * 2


def test_the_shipped_matrix_kernels_at_a_ragged_size(ctx):
    kernels, (a, b) = ctx.load("ptx/matrix.ptx").kernels, np.random.default_rng(3).integers(0, 9, (2, 37, 37))
    product, total = ctx.alloc((37, 37), np.float32), ctx.upload(np.float32(0))
    factors = [ctx.upload(factor.astype(np.float32)) for factor in (a, b)]
    kernels["multiply"].launch(product, *factors, 37, grid=(3, 3), block=(16, 16))
    kernels["sum"].launch(total, product, 37 * 37, grid=6, block=256)
    assert np.array_equal(product.download(), a @ b)
    assert total.download() == (a @ b).sum()


@pytest.mark.parametrize("compiler", ["nvcc -O3", "nvcc -G"])
def test_the_toolkits_own_headers(ctx, compiler):
    kernels = ctx.load(compiled(compiler, FOREIGN / "headers.cu")).kernels
    halves, odd = (X / np.float16(8)).astype(np.float16), X % 2
    for name, expected in {
        "half_precision": (halves.astype(float) * 3 + 1).astype(np.float16).astype(int) + 1000 * (X % 128),
        "tiles": X.reshape(-1, 8).sum(axis=1).repeat(8)
        + X.reshape(-1, 32).cumsum(axis=1).ravel()
        + X[:, 40].repeat(BLOCK),
        "block_sort": np.sort(X, axis=1),
        "block_scan": odd.cumsum(axis=1) - odd,
        "library_atomics": X.max(axis=1).repeat(BLOCK),
    }.items():
        kernels[name].launch(x := ctx.upload(X), grid=BLOCKS, block=BLOCK)
        assert x.download().ravel().tolist() == expected.ravel().tolist(), name


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_clang(ctx, level):
    ctx.load(FOREIGN / f"clang_{level}.ptx").kernels["mixture"].launch(
        x := ctx.upload(X), grid=BLOCKS, block=BLOCK
    )
    expected = X % 16 * (X // 16) + 10 * (X % 3 + 1) + X // 2
    assert np.array_equal(x.download(), expected[:, ::-1] + np.gcd(X, 360))


def run_numba(ctx, name, source, result):
    """Numba passes an array as seven words."""
    (kernel,) = ctx.load(FOREIGN / f"numba_{name}.ptx").kernels.values()
    buffers = [ctx.upload(array) for array in (source, result)]
    words = [word for buffer in buffers for word in (0, 0, len(buffer), 8, buffer, len(buffer), 8)]
    kernel.launch(*words, grid=2, block=64)
    return buffers[1].download()


def test_numba(ctx):
    starts, x = np.arange(1, 101), np.linspace(-5, 5, 500)
    assert run_numba(ctx, "collatz", starts, np.zeros_like(starts)).tolist() == [
        collatz(n) for n in range(1, 101)
    ]
    assert run_numba(ctx, "norm", x, np.zeros(1))[0] == pytest.approx(
        np.hypot(np.sin(x), x % 0.75).sum(), 1e-13
    )


def run_triton(ctx, name, x, shape, n, grid):
    if ctx.device.compute_capability != (9, 0):
        pytest.skip("these were compiled for sm_90a")
    kernel, y = ctx.load(FOREIGN / f"triton_{name}.ptx").kernels[name], ctx.upload(np.zeros(shape, x.dtype))
    kernel.launch(ctx.upload(x), y, n, None, None, grid=grid, block=128, shared_bytes=4096)
    return y.download()


def test_triton(ctx):
    x = np.random.default_rng(4).normal(size=(150, 32)).astype(np.float32)
    halves = x.astype(np.float16)
    gelu = halves / (1 + np.exp(-1.702 * halves.astype(float)))
    np.testing.assert_allclose(
        run_triton(ctx, "gelu", halves, x.shape, x.size, 5), gelu, rtol=1e-3, atol=1e-7
    )
    rows = np.exp(x.reshape(16, 300))
    softmax = run_triton(ctx, "softmax", x, rows.shape, 300, 16)
    np.testing.assert_allclose(softmax, rows / rows.sum(axis=1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(run_triton(ctx, "column_sums", x, 32, 150, 3), x.sum(axis=0), atol=1e-4)


def test_forms_that_only_hand_written_ptx_has(ctx):
    kernels = ctx.load(Path(__file__).with_name("by_hand.ptx")).kernels
    for name, expected in {
        "jump_table": [10, 20, 30, 10],
        "vector_registers": [100, 102, 104, 106],
        "register_calls": [7, 9, 11, 13],
        "vector_calls": [4321, 5432, 6543, 7654],
        "wide_calls": [70, 71, 72, 73],
        "literal_arguments": [27, 27, 27, 27],
        "numbered_variables": [30, 31, 32, 33],
        "offset_expressions": [5, 5, 5, 5],
        "thread_index_vector": [40, 41, 42, 43],
        "aligned_locals": [0, 0, 0, 0],
        "stack": [0, 1, 2, 3],
        "irreducible": [33, 32, 33, 32],
        "wide_register": [1, 2, 3, 4],
        "packed_address": [5, 5, 5, 5],
    }.items():
        once(kernels[name], out := ctx.alloc(4, np.int32), block=4)
        assert out.download().tolist() == expected, name


@pytest.mark.parametrize("space", ["global", "shared", "local"])
@pytest.mark.parametrize(
    ("index", "expected"), [("2", 12), ("i", 11), ("i+2", 13), ("i+-1", 10), ("wide+1", 12)]
)
@pytest.mark.parametrize(
    "load", ["ld.{space}.u32 v, table[{index}]", "mov.u64 at, table[{index}]; ld.{space}.u32 v, [at]"]
)
def test_array_elements_by_name(ctx, space, index, expected, load):
    stores = "".join(f"st.{space}.u32 [table+{4 * number}], {10 + number};" for number in range(4))
    text = f"""{HEADER}.entry k(.param .u64 out, .param .u32 one) {{
        .{space} .u32 table[4]; .reg .b32 i, v; .reg .b64 at, wide;
        ld.param.u32 i, [one]; cvt.u64.u32 wide, i;
        {stores} {load.format(space=space, index=index)}; ld.param.u64 at, [out]; st.u32 [at], v; }}"""
    once(ctx.load(text.encode()).kernels["k"], out := ctx.alloc((), np.int32), 1)
    assert out.download() == expected
