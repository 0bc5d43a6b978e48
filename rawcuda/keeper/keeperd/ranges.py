"""Gives out address ranges, and knows which are in use even after a restart.

A range in use is a lock on the same range of bytes in an empty file. Such a lock belongs to an open file
description, which the daemon shares with one client. So it lasts until both are gone, however they end.
"""

from __future__ import annotations

import fcntl
import os
import random
import struct
from pathlib import Path

from .wire import RefusalError

# Far from where Linux puts programs, heaps and mappings, and so from the driver's own addresses.
REGION = range(0x2000_0000_0000, 0x2800_0000_0000)
# Clients reserve whole slots, since the driver puts what is smaller in one of its own holes.
SLOT = 64 << 20

_OFD_GETLK, _OFD_SETLK = 36, 37  # not every build of Python names them
_FLOCK = struct.Struct("hhqqi4x")


class Claims:
    """One party's locks."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def add(self, span: range) -> None:
        self._control(_OFD_SETLK, fcntl.F_RDLCK, span)

    def remove(self, span: range) -> None:
        self._control(_OFD_SETLK, fcntl.F_UNLCK, span)

    def end_of_rival(self, span: range) -> int | None:
        """Where another party's lock that overlaps a span ends."""
        kind, _, start, length, _ = self._control(_OFD_GETLK, fcntl.F_WRLCK, span)
        return None if kind == fcntl.F_UNLCK else start + length if length else REGION.stop

    def close(self) -> None:
        os.close(self.descriptor)

    def _control(self, command: int, kind: int, span: range) -> tuple[int, ...]:
        request = _FLOCK.pack(kind, os.SEEK_SET, span.start, len(span), 0)
        return _FLOCK.unpack(fcntl.fcntl(self.descriptor, command, request))


class Ranges:
    def __init__(self, path: Path, region: range = REGION) -> None:
        self._own, self._observers = Claims(path), [Claims(path)]
        self._region = region
        # From a random start, two daemons that one process uses are unlikely to choose alike.
        self._next = random.choice(region[::SLOT])

    def take(self, nbytes: int) -> range:
        """Each comes after the last, so that a stale address is slow to mean something else."""
        # At least one unmapped byte follows every entry, where an overrun faults.
        length = (nbytes // SLOT + 1) * SLOT
        for start in (self._next, self._region.start):
            while start + length <= self._region.stop:
                span = range(start, start + length)
                end = max(observer.end_of_rival(span) or 0 for observer in self._observers)
                if not end:
                    self._own.add(span)
                    self._next = span.stop
                    return span
                start = end + -end % SLOT
        raise RefusalError("limit", f"the keeper has no free range of addresses for {nbytes:,} bytes")

    def give_back(self, span: range) -> None:
        self._own.remove(span)

    def also_check(self, path: Path) -> None:
        """Respect the locks in a file that has replaced the first one, which still holds our own locks."""
        earlier, self._observers[1:] = self._observers[1:], [Claims(path)]
        for observer in earlier:
            observer.close()

    def close(self) -> None:
        for locks in (self._own, *self._observers):
            locks.close()
