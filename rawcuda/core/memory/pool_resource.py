"""A pool's resource, and the allocations that it hands out."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from ctypes import byref, c_uint64
from functools import partial

from rawcuda import raw
from rawcuda.core.lifetime.lease import Lease
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import refuse_if_capturing, wait_for_stream
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.memory.device_memory import retry_after_oom
from rawcuda.core.memory.pool_blocks import PoolBlock, PoolBlocks
from rawcuda.core.memory.pool_heap import class_bytes, size_class
from rawcuda.core.ordering.streams import StreamTarget
from rawcuda.core.types.layout import Layout
from rawcuda.errors import OutOfMemoryError


class PooledAllocation(Allocation):
    """One use of a pool's block.

    It has no `Release`, because nothing needs to wait: the end of its lease puts the block straight back on a
    free list. It is not listed among its pool's children either, because the pool finds it through the block.
    """

    __slots__ = ()
    parent: PoolResource
    source: PoolBlock

    def __init__(self, pool: PoolResource, block: PoolBlock, layout: Layout, type_key: object) -> None:
        self.parent, self.state, self.source = pool, pool.state, block
        self.address, self.layout, self.type_key = block.address, layout, type_key
        self.lease = self.keepalive = lease = Lease()
        block.allocation, block.watch = weakref.ref(self), weakref.ref(lease, block.on_lease_end)
        # This comes last, so that a close of the pool in another thread either finds this or is noticed here.
        lease.parent = pool.lease or pool.acquire_lease()

    def close(self) -> bool:
        if self.referrers or self.children or self.state.detached or self.parent.is_checked:
            self.invalidate()
            if self.state.capabilities.checks_use_after_free:
                self.parent.release_excess()
        elif self.lease is not None:  # This is all that `invalidate` would do.
            self.closed_reason = "was closed"
            self.lease = self.keepalive = None
        return False


class PoolResource(Resource):
    """A memory pool that works in the order of one stream."""

    noun = "pool"

    def __init__(self, context: Resource, stream: StreamTarget, keep_bytes: int) -> None:
        state, self.stream = context.state, stream
        self.set_usable_bytes = state.capabilities.set_usable_bytes
        self.is_checked = state.capabilities.checks_addresses
        with context.activated(*[stream] if isinstance(stream, Resource) else ()) as cu:
            self.blocks = PoolBlocks(state, stream.handle, keep_bytes)
            super().__init__(context, "a pool", self.blocks.destroy, needs=stream.keepalive)
            state.hoarders.add(self)
            threshold = byref(c_uint64(keep_bytes))
            cu.cuMemPoolSetAttribute(self.blocks.handle, raw.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, threshold)

    def take_block(self, layout: Layout, nbytes: int) -> PoolBlock:
        """Return a block for a buffer that neither its own free list nor the newest block can serve."""
        state, blocks, number = self.state, self.blocks, size_class(nbytes)
        if block := blocks.find_block(number):
            return block
        with self.activated():
            refuse_if_capturing(state, blocks.stream, "allocate from its pool")
            try:
                if state.capabilities.checks_use_after_free:
                    return blocks.grow(nbytes or 1, is_reusable=False)
                return blocks.grow(class_bytes(number), is_reusable=True)
            except OutOfMemoryError:
                return retry_after_oom(state, layout, partial(blocks.grow, nbytes or 1, is_reusable=False))
            finally:
                state.streams.mark_busy(blocks.stream)  # The memory is valid only in that stream's order.

    def release_excess(self) -> None:
        if (lease := self.lease) and self.blocks.has_excess:
            with self.state.activated():
                if not self.state.calls.is_capturing(self.blocks.stream):
                    self.blocks.release_unused(self.blocks.keep_bytes)
                    self.state.streams.mark_busy(self.blocks.stream)
            del lease

    def release_unused(self) -> None:
        if lease := self.lease:
            with self.state.activated() as cu:
                wait_for_stream(self.state, self.blocks.stream)
                self.blocks.recover_lost_ranges()
                self.blocks.release_unused(keep_bytes=0)
                # Only this call tells the driver that the frees are done.
                cu.cuStreamSynchronize(self.blocks.stream)
                cu.cuMemPoolTrimTo(self.blocks.handle, 0)
            del lease

    def allocations(self) -> list[PooledAllocation]:
        """Return the allocations that are open."""
        found = (block.allocation() for block in self.blocks.blocks.copy())
        return [allocation for allocation in found if allocation and not allocation.closed_reason]

    def dependents(self) -> Iterable[Resource]:
        return [allocation for allocation in self.allocations() if allocation not in self.state.detached]
