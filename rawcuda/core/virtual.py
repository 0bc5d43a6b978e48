"""Virtual memory: memory and addresses, made apart and then joined. Neither belongs to a context."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_size_t

from rawcuda import raw
from rawcuda.core.device import Device
from rawcuda.errors import AddressError, DriverError

_DESCRIPTOR = raw.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_SPARE_TRIES = 16


def granularity(device: Device, *, shareable: bool = False) -> int:
    """What sizes and addresses must be multiples of."""
    feature = raw.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    if shareable:
        feature = raw.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
    if not device._attribute(feature):
        what = "share memory by file descriptor" if shareable else "map virtual memory"
        raise DriverError(f"{device.name} cannot {what} with this driver")
    minimum = raw.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    device._cu.cuMemGetAllocationGranularity(found := c_size_t(), _properties(device, shareable), minimum)
    return found.value


def create(device: Device, nbytes: int, *, shareable: bool = False) -> int:
    """A handle of new physical memory."""
    device._cu.cuMemCreate(
        handle := raw.CUmemGenericAllocationHandle(), nbytes, _properties(device, shareable), 0
    )
    return handle.value


def to_descriptor(device: Device, handle: int) -> int:
    device._cu.cuMemExportToShareableHandle(byref(descriptor := c_int()), handle, _DESCRIPTOR, 0)
    return descriptor.value


def from_descriptor(device: Device, descriptor: int) -> int:
    device._cu.cuMemImportFromShareableHandle(
        handle := raw.CUmemGenericAllocationHandle(), descriptor, _DESCRIPTOR
    )
    return handle.value


@contextmanager
def released(device: Device, handle: int) -> Iterator[int]:
    """After the block, only mappings and descriptors keep the memory."""
    try:
        yield handle
    finally:
        device._cu.unchecked.cuMemRelease(handle)


class Mapping:
    """Physical memory at the start of a reservation. Nothing else can be in the rest of that."""

    def __init__(
        self,
        device: Device,
        handle: int,
        nbytes: int,
        reserved_bytes: int,
        *,
        at: int = 0,
        read_only: bool = False,
    ) -> None:
        self._cu = cu = device._cu
        self.address, self.nbytes, self.read_only = _reserve(device, reserved_bytes, at), nbytes, read_only
        self._reservation = self.address, reserved_bytes
        with ExitStack() as undo:
            undo.callback(cu.unchecked.cuMemAddressFree, *self._reservation)
            cu.cuMemMap(self.address, nbytes, 0, handle, 0)
            undo.callback(cu.unchecked.cuMemUnmap, self.address, nbytes)
            self.open_to(device)
            undo.pop_all()

    def open_to(self, device: Device) -> None:
        flags = (
            raw.CU_MEM_ACCESS_FLAGS_PROT_READ if self.read_only else raw.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        )
        self._cu.cuMemSetAccess(self.address, self.nbytes, raw.CUmemAccessDesc(location_of(device), flags), 1)

    def unmap(self) -> None:
        """Give up the memory, but not yet its addresses."""
        nbytes, self.nbytes = self.nbytes, 0
        if nbytes:
            self._cu.cuMemUnmap(self.address, nbytes)

    def close(self) -> None:
        self.unmap()
        self._cu.cuMemAddressFree(*self._reservation)


def _reserve(device: Device, nbytes: int, at: int) -> int:
    """To the driver `at` is a hint. Driver 580 first uses any hole that it has, so those are plugged."""
    cu = device._cu
    with ExitStack() as plugs:
        for _ in range(device.total_bytes // nbytes + _SPARE_TRIES):
            cu.cuMemAddressReserve(start := raw.CUdeviceptr(), nbytes, 0, at, 0)
            if at in (0, start.value):
                return start.value
            plugs.callback(cu.unchecked.cuMemAddressFree, start.value, nbytes)
    raise AddressError(f"something else in this process has addresses in {at:#x} to {at + nbytes:#x}")


def location_of(device: Device) -> raw.CUmemLocation:
    return raw.CUmemLocation(raw.CU_MEM_LOCATION_TYPE_DEVICE, device.handle)


def _properties(device: Device, shareable: bool) -> raw.CUmemAllocationProp:
    return raw.CUmemAllocationProp(
        type=raw.CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes=_DESCRIPTOR if shareable else raw.CU_MEM_HANDLE_TYPE_NONE,
        location=location_of(device),
    )
