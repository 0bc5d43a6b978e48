"""The keeper's protocol, as another client would speak it."""

import json
import socket
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawcuda
from rawcuda.keeper.connection import Connection
from rawcuda.keeper.keeperd import server, wire
from tests.keeper.daemon_thread import in_a_thread
from tests.keeper.support import daemon_of, descriptor_count, entries, states
from tests.support import eventually, only_cpu, only_linux, refused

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
