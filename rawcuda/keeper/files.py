"""Files in host memory, and the locks that clients take in the daemon's lock file."""

from __future__ import annotations

import ctypes
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rawcuda.keeper.connection import descriptors
from rawcuda.keeper.keeperd import paths
from rawcuda.keeper.startup import os_errors

_MFD_CLOEXEC = 1


def memory_file(content: bytes = b"") -> int:
    """Return the descriptor of a new file in host memory, which lasts as long as any process has it open."""
    with os_errors("make a file in host memory"):
        # Some builds of Python lack os.memfd_create.
        descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kept by rawcuda", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            return os.dup(descriptor)


def read_whole(descriptor: int) -> bytes:
    # All processes that have this descriptor share its file position, so the read must not use it.
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


@contextmanager
def name_lock(socket: Path, name: str) -> Iterator[None]:
    """Wait until no other thread or process has locked this name, and lock it for the block.

    The lock is on one byte of the daemon's lock file, so Linux releases it if this process is killed.
    """
    from rawcuda.keeper.keeperd.ranges import REGION, RangeLocks  # This needs fcntl, which Windows lacks.

    byte = int(hashlib.sha256(ascii(name).encode()).hexdigest(), 16) % REGION.start
    with descriptors() as opened:
        with os_errors(f"lock {paths.lock_path(socket)}"):
            opened.append(os.open(paths.lock_path(socket), os.O_RDWR | os.O_CREAT, 0o600))
            RangeLocks(opened[0]).wait_for_exclusive_lock(range(byte, byte + 1))
        yield
