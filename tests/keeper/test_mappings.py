"""Many arrays as one entry, and moving entries to the host and back."""

import gc
import os
import pickle
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rawcuda
from rawcuda.core.extension import CHUNK_BYTES, virtual
from rawcuda.keeper import offloading, packing
from rawcuda.keeper.connection import Connection
from tests.keeper.support import descriptor_count, entries, started, states
from tests.keeper.test_entries import ARRAYS, GRID
from tests.support import in_child, load, once, only_cpu, only_linux, refused, running_child

pytestmark = only_linux

ONE = np.int32([1])


def assert_holds(kept, arrays):
    assert list(kept) == list(arrays)
    for name, array in arrays.items():
        assert kept[name].address % 256 == 0
        np.testing.assert_array_equal(kept[name].download(), array, err_msg=name)


def test_a_mapping_is_one_entry(ctx, keeper):
    arrays = ARRAYS | {"": ONE, 'é "\\\n\udcff': ONE + 1}
    keeper.put("model", arrays | {"on the device": ctx.upload(GRID, pitched=True)[::-1]})
    assert states(keeper) == [("model", "kept", 0)]
    with keeper.get("model") as kept:
        assert_holds(kept, arrays | {"on the device": GRID[::-1]})
        assert (isinstance(kept, Mapping), len(kept), "plain" in kept, 5 in kept) == (True, 12, True, False)
        assert (kept.get("absent"), kept.metadata, kept == kept, kept == {}) == (None, {}, True, False)
        assert repr(kept) == f"<KeptMapping of 12 arrays at {kept['plain'].address:#x}>"
        with refused(rawcuda.SymbolError, "kept entry 'model' has no array 'x'; it has 'plain', 'fortran', "):
            kept["x"]
        with pytest.raises(TypeError):
            kept["plain"] = kept["0-d"]
        keeper.put("copy", kept)
    assert_holds(keeper.get("copy"), arrays | {"on the device": GRID[::-1]})


def test_an_empty_mapping(keeper):
    keeper.put("model", {})
    keeper.offload("model")
    assert dict(keeper.get("model")) == {}


def test_buffers_are_checked_views_that_close_with_the_mapping(ctx, keeper):
    keeper.put("model", {"a": ONE, "b": ONE + 1})
    kept = keeper.get("model")
    once(load(ctx, "timing").kernels["copy"], kept["a"], kept["b"])
    kept["a"].close()
    a = kept["a"]
    assert (a.download(), a is kept["a"]) == (2, True)
    kept.close()
    assert (kept.closed, a.closed, states(keeper)) == (True, True, [("model", "kept", 0)])
    with refused(rawcuda.ClosedError, "was closed"):
        kept["a"]
    b = keeper.get("model", read_only=True)["b"]
    gc.collect()
    assert (b.download(), b.read_only) == (2, True)


def test_a_mapping_and_its_buffers_pass_to_other_processes(ctx, keeper):
    keeper.put("model", {"a": ONE, "b": GRID})
    kept = keeper.get("model")
    references = pickle.dumps([kept, kept["b"][1], ctx.lookup(kept["b"].address)])
    printed = in_child(f"""
        import pickle
        model, row, block = pickle.loads({references!r})
        print(list(model), model["b"].address, row.download()[0], block.shape)
    """)
    assert printed == f"['a', 'b'] {kept['b'].address} 6.0 (352,)\n"


@pytest.mark.parametrize("on_device", [False, True])
def test_shared_memory_is_stored_once(ctx, keeper, on_device):
    host = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)

    def views(w):
        return {"rows": w[8:16], "w": w, "tied": w[...], "T": w.T, "columns": w[:, :2], "again": w[:, :2]}

    keeper.put("model", views(ctx.upload(host) if on_device else host))
    kept = keeper.get("model")
    assert_holds(kept, views(host))
    offsets = [buffer.address - kept["w"].address for buffer in kept.values()]
    assert offsets == [8 * 256, 0, 0, 0, host.nbytes, host.nbytes]
    assert entries(keeper)[0]["nbytes"] == host.nbytes + 64 * 2 * 4


def test_order_applies_to_every_array(keeper):
    swapped = GRID.astype(">f4")
    keeper.put("asked", {"w": GRID, "T": GRID.T, "a": swapped, "b": swapped}, order="F")
    keeper.put("alone", {"T": GRID.T})
    asked = keeper.get("asked")
    assert [buffer.strides for buffer in asked.values()] == [(4, 16), (4, 24), (4, 16), (4, 16)]
    assert (asked["a"].address, keeper.get("alone")["T"].strides) == (asked["b"].address, (16, 4))


