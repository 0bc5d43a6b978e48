"""Loading and saving, against files that the safetensors library writes and reads."""

import json
import os
import pickle
import signal
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import rawcuda
from rawcuda.core.extension import CHUNK_BYTES
from rawcuda.keeper import file_copy, models
from tests.keeper.support import descriptor_count, entries, started, states
from tests.keeper.test_mappings import assert_holds
from tests.support import eventually, only_cpu, only_linux, refused, running_child

safetensors = pytest.importorskip("safetensors")
library = pytest.importorskip("safetensors.numpy")

pytestmark = only_linux

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
INDEX = "model.safetensors.index.json"
SHARDS = {
    "model-00001-of-00002.safetensors": {"a": GRID, "b": np.int8([1, 2, 3])},
    "model-00002-of-00002.safetensors": {"c": GRID.T.copy()},
}
ALL_SHARDS = {name: array for arrays in SHARDS.values() for name, array in arrays.items()}


@pytest.fixture
def path(tmp_path):
    library.save_file({"w": GRID}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "sharded model").mkdir()
    for name, arrays in SHARDS.items():
        library.save_file(arrays, folder / name, {"format": "np"})
    weight_map = {tensor: name for name, arrays in SHARDS.items() for tensor in arrays}
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 195}, "weight_map": weight_map}))
    return folder


def file_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def as_the_library_reads(path):
    return dict(safetensors.deserialize(path.read_bytes()))


def test_every_dtype_of_pytorch_goes_there_and_back(keeper, torch, tmp_path):
    from safetensors.torch import save_file

    names = (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
    )
    names += " float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
    bits = torch.arange(72, dtype=torch.uint8).reshape(3, 24)
    tensors = {
        name: (bits % 2 if name == "bool" else bits.clone()).view(getattr(torch, name))
        for name in names.split()
    }
    tensors |= {"": torch.tensor(1.5), "empty": torch.zeros(0, 3), '../é 😀"\\\n\0': torch.ones(1, 1, 1)}
    metadata = {"format": "pt", "note": 'é "\n'}
    save_file(tensors, first := tmp_path / "first.safetensors", metadata)
    keeper.load("model", first)
    with keeper.get("model") as kept:
        assert (sorted(kept), kept.metadata) == (sorted(tensors), metadata)
        for name, tensor in tensors.items():
            ours = torch.from_dlpack(kept[name])
            assert (ours.dtype, ours.shape) == (tensor.dtype, tensor.shape)
            assert kept[name].download().tobytes() == tensor.flatten().view(torch.uint8).numpy().tobytes()
    keeper.save("model", second := tmp_path / "second.safetensors")
    assert as_the_library_reads(second) == as_the_library_reads(first)
    with safetensors.safe_open(second, "pt") as file:
        assert (file.metadata(), file.get_tensor("")) == (metadata, 1.5)


def test_packed_floats_are_kept_as_bytes_and_saved_as_they_were(keeper, tmp_path):
    header = {
        "four": {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]},
        "six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [4, 7]},
        "odd rows": {"dtype": "F6_E3M2", "shape": [4, 1], "data_offsets": [7, 10]},
    }
    (first := tmp_path / "first").write_bytes(file_of(header, bytes(range(10))))
    keeper.load("model", first)
    assert_holds(keeper.get("model"), {"four": [[0, 1], [2, 3]], "six": [4, 5, 6], "odd rows": [7, 8, 9]})
    keeper.put("copy", keeper.get("model"))
    for name in ("model", "copy"):
        keeper.save(name, tmp_path / "second")
        assert as_the_library_reads(tmp_path / "second") == as_the_library_reads(first)


def test_tensors_of_any_size_span_chunks_in_bounded_host_memory(keeper, path, tmp_path):
    generator = np.random.default_rng(0)
    sizes = [0, 1, 255, 256, 256, 257, CHUNK_BYTES - 1024, CHUNK_BYTES, 2 * CHUNK_BYTES + 3, *range(300)]
    arrays = {f"{n:03}": generator.integers(0, 256, size, np.uint8) for n, size in enumerate(sizes)}
    library.save_file(arrays, path)
    keeper.load("first", path)  # This makes the pinned chunks, which the CPU driver takes from NumPy.
    tracemalloc.start()
    keeper.load("model", path)
    keeper.save("model", tmp_path / "saved")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * CHUNK_BYTES
    assert_holds(keeper.get("model"), arrays)
    assert as_the_library_reads(tmp_path / "saved") == as_the_library_reads(path)


