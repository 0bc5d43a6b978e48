"""Kernels and arrays from nvcc, Triton, PyTorch and CuPy: their mistakes are found, and nothing else."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import rawcuda
from tests.debug.support import mistake, only_on_gpu
from tests.support import ROOT, load, needs_program, once

pytestmark = only_on_gpu

BULK = r"""
__global__ void bulk(char* out, const char* in, int in_bytes, int out_bytes) {
    __shared__ alignas(16) char staged[256];
    __shared__ alignas(8) unsigned long long barrier;
    unsigned to = __cvta_generic_to_shared(staged), at = __cvta_generic_to_shared(&barrier);
    asm volatile(R"({
        .reg .pred done;
        mbarrier.init.shared::cta.b64 [%1], 1;
        fence.proxy.async;
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], %3;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];
    again:
        mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;
        @!done bra again;
        cp.async.bulk.global.shared::cta.bulk_group [%4], [%0], %5;
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group 0;
    })" ::"r"(to), "r"(at), "l"(in), "r"(in_bytes), "l"(out), "r"(out_bytes) : "memory");
}
"""


@pytest.fixture(autouse=True)
def _current_context(driver):
    """PyTorch and CuPy need their context to stay current, and other tests expect none to be."""
    with rawcuda.shared_context().activate():
        yield


def nvcc(source, *options):
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "kernels.ptx")
        subprocess.run(
            ["nvcc", "-ptx", "-lineinfo", "-o", ptx, *options, source], capture_output=True, check=True
        )
        return ptx.read_bytes()


@cache
def benchmark_ptx(flag):
    return nvcc(ROOT / "tools/benchmark/checked_kernels.cu", "-arch=sm_80", flag)


@needs_program("nvcc")
@pytest.mark.parametrize(("flag", "options"), [("-O3", {}), ("-O3", {"all": True}), ("-G", {})], ids=str)
def test_kernels_from_nvcc_give_the_same_results_and_no_report(driver, checking, flag, options):
    values, results = np.random.default_rng(0).integers(-3, 4, (64, 64)), []
    with rawcuda.Context(driver=driver) as plain:
        for ctx in (plain, checking(**options)):
            kernels, out = ctx.load(benchmark_ptx(flag)).kernels, ctx.alloc((64, 64), np.float32)
            x, half = ctx.upload(values.astype(np.float32)), ctx.upload(values.astype(np.float16))
            for name, arguments, grid, block in [
                ("naive_product", (x, x, 64), (4, 4), (16, 16)),
                ("tiled_product", (x, x, 64), (2, 2), (32, 32)),
                ("tensor_core_product", (half, half, 64), 1, (128, 4)),
                ("softmax", (x, 64), 64, 64),
                ("layer_norm", (x, x, x, 64), 8, 256),
                ("reduce", (x, 4096), 2, 256),
                ("transpose", (x, 64), (2, 2), (32, 8)),
            ]:
                out.fill(0)
                kernels[name].launch(out, *arguments, grid=grid, block=block, shared_bytes=1024)
                results.append(out.download())
    np.testing.assert_allclose(results[7:], results[:7], rtol=1e-5, atol=1e-5)


@needs_program("nvcc")
def test_a_matrix_fragment_that_runs_over_the_end(checking):
    ctx = checking()
    product, out = (
        ctx.load(benchmark_ptx("-O3")).kernels["tensor_core_product"],
        ctx.alloc((64, 64), np.float32),
    )
    whole, short = ctx.upload(np.ones((64, 64), np.float16)), ctx.upload(np.ones((63, 64), np.float16))
    for arguments, words in [((out, short, whole), "wmma.load.a"), ((out[1:], whole, whole), "wmma.store.d")]:
        kind, text = mistake(product, *arguments, 64, block=(128, 4))
        assert (kind, words in text, "past the end of an allocation" in text) == (
            "out_of_bounds",
            True,
            True,
        ), text
    once(product, out, whole, whole, 64, block=(128, 4))
    assert (out.download() == 64).all()


@needs_program("nvcc")
def test_bulk_copies(checking, tmp_path):
    ctx = checking()
    if ctx.device.compute_capability < (9, 0):
        pytest.skip("needs compute capability 9.0")
    (tmp_path / "bulk.cu").write_text(BULK)
    bulk = ctx.load(nvcc(tmp_path / "bulk.cu", "-arch=sm_90")).kernels["bulk"]
    small, large, out = (
        ctx.upload(np.arange(64, dtype=np.int8)),
        ctx.alloc(512, np.int8),
        ctx.alloc(64, np.int8),
    )
    assert "80-byte read" in mistake(bulk, out, small, 80, 16)[1]
    assert "runs 256 bytes over the end of shared variable" in mistake(bulk, out, large, 512, 16)[1]
    assert "80-byte write" in mistake(bulk, out, large, 80, 80)[1]
    once(bulk, out, small, 64, 64)
    assert out.download().tolist() == list(range(64))


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("stream", [None, "current"])
def test_an_overrun_into_the_next_array(checking, library, stream):
    module, ctx = pytest.importorskip(library), checking()
    options = {"device": "cuda"} if library == "torch" else {}
    x, *others = (module.zeros(1000, dtype=module.int32, **options) for _ in range(3))
    store = load(ctx, "mistakes").kernels["store"].prepare(grid=4, block=250, stream=stream)
    store(x, 0)
    store(x[:10], 0)
    with pytest.raises(rawcuda.KernelError) as caught:
        store(x, 1000)
    assert " past the end of the storage of argument 1, a " in str(caught.value)
    assert f"of int32[1000] (4,000 bytes at {rawcuda.explain(x).address:#x})" in str(caught.value)
    assert "1,000 accesses were skipped" in str(caught.value)
    assert (int(x.sum()), [int(other.sum()) for other in others]) == (1000, [0, 0])
    found = rawcuda.explain(x[10:])
    assert (found.kind, found.offset, found.nbytes) == ("device", 40, 4000)

    exact = load(checking(exact_views=True), "mistakes").kernels["store"]
    assert "0 bytes past the end of argument 1" in mistake(exact, x[:10], 10, stream=stream)[1]


@pytest.mark.parametrize("options", [{}, {"all": True}], ids=["default", "all"])
def test_triton(checking, options):
    torch, _, ctx = pytest.importorskip("torch"), pytest.importorskip("triton"), checking(**options)
    from tools.benchmark import checked_triton

    def launch(name, element, block, *arguments, grid):
        capability = int("{}{}".format(*ctx.device.compute_capability))
        compiled = checked_triton.compile_kernel(getattr(checked_triton, name), element, block, capability)
        shape = {
            "grid": grid,
            "block": 32 * compiled.metadata.num_warps,
            "shared_bytes": compiled.metadata.shared,
        }
        ctx.load(compiled.asm["ptx"].encode()).kernels[name].launch(*arguments, None, None, **shape)
        return arguments[0]

    x = torch.randn(256, 256, device="cuda")
    ragged, half = x[:, :208].contiguous(), x.half()
    torch.testing.assert_close(
        launch("softmax", "fp32", 256, ragged.clone(), ragged, 208, grid=256), ragged.softmax(1)
    )
    normed = launch("layer_norm", "fp32", 256, x.clone(), x, x[0], x[1], 256, grid=256)
    torch.testing.assert_close(normed, torch.layer_norm(x, [256], x[0], x[1]), atol=1e-4, rtol=1e-4)
    product = launch("product", "fp16", 128, half.clone(), half, half, 256, grid=(2, 2))
    torch.testing.assert_close(product, half @ half, atol=0.1, rtol=0.01)
    with pytest.raises(
        rawcuda.KernelError, match=r"argument 2, a Tensor of float16\[250, 256\].*checked_triton\.py:"
    ):
        launch("product", "fp16", 128, half.clone(), half[:250].clone(), half, 256, grid=(2, 2))


def test_a_kernel_that_cupy_compiled(checking):
    cupy, ctx = pytest.importorskip("cupy"), checking(all=True)
    source = """#include <cupy/complex.cuh>
        extern "C" __global__ void square(complex<float>* x) { x[threadIdx.x] *= x[threadIdx.x]; }"""
    program = cupy.cuda.compiler._NVRTCProgram(source, "square.cu")
    ptx, _ = program.compile(("-arch=compute_80", *cupy._core.core.assemble_cupy_compiler_options(())))
    square, x = (
        ctx.load(ptx if isinstance(ptx, bytes) else ptx.encode()).kernels["square"],
        cupy.full(9, 1j, "complex64"),
    )
    once(square, x, block=9)
    assert x.get().tolist() == [-1] * 9
    assert "of argument 1, a CuPy array of complex64[9] (72 bytes" in mistake(square, x, block=10)[1]
