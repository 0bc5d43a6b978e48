"""The functions that allocate, free and describe device, pinned and managed memory."""

from __future__ import annotations

import ctypes
from typing import Any

from rawcuda import raw
from rawcuda.cpu.calls.devices import PITCH_MULTIPLE
from rawcuda.cpu.calls.table import Out, call, put, put_if_asked
from rawcuda.cpu.context import Context
from rawcuda.cpu.memory import DEVICE_ADDRESSES, Region, Store, host_bytes
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System
from rawcuda.spans import Span

_NARROW_ATTRIBUTES = (
    raw.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    raw.CU_POINTER_ATTRIBUTE_IS_MANAGED,
    raw.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
)
_HOST_KINDS = ("pinned", "registered")


def allocate(system: System, context: Context, nbytes: int, label: str, kind: Any) -> Region:
    """Allocate a region. Pinned and managed memory has its real host address; the rest has a made-up one."""
    require(nbytes, "cannot allocate 0 bytes")
    require(
        nbytes <= system.memory_bytes - system.used_bytes[context.device], status=raw.CUDA_ERROR_OUT_OF_MEMORY
    )
    is_shared_with_host = kind in ("pinned", "managed")
    try:
        store = Store.poisoned(nbytes + 1024 * is_shared_with_host)
    except MemoryError:
        raise StatusError(raw.CUDA_ERROR_OUT_OF_MEMORY, "the host is out of memory") from None
    if is_shared_with_host:
        offset = -store.bytes.ctypes.data % 512
        start, device = store.bytes.ctypes.data + offset, None
    else:
        start, offset, device = system.space.reserve(nbytes), 0, context.device
    if kind == "device":
        system.used_bytes[context.device] += nbytes
    region = Region(start, nbytes, label, kind, store, offset, device, owner=context, allocated_in=context)
    return system.space.add(region)


def find_region(
    system: System, address: int, nbytes: int = 1, status: int = raw.CUDA_ERROR_INVALID_VALUE
) -> Region:
    """Return the region that holds a range. Raises StatusError if there is none that host calls may use."""
    region = system.space.find(address, nbytes)
    if region is None:
        raise StatusError(
            status, f"the range of {nbytes:,} at {address:#x} {system.space.describe_miss(address, nbytes)}"
        )
    usable = Span(region.start, region.usable_bytes, region.label)
    if not usable.holds(address, nbytes):
        raise StatusError(
            status, f"the range of {nbytes:,} at {address:#x} {usable.relation_to(address, nbytes)}"
        )
    require(
        region.kind != "heap", f"{address:#x} is from a kernel's malloc, which only kernels can use", status
    )
    return region


def find_allocation(
    system: System, address: int, *kinds: str, status: int = raw.CUDA_ERROR_INVALID_VALUE
) -> Region:
    """Return the region that starts at an address. Raises StatusError unless it is of one of the kinds."""
    region = system.space.find(address, 0)
    if region is None or region.start != address or region.kind not in kinds:
        raise StatusError(status, f"{address:#x} {system.space.describe_address(address)}")
    return region


@call()
def cuMemGetInfo(system: System, free: Out, total: Out) -> None:
    put_if_asked(free, system.memory_bytes - system.used_bytes[system.context().device])
    put_if_asked(total, system.memory_bytes)


@call()
def cuMemAlloc(system: System, address: Out, nbytes: int) -> None:
    context = system.context()
    require(address, "the output pointer is NULL")
    put(address, allocate(system, context, nbytes, "an allocation", "device").start)


@call()
def cuMemAllocPitch(
    system: System, address: Out, pitch: Out, width: int, height: int, element_bytes: int
) -> None:
    require(element_bytes in (4, 8, 16), f"the element size must be 4, 8 or 16, got {element_bytes}")
    put(pitch, width + -width % PITCH_MULTIPLE)
    cuMemAlloc(system, address, pitch[0] * height)


@call()
def cuMemAllocManaged(system: System, address: Out, nbytes: int, flags: int) -> None:
    require(address and flags in (raw.CU_MEM_ATTACH_GLOBAL, raw.CU_MEM_ATTACH_HOST))
    put(address, allocate(system, system.context(), nbytes, "a managed allocation", "managed").start)