@pytest.mark.parametrize("form", ["folder", "index", "cache", "saved on Windows", "copied on macOS"])
def test_a_sharded_model(keeper, folder, tmp_path, form):
    if form == "cache":
        (tmp_path / "blobs").mkdir()
        (snapshot := tmp_path / "snapshots" / "abc123").mkdir(parents=True)
        for number, file in enumerate(list(folder.iterdir())):
            file.rename(tmp_path / "blobs" / str(number))
            (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        folder = snapshot
    elif form == "saved on Windows":
        text = json.dumps(json.loads((folder / INDEX).read_text()), indent=2)
        (folder / INDEX).write_text(text, "utf-8-sig", newline="\r\n")
    elif form == "copied on macOS":
        (folder / INDEX).rename(folder / f"diffusion_{INDEX}")
        (folder / f"._diffusion_{INDEX}").write_bytes(bytes(100))
    keeper.load("model", folder / INDEX if form == "index" else str(folder))
    assert_holds(keeper.get("model"), ALL_SHARDS)
    assert keeper.get("model").metadata == {"format": "np"}


def test_save_writes_views_shared_arrays_and_single_arrays(keeper, path):
    halves = np.ones((2, 3), ml_dtypes.bfloat16, order="F")
    arrays = {"odd": np.int8([1]), "w": GRID, "tied": GRID, "T": GRID.T, "0-d": np.float64(2)}
    keeper.put("mapping", arrays)
    keeper.put("array", halves, order="F")
    held = keeper.get("mapping")
    held["odd"].fill(5)
    keeper.save("mapping", path)
    np.testing.assert_equal(library.load_file(path), arrays | {"odd": np.int8([5])})
    keeper.offload("array")
    keeper.save("array", path)
    assert as_the_library_reads(path) == {
        "array": {"dtype": "BF16", "shape": [2, 3], "data": halves.tobytes()}
    }


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([GRID], "kept entry 'x' is a tree, which a safetensors file cannot hold"),
        ({"z": np.complex128(1)}, "safetensors has no dtype for 'z', which is complex128"),
        ({"__metadata__": GRID}, "safetensors reserves the name '__metadata__'"),
        ({"\udcff": GRID}, "UTF-8, which cannot encode '\\udcff'"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(keeper, path, value, message):
    before = path.read_bytes()
    keeper.put("x", value)
    with refused(rawcuda.ArgumentError, message):
        keeper.save("x", path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_old_file(keeper, path, monkeypatch, error):
    def fail(*_):
        raise error

    before = path.read_bytes()
    keeper.put("x", GRID + 1)
    monkeypatch.setattr(file_copy, "_write", fail)
    with refused(type(error), ""):
        keeper.save("x", path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    assert states(keeper) == [("x", "kept", 0)]


def tensor(start=0, stop=4, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


DAMAGED = {
    "it is empty": b"",
    "it is cut short, with only 3 bytes": b"\1\0\0",
    "its header needs 640 bytes, and the whole file has 10": b"\x80\x02" + bytes(6) + b"{}",
    "its header is too large: it claims 100,000,001 bytes": (10**8 + 1).to_bytes(8, "little") + b"{}",
    "its header is damaged: it is not JSON (Expecting": file_of(b'{"a": '),
    "it is not JSON ('utf-8' codec": file_of(b'{"\xff": 1}'),
    "damaged: it is not JSON": file_of(b"[" * 200_000),
    "it is not a JSON object": file_of([]),
    "it has the key 'a' twice": file_of(b'{"a": {}, "a": {}}'),
    "__metadata__ must map strings to strings": file_of({"__metadata__": {"a": 1}}),
    "tensor 'a' must be described by a JSON object": file_of({"a": 5}),
    "tensor 'a' has the unknown dtype 'F128'": file_of({"a": tensor(dtype="F128")}, bytes(4)),
    "invalid shape [-1]": file_of({"a": tensor(shape=[-1])}, bytes(4)),
    "invalid shape [True]": file_of({"a": tensor(shape=[True])}, bytes(4)),
    "invalid shape [0, 1000000000000000000000]": file_of({"a": tensor(0, 0, shape=[0, 10**21])}),
    "invalid data_offsets [-4, 0]": file_of({"a": tensor(-4, 0)}, bytes(4)),
    "data_offsets [4, 0], which do not match": file_of({"a": tensor(4, 0)}, bytes(4)),
    "do not match its dtype F4 and shape [1]": file_of({"a": tensor(0, 1, "F4")}, bytes(1)),
    "cut short, or its offsets are out of range: tensor 'a' ends": file_of({"a": tensor()}, bytes(3)),
    "ends at byte 1,099,511,627,8": file_of({"a": tensor(2**40, 2**40 + 4)}, bytes(4)),
    "the data of tensors 'a' and 'b' overlap": file_of({"a": tensor(), "b": tensor(2, 6)}, bytes(6)),
    "it has a gap of 4 bytes before tensor 'a'": file_of({"a": tensor(4, 8)}, bytes(8)),
    "it has 1 byte after its last tensor": file_of({"a": tensor()}, bytes(5)),
    "it is a pickle checkpoint, which can run code when it is read. Convert it with": pickle.dumps({}, 2) * 9,
    "it is a pickle checkpoint": pickle.dumps({"a": GRID}),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
}


@only_cpu
def test_a_damaged_file_is_refused_with_its_cause(keeper, path):
    before = descriptor_count()
    for message, content in DAMAGED.items():
        path.write_bytes(content)
        with refused(rawcuda.ArgumentError, message):
            keeper.load("model", path)
        with pytest.raises(safetensors.SafetensorError):
            safetensors.deserialize(content)
    assert (entries(keeper), descriptor_count()) == ([], before)


@only_cpu
def test_a_damaged_folder_is_refused_with_its_cause(keeper, folder, path):
    first, second = SHARDS
    (folder / "link.safetensors").symlink_to(path)
    (folder / "twin.safetensors").write_bytes((folder / second).read_bytes())
    for message, weight_map in {
        "the shard '../model.safetensors' is outside the folder": {"w": "../model.safetensors"},
        f"the shard {str(path)!r} is outside the folder": {"w": str(path)},
        "the shard 'link.safetensors' is outside the folder": {"w": "link.safetensors"},
        "the shard 'absent' is missing": {"a": first, "w": "absent"},
        "xxx is missing": {"w": "x" * 5000},
        "the file name of tensor 'w' is 'a\\x00'": {"w": "a\0"},
        "the file name of tensor 'w' is None": {"w": None},
        f"it puts tensor 'c' in {first!r}, which lacks it": {"c": first},
        f"both {second!r} and 'twin.safetensors' have 'c'": {"c": second, "d": "twin.safetensors"},
        'it has no "weight_map"': [],
    }.items():
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
        with refused(rawcuda.ArgumentError, message):
            keeper.load("model", folder)
    (folder / INDEX).unlink()
    with refused(rawcuda.ArgumentError, "has shards of a model, but not their index"):
        keeper.load("model", folder)
    for name in SHARDS:
        (folder / name).unlink()
    with refused(rawcuda.ArgumentError, "has 2 models, such as 'link.safetensors', 'twin.safetensors'; name"):
        keeper.load("model", folder)
    assert entries(keeper) == []


def test_save_makes_no_file_out_of_a_folders_name(keeper, tmp_path):
    keeper.put("model", {"w": GRID})
    with refused(rawcuda.ArgumentError, "takes a file and not a folder"):
        keeper.save("model", f"{tmp_path}/out/")
    assert not (tmp_path / "out").exists()


@only_cpu
def test_other_things_are_refused(keeper, tmp_path):
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    os.mkfifo(tmp_path / "pipe")
    for given, kind, message in [
        (tmp_path, rawcuda.ArgumentError, "'pytorch_model.bin' is a pickle checkpoint"),
        (
            tmp_path / "pytorch_model.bin",
            rawcuda.ArgumentError,
            "Convert it with safetensors.torch.save_file",
        ),
        (tmp_path / "pipe", rawcuda.ArgumentError, "is no regular file"),
        (tmp_path / "absent", FileNotFoundError, "absent"),
        (5, rawcuda.ArgumentError, "a path must be a str or a Path, got the int 5"),
        *((text, rawcuda.ArgumentError, "is not a valid path") for text in ("", "a\0", "\ud800")),
    ]:
        with refused(kind, message):
            keeper.load("model", given)
    assert entries(keeper) == []


@only_cpu
@pytest.mark.parametrize("is_zip", [False, True])
def test_a_checkpoint_from_torch_save_is_refused(keeper, torch, path, is_zip):
    torch.save({"w": torch.ones(3)}, path, _use_new_zipfile_serialization=is_zip)
    with refused(
        rawcuda.ArgumentError, "a pickle checkpoint, which can run code when it is read. Convert it"
    ):
        keeper.load("model", path)


def test_ctrl_c_during_a_load_keeps_nothing_and_lets_the_next_one_in(keeper, path, monkeypatch):
    with monkeypatch.context() as patch, refused(KeyboardInterrupt, ""):
        patch.setattr(os, "preadv", lambda *_: signal.raise_signal(signal.SIGINT))
        keeper.load("model", path)
    assert entries(keeper) == []
    keeper.load("model", path)
    assert_holds(keeper.get("model"), {"w": GRID})


def test_a_capture_refuses_to_move_a_model_and_goes_on(ctx, keeper, path):
    keeper.load("model", path)
    keeper.put("offloaded", GRID)
    keeper.offload("offloaded")
    with ctx.capture() as graph:
        for call in (
            lambda: keeper.load("other", path),
            lambda: keeper.save("model", path),
            lambda: keeper.offload("model"),
            lambda: keeper.get("offloaded"),
        ):
            with refused(rawcuda.CudaError, "capture"):
                call()
        (model := keeper.get("model"))["w"].fill(2)
    graph.launch()
    assert (model["w"].download() == 2).all()


def test_unchanged_files_are_not_read_again(keeper, path, folder, monkeypatch):
    keeper.load("model", path)
    [first] = entries(keeper)
    keeper.offload("model")
    with monkeypatch.context() as patch:
        patch.delattr(os, "pread")
        patch.delattr(os, "preadv")
        keeper.load("model", path)
        keeper.load("model", path.parent, replace=True)
    assert [entry["generation"] for entry in entries(keeper)] == [first["generation"]]

    times = path.stat()
    eventually(lambda: library.save_file({"w": -GRID}, path) or path.stat().st_ctime_ns != times.st_ctime_ns)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    keeper.load("model", path)
    assert_holds(keeper.get("model"), {"w": -GRID})

    with refused(rawcuda.NameTakenError, "'model' is kept already, but not from"):
        keeper.load("model", folder)
    keeper.load("model", folder, replace=True)
    assert_holds(keeper.get("model"), ALL_SHARDS)


@pytest.mark.parametrize("nbytes", [100, 1000])
def test_a_file_that_changes_during_the_load_is_not_kept(keeper, path, monkeypatch, nbytes):
    def change_then_read(*arguments, real=models.read_files):
        os.truncate(path, nbytes)
        real(*arguments)

    monkeypatch.setattr(models, "read_files", change_then_read)
    with refused(rawcuda.KeeperError, "changed while it was being read"):
        keeper.load("model", path)
    assert entries(keeper) == []


@pytest.mark.parametrize("leader_is_killed", [False, True])
def test_one_process_loads_while_the_others_wait(keeper, path, monkeypatch, leader_is_killed):
    reads = []
    monkeypatch.setattr(models, "read_files", lambda *a, real=models.read_files: reads.append(real(*a)))
    script = started(f"""
        from rawcuda.keeper import models
        models.read_files = lambda *a, real=models.read_files: (input("reading\\n"), real(*a))
        keeper.load("model", {str(path)!r})
    """)
    with ThreadPoolExecutor(3) as pool, running_child(script) as leader:
        assert leader.says() == "reading"
        waiting = [pool.submit(keeper.load, "model", path) for _ in range(3)]
        eventually(lambda: all(load.running() for load in waiting))
        assert (states(keeper), reads) == ([("model", "filling", 1)], [])
        leader.send_signal(signal.SIGKILL) if leader_is_killed else leader.go_on()
        assert [load.result(30) for load in waiting] == [None] * 3
    assert len(reads) == leader_is_killed
    assert_holds(keeper.get("model"), {"w": GRID})


def test_models_work_in_debug_mode(debugged, path):
    keeper = rawcuda.Keeper(debugged)
    keeper.load("model", path)
    keeper.offload("model")
    keeper.save("model", path)
    assert_holds(keeper.get("model"), {"w": GRID})
    np.testing.assert_equal(library.load_file(path), {"w": GRID})
