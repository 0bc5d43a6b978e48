"""On kernels from several compilers, compares the parser with the driver and the CPU driver with a GPU."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from tests.cpu.test_programs import compiled
from tests.support import KERNELS, needs_package, only_gpu

FOREIGN = Path(__file__).with_name("foreign")
X = np.random.default_rng(0).integers(-999, 1000, 3 * 64, np.int32)
ODD = np.array((1, 4.5, (7, 8, 9)), np.dtype("i1,f8,(3,)i2", align=True))


def varied(compiler):
    if compiler == "clang":
        return (FOREIGN / "clang_varied.ptx").read_bytes()
    return (
        rawcuda.compile_ptx(FOREIGN / "varied.cu")
        if compiler == "nvrtc"
        else compiled(compiler, FOREIGN / "varied.cu")
    )


def results(ctx, ptx, shared_bytes=0):
    found = {}
    for name, kernel in ctx.load(ptx).kernels.items():
        spare = len(rawcuda.ptx.parse(ptx).kernels[name].parameters) - 1
        others = (-3, ODD, 100) if name == "by_value" else [None] * spare
        kernel.launch(x := ctx.upload(X), *others, grid=3, block=64, shared_bytes=shared_bytes)
        found[name] = x.download().tolist()
        assert found[name] != X.tolist()
    return found


def check_the_parser(cu, ctx, ptx):
    description, module = rawcuda.ptx.parse(ptx), ctx.load(ptx)
    offset, nbytes = ctypes.c_size_t(), ctypes.c_size_t()
    with ctx.activate():
        for symbol, kernel in description.kernels.by_symbol.items():
            theirs = []
            while not cu.unchecked.cuFuncGetParamInfo(
                module.kernels[symbol].handle, len(theirs), offset, nbytes
            ):
                theirs.append((offset.value, nbytes.value))
            assert [parameter.nbytes for parameter in kernel.parameters] == [nbytes for _, nbytes in theirs]
            if all(parameter.alignment <= 16 for parameter in kernel.parameters):  # see `Parameter`
                assert [parameter.offset for parameter in kernel.parameters] == [at for at, _ in theirs]
        for symbol, variable in description.globals.by_symbol.items():
            if not cu.unchecked.cuModuleGetGlobal(raw.CUdeviceptr(), nbytes, module.handle, symbol.encode()):
                assert variable.nbytes == nbytes.value


@pytest.mark.parametrize(
    "compiler", ["clang", pytest.param("nvrtc", marks=needs_package("cuda-bindings")), "nvcc -O3", "nvcc -G"]
)
def test_every_compiler_and_driver_agrees(cu, ctx, compiler):
    with rawcuda.Context(driver="cpu") as cpu:
        expected = results(cpu, varied("clang"))
    assert (len(expected), expected["scan"]) == (16, X.reshape(3, 64).cumsum(axis=1).ravel().tolist())
    assert results(ctx, varied(compiler)) == expected


@only_gpu
def test_the_parser_agrees_with_the_driver(cu, ctx):
    if ctx.device.compute_capability != (9, 0) or not cu.supports("cuFuncGetParamInfo"):
        pytest.skip("needs sm_90 and CUDA 12.4")
    files = [path for path in [*FOREIGN.glob("*.ptx"), *KERNELS.glob("*.ptx")] if path.stem != "linked_main"]
    built = [
        varied("nvrtc"),
        varied("nvcc -G"),
        compiled("nvcc -O3"),
        compiled("nvcc -O3", FOREIGN / "headers.cu"),
    ]
    for ptx in [*built, *(path.read_bytes() for path in files)]:
        check_the_parser(cu, ctx, ptx)


@only_gpu
@needs_package("triton")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_triton_on_both_drivers(cu, ctx):
    from tests.cpu.foreign import triton_varied

    with rawcuda.Context(driver="cpu") as cpu:
        for ptx, shared_bytes in triton_varied.compiled():
            check_the_parser(cu, ctx, ptx)
            assert results(cpu, ptx, shared_bytes) == results(ctx, ptx, shared_bytes)
