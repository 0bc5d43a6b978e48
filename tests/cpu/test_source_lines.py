"""Reports blame the user's own line, on the CPU driver and in debug mode."""

import subprocess

import numpy as np
import pytest

import rawcuda
from rawcuda.debug import Debugger
from tests.support import HEADER, needs_program, once, refused

TOOLKIT_HEADERS = [
    "/usr/local/cuda-13.0/bin/../targets/x86_64-linux/include/device_atomic_functions.hpp",
    "/usr/local/cuda/include/device_atomic_functions.hpp",
    "/opt/cuda/bin/..//include/sm_60_atomic_functions.hpp",
    "/usr/include/cub/util_ptx.cuh",
    r"C:\\Program Files\\NVIDIA GPU Computing Toolkit\\CUDA\\v12.4\\include\\crt\\mma.hpp",
    "/home/me/venv/lib/python3.12/site-packages/triton/language/standard.py",
]


@pytest.fixture(params=["plain", "debug mode"])
def checked(request, machine):
    with rawcuda.Context(driver=machine if request.param == "plain" else Debugger(machine)) as context:
        yield context


def expect_a_fault_at(ctx, module, place, *arguments):
    with refused(rawcuda.CudaError, f"{place}): "):
        once(module.kernels["k"], ctx.alloc(1, np.int32), *arguments)
        ctx.synchronize()


def inlined_atomic(*paths):
    """Make a kernel in the first file, whose atomic is inlined from the third by way of the second."""
    files = "\n".join(f'.file {number} "{path}"' for number, path in enumerate(paths, 1))
    return f"""{HEADER}.visible .entry k(.param .u64 p) {{
        .reg .b64 a; .reg .b32 r; ld.param.u64 a, [p];
        .loc 1 9 3
        .loc 2 20 5, function_name name, inlined_at 1 9 3
        .loc 1 10 3
        .loc 2 20 5, function_name name, inlined_at 1 10 3
        .loc 3 107 3,
            function_name name+1, inlined_at 2 20 5
        atom.global.add.u32 r, [a+4], 1; }}
    {files}
    .section .debug_str {{ name: .b8 102, 102, 0 }}""".encode()


@pytest.mark.parametrize("header", TOOLKIT_HEADERS)
def test_library_headers_are_skipped(checked, header):
    expect_a_fault_at(checked, checked.load(inlined_atomic("mine.cu", header, header)), "(mine.cu:10")


@pytest.mark.parametrize("own", ["mine.cuh", "/home/me/cuda-solver/include/mine.cuh"])
def test_the_users_own_header_is_not_skipped(checked, own):
    expect_a_fault_at(checked, checked.load(inlined_atomic("mine.cu", own, TOOLKIT_HEADERS[0])), f"({own}:20")


def test_a_librarys_own_kernel_is_blamed_at_its_outermost_line(checked):
    expect_a_fault_at(
        checked, checked.load(inlined_atomic(*TOOLKIT_HEADERS[:3])), f"({TOOLKIT_HEADERS[0]}:10"
    )


def test_linking_keeps_source_lines(checked):
    other = f'{HEADER}.file 1 "other.cu"\n.file 2 "other.cuh"'.encode()
    module = checked.link(other, inlined_atomic("mine.cu", *TOOLKIT_HEADERS[:2]))
    expect_a_fault_at(checked, module, "(mine.cu:10")


def compiled_atomic(folder, flag):
    lines = [
        "__device__ void bump(int *p) {",
        "atomicAdd(p, 1); }",
        "__global__ void k(int *p) { bump(p + 1); }",
    ]
    (folder / "mine.cu").write_text("\n".join(lines))
    return subprocess.check_output(["nvcc", "-ptx", flag, "mine.cu", "-o", "-"], cwd=folder)


@needs_program("nvcc")
def test_what_nvcc_inlines(checked, tmp_path):
    expect_a_fault_at(checked, checked.load(compiled_atomic(tmp_path, "-lineinfo")), "mine.cu:2")


@needs_program("nvcc")
def test_the_cpu_driver_follows_calls_that_were_not_inlined(cpu, tmp_path):
    expect_a_fault_at(cpu, cpu.load(compiled_atomic(tmp_path, "-G")), "mine.cu:2")
