"""The client's side of the keeper's protocol. All `Keeper`s of a process share one connection to a daemon."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, cast

from rawcuda.errors import ArgumentError, Error, KeeperError, NameTakenError, SymbolError
from rawcuda.keeper.entry import Entry
from rawcuda.keeper.keeperd import paths, wire
from rawcuda.keeper.keeperd.wire import Message
from rawcuda.keeper.startup import os_errors, socket_path, start_daemon

if TYPE_CHECKING:
    import socket

REPLY_TIMEOUT_SECONDS = 30.0
_MAX_CONNECTION_ATTEMPTS = 3

_ERROR_CLASSES: dict[str, type[Error]] = {
    "missing": SymbolError,
    "taken": NameTakenError,
    "malformed": ArgumentError,
}

_shared_connections: dict[Path, Connection] = {}
_lock = threading.RLock()
# A forked child must close these connections and these lists of descriptors.
_open_connections: set[Connection] = set()
_descriptor_lists: dict[int, list[int]] = {}


class NotRunningError(KeeperError):
    """No daemon is listening, and the caller asked not to start one."""


class Listing(TypedDict):
    """All entries that take device memory, and the daemon's quota."""

    entries: list[Entry]
    quota_bytes: int | None


class Connection:
    """A socket to one daemon, which any thread may use.

    A *hold* tells the daemon that this process has an entry mapped. It is named by the id of the request that
    takes it, so it can be released even if Ctrl-C kept us from reading the reply.
    """

    def __init__(self, path: Path, *, may_start: bool) -> None:
        """Connect to the daemon. If there is none, start one if `may_start`, or raise NotRunningError."""
        self.path = path
        # These come from the last `hello`. The process ids change when a standby or a successor takes over.
        self.version = self.process = 0
        self.standby_process: int | None = None
        self._predecessor: int | None = None
        self.closed_reason = ""  # Once set, it completes a sentence that begins "the keeper's daemon".
        self.lock = threading.RLock()
        self._may_start = may_start
        self._channel: socket.socket | None = None
        # While this descriptor is open, no daemon gives out our addresses again; see keeperd/ranges.py.
        self._range_locks: list[int] = []
        self._holds: dict[int, Callable[[], None] | None] = {}  # A value unmaps what its hold protects.
        # These were taken from a daemon of version 1 that has been replaced. Only its locks protect them now.
        self._earlier_holds: set[int] = set()
        self._earlier_range_locks: list[int] = []
        self._users = 1
        self._ids = itertools.count(1)
        self._open()

    def ask(
        self,
        op: str,
        *,
        sent: Sequence[int] = (),
        received: list[int] | None = None,
        new_feature: str = "",
        **fields: object,
    ) -> Message:
        """Send a request with the descriptors in `sent`, and return the reply.

        The reply's descriptors are appended to `received`, or closed if that is None. A refusal is raised as
        the matching rawcuda error, and the loss of the daemon as KeeperError. If the request needs version 2
        of the protocol, `new_feature` says what it does, for the error that an older daemon causes.
        """
        request = {"op": op, "id": next(self._ids), **fields}
        with self.lock, descriptors() as unwanted:
            while not self.closed_reason:
                if self._channel is None:
                    self._open()
                if new_feature and self.version == 1:
                    self._require_upgrade(new_feature)
                reply = self._exchange(request, sent, unwanted if received is None else received)
                if "id" in reply:
                    return _checked(reply)
                # A daemon that exited because it was idle had no entries, so a new one can take the request.
                if reply["error"] == "idle":
                    self._disconnect("")
                elif not (self.version == 1 and self._follow_upgrade()):
                    self._disconnect(reply["message"])
            raise KeeperError(
                f"the keeper's daemon (process {self.process}) {self.closed_reason}. Its entries are gone, "
                "but the buffers that this process already has stay valid. A new Keeper starts another daemon"
            )

    def describe(self, name: str, layout_file: list[int] | None = None) -> Entry:
        """Return one entry without holding it. Raise SymbolError if there is none.

        The descriptor of a mapping's index is appended to `layout_file`.
        """
        with self.lock:
            if self._channel is None or self.version == 1:
                self.greet()  # Another daemon may be there by now.
            if self.version == 1:
                with self.new_hold() as hold:
                    entry = self.ask("get", id=hold, name=name)
                self.release(hold)
            else:
                entry = self.ask("describe", name=name, received=layout_file)
        if layout_file is not None and entry.get("is_mapping"):
            check_descriptors_arrived(layout_file, 1)
        return cast(Entry, entry)

    def greet(self) -> None:
        """Bring `version`, `process` and `standby_process` up to date."""
        self._note_greeting(self.ask("hello", **wire.hello(os.getpid())))

    @contextlib.contextmanager
    def new_hold(self) -> Iterator[int]:
        """Give the block an id for a `get` or `reserve` request, and release the hold if the block raises."""
        self._holds[hold := next(self._ids)] = None
        try:
            yield hold
        except BaseException:
            self.release(hold)
            raise

    def call_before_release(self, hold: int, unmap: Callable[[], None]) -> None:
        """Have a function run before a hold ends, for whatever reason. It must be safe to run twice."""
        self._holds[hold] = unmap

    def release(self, hold: int) -> None:
        """Tell the daemon that a hold has ended. This waits for no reply, and it is safe to do twice."""
        if unmap := self._holds.get(hold):
            unmap()
        with self.lock:
            self._holds.pop(hold, None)
            self._earlier_holds.discard(hold)
            if not self._earlier_holds:
                wire.close_all(self._earlier_range_locks)
            if self._channel:
                with contextlib.suppress(OSError):  # The next request reports what is wrong.
                    wire.send(self._channel, {"op": "release", "hold": hold})
            if not self._holds and not (self._channel and self._users):
                self._disconnect(self.closed_reason)

    def remove_user(self) -> None:
        """Undo one `connect`. The socket is closed while there is no user and no hold."""
        with self.lock:
            self._users -= 1
            if not (self._users or self._holds):
                self._disconnect(self.closed_reason)

    def add_user(self) -> bool:
        """Count one more user. Return whether requests can still be made, which takes one round trip."""
        with self.lock, contextlib.suppress(KeeperError):
            self._users += 1
            self.greet()
        return not self.closed_reason

    def wait_until_closed(self) -> None:
        """Wait until a daemon that is stopping closes this connection, which is the last thing it does."""
        with self.lock, contextlib.suppress(OSError):
            while self._channel and self._channel.recv(1):
                pass

    def close(self) -> None:
        """Disconnect for good, which releases every hold."""
        self._holds.clear()
        wire.close_all(self._earlier_range_locks)
        self._disconnect("is no longer connected to this process")

    def _open(self) -> None:
        deadline = time.monotonic() + REPLY_TIMEOUT_SECONDS
        for attempt in itertools.count():
            if self._try_to_connect():
                return
            if not self._may_start:
                raise NotRunningError(f"no keeper is running at {self.path}")
            if time.monotonic() > deadline:
                raise KeeperError(
                    f"a daemon has locked {self.path}.lock, but does not listen on {self.path}; "
                    "end that process, or set RAWCUDA_KEEPER to another path"
                )
            start_daemon(socket_path(self.path))  # The directory may have been deleted meanwhile.
            # If another client's daemon got the lock first, it may not be listening yet.
            time.sleep(min(attempt / 50, 0.5))

    def _try_to_connect(self) -> bool:
        """Connect and send `hello`. Return False if there is no daemon, or if it is just exiting."""
        try:
            # A daemon that is killed just as it accepts a connection takes that one with it.
            for _ in range(_MAX_CONNECTION_ATTEMPTS):
                reply = self._connect_and_greet()
                if reply.get("error") not in ("idle", "stopped", "died", "absent"):
                    self._note_greeting(_checked(reply))
                    check_descriptors_arrived(self._range_locks, 1)
                    return True
                self._disconnect("")
                if reply["error"] != "died":
                    break
        except BaseException:
            self._disconnect("")
            raise
        return False

    def _connect_and_greet(self) -> Message:
        with os_errors(f"reach the keeper at {self.path}"):
            self._channel = channel = wire.Channel()
            _open_connections.add(self)
            channel.settimeout(REPLY_TIMEOUT_SECONDS)
            try:
                channel.connect(os.fspath(self.path))
            except (FileNotFoundError, ConnectionRefusedError):
                if not _connect_to_abstract_address(channel, self.path):
                    return {"error": "absent"}
        if (user := wire.peer_user(channel)) != os.geteuid():
            raise KeeperError(f"{self.path} is served by user {user}, not by you (user {os.geteuid()})")
        wire.close_all(self._range_locks)
        hello = {"op": "hello", "id": next(self._ids), **wire.hello(os.getpid())}
        return self._exchange(hello, (), self._range_locks)

    def _note_greeting(self, reply: Message) -> None:
        self.version, self.process = reply["version"], reply["process"]
        self.standby_process, self._predecessor = reply.get("standby"), reply.get("predecessor")

    def _require_upgrade(self, feature: str) -> None:
        self.greet()  # This moves on to the daemon's successor, if it has one by now.
        if self.version == 1:
            raise KeeperError(
                f"the keeper's daemon (process {self.process}) is too old to {feature}; "
                "`rawcuda keep restart` upgrades it, and loses no entry"
            )

    def _follow_upgrade(self) -> bool:
        """Connect to the successor of our daemon, which is of version 1. Return whether it has one.

        A later daemon hands over its connections too, so its clients have nothing to do.
        """
        ended = self.process
        self._earlier_holds.update(self._holds)
        if self._earlier_holds:
            self._earlier_range_locks += wire.take_all(self._range_locks)
        self._disconnect("")
        with contextlib.suppress(KeeperError):
            if self._try_to_connect() and self._predecessor == ended:
                return True
        self.process = ended
        return False

    def _exchange(self, request: Message, sent: Sequence[int], received: list[int]) -> Message:
        """Send a request and return its reply. If the daemon has gone, return an error that has no id."""
        assert self._channel
        try:
            with contextlib.suppress(ConnectionError):  # A daemon that has exited may have sent its reason.
                wire.send(self._channel, request, sent)
            # Replies to earlier requests that Ctrl-C or a timeout abandoned come first, and are skipped.
            while (reply := wire.receive(self._channel, received)).get("id", request["id"]) != request["id"]:
                wire.close_all(received)
            if "id" in reply or "error" in reply:
                return reply
        except ConnectionError:
            return {"error": "died", "message": "was killed or has crashed, and no standby took its place"}
        except TimeoutError:
            raise KeeperError(
                f"the keeper's daemon at {self.path} has not answered in {REPLY_TIMEOUT_SECONDS:g} s; is it "
                "suspended?"
            ) from None
        except OSError as error:
            raise KeeperError(f"cannot talk to the keeper's daemon: {error.strerror}") from None
        except wire.RefusalError:
            pass  # The reply was not a JSON object.
        raise KeeperError(f"the program that listens on {self.path} does not speak the keeper's protocol")

    def _disconnect(self, reason: str) -> None:
        """Close the socket. If the reason is empty, the next request connects again."""
        self.closed_reason = reason
        channel, self._channel = self._channel, None  # This comes first, in case Ctrl-C interrupts the rest.
        if channel:
            channel.close()
        # Memory that is still mapped needs its range locks, or the next daemon could reuse its addresses.
        if not (reason and self._holds):
            wire.close_all(self._range_locks)
            _open_connections.discard(self)
        elif self._earlier_range_locks:
            _open_connections.add(self)


