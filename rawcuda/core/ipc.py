"""The driver's legacy handles, for lending a buffer to another process while its owner lives.

A handle is JSON. The driver's part names a whole allocation, so the buffer's offset in that goes with it.
"""

from __future__ import annotations

import json
import os
from functools import partial

from rawcuda import raw
from rawcuda.core.allocation import Allocation, driver_range, pointer_attribute
from rawcuda.core.buffer import Buffer
from rawcuda.core.layout import Layout, Rows
from rawcuda.core.lifetime import Resource
from rawcuda.core.transfer import Region
from rawcuda.core.values import dtype_from_text, dtype_to_text, kind_of
from rawcuda.core.waiting import for_streams
from rawcuda.errors import ArgumentError, CudaError

FORMAT = 1

_IDENTITY = os.urandom(8).hex()  # process ids repeat from one container to the next


def handle_for(buffer: Buffer) -> bytes:
    memory, layout = buffer._resource, buffer._layout
    if memory.contents or memory.origin or memory.host_address or not hasattr(memory, "_release"):
        raise ArgumentError(
            f"{buffer._label} is a tree, or is kept, pooled, managed or pinned, so it has no IPC handle; see "
            "Keeper"
        )
    with buffer._use() as cu:
        for_streams(memory.state)
        base = pointer_attribute(cu, raw.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, memory.address) or 0
        cu.cuIpcGetMemHandle(handle := raw.CUipcMemHandle(), base)
    memory._release.block = 0  # so that the handle never leads to another buffer
    description = {
        "format": FORMAT,
        "handle": bytes(handle).hex(),
        "owner": [_IDENTITY, os.getpid()],
        "offset": buffer._address - base,
        "layout": [layout.shape, layout.strides, dtype_to_text(layout.dtype), layout.order, layout.rows],
        "read_only": buffer.read_only,
    }
    return json.dumps(description).encode()


def open_handle(context: Resource, data: bytes) -> Buffer:
    try:
        given = json.loads(data)
        if given["format"] != FORMAT:
            raise ValueError(f"it is in format {given['format']}, and this rawcuda reads {FORMAT}")
        handle, (identity, process) = (
            raw.CUipcMemHandle.from_buffer_copy(bytes.fromhex(given["handle"])),
            given["owner"],
        )
        shape, strides, dtype, order, rows = given["layout"]
        layout = Layout(tuple(shape), tuple(strides), dtype_from_text(dtype), order, rows and Rows(*rows))
        offset, is_read_only = int(given["offset"]), bool(given["read_only"])
    except (ValueError, TypeError, KeyError) as error:
        raise ArgumentError(f"{kind_of(data)} is not what buffer.ipc_handle() gives: {error}") from None
    if (identity, process) == (_IDENTITY, os.getpid()):
        raise ArgumentError(
            "an IPC handle cannot be opened in the process that made it; use the buffer itself"
        )
    with context.use() as cu:
        try:
            cu.cuIpcOpenMemHandle(base := raw.CUdeviceptr(), handle, raw.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        except CudaError as error:
            raise error._reworded(
                f"{error}. Has process {process} ended, or closed the buffer? A Keeper outlives both. "
                "Only one context of this process can open its handles"
            ) from None
        close = partial(context.state.call, cu.cuIpcCloseMemHandle, base.value)
        address = base.value + offset
        span = layout.extent(address)
        is_whole = layout.is_contiguous
        whole = layout if is_whole else Layout.packed(len(span), "uint8")
        memory = Allocation(context, span.start, whole, release=close, read_only=is_read_only)
        buffer = Buffer(memory, None if is_whole else Region(address, layout))
        buffer._is_view = False
        with buffer._closed_on_error():
            if not base.value <= span.start <= span.stop <= driver_range(cu, base.value).stop:
                raise ArgumentError(f"the handle's {layout} does not lie inside its allocation")
        return buffer
