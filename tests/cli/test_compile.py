"""Running .cu files, with an NVRTC that may be newer than the driver."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import rawcuda
from rawcuda import nvrtc, raw
from tests.support import needs_package, once, only_cpu, only_gpu, python, refused

pytestmark = needs_package("cuda-bindings")

HEADERS = Path(__file__).with_name("headers.cu")


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "k.cu"
    path.write_text("__device__ int step = 1;\n__global__ void add(int* x) { *x += step; }\n")
    return path


@pytest.fixture
def newer_nvrtc(monkeypatch):
    """Give compiled PTX a version that no GPU's driver knows. Lines put in the list are added to it."""
    compile_ptx, added = nvrtc.compile_ptx, []

    def compile_newer(*arguments, **options):
        return re.sub(rb"\.version \S+", b".version 9.9", compile_ptx(*arguments, **options)) + b"".join(
            added
        )

    monkeypatch.setattr(nvrtc, "compile_ptx", compile_newer)
    return added


def refuse_jit(spy, *answers):
    """Have the driver refuse or accept (None) each load in turn."""
    statuses = iter(answers)
    spy.hooks["cuModuleLoadDataEx"] = lambda: next(statuses)
    return rawcuda.Device(driver=spy)


@needs_package("nvidia-cuda-cccl")
@pytest.mark.parametrize("options", [[], ["--debug"]])
def test_a_file_with_the_toolkits_headers_runs(cu, tmp_path, options):
    """This process may have loaded the old NVRTC of tools.build_ptx, so a child compiles."""
    words = ["zeros:int32:3", "--block=3", "--set=start=100", "--save=1=out.npy", *options]
    done = python("-m", "rawcuda", "run", HEADERS, "count", *words, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert np.load(tmp_path / "out.npy").tolist() == [101, 111, 121]


def test_newer_ptx_runs_and_keeps_the_types_of_its_globals(cu, command, source, newer_nvrtc):
    status, _, complaints = command("run", source, "add", "zeros:int32:1", "--set=step=5", "--save=1=out.npy")
    assert (status, complaints, np.load("out.npy").tolist()) == (0, "", [5])


@only_gpu
def test_ptx_that_the_driver_does_not_know_runs_as_a_cubin(ctx, source, newer_nvrtc):
    newer_nvrtc.append(b".func later() { instruction_of_the_future; }")
    image = nvrtc.image_at(source, ctx.device)
    once(ctx.load(image).kernels["add"], x := ctx.upload(np.int32([4])))
    assert (image[:4], x.download()) == (b"\x7fELF", 5)


@only_cpu
def test_an_older_driver_gets_ptx_of_its_own_version(spy, source, newer_nvrtc):
    image = nvrtc.image_at(source, refuse_jit(spy, raw.CUDA_ERROR_UNSUPPORTED_PTX_VERSION, None, None))
    assert rawcuda.ptx.parse(image).version == (9, 0)


@only_cpu
def test_an_older_driver_that_refuses_the_instructions_gets_a_cubin(spy, source):
    device = refuse_jit(spy, raw.CUDA_ERROR_UNSUPPORTED_PTX_VERSION, None, raw.CUDA_ERROR_INVALID_PTX)
    image = nvrtc.image_at(source, device)
    assert image.startswith(b"\x7fELF")
    assert b".text._Z3addPi" in image


@only_cpu
def test_another_failure_to_load_is_not_taken_for_an_old_driver(spy, source):
    with refused(rawcuda.CudaError, "CUDA_ERROR_JIT_COMPILER_NOT_FOUND"):
        nvrtc.image_at(source, refuse_jit(spy, raw.CUDA_ERROR_JIT_COMPILER_NOT_FOUND))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"options": [3]}, "options takes a list of str: expected str"),
        ({"options": None}, "options takes a list of str, not None"),
        ({"options": ["-DA\0B"]}, "options has a str with a zero byte"),
        ({"instances": [None]}, "instances takes a list of str"),
        ({"device": "cuda:0"}, "device takes a rawcuda.Device"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with refused(rawcuda.ArgumentError, message):
        rawcuda.compile_ptx("", **options)


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/zero")
def test_an_endless_source_is_refused():
    with refused(rawcuda.Error, "/dev/zero is a device"):
        rawcuda.compile_ptx(Path("/dev/zero"))
