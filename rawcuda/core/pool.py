"""Stream-ordered pools: memory that is reused without waiting for the device.

The driver's pool does the work. In front of it, a block whose buffer has gone waits on a shelf for the next
buffer of the same shape, since a call through ctypes costs more than all the rest. The end of the buffer's
lease puts it there, with no Python code.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable
from ctypes import byref, c_uint64
from functools import partial
from typing import TYPE_CHECKING, Any

from rawcuda import raw
from rawcuda.core.allocation import Allocation, checked_size, with_room
from rawcuda.core.buffer import Buffer, kind_token
from rawcuda.core.layout import Layout, ShapeLike, traits_of
from rawcuda.core.lifetime import Lease, Owner, Resource
from rawcuda.core.queues import Queue, StreamLike, queue_for
from rawcuda.core.state import ContextState
from rawcuda.core.upload import content_of, filled
from rawcuda.core.virtual import location_of
from rawcuda.core.waiting import for_streams
from rawcuda.errors import ArgumentError, DriverError, OutOfMemoryError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_new, _weakly = object.__new__, weakref.ref
_LEAST_COUNTED_BYTES = 64 << 10
_UNUSED: dict[str, Any] = {
    **dict.fromkeys(("parent", "lease", "ticket", "origin", "contents", "host_address")),
    **dict.fromkeys(("holders", "children"), frozenset()),
    **dict.fromkeys(("read_only", "is_global"), False),
    "fate": "",
    "targets": (),
}


class _Block:
    """Memory from the driver's pool, which one buffer after another has."""

    __slots__ = ("address", "current", "fields", "kind", "layout", "run", "shelf", "shelve", "watch")
    address: int
    current: Callable[[], Allocation | None]
    fields: dict[str, Any]  # of each `_Lent` that has it
    kind: object
    layout: Layout
    run: int
    shelf: dict[_Block, object]
    shelve: Callable[[object], None]
    watch: object

    def __call__(self) -> Allocation | None:
        return self.current()


