"""The memory behind `malloc` in kernels."""

from __future__ import annotations

import bisect

from rawcuda.cpu.memory import POISON, AddressSpace, Region, Store


class Heap:
    """Each block is a region with addresses of its own, so it is checked like any allocation."""

    def __init__(self, space: AddressSpace, device: int, nbytes: int, owner: object) -> None:
        self._space = space
        self._device = device
        self._owner = owner
        self._store = Store.poisoned(nbytes)
        self._holes = [(0, nbytes)]  # the start and end of each, in order

    def allocate(self, nbytes: int) -> int:
        """The new block's address, or 0 if there is no room."""
        room = _room_for(nbytes)
        for place, (start, end) in enumerate(self._holes):
            if end - start >= room:
                self._holes[place : place + 1] = [(start + room, end)] if end - start > room else []
                address = self._space.reserve(nbytes, gap=512)
                label = "a block from a kernel's malloc"
                self._space.add(
                    Region(address, nbytes, label, "heap", self._store, start, self._device, self._owner)
                )
                return address
        return 0

    def free(self, address: int) -> bool:
        """False if no block starts there."""
        block = self._space.find(address, 0)
        if block is None or block.store is not self._store or block.start != address:
            return False
        start, end = block.offset, block.offset + _room_for(block.nbytes)
        self._store.bytes[start:end] = POISON
        self._space.remove(block)
        place = bisect.bisect(self._holes, (start, end))
        if place < len(self._holes) and self._holes[place][0] == end:
            end = self._holes.pop(place)[1]
        if place and self._holes[place - 1][1] == start:
            place -= 1
            start = self._holes.pop(place)[0]
        self._holes.insert(place, (start, end))
        return True


def _room_for(nbytes: int) -> int:
    return max(nbytes + -nbytes % 16, 16)
