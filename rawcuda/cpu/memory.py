"""The simulated address space: regions, the bytes behind them, and what lies near an address."""

from __future__ import annotations

import bisect
import ctypes
import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from rawcuda import raw
from rawcuda.cpu.status import require
from rawcuda.spans import NEAR_NULL, Span, SpanTable, nearest

# This is an array with one value for each thread, or one for all of them. Its dtype depends on the PTX type.
Lanes: TypeAlias = Any

# Device addresses come from a range that no host uses. Only a reservation that asks for a particular address
# gets one of HINTED_ADDRESSES. The others are never handed out twice.
DEVICE_ADDRESSES = range(0x2000_0000_0000, 0x5000_0000_0000)
HINTED_ADDRESSES = range(DEVICE_ADDRESSES.start, 0x2C00_0000_0000)
POISON = 0xCD

_FIRST_AUTOMATIC_ADDRESS = 0x3000_0000_0000
_GAP_BYTES = 1 << 18
_MAX_FREED_REGIONS = 4096


class Store:
    """The host memory behind one or more regions, with a view of it for each size of unsigned integer."""

    def __init__(self, data: Lanes) -> None:
        self.bytes = data
        self.views = {size: data[: len(data) // size * size].view(f"u{size}") for size in (1, 2, 4, 8)}
        # This has a set bit for each bit that was never written. It is None if there is no such bit, if that
        # is not tracked, or if the host can write the memory without the driver's knowledge.
        self.unwritten: Store | None = None

    @classmethod
    def filled(cls, nbytes: int, byte: int) -> Store:
        """Return a store of at least `nbytes`, in which each byte has one value."""
        words = -(-nbytes // 8)
        data = np.full(words, byte * 0x0101010101010101, np.uint64) if byte else np.zeros(words, np.uint64)
        return cls(data.view(np.uint8))

    @classmethod
    def poisoned(cls, nbytes: int) -> Store:
        """Return a store that is filled with POISON, which exposes programs that expect zeros."""
        return cls.filled(nbytes, POISON)

    def unwritten_in(self, rows: Lanes) -> Lanes | None:
        """Return the part of `unwritten` that stands for a view of this store's bytes."""
        if self.unwritten is None:
            return None
        offset = rows.ctypes.data - self.bytes.ctypes.data
        return np.ndarray(rows.shape, np.uint8, self.unwritten.bytes, offset, rows.strides)


def host_bytes(address: int, nbytes: int) -> Lanes:
    """Return a uint8 array over the host memory at an address, without copying it."""
    return np.frombuffer(memoryview((ctypes.c_ubyte * nbytes).from_address(address)), np.uint8)


@dataclass(eq=False)
class Pool:
    """What a CUmemoryPool handle refers to. Its regions share its `access`, so changes apply to them."""

    access: dict[int, int]
    used_bytes: int = 0


@dataclass(eq=False)
class Region(Span):
    """A range of memory that kernels can address, such as one allocation or one global.

    Its three sizes differ only after `set_usable_bytes`. Kernels are checked against `nbytes`, new copies and
    fills against `usable_bytes`, and `allocated_bytes` counts against the device's memory.
    """

    kind: Literal[
        "device",
        "pinned",
        "registered",
        "managed",
        "global",
        "constant",
        "arguments",
        "heap",
        "shared",
        "mapped",
    ]
    store: Store | None = None  # It is None once freed, and for shared memory, which each batch has anew.
    offset: int = 0  # The region starts at this byte of the store.
    device: int | None = None  # It is None if every device can reach the region.
    owner: object = None  # This is a context, a pool, or the physical memory of a mapping.
    access: dict[int, int] | None = None  # Mappings and pools have CU_MEM_ACCESS_FLAGS_* for each device.
    allocated_in: object = None  # This is the context that allocated it, which need not be its owner.
    allocated_bytes: int = field(init=False)
    usable_bytes: int = field(init=False)
    resize_count: int = 0

    def __post_init__(self) -> None:
        self.allocated_bytes = self.usable_bytes = self.nbytes

    def why_forbidden(self, device: int, *, writes: bool) -> str | None:
        """Return a clause that says why a device may not access this, or None. It ignores peer access."""
        granted = raw.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if self.access is None else self.access.get(device)
        if not granted:
            return f"to which device {device} has not been given access"
        is_read_only = granted == raw.CU_MEM_ACCESS_FLAGS_PROT_READ or self.kind in ("constant", "arguments")
        return "which is read-only" if writes and is_read_only else None

    def bytes_at(self, address: int, nbytes: int) -> Lanes:
        assert self.store
        first = self.offset + address - self.start
        return self.store.bytes[first : first + nbytes]


class RegionTable(SpanTable[Region]):
    """Regions by address. It remembers the most recently freed ones, to explain a use after free."""

    def __init__(self, regions: Iterable[Region] = ()) -> None:
        super().__init__(regions)
        self.freed: deque[Region] = deque(maxlen=_MAX_FREED_REGIONS)
        self._start_array: Lanes = None

    def add(self, span: Region) -> Region:
        self._start_array = None
        return super().add(span)

    def remove(self, span: Region) -> None:
        super().remove(span)
        self._start_array = span.store = span.owner = span.allocated_in = None
        if span.kind != "registered":  # The host still has that memory, and may use it for anything.
            self.freed.append(span)

    def indices_of(self, addresses: Lanes) -> Lanes:
        """Return, for each address, the index of the last region that starts at or before it, or -1."""
        if self._start_array is None:
            # Each launch adds a region. Converting a large table for a few addresses would slow every launch.
            if len(self._starts) > 8 * len(addresses):
                return np.array([bisect.bisect(self._starts, address) - 1 for address in addresses.tolist()])
            self._start_array = np.array(self._starts, np.uint64)
        return np.searchsorted(self._start_array, addresses, "right") - 1

    def find_freed(self, address: int) -> Region | None:
        """Return the freed region that last held an address, unless a live one holds it now."""
        return (
            None if self.find(address) else next((r for r in reversed(self.freed) if r.holds(address)), None)
        )

    def describe_miss(self, address: int, nbytes: int) -> str:
        """Describe a range that is inside no region, such as "is 4 bytes past the end of ..."."""
        if region := self.find_freed(address):
            return f"{region.relation_to(address)}, which was freed"
        closest = nearest(self._neighbours(address), address)
        return closest.relation_to(address, nbytes) if closest else "is in no allocation, and there are none"

    def describe_address(self, address: int) -> str:
        """Describe any address, such as "is 8 bytes into an allocation ..."."""
        region = self.find(address)
        return region.relation_to(address) if region else self.describe_miss(address, 1)

    def _neighbours(self, address: int) -> list[Region]:
        """Return the nearest regions on each side of an address. There are two, since one may be empty."""

        def first_two(indices: range) -> list[Region]:
            regions = (self.spans[index] for index in indices)
            # A kernel's arguments are the newest region of all, and would be nearest to every wild address.
            relevant = (
                r for r in regions if r.kind != "arguments" or 0 <= address - r.start < r.nbytes + 256
            )
            return list(itertools.islice(relevant, 2))

        above = bisect.bisect(self._starts, address)
        return first_two(range(above - 1, -1, -1))[::-1] + first_two(range(above, len(self.spans)))


class AddressSpace(RegionTable):
    """All the memory that devices can reach."""

    def __init__(self) -> None:
        super().__init__()
        self._next = _FIRST_AUTOMATIC_ADDRESS
        self.tracks_initialization = False
        self._by_owner: dict[object, set[Region]] = {}

    def add(self, span: Region) -> Region:
        self._by_owner.setdefault(span.owner, set()).add(span)
        if self.tracks_initialization and span.kind in ("device", "heap") and (store := span.store):
            store.unwritten = store.unwritten or Store.filled(len(store.bytes), 0)
            store.unwritten.bytes[span.offset : span.offset + span.nbytes] = 0xFF
        return super().add(span)

    def remove(self, span: Region) -> None:
        self._disown(span)
        super().remove(span)

    def set_owner(self, region: Region, owner: object) -> None:
        self._disown(region)
        region.owner = owner
        self._by_owner.setdefault(owner, set()).add(region)

    def owned_by(self, owner: object) -> list[Region]:
        """Return an owner's regions, highest first, which is the quickest order to remove them in."""
        return sorted(self._by_owner.get(owner, ()), key=lambda region: -region.start)

    def _disown(self, region: Region) -> None:
        self._by_owner[region.owner].remove(region)
        if not self._by_owner[region.owner]:
            del self._by_owner[region.owner]

    def reserve(self, nbytes: int, gap: int = _GAP_BYTES, alignment: int = 512) -> int:
        """Return the start of a range that was never used, with `gap` unused bytes on each side."""
        start = self._next + gap + -(self._next + gap) % alignment
        require(
            start + nbytes in DEVICE_ADDRESSES,
            "the CPU driver has run out of device addresses",
            raw.CUDA_ERROR_OUT_OF_MEMORY,
        )
        self._next = start + nbytes + gap
        return start

    def describe_miss(self, address: int, nbytes: int) -> str:
        relation = super().describe_miss(address, nbytes)
        if address < NEAR_NULL:
            return f"goes through a null pointer, and {relation}"
        is_near_a_region = any(
            abs(address - region.start) < region.nbytes + 4096 for region in self._neighbours(address)
        )
        if address not in DEVICE_ADDRESSES and address < 1 << 48 and not is_near_a_region:
            return f"looks like a host address, which a device cannot use, and {relation}"
        return relation
