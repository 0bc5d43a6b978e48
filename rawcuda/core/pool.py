"""Stream-ordered pools, whose memory is reused without waiting for the device."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, TypeAlias

from rawcuda import raw
from rawcuda.core.buffer import Buffer
from rawcuda.core.lifetime.closeable import Closeable
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import type_key_for
from rawcuda.core.memory.pool_blocks import FreeList
from rawcuda.core.memory.pool_resource import PooledAllocation, PoolResource
from rawcuda.core.ordering.streams import BorrowedStream, StreamLike, resolve_stream
from rawcuda.core.transfer.upload import filled, host_content
from rawcuda.core.types.layout import Layout, ShapeLike, checked_size
from rawcuda.errors import ArgumentError, DriverError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# This is what an allocation needs for one shape and dtype: the layout, the type key, and where to find a
# block.
_Recipe: TypeAlias = tuple[Layout, object, FreeList]

_MAX_RECIPES = 1 << 14
_BLOCK_ALIGNMENT = 256  # The driver aligns every block at least this well.


class Pool(Closeable[PoolResource]):
    """Allocates and frees in the order of one stream, and so never waits for the device.

    A buffer's memory may be given out again as soon as the buffer is closed or dropped. Work on it in another
    stream must therefore be ordered, with `Stream.wait`, after its allocation and before that moment.
    """

    __slots__ = ("_captures", "_elements", "_recipes")

    def __init__(self, context: Resource, stream: StreamLike, keep_bytes: int) -> None:
        state, target = context.state, resolve_stream(context, stream)
        if isinstance(target, BorrowedStream):
            raise ArgumentError(
                "a pool outlasts one call, so it takes another library's stream through ctx.wrap_stream"
            )
        if not isinstance(keep_bytes, int) or not 0 <= keep_bytes < 2**63:
            raise ArgumentError(f"keep_bytes takes a number of bytes, got {keep_bytes!r}")
        if not state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED):
            raise DriverError(f"{state.device.name} has no memory pools with this driver")
        self._resource = PoolResource(context, target, keep_bytes)
        self._captures = state.streams.captures
        self._recipes: dict[tuple[Any, Any], _Recipe] = {}
        self._elements: dict[Any, tuple[Layout, object]] = {}  # This has each dtype's layout and type key.

    @property
    def handle(self) -> int:
        """The `CUmemoryPool`."""
        self._acquire_lease()
        return self._resource.blocks.handle

    def alloc(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """Return a buffer of undefined content, in C order."""
        pool = self._resource
        if self._captures:
            pool.state.refuse_in_capture("allocate")
        try:
            recipe, is_key = self._recipes.get((shape, dtype)), True
        except TypeError:  # A list cannot be a key, but it is a valid shape or dtype.
            recipe, is_key = None, False
        layout, type_key, free_list = recipe or self._new_recipe(shape, dtype, is_key)
        try:
            block = free_list.popitem()[0]
        except KeyError:
            block = pool.take_block(layout)
        allocation = PooledAllocation(pool, block, layout, type_key)
        if pool.set_usable_bytes:
            pool.set_usable_bytes(block.address, layout.nbytes or 1, pool.blocks.stream)
        return Buffer(allocation)

    def upload(self, array: object, dtype: DTypeLike | None = None) -> Buffer:
        """Return a buffer with a copy of a host array. Python numbers and lists need a `dtype`."""
        content = host_content(array, dtype)
        buffer = self.alloc(content.shape, content.dtype)
        filled(buffer._resource, content)
        return buffer

    def trim(self) -> None:
        """Wait for the pool's stream, and give all the memory that no buffer uses back to the device."""
        self._acquire_lease()
        self._resource.release_unused()

    def _new_recipe(self, shape: Any, dtype: Any, is_key: bool) -> _Recipe:
        pool = self._resource
        try:
            element, type_key = self._elements[dtype]
        except (KeyError, TypeError):
            element = Layout.packed((), dtype)
            type_key = type_key_for(pool.state, _BLOCK_ALIGNMENT, element.dtype, is_addressable=True)
            with contextlib.suppress(TypeError):
                self._elements[dtype] = element, type_key
        layout = element.repeated(shape)
        recipe = layout, type_key, pool.free_list_for(checked_size(layout))
        if len(self._recipes) >= _MAX_RECIPES:
            self._recipes.clear()
        if is_key:
            self._recipes[shape, dtype] = recipe
        return recipe

    def _summary(self) -> str:
        return f"{self._resource.blocks.handle:#x}"
