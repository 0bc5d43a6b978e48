"""The daemon's life, its limits, and its protocol as another client would speak it."""

import json
import os
import shutil
import socket
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawcuda
from rawcuda.keeper.connection import Connection
from rawcuda.keeper.keeperd import endpoint, paths, requests, server, standby, wire
from rawcuda.keeper.keeperd.ranges import REGION, SLOT, Ranges
from rawcuda.keeper.keeperd.state import Entry, State
from tests.keeper.support import daemon_of, descriptor_count, entries, states
from tests.support import eventually, is_running, only_cpu, only_linux, refused

pytestmark = only_linux

ONE = np.int32([1])
HELLO = {"op": "hello", "id": 1, "version": 1, "process": 77}
RESERVE = {
    "op": "reserve",
    "name": "x",
    "device": "d",
    "mapped_bytes": 4096,
    "nbytes": 4,
    "offset": 0,
    "is_tree": False,
    "shape": [1],
    "dtype": "<i4",
    "order": "C",
}


@pytest.fixture
def cpu():
    with rawcuda.Context(driver="cpu") as ctx:
        yield ctx


@contextmanager
def client(path, *, greets=True):
    """Written from the protocol's page, not with our own client."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
        channel.settimeout(30)
        channel.connect(str(path))

        def ask(request):
            channel.send(request if isinstance(request, bytes) else json.dumps(request).encode())
            return json.loads(channel.recv(1 << 16))

        if greets:
            assert ask(HELLO)["version"] == 1
        ask.channel = channel
        yield ask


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


@contextmanager
def in_a_thread(path):
    """A daemon in this process, where a test can change what it sees. It has no standby."""
    state = State(path, endpoint.Endpoint.open(path))
    state.settings.linger_seconds = 0.05
    entry = Entry("so that it stays", 1, REGION.start, SLOT, 1, {}, 0)
    state.apply({"change": "add", "entry": entry.as_record()}, [])
    daemon = server.Server(state)
    thread = threading.Thread(target=daemon.run)
    with mock.patch.object(standby.Standby, "fork", return_value=None):
        thread.start()
        try:
            yield daemon
        finally:
            daemon.stop()
            thread.join()


@pytest.mark.parametrize(
    ("stranger", "message"),
    [("client", "this keeper belongs to another user"), ("daemon", "is served by user")],
)
def test_each_side_checks_the_other(keeper_path, monkeypatch, stranger, message):
    real = wire.peer_user

    def peer_user(channel):
        peer = "daemon" if threading.current_thread() is threading.main_thread() else "client"
        return real(channel) + (peer == stranger)

    with in_a_thread(keeper_path):
        Connection(keeper_path, may_start=False).close()
        monkeypatch.setattr(wire, "peer_user", peer_user)
        with refused(rawcuda.KeeperError, message):
            Connection(keeper_path, may_start=False)


def test_the_number_of_clients_is_limited(keeper_path, monkeypatch):
    monkeypatch.setattr(server, "MAX_CLIENTS", 1)
    with in_a_thread(keeper_path), client(keeper_path), refused(rawcuda.KeeperError, "clients, its limit"):
        Connection(keeper_path, may_start=False)


def test_the_number_of_entries_is_limited_but_one_can_be_replaced(cpu, keeper_path, monkeypatch):
    monkeypatch.setattr(requests, "MAX_ENTRIES", 2)
    with in_a_thread(keeper_path):
        keeper = rawcuda.Keeper(cpu)
        keeper.put("x", ONE)
        with refused(rawcuda.KeeperError, "the keeper has 2 entries, its limit"):
            keeper.put("y", ONE)
        keeper.put("x", ONE + 1, replace=True)
        assert keeper.get("x").download() == 2


@only_cpu
def test_a_long_listing_comes_in_pages(keeper):
    names = sorted(f"{number}{'😀' * 250}" for number in range(60))
    for name in names:
        keeper.put(name, ONE)
    assert keeper.names() == names


@only_cpu
def test_all_pages_of_a_listing_show_one_moment(keeper, keeper_path):
    names = sorted(f"{number}{'😀' * 250}" for number in range(60))
    for name in names:
        keeper.put(name, ONE)
    with client(keeper_path) as ask:
        pages = [ask({"op": "list"})]
        while pages[-1]["more"]:
            for name in names:
                keeper.put(name, ONE, replace=True)
            pages.append(ask({"op": "list", "after": pages[-1]["entries"][-1]["generation"]}))
    assert len(pages) > 2
    assert sorted(entry["name"] for page in pages for entry in page["entries"]) == names


@only_cpu
def test_asking_for_one_name_lists_nothing_and_holds_nothing(ctx, keeper, monkeypatch):
    keeper.put("x", [ONE])
    operations, real_send, before = [], wire.send, descriptor_count()

    def send(channel, message, *descriptors):
        operations.append(message["op"])
        real_send(channel, message, *descriptors)

    monkeypatch.setattr(wire, "send", send)
    found = [name in rawcuda.Keeper(ctx) for name in ("x", "y", "", "x" * 256, None, 5)]
    assert found == [True, False, False, False, False, False]
    assert set(operations) == {"hello", "describe"}
    assert (states(keeper), descriptor_count()) == ([("x", "kept", 0)], before)


GARBAGE = {
    b"\xff\xfe\x00": "one JSON object",
    b"[1]": "one JSON object",
    b"[" * 60_000: "one JSON object",
    b" " * 70_000: "at most 65,536 bytes",
    b'{"op": ["get"]}': "there is no op",
    b'{"op": "field"}': "there is no op",
    b'{"op": "get", "id": 2}': "name takes 1 to 255 characters",
    b'{"op": "get", "id": true, "name": "x"}': "id takes an integer",
    b'{"op": "publish", "hold": 9}': "hold is the id of a reserve",
    json.dumps(RESERVE | {"id": 2, "nbytes": 5000}).encode(): "nbytes at most mapped_bytes",
    json.dumps(RESERVE | {"id": 2, "shape": [-1]}).encode(): "shape takes a list",
}


@only_cpu
def test_garbage_is_answered_and_the_client_may_go_on(keeper, keeper_path):
    keeper.put("x", ONE)
    with client(keeper_path, greets=False) as ask:
        assert ask({"op": "list"})["message"] == "the first request is hello"
        assert "speaks versions 1 to 2 of the protocol, not 3" in ask(HELLO | {"version": 3})["message"]
        ask(HELLO)
        for data, message in GARBAGE.items():
            assert message in ask(data)["message"]
        before = descriptor_count(daemon_of(keeper))
        socket.send_fds(ask.channel, [b"junk"], [0, 1, 2])
        assert b"malformed" in ask.channel.recv(1000)
        eventually(lambda: descriptor_count(daemon_of(keeper)) == before)
        entry = ask({"op": "get", "id": 5, "name": "x"})
    assert {key: entry[key] for key in ("id", "shape", "dtype", "nbytes", "holders")} == {
        "id": 5,
        "shape": [1],
        "dtype": "<i4",
        "nbytes": 4,
        "holders": [77],
    }
    assert entry["address"] == keeper.get("x").address


VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-1, 4),
    st.integers(),
    st.floats(),
    st.text(max_size=2),
    st.lists(st.integers()),
)


@only_cpu
def test_no_request_ends_it(keeper, keeper_path):
    @given(
        st.lists(
            st.tuples(
                st.sampled_from(["hello", "reserve", "publish", "get", "describe", "move", "drop", "list"]),
                st.dictionaries(
                    st.sampled_from(
                        [*RESERVE, "id", "hold", "after", "generation", "process", "offloaded"][1:]
                    ),
                    VALUES,
                    max_size=2,
                ),
            )
        )
    )
    def converse(script):
        with client(keeper_path) as ask:
            ask(HELLO | {"newest_version": 2})
            for op, changes in script:
                assert isinstance(ask(HELLO | RESERVE | {"op": op, "hold": 1} | changes), dict)

    converse()
    eventually(lambda: entries(keeper) == [])


@only_cpu
def test_stalled_clients_hold_nobody_up(keeper, keeper_path):
    with client(keeper_path, greets=False), client(keeper_path) as filling, client(keeper_path) as deaf:
        filling(RESERVE | {"id": 2})
        with suppress(ConnectionError):
            for _ in range(100_000):
                deaf.channel.send(b'{"op": "list"}')
            pytest.fail("a client that reads no reply is never cut off")
        keeper.put("x", ONE)
        assert sorted(states(keeper)) == [("x", "filling", 1), ("x", "kept", 0)]


def test_something_else_is_listening(cpu, keeper_path):
    def impostor():
        with listener.accept()[0] as channel:
            channel.recv(1000)
            channel.send(b"HTTP/1.1 400")

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(keeper_path))
        listener.listen()
        threading.Thread(target=impostor).start()
        with refused(rawcuda.KeeperError, "does not speak the keeper's protocol"):
            rawcuda.Keeper(cpu)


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
