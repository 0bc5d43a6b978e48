"""The memory that `pool.alloc` gives during a capture. It belongs to the graph, which uses it at each launch.

The driver's own allocation nodes would serve too, but it allows them neither in a conditional node nor in a
graph that is launched inside another.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from rawcuda import raw
from rawcuda.core.lifetime.lease import ReleaseOrder
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.memory.device_memory import DeviceMemory, out_of_memory_error
from rawcuda.core.memory.pool_heap import class_bytes, size_class
from rawcuda.core.memory.pool_resource import PoolResource
from rawcuda.core.memory.source import MemorySource
from rawcuda.core.ordering.capture import capture_of_this_thread
from rawcuda.core.types.layout import Layout, checked_size
from rawcuda.raw.calls import succeeds


class GraphMemory(MemorySource):
    """One use of a graph's block. The buffer keeps the block alive too, so it can outlive the graph."""

    kind = "a graph's"
    order = ReleaseOrder.IN_BACKGROUND

    def __init__(self, block: Allocation) -> None:
        self.owner: object = block, block.acquire_lease()
        self.watch: object = None  # This puts the block on a free list when the buffer's lease ends.

    def release(self) -> None:
        self.owner = self.watch = None


def allocate_in_capture(pool: PoolResource, shape: Any, dtype: Any) -> Allocation | None:
    """Return memory of the graph that this thread is capturing, or None if the pool's work is not captured.

    A later allocation of the same pool, in the same `if_` or `while_` block, may reuse the memory once the
    buffer is closed or dropped. That is the pool's usual rule of stream order.
    """
    state = pool.state
    if (capture := capture_of_this_thread(state)) is None:
        return None
    layout = Layout.packed(shape, dtype)
    nbytes = checked_size(layout) or 1
    with pool.activated(capture):
        if not state.calls.is_capturing(pool.stream.destination(state)):
            return None
        # A driver that checks accesses needs each buffer's exact size.
        nbytes = nbytes if state.capabilities.checks_addresses else class_bytes(size_class(nbytes))
        free_list = capture.free_blocks.setdefault((pool, nbytes), {})
        if free_list and not state.capabilities.checks_use_after_free:
            block = free_list.popitem()[0]()
        else:
            block = _new_block(pool.context, nbytes, layout)
            capture.held.append((block, block.acquire_lease()))
        allocation = Allocation(pool.context, block.address, layout, source := GraphMemory(block))
        # The free list has weak references, or a buffer that outlived the graph would keep them all alive.
        give_back = partial(free_list.__setitem__, weakref.ref(block))
        source.watch = weakref.ref(allocation.acquire_lease(), give_back)
        capture.temporaries.add(allocation)
        return allocation


def _new_block(context: Resource, nbytes: int, purpose: Layout) -> Allocation:
    """Allocate at once. Nothing can be freed during a capture, so a failure is final."""
    state, address = context.state, raw.CUdeviceptr()
    if not succeeds(state.cu, "cuMemAlloc", address, nbytes, unless=[raw.CUDA_ERROR_OUT_OF_MEMORY]):
        raise out_of_memory_error(state, purpose)
    return Allocation(
        context, address.value, Layout.packed(nbytes, "uint8"), DeviceMemory(state, address.value)
    )
