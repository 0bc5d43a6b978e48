"""The daemon's life: its process, its files, and the limits on what it keeps."""

import os
import shutil
import threading
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawcuda
from rawcuda.keeper.connection import Connection
from rawcuda.keeper.keeperd import endpoint, paths, requests, wire
from rawcuda.keeper.keeperd.ranges import REGION, SLOT, Ranges
from tests.keeper.daemon_thread import in_a_thread
from tests.keeper.support import daemon_of
from tests.support import eventually, is_running, only_cpu, only_linux, refused

pytestmark = only_linux

ONE = np.int32([1])


def test_it_detaches_and_loads_neither_cuda_nor_numpy(keeper, keeper_path):
    keeper.put("x", ONE)
    daemon = daemon_of(keeper)
    assert os.getsid(daemon) != os.getsid(0)
    assert [str(Path(f"/proc/{daemon}/{link}").readlink()) for link in ("cwd", "fd/0", "fd/1", "fd/2")] == [
        "/",
        *["/dev/null"] * 3,
    ]
    maps = Path(f"/proc/{daemon}/maps").read_text()
    assert ("libcuda" in maps, "numpy" in maps) == (False, False)
    assert keeper_path.stat().st_mode & 0o077 == 0


def test_it_exits_only_with_nothing_kept_or_held(cpu, keeper_path, monkeypatch):
    monkeypatch.setenv("RAWCUDA_KEEPER_LINGER", "0.2")
    keeper = rawcuda.Keeper(cpu)
    keeper.put("x", ONE)
    daemon, pause = daemon_of(keeper), threading.Event()
    pause.wait(0.6)
    held = keeper.get("x")
    keeper.drop("x")
    pause.wait(0.6)
    assert is_running(daemon)
    held.close()
    eventually(lambda: not is_running(daemon))
    assert not keeper_path.exists()
    keeper.put("y", ONE)
    assert daemon_of(keeper) != daemon


@only_cpu
@pytest.mark.parametrize("names", ["keeper", "keeper.lock", "keeper keeper.lock"])
@pytest.mark.parametrize("has_visitor", [False, True])
def test_deleted_files_come_back_and_no_entry_is_lost(keeper, keeper_path, names, has_visitor):
    keeper.put("x", ONE)
    for name in names.split():
        keeper_path.with_name(name).unlink()
    if has_visitor:
        with closing(Connection(keeper_path, may_start=True)) as newcomer:
            assert newcomer.process == daemon_of(keeper)
    eventually(lambda: keeper_path.is_socket() and keeper_path.with_suffix(".lock").exists())
    with closing(Connection(keeper_path, may_start=False)) as newcomer:
        assert newcomer.describe("x")["address"] == keeper.get("x").address
    keeper.put("y", ONE + 1)
    assert (keeper.get("x").download(), keeper.get("y").download()) == (1, 2)


def test_the_default_directory_comes_back(cpu, keeper_path, monkeypatch):
    directory = keeper_path.parent / "default"
    directory.mkdir(0o700)
    monkeypatch.setattr(paths, "default_directory", lambda: directory)
    with in_a_thread(directory / "keeper"):
        rawcuda.Keeper(cpu, path=directory / "keeper").put("x", ONE)
        directory.rename(keeper_path.parent / "deleted")
        eventually((directory / "keeper").is_socket)
        assert directory.stat().st_mode & 0o777 == 0o700
        with closing(Connection(directory / "keeper", may_start=False)) as newcomer:
            assert newcomer.describe("x")["nbytes"] == 4


def test_its_files_never_look_old_to_a_cleaner(keeper_path, monkeypatch):
    monkeypatch.setattr(endpoint, "_TOUCH_INTERVAL_SECONDS", 0)
    with in_a_thread(keeper_path):
        files = [keeper_path.parent, *keeper_path.parent.iterdir()]
        for file in files:
            os.utime(file, (0, 0))
        eventually(lambda: all(file.stat().st_mtime > 0 for file in files))


def test_a_keeper_goes_on_after_its_idle_daemon_and_directory_have_gone(cpu, keeper_path, monkeypatch):
    monkeypatch.setenv("RAWCUDA_KEEPER_LINGER", "0.2")
    keeper = rawcuda.Keeper(cpu)
    daemon = daemon_of(keeper)
    eventually(lambda: not is_running(daemon))
    shutil.rmtree(keeper_path.parent)
    keeper.put("x", [ONE])
    assert keeper.names() == ["x"]


