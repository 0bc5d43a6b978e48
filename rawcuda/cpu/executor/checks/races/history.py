"""The shadow memory that remembers who accessed each place. It has pages only where a kernel has been."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from rawcuda.cpu.executor.checks.arrays import all_of, distinct, extremes_of
from rawcuda.cpu.memory import Lanes

_PAGE_BITS = 9
_PAGE_BYTES = 1 << _PAGE_BITS
# A store of up to this size is shadowed as a whole, which spares the page table.
_MAX_UNPAGED_BYTES = 1 << 14


class History:
    """The shadow of one store: several *columns*, each of which has an integer for every cell.

    A cell is as many bytes as the smallest access so far. A column is made, as zeros, when first asked for.
    """

    def __init__(self, nbytes: int, number: int) -> None:
        self.number = number
        self.cell_bytes = 32
        self.columns: dict[Hashable, Lanes] = {}
        # This has the offset of each page of the store among the pages that are in use, or 0 if it has none.
        self._pages = np.zeros(-(-nbytes // _PAGE_BYTES), np.int64)
        self._is_paged = nbytes > _MAX_UNPAGED_BYTES
        self._used_bytes = self._capacity = _PAGE_BYTES * (1 if self._is_paged else len(self._pages))

    def column(self, key: Hashable) -> Lanes:
        """Return a column. The array is replaced when `cells` is next called."""
        if key not in self.columns:
            self.columns[key] = np.zeros(self._capacity // self.cell_bytes, np.int64)
        return self.columns[key]

    def cells(self, index: Lanes, start: int, size: int, nbytes: int) -> Lanes:
        """Return the cells of aligned accesses of `nbytes`, one access after the other.

        Each access begins at `start + index`, counted in elements of `size` bytes.
        """
        if nbytes < self.cell_bytes:
            self.columns = {key: old.repeat(self.cell_bytes // nbytes) for key, old in self.columns.items()}
            self.cell_bytes = nbytes
        shift = self._shift_if_linear(index, start, size, nbytes) if self._is_paged else 0
        if shift is None:
            offsets = (index + start) * size
            pages = offsets >> _PAGE_BITS
            if not all_of(cells := self._pages.take(pages)):
                self._add_pages(distinct(pages[cells == 0]))
                cells = self._pages.take(pages)
            cells |= offsets & _PAGE_BYTES - 1
            cells //= self.cell_bytes
        else:
            cells = index + (start + shift // size)
            if size != self.cell_bytes:
                cells = cells * size // self.cell_bytes
        if nbytes == self.cell_bytes:
            return cells
        return (cells[:, None] + np.arange(nbytes // self.cell_bytes)).ravel()

    def forget(self, start: int, nbytes: int) -> None:
        """Forget all accesses to a range, which now belongs to a new object."""
        cells = self.cells(np.arange(0, nbytes, self.cell_bytes), start, 1, self.cell_bytes)
        for column in self.columns.values():
            column[cells] = 0

    def _shift_if_linear(self, index: Lanes, start: int, size: int, nbytes: int) -> int | None:
        """If some accesses are dense and their pages are consecutive, return how far those are shifted."""
        if not len(index):
            return 0
        lowest, highest = extremes_of(index)
        first, last = (lowest + start) * size >> _PAGE_BITS, (highest + start) * size >> _PAGE_BITS
        if (last - first) * _PAGE_BYTES > 4 * len(index) * nbytes:
            return None
        if first == last and (page := self._pages.item(first)):
            return page - first * _PAGE_BYTES
        pages = self._pages[first : last + 1]
        if not all_of(pages):
            self._add_pages(first + np.flatnonzero(pages == 0))
        if all_of(pages[1:] - pages[:-1] == _PAGE_BYTES):
            return int(pages[0]) - first * _PAGE_BYTES
        return None

    def _add_pages(self, pages: Lanes) -> None:
        self._pages[pages] = self._used_bytes + _PAGE_BYTES * np.arange(len(pages))
        self._used_bytes += _PAGE_BYTES * len(pages)
        if self._used_bytes > self._capacity:
            # The system supplies zeros only for the part that is written, so spare capacity costs little.
            self._capacity = min(4 * self._used_bytes, _PAGE_BYTES * (len(self._pages) + 1))
            for key in list(self.columns):
                old = self.columns.pop(key)
                self.column(key)[: len(old)] = old
