"""Stream-ordered memory. A pool here keeps nothing: each free takes effect when its stream reaches it."""

from __future__ import annotations

from dataclasses import dataclass, field

from rawcuda import raw
from rawcuda.cpu.calls.allocations import allocate
from rawcuda.cpu.calls.table import Out, call, put
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System


@dataclass
class Pool:
    access: dict[int, int] = field(default_factory=dict)  # shared with its regions


@call()
def cuMemPoolCreate(system: System, handle: Out, properties: Out) -> None:
    require(properties and properties[0].location.type == raw.CU_MEM_LOCATION_TYPE_DEVICE)
    require(not properties[0].handleTypes, "the CPU driver shares no pools", raw.CUDA_ERROR_NOT_SUPPORTED)
    put(
        handle,
        system.register(
            Pool({system.device(properties[0].location.id): raw.CU_MEM_ACCESS_FLAGS_PROT_READWRITE})
        ),
    )


@call()
def cuMemPoolDestroy(system: System, handle: int) -> None:
    system.find(handle, Pool)
    del system.objects[handle]


@call()
def cuMemPoolSetAttribute(system: System, handle: int, _attribute: int, value: int) -> None:
    require(system.find(handle, Pool) and value)


@call()
def cuMemPoolTrimTo(system: System, handle: int, _nbytes: int) -> None:
    system.find(handle, Pool)


@call()
def cuMemPoolSetAccess(system: System, handle: int, grants: Out, count: int) -> None:
    require(grants and count)
    system.find(handle, Pool).access.update({system.device(g.location.id): g.flags for g in grants[:count]})


@call()
def cuMemAllocFromPoolAsync(
    system: System, address: Out, nbytes: int, handle: int | None, stream_handle: int
) -> None:
    stream = system.stream(stream_handle)
    require(not stream.capture, "the CPU driver's graphs own no memory", raw.CUDA_ERROR_NOT_SUPPORTED)
    require(address, "the output is NULL")
    access = None if handle is None else system.find(handle, Pool).access
    region = allocate(system, stream.context, nbytes, "an allocation", "device")
    region.access, region.owner = access, None
    put(address, region.start)


@call()
def cuMemAllocAsync(system: System, address: Out, nbytes: int, stream: int) -> None:
    cuMemAllocFromPoolAsync(system, address, nbytes, None, stream)


@call()
def cuMemFreeAsync(system: System, address: int, stream: int) -> None:
    region = system.space.find(address)
    if region is None or region.start != address or region.kind != "device":
        raise StatusError(raw.CUDA_ERROR_INVALID_VALUE, f"{address:#x} {system.space.position(address)}")
    system.worker.submit_action(system.stream(stream), lambda: system.free(region) if region.store else None)
