"""Virtual memory management: physical memory and addresses are made separately, and then mapped together.

Neither belongs to a context.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_size_t

from rawcuda import raw
from rawcuda.core.device import Device, api_of, attribute_of
from rawcuda.errors import AddressError, DriverError

_DESCRIPTOR = raw.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_SPARE_TRIES = 16


def granularity(device: Device, *, shareable: bool = False) -> int:
    """Return the number of bytes of which sizes and addresses must be multiples."""
    feature = raw.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    if shareable:
        feature = raw.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
    if not attribute_of(device, feature):
        what = "share memory by file descriptor" if shareable else "map virtual memory"
        raise DriverError(f"{device.name} cannot {what} with this driver")
    minimum = raw.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    api_of(device).cuMemGetAllocationGranularity(
        found := c_size_t(), properties_for(device, shareable=shareable), minimum
    )
    return found.value


def create(device: Device, nbytes: int, *, shareable: bool = False) -> int:
    """Allocate physical memory, and return its handle."""
    api_of(device).cuMemCreate(
        handle := raw.CUmemGenericAllocationHandle(), nbytes, properties_for(device, shareable=shareable), 0
    )
    return handle.value


def to_descriptor(device: Device, handle: int) -> int:
    api_of(device).cuMemExportToShareableHandle(byref(descriptor := c_int()), handle, _DESCRIPTOR, 0)
    return descriptor.value


def from_descriptor(device: Device, descriptor: int) -> int:
    api_of(device).cuMemImportFromShareableHandle(
        handle := raw.CUmemGenericAllocationHandle(), descriptor, _DESCRIPTOR
    )
    return handle.value


@contextmanager
def released(device: Device, handle: int) -> Iterator[int]:
    """Release a handle after the `with` block.

    From then on, only mappings and descriptors keep the memory.
    """
    try:
        yield handle
    finally:
        api_of(device).unchecked.cuMemRelease(handle)


class Mapping:
    """Physical memory that is mapped at the start of its own range of reserved addresses."""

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
        self._cu = cu = api_of(device)
        self.address, self.nbytes, self.read_only = (
            reserve_addresses(device, reserved_bytes, at),
            nbytes,
            read_only,
        )
        self._reservation = self.address, reserved_bytes
        with ExitStack() as undo:
            undo.callback(cu.unchecked.cuMemAddressFree, *self._reservation)
            cu.cuMemMap(self.address, nbytes, 0, handle, 0)
            undo.callback(cu.unchecked.cuMemUnmap, self.address, nbytes)
            self.grant_access(device)
            undo.pop_all()

    def grant_access(self, device: Device) -> None:
        self._cu.cuMemSetAccess(self.address, self.nbytes, grant_for(device, read_only=self.read_only), 1)

    def unmap(self) -> None:
        """Unmap the memory, but keep its addresses reserved."""
        nbytes, self.nbytes = self.nbytes, 0
        if nbytes:
            try:
                self._cu.cuMemUnmap(self.address, nbytes)
            except BaseException:  # Ctrl-C may have come before the call. The addresses are still ours.
                self._cu.unchecked.cuMemUnmap(self.address, nbytes)
                raise

    def close(self) -> None:
        self.unmap()
        self._cu.cuMemAddressFree(*self._reservation)


def reserve_addresses(device: Device, nbytes: int, at: int) -> int:
    """Reserve addresses that start exactly at `at`, or anywhere if that is 0.

    To the driver `at` is only a hint. Driver 580 first uses any hole that it has, so this fills those for a
    moment.
    """
    cu = api_of(device)
    with ExitStack() as fillers:
        for _ in range(device.total_bytes // nbytes + _SPARE_TRIES):
            cu.cuMemAddressReserve(start := raw.CUdeviceptr(), nbytes, 0, at, 0)
            if at in (0, start.value):
                return start.value
            fillers.callback(cu.unchecked.cuMemAddressFree, start.value, nbytes)
    raise AddressError(f"something else in this process has addresses in {at:#x} to {at + nbytes:#x}")


def location_of(device: Device) -> raw.CUmemLocation:
    return raw.CUmemLocation(raw.CU_MEM_LOCATION_TYPE_DEVICE, device.handle)


def grant_for(device: Device, *, read_only: bool = False) -> raw.CUmemAccessDesc:
    """Return what cuMemSetAccess needs to let a device use mapped memory."""
    flags = raw.CU_MEM_ACCESS_FLAGS_PROT_READ if read_only else raw.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return raw.CUmemAccessDesc(location_of(device), flags)


def properties_for(device: Device, *, shareable: bool = False) -> raw.CUmemAllocationProp:
    """Return what cuMemCreate needs to know about memory on a device."""
    return raw.CUmemAllocationProp(
        type=raw.CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes=_DESCRIPTOR if shareable else raw.CU_MEM_HANDLE_TYPE_NONE,
        location=location_of(device),
    )
