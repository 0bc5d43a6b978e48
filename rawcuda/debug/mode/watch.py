"""The host's side of ptx/check.cu: the ranges that kernels check against, and what they report."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.core.extension import poll_until_done

PASSED = 4

_HEADER = struct.Struct(f"64x{2 * PASSED}Q6Q2QQ")
_COUNTS_AT = _HEADER.size - 24
_WITNESS = struct.Struct("2Q6I")


class Range(NamedTuple):
    """An access that begins in [low, high) must lie between `start` and the end for its kind."""

    low: int
    high: int
    start: int
    read_end: int
    write_end: int


class Witness(NamedTuple):
    """The first access that was refused, or that was let through unchecked."""

    address: int
    site: int
    block: tuple[int, ...]
    thread: tuple[int, ...]


class Watch:
    """One for each context, which must be current. It has a stream of its own, so it waits for nobody."""

    def __init__(self, cu: raw.Api) -> None:
        self._cu = cu
        cu.cuStreamCreate(stream := raw.CUstream(), raw.CU_STREAM_NON_BLOCKING)
        cu.cuMemAlloc(header := raw.CUdeviceptr(), _HEADER.size)
        cu.cuMemHostAlloc(witnesses := ctypes.c_void_p(), 2 * _WITNESS.size, raw.CU_MEMHOSTALLOC_DEVICEMAP)
        self._stream, self.address, self._witnesses = stream, header.value, witnesses.value or 0
        self._tables = [_Table(self) for _ in range(3)]
        self.version = -1  # of the ledger that the first table has
        self.arm([], [[], [], []])

    def arm(self, passed: Sequence[range], tables: Sequence[Sequence[Range] | None]) -> None:
        """Each table is sorted and has no overlaps. None leaves one as it is."""
        for table, ranges in zip(self._tables, tables, strict=True):
            if ranges is not None:
                table.fill(ranges)
        bounds = [end for span in [*passed, *[range(0)] * PASSED][:PASSED] for end in (span.start, span.stop)]
        places = [number for table in self._tables for number in (table.address, len(table.ranges))]
        ctypes.memset(self._witnesses, 0, 2 * _WITNESS.size)
        self.send(self.address, _HEADER.pack(*bounds, *places, 0, 0, self._witnesses))

    def witnesses(self) -> list[Witness | None]:
        """The first refused access and the first unchecked one. This works even after a fault."""
        found = _WITNESS.iter_unpack(ctypes.string_at(self._witnesses, 2 * _WITNESS.size))
        return [
            Witness(address, site, (*at[:3],), (*at[3:],)) if site else None for address, site, *at in found
        ]

    def counts(self) -> tuple[int, ...]:
        """How many were refused, and how many were unchecked."""
        counts = (ctypes.c_uint64 * 2)()
        self._wait_for(
            lambda: self._cu.cuMemcpyDtoHAsync(counts, self.address + _COUNTS_AT, 16, self._stream)
        )
        return tuple(counts)

    def send(self, address: int, data: bytes) -> None:
        self._wait_for(lambda: self._cu.cuMemcpyHtoDAsync(address, data, len(data), self._stream))

    def _wait_for(self, copy: Callable[[], None]) -> None:
        copy()
        poll_until_done(self._cu, "cuStreamQuery", [self._stream], None)


class _Table:
    def __init__(self, watch: Watch) -> None:
        self.address, self._capacity, self._watch = 0, 0, watch
        self.ranges: Sequence[Range] = []

    def fill(self, ranges: Sequence[Range]) -> None:
        if ranges == self.ranges:
            return
        data = np.array(ranges, np.uint64).tobytes()
        if len(data) > self._capacity:
            # The old one is left until the context goes: a free may wait for the device. They sum to less.
            self._watch._cu.cuMemAlloc(address := raw.CUdeviceptr(), capacity := max(2 * len(data), 1 << 16))
            self.address, self._capacity = address.value, capacity
        if data:
            self._watch.send(self.address, data)
        self.ranges = ranges
