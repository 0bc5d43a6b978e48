"""The exact bytes that one launch or copy reads, writes or updates atomically."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from rawcuda.debug.extents import Extent
from rawcuda.raw.kernel_checks import AccessKind

# This is as in ptx/check.cu.
PAGE_BYTES = 1 << 15
_WHOLE_PAGE = (1 << PAGE_BYTES) - 1


class Footprint:
    """For each page and kind of access, a mask: an int with one bit for each byte of the page."""

    def __init__(self) -> None:
        self._masks: dict[tuple[int, AccessKind], int] = {}
        self._marks: dict[tuple[int, AccessKind], NDArray[np.bool_]] = {}  # NumPy can index these in bulk.

    def __iter__(self) -> Iterator[tuple[int, AccessKind, int]]:
        """Yield each page's number with a kind of access and its mask."""
        while self._marks:
            (page, kind), marks = self._marks.popitem()
            self.add_bitmap(kind, page, np.packbits(marks, bitorder="little").tobytes())
        return ((page, kind, mask) for (page, kind), mask in sorted(self._masks.items()))

    def add_bitmap(self, kind: AccessKind, page: int, bitmap: bytes) -> None:
        self._add(kind, page, int.from_bytes(bitmap, "little"))

    def add_range(self, kind: AccessKind, address: int, nbytes: int) -> None:
        for page, mask in page_masks(address, nbytes):
            self._add(kind, page, mask)

    def add_extent(self, extent: Extent) -> None:
        """Add one end of a copy, or a fill. The gaps between its rows are left out."""
        kind, width, axes = (
            AccessKind.WRITE if extent.is_destination else AccessKind.READ,
            extent.width,
            [*extent.axes],
        )
        while axes and axes[-1][1] == width:
            width *= axes.pop()[0]
        for offsets in itertools.product(
            *([index * stride for index in range(length)] for length, stride in axes)
        ):
            self.add_range(kind, extent.address + sum(offsets), width)

    def add_accesses(self, kind: AccessKind, addresses: NDArray[np.uint64], nbytes: int) -> None:
        """Add the accesses that many threads make with one instruction."""
        if not len(addresses):
            return
        if PAGE_BYTES % nbytes or (addresses % np.uint64(nbytes)).any():
            for address in np.unique(addresses).tolist():
                self.add_range(kind, address, nbytes)
            return
        pages, offsets = np.divmod(np.sort(addresses, kind="stable"), np.uint64(PAGE_BYTES))
        cuts = [0, *(np.flatnonzero(np.diff(pages)) + 1).tolist(), len(pages)]
        for first, last in itertools.pairwise(cuts):
            if (key := (int(pages[first]), kind)) not in self._marks:
                self._marks[key] = np.zeros(PAGE_BYTES, bool)
            self._marks[key].reshape(-1, nbytes)[offsets[first:last] // np.uint64(nbytes)] = True

    def _add(self, kind: AccessKind, page: int, mask: int) -> None:
        mask |= self._masks.get((page, kind), 0)
        self._masks[page, kind] = (
            _WHOLE_PAGE if mask == _WHOLE_PAGE else mask
        )  # Whole pages share one object.


def page_masks(address: int, nbytes: int) -> Iterator[tuple[int, int]]:
    """Yield the number and the mask of each page that a range touches."""
    for page in range(address // PAGE_BYTES, -(-(address + nbytes) // PAGE_BYTES)):
        first, end = (
            max(address - page * PAGE_BYTES, 0),
            min(address + nbytes - page * PAGE_BYTES, PAGE_BYTES),
        )
        yield page, _WHOLE_PAGE if end - first == PAGE_BYTES else (1 << end) - (1 << first)
