"""Notices that the host has changed pinned memory while a copy of it was still queued."""

from __future__ import annotations

import ctypes
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rawcuda import raw
from rawcuda.core.extension import memory_kind
from rawcuda.debug.extents import Extent
from rawcuda.debug.mode.ordering.history import Operation
from rawcuda.debug.mode.ordering.timelines import Timeline
from rawcuda.spans import OverlappingSpans, Span


@dataclass(eq=False)
class PinnedCopy(Span):
    """The pinned end of a copy, and the checksum that the memory had when the copy was really done."""

    extent: Extent
    operation: Operation
    checksum: int


class PinnedCopies:
    """The copies to and from pinned memory that the host has not waited for.

    Debug mode lets each one finish at once. To the program it is still queued, so until the program waits for
    it, the memory must stay as it is.
    """

    def __init__(self, cu: raw.Api) -> None:
        self._cu = cu
        self._by_address = OverlappingSpans[PinnedCopy]()
        self._by_stream = defaultdict[Timeline, dict[PinnedCopy, None]](dict)

    def add(self, extent: Extent, operation: Operation) -> None:
        for older in self.overlapping(extent.address, extent.nbytes):
            if older.extent == extent and older.operation.timeline is operation.timeline:
                self.discard([older])
        copy = PinnedCopy(extent.address, extent.nbytes, "", extent, operation, _checksum(extent))
        self._by_address.add(copy)
        self._by_stream[operation.timeline][copy] = None

    def overlapping(self, address: int, nbytes: int) -> list[PinnedCopy]:
        return list(self._by_address.overlapping(address, nbytes))

    def all(self) -> list[PinnedCopy]:
        return [copy for copies in self._by_stream.values() for copy in copies]

    def finished(self, timeline: Timeline) -> list[PinnedCopy]:
        """Return the copies of a stream that the host has now waited for."""
        found = []
        for copy in self._by_stream.get(timeline, ()):
            if copy.operation.number > timeline.finished:
                break
            found.append(copy)
        return found

    def has_changed(self, copy: PinnedCopy) -> bool:
        # Another library may have freed its pinned memory, which can then no longer be read.
        return memory_kind(self._cu, copy.start) == "pinned" and _checksum(copy.extent) != copy.checksum

    def discard(self, copies: Iterable[PinnedCopy]) -> None:
        for copy in copies:
            self._by_address.discard(copy)
            (of_stream := self._by_stream[copy.operation.timeline]).pop(copy, None)
            if not of_stream:
                del self._by_stream[copy.operation.timeline]


def _checksum(extent: Extent) -> int:
    memory = memoryview((ctypes.c_char * extent.nbytes).from_address(extent.address))
    shape, strides = zip(*extent.axes, (extent.width, 1), strict=True)
    return zlib.crc32(np.ascontiguousarray(np.ndarray(shape, np.uint8, memory, strides=strides)).data)
