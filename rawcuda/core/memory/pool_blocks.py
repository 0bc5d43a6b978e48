"""The blocks that a pool has taken from the driver, and the free lists on which the unused ones wait.

The driver's pool splits and merges memory. In front of it, rawcuda keeps dropped blocks by size class,
because one call through ctypes costs more than all the rest of an allocation.
"""

from __future__ import annotations

import contextlib
import operator
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_uint64
from functools import partial
from typing import Any, TypeAlias

from rawcuda import raw
from rawcuda.core.lifetime.address_map import AddressRange
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.fast_calls import as_param
from rawcuda.core.memory.source import MemorySource
from rawcuda.core.memory.virtual import location_of
from rawcuda.raw.calls import bare, error_for

# The keys are the blocks, newest last. A dict lets a weak reference's callback add one without Python code.
FreeList: TypeAlias = "dict[PoolBlock, object]"

_MIN_BLOCK_BYTES = 512
_CLASSES_PER_DOUBLING = 16  # A block is therefore at most 6.25% larger than its buffer.
# All blocks together may exceed the peak in use by this share, plus this many bytes. Past that, unused blocks
# go back to the driver, which can merge them for other sizes.
_SPARE_SHARE, _SPARE_BYTES = 0.05, 32 << 20


def size_class(nbytes: int) -> int:
    """Round a size up to that of the blocks which serve it."""
    step = max((1 << nbytes.bit_length()) // (2 * _CLASSES_PER_DOUBLING), _MIN_BLOCK_BYTES)
    return nbytes + -nbytes % step or step


class PoolBlock(MemorySource):
    """Memory from the driver's pool, which serves one buffer after another."""

    __slots__ = ("address", "allocation", "blocks", "entry", "nbytes", "on_lease_end", "watch")

    kind = "pooled"
    is_owned = True

    def __init__(self, blocks: PoolBlocks, address: int, nbytes: int, free_list: FreeList) -> None:
        self.blocks, self.address, self.nbytes = blocks, address, nbytes
        self.allocation: Callable[[], Any] = _no_allocation  # This is a weak reference to its present user.
        self.watch: weakref.ref[Any] | None = None  # This calls `on_lease_end` when that user's lease goes.
        self.on_lease_end: Callable[[object], None] | None = partial(free_list.__setitem__, self)
        self.entry = AddressRange[Any](address, nbytes, self.present_allocation, is_owned=True)

    def present_allocation(self) -> Any:
        return self.allocation()

    def grant_access(self, home: ContextState, peer: ContextState) -> None:
        grant = raw.CUmemAccessDesc(location_of(peer.device), raw.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        peer.cu.cuMemPoolSetAccess(self.blocks.handle, grant, 1)


class PoolBlocks:
    """A `CUmemoryPool` and the blocks that were taken from it. The context must be current to construct it.

    This does not refer to the pool's resource, so it can serve as that resource's release.
    """

    def __init__(self, state: ContextState, stream: int, keep_bytes: int) -> None:
        self.state, self.stream, self.keep_bytes = state, stream, keep_bytes
        self.blocks: set[PoolBlock] = set()
        self.free_lists: dict[int, FreeList] = {}
        self._spent: FreeList = {}  # These blocks are not reusable, and wait to go back to the driver.
        self.lock = threading.RLock()
        self._total_bytes = self._peak_bytes = 0
        self._allocate, self._free = (
            bare(state.cu, "cuMemAllocFromPoolAsync"),
            bare(state.cu, "cuMemFreeAsync"),
        )
        properties = raw.CUmemPoolProps(raw.CU_MEM_ALLOCATION_TYPE_PINNED, location=location_of(state.device))
        state.cu.cuMemPoolCreate(handle := raw.CUmemoryPool(), properties)
        self.handle = handle.value or 0

    @property
    def unused_bytes(self) -> int:
        with self.lock:
            return sum(map(operator.mul, self.free_lists, map(len, self.free_lists.values())))

    @property
    def has_excess(self) -> bool:
        return bool(self._spent) or self.unused_bytes > self.keep_bytes

    def free_list(self, nbytes: int) -> FreeList:
        """Return the free list for blocks of exactly this size."""
        with self.lock:
            return self.free_lists.setdefault(nbytes, {})

    def new_block(self, nbytes: int, *, is_reusable: bool) -> PoolBlock:
        """Take a block from the driver. A reusable one has the size of a class.

        The caller must be in relaxed capture mode.
        """
        with self.lock:
            self._give_back_spent()
            if self._total_bytes + nbytes > min(self._budget, self.keep_bytes):
                in_use = self._total_bytes - self.unused_bytes + nbytes
                self._peak_bytes = max(self._peak_bytes, in_use)
                self.release_unused(keep_bytes=min(self._budget - in_use, self.keep_bytes))
            address, pool, stream = c_uint64(), self.handle, self.stream
            if status := self._allocate(byref(address), as_param(nbytes), as_param(pool), as_param(stream)):
                raise error_for(
                    self.state.cu, "cuMemAllocFromPoolAsync", (None, nbytes, pool, stream), status
                )
            block = PoolBlock(
                self, address.value, nbytes, self.free_list(nbytes) if is_reusable else self._spent
            )
            self.blocks.add(block)
            self._total_bytes += nbytes
            self.state.addresses.add(block.entry)
            return block

    def release_unused(self, keep_bytes: int) -> None:
        """Give unused blocks back to the driver, largest first, until at most `keep_bytes` of them are left.

        The caller must be in relaxed capture mode.
        """
        with self.lock:
            self._give_back_spent()
            excess = self.unused_bytes - keep_bytes
            for nbytes in sorted(self.free_lists, reverse=True) if excess > 0 else ():
                free_list = self.free_lists[nbytes]
                with contextlib.suppress(KeyError):  # Another thread took the last one.
                    while free_list and excess > 0:
                        self._give_back(free_list.popitem()[0])
                        excess -= nbytes

    def destroy(self) -> None:
        cu = self.state.cu
        if not self.state.is_alive():  # A pool belongs to no context, so a reset has not freed it.
            for block in self.blocks:
                cu.cuMemFree(block.address)
            cu.cuMemPoolDestroy(self.handle)
            return
        with self.state.activated():
            for block in list(self.blocks):
                self._give_back(block)
            cu.cuStreamSynchronize(self.stream)
            cu.cuMemPoolDestroy(self.handle)

    @property
    def _budget(self) -> int:
        return int(self._peak_bytes * (1 + _SPARE_SHARE)) + _SPARE_BYTES

    def _give_back_spent(self) -> None:
        while self._spent:
            self._give_back(self._spent.popitem()[0])

    def _give_back(self, block: PoolBlock) -> None:
        self.blocks.discard(block)
        self._total_bytes -= block.nbytes
        self.state.addresses.discard(block.entry)
        block.on_lease_end = None  # This and the entry are reference cycles.
        del block.entry
        if status := self._free(as_param(block.address), as_param(self.stream)):
            raise error_for(self.state.cu, "cuMemFreeAsync", (block.address, self.stream), status)


def _no_allocation() -> None:
    return None