def connect(path: str | os.PathLike[str] | None = None) -> Connection:
    """Return this process's shared connection to a socket. Start a daemon if there is none.

    The caller becomes a user of the connection, until it calls `remove_user`.
    """
    location = socket_path(path)
    with _lock:
        if location not in _shared_connections or not _shared_connections[location].add_user():
            _shared_connections[location] = Connection(location, may_start=True)
        return _shared_connections[location]


@contextlib.contextmanager
def connected(path: str | os.PathLike[str] | None = None) -> Iterator[Connection]:
    """Be a user of this process's shared connection to a socket for the length of a `with` block."""
    connection = connect(path)
    try:
        yield connection
    finally:
        connection.remove_user()


def listing(connection: Connection) -> Listing:
    """Fetch all pages of the daemon's list, and return its entries sorted by name."""
    entries: list[Entry] = []
    lister = None
    with connection.lock:  # The daemon follows one listing at a time for each connection.
        while True:
            page = connection.ask("list", after=entries[-1]["generation"] if entries else 0)
            if entries and page.get("process") != lister:
                entries.clear()  # Another process has taken over, and its pages show a later moment.
                continue
            entries += page["entries"]
            lister = page.get("process")
            if not page["more"]:
                entries.sort(key=lambda entry: (entry["name"], entry["age_seconds"]))
                return {"entries": entries, "quota_bytes": page["quota_bytes"]}


