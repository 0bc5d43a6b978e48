"""The arithmetic of cutting a pool's segments into blocks, and of merging those again."""

from __future__ import annotations

import bisect

_MIN_SHIFT = 9  # The smallest block has 512 bytes.
_CLASS_BITS = (
    4  # There are 16 classes for each doubling, so a class is at most 6.25% larger than the one below.
)


def size_class(nbytes: int) -> int:
    """Return the number of the smallest class whose blocks have at least this size."""
    last = nbytes - 1 if nbytes else 0
    shift = last.bit_length() - _CLASS_BITS - 1
    if shift <= _MIN_SHIFT:
        return last >> _MIN_SHIFT
    return (shift - _MIN_SHIFT << _CLASS_BITS) + (last >> shift)


def class_bytes(number: int) -> int:
    """Return the size of the blocks of a class."""
    doublings = max((number >> _CLASS_BITS) - 1, 0)
    return number + 1 - (doublings << _CLASS_BITS) << _MIN_SHIFT + doublings


class Heap:
    """The free ranges of some segments of memory. It gives out the smallest range that fits.

    Two segments are never merged, even if they are neighbours, because they are separate allocations.
    """

    def __init__(self) -> None:
        self.total_bytes = self.free_bytes = 0
        self.segments: dict[int, int] = {}  # This maps each segment's start to its size.
        self._empty: dict[int, int] = {}  # These segments are wholly free.
        self._by_size: list[tuple[int, int]] = []  # This has the size and start of each free range, sorted.
        self._size_from: dict[int, int] = {}
        self._size_up_to: dict[int, int] = {}

    def add_segment(self, start: int, nbytes: int, taken_bytes: int) -> None:
        """Add a segment, of which the first `taken_bytes` are already in use."""
        self.segments[start] = nbytes
        self.total_bytes += nbytes
        if taken_bytes < nbytes:
            self._insert(start + taken_bytes, nbytes - taken_bytes)

    def pop_empty_segment(self) -> tuple[int, int] | None:
        """Remove a segment of which nothing is in use, and return its start and size."""
        if not self._empty:
            return None
        start, nbytes = self._empty.popitem()
        self._remove(start, nbytes)
        self.total_bytes -= self.segments.pop(start)
        return start, nbytes

    def take(self, nbytes: int) -> int | None:
        """Return the start of a range of this size, or None if no free range is large enough."""
        place = bisect.bisect_left(self._by_size, (nbytes,))
        if place == len(self._by_size):
            return None
        found_bytes, start = self._by_size[place]
        self._remove(start, found_bytes)
        if found_bytes > nbytes:
            self._insert(start + nbytes, found_bytes - nbytes)
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        """Free a range that was taken, or the end of one."""
        end = start + nbytes
        if start not in self.segments and (before := self._size_up_to.get(start)):
            start -= before
            self._remove(start, before)
        if end not in self.segments and (after := self._size_from.get(end)):
            self._remove(end, after)
            end += after
        self._insert(start, end - start)

    def recover(self, taken: dict[int, int]) -> None:
        """Free what Ctrl-C has left neither free nor taken. `taken` has each range's start and size."""
        known = taken | self._size_from
        boundaries = sorted({*known, *(start + nbytes for start, nbytes in self.segments.items())})
        for start, nbytes in self.segments.items():
            end = start + nbytes
            while start < end:
                if start not in known:
                    known[start] = boundaries[bisect.bisect_right(boundaries, start)] - start
                    self.give_back(start, known[start])
                start += known[start]

    # These two make their calls first. Ctrl-C can then lose a range, but cannot leave the tables at odds.

    def _insert(self, start: int, nbytes: int) -> None:
        place = bisect.bisect_left(self._by_size, (nbytes, start))
        if self.segments.get(start) == nbytes:
            self._empty[start] = nbytes
        self._by_size[place:place] = [(nbytes, start)]
        self._size_from[start] = self._size_up_to[start + nbytes] = nbytes
        self.free_bytes += nbytes

    def _remove(self, start: int, nbytes: int) -> None:
        place = bisect.bisect_left(self._by_size, (nbytes, start))
        self._empty.pop(start, None)
        del self._by_size[place], self._size_from[start], self._size_up_to[start + nbytes]
        self.free_bytes -= nbytes
