import json
import os
import pickle
import re
import signal
import sys
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import rawcuda
from rawcuda.cli import npy
from tests.support import eventually, is_running, only_cpu, only_linux, python

pytestmark = only_linux

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture
def keep(command):
    return partial(command, "keep")


@pytest.mark.parametrize(
    "array",
    [GRID, np.asfortranarray(GRID), GRID.astype(">i2"), np.zeros((0, 2)), np.float16(3), np.ones(3, "i1,f8")],
    ids=["plain", "fortran", "big-endian", "empty", "0-d", "records"],
)
def test_a_file_goes_there_and_back_in_pieces(keeper, keep, monkeypatch, array):
    monkeypatch.setattr(npy, "PIECE_BYTES", 20)
    np.save("my données.npy", array)
    assert keep("put", "x", "my données.npy") == keep("get", "x", "back.npy") == (0, "", "")
    back = np.load("back.npy")
    np.testing.assert_array_equal(back, array, strict=array.dtype.isnative)
    np.testing.assert_array_equal(keeper.get("x").download(), array)
    assert back.flags.f_contiguous == array.flags.f_contiguous


@only_cpu
@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("names", [["温度", "é"], [f"field {number}" for number in range(600)]])
def test_field_names_beyond_latin_1_and_long_headers(cu, keep, names):
    np.save("in.npy", array := np.ones(2, [(name, np.float32) for name in names]))
    assert keep("put", "x", "in.npy") == keep("get", "x", "out.npy") == (0, "", "")
    np.testing.assert_array_equal(np.load("out.npy", max_header_size=1 << 16), array, strict=True)


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (1,",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (99999999999999999999999,)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (4294967296, 4294967296, 3)}",
        "{'descr': 'f4,(', 'fortran_order': False, 'shape': (1,)}",
        "{'descr': (), 'fortran_order': False, 'shape': (1,)}",
        "{[]: 1}",
        "{1: 1, 'a': 1}",
        "'''",
        "-" * 9000 + "1",
        " " * 70_000,
    ],
    ids=lambda header: header[:12] + header[-12:],
)
def test_any_damaged_header_is_one_line_and_starts_no_daemon(keep, keeper_path, tmp_path, header):
    length = len(header).to_bytes(4, "little")
    (tmp_path / "bad.npy").write_bytes(np.lib.format.magic(2, 0) + length + header.encode() + bytes(64))
    status, _, complaint = keep("put", "x", "bad.npy")
    assert (status, complaint.count("\n"), keeper_path.exists()) == (1, 1, False)
    assert complaint.startswith("rawcuda: bad.npy is no whole .npy file of plain data: its header is damaged")


def test_a_pipe_or_a_bad_name_is_refused_at_once(keep, keeper_path):
    os.mkfifo("a\npipe.npy")
    assert keep("put", "x", "a\npipe.npy")[2].startswith("rawcuda: 'a\\npipe.npy' is no regular file")
    np.save("x.npy", GRID)
    assert "1 to 255 characters" in keep("put", "", "x.npy")[2]
    assert not keeper_path.exists()


@only_cpu
def test_a_name_that_the_terminal_cannot_encode(keeper):
    keeper.put("温度", GRID)
    done = python("-m", "rawcuda", "keep", "ls", PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr, "\\u6e29\\u5ea6" in done.stdout) == (0, "", True)


@only_cpu
def test_the_listing(keeper, keep):
    keeper.put("grid", GRID)
    keeper.put("\x1b[2J", [np.zeros(600)])
    held = keeper.get("grid")
    keeper.drop("grid")
    listed = json.loads(keep("ls", "--json")[1])
    tree, grid = listed["entries"]
    assert (grid["address"], grid["holders"], grid["state"]) == (held.address, [os.getpid()], "dropped")
    assert listed["total_bytes"] == tree["mapped_bytes"] + grid["mapped_bytes"]
    age = r"\d+ s +"
    assert re.fullmatch(
        r"NAME            CONTENT            SIZE     ADDRESS         AGE +HOLDERS\n"
        rf"'\\x1b\[2J'       tree of uint64\[1\]  4.7 KiB  {tree['address']:#x}  {age}-\n"
        rf"grid \(dropped\)  float32\[4, 6\]      96 B     {held.address:#x}  {age}{os.getpid()}\n"
        rf"total {npy.shown_size(listed['total_bytes'])} of device memory\n",
        keep("ls")[1],
    )