@call()
def cuMemPrefetchAsync_v8000(system: System, address: int, nbytes: int, device: int, stream: int) -> None:
    system.stream(stream)
    require(
        nbytes and find_region(system, address, nbytes).kind == "managed",
        f"the range at {address:#x} is not managed memory",
    )
    if device != raw.CU_DEVICE_CPU:
        system.device(device)


@call()
def cuMemFree(system: System, address: int) -> None:
    if address:
        system.free(find_allocation(system, address, "device", "managed"))


@call()
def cuMemHostAlloc(system: System, address: Out, nbytes: int, flags: int) -> None:
    require(address and flags < 8)
    put(address, allocate(system, system.context(), nbytes, "a pinned allocation", "pinned").start)


@call()
def cuMemAllocHost(system: System, address: Out, nbytes: int) -> None:
    cuMemHostAlloc(system, address, nbytes, 0)


@call()
def cuMemFreeHost(system: System, address: int) -> None:
    if address:
        system.free(find_allocation(system, address, "pinned"))


@call()
def cuMemHostRegister(system: System, address: int, nbytes: int, flags: int) -> None:
    context = system.context()
    require(address and nbytes and flags < 16 and address not in DEVICE_ADDRESSES)
    require(
        not system.space.overlapping(address, nbytes), status=raw.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
    )
    offset = address % 8
    store = Store(host_bytes(address - offset, offset + nbytes))
    system.space.add(
        Region(address, nbytes, "registered host memory", "registered", store, offset, None, context)
    )


@call()
def cuMemHostUnregister(system: System, address: int) -> None:
    system.free(
        find_allocation(system, address, "registered", status=raw.CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
    )


@call()
def cuMemHostGetDevicePointer(system: System, device_address: Out, address: int, flags: int) -> None:
    require(not flags and find_region(system, address).kind in _HOST_KINDS)
    put(device_address, address)


@call()
def cuMemGetAddressRange(system: System, base: Out, nbytes: Out, address: int) -> None:
    system.context()
    region = find_region(system, address, status=raw.CUDA_ERROR_NOT_FOUND)
    put_if_asked(base, region.start)
    put_if_asked(nbytes, region.usable_bytes)


@call()
def cuPointerGetAttribute(system: System, data: int, attribute: int, address: int) -> None:
    region = find_region(system, address)
    context = region.owner if isinstance(region.owner, Context) else None
    require(data and region.kind != "arguments")
    memory_type = raw.CU_MEMORYTYPE_HOST if region.kind in _HOST_KINDS else raw.CU_MEMORYTYPE_DEVICE
    answers: dict[int, Any] = {
        raw.CU_POINTER_ATTRIBUTE_CONTEXT: ctypes.c_void_p(context.handle if context else 0),
        raw.CU_POINTER_ATTRIBUTE_MEMORY_TYPE: ctypes.c_uint(memory_type),
        raw.CU_POINTER_ATTRIBUTE_DEVICE_POINTER: ctypes.c_void_p(address),
        raw.CU_POINTER_ATTRIBUTE_HOST_POINTER: ctypes.c_void_p(address),
        raw.CU_POINTER_ATTRIBUTE_IS_MANAGED: ctypes.c_uint(region.kind == "managed"),
        raw.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: ctypes.c_int(
            context.device if context else region.device or 0
        ),
        raw.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: ctypes.c_void_p(region.start),
        raw.CU_POINTER_ATTRIBUTE_RANGE_SIZE: ctypes.c_size_t(region.usable_bytes),
    }
    require(
        attribute in answers,
        f"the CPU driver does not support pointer attribute {attribute}",
        raw.CUDA_ERROR_NOT_SUPPORTED,
    )
    require(attribute != raw.CU_POINTER_ATTRIBUTE_HOST_POINTER or address not in DEVICE_ADDRESSES)
    ctypes.memmove(data, ctypes.byref(answers[attribute]), ctypes.sizeof(answers[attribute]))


@call()
def cuPointerGetAttributes(system: System, count: int, attributes: Out, outputs: Out, address: int) -> None:
    require(attributes and outputs)
    for attribute, data in zip(attributes[:count], outputs[:count], strict=True):
        try:
            cuPointerGetAttribute(system, data, attribute, address)
        except StatusError as error:
            if error.status != raw.CUDA_ERROR_INVALID_VALUE or not data:
                raise
            ctypes.memset(
                data, 0, 4 if attribute in _NARROW_ATTRIBUTES else 8
            )  # An unknown address is no error.
