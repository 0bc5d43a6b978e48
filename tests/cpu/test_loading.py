"""Which modules the CPU driver loads, and which it refuses."""

import struct
import subprocess

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from tests.support import HEADER, needs_program, once, refused

STORE_SEVEN = ".entry seven(.param .u64 out) { .reg .b64 p; ld.param.u64 p, [out]; st.u32 [p], 7; }"


def module_text(code, version="8.1", target="sm_90"):
    return f".version {version}\n.target {target}\n.address_size 64\n{code}".encode()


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


def with_parameters(declarations, **header):
    return module_text(f".entry k({declarations}) {{ ret; }}", **header)


def with_body(statements, before=""):
    return module_text(f"{before} .entry k() {{ .reg .b32 r; .reg .b64 d; {statements} }}")


TAKES_32_BITS = ".func f(.reg .b32 a) { ret; }"
# Each module comes with a phrase of the CPU driver's complaint, or with None if it is valid.
MODULES = [
    (with_parameters(".param .b8 a[32764]"), None),
    (
        with_parameters(".param .b8 a[32765]"),
        "too much parameter space (32,765 bytes, and the limit is 32,764)",
    ),
    (with_parameters(".param .b8 a[32753], .param .b64 b"), "too much parameter space (32,768 bytes"),
    (with_parameters(".param .b8 a[4352]", version="8.0"), None),
    (with_parameters(".param .b8 a[4353]", version="8.0"), "the limit is 4,352; PTX 8.1 with sm_70"),
    (with_parameters(".param .b8 a[4353]", target="sm_60"), "the limit is 4,352"),
    (with_parameters(".param .b8 a[]"), "must be a .param of known size"),
    (with_parameters(".reg .b32 a"), "must be a .param of known size"),
    (module_text(".visible .func f(.param .b8 a[40000]) { ret; }"), None),
    (module_text(".entry k() { ret; } .entry k() { ret; }"), "Duplicate definition of 'k'"),
    (module_text(".global .u32 x; .global .u32 x;"), "Duplicate definition of 'x'"),
    (module_text(".global .u32 k; .entry k() { ret; }"), "both a variable and a function"),
    (module_text(".global .align 3 .u32 x;"), "must be a power of two, got 3"),
    (module_text(".global .u32 x[];"), "array 'x' has no length"),
    (module_text(".global .pred x;"), "must be in register state space"),
    (module_text(".global .u32 x = 1.5;"), "Initial value type mismatch"),
    (module_text(".global .f64 x = 1.5 + 1;"), "expected an integer constant, got 1.5"),
    (module_text(".global .f32 x = 1e39;"), None),
    (module_text(".shared .u32 x = 1;"), "No initial value is allowed"),
    (module_text(".entry k() .maxntid 32 .reqntid 32 { ret; }"), "both .maxntid and .reqntid"),
    (module_text(".entry k() .reqntid 0 { ret; }"), "a block size of 0"),
    (with_body(".reg .u32 x = 1;"), "No initial value is allowed"),
    (with_body("again: again: ret;"), "Duplicate definition of label 'again'"),
    (with_body("add.u32 r, r, 1.5;"), "needs an integer here"),
    (with_body(".reg .b16 h; add.cc.u16 h, h, h;"), "32-bit and 64-bit integers"),
    (with_body("st.const.u32 [d], r;"), "cannot write to the .const state space"),
    (with_body("call f, (r, r);", TAKES_32_BITS), "wrong number of parameters"),
    (with_body("call (r), f, (r);", TAKES_32_BITS), "wrong number of results"),
    (with_body("call f, (d);", TAKES_32_BITS), "it takes 4 bytes, and the register has 8"),
    (with_body("call other;", ".entry other() { ret; }"), "'other' is a kernel"),
    (with_body('.pragma "nounroll", "a;b";'), None),
    (with_body(".loc 0x1 2 3 ret;", '.file 0x1 "a.cu"'), None),
]
each_module = pytest.mark.parametrize(("text", "complaint"), MODULES, ids=range(len(MODULES)))


