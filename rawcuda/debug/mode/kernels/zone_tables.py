"""The device's copy of the ledger, in which kernels search for the pointers whose origin is unknown.

One sorted table would have to be rebuilt whenever a block is allocated or freed. So there is a stack of
tables, in which each covers the addresses that changed after the one below it was built. Two tables are
merged when their sizes come close, so a change costs only logarithmic time on average.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rawcuda.debug.mode.kernels.access_map import UNKNOWN, Zone, ledger_zones
from rawcuda.debug.mode.kernels.device_memory import DeviceAccess, DeviceArray
from rawcuda.debug.mode.ledger import Ledger

# Each table is at least this many times as long as the one above it.
_GROWTH = 4
# Searching one table is fastest, so each launch also pays for merging this many zones.
_ZONES_PER_LAUNCH = 8
MAX_TABLES = 11


class _Table(NamedTuple):
    """One table: the ranges of addresses that it covers, where it starts in the array, and its length."""

    ranges: list[tuple[int, int]]
    offset: int
    length: int


class ZoneTables:
    """The stack of tables, which lie one after another in an array on the device."""

    def __init__(self, device: DeviceAccess, ledger: Ledger) -> None:
        self._ledger, self._changes = ledger, ledger.watch_changes()
        self._array = DeviceArray(device)
        self._stack: list[_Table] = []
        self._credit = 0
        self.version = 0  # This counts the changes to the device's copy.

    def update(self, stream: int) -> list[tuple[int, int]]:
        """Bring the device up to date. Return the address and length of each table, newest first."""
        stack, changes = self._stack, self._changes
        self._credit += _ZONES_PER_LAUNCH
        if changes.ranges or (len(stack) > 1 and self._credit >= stack[-2].length):
            with self._ledger.index_lock:
                changed = changes.ranges.copy()
                changes.ranges.clear()
            try:
                self.version += 1
                self._push(changed, stream)
            except BaseException:
                self._stack, self._changes = [], self._ledger.watch_changes()
                raise
        return [
            (self._array.address + table.offset, table.length) for table in reversed(stack) if table.length
        ]

    def _push(self, changed: set[tuple[int, int]], stream: int) -> None:
        stack, ranges, length = self._stack, _merged(changed), len(changed)
        while stack and (stack[-1].length <= _GROWTH * length + self._credit or len(stack) >= MAX_TABLES):
            older = stack.pop()
            self._credit -= max(min(older.length - _GROWTH * length, self._credit), 0)
            ranges, length = _merged([*ranges, *older.ranges]), length + older.length
        zones = [zone for low, high in ranges for zone in ledger_zones(self._ledger, low, high)]
        if not stack:  # The lowest table has no other to hide.
            zones = [zone for zone in zones if zone.start != UNKNOWN]
        offset = stack[-1].offset + stack[-1].length * 8 * len(Zone._fields) if stack else 0
        self._array.replace_from(offset, pack_zones(zones), stream)
        stack.append(_Table(ranges, offset, len(zones)))


def pack_zones(zones: list[Zone]) -> bytes:
    return np.array(zones, np.uint64).tobytes()


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the same addresses as sorted ranges that do not touch."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        elif low < high:
            merged.append((low, high))
    return merged
