"""What is put is what is got, here and in other processes."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import rawcuda
from rawcuda.core.extension import virtual
from rawcuda.cpu import CpuDriver
from tests.keeper.support import entries, started, states
from tests.support import (
    in_child,
    is_allocated,
    load,
    once,
    only_cpu,
    only_gpu,
    only_linux,
    refused,
    running_child,
)

pytestmark = only_linux

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
RECORDS = np.array(
    [(1, (2.0, 3.0)), (4, (5.0, 6.0))], np.dtype([("é", "i1"), ("address", "f8", 2)], align=True)
)
ARRAYS = {
    "plain": GRID,
    "fortran": np.asfortranarray(GRID),
    "reversed": GRID[::-1, ::2],
    "big-endian": GRID.astype(">f8"),
    "records": RECORDS,
    "empty": np.zeros((0, 3), np.int16),
    "0-d": np.complex64(1 + 2j),
    "times": np.array(["2026-12-25"], "M8[D]"),
    "several granules": np.arange(3 << 18),
}


@pytest.mark.parametrize("case", ARRAYS)
def test_an_array_comes_back(keeper, case):
    array = ARRAYS[case]
    keeper.put("x", array)
    kept = keeper.get("x")
    assert (kept.shape, kept.dtype) == (array.shape, array.dtype.newbyteorder("="))
    np.testing.assert_array_equal(kept.download(), array)


def test_a_buffer_keeps_its_order_and_loses_its_gaps(ctx, keeper):
    keeper.put("pitched", ctx.upload(GRID, pitched=True))
    keeper.put("view", ctx.upload(GRID)[::-1, 1::2])
    keeper.put("fortran", ctx.upload(GRID, order="F"))
    keeper.put("asked", GRID, order="F")
    keeper.put("copy of an entry", keeper.get("pitched", read_only=True))
    assert {name: keeper.get(name).strides for name in keeper.names()} == {
        "asked": (4, 16),
        "copy of an entry": (24, 4),
        "fortran": (4, 16),
        "pitched": (24, 4),
        "view": (12, 4),
    }
    for name in keeper.names():
        np.testing.assert_array_equal(
            keeper.get(name).download(), GRID[::-1, 1::2] if name == "view" else GRID
        )


def test_another_process_has_it_at_the_same_address_and_shares_writes(keeper):
    keeper.put("x", np.int32([1, 2]))
    kept = keeper.get("x")
    printed = in_child(
        started("""
        x = keeper.get("x")
        print(x.address, x.download())
        once(load(ctx, "timing").kernels["store"], x, 7)
        x.close()
    """)
    )
    assert printed == f"{kept.address} [1 2]\n"
    assert kept.download().tolist() == [7, 2]


def test_each_get_is_closed_by_itself(ctx, other_ctx, keeper):
    keeper.put("x", GRID)
    first, second, elsewhere = keeper.get("x"), keeper.get("x"), rawcuda.Keeper(other_ctx).get("x")
    address = first.address
    assert second.address == elsewhere.address == ctx.lookup(address + 8).address == address
    first.close()
    second.close()
    assert elsewhere[1, 1].download() == 7
    assert states(keeper) == [("x", "kept", 1)]
    elsewhere.close()
    assert not is_allocated(address)
    assert states(keeper) == [("x", "kept", 0)]


def test_read_only(ctx, keeper):
    keeper.put("x", np.int32([5]))
    kept, out = keeper.get("x", read_only=True), ctx.alloc(1, np.int32)
    assert (kept.read_only, kept[:1].read_only, out.read_only) == (True, True, False)
    for change in (lambda: kept.write([1]), lambda: kept[:].fill(1), lambda: kept.copy_from(out)):
        with refused(rawcuda.ArgumentError, "(int32[1]) is read-only"):
            change()
    once(load(ctx, "timing").kernels["copy"], out, kept)
    assert out.download() == 5


@pytest.mark.parametrize("first", [False, True])
def test_read_only_and_writable_exclude_each_other(keeper, first):
    keeper.put("x", GRID)
    kept = keeper.get("x", read_only=first)
    with refused(rawcuda.ArgumentError, f"'x' is {'read-only' if first else 'writable'} in this process"):
        keeper.get("x", read_only=not first)
    assert kept[0, 1].download() == 1
    del kept
    assert keeper.get("x", read_only=not first).read_only is not first


def test_an_entry_is_filled_in_place_and_only_then_visible(ctx, keeper):
    with keeper.create("x", 2, np.int32) as draft:
        address = draft.address
        draft.fill(3)
        once(load(ctx, "timing").kernels["store"], draft, 4)
        assert (keeper.names(), states(keeper)) == ([], [("x", "filling", 1)])
    assert draft.closed
    kept = keeper.get("x")
    assert (kept.address, kept.download().tolist()) == (address, [4, 3])


def test_a_block_that_fails_replaces_nothing(keeper):
    keeper.put("x", np.int32([1]))
    with pytest.raises(ZeroDivisionError), keeper.create("x", 1, np.int32, replace=True) as draft:
        draft.fill(1 // 0)
    assert keeper.get("x").download() == 1
    assert [state for _, state, _ in states(keeper)] == ["kept"]


@pytest.mark.parametrize("step", ["publishing", "letting go"])
def test_queued_work_comes_first(ctx, keeper, latch, step):
    side, seen = ctx.create_stream(non_blocking=True), []
    keeper.put("old", np.int32([0]))

    def look_then_open():
        seen.extend(states(keeper))
        latch.open()

    with keeper.create("new", 1, np.int32) if step == "publishing" else keeper.get("old") as buffer:
        latch.hold(side)
        once(latch.kernels["store"], buffer, 9, stream=side)
        threading.Timer(0.2, look_then_open).start()
    assert (("new", "filling", 1) if step == "publishing" else ("old", "kept", 1)) in seen
    assert keeper.get("new" if step == "publishing" else "old").download() == 9


@pytest.mark.parametrize("source", ["buffer", "view", "tree", "pinned array", "list of pinned arrays"])
def test_put_comes_after_work_on_other_streams(ctx, keeper, latch, source):
    side, pinned = ctx.create_stream(non_blocking=True), ctx.pinned(1, np.int32)
    pinned[:] = 0
    buffer, tree, mapped = ctx.upload(pinned), ctx.upload_tree([pinned]), ctx.as_buffer(pinned)
    value, written = {
        "buffer": (buffer, buffer),
        "view": (buffer[:], buffer),
        "tree": (tree, tree[0]),
        "pinned array": (pinned, mapped),
        "list of pinned arrays": ([pinned], mapped),
    }[source]
    latch.hold(side)
    once(latch.kernels["store"], written, 9, stream=side)
    threading.Timer(0.2, latch.open).start()
    keeper.put("x", value)
    assert np.ravel(keeper.get("x").download()).tolist() == [9]


@only_gpu
def test_put_comes_after_the_work_of_the_arrays_own_library(keeper, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(4, device="cuda")
        tensor += 4  # Loading this kernel later could wait for the device.
        torch.cuda._sleep(10**8)
        tensor += 5
        keeper.put("x", tensor)
    assert keeper.get("x").download().tolist() == [9] * 4


def test_an_entry_is_published_without_waiting_for_the_whole_context(keeper, spy):
    """cuCtxSynchronize would invalidate another library's graph capture."""
    names_at_each_wait = []
    with rawcuda.Context(driver=spy) as ctx:
        spy.hooks["cuCtxSynchronize"] = lambda: names_at_each_wait.append(keeper.names())
        rawcuda.Keeper(ctx).put("x", GRID)
    assert [] not in names_at_each_wait
    assert keeper.names() == ["x"]