@contextlib.contextmanager
def descriptors() -> Iterator[list[int]]:
    """Give the block a list for file descriptors. They are closed after it, and in a child that it forks."""
    numbers: list[int] = []
    _descriptor_lists[id(numbers)] = numbers
    try:
        yield numbers
    finally:
        wire.close_all(numbers)
        _descriptor_lists.pop(id(numbers), None)


def check_descriptors_arrived(received: list[int], count: int) -> None:
    """Raise KeeperError if descriptors are missing. Linux drops those beyond the process's limit."""
    if len(received) != count:
        raise KeeperError(
            "cannot receive a file descriptor from the keeper, because this process has too many open files; "
            "close some, or raise `ulimit -n`"
        )


def _connect_to_abstract_address(channel: socket.socket, path: Path) -> bool:
    """Reach a daemon whose socket file was deleted. Return False if this user has none."""
    try:
        channel.connect(paths.abstract_address(path))
    except OSError:
        return False
    return wire.peer_user(channel) == os.geteuid()


def _checked(reply: Message) -> Message:
    """Return the reply, or raise the error that it reports."""
    if "error" in reply:
        raise _ERROR_CLASSES.get(reply["error"], KeeperError)(reply["message"])
    return reply


def _close_inherited() -> None:
    """Close a forked child's descriptors, or it would keep its parent's holds and take its replies."""
    # Another thread of the parent may have held any of the locks at the moment of the fork.
    global _lock
    _lock = threading.RLock()
    for connection in list(_open_connections):
        connection.lock = threading.RLock()
        connection.close()
    _shared_connections.clear()
    for numbers in _descriptor_lists.values():
        wire.close_all(numbers)


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_inherited)