def test_looking_starts_no_daemon_and_needs_no_driver(keeper_path):
    done = python("-m", "rawcuda", "keep", "ls", RAWCUDA_DRIVER="nonsense")
    assert (done.returncode, done.stdout, done.stderr) == (0, "no keeper is running\n", "")
    assert json.loads(python("-m", "rawcuda", "keep", "ls", "--json").stdout)["entries"] == []
    assert [python("-m", "rawcuda", "keep", *words).returncode for words in (["stop"], ["rm", "x"])] == [0, 1]
    assert not keeper_path.exists()


@only_cpu
def test_replace_rm_and_stop(keeper, keep):
    np.save("x.npy", GRID)
    for name in "abc":
        keeper.put(name, np.int32([1]))
    assert keep("put", "a", "x.npy") == (
        1,
        "",
        "rawcuda: 'a' is kept already; drop it first, or ask to replace it\n",
    )
    assert keep("put", "a", "x.npy", "--replace")[0] == 0
    assert keep("rm", "b", "d") == (1, "", "rawcuda: nothing is kept as 'd'; the keeper has 'a', 'b', 'c'\n")
    assert keep("rm", "b", "c", "b")[0] == 0
    assert keep("stop") == (
        1,
        "",
        "rawcuda: stopping would discard 1 entry; `rawcuda keep stop --force` does so\n",
    )
    held, daemon = keeper.get("a"), keeper._connection.process
    assert keep("stop", "--force") == (0, "", "")
    eventually(lambda: not is_running(daemon))
    with pytest.raises(rawcuda.KeeperError, match="was stopped"):
        keeper.names()
    assert held[1, 1].download() == 7


@only_cpu
def test_bad_files_are_named_and_nothing_is_lost(keeper, keep, tmp_path):
    np.savez("many.npz", GRID)
    np.save("objects.npy", np.array([{}]))
    np.save("good.npy", GRID)
    good = (tmp_path / "good.npy").read_bytes()
    for name, data in {"short.npy": good[:-1], "empty.npy": b"", "text.npy": b"1,2,3\n" * 9}.items():
        (tmp_path / name).write_bytes(data)
    for name in ("many.npz", "objects.npy", "short.npy", "empty.npy", "text.npy"):
        status, _, complaint = keep("put", "x", name)
        assert (status, complaint.count("\n")) == (1, 1)
        assert complaint.startswith(f"rawcuda: {name} is no whole .npy file of plain data: ")
    assert keep("put", "x", "absent.npy")[2] == "rawcuda: absent.npy: No such file or directory\n"
    assert keeper.names() == []

    keeper.put("tree", [GRID])
    keeper.put("x", GRID + 1)
    assert "is a tree, which a .npy file cannot hold" in keep("get", "tree", "good.npy")[2]
    assert keep("get", "x", "absent/x.npy")[2] == "rawcuda: absent/x.npy: No such file or directory\n"
    assert keep("get", "x", ".")[2] == "rawcuda: . is no regular file\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rawcuda.Buffer, "download", lambda _: signal.raise_signal(signal.SIGINT))
        assert keep("get", "x", "good.npy")[0] == 130
    assert (tmp_path / "good.npy").read_bytes() == good
    assert not list(tmp_path.glob(".rawcuda*"))


@only_cpu
def test_a_long_transfer_shows_progress_on_a_terminal(cu, keep, monkeypatch):
    np.save("x.npy", GRID)
    monkeypatch.setattr(npy, "PIECE_BYTES", 48)
    monkeypatch.setattr(npy, "QUIET_SECONDS", 0)
    assert keep("put", "x", "x.npy")[2] == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert keep("get", "x", "x.npy")[2] == "\rx: 0% of 96 B\rx: 50% of 96 B\r\x1b[K"


