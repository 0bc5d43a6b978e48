"""Finding a driver, and checked calls on a small fake one."""

import ctypes
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.raw.failures import logged_reason
from rawcuda.raw.libcuda import Libcuda
from tests.support import in_child, needs_program, refused

with_gcc = needs_program("gcc")


@pytest.fixture
def build(tmp_path):
    def build(version=12020, status=0):
        library, source = tmp_path / "libcuda.so.1", Path(__file__).with_name("fake_libcuda.c")
        defines = [f"-DVERSION={version}", f"-DSTATUS={status}"]
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-Wl,-Bsymbolic", *defines, source, "-o", library], check=True
        )
        return str(library)

    return build


@pytest.fixture
def fake(build):
    return raw.load(Libcuda(build()))


def test_importing_touches_no_driver():
    loaded = in_child("import sys; print([m for m in sys.modules if m.startswith(('cuda', 'demangle'))])")
    assert loaded == "[]\n"


def test_an_unknown_driver_is_named(monkeypatch):
    with refused(rawcuda.ArgumentError, "driver is 'gpu'; it takes 'cuda'"):
        raw.load("gpu")
    with refused(rawcuda.ArgumentError, "driver is ['cuda']"):
        raw.load(["cuda"])
    monkeypatch.setenv("RAWCUDA_DRIVER", "rocm")
    with refused(rawcuda.ArgumentError, "RAWCUDA_DRIVER is 'rocm'"):
        raw.load()


def test_a_missing_driver_says_what_was_looked_for(monkeypatch):
    from cuda import pathfinder

    def not_found(_name):
        raise pathfinder.DynamicLibNotFoundError

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", not_found)
    with refused(rawcuda.DriverError, "is not on the system's library path. Install the driver"):
        Libcuda()


@with_gcc
@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_LIBRARY_PATH")
def test_the_link_stub_is_recognised_on_the_library_path(build, tmp_path):
    stub = build(version=0, status=raw.CUDA_ERROR_STUB_LIBRARY)
    script = f"""
        with refused(rawcuda.DriverError, "{stub} is the CUDA toolkit's link stub"):
            raw.load("cuda")
    """
    in_child(script, LD_LIBRARY_PATH=str(tmp_path))


@with_gcc
def test_a_driver_before_12_is_refused(build):
    with refused(rawcuda.DriverError, "is a driver for CUDA 11.8, and rawcuda needs 12.0 or later"):
        Libcuda(build(version=11080))


@with_gcc
def test_a_function_that_the_driver_lacks_says_which_it_needs(fake):
    assert fake.version == (12, 2)
    assert fake.supports("cuInit")
    assert not fake.supports("cuFuncGetParamInfo")
    with refused(rawcuda.DriverError, "cuFuncGetParamInfo needs a driver for CUDA 12.4 or later"):
        fake.cuFuncGetParamInfo(None, 0, None, None)
    with refused(rawcuda.ArgumentError, "the driver API has no function 'cuNothing'"):
        fake.supports("cuNothing")


@with_gcc
def test_all_64_bits_arrive(fake):
    fake.cuMemAlloc(address := raw.CUdeviceptr(), 2**63 + 5)
    assert address.value == 2**63 + 5


@with_gcc
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2**32 + 5,), "cuInit(Flags): Flags takes 0 to 4294967295, got 4294967301"),
        ((np.int64(2**32),), "Flags takes 0 to 4294967295, got 4294967296"),
        ((-1,), "Flags takes 0 to 4294967295, got -1"),
        ((0, 0), "cuInit(Flags) takes 1 argument, got 2"),
        ((), "cuInit(Flags) takes 1 argument, got 0"),
        (("0",), "Flags is a str"),
        ((0.5,), "cuInit(Flags): argument 1"),
    ],
)
def test_what_ctypes_would_let_through_is_refused(fake, arguments, message):
    with refused(rawcuda.ArgumentError, message):
        fake.cuInit(*arguments)


@with_gcc
def test_a_narrow_output_is_refused(fake):
    with refused(rawcuda.ArgumentError, "cuMemAlloc(dptr, bytesize): argument 1"):
        fake.cuMemAlloc(ctypes.byref(ctypes.c_uint32()), 1)


@with_gcc
def test_a_failure_raises_and_its_twin_returns_the_status(fake):
    assert fake.unchecked.cuInit(1) == raw.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(rawcuda.CudaError) as caught:
        fake.cuInit(1)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert str(error) == "cuInit(Flags=1) failed with CUDA_ERROR_INVALID_VALUE"
        assert (error.code, error.name) == (1, "CUDA_ERROR_INVALID_VALUE")
    with pytest.raises(MemoryError):
        fake.cuInit(raw.CUDA_ERROR_OUT_OF_MEMORY)
    with refused(rawcuda.CudaError, "failed with CUDA_ERROR_54321"):
        fake.cuInit(54321)


@with_gcc
def test_a_later_error_names_the_first_fault(fake):
    with refused(rawcuda.CudaError, "A kernel launched earlier has faulted. Only a new process"):
        fake.cuInit(700)
    with refused(
        rawcuda.CudaError, "first seen when cuInit(Flags=700) failed with CUDA_ERROR_ILLEGAL_ADDRESS"
    ):
        fake.cuInit(719)


def test_only_this_calls_part_of_the_log_is_quoted():
    def line(text, thread=None):
        return f"[12:00:00.000][{thread or threading.get_ident()}][CUDA][E] {text}\n"

    log = "".join(
        [
            line("an older reason"),
            line("Returning 1 (CUDA_ERROR_INVALID_VALUE) from cuMemFree_v2"),
            line("first"),
            line("another thread's", thread=7),
            line("second."),
            line("Returning 1 (CUDA_ERROR_INVALID_VALUE) from cuMemAlloc_v2"),
        ]
    )
    assert logged_reason(log, "cuMemAlloc", 1) == "first; second"
    assert logged_reason(log, "cuMemFree", 1) == ""
    assert logged_reason(log, "cuMemAlloc", 2) == ""
