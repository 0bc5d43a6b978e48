"""A process's one connection to a daemon, which it starts if need be."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rawcuda.errors import ArgumentError, Error, KeeperError, NameTakenError, SymbolError
from rawcuda.keeper.keeperd import paths, wire
from rawcuda.keeper.keeperd.wire import Message
from rawcuda.keeper.startup import os_errors, socket_path, start_daemon

if TYPE_CHECKING:
    import socket

PATIENCE_SECONDS = 30.0

_ERRORS: dict[str, type[Error]] = {
    "missing": SymbolError,
    "taken": NameTakenError,
    "malformed": ArgumentError,
}
_AFTERMATH = (
    "Its entries are gone, but what this process has attached stays valid. A new Keeper starts another daemon"
)

_connections: dict[Path, Connection] = {}
_lock = threading.RLock()
# All that a forked child must close.
_every_connection: set[Connection] = set()
_in_transit: dict[int, list[int]] = {}


class NotRunningError(KeeperError):
    pass


class Connection:
    """A hold is named by the id of the request that takes it, so it can be released without the reply."""

    def __init__(self, path: Path, *, may_start: bool) -> None:
        self.path = path
        self.process = 0  # the daemon's
        self.fate = ""
        self._may_start = may_start
        self._channel: socket.socket | None = None
        self._claims: list[int] = []  # a descriptor that keeps our addresses ours; see keeperd/ranges.py
        self._holds: set[int] = set()
        self._ids = itertools.count(1)
        self._lock = threading.RLock()
        self._open()

    def ask(
        self, op: str, *, sent: Sequence[int] = (), received: list[int] | None = None, **fields: object
    ) -> Message:
        request = {"op": op, "id": next(self._ids), **fields}
        with self._lock, descriptors() as unwanted:
            while not self.fate:
                if self._channel is None:
                    self._open()
                reply = self._exchange(request, sent, unwanted if received is None else received)
                if "id" in reply:
                    return _accepted(reply)
                # A daemon that left for want of work had nothing of ours, and another will do as well.
                self._hang_up("" if reply["error"] == "idle" else reply["message"])
            raise KeeperError(f"the keeper's daemon (process {self.process}) {self.fate}. {_AFTERMATH}")

    def describe(self, name: str) -> Message:
        """Return one entry without keeping a hold on it. Raise SymbolError if there is none."""
        with self.new_hold() as hold:
            entry = self.ask("get", id=hold, name=name)
        self.release(hold)
        return entry

    @contextlib.contextmanager
    def new_hold(self) -> Iterator[int]:
        """An id for a `get` or a `reserve`. It is released if the block fails."""
        self._holds.add(hold := next(self._ids))
        try:
            yield hold
        except BaseException:
            self.release(hold)
            raise

    def release(self, hold: int) -> None:
        with self._lock:
            self._holds.discard(hold)
            if self._channel:
                with contextlib.suppress(OSError):  # the next request finds out why
                    wire.send(self._channel, {"op": "release", "hold": hold})
            elif not self._holds:
                self._hang_up(self.fate)

    def is_usable(self) -> bool:
        with contextlib.suppress(KeeperError):
            if not self.fate:
                self.ask("hello", version=wire.VERSION, process=os.getpid())
        return not self.fate

    def close(self) -> None:
        self._holds.clear()
        self._hang_up("is no longer connected to this process")

    def _open(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        for attempt in itertools.count():
            if self._greet():
                return
            if not self._may_start:
                raise NotRunningError(f"no keeper is running at {self.path}")
            if time.monotonic() > deadline:
                raise KeeperError(f"a daemon has locked {self.path}.lock, but does not listen on {self.path}")
            start_daemon(socket_path(self.path))  # The directory may have been deleted meanwhile.
            time.sleep(min(attempt / 50, 0.5))  # another client's daemon won, and is not listening yet

    def _greet(self) -> bool:
        """False if no daemon is there, or one is just leaving."""
        try:
            with os_errors(f"reach the keeper at {self.path}"):
                self._channel = channel = wire.Channel()
                _every_connection.add(self)
                channel.settimeout(PATIENCE_SECONDS)
                try:
                    channel.connect(os.fspath(self.path))
                except (FileNotFoundError, ConnectionRefusedError):
                    if not _connect_to_abstract_address(channel, self.path):
                        self._hang_up("")
                        return False
            if (user := wire.peer_user(channel)) != os.geteuid():
                raise KeeperError(f"{self.path} is served by user {user}, not by you (user {os.geteuid()})")
            hello = {"op": "hello", "id": next(self._ids), "version": wire.VERSION, "process": os.getpid()}
            wire.close_all(self._claims)
            reply = self._exchange(hello, (), self._claims)
            if reply.get("error") in ("idle", "stopped", "died"):
                self._hang_up("")
                return False
            self.process = _accepted(reply)["process"]
            check_arrival(self._claims, 1)
        except BaseException:
            self._hang_up("")
            raise
        return True

    def _exchange(self, request: Message, sent: Sequence[int], received: list[int]) -> Message:
        """The reply, or else the daemon's last word, which has no id."""
        assert self._channel
        try:
            with contextlib.suppress(ConnectionError):  # it may have left a reason to be read
                wire.send(self._channel, request, sent)
            # Replies to requests that were given up on, as by Ctrl-C, come first.
            while (reply := wire.receive(self._channel, received)).get("id", request["id"]) != request["id"]:
                wire.close_all(received)
            if "id" in reply or "error" in reply:
                return reply
        except ConnectionError:
            return {"error": "died", "message": "was killed or has crashed"}
        except TimeoutError:
            raise KeeperError(
                f"the keeper's daemon at {self.path} has not answered in {PATIENCE_SECONDS:g} s; is it "
                "suspended?"
            ) from None
        except OSError as error:
            raise KeeperError(f"cannot talk to the keeper: {error.strerror}") from None
        except wire.RefusalError:
            pass
        raise KeeperError(f"what listens on {self.path} does not speak the keeper's protocol")

    def _hang_up(self, fate: str) -> None:
        self.fate = fate
        if self._channel:
            self._channel.close()
            self._channel = None
        if not (fate and self._holds):
            wire.close_all(self._claims)
            _every_connection.discard(self)


