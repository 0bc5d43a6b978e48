"""Allocates ranges of device addresses, and knows which are in use even after the daemon has restarted.

A range that is in use is locked, as the same range of bytes, in an empty file. These are open file
description locks: they belong to an open file, which the daemon shares with one client. So a client's locks
last until both processes have closed that file, even if one of them is killed.
"""

from __future__ import annotations

import fcntl
import os
import struct
from pathlib import Path

from .wire import RefusalError

# This region is far from where Linux puts programs, heaps and mappings, and so from the driver's addresses.
REGION = range(0x2000_0000_0000, 0x2800_0000_0000)
# Ranges are multiples of this size. The driver places a smaller reservation in a gap between its own.
SLOT = 64 << 20

_OFD_GETLK, _OFD_SETLK, _OFD_SETLKW = 36, 37, 38  # Some builds of Python lack fcntl.F_OFD_*.
_FLOCK = struct.Struct("hhqqi4x")


class RangeLocks:
    """One open description of the lock file, and the byte ranges that are locked through it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def open(cls, path: Path) -> RangeLocks:
        return cls(os.open(path, os.O_RDONLY))

    def lock(self, span: range) -> None:
        self._fcntl(_OFD_SETLK, fcntl.F_RDLCK, span)

    def unlock(self, span: range) -> None:
        self._fcntl(_OFD_SETLK, fcntl.F_UNLCK, span)

    def wait_for_exclusive_lock(self, span: range) -> None:
        """Lock a span as soon as nobody else has it locked. The file must be open for writing."""
        self._fcntl(_OFD_SETLKW, fcntl.F_WRLCK, span)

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
    """Finds ranges of addresses that no process has locked.

    The daemon locks its entries' ranges through `own`. A query never reports the locks of its own open file,
    so `observer` is the same file opened again. `others` are lock files that this one replaced, or that
    replaced it, in which clients may have locks too.
    """

    def __init__(self, own: RangeLocks, observer: RangeLocks, *others: RangeLocks) -> None:
        self.own, self._observer, self._others = own, observer, list(others)

    @classmethod
    def open(cls, path: Path) -> Ranges:
        return cls(RangeLocks.open(path), RangeLocks.open(path))

    @property
    def files(self) -> list[RangeLocks]:
        """The arguments that would construct this object again."""
        return [self.own, self._observer, *self._others]

    def find_free(self, nbytes: int, first_choice: int, region: range = REGION) -> range:
        """Return a free range of more than `nbytes`, if possible at or after the address `first_choice`.

        Raise RefusalError if there is none.
        """
        # At least one unmapped byte follows every entry, so that a kernel which overruns it faults.
        length = (nbytes // SLOT + 1) * SLOT
        for start in (first_choice, region.start):
            while start + length <= region.stop:
                span = range(start, start + length)
                end = max(file.end_of_conflict(span) for file in (self._observer, *self._others))
                if not end:
                    return span
                start = end + -end % SLOT
        raise RefusalError("limit", f"the keeper has no free range of addresses for {nbytes:,} bytes")

    def is_locked_by_client(self, span: range) -> bool:
        """Return whether any client has the span locked, even one that is no longer connected."""
        return any(file.end_of_conflict(span) for file in (self.own, *self._others))

    def also_check(self, file: RangeLocks) -> None:
        """Respect the locks in another lock file. Earlier ones are closed once they hold no locks."""
        unused = [other for other in self._others if not other.end_of_conflict(REGION)]
        self._others = [*(other for other in self._others if other not in unused), file]
        for other in unused:
            other.close()

    def close(self) -> None:
        for file in self.files:
            file.close()
