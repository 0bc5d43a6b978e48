"""Allocates memory with cuMemAlloc, and tries again when the device is out of memory."""

from __future__ import annotations

import gc
from collections.abc import Callable
from ctypes import c_size_t
from functools import partial
from typing import TypeVar

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.lease import ReleaseOrder
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import Allocation, FreeAction
from rawcuda.core.memory.source import MemorySource
from rawcuda.core.types.layout import Layout, checked_size
from rawcuda.errors import ArgumentError, OutOfMemoryError
from rawcuda.text import counted

_Result = TypeVar("_Result")

# cuMemAllocPitch asks for the widest access that kernels will make, and this is the most that it takes.
_MAX_ACCESS_BYTES = 16


class DeviceMemory(MemorySource):
    """Memory that cuMemFree frees."""

    kind = "device"
    order = ReleaseOrder.AS_WAITING_FREE
    is_owned = supports_ipc = True

    def __init__(self, state: ContextState, address: int, *, is_reusable: bool = False) -> None:
        self.state, self.address = state, address
        self.is_reusable = is_reusable  # If this is true, `reuse_freed_block` may take the memory over.

    def release(self) -> None:
        self.state.call(self.state.cu.cuMemFree, self.address)

    def expose(self) -> None:
        self.is_reusable = False


def allocate(context: Resource, layout: Layout, pitched: bool = False) -> Allocation:
    """Return new device memory of undefined content.

    If `pitched`, the driver chooses the distance between rows.
    """
    if pitched and len(layout.shape) < 2:
        raise ArgumentError(f"only a buffer with rows can be pitched, and {layout} has none")
    state, nbytes = context.state, checked_size(layout)
    with context.activated() as cu:
        if pitched and nbytes:
            address, pitch, width = raw.CUdeviceptr(), c_size_t(), layout.row_bytes
            attempt = partial(cu.cuMemAllocPitch, address, pitch, width, nbytes // width, _MAX_ACCESS_BYTES)
            retry_after_oom(state, layout, attempt)
            return Allocation(
                context, address.value, layout.with_pitch(pitch.value), DeviceMemory(state, address.value)
            )
        source = reuse_freed_block(state, nbytes) or allocate_device_memory(state, layout)
        return Allocation(context, source.address, layout, source)


def allocate_device_memory(state: ContextState, layout: Layout) -> DeviceMemory:
    """Call cuMemAlloc. The caller must have made the context current."""
    # The driver refuses 0 bytes. With one byte, an empty buffer has an address like any other.
    retry_after_oom(
        state, layout, partial(state.cu.cuMemAlloc, address := raw.CUdeviceptr(), layout.nbytes or 1)
    )
    return DeviceMemory(state, address.value, is_reusable=not state.capabilities.checks_addresses)


def reuse_freed_block(state: ContextState, nbytes: int) -> DeviceMemory | None:
    """Take over the memory that was dropped last, if it has this size and no queued work can be using it.

    This saves a free and an allocation, which take longer than copying several MiB. The caller must have made
    the context current.
    """
    try:
        release = state.garbage.pop()
    except IndexError:
        return None
    try:
        action = release.action
        if not (isinstance(action, FreeAction) and isinstance(source := action.source, DeviceMemory)):
            return None
        if not (source.is_reusable and release.nbytes == nbytes and state.streams.is_idle()):
            return None
        release.action = release.needs = None
        source.last_entry = action.entry
        del state.unreleased[id(release)]
        return source
    finally:
        if id(release) in state.unreleased:
            state.garbage.append(release)


def retry_after_oom(state: ContextState, layout: Layout, attempt: Callable[[], _Result]) -> _Result:
    """Call `attempt`, which allocates. If memory runs out, free all that can be freed and call it again.

    The caller must have made the context current.
    """
    state.refuse_in_capture("allocate")
    collect(state)
    try:
        return attempt()
    except OutOfMemoryError:
        gc.collect()
        collect(state, wait=True)
        for hoarder in list(state.hoarders):
            hoarder.release_unused()
        collect(state, wait=True)
        try:
            return attempt()
        except OutOfMemoryError:
            raise out_of_memory_error(state, layout) from None


def out_of_memory_error(state: ContextState, layout: Layout) -> OutOfMemoryError:
    """Return the error for an allocation that does not fit. The caller must have made the context current."""
    state.cu.cuMemGetInfo(free := c_size_t(), total := c_size_t())
    return OutOfMemoryError(
        f"out of memory: no room for {layout}: {counted(layout.nbytes, 'byte')} asked, {free.value:,} of "
        f"{total.value:,} free, {state.addresses.owned_bytes:,} held by this context's buffers",
        raw.CUDA_ERROR_OUT_OF_MEMORY,
        "CUDA_ERROR_OUT_OF_MEMORY",
    )
