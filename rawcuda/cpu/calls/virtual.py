"""The virtual memory functions. Their memory belongs to no context, so none needs to be current."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rawcuda import raw
from rawcuda.cpu.calls.table import Out, call, put
from rawcuda.cpu.memory import HINTED_ADDRESSES, Lanes, Region, Store
from rawcuda.cpu.physical import GRANULARITY, PhysicalMemory, reserve_host_addresses, unmap
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System

_DESCRIPTOR = raw.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
# NVIDIA's driver ignores the address that a smaller reservation asks for.
_MIN_HINTED_BYTES = 64 << 20


@call()
def cuMemGetAllocationGranularity(system: System, granularity: Out, properties: Out, _option: int) -> None:
    _device_of(system, properties)
    put(granularity, GRANULARITY)


@call()
def cuMemAddressReserve(
    system: System, address: Out, nbytes: int, alignment: int, hint: int, flags: int
) -> None:
    require(address and nbytes and not flags and not alignment & (alignment - 1))
    require(
        nbytes % GRANULARITY == hint % GRANULARITY == 0,
        f"the size and the address must be multiples of {GRANULARITY}",
    )
    alignment = max(alignment, GRANULARITY)
    is_free = hint in HINTED_ADDRESSES and hint + nbytes in HINTED_ADDRESSES and hint % alignment == 0
    if nbytes < _MIN_HINTED_BYTES or not is_free or system.reservations.overlapping(hint, nbytes):
        hint = system.space.reserve(nbytes, alignment=alignment)
    put(address, system.reservations.add(Region(hint, nbytes, "a reservation", "device")).start)


@call()
def cuMemAddressFree(system: System, address: int, nbytes: int) -> None:
    reservation = system.reservations.find(address)
    require(
        reservation and (reservation.start, reservation.nbytes) == (address, nbytes),
        "the address and size must be those of one whole reservation",
    )
    require(
        not system.space.overlapping(address, nbytes),
        "memory is still mapped in the reservation; call cuMemUnmap first",
    )
    assert reservation
    system.reservations.remove(reservation)


@call()
def cuMemCreate(system: System, handle: Out, nbytes: int, properties: Out, flags: int) -> None:
    device = _device_of(system, properties)
    require(
        handle and nbytes and nbytes % GRANULARITY == 0 and not flags,
        f"the size must be a positive multiple of {GRANULARITY}",
    )
    kinds = properties[0].requestedHandleTypes
    require(
        kinds in (0, _DESCRIPTOR),
        "the CPU driver shares memory only by POSIX file descriptor",
        raw.CUDA_ERROR_NOT_SUPPORTED,
    )
    require(nbytes <= system.memory_bytes - system.used_bytes[device], status=raw.CUDA_ERROR_OUT_OF_MEMORY)
    with _os_errors_as_status():
        put(handle, _register(system, PhysicalMemory.create(nbytes, device, is_shareable=bool(kinds))))


@call()
def cuMemRelease(system: System, handle: int) -> None:
    physical = _find_physical(system, handle)
    del system.objects[handle]
    physical.close_descriptor()
    _drop_reference(system, physical)


@call()
def cuMemExportToShareableHandle(system: System, descriptor: int, handle: int, kind: int, flags: int) -> None:
    physical = _find_physical(system, handle)
    require(descriptor and not flags and kind == _DESCRIPTOR and physical.is_shareable)
    with _os_errors_as_status():
        ctypes.c_int.from_address(descriptor).value = os.dup(physical.descriptor)


@call()
def cuMemImportFromShareableHandle(system: System, handle: Out, descriptor: int, kind: int) -> None:
    require(handle and kind == _DESCRIPTOR)
    with _os_errors_as_status():
        physical = PhysicalMemory.open(descriptor)
    system.device(physical.device)
    put(handle, _register(system, physical))


@call()
def cuMemMap(system: System, address: int, nbytes: int, offset: int, handle: int, flags: int) -> None:
    physical = _find_physical(system, handle)
    reservation = system.reservations.find(address, nbytes)
    require(not flags and address % GRANULARITY == 0 and reservation)
    assert reservation
    require(
        (offset, nbytes) == (0, physical.nbytes),
        "the CPU driver can map only a whole allocation",
        raw.CUDA_ERROR_NOT_SUPPORTED,
    )
    require(not system.space.overlapping(address, nbytes), "a part of the range is already mapped")
    reservation.store = reservation.store or Store(reserve_host_addresses(reservation.nbytes))
    physical.map_over(content := reservation.bytes_at(address, nbytes))
    physical.reference_count += 1
    system.space.add(
        Region(address, nbytes, "a mapping", "mapped", Store(content), 0, physical.device, physical, {})
    )


@call()
def cuMemUnmap(system: System, address: int, nbytes: int) -> None:
    for region in _find_mappings(system, address, nbytes):
        assert isinstance(region.owner, PhysicalMemory)
        unmap(region.bytes_at(region.start, region.nbytes))
        _drop_reference(system, region.owner)
        system.space.remove(region)


@call()
def cuMemSetAccess(system: System, address: int, nbytes: int, grants: Out, count: int) -> None:
    require(grants and count)
    for region in _find_mappings(system, address, nbytes):
        assert region.access is not None
        region.access.update({system.device(grant.location.id): grant.flags for grant in grants[:count]})


@call()
def cuMemGetAccess(system: System, flags: Out, location: Out, address: int) -> None:
    region = system.space.find(address)
    require(location and region and region.access is not None)
    assert region
    put(flags, (region.access or {}).get(system.device(location[0].id), 0))


def find_run_of_mappings(system: System, address: int, nbytes: int) -> tuple[list[Region], Lanes] | None:
    """Return the mappings of one reservation that together hold a range, and the range's bytes.

    Return None if a part of the range is not mapped.
    """
    if (reservation := system.reservations.find(address, nbytes)) is None:
        return None
    regions = system.space.overlapping(address, nbytes)
    mapped_bytes = sum(min(region.end, address + nbytes) - max(region.start, address) for region in regions)
    return (regions, reservation.bytes_at(address, nbytes)) if mapped_bytes == nbytes else None


def _device_of(system: System, properties: Out) -> int:
    """Check the properties of an allocation, and return the device that they name."""
    require(sys.platform == "linux", "the CPU driver maps memory only on Linux", raw.CUDA_ERROR_NOT_SUPPORTED)
    require(properties and properties[0].type == raw.CU_MEM_ALLOCATION_TYPE_PINNED)
    is_on_device = properties[0].location.type == raw.CU_MEM_LOCATION_TYPE_DEVICE
    require(is_on_device, "the CPU driver maps only device memory", raw.CUDA_ERROR_NOT_SUPPORTED)
    return system.device(properties[0].location.id)


def _register(system: System, physical: PhysicalMemory) -> int:
    system.used_bytes[physical.device] += physical.nbytes
    return system.register(physical)


def _find_physical(system: System, handle: int) -> PhysicalMemory:
    require(
        isinstance(system.objects.get(handle), PhysicalMemory),
        f"{handle:#x} is not a live handle from cuMemCreate",
    )
    return system.find(handle, PhysicalMemory)


def _drop_reference(system: System, physical: PhysicalMemory) -> None:
    physical.reference_count -= 1
    if not physical.reference_count:
        system.used_bytes[physical.device] -= physical.nbytes


def _find_mappings(system: System, address: int, nbytes: int) -> list[Region]:
    """Return the mappings that make up a range. Raises StatusError if it has a gap, or a partial mapping."""
    regions: list[Region] = []
    end = address + nbytes
    while address != end or not regions:
        region = system.space.find(address)
        if region is None or region.kind != "mapped" or region.start != address or region.end > end:
            raise StatusError(
                raw.CUDA_ERROR_INVALID_VALUE, "the range must consist of whole mappings, with no gaps"
            )
        regions.append(region)
        address = region.end
    return regions


@contextmanager
def _os_errors_as_status() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StatusError(raw.CUDA_ERROR_OPERATING_SYSTEM, error.strerror or "") from None