@only_cpu
@pytest.mark.parametrize("max_gathered_bytes", [600, 4096])
def test_any_views_of_one_array_come_back(keeper, monkeypatch, max_gathered_bytes):
    monkeypatch.setattr(packing, "_MAX_GATHERED_BYTES", max_gathered_bytes)
    monkeypatch.setattr(packing, "_MAX_BATCH_BYTES", 2 * max_gathered_bytes)
    base, ends = (
        np.arange(1024, dtype=np.int32),
        st.integers(0, 32).map(lambda n: 32 * n) | st.integers(0, 1024),
    )

    @settings(max_examples=40)
    @given(st.lists(st.tuples(ends, ends, st.sampled_from([1, 1, -1, 2]), st.sampled_from("iB")), max_size=6))
    def check(slices):
        arrays = {str(n): base.view(code)[a:b:step] for n, (a, b, step, code) in enumerate(slices)}
        keeper.put("model", arrays, replace=True)
        with keeper.get("model") as kept:
            assert_holds(kept, arrays)

    check()


def test_ten_thousand_names_fit_in_little_more_than_their_data(ctx, keeper):
    rows = np.arange(10_000 * 64, dtype=np.int32).reshape(10_000, 64)
    keeper.put("model", {f"model.layers.{n}.self_attention.query.weight": row for n, row in enumerate(rows)})
    [entry], kept = entries(keeper), keeper.get("model")
    assert entry["mapped_bytes"] < rows.nbytes + virtual.granularity(ctx.device, shareable=True)
    last = kept["model.layers.9999.self_attention.query.weight"]
    assert (len(kept), last.download()[-1], len(kept._buffers)) == (10_000, rows.size - 1, 1)
    np.testing.assert_array_equal(ctx.lookup(last.address).download().view(np.int32), rows.ravel())


@pytest.mark.parametrize("read_only", [False, True])
def test_a_state_dict_goes_there_and_back_without_a_copy(keeper, torch, on_gpu, read_only):
    def make(device):
        with torch.device(device):
            layers = torch.nn.Embedding(50, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 50)
        layers[2].weight = layers[0].weight
        return torch.nn.Sequential(*layers).to(torch.bfloat16).eval()

    device = "cuda" if on_gpu else "cpu"
    original, restored, tokens = make(device), make("meta"), torch.arange(4, device=device)
    keeper.put("model", original.state_dict())
    with keeper.get("model", read_only=read_only) as kept:
        state_dict = {name: torch.from_dlpack(buffer) for name, buffer in kept.items()}
        if on_gpu:
            assert [t.data_ptr() for t in state_dict.values()] == [b.address for b in kept.values()]
    restored.load_state_dict(state_dict, assign=True)
    assert restored[0].weight.data_ptr() == restored[2].weight.data_ptr() == state_dict["0.weight"].data_ptr()
    assert torch.equal(restored(tokens), original(tokens))


