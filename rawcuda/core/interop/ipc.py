"""The driver's legacy IPC handles, which lend a buffer to another process for as long as its owner lives.

A handle is JSON. The driver's part of it names a whole allocation, so the buffer's offset goes with it.
"""

from __future__ import annotations

import json
import os

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import wait_for_our_work
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.memory.pointer_queries import driver_range, pointer_attribute
from rawcuda.core.memory.source import MemorySource
from rawcuda.core.types.layout import Layout, Region
from rawcuda.errors import ArgumentError, CudaError, reworded
from rawcuda.text import describe

FORMAT = 1

_PROCESS_TOKEN = os.urandom(8).hex()  # Process ids alone repeat from one container to the next.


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
    description = {
        "format": FORMAT,
        "handle": bytes(handle).hex(),
        "owner": [_PROCESS_TOKEN, os.getpid()],
        "offset": region.address - base,
        "layout": layout,
        "read_only": allocation.read_only,
    }
    return json.dumps(description).encode()


def open_handle(context: Resource, data: bytes) -> tuple[Allocation, Region]:
    """Map the memory that another process's handle names.

    Return its allocation, and the buffer's region in it.
    """
    try:
        given = json.loads(data)
        if given["format"] != FORMAT:
            raise ValueError(f"it is in format {given['format']}, and this rawcuda reads {FORMAT}")
        handle = raw.CUipcMemHandle.from_buffer_copy(bytes.fromhex(given["handle"]))
        token, process = given["owner"]
        layout = Layout.from_json(given["layout"])
        offset, is_read_only = int(given["offset"]), given["read_only"]
    except (KeyError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        problem = f"it has no field {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(f"{describe(data)} is not what buffer.ipc_handle() gives: {problem}") from None
    if (token, process) == (_PROCESS_TOKEN, os.getpid()):
        raise ArgumentError(
            "an IPC handle cannot be opened in the process that made it; use the buffer itself"
        )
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
