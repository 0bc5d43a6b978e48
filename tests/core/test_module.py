import ctypes
import os
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

import rawcuda
from rawcuda.core.loading import jit
from rawcuda.core.loading.image import identify, read_source
from tests.ptx.test_parser import BANNER
from tests.support import HEADER, KERNELS, load, needs_program, once, only_gpu, only_linux, refused

TEXT = (KERNELS / "symbols.ptx").read_text()


def counter_after_a_bump(module):
    once(module.kernels["bump"])
    return module.globals["counter"].read(np.int32)


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("binaries")

    def build(name, *flags):
        output = folder / "".join([name, *flags])
        if not output.exists():
            subprocess.run(["nvcc", "-w", *flags, KERNELS / f"{name}.cu", "-o", output], check=True)
        return output

    return build


@pytest.fixture
def native(ctx):
    return "-arch=sm_{}{}".format(*ctx.device.compute_capability)


def test_paths_and_images(ctx, tmp_path):
    path = tmp_path / "déjà vu.ptx"
    path.write_text(TEXT)
    for source in (path, str(path), TEXT.encode(), bytearray(TEXT.encode())):
        assert counter_after_a_bump(ctx.load(source)) == 8  # each load has its own globals
    assert repr(ctx.load(path)) == "<Module déjà vu.ptx>"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace(".address_size 64", '.address_size 64 // é\n.file 1 "C:/José/a.cu"').encode(),
        TEXT.replace("\t", "\xa0").encode(),
        (BANNER + TEXT).encode() + b"\0",
    ],
    ids=["windows", "accents", "no-break spaces", "cuobjdump"],
)
def test_what_is_only_cosmetically_off_loads(ctx, data):
    assert counter_after_a_bump(ctx.load(data)) == 8


def test_a_jit_error_shows_the_line_as_the_file_numbers_it(ctx):
    with pytest.raises(rawcuda.CudaError) as caught:
        ctx.load(f"{BANNER}{HEADER}.entry k() {{\n  frob.u32 a; // é\n}}".encode())
    assert caught.value.name == "CUDA_ERROR_INVALID_PTX"
    assert "cannot load the image: CUDA_ERROR_INVALID_PTX\n" in str(caught.value)
    assert "\n    12 | frob.u32 a; // é" in str(caught.value)
    del caught


def test_ptx_from_the_future(ctx, cu):
    newest = "{}.{}".format(*cu.version)
    with refused(
        rawcuda.CudaError, f"its PTX 99.0 is newer than this driver, which is for CUDA {newest}. Update"
    ):
        ctx.load(TEXT.replace(".version 8.0", ".version 99.0").encode())
    if ctx.device.compute_capability < (12, 0) and cu.version >= (12, 8):
        with refused(rawcuda.CudaError, f"it targets sm_120, and {ctx.device.name} is sm_"):
            ctx.load(TEXT.replace(".version 8.0", ".version 8.7").replace("sm_50", "sm_120").encode())


@pytest.mark.parametrize(
    ("target", "capability", "fits"),
    [
        ("sm_100f", (10, 3), True),
        ("sm_100f", (12, 0), False),
        ("sm_100a", (10, 3), False),
        ("sm_100", (12, 0), True),
    ],
)
def test_targets_that_are_bound_to_an_architecture_or_a_family(target, capability, fits):
    device = SimpleNamespace(compute_capability=capability, name="the GPU")
    image = identify("k.ptx", TEXT.replace("sm_50", target).encode())
    cause = jit._mismatch(device, image, rawcuda.raw.CUDA_ERROR_INVALID_PTX)
    assert cause is None if fits else cause.startswith(f"it targets {target}, and the GPU is sm_1")


def test_what_is_no_image(ctx, tmp_path):
    for source, kind, message in [
        (TEXT, TypeError, "a str is taken as a path; to load PTX text, pass text.encode()"),
        (3, TypeError, "a module is loaded from a path or from bytes, got the int 3"),
        (b"", rawcuda.ImageError, "the image is not PTX, a cubin or a fatbin: it is empty"),
        (
            KERNELS / "timing.cu",
            rawcuda.ImageError,
            "timing.cu is not PTX, a cubin or a fatbin: it looks like CUDA",
        ),
        (tmp_path / "absent.ptx", FileNotFoundError, "absent.ptx"),
    ]:
        with refused(kind, message):
            ctx.load(source)


@only_gpu
def test_jit_options(ctx):
    def load_anew(**options):
        # The driver's cache holds no log, so this is text that it has not seen.
        nonce = np.random.default_rng().integers(2**60)
        return ctx.load(f"{TEXT}\n.global .u64 nonce = {nonce};".encode(), **options)

    assert "Used " in load_anew(verbose=True).log
    plain, unoptimised = (load_anew(optimization_level=level).kernels["report"] for level in (4, 0))
    assert plain.attributes["num_regs"] != unoptimised.attributes["num_regs"]
    assert counter_after_a_bump(load_anew(line_info=True, max_registers=32)) == 8
    assert counter_after_a_bump(load_anew(debug_info=True, optimization_level=0)) == 8
    with refused(rawcuda.ArgumentError, "optimization_level takes 0 to 4, got 5"):
        load_anew(optimization_level=5)


