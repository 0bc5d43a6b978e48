"""The memory that a pool has taken from the driver, and the free lists on which its unused blocks wait.

An allocation takes a block from the first of these places that has one. Each is slower than the one before.

1. The free list of its size class.
2. The newest block, if that is unused. Until another block is cut, it serves any size that fits.
3. The free lists of the next few classes.
4. The heap, if need be after all unused blocks have been merged back into it.
5. A new segment from the driver's pool, which gets the empty segments back first and can remap them.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_uint64
from functools import partial
from typing import Any, TypeAlias

from rawcuda import raw
from rawcuda.core.lifetime.address_map import AddressRange
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.memory.pool_heap import Heap, class_bytes, size_class
from rawcuda.core.memory.source import MemorySource
from rawcuda.core.memory.virtual import location_of

# The keys are the blocks, newest last. A dict lets a weak reference's callback add one without Python code,
# and lets any thread take one without a lock.
FreeList: TypeAlias = "dict[PoolBlock, object]"

_SEGMENT_BYTES = 32 << 20  # The driver's pool grows in steps of this size.
_NEARBY_CLASSES = 4


class PoolBlock(MemorySource):
    """A part of a pool's segment, which serves one buffer after another."""

    __slots__ = ("address", "allocation", "blocks", "entry", "min_bytes", "nbytes", "on_lease_end", "watch")

    kind = "pooled"
    is_owned = True

    def __init__(self, blocks: PoolBlocks, address: int, nbytes: int, free_list: FreeList) -> None:
        self.blocks, self.address, self.nbytes = blocks, address, nbytes
        self.min_bytes = 0  # A smaller buffer would waste too much of the block.
        self.allocation: Callable[[], Any] = _nothing  # This is a weak reference to its present user.
        self.watch: Callable[[], Any] = _nothing  # This is a weak reference to that user's lease.
        self.on_lease_end: Callable[[object], None] | None = partial(free_list.__setitem__, self)
        self.entry = self.new_entry()

    def new_entry(self) -> AddressRange[Any]:
        """Return an entry for the context's address map, which leads to whichever buffer uses the block."""
        return AddressRange(self.address, self.nbytes, lambda: self.allocation(), True)

    def grant_access(self, home: ContextState, peer: ContextState) -> None:
        grant = raw.CUmemAccessDesc(location_of(peer.device), raw.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        peer.cu.cuMemPoolSetAccess(self.blocks.handle, grant, 1)


class PoolBlocks:
    """A `CUmemoryPool` and the blocks that were cut from it. The context must be current to construct it.

    This does not refer to the pool's resource, so it can serve as that resource's release.
    """

    def __init__(self, state: ContextState, stream: int, keep_bytes: int) -> None:
        self.state, self.stream, self.keep_bytes = state, stream, keep_bytes
        self.blocks: set[PoolBlock] = set()
        self.spare: FreeList = {}  # The newest block waits here.
        self.free_lists: list[FreeList] = []  # There is one for each class, up to the largest that was used.
        self._spent: FreeList = {}  # These blocks are not reusable, and wait to go back to the driver.
        self._unclassed: set[PoolBlock] = set()  # These return to `spare`. There is rarely more than one.
        self._heap, self._lock = Heap(), threading.RLock()
        # A driver that checks addresses must see each block as an allocation of its own.
        self._splits = not state.capabilities.checks_addresses
        properties = raw.CUmemPoolProps(raw.CU_MEM_ALLOCATION_TYPE_PINNED, location=location_of(state.device))
        state.cu.cuMemPoolCreate(handle := raw.CUmemoryPool(), properties)
        self.handle = handle.value or 0

    @property
    def used_bytes(self) -> int:
        with self._lock:
            self._classify_newest()
            return self._heap.total_bytes - self._unused_bytes

    @property
    def has_excess(self) -> bool:
        with self._lock:
            return bool(self._spent) or self._unused_bytes > self.keep_bytes

    def free_list(self, number: int) -> FreeList:
        """Return the free list of a size class."""
        while number >= len(self.free_lists):
            self.free_lists.append({})
        return self.free_lists[number]

    def find_block(self, number: int) -> PoolBlock | None:
        """Return a block for a size class out of the memory that the pool has, or None."""
        for free_list in filter(None, self.free_lists[number : number + _NEARBY_CLASSES + 1]):
            with contextlib.suppress(KeyError):  # Another thread took the last one.
                return free_list.popitem()[0]
        with self._lock:
            self._classify_newest()
            if not self._splits:
                return None
            nbytes = class_bytes(number)
            if (address := self._heap.take(nbytes)) is None:
                # Merging only as many as it takes would leave the heap far more fragmented.
                for block in self._take_unused_blocks():
                    self._merge(block)
                address = self._heap.take(nbytes)
            return None if address is None else self._new_block(address, nbytes, is_reusable=True)

    def grow(self, nbytes: int, *, is_reusable: bool) -> PoolBlock:
        """Return a block from a new segment. A reusable one must have the size of a class.

        The caller must have made the context current, and be in relaxed capture mode.
        """
        segment_bytes = nbytes + -nbytes % _SEGMENT_BYTES if self._splits and is_reusable else nbytes
        with self._lock:
            room = max(_SEGMENT_BYTES - self.used_bytes - segment_bytes, 0)
            self.release_unused(keep_bytes=min(room, self.keep_bytes))
            address = raw.CUdeviceptr()
            try:
                self.state.cu.cuMemAllocFromPoolAsync(address, segment_bytes, self.handle, self.stream)
            finally:  # Ctrl-C is likeliest during this slow call, and is raised once it has succeeded.
                if address.value:
                    self._heap.add_segment(address.value, segment_bytes, nbytes)
            return self._new_block(address.value, nbytes, is_reusable)

    def release_unused(self, keep_bytes: int) -> None:
        """Give empty segments back to the driver, until at most `keep_bytes` are unused or none is empty.

        The caller must have made the context current, and be in relaxed capture mode.
        """
        with self._lock:
            self._classify_newest()
            while self._spent:
                self._merge(self._spent.popitem()[0])
            excess, unused = self._unused_bytes - keep_bytes, self._take_unused_blocks()
            while True:
                while (excess > 0 or not self._splits) and (segment := self._heap.pop_empty_segment()):
                    self.state.cu.cuMemFreeAsync(segment[0], self.stream)
                    excess -= segment[1]
                if excess <= 0 or (block := next(unused, None)) is None:
                    return
                self._merge(block)

    def recover_lost_ranges(self) -> None:
        """Undo the harm of Ctrl-C while a block was being cut, which can lose the whole rest of a segment."""
        with self._lock:
            self._heap.recover({block.address: block.nbytes for block in self.blocks})

    def reserved_bytes(self) -> int:
        code = raw.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        self.state.cu.cuMemPoolGetAttribute(self.handle, code, byref(nbytes := c_uint64()))
        return nbytes.value

    def destroy(self) -> None:
        cu, segments = self.state.cu, self._heap.segments
        for block in list(self.blocks):
            self._forget(block)
        if not self.state.is_alive():  # A pool belongs to no context, so a reset has not freed it.
            for start in segments:
                cu.cuMemFree(start)
            cu.cuMemPoolDestroy(self.handle)
            return
        with self.state.activated():
            for start in segments:
                cu.cuMemFreeAsync(start, self.stream)
            cu.cuStreamSynchronize(self.stream)
            cu.cuMemPoolDestroy(self.handle)

    @property
    def _unused_bytes(self) -> int:
        listed = sum(class_bytes(n) * len(blocks) for n, blocks in enumerate(self.free_lists) if blocks)
        return self._heap.free_bytes + listed + sum(block.nbytes for block in [*self.spare, *self._spent])

    def _new_block(self, address: int, nbytes: int, is_reusable: bool) -> PoolBlock:
        block = PoolBlock(self, address, nbytes, self.spare if is_reusable else self._spent)
        if is_reusable:
            # A small buffer that lived long would keep a large segment from going back to the driver.
            block.min_bytes = 0 if self._splits and nbytes <= 2 * _SEGMENT_BYTES else nbytes // 2 - 256
            self._unclassed.add(block)
        self.blocks.add(block)
        self.state.addresses.add(block.entry)
        return block

    def _classify_newest(self) -> None:
        """Make the newest block one of a size class. If a smaller buffer is using it, it shrinks to fit."""
        for block in list(self._unclassed):
            # While the lease is held, the block stays in use.
            lease, user = block.watch(), block.allocation()
            if lease is None and self.spare.pop(block, block) is block:
                continue  # Another thread has just taken it.
            self._unclassed.discard(block)
            if lease and user and user.lease is lease and self._splits:
                self._shrink(block, class_bytes(size_class(user.layout.nbytes)))
            free_list = self.free_list(size_class(block.nbytes))
            block.min_bytes, block.on_lease_end = 0, partial(free_list.__setitem__, block)
            if lease is None:
                free_list[block] = None
            else:
                block.watch = weakref.ref(lease, block.on_lease_end)

    def _shrink(self, block: PoolBlock, nbytes: int) -> None:
        if (surplus := block.nbytes - nbytes) > 0:
            old, block.nbytes = block.entry, nbytes
            block.entry = block.new_entry()
            self.state.addresses.replace(old, block.entry)
            self._heap.give_back(block.address + nbytes, surplus)

    def _take_unused_blocks(self) -> Iterator[PoolBlock]:
        """Take the blocks off the free lists one by one, largest first."""
        for free_list in filter(None, reversed(self.free_lists)):
            with contextlib.suppress(KeyError):
                while True:
                    yield free_list.popitem()[0]

    def _merge(self, block: PoolBlock) -> None:
        self._forget(block)
        self._heap.give_back(block.address, block.nbytes)

    def _forget(self, block: PoolBlock) -> None:
        self.blocks.discard(block)
        self.state.addresses.discard(block.entry)
        block.on_lease_end = None  # This and the entry are reference cycles.
        del block.entry


def _nothing() -> None:
    return None
