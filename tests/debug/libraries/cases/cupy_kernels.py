"""CuPy's RawKernel and RawModule are checked, and otherwise behave as before."""

import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cupy
import numpy as np
import pytest

import rawcuda
from tests.debug.libraries.cases.support import checks, line_marked, reasons_for, reported

line = partial(line_marked, __file__)

FILL = r"""
extern "C" __global__ void fill(float* out, float value) {
    out[blockIdx.x * blockDim.x + threadIdx.x] = value;  // no bound
}
"""
MODULE = r"""
#include <cupy/carray.cuh>
#include <cupy/complex.cuh>
#include <cuda_fp16.h>
__constant__ float factor;
__device__ int calls;
template <typename T> __global__ void scale(T* x) { x[threadIdx.x] *= factor; atomicAdd(&calls, 1); }
struct Pair { float* target; int value; };
extern "C" __global__ void kinds(CArray<double, 1> out, complex<double> z, __half h, bool b, int i, Pair p) {
    out[0] = z.imag(), out[1] = __half2float(h), out[2] = b, out[3] = i, out[4] = out.size();
    *p.target = p.value;
}
extern "C" __global__ void stage(float* x, int at) {
    extern __shared__ float staged[];
    staged[at] = *x + 1;
    __syncthreads();
    *x = ((volatile float*)staged)[at];
}
"""
ONE = np.float32(1)


@pytest.fixture(scope="module")
def module():
    return cupy.RawModule(code=MODULE, name_expressions=["scale<float>"])


def test_an_overrun_inside_the_pools_block_is_reported():
    x, fill = cupy.zeros(1000, "f"), cupy.RawKernel(FILL, "fill")
    phrases = "argument 1, a CuPy array of float32[1000]", "24 accesses", f"{line('no bound')})"
    with reported("out_of_bounds", *phrases, f"{line('overrun')}\n"):
        fill((8,), (128,), (x, ONE))  # overrun
    assert x.sum() == 1000


def test_a_view_may_reach_its_whole_array():
    x = cupy.zeros(1024, "f")
    with checks(1):
        cupy.RawKernel(FILL, "fill")(grid=(4,), block=(128,), args=(x[512:600], ONE))
    assert x.sum() == 512


def test_a_module_keeps_one_set_of_variables(module):
    x, scale = cupy.ones(8, "f"), module.get_function("scale<float>")
    cupy.ndarray(1, "f", module.get_global("factor")).set(np.float32([3]))
    scale((1,), (8,), (x,))
    with (stream := cupy.cuda.Stream()):
        stream.begin_capture()
        scale((1,), (8,), (x,))
        stream.end_capture().launch()
    stream.synchronize()
    assert (x.sum(), cupy.ndarray(1, "i", module.get_global("calls"))[0]) == (72, 16)
    with reported("out_of_bounds", "kernel scale<float>"):
        scale((1,), (9,), (x,))


def test_every_kind_of_argument(module):
    out, target = cupy.zeros(5), cupy.zeros(1, "f")
    pair = np.array([(target.data.ptr, 7)], np.dtype([("target", "u8"), ("value", "i4")], align=True))
    with checks(1):
        module.get_function("kinds")((1,), (1,), (out, 2j, np.float16(1.5), True, -4, pair))
    assert (out.tolist(), target[0]) == ([2, 1.5, 1, -4, 5], 7)


def test_attributes_reach_the_checked_kernel(module):
    x, stage = cupy.zeros(1, "f"), module.get_function("stage")
    stage.max_dynamic_shared_size_bytes = 1 << 16
    with checks(1):
        stage((1,), (1,), (x, np.int32(16000)), shared_mem=1 << 16)
    assert (x[0], stage.max_dynamic_shared_size_bytes, isinstance(stage, cupy.RawKernel)) == (
        1,
        1 << 16,
        True,
    )


def test_pickled_kernels_are_checked(module):
    for kernel in [cupy.RawKernel(FILL, "fill"), cupy.RawModule(code=FILL).get_function("fill")]:
        with reported("out_of_bounds"):
            pickle.loads(pickle.dumps(kernel))((1,), (2,), (cupy.zeros(1, "f"), ONE))


def test_cupys_own_errors_are_kept():
    x, fill = cupy.zeros(1, "f"), cupy.RawKernel(FILL, "fill")
    with pytest.raises(cupy.cuda.driver.CUDADriverError):
        fill((1,), (2048,), (x, ONE))
    with pytest.raises(TypeError, match="Only numpy"):
        fill((1,), (1,), (np.zeros(2), ONE))
    with pytest.raises(cupy.cuda.compiler.CompileException):
        cupy.RawKernel("nonsense", "fill")((1,), (1,), ())
    with pytest.raises(rawcuda.ArgumentError, match="fill takes 2 arguments, got 1"):
        fill((1,), (1,), (x,))


def test_another_thread_and_an_explicit_stream():
    x, fill, stream = cupy.zeros(1, "f"), cupy.RawKernel(FILL, "fill"), cupy.cuda.Stream()
    with reported("out_of_bounds"), ThreadPoolExecutor(1) as pool:
        pool.submit(fill, (1,), (2,), (x, ONE), stream=stream).result()


def test_nvcc_as_the_backend():
    with reported("out_of_bounds", f"{line('no bound')})"):
        cupy.RawKernel(FILL, "fill", backend="nvcc")((1,), (2,), (cupy.zeros(1, "f"), ONE))


def test_a_file_is_checked_if_it_is_ptx_and_otherwise_runs_with_a_warning(tmp_path):
    (tmp_path / "fill.cu").write_text(FILL)
    x, kernels = cupy.zeros(1, "f"), {}
    for kind in ("ptx", "cubin"):
        subprocess.run(["nvcc", f"-{kind}", "-arch=native", "fill.cu"], cwd=tmp_path, check=True)
        kernels[kind] = cupy.RawModule(path=str(tmp_path / f"fill.{kind}")).get_function("fill")
    with pytest.warns(rawcuda.debug.UncheckedWarning, match="cubin"), checks(0):
        kernels["cubin"]((1,), (1,), (x, ONE))
    assert (x[0], ["cubin" in reason for reason in reasons_for("fill")]) == (1, [True])
    with reported("out_of_bounds"):
        kernels["ptx"]((1,), (2,), (x, ONE))
