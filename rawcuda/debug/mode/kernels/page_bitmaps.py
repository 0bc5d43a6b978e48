"""The host's side of the bitmaps in which rewritten kernels mark the bytes that they use."""

from __future__ import annotations

import warnings

import numpy as np

from rawcuda.debug.mode.kernels.device_memory import DeviceAccess
from rawcuda.debug.mode.ordering.footprint import PAGE_BYTES, Footprint
from rawcuda.errors import OutOfMemoryError, UncheckedWarning
from rawcuda.raw.kernel_checks import AccessKind
from rawcuda.user_code import stack_level_of_user

_BITMAP_BYTES = PAGE_BYTES // 8
_MIN_BITMAPS, _MAX_BITMAPS = 1 << 10, 1 << 19
# Each page may be both read and written, and the hash table should stay half empty.
_BITMAPS_PER_PAGE = 4
# Used bitmaps that are closer together than this are fetched in one copy.
_MAX_SKIPPED_BITMAPS = 16


class PageBitmaps:
    """A hash table on the device with a bitmap for each page and kind of access, emptied after each run."""

    def __init__(self, device: DeviceAccess) -> None:
        self.keys = self.bitmaps = self.capacity = 0
        self._device, self._wanted = device, _MIN_BITMAPS

    def make_room(self, nbytes: int) -> None:
        """Prepare for a run that may use `nbytes` of memory. If the device is full, keep the present size."""
        wanted = max(self._wanted, 1 << (nbytes // PAGE_BYTES * _BITMAPS_PER_PAGE).bit_length())
        if (capacity := min(wanted, _MAX_BITMAPS)) > self.capacity:
            try:
                keys = self._device.allocate(capacity * (8 + _BITMAP_BYTES))
            except OutOfMemoryError:
                return
            self._device.clear(keys, capacity * (8 + _BITMAP_BYTES))
            self._device.wait()
            self.keys, self.bitmaps, self.capacity = keys, keys + 8 * capacity, capacity

    def move_to(self, footprint: Footprint | None, has_overflowed: bool) -> None:
        """Add what a run has marked to its footprint, and empty the table."""
        device = self._device
        keys = device.read(self.keys, self.capacity, np.uint64)
        [used] = np.nonzero(keys)
        for slots in (
            np.split(used, np.flatnonzero(np.diff(used) > _MAX_SKIPPED_BITMAPS) + 1) if len(used) else ()
        ):
            first, nbytes = int(slots[0]), int(slots[-1] - slots[0] + 1) * _BITMAP_BYTES
            address = self.bitmaps + first * _BITMAP_BYTES
            if footprint is not None:
                bitmaps = device.read(address, nbytes, np.uint8).reshape(-1, _BITMAP_BYTES)
                for slot, key in zip(slots.tolist(), keys[slots].tolist(), strict=True):
                    footprint.add_bitmap(AccessKind(key & 3), key >> 2, bitmaps[slot - first].tobytes())
            device.clear(address, nbytes)
        if len(used):
            device.clear(self.keys, 8 * self.capacity)
            device.wait()
        if has_overflowed:
            self._wanted = 4 * self.capacity
            message = (
                "a launch used more memory than debug mode could record, so a race with it may go unnoticed"
            )
            warnings.warn(message, UncheckedWarning, stacklevel=stack_level_of_user())