def connect(path: str | os.PathLike[str] | None = None) -> Connection:
    """This process's connection to the daemon at a path, made anew if that daemon has gone."""
    location = socket_path(path)
    with _lock:
        if location not in _connections or not _connections[location].is_usable():
            _connections[location] = Connection(location, may_start=True)
        return _connections[location]


def listing(connection: Connection) -> Message:
    """Every entry that takes memory, by name, and the quota."""
    entries: list[Message] = []
    with connection._lock:  # The daemon follows one listing at a time for each connection.
        while True:
            page = connection.ask("list", after=entries[-1]["generation"] if entries else 0)
            entries += page["entries"]
            if not page["more"]:
                entries.sort(key=lambda entry: (entry["name"], entry["age_seconds"]))
                return {"entries": entries, "quota_bytes": page["quota_bytes"]}


@contextlib.contextmanager
def descriptors() -> Iterator[list[int]]:
    """A list of descriptors that are closed after the block, and in a child forked during it."""
    numbers: list[int] = []
    _in_transit[id(numbers)] = numbers
    try:
        yield numbers
    finally:
        wire.close_all(numbers)
        _in_transit.pop(id(numbers), None)


def check_arrival(received: list[int], count: int) -> None:
    if len(received) != count:
        raise KeeperError(
            "this process has no file descriptor to spare; close some files, or raise `ulimit -n`"
        )


def _connect_to_abstract_address(channel: socket.socket, path: Path) -> bool:
    """Reach a daemon whose socket file was deleted. Return False if this user has none."""
    try:
        channel.connect(paths.abstract_address(path))
    except OSError:
        return False
    return wire.peer_user(channel) == os.geteuid()


def _accepted(reply: Message) -> Message:
    if "error" in reply:
        raise _ERRORS.get(reply["error"], KeeperError)(reply["message"])
    return reply


def _close_inherited() -> None:
    """Or the child would keep the parent's holds alive, and could take its replies."""
    global _lock
    _lock = threading.RLock()
    for connection in list(_every_connection):
        connection._lock = threading.RLock()
        connection.close()
    _connections.clear()
    for numbers in _in_transit.values():
        wire.close_all(numbers)


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_inherited)
