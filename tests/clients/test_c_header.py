import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import rawcuda
from tests.clients.test_octave import octave
from tests.keeper.support import in_release, kill, processes_of, release_folder, states
from tests.keeper.test_survival import start_trapped
from tests.support import ROOT, eventually, needs_program, only_cpu, only_gpu, only_linux, python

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
def host_driver(includes, tmp_path_factory):
    """The linker's options for a driver that maps entries into host memory."""
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", *includes, HERE / "host_libcuda.c", "-o", folder / "libhost.so"]
    subprocess.run(command, check=True)
    return [f"-L{folder}", "-lhost", f"-Wl,-rpath,{folder}"]


@pytest.fixture(scope="module")
def on_the_host(includes, host_driver, tmp_path_factory):
    """Builds a program against that driver."""
    folder = tmp_path_factory.mktemp("c")

    def build(source, *options):
        program = Path(tempfile.mkdtemp(dir=folder), source.stem)
        subprocess.run(["cc", *STRICT, *options, *includes, source, *host_driver, "-o", program], check=True)
        return program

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


@pytest.fixture
def build(on_gpu, includes, on_the_host, tmp_path):
    """Builds a program against the driver under test."""

    def for_the_gpu(source, *options):
        program = Path(tempfile.mkdtemp(dir=tmp_path), source.stem)
        subprocess.run(
            ["cc", *STRICT, *options, *includes, source, "-l:libcuda.so.1", "-o", program], check=True
        )
        return program

    return for_the_gpu if on_gpu else on_the_host


def test_one_tensor_of_a_model(keeper, build, on_gpu):
    tricky = '\n{"name":"a", \\ \t\x01 é'
    tensors = {tricky: MATRIX, "ab": np.ones(2, ml_dtypes.bfloat16), "a": np.ones((), ml_dtypes.float8_e5m2)}
    keeper.put("model", tensors)
    keeper.put("array", MATRIX)
    keeper.put("offloaded", MATRIX)
    keeper.offload("offloaded")
    addresses, device = [f"{buffer.address:#x}" for buffer in keeper.get("model").values()], int(not on_gpu)
    words = [*(f"model={name}" for name in tensors), "model=b", "model", "array=a", "offloaded"]
    assert output(build(HERE / "describe.c"), *words).splitlines() == [
        f"{addresses[0]} 48 <f4 C tree=0 device={device} 3 4",
        f"{addresses[1]} 4 bfloat16 C tree=0 device={device} 2",
        f"{addresses[2]} 1 float8_e5m2 C tree=0 device={device}",
        "the model has no such tensor: b",
        "model: it is a model; choose a tensor with rawcuda_attach_tensor",
        "array: it is not a model, so it has no tensors; use rawcuda_attach",
        "offloaded: it is offloaded to host memory; keeper.get in Python brings it back",
    ]


def test_threads_attach_one_entry_at_once_and_hold_it_through_a_kill(keeper, build):
    keeper.put("m", MATRIX)
    program = build(HERE / "attach_together.c", "-pthread")
    with subprocess.Popen([program, "m"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "attached\n"
        kill(processes_of(keeper)[0])
        eventually(lambda: states(keeper) == [("m", "kept", 1)])
        assert child.communicate("\n")[0] == "0 failures\n"
    assert keeper.get("m").download()[0, :2].tolist() == [-1, 1]


@only_cpu
def test_it_attaches_wherever_the_daemon_is_killed(ctx, on_the_host, keeper_path):
    start_trapped(keeper_path)
    rawcuda.Keeper(ctx).put("m", MATRIX)
    program, trap = on_the_host(EXAMPLES / "trace_with_the_driver.c"), keeper_path.with_suffix(".trap")
    for moment in ("before join", "after join", "after reply hello", "after hold", "after reply get"):
        trap.write_text(moment)
        assert output(program, "m").endswith("has trace 15\n")
        eventually(lambda: not trap.exists())


@only_cpu
@pytest.mark.parametrize("released", ["header", "daemon"])
def test_it_works_with_the_release(ctx, on_the_host, released):
    options = ["-I", release_folder() / "rawcuda" / "include"] if released == "header" else []
    if released == "daemon":
        in_release("")
    keeper, program = rawcuda.Keeper(ctx), on_the_host(EXAMPLES / "trace_with_the_driver.c", *options)
    keeper.put("m", MATRIX)
    assert output(program, "m").endswith("has trace 15\n")
    if released == "header":
        keeper.put("model", {"m": MATRIX})
        complaint = subprocess.run([program, "model"], capture_output=True, text=True).stderr
        assert "'model' is a mapping of arrays, which this client is too old to open" in complaint


@needs_program("mkoctfile")
def test_two_mex_files_share_a_matrix(on_gpu, includes, host_driver, tmp_path):
    folder, driver = ROOT / "examples" / "mex", ["-l:libcuda.so.1"] if on_gpu else host_driver
    for name in ("scale_column", "read_column"):
        options = [f"-I{includes[1]}", f"-I{includes[3]}", "-Wall", "-Werror"]
        subprocess.run(
            ["mkoctfile", "--mex", *options, folder / f"{name}.c", *driver], cwd=tmp_path, check=True
        )
    printed = octave("--path", tmp_path, folder / "pointer_between_mex_files.m")
    assert (
        printed == "two MEX files shared one matrix for 100 calls each, and its pointers survived clear mex\n"
    )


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
