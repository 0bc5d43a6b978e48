"""Which drivers are remembered, and what happens where there can be no NVIDIA driver."""

import dataclasses
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.cpu import CpuDriver
from rawcuda.raw.libcuda import Libcuda
from tests.support import in_child, load, needs_program, once, only_linux, refused

# On macOS the import of cuda-pathfinder raises AttributeError, since there is no dlinfo.
AS_ON_MACOS = """
import sys, types, rawcuda.cli
sys.platform = "darwin"
sys.modules["cuda.bindings"] = None

def find_spec(name, *_):
    if name == "cuda.pathfinder":
        raise AttributeError("dlsym(RTLD_DEFAULT, dlinfo): symbol not found")

sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))
"""


@pytest.mark.parametrize("debugged", [False, True])
def test_a_driver_is_freed_once_its_contexts_are_closed(debugged):
    def use(driver):
        with rawcuda.Context(driver=rawcuda.debug.Debugger(driver) if debugged else driver) as ctx:
            once(load(ctx, "timing").kernels["store"], out := ctx.upload(np.int32([0])), 7)
            assert out.download() == 7
            rawcuda.explain(out.address)  # This asks every driver, and another may have the same address.
            assert rawcuda.explain(out.address, ctx).kind == "buffer"
        return weakref.ref(driver)

    reference = use(CpuDriver())
    gc.collect()
    assert reference() is None


def test_a_driver_in_use_keeps_its_api():
    with rawcuda.Context(driver=(driver := CpuDriver())) as ctx:
        gc.collect()
        assert rawcuda.Device(driver=driver) == ctx.device


def test_a_driver_need_not_be_hashable():
    @dataclasses.dataclass
    class Wrapper:
        location: str
        resolve: object

    assert raw.load(Wrapper("a wrapper", CpuDriver().resolve)).version == raw.load("cpu").version


@pytest.mark.parametrize(
    ("driver", "message"),
    [(CpuDriver, "driver is the class CpuDriver; pass an instance"), (np.arange(2), "driver is array(")],
)
def test_what_is_no_driver_is_refused(driver, message):
    with refused(rawcuda.ArgumentError, message):
        raw.load(driver)


@only_linux
@needs_program("gcc")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "file too short"),
        ("int other;", "undefined symbol: cuDriverGetVersion"),
        ("int cuDriverGetVersion(int* v) { *v = 12040; return 0; }", "does not export cuGetProcAddress_v2"),
    ],
)
def test_a_library_that_is_no_driver_is_named(tmp_path, source, message):
    (library := tmp_path / "libcuda.so.1").touch()
    if source:
        subprocess.run(["gcc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True)
    with pytest.raises(rawcuda.DriverError, match=f"cannot use {library} as the NVIDIA driver: .*{message}"):
        Libcuda(str(library))


@only_linux
@needs_program("gcc")
def test_no_device_names_the_library_that_was_loaded(tmp_path):
    """Under WSL, a distribution's libcuda can hide the one that works."""
    source = """
        int cuDriverGetVersion(int* version) { *version = 12040; return 0; }
        static int no_device() { return 100; }
        int cuGetProcAddress_v2(const char* name, void** function) { *function = no_device; return 0; }
    """
    library = tmp_path / "libcuda.so.1"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True
    )
    script = f"""
        with refused(rawcuda.CudaError, "library {library} sees no GPU, and CUDA_VISIBLE_DEVICES is '3'"):
            rawcuda.Context(driver="cuda")
    """
    in_child(script, LD_LIBRARY_PATH=str(tmp_path), CUDA_VISIBLE_DEVICES="3")


@pytest.mark.skipif(sys.platform == "win32", reason="imitates macOS on a POSIX system")
def test_macos_gets_the_cpu_driver():
    script = """
with refused(rawcuda.DriverError, "CUDA runs only on Linux and Windows, and this is darwin"):
    rawcuda.Context(driver="cuda")
with refused(rawcuda.DriverError, "which the extra `nvrtc` installs"):
    rawcuda.compile_ptx("")
assert raw.load("auto") is raw.load("cpu")
assert rawcuda.cli.main(["demo", "--driver=cpu"]) == 0
"""
    assert "\n0 of 20480 values differ" in in_child(AS_ON_MACOS + script)
