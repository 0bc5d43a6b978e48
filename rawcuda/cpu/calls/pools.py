"""The cuMemPool functions and stream-ordered allocation.

A pool here caches nothing: memory is freed when the stream reaches the cuMemFreeAsync.
"""

from __future__ import annotations

import ctypes

from rawcuda import raw
from rawcuda.cpu.calls.allocations import allocate, find_allocation
from rawcuda.cpu.calls.table import Out, call, put
from rawcuda.cpu.context import Context, Stream
from rawcuda.cpu.memory import Pool
from rawcuda.cpu.status import require
from rawcuda.cpu.system import System
from rawcuda.cpu.work import when_done


@call()
def cuMemPoolCreate(system: System, handle: Out, properties: Out) -> None:
    require(handle and properties and properties[0].location.type == raw.CU_MEM_LOCATION_TYPE_DEVICE)
    reason = "the CPU driver cannot share a pool between processes"
    require(not properties[0].handleTypes, reason, raw.CUDA_ERROR_NOT_SUPPORTED)
    device = system.device(properties[0].location.id)
    put(handle, system.register(Pool({device: raw.CU_MEM_ACCESS_FLAGS_PROT_READWRITE})))


@call()
def cuMemPoolDestroy(system: System, handle: int) -> None:
    system.unregister(handle, Pool)


@call()
def cuMemPoolSetAttribute(system: System, handle: int, _attribute: int, value: int) -> None:
    require(system.find(handle, Pool) and value)


@call()
def cuMemPoolGetAttribute(system: System, handle: int, attribute: int, value: int) -> None:
    pool = system.find(handle, Pool)
    require(value, "the output pointer is NULL")
    require(
        attribute in (raw.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, raw.CU_MEMPOOL_ATTR_USED_MEM_CURRENT),
        f"the CPU driver reports only a pool's current reserved and used bytes, not attribute {attribute}",
        raw.CUDA_ERROR_NOT_SUPPORTED,
    )
    ctypes.c_uint64.from_address(value).value = pool.used_bytes


@call()
def cuMemPoolTrimTo(system: System, handle: int, _nbytes: int) -> None:
    system.find(handle, Pool)


@call()
def cuMemPoolSetAccess(system: System, handle: int, grants: Out, count: int) -> None:
    require(grants and count)
    access = {system.device(grant.location.id): grant.flags for grant in grants[:count]}
    system.find(handle, Pool).access.update(access)


@call()
def cuMemAllocFromPoolAsync(
    system: System, address: Out, nbytes: int, handle: int | None, stream_handle: int
) -> None:
    stream = system.stream(stream_handle)
    reason = "the CPU driver cannot capture an allocation into a graph"
    require(not stream.capture, reason, raw.CUDA_ERROR_NOT_SUPPORTED)
    system.capture_modes.check_unsafe_call("cuMemAllocFromPoolAsync" if handle else "cuMemAllocAsync")
    stream.require_not_capturing()
    require(address, "the output pointer is NULL")
    pool = None if handle is None else system.find(handle, Pool)
    region = allocate(system, stream.context, nbytes, "an allocation", "device")
    system.space.set_owner(region, pool)  # Stream-ordered memory outlives the context.
    if pool:
        region.access = pool.access
        pool.used_bytes += nbytes
    put(address, region.start)


@call()
def cuMemAllocAsync(system: System, address: Out, nbytes: int, stream: int) -> None:
    cuMemAllocFromPoolAsync(system, address, nbytes, None, stream)


@call()
def cuMemFreeAsync(system: System, address: int, stream_handle: int) -> None:
    region, stream = find_allocation(system, address, "device"), system.stream(stream_handle)
    if not stream.capture:
        system.capture_modes.check_unsafe_call("cuMemFreeAsync")
    stream.enqueue_action(
        lambda: system.free(region) if region.store else None, raw.CU_GRAPH_NODE_TYPE_MEM_FREE
    )


def set_usable_bytes(system: System, address: int, nbytes: int, stream_handle: int) -> None:
    """Check accesses to a block against `nbytes`, because a caching pool has reused it for a new buffer.

    Kernels that are already queued on the stream may still use the old buffer, so a smaller size applies to
    kernels only once those are done. Copies are checked when they are queued, so it applies to them at once.
    No context needs to be current.
    """
    region = find_allocation(system, address, "device", "managed", "pinned")
    require(
        0 <= nbytes <= region.allocated_bytes, f"{nbytes:,} bytes do not fit in the block at {address:#x}"
    )
    assert isinstance(region.allocated_in, Context)
    is_default = stream_handle in (0, raw.CU_STREAM_LEGACY)
    stream = region.allocated_in.default_stream if is_default else system.find(stream_handle, Stream)
    region.usable_bytes = nbytes
    region.resize_count = this_resize = region.resize_count + 1

    def resize_unless_superseded() -> None:
        if region.resize_count == this_resize:
            region.nbytes = nbytes

    when_done(stream.predecessors() if nbytes < region.nbytes else [], resize_unless_superseded)
