"""The driver's legacy IPC handles, which lend a buffer to another process for as long as its owner lives.

A handle is JSON. The driver's part of it names a whole allocation, so the buffer's offset goes with it.
"""

from __future__ import annotations

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import wait_for_our_work
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.memory.pointer_queries import driver_range, pointer_attribute
from rawcuda.core.memory.source import MemorySource
from rawcuda.core.types import ipc_format
from rawcuda.core.types.layout import Layout, Region
from rawcuda.errors import ArgumentError, CudaError, reworded


class IpcMemory(MemorySource):
    """Another process's allocation, which is mapped into this one."""

    kind = "opened"
    supports_ipc = True

    def __init__(self, state: ContextState, base: int) -> None:
        self._state, self._base = state, base

    def release(self) -> None:
        self._state.call(self._state.cu.cuIpcCloseMemHandle, self._base)


def make_handle(allocation: Allocation, region: Region) -> bytes:
    """Wait for rawcuda's work, and return a handle for a region."""
    if allocation.contents or not allocation.source.supports_ipc:
        what = "is a tree" if allocation.contents else f"is in {allocation.source.kind} memory"
        raise ArgumentError(
            f"{allocation.label} {what}, so it has no IPC handle. CUDA IPC handles need "
            "memory from ctx.alloc or ctx.upload; copy it into such a buffer, or share it with Keeper.put"
        )
    layout = region.layout.to_json()
    with allocation.activated() as cu:
        wait_for_our_work(allocation.state)
        allocation.source.expose()
        base = pointer_attribute(cu, raw.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, allocation.address) or 0
        cu.cuIpcGetMemHandle(handle := raw.CUipcMemHandle(), base)
    offset = region.address - base
    return ipc_format.encode("handle", handle, offset=offset, layout=layout, read_only=allocation.read_only)


def open_handle(context: Resource, data: bytes) -> tuple[Allocation, Region]:
    """Map the memory that another process's handle names.

    Return its allocation, and the buffer's region in it.
    """
    with ipc_format.decoding(data, "buffer", "handle", raw.CUipcMemHandle) as (handle, process, fields):
        layout = Layout.from_json(fields["layout"])
        offset, is_read_only = int(fields["offset"]), fields["read_only"]
    with context.activated() as cu:
        try:
            cu.cuIpcOpenMemHandle(base := raw.CUdeviceptr(), handle, raw.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        except CudaError as error:
            raise reworded(
                error,
                f"{error}. Has process {process} ended, or closed the buffer? A Keeper outlives both. "
                "Only one context of this process can open its handles",
            ) from None
        source, region = IpcMemory(context.state, base.value), Region(base.value + offset, layout)
        try:
            extent, whole = region.extent, driver_range(cu, base.value)
            if extent.start < whole.start or extent.stop > whole.stop:
                raise ArgumentError(f"the handle's {layout} does not lie inside its allocation")
        except BaseException:
            source.release()
            raise
        return Allocation(context, *region.covering(), source, read_only=bool(is_read_only)), region