def test_it_does_not_outlive_its_directory(cpu, keeper_path):
    keeper = rawcuda.Keeper(cpu, path=keeper_path.parent / "made for it" / "é")
    keeper.put("x", ONE)
    daemon = daemon_of(keeper)
    shutil.rmtree(keeper_path.parent / "made for it")
    eventually(lambda: not is_running(daemon))
    with refused(rawcuda.KeeperError, "ended because its directory was removed"):
        keeper.names()


def test_the_quota_counts_what_is_dropped_but_held(cpu, monkeypatch):
    monkeypatch.setenv("RAWCUDA_KEEPER_QUOTA", str(3 << 16))
    keeper = rawcuda.Keeper(cpu)
    keeper.put("x", np.zeros(2 << 16, np.uint8))
    held = keeper.get("x")
    keeper.drop("x")
    with refused(
        rawcuda.KeeperError,
        "'y' needs 131,072 bytes, and 131,072 of the keeper's quota of 196,608 are in use",
    ):
        keeper.put("y", held)
    held.close()
    keeper.put("y", np.zeros(3 << 16, np.uint8))


@pytest.mark.parametrize(
    ("name", "value"), [("QUOTA", "8G"), ("QUOTA", "-1"), ("LINGER", "0"), ("LINGER", "nan")]
)
def test_a_bad_setting_is_named(cpu, monkeypatch, name, value):
    monkeypatch.setenv(f"RAWCUDA_KEEPER_{name}", value)
    with refused(rawcuda.KeeperError, f"RAWCUDA_KEEPER_{name} takes a"):
        rawcuda.Keeper(cpu)


def test_the_place_of_the_socket_is_checked(cpu, keeper_path):
    with refused(rawcuda.KeeperError, "a socket's path has at most 107 bytes"):
        rawcuda.Keeper(cpu, path=keeper_path.parent / ("x" * 100))
    for path in (f"{keeper_path}\0", f"{keeper_path}\ud800", "~no such user/keeper"):
        with refused(rawcuda.KeeperError, f"cannot use {path!r} as the keeper's socket"):
            rawcuda.Keeper(cpu, path=path)
    with refused(rawcuda.ArgumentError, "must be a str or a Path, got 5"):
        rawcuda.Keeper(cpu, path=5)
    keeper_path.write_text("precious")
    with refused(rawcuda.KeeperError, "exists, and is no socket"):
        rawcuda.Keeper(cpu)
    assert keeper_path.read_text() == "precious"
    keeper_path.parent.chmod(0o755)
    with refused(rawcuda.KeeperError, "must be private, but"):
        rawcuda.Keeper(cpu)


def test_the_number_of_entries_is_limited_but_one_can_be_replaced(cpu, keeper_path, monkeypatch):
    monkeypatch.setattr(requests, "MAX_ENTRIES", 2)
    with in_a_thread(keeper_path):
        keeper = rawcuda.Keeper(cpu)
        keeper.put("x", ONE)
        with refused(rawcuda.KeeperError, "the keeper has 2 entries, its limit"):
            keeper.put("y", ONE)
        keeper.put("x", ONE + 1, replace=True)
        assert keeper.get("x").download() == 2


@given(st.lists(st.integers(0, 3 * SLOT) | st.none(), max_size=30))
def test_ranges_never_overlap_and_come_back(keeper_path, sizes):
    keeper_path.write_bytes(b"")
    region, live = range(REGION.start, REGION.start + 8 * SLOT), []
    ranges = Ranges.open(keeper_path)
    for size in sizes:
        if size is not None:
            with suppress(wire.RefusalError):
                span = ranges.find_free(size, live[-1].stop if live else region.start, region)
                ranges.own.lock(span)
                assert len(span) > size
                assert all(span.stop <= other.start or other.stop <= span.start for other in live)
                live.append(span)
        elif live:
            ranges.own.unlock(live.pop(0))
    for span in live:
        ranges.own.unlock(span)
    assert ranges.find_free(len(region) - 1, region.stop, region) == region
    ranges.close()
