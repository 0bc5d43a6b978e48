"""Memory that both the host and the device can use: pinned, registered and managed."""

from __future__ import annotations

from contextlib import suppress
from ctypes import c_void_p
from functools import partial

import numpy as np

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.lease import ReleaseOrder
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.memory.device_memory import DeviceMemory, retry_after_oom
from rawcuda.core.memory.pointer_queries import memory_kind
from rawcuda.core.memory.source import MemorySource
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.types.array_view import array_over
from rawcuda.core.types.conversion import refuse_mask
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Layout, checked_size
from rawcuda.core.types.numbers import error_prefix
from rawcuda.errors import ArgumentError, ClosedError, CudaError, OutOfMemoryError, reworded
from rawcuda.text import counted, describe

# Arrays stay here until they are certainly unregistered. If one were freed sooner, the driver would take the
# next array at its address for pinned, and copy the old pages.
_registered_arrays: dict[object, Array] = {}


class ManagedMemory(DeviceMemory):
    """Memory from cuMemAllocManaged, whose pages move to whichever side uses them."""

    kind = "managed"
    supports_ipc = False

    def __init__(self, state: ContextState, address: int) -> None:
        super().__init__(state, address)
        self.host_address = address


class RegisteredMemory(MemorySource):
    """A NumPy array that is pinned until this is released. The context must be current to construct it."""

    kind = "pinned"

    def __init__(self, state: ContextState, array: Array) -> None:
        self._state, self.host_address = state, array.ctypes.data
        flags = raw.CU_MEMHOSTREGISTER_PORTABLE | raw.CU_MEMHOSTREGISTER_DEVICEMAP
        _registered_arrays[self] = array
        try:
            state.cu.cuMemHostRegister(self.host_address, array.nbytes, flags)
        except CudaError as error:
            del _registered_arrays[self]
            raise reworded(
                error, f"cannot register {describe(array)}; is some of it pinned already? {error}"
            ) from None

    def release(self) -> None:
        with suppress(ClosedError):  # The context is gone, and the registration went with it.
            self._state.call(self._state.cu.cuMemHostUnregister, self.host_address)
        del _registered_arrays[self]


def allocate_pinned(context: Resource, layout: Layout) -> Array:
    """Return a new array in pinned memory. The memory is freed after the array's last view is dropped."""
    state, nbytes = context.state, checked_size(layout)
    flags = raw.CU_MEMHOSTALLOC_PORTABLE | raw.CU_MEMHOSTALLOC_DEVICEMAP
    with context.activated() as cu:
        try:
            retry_after_oom(
                state, layout, partial(cu.cuMemHostAlloc, address := c_void_p(), nbytes or 1, flags)
            )
        except OutOfMemoryError as error:
            message = f"out of memory: the host will not pin {layout}: {counted(nbytes, 'byte')} asked"
            raise reworded(error, message) from None
        free = partial(state.call, cu.cuMemFreeHost, address)
        label, order = f"a pinned array ({layout})", ReleaseOrder.AS_WAITING_FREE
        lease = Resource(context, label, free, order=order, nbytes=nbytes).acquire_lease()
        return array_over(address.value or 0, layout, False, lease)


def register(context: Resource, array: object) -> Allocation:
    """Pin a NumPy array, and return its memory as the device sees it."""
    with error_prefix("register"):
        refuse_mask(array)
    if not isinstance(array, np.ndarray) or not (array.flags.forc and array.flags.writeable and array.size):
        raise ArgumentError(
            f"register takes a writable NumPy array that has elements and no gaps, got {describe(array)}"
        )
    state = context.state
    layout = Layout.packed(array.shape, array.dtype, "C" if array.flags.c_contiguous else "F")
    if layout.dtype != array.dtype:
        raise ArgumentError(f"a device cannot use {array.dtype}, which has the other byte order")
    with context.activated() as cu:
        state.refuse_in_capture("register memory")
        # An earlier registration of the same array may still be waiting for its release.
        collect(state, wait=memory_kind(cu, array.ctypes.data) is not None)
        source = RegisteredMemory(state, array)
        try:
            cu.cuMemHostGetDevicePointer(address := raw.CUdeviceptr(), source.host_address, 0)
        except BaseException:
            source.release()
            raise
        return Allocation(context, address.value, layout, source)


def allocate_managed(context: Resource, layout: Layout) -> Allocation:
    address, nbytes = raw.CUdeviceptr(), checked_size(layout)
    with context.activated() as cu:
        attempt = partial(cu.cuMemAllocManaged, address, nbytes or 1, raw.CU_MEM_ATTACH_GLOBAL)
        retry_after_oom(context.state, layout, attempt)
        return Allocation(context, address.value, layout, ManagedMemory(context.state, address.value))


def require_managed(allocation: Allocation, label: str) -> None:
    """Raise ArgumentError unless an allocation is in managed memory, whoever allocated that."""
    if memory_kind(allocation.state.cu, allocation.address) != "managed":
        raise ArgumentError(f"{label} is not managed memory, which comes from ctx.alloc_managed")


def prefetch(job: Submission, extent: range, to_host: bool) -> None:
    """Queue the move of some managed memory. This is only a hint, so it is left out where it cannot work."""
    state = job.state
    # A device without concurrent access moves all managed memory at each launch, and a graph cannot record
    # this.
    if (
        extent
        and not job.is_captured
        and state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)
    ):
        destination = raw.CU_DEVICE_CPU if to_host else state.device.handle
        state.cu.cuMemPrefetchAsync_v8000(extent.start, len(extent), destination, job.stream)
