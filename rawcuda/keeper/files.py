"""Files in host memory, and the locks that clients take in the daemon's lock file."""

from __future__ import annotations

import hashlib
import os
import sys
from functools import partial
from io import FileIO
from pathlib import Path
from weakref import WeakSet

from rawcuda.keeper.keeperd import paths
from rawcuda.keeper.startup import os_errors
from rawcuda.memfd import create_memfd

_name_locks: WeakSet[FileIO] = WeakSet()


def memory_file(content: bytes = b"") -> int:
    """Return the descriptor of a new file in host memory, which lasts as long as any process has it open."""
    with os_errors("make a file in host memory"), os.fdopen(create_memfd(b"kept by rawcuda"), "wb") as file:
        file.write(content)
        return os.dup(file.fileno())


def read_whole(descriptor: int) -> bytes:
    # All processes that have this descriptor share its file position, so the read must not use it.
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


def name_lock(socket: Path, name: str) -> FileIO:
    """Wait until no other thread or process has locked this name, and lock it until the result is closed.

    The lock is on one byte of the daemon's lock file, so Linux releases it if this process is killed. The
    result is a plain file, because Ctrl-C can keep a context manager written in Python from cleaning up.
    """
    from rawcuda.keeper.keeperd.ranges import REGION, RangeLocks  # This needs fcntl, which Windows lacks.

    byte, file = int(hashlib.sha256(ascii(name).encode()).hexdigest(), 16) % REGION.start, None
    try:
        with os_errors(f"lock {paths.lock_path(socket)}"):
            _name_locks.add(file := FileIO(paths.lock_path(socket), "a", opener=partial(os.open, mode=0o600)))
            RangeLocks(file.fileno()).wait_for_exclusive_lock(range(byte, byte + 1))
    except BaseException:
        if file:
            file.close()
        raise
    return file


def _close_inherited() -> None:
    """Close a forked child's copies of the locks, which would otherwise last as long as the child."""
    for file in _name_locks:
        file.close()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_inherited)