def test_replacing_is_explicit_and_holders_keep_the_old(keeper):
    keeper.put("x", np.int32([1]))
    old = keeper.get("x")
    with refused(rawcuda.NameTakenError, "'x' is kept already; drop it first, or ask to replace it"):
        keeper.put("x", np.int32([2]))
    keeper.put("x", np.float64([3, 4]), replace=True)
    new = keeper.get("x")
    keeper.drop("x")
    assert (old.download().tolist(), new.download().tolist(), "x" in keeper) == ([1], [3, 4], False)
    assert states(keeper) == [("x", "dropped", 1)] * 2
    old.close()
    new.close()
    assert entries(keeper) == []


def test_of_two_racing_puts_one_wins(keeper):
    script = started("""
        try:
            with keeper.create("x", 1, np.int64) as draft:
                draft.fill(os.getpid())
                input("ready\\n")
            print("won")
        except rawcuda.NameTakenError:
            print("lost")
    """)
    with running_child(script) as one, running_child(script) as other:
        assert one.says() == other.says() == "ready"
        one.go_on()
        other.go_on()
        outcomes = {one.says(): one.pid, other.says(): other.pid}
    assert sorted(outcomes) == ["lost", "won"]
    assert keeper.get("x").download() == outcomes["won"]


def test_threads_share_a_keeper(keeper):
    keeper.put("common", np.int32([-1]))

    def work(number):
        keeper.put(str(number), np.int32([number]))
        with keeper.get(str(number)) as own, keeper.get("common") as common:
            return int(own.download()[0] + common.download()[0])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(48))) == list(range(-1, 47))


def test_holes_in_the_drivers_own_addresses_do_not_draw_an_entry_away(ctx, keeper):
    hole, _small = ctx.alloc(514 << 20, np.uint8), [ctx.alloc(2 << 20, np.uint8) for _ in range(40)]
    hole.close()  # some of the small ones share its block of addresses, which therefore stays
    for mebibytes in (1, 31, 33, 64, 65, 130):
        with keeper.create(str(mebibytes), mebibytes << 20, np.uint8) as draft:
            draft[-1:].fill(mebibytes)
    kept = [keeper.get(name) for name in keeper.names()]
    assert [str(buffer[-1].download()) for buffer in kept] == keeper.names()


