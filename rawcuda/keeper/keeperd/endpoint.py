"""The daemon's listening sockets and lock file, which it restores if they are deleted."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import time
from pathlib import Path

from . import paths, wire
from .ranges import RangeLocks, Ranges
from .wire import Message

_BACKLOG = 1024
_TOUCH_INTERVAL_SECONDS = 60


class Endpoint:
    """The socket file, the lock file beside it, their directory and the abstract address.

    The files usually lie in /tmp, where cleaners such as systemd-tmpfiles delete whatever looks old. The
    daemon keeps their timestamps fresh, and creates them again if they are deleted anyway.
    """

    def __init__(self, path: Path, lock: int, directory: int, ranges: Ranges) -> None:
        self.path, self.lock_path, self.ranges = path, paths.lock_path(path), ranges
        self.listeners: list[socket.socket] = []  # The last one listens on the path.
        self._lock, self._directory = lock, directory
        self._socket_inode = 0
        self._touched_at = time.monotonic()

    @classmethod
    def open(cls, path: Path, *, evict: bool = False) -> Endpoint:
        """Take the lock and listen. Raise BlockingIOError if another daemon has the lock.

        With `evict`, put new files in the place of that daemon's, so that new clients no longer reach it.
        """
        lock_path = Path(f"{path}.new") if evict else paths.lock_path(path)
        endpoint = cls(path, _take_lock(lock_path), os.open(path.parent, os.O_PATH), Ranges.open(lock_path))
        with contextlib.suppress(OSError):  # Any user can take an abstract address, and we can do without.
            endpoint.listeners.append(_listen(wire.Channel(), paths.abstract_address(path)))
        listener = wire.Channel()
        lock_path.rename(endpoint.lock_path)
        endpoint.listeners.append(endpoint._listen_on_path(listener))
        return endpoint

    @classmethod
    def from_change(cls, path: Path, change: Message, descriptors: list[int]) -> Endpoint:
        """Make a copy of another process's endpoint from its `as_change`. This takes over the descriptors."""
        lock, directory, *rest = wire.take_all(descriptors)
        count = change["listeners"]
        endpoint = cls(path, lock, directory, Ranges(*map(RangeLocks, rest[count:])))
        endpoint.listeners = list(map(wire.Channel, rest[:count]))
        endpoint._socket_inode = change["socket_inode"]
        return endpoint

    def as_change(self) -> tuple[Message, list[int]]:
        change = {"change": "endpoint", "listeners": len(self.listeners), "socket_inode": self._socket_inode}
        listeners = [listener.fileno() for listener in self.listeners]
        return change, [self._lock, self._directory, *listeners, *(f.descriptor for f in self.ranges.files)]

    def was_removed_by_user(self) -> bool:
        """Return whether a directory that the user chose is gone, which is a way to end the daemon."""
        directory = self.path.parent
        return directory != paths.default_directory() and not _is_open_as(directory, self._directory)

    def is_intact(self) -> bool:
        """Return whether the socket file and the lock file are still ours."""
        try:
            return _is_open_as(self.lock_path, self._lock) and self.path.stat().st_ino == self._socket_inode
        except OSError:
            return False

    def restore(self) -> None:
        """Create again whatever was deleted. Raise OSError if that is not possible at the moment."""
        if not _is_open_as(self.lock_path, self._lock):
            self._restore_lock()
        deleted, self.listeners[-1] = self.listeners[-1], self._listen_on_path(wire.Channel())
        deleted.close()

    def touch(self) -> None:
        """Refresh the files' timestamps, unless that was done lately."""
        if time.monotonic() - self._touched_at >= _TOUCH_INTERVAL_SECONDS:
            self._touched_at = time.monotonic()
            for path in (self.path, self.lock_path, self.path.parent):
                os.utime(path)

    def remove_socket_file(self) -> None:
        if self.is_intact():  # Otherwise the file may be another daemon's.
            self.path.unlink(missing_ok=True)

    def close(self) -> None:
        """Close this process's descriptors. The lock is released once no process has a copy."""
        for listener in self.listeners:
            listener.close()
        self.ranges.close()
        wire.close_all([self._lock, self._directory])

    def _restore_lock(self) -> None:
        directory = self.path.parent
        if directory == paths.default_directory():
            directory.mkdir(0o700, exist_ok=True)
        if not paths.is_private(directory.lstat()):
            raise PermissionError(f"{directory} is no longer private")
        deleted, self._lock = self._lock, _take_lock(self.lock_path)
        os.close(deleted)
        self.ranges.also_check(RangeLocks.open(self.lock_path))

    def _listen_on_path(self, listener: socket.socket) -> socket.socket:
        if self.path.is_socket():  # We have the lock, so no other daemon has a right to this socket.
            self.path.unlink()
        _listen(listener, os.fspath(self.path))
        self._socket_inode = self.path.stat().st_ino
        return listener


def _listen(listener: socket.socket, address: str) -> socket.socket:
    listener.bind(address)
    listener.listen(_BACKLOG)
    listener.setblocking(False)
    return listener


def _take_lock(path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _is_open_as(path: Path, descriptor: int) -> bool:
    """Return whether the path still names the file that the descriptor has open."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
