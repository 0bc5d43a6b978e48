"""Both directions of compatibility with the released commit, and the upgrade of its daemon."""

import threading

import numpy as np
import pytest

import rawcuda
from rawcuda.cli import main
from tests.keeper.support import (
    entries,
    in_release,
    keeper_processes,
    kill,
    processes_of,
    running_release,
    states,
)
from tests.support import eventually, only_cpu, only_linux, refused

pytestmark = only_linux

ONE = np.int32([1])
PUT_BOTH = 'keeper.put("array", np.arange(5)); keeper.put("tree", [np.int32([1, 2]), np.int32([3])])'


@pytest.fixture
def old_keeper(ctx):
    """A new client of the released daemon, in which a released client has put an array and a tree."""
    in_release(PUT_BOTH)
    keeper = rawcuda.Keeper(ctx)
    assert keeper._connection.version == 1
    return keeper


def values(keeper):
    with keeper.get("array") as array, keeper.get("tree") as tree:
        return array.address, array.download().tolist(), tree.address, tree[1].download().tolist()


def test_a_released_client_uses_the_new_daemon_and_outlives_kills_and_restarts(keeper):
    keeper.put("new", ONE)
    keeper.put("mapping", {"a": ONE})
    keeper.put("offloaded", ONE)
    keeper.offload("offloaded")
    with running_release(f"""
        {PUT_BOTH}
        held = keeper.get("new")
        input("ready\\n")
        keeper.put("array", np.arange(3), replace=True)
        print(held.download(), keeper.get("tree")[1].download(), keeper.names())
        for name in ("mapping", "offloaded"):
            try:
                keeper.get(name)
            except rawcuda.KeeperError as error:
                print(error)
        keeper.drop("mapping")
        from rawcuda.cli import main
        print(main(["keep", "ls"]))
    """) as old:
        assert old.says() == "ready"
        kill(processes_of(keeper)[0])
        assert main(["keep", "restart"]) == 0
        assert keeper._connection.describe("new")["holders"] == [old.pid]
        old.go_on()
        assert old.says() == "[1] [3] ['array', 'mapping', 'new', 'offloaded', 'tree']"
        assert "'mapping' is a mapping of arrays, which this client is too old to open; upgrade" in old.says()
        assert "'offloaded' is offloaded to host memory, and this client is too old" in old.says()
        assert old.stdout.read().endswith("of device memory\n0\n")
    assert (values(keeper)[1::2], "mapping" in keeper) == (([0, 1, 2], [3]), False)


def test_a_new_client_does_all_that_the_released_daemon_can(old_keeper, tmp_path, capsys):
    keeper, path = old_keeper, tmp_path / "array.safetensors"
    assert values(keeper)[1::2] == ([0, 1, 2, 3, 4], [3])
    keeper.put("array", ONE, replace=True)
    keeper.put("rows", [ONE])
    keeper.drop("tree")
    keeper.save("array", path)
    assert (keeper.names(), "array" in keeper, "tree" in keeper) == (["array", "rows"], True, False)
    assert main(["keep", "ls", "--tensors"]) == 0
    assert "tree of uint64[1]" in capsys.readouterr().out
    for feature, call in [
        ("keep a mapping", lambda: keeper.put("x", {"a": ONE})),
        ("keep a mapping", lambda: keeper.load("x", path)),
        ("offload an entry", lambda: keeper.offload("array")),
    ]:
        with refused(rawcuda.KeeperError, f"is too old to {feature}; `rawcuda keep restart` upgrades it"):
            call()
    assert states(keeper) == [("array", "kept", 0), ("rows", "kept", 0)]
    assert main(["keep", "stop", "--force"]) == 0
    with refused(rawcuda.KeeperError, "was stopped"):
        keeper.names()


def test_a_restart_upgrades_the_released_daemon(ctx, keeper_path, monkeypatch):
    monkeypatch.setenv("RAWCUDA_KEEPER_QUOTA", str(1 << 30))
    with running_release(f"""
        {PUT_BOTH}
        held = keeper.get("tree")
        input("ready\\n")
        print(held[1].download(), rawcuda.Keeper(ctx).get("array").download())
    """) as old:
        assert old.says() == "ready"
        monkeypatch.delenv("RAWCUDA_KEEPER_QUOTA")
        keeper = rawcuda.Keeper(ctx)
        before, generations = values(keeper), [entry["generation"] for entry in entries(keeper)]
        held = keeper.get("array")
        assert main(["keep", "restart"]) == 0
        keeper.put("mapping", {"a": ONE})
        eventually(lambda: keeper_processes(keeper_path) == sorted(processes_of(keeper)))
        kill(processes_of(keeper)[0])
        assert values(keeper) == before
        assert [entry["generation"] for entry in entries(keeper)][::2] == generations
        for name in ("array", "tree"):
            with refused(rawcuda.KeeperError, "a process that is no longer connected to the keeper holds it"):
                keeper.offload(name)
        held.close()
        keeper.offload("array")
        assert values(keeper) == before
        old.go_on()
        assert old.says() == "[3] [0 1 2 3 4]"
    with refused(rawcuda.KeeperError, "quota of 1,073,741,824"), keeper.create("x", 1 << 30, np.uint8):
        pass


@only_cpu
def test_an_upgrade_waits_for_a_put_and_lets_no_other_begin(old_keeper):
    keeper, statuses = old_keeper, []
    restart = threading.Thread(target=lambda: statuses.append(main(["keep", "restart"])))

    def is_refused():
        try:
            keeper.put("late", ONE, replace=True)
        except rawcuda.KeeperError as error:
            return "no free range" in str(error)

    with keeper.create("slow", 1, np.int32) as draft:
        restart.start()
        eventually(is_refused)
        draft.fill(7)
    restart.join()
    assert (statuses, keeper.get("slow").download(), keeper._connection.version) == ([0], 7, 2)
