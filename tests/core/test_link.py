import subprocess
import sys

import numpy as np
import pytest

import rawcuda
from tests.support import HEADER, KERNELS, in_child, needs_package, needs_program, once, only_gpu, refused

MAIN, HELPER = KERNELS / "linked_main.ptx", KERNELS / "linked_helper.ptx"


def applied(ctx, module, x=7):
    once(module.kernels["apply"], out := ctx.alloc(1, np.int32), x)
    return out.download()[0]


def test_several_ptx_files_keep_their_types(ctx):
    module = ctx.link(MAIN, b"\xef\xbb\xbf" + HELPER.read_bytes().replace(b"\n", b"\r\n"), max_registers=32)
    assert (module.kernels["apply"].signature, applied(ctx, module)) == ("apply(u64, f32)", 1121)
    module.globals["bias"].write(-1)
    assert applied(ctx, module) == 120


def test_the_cubin_comes_back_and_loads(ctx, on_gpu):
    cubin = ctx.link(MAIN, HELPER).cubin
    assert cubin.startswith(b"\x7fELF" if on_gpu else b".version")
    loaded = ctx.load(cubin)
    assert (applied(ctx, loaded, np.float32(7)), loaded.cubin) == (1121, None)


@only_gpu
@needs_program("nvcc")
@pytest.mark.parametrize(
    ("name", "flags"), [("h.a", "-lib"), ("h.o", "-c"), ("h.cubin", "-cubin"), ("h.fatbin", "-fatbin")]
)
def test_libraries_and_objects(ctx, tmp_path, name, flags):
    architecture = "-arch=sm_{}{}".format(*ctx.device.compute_capability)
    subprocess.run(
        ["nvcc", "-rdc=true", flags, architecture, HELPER.with_suffix(".cu"), "-o", tmp_path / name],
        check=True,
    )
    assert applied(ctx, ctx.link(MAIN, tmp_path / name)) == 1121


def lto_ir(path, *options):
    return rawcuda.compile_ptx(path.with_suffix(".cu"), options=["-dlto", *options])


needs_nvjitlink = needs_package("nvidia-nvjitlink")


@needs_nvjitlink
def test_link_time_optimisation_inlines_across_files(ctx):
    module = ctx.link(lto_ir(MAIN), lto_ir(HELPER), max_registers=32, line_info=True)
    assert (module.kernels["apply"].signature, applied(ctx, module)) == ("apply(u64, f32)", 1121)
    module.globals["bias"].write(-1)
    assert applied(ctx, module) == 120
    assert b"_Z6helperi" in ctx.link(MAIN, HELPER).cubin
    assert b"_Z6helperi" not in ctx.link(lto_ir(MAIN), lto_ir(HELPER)).cubin
    assert applied(ctx, ctx.load(module.cubin), np.float32(7)) == 1121


@needs_nvjitlink
def test_lto_ir_links_with_ptx(ctx, debugged, on_gpu):
    for context in (ctx, debugged):
        assert applied(context, context.link(lto_ir(MAIN), HELPER)) == 1121
        if on_gpu:
            assert applied(context, context.link(MAIN, lto_ir(HELPER))) == 1121


@needs_nvjitlink
@needs_program("nvcc")
@pytest.mark.parametrize(("name", "flag"), [("h.a", "-lib"), ("h.o", "-c"), ("h.fatbin", "-fatbin")])
def test_lto_ir_from_nvcc(ctx, tmp_path, name, flag):
    target = "-gencode=arch=compute_75,code=lto_75"
    subprocess.run(
        ["nvcc", "-rdc=true", flag, target, HELPER.with_suffix(".cu"), "-o", tmp_path / name], check=True
    )
    assert applied(ctx, ctx.link(lto_ir(MAIN), tmp_path / name)) == 1121


@needs_program("nvcc")
def test_without_nvjitlink_the_ptx_beside_lto_ir_is_linked(ctx, tmp_path, monkeypatch):
    command = ["nvcc", "-rdc=true", "-dlto", "-fatbin", "-arch=sm_75", HELPER.with_suffix(".cu")]
    subprocess.run([*command, "-o", tmp_path / "h.fatbin"], check=True)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert applied(ctx, ctx.link(MAIN, tmp_path / "h.fatbin")) == 1121


@needs_nvjitlink
def test_mistakes_with_lto_ir(ctx, monkeypatch):
    main, helper = lto_ir(MAIN), lto_ir(HELPER)
    for sources, pattern in [
        ([main], r"(?s)cannot link .*(bias|helper)"),
        ([main, helper, helper], r"(?s)cannot link image 1 \+ image 2 \+ image 3.*multiply defined"),
        ([main[:200], helper], "cannot link image 1"),
    ]:
        with pytest.raises(rawcuda.Error, match=pattern):
            ctx.link(*sources)
    with refused(rawcuda.ArgumentError, "max_registers takes 1 to 255"):
        ctx.link(main, helper, max_registers=0)
    with refused(rawcuda.ImageError, "is LTO IR, which -dlto makes for the linker; pass it to ctx.link"):
        ctx.load(main)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with refused(rawcuda.DriverError, "needs nvJitLink, which the extra `nvrtc` installs"):
        ctx.link(main, helper)


def test_what_goes_wrong_is_named(ctx):
    for sources, pattern in [
        ([MAIN], r"(?s)cannot link linked_main\.ptx.*(bias|helper)"),
        ([MAIN, HELPER, HELPER], r"(?s)cannot link .*Multiple definition"),
        ([HELPER, f"{HEADER}.entry k() {{ frob; }}".encode()], r"(?s)cannot link .*image 2.*frob"),
        ([], "link takes one or more"),
    ]:
        with pytest.raises(rawcuda.Error, match=pattern):
            ctx.link(*sources)
    with refused(rawcuda.ArgumentError, "link has no option 'fast'"):
        ctx.link(MAIN, fast=True)


@needs_package("cuda-bindings")
def test_cuda_cpp_compiles(ctx, tmp_path):
    folder = tmp_path / "my kérnels"
    folder.mkdir()
    (folder / "step.h").write_text("#define STEP 2\n")
    text = '#include "step.h"\n#include <cuda_fp16.h>\n'
    text += "template <class T> __global__ void add(T* x) { *x += T(STEP + MORE); }\n"
    (folder / "add.cu").write_text(text, encoding="utf-8-sig", newline="\r\n")
    ptx = rawcuda.compile_ptx(
        folder / "add.cu", options=["-DMORE=1"], instances=["add<__half>"], device=ctx.device
    )
    once(ctx.load(ptx).kernels["add<__half>"], x := ctx.upload(np.float16([1])))
    assert x.download() == 4


@needs_package("cuda-bindings")
@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("\n__global__ void k() { oops(); }", {}, 'source.cu(2): error: identifier "oops" is undefined'),
        ("", {"options": ["--nonsense"]}, "--nonsense"),
        ("", {"options": "-O3"}, "not one str"),
        ("kernels.cu", {}, "for a file, pass Path('kernels.cu')"),
        ("a\0b", {}, "save it as UTF-8"),
    ],
)
def test_a_compilers_refusal_has_its_log(source, options, message):
    with refused(rawcuda.Error, message):
        rawcuda.compile_ptx(source, **options)


def test_without_the_extra():
    printed = in_child("""
        sys.modules["cuda.bindings"] = None
        with pytest.raises(rawcuda.DriverError) as caught:
            rawcuda.compile_ptx("")
        print(caught.value)
    """)
    assert "which the extra `nvrtc` installs" in printed
