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

# An array with one value for each thread, or with one for all of them. Its dtype varies with the PTX type.
Lanes: TypeAlias = Any

# Device addresses come from a range that no host uses. The lowest are given only to those who ask for them,
# and the rest are never handed out twice.
DEVICE_ADDRESSES = range(0x2000_0000_0000, 0x5000_0000_0000)
HINTED_ADDRESSES = range(DEVICE_ADDRESSES.start, 0x2C00_0000_0000)
POISON = 0xCD

_FIRST_CHOSEN = 0x3000_0000_0000
_GAP = 1 << 18
_FREED_REMEMBERED = 4096


class Store:
    """Bytes, seen as unsigned integers of each width."""

    def __init__(self, data: Lanes) -> None:
        self.bytes = data
        self.views = {size: data[: len(data) // size * size].view(f"u{size}") for size in (1, 2, 4, 8)}

    @classmethod
    def poisoned(cls, nbytes: int) -> Store:
        """New memory is not zero, so that a program which counts on that shows."""
        return cls(np.full(-(-nbytes // 8), POISON * 0x0101010101010101, np.uint64).view(np.uint8))


def host_bytes(address: int, nbytes: int) -> Lanes:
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
    store: Store | None = None  # None once freed, and for shared memory, which each batch of blocks has anew
    offset: int = 0  # of the first byte in the store
    device: int | None = None  # None if every device can reach it
    owner: object = None
    access: dict[int, int] | None = None  # of a mapping: each device's CU_MEM_ACCESS_FLAGS_*
    allocated_in: object = None  # This is the context that allocated it, which need not be its owner.
    allocated_bytes: int = field(init=False)
    usable_bytes: int = field(init=False)
    resize_count: int = 0

    def __post_init__(self) -> None:
        self.allocated_bytes = self.usable_bytes = self.nbytes

    def objection(self, device: int, *, writes: bool) -> str | None:
        """Why a device may not use it, peer access aside."""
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
    """It remembers those that were removed lately."""

    def __init__(self, regions: Iterable[Region] = ()) -> None:
        super().__init__(regions)
        self.freed: deque[Region] = deque(maxlen=_FREED_REMEMBERED)
        self._start_array: Lanes = None

    def add(self, span: Region) -> Region:
        self._start_array = None
        return super().add(span)

    def remove(self, span: Region) -> None:
        super().remove(span)
        self._start_array = span.store = span.owner = span.allocated_in = None
        self.freed.append(span)

    def places(self, addresses: Lanes) -> Lanes:
        """For each address, the place in `spans` of the last one that starts at or before it, or -1."""
        if self._start_array is None:
            # Each launch adds a region. Converting a large table for a few addresses would slow every launch.
            if len(self._starts) > 8 * len(addresses):
                return np.array([bisect.bisect(self._starts, address) - 1 for address in addresses.tolist()])
            self._start_array = np.array(self._starts, np.uint64)
        return np.searchsorted(self._start_array, addresses, "right") - 1

    def whereabouts(self, address: int, nbytes: int) -> str:
        """Where a range that no region holds is, such as "is 4 bytes past the end of ..."."""
        for region in reversed(self.freed):
            if region.holds(address) and not self.find(address):
                return f"{region.relation_to(address)}, which was freed"
        closest = nearest(self._neighbours(address), address)
        return closest.relation_to(address, nbytes) if closest else "is in no allocation, and there are none"

    def position(self, address: int) -> str:
        region = self.find(address)
        return region.relation_to(address) if region else self.whereabouts(address, 1)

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
        self._next = _FIRST_CHOSEN
        self._by_owner: dict[object, set[Region]] = {}

    def add(self, span: Region) -> Region:
        self._by_owner.setdefault(span.owner, set()).add(span)
        return super().add(span)

    def remove(self, span: Region) -> None:
        self._disown(span)
        super().remove(span)

    def set_owner(self, region: Region, owner: object) -> None:
        self._disown(region)
        region.owner = owner
        self._by_owner.setdefault(owner, set()).add(region)

    def owned_by(self, owner: object) -> list[Region]:
        return sorted(self._by_owner.get(owner, ()), key=lambda region: -region.start)

    def _disown(self, region: Region) -> None:
        self._by_owner[region.owner].remove(region)
        if not self._by_owner[region.owner]:
            del self._by_owner[region.owner]

    def reserve(self, nbytes: int, gap: int = _GAP, alignment: int = 512) -> int:
        """An unused address, with nothing on either side."""
        start = self._next + gap + -(self._next + gap) % alignment
        require(start + nbytes in DEVICE_ADDRESSES, "no addresses are left", raw.CUDA_ERROR_OUT_OF_MEMORY)
        self._next = start + nbytes + gap
        return start

    def whereabouts(self, address: int, nbytes: int) -> str:
        relation = super().whereabouts(address, nbytes)
        if address < NEAR_NULL:
            return f"goes through a null pointer, and {relation}"
        is_near_a_region = any(
            abs(address - region.start) < region.nbytes + 4096 for region in self._neighbours(address)
        )
        if address not in DEVICE_ADDRESSES and address < 1 << 48 and not is_near_a_region:
            return f"looks like a host address, which a device cannot use, and {relation}"
        return relation
