"""Allocates ranges of device addresses, and knows which are in use even after the daemon has restarted.

A range that is in use is locked, as the same range of bytes, in an empty file. These are open file
description locks: they belong to an open file, which the daemon shares with one client. So a client's locks
last until both processes have closed that file, even if one of them is killed.
"""

from __future__ import annotations

import fcntl
import os
import random
import struct
from pathlib import Path

from .wire import RefusalError

# This region is far from where Linux puts programs, heaps and mappings, and so from the driver's addresses.
REGION = range(0x2000_0000_0000, 0x2800_0000_0000)
# Ranges are multiples of this size. The driver places a smaller reservation in a gap between its own.
SLOT = 64 << 20

_OFD_GETLK, _OFD_SETLK = 36, 37  # Some builds of Python lack fcntl.F_OFD_GETLK and F_OFD_SETLK.
_FLOCK = struct.Struct("hhqqi4x")


class RangeLocks:
    """One open description of the lock file, and the byte ranges that are locked through it."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def lock(self, span: range) -> None:
        self._fcntl(_OFD_SETLK, fcntl.F_RDLCK, span)

    def unlock(self, span: range) -> None:
        self._fcntl(_OFD_SETLK, fcntl.F_UNLCK, span)

    def end_of_conflict(self, span: range) -> int:
        """Return the end of a lock that overlaps the span and belongs to someone else, or 0 if none does."""
        kind, _, start, length, _ = self._fcntl(_OFD_GETLK, fcntl.F_WRLCK, span)
        if kind == fcntl.F_UNLCK:
            return 0
        return start + length if length else REGION.stop  # A length of 0 means "to the end of the file".

    def close(self) -> None:
        os.close(self.descriptor)

    def _fcntl(self, command: int, kind: int, span: range) -> tuple[int, ...]:
        request = _FLOCK.pack(kind, os.SEEK_SET, span.start, len(span), 0)
        return _FLOCK.unpack(fcntl.fcntl(self.descriptor, command, request))


class Ranges:
    """The allocator of address ranges. It avoids every range that any process has locked."""

    def __init__(self, path: Path, region: range = REGION) -> None:
        # A query never reports the locks of its own open file, so queries go through files that have none.
        self._own, self._observers = RangeLocks(path), [RangeLocks(path)]
        self._region = region
        # A random start makes it unlikely that two daemons give the same address to one process.
        self._next = random.choice(region[::SLOT])

    def allocate(self, nbytes: int) -> range:
        """Lock and return a free range of more than `nbytes`. Raise RefusalError if there is none.

        The search starts after the last range, so that a stale pointer is slow to become valid again.
        """
        # At least one unmapped byte follows every entry, so that a kernel which overruns it faults.
        length = (nbytes // SLOT + 1) * SLOT
        for start in (self._next, self._region.start):
            while start + length <= self._region.stop:
                span = range(start, start + length)
                end = max(observer.end_of_conflict(span) for observer in self._observers)
                if not end:
                    self._own.lock(span)
                    self._next = span.stop
                    return span
                start = end + -end % SLOT
        raise RefusalError("limit", f"the keeper has no free range of addresses for {nbytes:,} bytes")

    def free(self, span: range) -> None:
        self._own.unlock(span)

    def also_check(self, path: Path) -> None:
        """Respect the locks in a file that has replaced the first one, which still holds our own locks."""
        earlier, self._observers[1:] = self._observers[1:], [RangeLocks(path)]
        for observer in earlier:
            observer.close()

    def close(self) -> None:
        for locks in (self._own, *self._observers):
            locks.close()
