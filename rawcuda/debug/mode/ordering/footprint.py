"""The exact bytes that one launch or copy reads, writes or updates atomically."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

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
        # These have a flag for each access of one size that fits in a page. NumPy can index them in bulk.
        self._marks: dict[tuple[int, AccessKind, int], NDArray[np.bool_]] = {}

    def __iter__(self) -> Iterator[tuple[int, AccessKind, int]]:
        """Yield each page's number with a kind of access and its mask."""
        while self._marks:
            (page, kind, nbytes), marks = self._marks.popitem()
            if marks.all():
                self._add(kind, page, _WHOLE_PAGE)
            elif marks.any():
                self.add_bitmap(kind, page, np.packbits(marks.repeat(nbytes), bitorder="little").tobytes())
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
        is_single = len(addresses) == 1
        if (
            PAGE_BYTES % nbytes
            or int(addresses[0] if is_single else np.bitwise_or.reduce(addresses)) % nbytes
        ):
            for address in np.unique(addresses).tolist():
                self.add_range(kind, address, nbytes)
            return
        places, per_page = (addresses >> nbytes.bit_length() - 1).view(np.int64), PAGE_BYTES // nbytes
        first, last = (
            int(at) // per_page for at in ((places[0],) * 2 if is_single else (places.min(), places.max()))
        )
        if first == last:
            self._marks_of(first, kind, nbytes)[places - first * per_page] = True
            return
        pages: Sequence[int] = range(first, last + 1)
        if len(pages) * per_page <= 64 * len(places):
            places -= first * per_page
        else:  # The accesses are scattered, so the pages between them are left out.
            numbers, rows = np.unique(places // per_page, return_inverse=True)
            pages, places = numbers.tolist(), rows * per_page + places % per_page
        marks = np.zeros((len(pages), per_page), bool)
        marks.ravel()[places] = True
        for page, row in zip(pages, marks, strict=True):
            self._marks_of(page, kind, nbytes)[:] |= row

    def _marks_of(self, page: int, kind: AccessKind, nbytes: int) -> NDArray[np.bool_]:
        if (page, kind, nbytes) not in self._marks:
            self._marks[page, kind, nbytes] = np.zeros(PAGE_BYTES // nbytes, bool)
        return self._marks[page, kind, nbytes]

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
