"""The memory behind `malloc` in kernels."""

from __future__ import annotations

import bisect

from rawcuda.cpu.memory import POISON, AddressSpace, Region, Store


class Heap:
    """A context's device heap. Each block is a separate region, so it is checked like any allocation."""

    def __init__(self, space: AddressSpace, device: int, nbytes: int, owner: object) -> None:
        self._space = space
        self._device = device
        self._owner = owner
        self._store = Store.poisoned(nbytes)
        self._free_ranges = [(0, nbytes)]  # These are (start, end) pairs, in order.

    def allocate(self, nbytes: int) -> int:
        """Return the address of a new block, or 0 if there is no room."""
        size = _padded_size(nbytes)
        for index, (start, end) in enumerate(self._free_ranges):
            if end - start >= size:
                self._free_ranges[index : index + 1] = [(start + size, end)] if end - start > size else []
                address = self._space.reserve(nbytes, gap=512)
                label = "a block from a kernel's malloc"
                self._space.add(
                    Region(address, nbytes, label, "heap", self._store, start, self._device, self._owner)
                )
                return address
        return 0

    def free(self, address: int) -> bool:
        """Free a block. Return False if none starts at the address."""
        block = self._space.find(address, 0)
        if block is None or block.store is not self._store or block.start != address:
            return False
        start, end = block.offset, block.offset + _padded_size(block.nbytes)
        self._store.bytes[start:end] = POISON
        self._space.remove(block)
        index = bisect.bisect(self._free_ranges, (start, end))
        if index < len(self._free_ranges) and self._free_ranges[index][0] == end:
            end = self._free_ranges.pop(index)[1]
        if index and self._free_ranges[index - 1][1] == start:
            index -= 1
            start = self._free_ranges.pop(index)[0]
        self._free_ranges.insert(index, (start, end))
        return True


def _padded_size(nbytes: int) -> int:
    return max(nbytes + -nbytes % 16, 16)