@each_module
def test_invalid_ptx_is_refused(cpu, text, complaint):
    if complaint is None:
        assert cpu.load(text).handle
    else:
        with refused(rawcuda.CudaError, complaint):
            cpu.load(text)


@each_module
@needs_program("ptxas")
def test_ptxas_refuses_the_same_modules(tmp_path, text, complaint):
    (tmp_path / "in.ptx").write_bytes(text)
    done = subprocess.run(["ptxas", "-arch=sm_90", "in.ptx"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode == 0) == (complaint is None), done.stderr


def test_a_strong_definition_wins_over_a_weak_one(cpu):
    strong, weak = (
        module_text(f".{kind} .global .u32 x = {n};") for kind, n in [("visible", 1), ("weak", 2)]
    )
    for modules in [(strong, weak), (weak, strong, weak)]:
        assert cpu.link(*modules).globals["x"].read() == 1


def fatbin_of(*modules, flags=0x11):
    entries = b""
    for text in modules:
        content = text + bytes(8 - len(text) % 8)
        entries += struct.pack("<HHIQ24xQ16x", 1, 0x101, 64, len(content), flags) + content
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def test_a_fatbin_gives_its_best_ptx(cpu, tmp_path):
    eight = STORE_SEVEN.replace("7", "8")
    targets = [(eight, "sm_50"), (STORE_SEVEN, "sm_80"), (eight, "sm_100"), (eight, "sm_75")]
    fatbin = fatbin_of(*(module_text(code, "8.7", target) for code, target in targets))
    assert result_of_seven(cpu, cpu.load(fatbin)) == 7
    assert result_of_seven(cpu, cpu.link(fatbin)) == 7


def test_every_load_function_takes_a_fatbin(cpu, machine, tmp_path):
    api, path = raw.load(machine), tmp_path / "seven.fatbin"
    path.write_bytes(fatbin := fatbin_of(module_text(STORE_SEVEN)))
    with cpu.activate():
        for load, image in [(api.cuModuleLoad, bytes(path)), (api.cuModuleLoadFatBinary, fatbin)]:
            load(module := raw.CUmodule(), image)
            api.cuModuleGetFunction(function := raw.CUfunction(), module, b"seven")
            assert function.value
        path.write_bytes(fatbin[:-9])
        with refused(rawcuda.CudaError, "the fatbin is cut short or damaged"):
            api.cuModuleLoad(module, bytes(path))


def test_a_fatbin_without_usable_ptx_is_explained(cpu):
    with refused(rawcuda.CudaError, "the fatbin's PTX is compressed"):
        cpu.load(fatbin_of(b"(compressed)", flags=0x8011))
    with refused(rawcuda.CudaError, "the fatbin has none for sm_90 or lower"):
        cpu.load(fatbin_of(module_text(STORE_SEVEN, "8.7", "sm_100")))


@needs_program("nvcc")
def test_a_fatbin_from_nvcc_runs(ctx, tmp_path):
    (tmp_path / "seven.cu").write_text("__global__ void seven(int *out) { *out = 7; }")
    subprocess.run(["nvcc", "-fatbin", "-no-compress", "-arch=sm_75", "seven.cu"], cwd=tmp_path, check=True)
    assert result_of_seven(ctx, ctx.load(tmp_path / "seven.fatbin")) == 7


def test_a_call_through_a_pointer_brings_in_only_functions_whose_address_is_taken(cpu):
    """Unoptimised `cuda::barrier` has such calls, and must not pay for all shared memory."""
    body = "{ .shared .b8 tile[40000]; st.shared.b8 [tile], 0; }"
    text = f"""{HEADER} .func taken() {body} .func other() {body}
        .entry k() {{ .reg .b64 f; mov.u64 f, taken; any: .callprototype _ (); call f, (), any; }}"""
    kernel = cpu.load(text.encode()).kernels["k"]
    kernel.launch(grid=1, block=1)
    cpu.synchronize()
    assert kernel.attributes["shared_size_bytes"] == 40000