class _Lent(Allocation):
    """It skips its constructors, and has sets of its own only once something depends on it."""

    is_entangled = False
    parent: Reservoir

    def add_holder(self, holder: Any) -> None:
        self._entangle()
        super().add_holder(holder)

    def detach(self) -> None:
        self._entangle()
        super().detach()

    def open_to(self, peer: ContextState) -> None:
        grant = raw.CUmemAccessDesc(location_of(peer.device), raw.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        peer.cu.cuMemPoolSetAccess(self.parent.handle, grant, 1)

    def _entangle(self) -> None:
        with self.parent.lock:
            if not self.is_entangled:
                self.holders, self.children, self.is_entangled = set(), set(), True


class _Pooled(Buffer):
    _is_view, _own_fate = False, ""
    _resource: _Lent

    def close(self) -> None:
        """Give the memory back in the order of the pool's stream. This does not wait."""
        memory = self._resource
        if memory.is_entangled or memory.state.locate or self._own_fate:
            self._invalidate()
            if memory.state.locate:  # debug mode must see each free
                memory.parent.clear_shelves()
        else:
            memory.fate = memory.fate or "was closed"
            memory.lease = memory.ticket = None

    def __exit__(self, *_details: object) -> None:
        self.close()


_Pooled.__name__ = "Buffer"


class _Stock:
    """What the pool's release needs. It does not refer to the pool, which can therefore be collected."""

    def __init__(self, state: ContextState, handle: int, stream: int) -> None:
        self.state, self.handle, self.stream = state, handle, stream
        self.blocks: set[_Block] = set()

    def free(self, block: _Block) -> None:
        self.blocks.discard(block)
        del block.shelf, block.shelve  # cycles
        self.state.registry.remove_owned(block.address)
        self.state.cu.cuMemFreeAsync(block.address, self.stream)

    def release(self) -> None:
        if not self.state.is_alive():  # a pool is in no context, so a reset has not freed it
            for block in self.blocks:
                self.state.cu.cuMemFree(block.address)
            self.state.cu.cuMemPoolDestroy(self.handle)
            return
        with self.state.active() as cu:
            for block in list(self.blocks):
                self.free(block)
            cu.cuStreamSynchronize(self.stream)
            cu.cuMemPoolDestroy(self.handle)


class Reservoir(Resource):
    noun = "pool"

    def __init__(self, context: Resource, queue: ContextState | Queue, keep_bytes: int) -> None:
        state, self.keep_bytes, self.lock = context.state, keep_bytes, threading.RLock()
        self._bytes_since_clearing = 0
        self.shelves: dict[object, dict[_Block, object]] = {}
        properties = raw.CUmemPoolProps(raw.CU_MEM_ALLOCATION_TYPE_PINNED, location=location_of(state.device))
        with context.use(*[queue] if isinstance(queue, Queue) else ()) as cu:
            cu.cuMemPoolCreate(handle := raw.CUmemoryPool(), properties)
            self.handle = handle.value or 0
            self._stock = _Stock(state, self.handle, queue.stream)
            super().__init__(context, "a pool", self._stock.release, needs=getattr(queue, "lease", None))
            state.pools.add(self)
            cu.cuMemPoolSetAttribute(
                handle, raw.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, byref(c_uint64(keep_bytes))
            )

    def new_block(self, key: object, layout: Layout) -> _Block:
        state, stock, block = self.state, self._stock, _Block()
        nbytes, address = checked_size(layout), raw.CUdeviceptr()
        with self.use() as cu, self.lock:
            # The driver can use a shelved block for other shapes only once it has it back.
            self._bytes_since_clearing += max(nbytes, _LEAST_COUNTED_BYTES)
            if state.locate or self._bytes_since_clearing > self.keep_bytes:
                self.clear_shelves()
            allocate = partial(cu.cuMemAllocFromPoolAsync, address, nbytes or 1, self.handle, stock.stream)
            try:
                allocate()
            except OutOfMemoryError:
                with_room(state, layout, allocate)
            traits = traits_of(layout)
            block.address, block.layout, block.run, block.current = (
                address.value,
                layout,
                traits.run,
                _nothing,
            )
            block.kind = kind_token(state, block.address, layout.dtype, traits.is_whole, None)
            block.fields = _UNUSED | {
                "state": state, "address": block.address, "layout": layout, "traits": traits,
                "nbytes": nbytes, "label": traits.label, "made_at": state.locate and state.locate(),
            }  # fmt: skip
            block.shelf = self.shelves.setdefault(key, {})
            block.shelve = partial(block.shelf.__setitem__, block)
            stock.blocks.add(block)
            state.registry.add_owned(block.address, nbytes, block)
        return block

    def clear_shelves(self) -> None:
        with self.lock, self.state.active():
            self._bytes_since_clearing = 0
            for shelf in self.shelves.values():
                with contextlib.suppress(KeyError):
                    while True:
                        self._stock.free(shelf.popitem()[0])
            in_use = {id(block.shelf) for block in self._stock.blocks}
            self.shelves = {key: shelf for key, shelf in self.shelves.items() if id(shelf) in in_use}

    def trim(self) -> None:
        if lease := self.lease:
            with self.state.active() as cu:
                self.clear_shelves()
                for_streams(self.state, only=self._stock.stream)
                # Only this tells the driver that the frees are done.
                cu.cuStreamSynchronize(self._stock.stream)
                cu.cuMemPoolTrimTo(self.handle, 0)
            del lease

    def invalidate(self, fate: str = "") -> None:
        super().invalidate(fate)
        self.shelves = {}
        for block in self._stock.blocks.copy():
            if (memory := block.current()) and memory not in self.state.detached:
                memory.invalidate(fate or "was closed with its pool")


class Pool(Owner[Reservoir]):
    """Allocates and frees in the order of one stream, and so never waits for the device.

    A buffer's memory may be given out again as soon as it is closed or dropped. So work on it in other
    streams must come, through `Stream.wait`, after its allocation and before that.
    """

    __slots__ = ()

    def __init__(self, context: Resource, stream: StreamLike, keep_bytes: int) -> None:
        queue, device = queue_for(context, stream), context.state.device
        if not isinstance(queue, ContextState | Queue):
            raise ArgumentError(
                "a pool outlasts one call, so it takes another library's stream through ctx.wrap_stream"
            )
        if not isinstance(keep_bytes, int) or not 0 <= keep_bytes < 2**63:
            raise ArgumentError(f"keep_bytes takes a number of bytes, got {keep_bytes!r}")
        if not device._attribute(raw.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED):
            raise DriverError(f"{device.name} has no memory pools with this driver")
        self._resource = Reservoir(context, queue, keep_bytes)

    @property
    def handle(self) -> int:
        """The `CUmemoryPool`."""
        self._hold()
        return self._resource.handle

    def alloc(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """A buffer of undefined content, in C order."""
        pool = self._resource
        if pool.state.captures:
            pool.state.refuse_in_capture("allocate")
        try:
            block = pool.shelves[shape, dtype].popitem()[0]
        except (KeyError, TypeError):
            block = self._new_block(shape, dtype)
        memory, lease, buffer = _new(_Lent), Lease(), _new(_Pooled)
        memory.__dict__ = block.fields.copy()
        memory.parent, memory.lease, memory.ticket = pool, lease, lease
        block.current, block.watch = _weakly(memory), _weakly(lease, block.shelve)
        buffer._resource, buffer._address, buffer._layout = memory, block.address, block.layout
        buffer._kind, buffer._run = block.kind, block.run
        # Last, so that a close in another thread either finds this buffer or is found here.
        lease.needs = pool.lease or pool.hold()
        return buffer

    def upload(self, array: object, dtype: DTypeLike | None = None) -> Buffer:
        """A buffer with a copy of an array. Python numbers and lists need a `dtype`."""
        content = content_of(array, dtype)
        return filled(self.alloc(content.shape, content.dtype), content)

    def trim(self) -> None:
        """Wait for the pool's stream, and give all the memory that no buffer has back to the device."""
        self._hold()
        self._resource.trim()

    def _new_block(self, shape: ShapeLike, dtype: DTypeLike) -> _Block:
        pool, layout = self._resource, Layout.packed(shape, dtype)
        key: object = shape, dtype
        if not isinstance(shape, Hashable) or not isinstance(dtype, Hashable):
            key = layout.shape, layout.dtype
            with contextlib.suppress(KeyError):
                return pool.shelves[key].popitem()[0]
        return pool.new_block(key, layout)

    def _summary(self) -> str:
        return f"{self._resource.handle:#x}"


def _nothing() -> None:
    return None
