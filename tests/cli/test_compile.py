"""Running .cu files."""

import os
from pathlib import Path

import numpy as np
import pytest

import rawcuda
from tests.support import needs_package, python, refused

pytestmark = needs_package("cuda-bindings")

HEADERS = Path(__file__).with_name("headers.cu")


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "k.cu"
    path.write_text("__device__ int step = 1;\n__global__ void add(int* x) { *x += step; }\n")
    return path


@needs_package("nvidia-cuda-cccl")
@pytest.mark.parametrize("options", [[], ["--debug"]])
def test_a_file_with_the_toolkits_headers_runs(cu, tmp_path, options):
    """This process may have loaded the old NVRTC of tools.build_ptx, so a child compiles."""
    words = ["zeros:int32:3", "--block=3", "--set=start=100", "--save=1=out.npy", *options]
    done = python("-m", "rawcuda", "run", HEADERS, "count", *words, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert np.load(tmp_path / "out.npy").tolist() == [101, 111, 121]


def test_a_file_is_cached_and_keeps_the_types_of_its_globals(cu, command, source, compile_cache):
    status, _, complaints = command("run", source, "add", "zeros:int32:1", "--set=step=5", "--save=1=out.npy")
    assert (status, complaints, np.load("out.npy").tolist()) == (0, "", [5])
    assert len(list(compile_cache.glob("compiled/*/*"))) == 1


def test_an_extern_c_kernel_takes_what_its_ptx_takes(cu, command, source):
    source.write_text('extern "C" __global__ void clear(float* x) { *x = 0; }')
    status, output, _ = command("run", source, "clear", "zeros:uint32:1")
    assert (status, output.partition(":")[0]) == (0, "clear(u64)")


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


@pytest.mark.parametrize(("name", "line_end"), [("K.CU", "\n"), ("k.cu", "\r"), ("k.cu", "\r\n")], ids=repr)
def test_a_source_file_as_editors_save_it(cu, command, name, line_end):
    lines = [
        "// A comment ends with its line.",
        "#define STEP 2",
        "__global__ void add(int* x) { *x += STEP; }",
    ]
    Path(name).write_bytes(line_end.join(lines).encode())
    assert command("run", name, "add", "zeros:int32:1", "--save", "1=x.npy")[0] == 0
    assert np.load("x.npy") == [2]
    assert "add(int*)" in command("inspect", name)[1]
