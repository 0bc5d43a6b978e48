"""The device memory in which debug mode keeps its own tables. The context must be current for every call."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from rawcuda import raw
from rawcuda.core.extension import poll_until_done

_MIN_ARRAY_BYTES = 1 << 14


class DeviceAccess:
    """Allocates and copies on a stream of its own, so that it never waits for the program's work."""

    def __init__(self, cu: raw.Api) -> None:
        cu.cuStreamCreate(stream := raw.CUstream(), raw.CU_STREAM_NON_BLOCKING)
        self.cu, self.stream = cu, stream.value or 0

    def allocate(self, nbytes: int) -> int:
        self.cu.cuMemAlloc(address := raw.CUdeviceptr(), nbytes)
        return address.value

    def read(self, address: int, count: int, dtype: type[np.generic]) -> NDArray[np.generic]:
        values = np.empty(count, dtype)
        self.cu.cuMemcpyDtoHAsync(values.ctypes.data, address, values.nbytes, self.stream)
        self.wait()
        return values

    def write(self, address: int, data: bytes) -> None:
        self.cu.cuMemcpyHtoDAsync(address, data, len(data), self.stream)
        self.wait()

    def clear(self, address: int, nbytes: int) -> None:
        """Queue the zeroing of some memory. Call `wait` before a kernel uses it."""
        self.cu.cuMemsetD8Async(address, 0, nbytes, self.stream)

    def wait(self) -> None:
        poll_until_done(self.cu, "cuStreamQuery", [self.stream], None)


class DeviceArray:
    """Some bytes on the device, with a copy on the host. It grows, and sends only what has changed."""

    def __init__(self, device: DeviceAccess, address: int = 0, capacity: int = 0) -> None:
        self.address, self._capacity, self._device = address, capacity, device
        self._data = bytearray()

    def __len__(self) -> int:
        return len(self._data)

    def replace_from(self, offset: int, data: bytes, stream: int) -> None:
        """Make `data` the content from `offset` on, for the work that is queued on a stream after this."""
        if self._data[offset:] == data:
            return
        first, self._data[offset:] = offset, b""
        if offset + len(data) > self._capacity:
            # The old memory stays until its context goes, because a free would wait for the whole device. All
            # the old pieces together are smaller than the new one.
            capacity = max(2 * (offset + len(data)), _MIN_ARRAY_BYTES)
            self.address, self._capacity, first = self._device.allocate(capacity), capacity, 0
        if changed := bytes(self._data[first:]) + data:
            self._device.cu.cuMemcpyHtoDAsync(self.address + first, changed, len(changed), stream)
        self._data += data
