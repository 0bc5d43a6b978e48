"""The daemon's listening sockets and lock file, which it restores if they are deleted."""

from __future__ import annotations

import contextlib
import fcntl
import os
import selectors
import socket
import time
from pathlib import Path

from . import paths, wire
from .ranges import Ranges

_BACKLOG = 1024
_TOUCH_INTERVAL_SECONDS = 60


class Endpoint:
    """The socket file, the lock file beside it, their directory and the abstract address.

    The files usually lie in /tmp, where cleaners such as systemd-tmpfiles delete whatever looks old. The
    daemon keeps their timestamps fresh, and creates them again if they are deleted anyway.
    """

    def __init__(self, path: Path, selector: selectors.BaseSelector) -> None:
        """Take the lock and register the listeners. Raise BlockingIOError if another daemon has the lock."""
        self.lock_path = Path(f"{path}.lock")
        self._path, self._selector = path, selector
        self._lock = _take_lock(self.lock_path)
        self._directory = os.open(path.parent, os.O_PATH)
        self._touched_at = time.monotonic()
        self.ranges = Ranges(self.lock_path)
        self._abstract_listener: socket.socket | None = None
        with contextlib.suppress(OSError):  # Any user can take an abstract address, and we can do without.
            self._abstract_listener = self._listen(paths.abstract_address(path))
        self._listener = self._listen_on_path()

    def was_removed_by_user(self) -> bool:
        """Return whether a directory that the user chose is gone, which is a way to end the daemon."""
        directory = self._path.parent
        return directory != paths.default_directory() and not _is_open_as(directory, self._directory)

    def restore(self) -> None:
        """Create again whatever was deleted. Raise OSError if that is not possible at the moment."""
        if not _is_open_as(self.lock_path, self._lock):
            self._restore_lock()
        elif self._path.exists():
            self._touch()
            return
        deleted, self._listener = self._listener, self._listen_on_path()
        self._selector.unregister(deleted)
        deleted.close()

    def close(self) -> None:
        """Stop listening and release the lock, so that another daemon can start."""
        if _is_open_as(self.lock_path, self._lock):  # Otherwise the socket file may be another daemon's.
            self._path.unlink(missing_ok=True)
        for listener in filter(None, [self._listener, self._abstract_listener]):
            listener.close()
        wire.close_all([self._lock, self._directory])

    def _restore_lock(self) -> None:
        directory = self._path.parent
        if directory == paths.default_directory():
            directory.mkdir(0o700, exist_ok=True)
        if not paths.is_private(directory.lstat()):
            raise PermissionError(f"{directory} is no longer private")
        deleted, self._lock = self._lock, _take_lock(self.lock_path)
        os.close(deleted)
        self.ranges.also_check(self.lock_path)

    def _touch(self) -> None:
        if time.monotonic() - self._touched_at >= _TOUCH_INTERVAL_SECONDS:
            self._touched_at = time.monotonic()
            for path in (self._path, self.lock_path, self._path.parent):
                os.utime(path)

    def _listen_on_path(self) -> socket.socket:
        if self._path.is_socket():  # We have the lock, so no other daemon is using this socket.
            self._path.unlink()
        return self._listen(os.fspath(self._path))

    def _listen(self, address: str) -> socket.socket:
        listener = wire.Channel()
        listener.bind(address)
        listener.listen(_BACKLOG)
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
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
