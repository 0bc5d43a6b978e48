"""The shadow memory that remembers who accessed each place. It has pages only where a kernel has been."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from rawcuda.cpu.executor.checks.arrays import all_of, distinct
from rawcuda.cpu.memory import Lanes

_PAGE_BITS = 9
_PAGE_BYTES = 1 << _PAGE_BITS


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
        self._used_bytes = self._capacity = _PAGE_BYTES

    def column(self, key: Hashable) -> Lanes:
        """Return a column. The array is replaced when `cells` is next called."""
        if key not in self.columns:
            self.columns[key] = np.zeros(self._capacity // self.cell_bytes, np.int64)
        return self.columns[key]

    def cells(self, offsets: Lanes, nbytes: int) -> Lanes:
        """Return the indices of the cells of aligned accesses at some offsets, one access after the other."""
        if nbytes < self.cell_bytes:
            self.columns = {key: old.repeat(self.cell_bytes // nbytes) for key, old in self.columns.items()}
            self.cell_bytes = nbytes
        pages = offsets >> _PAGE_BITS
        cells = self._pages.take(pages)
        if not all_of(cells):
            self._add_pages(distinct(pages[cells == 0]))
            cells = self._pages.take(pages)
        cells |= offsets & _PAGE_BYTES - 1
        cells >>= self.cell_bytes.bit_length() - 1
        if nbytes == self.cell_bytes:
            return cells
        return (cells[:, None] + np.arange(nbytes // self.cell_bytes)).ravel()

    def forget(self, start: int, nbytes: int) -> None:
        """Forget all accesses to a range, which now belongs to a new object."""
        cells = self.cells(np.arange(start, start + nbytes, self.cell_bytes), self.cell_bytes)
        for column in self.columns.values():
            column[cells] = 0

    def _add_pages(self, pages: Lanes) -> None:
        self._pages[pages] = self._used_bytes + _PAGE_BYTES * np.arange(len(pages))
        self._used_bytes += _PAGE_BYTES * len(pages)
        if self._used_bytes > self._capacity:
            # The system supplies zeros only for the part that is written, so spare capacity costs little.
            self._capacity = min(4 * self._used_bytes, _PAGE_BYTES * (len(self._pages) + 1))
            for key in list(self.columns):
                old = self.columns.pop(key)
                self.column(key)[: len(old)] = old
