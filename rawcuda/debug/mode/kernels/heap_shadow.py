"""The host's side of the shadow, which records the bytes of the heap that belong to blocks from `malloc`."""

from __future__ import annotations

import ctypes

import numpy as np

from rawcuda import raw
from rawcuda.debug.mode.kernels.bounds import Bounds
from rawcuda.debug.mode.kernels.device_memory import DeviceAccess

# These are as in ptx/check.cu.
_GRANULE, _BEFORE_BLOCK, _AFTER_BLOCK, _FREED = 16, 0x20, 0x40, 0x80


class HeapShadow:
    """A byte on the device for each 16 of the heap. An address has its place modulo `nbytes`."""

    def __init__(self, device: DeviceAccess) -> None:
        self.address = self.nbytes = 0
        self._device = device

    def make_room(self) -> None:
        """Make the shadow large enough. The heap's size can change only before any kernel has used it."""
        self._device.cu.cuCtxGetLimit(limit := ctypes.c_size_t(), raw.CU_LIMIT_MALLOC_HEAP_SIZE)
        if (needed := 2 << (limit.value // _GRANULE).bit_length()) > self.nbytes:
            address = self._device.allocate(needed)
            self._device.clear(address, needed)
            self._device.wait()
            self.address, self.nbytes = address, needed

    def block_near(self, address: int) -> Bounds:
        """Return the live or freed block that a refused address is in or next to."""
        middle = self.nbytes // 2
        shadow = self._device.read(self.address, self.nbytes, np.uint8).astype(np.uint8)
        states = np.roll(shadow, middle - address // _GRANULE % self.nbytes)
        used_bytes = np.where(states & (_BEFORE_BLOCK | _AFTER_BLOCK), 0, states & ~np.uint8(_FREED))
        [used], [unused] = np.nonzero(used_bytes), np.nonzero(used_bytes == 0)
        # An address in the mark before a block belongs to that block, and any other to the one at or below
        # it.
        place = int(np.searchsorted(used, middle, "right")) - (states[middle] != _BEFORE_BLOCK)
        inside = used[np.clip(place, 0, len(used) - 1)] if len(used) else middle
        after = int(np.searchsorted(unused, inside))
        first, end = int(unused[after - 1]) + 1, int(unused[after])
        start = (address // _GRANULE + first - middle) * _GRANULE
        nbytes, label = int(used_bytes[first:end].sum()), "a block from a kernel's malloc"
        return Bounds(start, nbytes, label, was_freed=bool(states[inside] & _FREED))
