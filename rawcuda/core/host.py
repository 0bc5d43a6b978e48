"""Memory that both the host and the device can use: pinned, registered and managed."""

from __future__ import annotations

from contextlib import suppress
from ctypes import c_void_p
from functools import partial

import numpy as np

from rawcuda import raw
from rawcuda.core import waiting
from rawcuda.core.allocation import Allocation, checked_size, pointer_attribute, with_room
from rawcuda.core.buffer import Buffer
from rawcuda.core.collector import collect
from rawcuda.core.export import array_over, loan_of
from rawcuda.core.layout import Layout
from rawcuda.core.lifetime import Resource
from rawcuda.core.queues import StreamLike
from rawcuda.core.state import ContextState
from rawcuda.core.values import Array, kind_of
from rawcuda.errors import ArgumentError, ClosedError, CudaError, OutOfMemoryError, counted

_EVERYWHERE = raw.CU_MEMHOSTALLOC_PORTABLE | raw.CU_MEMHOSTALLOC_DEVICEMAP

# Arrays stay here until they are surely unregistered. Were one freed sooner, the driver would take the next
# array at its address for pinned, and copy the old pages.
_registered: dict[object, Array] = {}


def pinned(context: Resource, layout: Layout) -> Array:
    state, nbytes = context.state, checked_size(layout)
    with context.use() as cu:
        try:
            with_room(
                state, layout, partial(cu.cuMemHostAlloc, address := c_void_p(), nbytes or 1, _EVERYWHERE)
            )
        except OutOfMemoryError as error:
            raise error._reworded(
                f"the host will not pin {layout}: {counted(nbytes, 'byte')} asked"
            ) from None
        free = partial(state.call, cu.cuMemFreeHost, address)
        lease = Resource(context, f"a pinned array ({layout})", free, nbytes=nbytes).hold()
        return array_over(address.value or 0, layout, False, lease)


def register(context: Resource, array: object) -> Buffer:
    if not isinstance(array, np.ndarray) or not (array.flags.forc and array.flags.writeable and array.size):
        raise ArgumentError(
            f"register takes a writable NumPy array that has elements and no gaps, got {kind_of(array)}"
        )
    state, host = context.state, array.ctypes.data
    layout = Layout.packed(array.shape, array.dtype, "C" if array.flags.c_contiguous else "F")
    if layout.dtype != array.dtype:
        raise ArgumentError(f"a device cannot use {array.dtype}, which has the other byte order")
    with context.use() as cu:
        state.refuse_in_capture("register memory")
        collect(state, wait=pointer_attribute(cu, raw.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, host) is not None)
        _registered[key := object()] = array
        try:
            cu.cuMemHostRegister(
                host, array.nbytes, raw.CU_MEMHOSTREGISTER_PORTABLE | raw.CU_MEMHOSTREGISTER_DEVICEMAP
            )
        except CudaError as error:
            del _registered[key]
            raise error._reworded(
                f"cannot register {kind_of(array)}; is some of it pinned already? {error}"
            ) from None
        unregister = partial(_unregister, state, key)
        try:
            cu.cuMemHostGetDevicePointer(address := raw.CUdeviceptr(), host, 0)
        except BaseException:
            unregister()
            raise
        return Buffer(Allocation(context, address.value, layout, release=unregister, host_address=host))


def _unregister(state: ContextState, key: object) -> None:
    with suppress(ClosedError):  # the context is gone, and the registration with it
        state.call(state.cu.cuMemHostUnregister, _registered[key].ctypes.data)
    del _registered[key]


def managed(context: Resource, layout: Layout) -> Buffer:
    address, nbytes = raw.CUdeviceptr(), checked_size(layout)
    with context.use() as cu:
        with_room(
            context.state,
            layout,
            partial(cu.cuMemAllocManaged, address, nbytes or 1, raw.CU_MEM_ATTACH_GLOBAL),
        )
        return Buffer(Allocation(context, address.value, layout, owned=True, host_address=address.value))


def as_array(buffer: Buffer) -> Array:
    memory = buffer._resource
    if memory.host_address is None:
        raise ArgumentError(f"{buffer._label} is in memory that the host cannot use; download() copies it")
    loan = loan_of(buffer)
    with buffer._use():
        waiting.for_streams(memory.state)
    return array_over(
        memory.host_address + buffer._address - memory.address, buffer._layout, buffer.read_only, loan
    )


def prefetch(buffer: Buffer, to_host: bool, stream: StreamLike) -> None:
    span = buffer._layout.extent(buffer._address)
    with buffer._submit(stream, writes=False) as job:
        cu, device = job.state.cu, job.state.device
        if not pointer_attribute(cu, raw.CU_POINTER_ATTRIBUTE_IS_MANAGED, buffer._resource.address):
            raise ArgumentError(f"{buffer._label} is not managed memory, which comes from ctx.alloc_managed")
        # It is a hint, which a device that moves all managed memory at each launch has no use for.
        if span and device._attribute(raw.CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS):
            cu.cuMemPrefetchAsync_v8000(
                span.start, len(span), raw.CU_DEVICE_CPU if to_host else device.handle, job.stream
            )