def test_the_mappings(ctx):
    module = load(ctx, "symbols")
    assert module.kernels["sim::tick"] is module.kernels["tick"] is module.kernels["_ZN3sim4tickEPi"]
    assert {"sim::tick", "overloaded(int*)", "bump"} <= set(module.kernels)
    assert module.globals["sim::coeff"].name == "sim::coeff"
    assert len(dict(module.globals)) == len(module.globals) >= 15
    assert "'counter', 'ratio'" in repr(module.globals)
    assert "nothing" not in module.kernels


def test_a_name_of_the_wrong_kind(ctx):
    extra = ".shared .u32 scratch;\n.func helper() { ret; }"
    module = ctx.load((TEXT + extra).encode())
    for table, name, message in [
        (module.globals, "bump", "'bump' in the image is a kernel, not a global; look in .kernels"),
        (module.kernels, "counter", "is a global, not a kernel; look in .globals"),
        (module.kernels, "helper", "is a __device__ function, which only a kernel can call"),
        (module.globals, "scratch", "is a .shared .u32 variable, which has no address that the host can use"),
        (module.globals, "counter2", "no global 'counter2' in the image; did you mean 'counter'"),
    ]:
        with refused(rawcuda.SymbolError, message):
            table[name]


def test_parameter_layouts_match_the_drivers(ctx, cu):
    if not cu.supports("cuFuncGetParamInfo"):
        pytest.skip("needs a driver for CUDA 12.4")
    module, offset, size = load(ctx, "arguments"), ctypes.c_size_t(), ctypes.c_size_t()
    for name, kernel in rawcuda.ptx.parse((KERNELS / "arguments.ptx").read_bytes()).kernels.items():
        for index, parameter in enumerate(kernel.parameters):
            with ctx.activate():
                cu.cuFuncGetParamInfo(module.kernels[name].handle, index, offset, size)
            assert (parameter.offset, parameter.nbytes) == (offset.value, size.value)


BINARY_FORMS = {
    "cubin": ["-cubin"],
    "relocatable cubin": ["-cubin", "-rdc=true"],
    "fatbin": ["-fatbin"],
    "fatbin in zstd": ["-fatbin", "-Xfatbin=-compress-all"],
    "fatbin in LZ4": ["-fatbin", "-Xfatbin=-compress-all", "--compress-mode=speed"],
}
each_binary_form = pytest.mark.parametrize("form", BINARY_FORMS.values(), ids=BINARY_FORMS)


