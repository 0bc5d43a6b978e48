import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support import KERNELS, ROOT, needs_package, only_linux, python

VECTOR, POPULATION = ROOT / "ptx/vector.ptx", ROOT / "ptx/population.ptx"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    "saved", [X, np.asfortranarray(X), X.astype(">f4")], ids=["plain", "fortran", "big-endian"]
)
def test_files_new_buffers_and_numbers(cu, command, saved):
    np.save("my données.npy", saved)
    status, printed, _ = command(
        "run",
        VECTOR,
        "axpy",
        "zeros:float32:6",
        "--elements",
        6,
        "my données.npy",
        "-25e-2",
        "0x6",
        "--repeat",
        4,
        "--save",
        "1=y.npy",
    )
    assert (status, np.load("y.npy").tolist()) == (0, (-X).ravel().tolist())
    assert re.fullmatch(
        r"axpy\(float\*, float const\*, float, int\): [\d.e-]+ ms each, over 4 launches\n", printed
    )


def test_globals(cu, command):
    words = "--set increment=float32:1.5 --point population=zeros:f4:2x20"
    words += " --save population=p.npy --save increment=i.npy"
    status, printed, _ = command("run", POPULATION, "step", 1, 20, "--block", "2x1", *words.split(), "--json")
    assert (status, np.load("p.npy")[:, -1].tolist(), np.load("i.npy")) == (0, [1.5, 0], 1.5)
    report = json.loads(printed)
    assert (report["launches"], report["saved"], report["milliseconds_each"] > 0) == (
        1,
        ["p.npy", "i.npy"],
        True,
    )


@only_linux
def test_a_kept_entry_is_worked_on_in_place(keeper, command):
    keeper.put("a:b", X)
    assert command("run", VECTOR, "scale", "keep:a:b", 2, 6, "--block", 6)[0] == 0
    assert np.array_equal(keeper.get("a:b").download(), 2 * X)


@needs_package("cuda-bindings")
def test_cuda_cpp_and_a_struct_by_value(cu, command):
    Path("k.cu").write_text(
        "struct P { int a, b; }; __global__ void k(int* out, P p, void* z) { *out = p.a * p.b + !z; }"
    )
    np.save("p.npy", np.int32([6, 7]))
    assert command("run", "k.cu", "k", "zeros:i4:1", "value:p.npy", "null", "--save", "1=out.npy")[0] == 0
    assert np.load("out.npy") == 43


MISTAKES = {
    "scale zeros:f4:1 2": "takes 3 arguments, got 2",
    "scael": "did you mean 'scale'?",
    "scale zeros:f8:1 2 1": "takes float32 data",
    "scale zeros:f4 2 1": "needs a dtype and a shape",
    "scale zeros:f4:1 2,5 1": "cannot read '2,5' as a number",
    "scale zeros:f4:1 2 int8:300": "'int8:300' takes -128 to 127",
    "scale absent.npy 2 1": "absent.npy: No such file or directory",
    "scale null 2 0 --block 2048": "block.x takes 1 to 1024",
    "scale null 2 0 --save 2=other.npy": "argument 2 is no buffer",
    "scale null 2 0 --set nope=1": "no global 'nope'",
    "scale null 2 0 --repeat 0": "--repeat takes 1 or more",
    "scale null 2 0 --timeout -1": "--timeout takes 0 or more seconds, got -1",
    "scale null 2 0 --timeout nan": "--timeout takes 0 or more seconds, got nan",
    "scale zeros:f4,(:1 2 0": "'f4,(' is not a dtype",
    "scale null (2,f4:1 0": "'(2,f4' is not a dtype",
    "scale zeros:f4:1 2 0 --save 1=./old.npy": "names one file twice",
    "scale zeros:f4:1 2 0 --save 1=absent/new.npy": "absent/new.npy: No such file or directory",
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_one_line_and_changes_no_file(cu, command, tmp_path, words):
    Path("old.npy").write_text("precious")
    extra = ["--save", "1=old.npy"] * ("zeros" in words)
    status, printed, complaint = command("run", VECTOR, *words.split(), *extra)
    assert (status, printed, complaint.count("\n")) == (1, "", 1)
    assert MISTAKES[words] in complaint
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.npy", "precious")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("store 8 1", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("store zeros:i4:1 1 --debug", ""),
        ("copy zeros:i4:1 null --debug --save 1=old.npy", "goes through a null pointer"),
        ("latch zeros:i4:1 --timeout 0.2 --save 1=old.npy", "still busy after 0.2 s with latch"),
        ("latch zeros:i4:1 --timeout 1 --repeat 5000 --save 1=old.npy", "still busy after 1 s"),
        ("latch zeros:i4:1 --timeout 0.2 --debug", "still busy after 0.2 s"),
        ("store zeros:i4:1 1 --timeout 0.2 --repeat 1000000000", "still busy after 0.2 s"),
        ("store zeros:i4:1 1 --timeout inf", ""),
    ],
)
def test_faults_and_endless_kernels(cu, tmp_path, words, message):
    (tmp_path / "old.npy").write_text("precious")
    done = python("-m", "rawcuda", "run", KERNELS / "timing.ptx", *words.split(), cwd=tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (bool(message), False)
    assert message in done.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.npy", "precious")]


@only_linux
@pytest.mark.parametrize(
    "words",
    [
        "--timeout -1",
        "--save 2=out.npy",
        "--save 1=absent/out.npy",
        "--save 1=loop",
        "--save 1=.",
        f"--save 1={'n' * 300}",
        f"--save {'1' * 5000}=out.npy",
        "--point squares=keep:tree --save squares=out.npy",
    ],
    ids=lambda words: words[:30],
)
def test_a_refused_command_leaves_a_kept_entry_as_it_was(keeper, command, words):
    keeper.put("x", X)
    keeper.put("tree", [X])
    Path("loop").symlink_to("loop")
    Path("k.ptx").write_text(VECTOR.read_text() + ".visible .global .align 8 .u64 squares;")
    status, _, complaint = command("run", "k.ptx", "scale", "keep:x", 2, 6, "--block", 6, *words.split())
    assert (status, complaint.count("\n")) == (1, 1)
    assert np.array_equal(keeper.get("x").download(), X)


@pytest.mark.parametrize("number", ["-2", "-2.0", "-2e0", "-0x2", "-.2e1"])
def test_a_negative_number_keeps_its_place_among_the_arguments(cu, command, number):
    np.save("x.npy", X)
    assert command("run", VECTOR, "scale", "--block", 6, "x.npy", number, 6, "--save", "1=y.npy")[0] == 0
    assert np.array_equal(np.load("y.npy"), -2 * X)


def test_big_endian_files_give_the_same_arguments_and_globals(cu, command):
    np.save("rows.npy", np.array(1, ">u4"))
    np.save("increment.npy", np.array(1.5, ">f4"))
    words = "step value:rows.npy 20 --set increment=increment.npy --point population=zeros:>f4:2x20"
    assert command("run", POPULATION, *words.split(), "--block", 2, "--save", "population=p.npy")[0] == 0
    assert np.load("p.npy")[:, -1].tolist() == [1.5, 0]


@pytest.mark.parametrize(
    "words", ["run f k --grid 1.5", "run f k --nope", "run f k --set x", "demo extra", "keep", ""]
)
def test_bad_usage(command, words):
    status, _, complaint = command(*words.split())
    assert (status, complaint.startswith("usage: rawcuda")) == (2, True)
