"""Raw calls on the driver under test."""

import ctypes

import pytest

import rawcuda
from rawcuda import raw
from tests.raw.test_declarations import DECLARATIONS
from tests.support import in_child, refused


def test_every_function_that_is_old_enough_binds(cu):
    newest = cu.version[0] * 1000 + cu.version[1] * 10
    assert [name for name, d in DECLARATIONS.items() if d.version <= newest and not cu.supports(name)] == []


def test_a_round_trip_in_raw_calls(ctx, cu):
    address, back = raw.CUdeviceptr(), ctypes.create_string_buffer(5)
    with ctx.activate():
        cu.cuMemAlloc(address, 5)
        cu.cuMemcpyHtoD(address, b"a\0b\0c", 5)
        cu.cuMemcpyDtoH(back, address, 5)
        cu.cuMemFree(address)
        with refused(
            rawcuda.CudaError, f"cuMemFree(dptr={address.value:#x}) failed with CUDA_ERROR_INVALID_VALUE"
        ):
            cu.cuMemFree(address)
    assert back.raw == b"a\0b\0c"


@pytest.mark.parametrize(
    ("name", "before"),
    [("cuCtxCreate_v3020", ()), ("cuCtxCreate_v11040", (None, 0)), ("cuCtxCreate", (None,))],
)
def test_each_version_of_a_function_has_its_own_signature(cu, name, before):
    if not cu.supports(name):
        pytest.skip(f"this driver has no {name}")
    getattr(cu, name)(handle := raw.CUcontext(), *before, raw.CU_CTX_SCHED_YIELD, 0)
    cu.cuCtxGetFlags(flags := ctypes.c_uint())
    cu.cuCtxDestroy(handle)
    assert flags.value & raw.CU_CTX_SCHED_MASK == raw.CU_CTX_SCHED_YIELD


def test_an_error_quotes_the_drivers_reason(cu):
    if not cu.supports("cuLogsDumpToMemory"):
        pytest.skip("this driver keeps no log")
    with pytest.raises(
        rawcuda.CudaError, match=r"ordinal=99\) failed with CUDA_ERROR_INVALID_DEVICE: .*ordinal"
    ):
        cu.cuDeviceGet(raw.CUdevice(), 99)


def test_one_kind_of_handle_does_not_pass_for_another(cu):
    with refused(rawcuda.ArgumentError, "cuCtxSetCurrent(ctx): argument 1"):
        cu.cuCtxSetCurrent(raw.CUstream(1))


def test_an_argument_whose_conversion_fails_is_refused_with_the_reason(cu):
    class Unconvertible:
        @property
        def _as_parameter_(self):
            raise RuntimeError("it has no data")

    with refused(rawcuda.ArgumentError, "argument 2: RuntimeError: it has no data"):
        cu.cuDeviceGet(raw.CUdevice(), Unconvertible())


def test_the_first_mistakes_are_explained(cu):
    in_child("""
        cu = raw.load()
        with refused(rawcuda.CudaError, "CUDA_ERROR_NOT_INITIALIZED"):
            cu.cuMemAlloc(raw.CUdeviceptr(), 8)
        cu.cuInit(0)
        with refused(rawcuda.CudaError, "Raw calls need a current context"):
            cu.cuMemAlloc(raw.CUdeviceptr(), 8)
    """)