@each_binary_form
def test_a_binarys_symbols_are_read_without_a_driver(compiled, form):
    path = compiled("symbols", *form, "-arch=sm_90")
    image = identify(*read_source(path))
    assert {"_Z4bumpv", "_ZN3sim4tickEPi"} <= set(image.kernels)
    assert {"counter", "_ZN3sim5coeffE", "weights"} <= set(image.variables)
    for length in (5, 70, len(image.data) // 2, len(image.data) - 1):
        with refused(rawcuda.ImageError, "the image is cut short or damaged"):
            identify("the image", image.data[:length])


@pytest.mark.parametrize("name", ["arguments", "symbols"])
def test_a_cubin_counts_its_kernels_parameters(compiled, name):
    counts = identify(*read_source(compiled(name, "-cubin", "-arch=sm_90"))).symbols.parameter_counts
    declared = rawcuda.ptx.parse((KERNELS / f"{name}.ptx").read_bytes()).kernels.by_symbol
    assert {symbol: counts[symbol] for symbol in declared} == {
        symbol: len(kernel.parameters) for symbol, kernel in declared.items()
    }


@needs_program("gcc")
def test_host_code_is_not_a_cubin(tmp_path):
    subprocess.run(["gcc", "-c", "-xc", "-", "-o", tmp_path / "host.o"], input=b"int x;", check=True)
    if (tmp_path / "host.o").read_bytes().startswith(b"\x7fELF"):
        with refused(rawcuda.ImageError, "host.o is host code, not a cubin"):
            identify(*read_source(tmp_path / "host.o"))


@each_binary_form
@only_gpu
def test_binaries_run_with_source_names(ctx, compiled, native, form):
    module = ctx.load(compiled("symbols", *form, native))
    assert counter_after_a_bump(module) == 8
    assert module.globals["sim::coeff"].read(np.float32) == 1.5
    assert module.kernels["tick"].signature == "sim::tick(int*)"
    module.globals["current"].point_to(ctx.upload(np.float32([1])))
    once(module.kernels["add_to_current"], 2)
    assert module.globals["current"].target().download() == 3
    with refused(rawcuda.ArgumentError, "cannot tell which C type the int 1 stands for"):
        module.globals["counter"].write(1)
    with refused(rawcuda.SymbolError, "no global 'absent'"):
        module.globals["absent"]
    assert "sim::inner::depth" in list(module.globals)


def test_a_fatbin_of_compressed_ptx_runs_and_lists_its_globals(ctx, compiled):
    module = ctx.load(compiled("symbols", "-fatbin", "-arch=compute_75"))
    assert counter_after_a_bump(module) == 8
    assert "sim::inner::depth" in list(module.globals)


def test_plain_ptx_in_a_fatbin_gives_types(ctx, compiled, native):
    module = ctx.load(compiled("symbols", "-fatbin", "-no-compress", native))
    module.globals["sim::coeff"].write(3)
    assert repr(module.globals["sim::coeff"].read()) == "np.float32(3.0)"


@needs_program("nvcc")
def test_a_fatbin_lists_what_it_has_for_the_device(tmp_path):
    (tmp_path / "k.cu").write_text(
        "#if __CUDA_ARCH__ < 900\n__device__ int before;\n#else\n__device__ int after;\n#endif\n"
    )
    targets = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=compute_90"]
    subprocess.run(["nvcc", "-fatbin", *targets, "k.cu"], cwd=tmp_path, check=True)
    image = identify(*read_source(tmp_path / "k.fatbin"))
    listed = {number: image.for_architecture(number).variables for number in (75, 86, 90, 120)}
    assert listed == {75: None, 86: {"before": 4}, 90: {"after": 4}, 120: {"after": 4}}


def test_a_fatbin_that_only_the_driver_can_read_is_used_by_whole_names(ctx, compiled, monkeypatch):
    with ctx.load(compiled("symbols", "-fatbin", "-arch=compute_75")) as module:
        monkeypatch.setattr("rawcuda.ptx.fatbin._MAX_DECOMPRESSED_BYTES", 0)
        assert counter_after_a_bump(module) == 8
        assert module.globals["sim::coeff"].read(np.float32) == 1.5
        with refused(rawcuda.ImageError, "no cubin or PTX that rawcuda can read, so its globals cannot be"):
            list(module.globals)


@only_gpu
def test_a_cubins_parameters_have_only_sizes(ctx, compiled, native):
    plain, out = ctx.load(compiled("arguments", "-cubin", native)).kernels["plain"], ctx.alloc(6, np.int64)
    assert plain.signature == "plain(8 bytes, 1 byte, 2 bytes, 4 bytes, 8 bytes, 4 bytes, 8 bytes)"
    typed = [np.int8(1), np.int16(2), np.int32(3), np.int64(4), np.float32(0), np.float64(0)]
    once(plain, out, *typed)
    assert out.download().tolist() == [1, 2, 3, 4, 0, 0]
    with refused(
        rawcuda.ArgumentError, "argument 2 (1 byte) cannot tell which C type the int 1 stands for; say it"
    ):
        once(plain, out, 1, *typed[1:])
    with refused(rawcuda.ArgumentError, "argument 2 (1 byte) takes 1 byte, got the int32 1 of 4"):
        once(plain, out, np.int32(1), *typed[1:])
    with refused(rawcuda.ArgumentError, "got a host array (int64[1]); ctx.upload() puts it on the device"):
        once(plain, np.zeros(1, np.int64), *typed)


@only_gpu
def test_a_cubin_on_a_driver_that_gives_no_sizes(ctx, spy, compiled, native):
    spy.newest = 12000
    with rawcuda.Context(driver=spy) as old:
        kernels, out = old.load(compiled("arguments", "-cubin", native)).kernels, old.alloc(6, np.int64)
        with refused(rawcuda.DriverError, "Load PTX, or state them with kernel.typed()"):
            once(kernels["plain"], out)
        once(
            kernels["plain"].typed("int64_t*, char, short, int, int64_t, float, double"),
            out,
            1,
            2,
            3,
            4,
            0,
            0,
        )
        once(kernels["echo<long long>"], out[4:], 5)
        assert out.download().tolist() == [1, 2, 3, 4, 5, 0]


def test_a_cubin_for_another_device(ctx, compiled):
    other = "-arch=sm_80" if ctx.device.compute_capability[0] != 8 else "-arch=sm_90"
    with refused(rawcuda.CudaError, f"it has no code for this device: {ctx.device.name} is sm_"):
        ctx.load(compiled("symbols", "-cubin", other))


def test_a_file_past_the_limit_is_refused_unread(ctx, tmp_path):
    with (tmp_path / "huge.ptx").open("wb") as file:
        file.truncate(1 << 40)
    with refused(rawcuda.ImageError, "huge.ptx has more than 1,073,741,824 bytes"):
        ctx.load(tmp_path / "huge.ptx")
    with refused(rawcuda.ImageError, "is a device or a socket"):
        ctx.load(os.devnull)


@only_linux
def test_the_size_limit_holds_for_bytes_and_pipes_too(ctx, monkeypatch):
    monkeypatch.setattr("rawcuda.ptx.source.MAX_IMAGE_BYTES", 100)
    monkeypatch.setattr("rawcuda.core.loading.image.MAX_IMAGE_BYTES", 100)
    image, (reading, writing) = b"\x7fELF" + bytes(200), os.pipe()
    with os.fdopen(reading, "rb"), os.fdopen(writing, "wb", buffering=0) as endless:
        endless.write(image)
        for source in (image, f"/dev/fd/{reading}"):
            with refused(rawcuda.ImageError, "has more than 100 bytes, the limit for a module"):
                ctx.load(source)
