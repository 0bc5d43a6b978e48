import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, needs_program, only_cpu, only_gpu, only_linux, python

pytestmark = [only_linux, needs_program("cc")]

HERE, EXAMPLES = Path(__file__).parent, ROOT / "examples" / "c"
STRICT = [
    "-Wall",
    "-Wextra",
    "-Wshadow",
    "-Wformat=2",
    "-Wno-format-nonliteral",
    "-pedantic",
    "-Werror",
    "-O2",
]
MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module")
def includes():
    wheels = metadata.distributions(name="nvidia-cuda-runtime")
    headers = [file.locate() for wheel in wheels for file in wheel.files if file.name == "cuda.h"]
    if not headers:
        pytest.skip("needs cuda.h, from the package nvidia-cuda-runtime")
    return [
        "-I",
        python("-m", "rawcuda", "path", "include").stdout.strip(),
        "-isystem",
        Path(headers[0]).parent,
    ]


@pytest.fixture(scope="module")
def on_the_host(includes, tmp_path_factory):
    """Builds a program against a driver that maps entries into host memory."""
    folder = tmp_path_factory.mktemp("c")
    subprocess.run(["cc", *includes, "-c", HERE / "host_libcuda.c", "-o", folder / "driver.o"], check=True)

    def build(source):
        subprocess.run(
            ["cc", *STRICT, *includes, source, folder / "driver.o", "-o", folder / source.stem], check=True
        )
        return folder / source.stem

    return build


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("dialect", ["cc -xc -std=c99", "cc -xc -std=gnu17", "c++ -xc++ -std=c++11"])
def test_it_compiles_with_warnings_as_errors(includes, dialect):
    if not shutil.which(dialect.split()[0]):
        pytest.skip("needs a C++ compiler")
    command = [
        *dialect.split(),
        *STRICT,
        *includes,
        "-c",
        EXAMPLES / "trace_with_the_driver.c",
        "-o",
        "/dev/null",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@only_cpu
def test_what_it_learns_of_each_entry(keeper, on_the_host):
    tricky = '"address":1,\\\n é'
    values = {
        tricky: MATRIX,
        "0-d": np.int8(1),
        "records": np.zeros(2, [("shape", "f8")]),
        "tree": [MATRIX, None],
    }
    for name, value in values.items():
        keeper.put(name, value, order="F" if name == tricky else None)
    addresses = [f"{keeper.get(name).address:#x}" for name in values]
    assert output(on_the_host(HERE / "describe.c"), *values, "x", "y" * 300).splitlines() == [
        f"{addresses[0]} 48 <f4 F tree=0 device=1 3 4",
        f"{addresses[1]} 1 |i1 C tree=0 device=1",
        f"{addresses[2]} 16 record C tree=0 device=1 2",
        f"{addresses[3]} 64 <u8 C tree=1 device=1 2",
        "the keeper: nothing is kept as 'x'; the keeper has "
        r"""'"address":1,\\\n \u00e9', '0-d', 'records', 'tree'""",
        "the keeper: name takes 1 to 255 characters",
    ]
    assert output(on_the_host(EXAMPLES / "trace_with_the_driver.c"), tricky).endswith("has trace 15\n")


def test_with_no_keeper(on_the_host, keeper_path):
    assert output(on_the_host(HERE / "describe.c"), "x") == f"{keeper_path}: no keeper is running\n"


@only_gpu
@needs_program("nvcc")
def test_two_programs_work_on_one_matrix_in_turn(keeper, includes, tmp_path):
    scale, trace = tmp_path / "scale", tmp_path / "trace"
    for source, program in [("scale_with_the_runtime.cu", scale), ("trace_with_the_driver.c", trace)]:
        command = ["nvcc", "-arch=native", "-Werror=all-warnings", *includes[:2], EXAMPLES / source, "-lcuda"]
        subprocess.run([*command, "-o", program], check=True)
    keeper.put("m", MATRIX)
    address = keeper.get("m").address
    assert [output(program, "m") for program in (trace, scale, trace)] == [
        f"the 3 x 4 matrix at {address:#x} has trace 15\n",
        f"doubled 12 values at {address:#x}: cudaSuccess\n",
        f"the 3 x 4 matrix at {address:#x} has trace 30\n",
    ]
    assert np.array_equal(keeper.get("m").download(), 2 * MATRIX)