@only_cpu
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_a_narrow_float_keeps_its_type_in_files(keeper, keep, name):
    array = GRID.astype(getattr(ml_dtypes, name))
    np.save("x.npy", array.view([(name, f"u{array.itemsize}")]))
    assert keep("put", "x", "x.npy") == keep("get", "x", "record.npy") == (0, "", "")
    assert keep("put", "y", "record.npy") == (0, "", "")
    assert keep("ls")[1].count(f" {name}[4, 6] ") == 2
    np.testing.assert_array_equal(keeper.get("y").download(np.empty_like(array)), array)


@pytest.fixture
def library():
    return pytest.importorskip("safetensors.numpy")


def test_a_model_goes_there_and_back(keeper, keep, library):
    library.save_file(arrays := {"w": GRID, "\x1b[2J": np.int8([1])}, "blob")
    for words in [
        ("put", "first", "blob"),
        ("get", "first", "folder"),
        ("put", "second", "folder"),
        ("put", "second", "folder"),
        ("get", "second", "out.safetensors"),
        ("get", "second", "w.npy", "--tensor", "w"),
    ]:
        assert keep(*words) == (0, "", "")
    np.testing.assert_equal(library.load_file("out.safetensors"), arrays)
    np.testing.assert_array_equal(np.load("w.npy"), GRID)

    keeper.offload("first")
    [entry] = json.loads(keep("ls", "second", "--json")[1])["entries"]
    assert [(tensor["name"], tensor["offset"]) for tensor in entry["tensors"]] == [("w", 0), ("\x1b[2J", 256)]
    assert re.fullmatch(
        r"NAME .*\nfirst \(offloaded\) +mapping +257 B .*\n  w .*\n  '.*\nsecond +mapping .*\n"
        rf"  w +float32\[4, 6\] +96 B +{entry['address']:#x}\n"
        rf"  '\\x1b\[2J' +int8\[1\] +1 B +{entry['address'] + 256:#x}\n"
        rf"total {npy.shown_size(entry['mapped_bytes'])} of device memory\n",
        keep("ls", "--tensors")[1],
    )
    assert "float32" not in keep("ls")[1]


@only_cpu
def test_mistakes_with_models_are_one_line_and_leave_nothing(keeper, keep, tmp_path):
    keeper.put("model", {"z": np.complex128(1)})
    keeper.put("array", GRID)
    (tmp_path / "model.pt").write_bytes(pickle.dumps({"w": GRID}))
    for words, message in [
        (("put", "x", "model.pt"), "it is a pickle checkpoint"),
        (("put", "x", "absent.safetensors"), "absent.safetensors: No such file or directory"),
        (("get", "model", "x.npy"), "is a model; save it to a .safetensors file or a folder"),
        (("get", "model", "x.pt"), "is a model; save it to a .safetensors file or a folder"),
        (("get", "model", "folder"), "safetensors has no dtype for 'z'"),
        (("get", "model", "x.npy", "--tensor", "y"), "has no array 'y'; it has 'z'"),
        (("get", "array", "x.npy", "--tensor", "y"), "--tensor saves one tensor of a model"),
        (("ls", "x"), "nothing is kept as 'x'"),
    ]:
        status, _, complaint = keep(*words)
        assert (status, complaint.count("\n"), message in complaint) == (1, 1, True), complaint
    assert ([path.name for path in tmp_path.iterdir()], keeper.names()) == (["model.pt"], ["array", "model"])


@only_cpu
def test_a_model_has_a_progress_bar_on_a_terminal(cu, keep, library, monkeypatch):
    library.save_file({"w": np.zeros(8 << 20, np.uint8)}, "x.safetensors")
    monkeypatch.setattr(npy, "QUIET_SECONDS", 0)
    assert keep("put", "quiet", "x.safetensors")[2] == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bars = f"\rx [{'#' * 15:30}]  50% of 8.0 MiB\rx [{'#' * 30}] 100% of 8.0 MiB\r\x1b[K"
    assert keep("put", "x", "x.safetensors")[2] == keep("get", "x", "x.safetensors")[2] == bars
