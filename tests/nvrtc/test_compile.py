"""`ctx.compile`: the code that each driver gets, and the names and types that come with it."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.nvrtc import compiler
from tests.support import needs_package, once, only_cpu, only_gpu, refused

pytestmark = needs_package("cuda-bindings")

ADD = "__device__ int step = 1;\n__global__ void add(int* x) { *x += step; }\n"


def added_to_four(ctx, module):
    once(module.kernels["add"], x := ctx.upload(np.int32([4])))
    return x.download()[0]


def test_a_gpu_gets_a_cubin_that_keeps_the_types_of_its_ptx(ctx, on_gpu):
    for _ in ("compiled", "cached"):
        module = ctx.compile(ADD)
        module.globals["step"].write(3)
        assert (added_to_four(ctx, module), repr(module)) == (7, "<Module source.cu>")
        assert module.cubin.startswith(b"\x7fELF") if on_gpu else module.cubin is None


def test_debug_mode_checks_the_code_and_names_the_line(ctx, debugged, tmp_path):
    (path := tmp_path / "égaré.cu").write_text("__global__ void stray(int* x) {\n  x[1] = 7;\n}\n")
    ctx.compile(path)  # The cubin that this caches must not be given to debug mode.
    with refused(rawcuda.KernelError, "égaré.cu:2"):
        once(debugged.compile(path).kernels["stray"], debugged.zeros(1, np.int32))


def test_instances_are_found_as_they_were_spelled(ctx):
    source = """#include <cuda_fp16.h>
        namespace sim { template <class T, unsigned N = 2> __global__ void scale(T* x) { *x *= T(N); } }
        template <class T> __device__ T zero = T(0);
        """
    for _ in ("compiled", "cached"):
        module = ctx.compile(
            source, instances=["sim::scale<half>", "sim::scale<size_t, 1+2>", "&zero<float>"]
        )
        once(module.kernels["sim::scale<half>"], x := ctx.upload(np.float16([3])))
        assert x.download() == 6
        kernel = module.kernels["sim::scale<size_t, 1+2>"]
        assert kernel is module.kernels["scale<unsigned long, 3u>"]
        assert (len(module.kernels), module.globals["&zero<float>"].nbytes) == (2, 4)
        with refused(rawcuda.ArgumentError, "takes uint64 data"):
            once(kernel, x)


def test_extern_c_kernels_have_their_types(ctx):
    source = """
        typedef float real;
        struct Pair { int a; double b; };
        #define KERNEL(name) extern "C" __global__ void name
        KERNEL(fill)(real* __restrict__ x, const real value, unsigned n) { x[0] = value * n; }
        KERNEL(mixed)(Pair pair, const float4* const* table, int (*function)(int, int), bool flag) {}
        KERNEL(bare)() {}
        namespace inner { KERNEL(nested)(float* x) {} }
        #define fill something_else
        // The last line is a comment that goes on: \\"""
    for _ in ("compiled", "cached"):
        module = ctx.compile(source + "\n")
        assert {kernel.signature for kernel in module.kernels.values()} == {
            "fill(float*, float, unsigned int)",
            "mixed(Pair, float4 const* const*, int (*)(int, int), bool)",
            "bare()",
            "nested(u64)",
        }
        assert list(module.globals) == []
        once(module.kernels["fill"], x := ctx.zeros(1, np.float32), 1.5, 2)
        assert x.download() == 3
        with refused(rawcuda.ArgumentError, "takes float32 data"):
            once(module.kernels["fill"], ctx.zeros(1, np.float64), 1.5, 2)


def test_an_overloaded_extern_c_kernel_has_the_types_of_its_ptx(ctx):
    module = ctx.compile('extern "C" __global__ void k(float* x, float y) {}\n__device__ void k(int) {}')
    assert module.kernels["k"].signature == "k(u64, f32)"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("latin-1", "\n")], ids=repr
)
def test_a_file_as_an_editor_saved_it(ctx, tmp_path, encoding, newline):
    (folder := tmp_path / "José's kernels, v2").mkdir()
    (folder / "stép.h").write_text("// café\n#define STEP 2\n", encoding="latin-1", newline="\r\n")
    (folder / "step.h").write_text('#include "stép.h"\n', encoding="utf-8")
    text = '// José wrote this.\n#include "step.h"\n__global__ void add(int* x) { *x += STEP; }\n'
    (path := folder / "añadir.cu").write_text(text, encoding=encoding, newline=newline)
    assert added_to_four(ctx, ctx.compile(path, ["-lineinfo"])) == 6
    (folder / "stép.h").write_text("#define STEP 3\n")
    assert added_to_four(ctx, ctx.compile(path, ["-lineinfo"])) == 7

    path.write_text(text.replace("STEP;", "oops;"), encoding=encoding, newline=newline)
    with refused(
        rawcuda.CompileError, 'añadir.cu(3): error: identifier "oops" is undefined\n  __global__ void'
    ):
        ctx.compile(path)


