"""Which modules the CPU driver loads, and which it refuses."""

import numpy as np
import pytest

import rawcuda
from tests.support import once, refused

STORE_SEVEN = ".entry seven(.param .u64 out) { .reg .b64 p; ld.param.u64 p, [out]; st.u32 [p], 7; }"


def module_text(code, version="8.1"):
    return f".version {version}\n.target sm_90\n.address_size 64\n{code}".encode()


def result_of_seven(ctx, module):
    once(module.kernels["seven"], out := ctx.alloc((), np.int32))
    return out.download()


@pytest.mark.parametrize("version", ["9.1", "9.4", "9.5", "9.12", "10.0", "14.3"])
def test_a_newer_version_loads(cpu, version):
    assert result_of_seven(cpu, cpu.load(module_text(STORE_SEVEN, version))) == 7
    assert result_of_seven(cpu, cpu.link(module_text(STORE_SEVEN, version))) == 7


@pytest.mark.parametrize("instruction", ["frob.u32", "add.frob.u32", "add.u8x4", "shl.b8x4"])
def test_an_unknown_instruction_in_a_newer_version_refuses_only_its_kernel(cpu, instruction):
    code = f".entry new() {{ .reg .b32 r; {instruction} r, r, r; }}\n{STORE_SEVEN}"
    module = cpu.load(module_text(code, "9.5"))
    with refused(rawcuda.CudaError, f"does not run {instruction}, at PTX line 4"):
        once(module.kernels["new"])
    assert result_of_seven(cpu, module) == 7
    with refused(rawcuda.CudaError, "CUDA_ERROR_INVALID_PTX"):
        cpu.load(module_text(code, "9.0"))