MISTAKES = {
    "keys of a kept mapping must be strings, got the int 1": {1: ONE},
    "for the key 'b', takes an array, got a dict": {"a": ONE, "b": {"c": ONE}},
    "for the key 'a', cannot tell which C type a list stands for": {"a": [1]},
    "for the key 'a', would lose a masked array's mask": {"a": np.ma.masked_less(GRID, 1)},
    "for the key 'a', takes a NumPy, ctypes or bytes value, got None": {"a": None},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_its_key_and_leaves_nothing(keeper, message):
    with refused(rawcuda.ArgumentError, message):
        keeper.put("model", MISTAKES[message])
    assert entries(keeper) == []


def test_an_offloaded_entry_comes_back_at_its_address(keeper):
    large = np.arange(CHUNK_BYTES * 5 // 16)
    keeper.put("array", large)
    keeper.put("tree", [GRID, [ONE]])
    keeper.put("mapping", {"a": np.ones(3, ml_dtypes.bfloat16), "b": GRID})
    before, reference = entries(keeper), pickle.dumps(keeper.get("mapping")["b"])
    for name in keeper.names() * 2:
        keeper.offload(name)
    assert [entry["offloaded"] for entry in entries(keeper)] == [True] * 3
    assert in_child(started('print(keeper.get("tree")[1][0].download())')) == "[1]\n"
    np.testing.assert_array_equal(keeper.get("array", read_only=True).download(), large)
    with pickle.loads(reference) as b:
        np.testing.assert_array_equal(b.download(), GRID)
    for key in ("address", "generation", "offloaded"):
        assert [entry[key] for entry in entries(keeper)] == [entry[key] for entry in before]


def test_offloading_frees_the_device_and_the_quota(ctx, monkeypatch, on_gpu):
    monkeypatch.setenv("RAWCUDA_KEEPER_QUOTA", str(6 << 20))
    keeper, array = rawcuda.Keeper(ctx), np.arange(1 << 19)
    keeper.put("first", array)
    keeper.offload("first")
    if not on_gpu:
        for process in (keeper._connection.process, keeper._connection.standby_process):
            links = [os.path.realpath(entry) for entry in os.scandir(f"/proc/{process}/fd")]
            assert [link for link in links if "memfd" in link] == ["/memfd:kept by rawcuda (deleted)"]
    keeper.put("second", -array)
    with refused(rawcuda.KeeperError, "'first' needs 4,194,304 bytes, and 4,194,304 of the keeper's quota"):
        keeper.get("first")
    keeper.offload("second")
    np.testing.assert_array_equal(keeper.get("first").download(), array)


def test_an_entry_that_is_held_is_not_offloaded(keeper):
    keeper.put("x", ONE)
    with keeper.get("x"), refused(rawcuda.KeeperError, f"because process {os.getpid()} holds it"):
        keeper.offload("x")
    with running_child(started('x = keeper.get("x"); input("held\\n")')) as child:
        assert child.says() == "held"
        with refused(rawcuda.KeeperError, f"cannot offload 'x', because process {child.pid} holds it"):
            keeper.offload("x")
    with refused(rawcuda.SymbolError, "nothing is kept as 'y'"):
        keeper.offload("y")


def test_a_write_during_an_offload_is_not_lost(keeper, monkeypatch):
    def copy_then_write(*arguments, real=offloading.write_files):
        real(*arguments)
        assert "x" in keeper
        with keeper.get("x") as kept:
            kept.fill(2)

    keeper.put("x", ONE)
    monkeypatch.setattr(offloading, "write_files", copy_then_write)
    with refused(rawcuda.KeeperError, "cannot offload 'x', because a client got it meanwhile"):
        keeper.offload("x")
    assert keeper.get("x").download() == 2


def test_an_entry_that_is_replaced_on_its_way_back_gives_the_new_one(keeper, monkeypatch):
    keeper.put("x", ONE)
    keeper.offload("x")
    monkeypatch.setattr(offloading, "read_files", lambda *_: keeper.put("x", ONE + 1, replace=True))
    assert keeper.get("x").download() == 2


def test_of_many_gets_one_brings_an_entry_back(keeper, spy):
    keeper.put("x", GRID)
    keeper.offload("x")
    with rawcuda.Context(driver=spy) as ctx, ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda _: rawcuda.Keeper(ctx).get("x").download()[3, 5], range(6)))
    assert (found, spy.calls.count("cuMemCreate")) == ([23] * 6, 1)


def test_an_entry_stays_whole_if_either_side_is_out_of_memory(keeper, spy, monkeypatch):
    keeper.put("x", GRID)
    with monkeypatch.context() as patch, refused(rawcuda.KeeperError, "96 bytes, and the host has 95 avail"):
        patch.setattr(offloading, "_available_host_bytes", lambda: 95)
        keeper.offload("x")
    keeper.offload("x")
    spy.hooks["cuMemCreate"] = lambda: rawcuda.raw.CUDA_ERROR_OUT_OF_MEMORY
    with rawcuda.Context(driver=spy) as ctx, refused(rawcuda.OutOfMemoryError, "96 bytes asked"):
        rawcuda.Keeper(ctx).get("x")
    assert states(keeper) == [("x", "kept", 0)]
    np.testing.assert_array_equal(keeper.get("x").download(), GRID)


@only_cpu
def test_a_closed_keeper_disconnects_once_its_buffers_are_closed(ctx, keeper_path):
    Connection(keeper_path, may_start=True).close()
    before = descriptor_count()
    with rawcuda.Keeper(ctx) as keeper, rawcuda.Keeper(ctx) as other:
        other.close()
        keeper.put("x", ONE)
        kept = keeper.get("x")
    keeper.close()
    assert (keeper.closed, repr(keeper)) == (True, f"<closed Keeper at {keeper_path}>")
    for call in (keeper.names, keeper.__enter__, lambda: "x" in keeper, lambda: keeper.get("x")):
        with refused(rawcuda.ClosedError, "was closed"):
            call()
    assert (kept.download(), descriptor_count()) == (1, before + 2)
    kept.close()
    assert descriptor_count() == before
    assert rawcuda.Keeper(ctx).names() == ["x"]