def test_a_byte_order_mark_in_a_header_is_named(ctx, tmp_path):
    (tmp_path / "step.h").write_text("#define STEP 2\n", encoding="utf-8-sig")
    with refused(rawcuda.CompileError, "step.h begins with a byte-order mark"):
        ctx.compile('#include "step.h"', [f"-I{tmp_path}"])


@pytest.mark.parametrize("header", ["crt/mma.h", "cuda/std/array"])
def test_a_missing_part_of_cudas_headers_is_named(ctx, monkeypatch, header):
    monkeypatch.setattr(compiler, "_toolkit_folders", list)
    with refused(rawcuda.CompileError, f"CUDA's header {header} is not installed; the extra `nvrtc`"):
        ctx.compile(f"#include <{header}>")


def test_warnings_are_in_the_log(ctx):
    for _ in ("compiled", "cached"):
        assert (
            '"idle" was declared but never referenced' in ctx.compile("__global__ void k() { int idle; }").log
        )


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((ADD, [], ["absent<int>"]), rawcuda.CompileError, 'instances: error: identifier "absent"'),
        ((ADD, ["--nonsense"]), rawcuda.CompileError, "unrecognized option --nonsense"),
        ((ADD, ["-dlto"]), rawcuda.ArgumentError, "-dlto makes input for the linker"),
        ((ADD, ["--optix-ir"]), rawcuda.CompileError, "NVRTC makes no PTX"),
        ((ADD, "-O3"), rawcuda.ArgumentError, "options takes a list of str, not one str"),
        ((ADD.encode(),), rawcuda.ArgumentError, "the source is text as a str, or a file as a Path"),
        (("add.cu",), rawcuda.ArgumentError, "for a file, pass Path('add.cu')"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_and_leaves_no_entry(ctx, compile_cache, arguments, kind, message):
    with refused(kind, message):
        ctx.compile(*arguments)
    assert not compile_cache.exists()


@pytest.mark.parametrize("option", ["-arch=compute_75", "-arch=sm_{}{}", "-G", "-rdc=true"])
def test_options_that_change_the_kind_of_code(ctx, option):
    module = ctx.compile(ADD, [option.format(*ctx.device.compute_capability)])
    module.globals["step"].write(2)
    assert (added_to_four(ctx, module), module.log) == (6, "")


def test_threads_compile_at_once(ctx, tmp_path):
    def result(number):
        (tmp_path / f"{number}.h").write_text(f"#define STEP {number}\n")
        source = f'#include "{number}.h"\n__global__ void add(int* x) {{ *x += STEP; }}'
        ctx.compile(source, [f"-I{tmp_path}"])
        (tmp_path / f"{number}.h").write_text(f"#define STEP {10 * number}\n")
        return added_to_four(ctx, ctx.compile(source, [f"-I{tmp_path}"]))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(result, range(8))) == [4 + 10 * number for number in range(8)]


def test_a_device_that_is_newer_than_nvrtc_gets_ptx(ctx, monkeypatch):
    from cuda.bindings import nvrtc

    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 990]))
    module = ctx.compile(ADD)
    assert (added_to_four(ctx, module), module.cubin) == (5, None)
    assert b".target sm_75" in rawcuda.compile_ptx(ADD, device=ctx.device)


@pytest.fixture
def newer_nvrtc(monkeypatch):
    """Give compiled PTX a version that no driver knows. Lines that are put in the list are added to it."""
    run, added = compiler._run, []

    def run_newer(*arguments):
        compiled = run(*arguments)
        ptx = re.sub(rb"\.version \S+", b".version 99.0", compiled.ptx)
        return compiled._replace(ptx=b"".join([ptx, *added]))

    monkeypatch.setattr(compiler, "_run", run_newer)
    return added


def test_a_newer_nvrtc_works_on_an_older_driver(ctx, debugged, newer_nvrtc):
    assert added_to_four(ctx, ctx.compile(ADD)) == 5
    checked = debugged.compile(ADD)
    assert (added_to_four(debugged, checked), checked.cubin) == (5, None)


@only_gpu
def test_debug_mode_gets_a_cubin_for_instructions_that_the_driver_does_not_know(debugged, newer_nvrtc):
    newer_nvrtc.append(b".func later() { instruction_of_the_future; }")
    module = debugged.compile(ADD)
    assert (added_to_four(debugged, module), module.cubin[:4]) == (5, b"\x7fELF")


@only_cpu
def test_another_failure_to_load_is_not_taken_for_an_old_driver(spy):
    spy.fail_once("cuModuleLoadDataEx", raw.CUDA_ERROR_JIT_COMPILER_NOT_FOUND)
    with rawcuda.Context(driver=spy) as ctx, refused(rawcuda.CudaError, "CUDA_ERROR_JIT_COMPILER_NOT_FOUND"):
        ctx.compile(ADD)
