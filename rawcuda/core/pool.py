"""Stream-ordered pools, whose memory is reused without waiting for the device."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from rawcuda import raw
from rawcuda.core.buffer import Buffer
from rawcuda.core.lifetime.closeable import Closeable
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import type_key_for
from rawcuda.core.memory.graph_memory import allocate_in_capture
from rawcuda.core.memory.pool_blocks import FreeList, PoolBlocks
from rawcuda.core.memory.pool_heap import size_class
from rawcuda.core.memory.pool_resource import PooledAllocation, PoolResource
from rawcuda.core.ordering.streams import BorrowedStream, StreamLike, resolve_stream
from rawcuda.core.transfer.host_source import convert_in_order
from rawcuda.core.transfer.upload import filled, host_content
from rawcuda.core.types.layout import Layout, ShapeLike, checked_size, packer_for
from rawcuda.core.types.numbers import as_integer
from rawcuda.errors import ArgumentError, DriverError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# An allocation needs its layout, its size in bytes, and the free list of its size class.
_Plan: TypeAlias = tuple[Layout, int, FreeList]

_MAX_PLANS = 512
_BLOCK_ALIGNMENT = 256  # Every block is aligned at least this well.


class _Element:
    """What a pool has worked out for one dtype, and for the shapes that were last used with it."""

    __slots__ = ("_blocks", "_pack", "plans", "type_key")

    def __init__(self, blocks: PoolBlocks, dtype: DTypeLike) -> None:
        self._blocks, self._pack = blocks, packer_for(dtype)
        element = Layout.packed((), dtype).dtype
        self.type_key = type_key_for(blocks.state, _BLOCK_ALIGNMENT, element, is_addressable=True)
        self.plans: dict[Any, _Plan] = {}

    def new_plan(self, shape: Any) -> _Plan:
        (layout, nbytes), plans = self._pack(shape), self.plans
        try:
            plan = layout, nbytes, self._blocks.free_lists[size_class(nbytes)]
        except IndexError:
            plan = layout, nbytes, self._blocks.free_list(size_class(checked_size(layout)))
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        plans[shape] = plan
        return plan


class Pool(Closeable[PoolResource]):
    """Allocates and frees in the order of one stream, and so never waits for the device.

    A buffer's memory may be given out again as soon as the buffer is closed or dropped. Work on it in another
    stream must therefore be ordered, with `Stream.wait`, after its allocation and before that moment.
    """

    __slots__ = ("_captures", "_elements", "_spare")

    def __init__(self, context: Resource, stream: StreamLike, keep_bytes: int) -> None:
        state, target = context.state, resolve_stream(context, stream)
        if isinstance(target, BorrowedStream):
            raise ArgumentError(
                "a pool outlasts one call, so it takes another library's stream through ctx.wrap_stream"
            )
        if (nbytes := as_integer(keep_bytes)) is None or not 0 <= nbytes < 2**63:
            raise ArgumentError(f"keep_bytes takes a number of bytes, got {keep_bytes!r}")
        if not state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED):
            raise DriverError(f"{state.device.name} has no memory pools with this driver")
        self._resource = PoolResource(context, target, nbytes)
        self._captures, self._spare = state.streams.captures, self._resource.blocks.spare
        self._elements: dict[Any, _Element] = {}

    @property
    def handle(self) -> int:
        """The `CUmemoryPool`."""
        self._acquire_lease()
        return self._resource.blocks.handle

    @property
    def used_bytes(self) -> int:
        """The memory that live buffers take, each rounded up to the size of its block."""
        self._acquire_lease()
        return self._resource.blocks.used_bytes

    @property
    def reserved_bytes(self) -> int:
        """The device memory that the pool holds, whether or not a buffer uses it."""
        with self._resource.activated():
            return self._resource.blocks.reserved_bytes()

    def alloc(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """Return a buffer of undefined content, in C order."""
        pool = self._resource
        if self._captures and (temporary := allocate_in_capture(pool, shape, dtype)):
            return Buffer(temporary)
        try:
            element = self._elements[dtype]
        except (KeyError, TypeError):  # A list cannot be a key, but it is a valid dtype or shape.
            element = self._new_element(dtype)
        try:
            layout, nbytes, free_list = element.plans.get(shape) or element.new_plan(shape)
        except TypeError:
            layout, nbytes, free_list = element.new_plan(Layout.packed(shape, "u1").shape)
        try:
            block = (free_list or self._spare).popitem()[0]
        except KeyError:
            block = None
        if block is None or not block.min_bytes <= nbytes <= block.nbytes:
            if block:
                self._spare[block] = None
            block = pool.take_block(layout, nbytes)
        allocation = PooledAllocation(pool, block, layout, element.type_key)
        if pool.set_usable_bytes:
            pool.set_usable_bytes(block.address, nbytes or 1, pool.blocks.stream)
        return Buffer(allocation)

    def upload(self, array: object, dtype: DTypeLike | None = None) -> Buffer:
        """Return a buffer with a copy of a host array. Python numbers and lists need a `dtype`."""
        content = convert_in_order(self._resource, array, partial(host_content, dtype=dtype))
        buffer = self.alloc(content.shape, content.dtype)
        filled(buffer._resource, content)
        return buffer

    def trim(self) -> None:
        """Wait for the pool's stream, and give all the memory that no buffer uses back to the device."""
        self._acquire_lease()
        self._resource.release_unused()

    def _new_element(self, dtype: Any) -> _Element:
        element = _Element(self._resource.blocks, dtype)
        with contextlib.suppress(TypeError):
            self._elements[dtype] = element
        return element

    def _summary(self) -> str:
        return f"{self._resource.blocks.handle:#x}"