def test_a_taken_address_is_reported(cu, ctx, keeper):
    keeper.put("x", GRID)
    [entry] = entries(keeper)
    span = entry["address"], entry["reserved_bytes"]
    virtual.reserve_addresses(ctx.device, span[1], span[0])
    with refused(
        rawcuda.AddressError,
        "'x' must have the same address in every process, but something else in this process has addresses "
        f"in {span[0]:#x}",
    ):
        keeper.get("x")
    assert states(keeper) == [("x", "kept", 0)]
    cu.cuMemAddressFree(*span)
    assert keeper.get("x").address == span[0]


@pytest.mark.parametrize("name", ["../../etc/passwd", "a\0b", "\x1b[2J\n", "é😀", "\udcff", " ", "😀" * 255])
def test_a_name_is_only_data(keeper, keeper_path, name):
    keeper.put(name, GRID)
    assert keeper.names() == [name]
    assert keeper.get(name).shape == GRID.shape
    assert sorted(path.name for path in keeper_path.parent.iterdir()) == ["keeper", "keeper.lock"]


OVERLAPPING = np.dtype({"names": ["a", "b"], "formats": ["i4", "f4"], "offsets": [0, 0]})
MISTAKES = {
    "a str of 1 to 255 characters, got 256 characters": lambda keeper: keeper.put("x" * 256, GRID),
    "a str of 1 to 255 characters, got 0 characters": lambda keeper: keeper.get(""),
    "a str of 1 to 255 characters, got a bytes": lambda keeper: keeper.drop(b"x"),
    "put cannot tell which C type the float 1.5 stands for": lambda keeper: keeper.put("x", 1.5),
    "put would lose a masked array's mask": lambda keeper: keeper.put("x", np.ma.masked_less(GRID, 1)),
    "mask": lambda keeper: keeper.put("x", [GRID, np.ma.masked_less(GRID, 1)]),
    "numbers go in an array": lambda keeper: keeper.put("x", [1, 2]),
    "cannot be described to another process": lambda keeper: keeper.put("x", np.zeros(1, OVERLAPPING)),
    "described in 16,384 characters": lambda keeper: keeper.put("x", np.zeros(1, "i1," * 2000)),
    "Keeper takes a Context, got a str": lambda keeper: rawcuda.Keeper("x"),
    "nothing is kept as 'y'; the keeper has no entries": lambda keeper: keeper.get("y"),
    "nothing is kept as 'z'": lambda keeper: keeper.drop("z"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_leaves_nothing(keeper, message):
    with refused(rawcuda.Error, message):
        MISTAKES[message](keeper)
    assert entries(keeper) == []


def test_kept_memory_cannot_be_adopted(ctx, keeper):
    keeper.put("x", GRID)
    kept = keeper.get("x")
    with refused(rawcuda.ArgumentError, "rawcuda owns"):
        ctx.adopt(kept.address, 1, np.float32)


def test_devices_are_matched_by_uuid():
    machine = CpuDriver(devices=2)
    with rawcuda.Context(0, driver=machine) as near, rawcuda.Context(1, driver=machine) as far:
        rawcuda.Keeper(far).put("x", np.int32([5]))
        with refused(
            rawcuda.ArgumentError,
            "is on device 1, and this context is on device 0; get it through Context(1)",
        ):
            rawcuda.Keeper(near).get("x")
        out = near.alloc(1, np.int32)
        once(load(near, "timing").kernels["copy"], out, near.admit(rawcuda.Keeper(far).get("x")))
        assert out.download() == 5
    with (
        rawcuda.Context(driver=CpuDriver()) as lone,
        refused(rawcuda.KeeperError, "which this process does not see"),
    ):
        rawcuda.Keeper(lone).get("x")


@only_cpu
def test_elsewhere_than_linux(ctx, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with refused(rawcuda.KeeperError, "the keeper works only on Linux, and this is win32"):
        rawcuda.Keeper(ctx)


def describe(buffer):
    return buffer.address, buffer.read_only, buffer.download().tolist()


def test_kept_objects_pass_to_workers(keeper, monkeypatch):
    keeper.put("x", GRID)
    kept = keeper.get("x", read_only=True)
    parts = [kept, kept[1], kept[::-1, 2], kept.view(np.int32)]
    # The reference itself says where the daemon is, and which driver to use.
    monkeypatch.delenv("RAWCUDA_KEEPER")
    monkeypatch.delenv("RAWCUDA_DRIVER")
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        assert list(pool.map(describe, parts)) == list(map(describe, parts))


def test_a_pickle_means_one_generation(ctx, keeper):
    keeper.put("x", np.zeros(1 << 16))
    kept = keeper.get("x")
    reference = pickle.dumps(kept)
    assert len(reference) < 400
    with pickle.loads(reference) as twin:
        assert twin.address == kept.address
    keeper.put("x", np.ones(1 << 16), replace=True)
    with refused(rawcuda.SymbolError, "kept entry 'x' has been replaced"):
        pickle.loads(reference)
    keeper.drop("x")
    with refused(rawcuda.SymbolError, "nothing is kept as 'x'"):
        pickle.loads(reference)
    with refused(rawcuda.ArgumentError, "cannot be pickled or copied"):
        copy.deepcopy(kept)
    with refused(rawcuda.ArgumentError, "one from Keeper.get can be pickled"):
        pickle.dumps(ctx.alloc(1, np.int8))
