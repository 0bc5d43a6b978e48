"""Says which addresses a launch may use. The GPU's tables and the CPU driver's checks both come from here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rawcuda import raw
from rawcuda.debug.driver_queries import device_attribute, driver_allocation_at, host_mapping
from rawcuda.debug.mode.kernels.bounds import Bounds
from rawcuda.debug.mode.ledger import Block, Grant, Ledger
from rawcuda.spans import BEYOND_ANY_MEMORY, NEAR_NULL, OverlappingSpans, Span

# This is the `start` of a zone about which nothing is known.
UNKNOWN = 2**64 - 1
NOT_KNOWN = "is in memory that was allocated outside debug mode"


class Zone(NamedTuple):
    """An access that begins in [low, high) must lie between `start` and the end for its kind of access."""

    low: int
    high: int
    start: int = UNKNOWN
    read_end: int = 0
    write_end: int = 0


class AccessMap:
    """The memory of one run: the ledger's blocks, then its grants, and then what the arguments point into."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.foreign = OverlappingSpans[Grant]()  # These are other libraries' allocations.
        self.forbidden = OverlappingSpans[
            Span
        ]()  # These are host memory, and memory that was freed long ago.
        self._origins: dict[int, Bounds | None] = {}

    def follow(self, cu: raw.Api, word: int, is_pointer: bool) -> Bounds | None:
        """Learn about the memory that an argument's word points into, and return its object if it has one.

        Unless `is_pointer`, the word may be any number. The launch's context must be current.
        """
        if not NEAR_NULL <= word < BEYOND_ANY_MEMORY:
            return None
        if block := self.ledger.block_at(word):
            # A pointer into a gap may be one past the end, or one before the start for indices from 1.
            return Bounds.of_block(block) if block.usable.holds(word) else None
        if word not in self._origins:
            self._origins[word] = self._follow_outside_ledger(cu, word, is_pointer)
        return self._origins[word]

    def zone_at(self, address: int, lookahead: int = 1) -> Zone:
        """Return a zone that contains an address. Outside every block, it ends within `lookahead` bytes."""
        if address < NEAR_NULL or address >= BEYOND_ANY_MEMORY:
            return Zone(0, NEAR_NULL, 0) if address < NEAR_NULL else Zone(BEYOND_ANY_MEMORY, UNKNOWN + 1, 0)
        if block := self.ledger.block_at(address):
            return _zone_of(block)
        zone = ledger_zones(self.ledger, address, address + lookahead)[0]
        return zone if zone.start != UNKNOWN else next(self._own_zones(zone.low, zone.high))

    def argument_zones(self) -> list[Zone]:
        """Return the zones that only this run's arguments lead to, in order."""
        zones = self._own_zones(NEAR_NULL, BEYOND_ANY_MEMORY) if self._origins else ()
        return [zone for zone in zones if zone.start != UNKNOWN]

    def object_at(self, address: int) -> Bounds | None:
        """Return the live or freed object that a report should relate an address to, or None."""
        ledger, block = self.ledger, self.ledger.block_at(address)
        if block and not block.freed:
            return Bounds.of_block(block)
        with ledger.index_lock:
            grant = next(ledger.grants.around(address), None) or next(self.foreign.around(address), None)
        if grant and not block:
            return Bounds(grant.start, grant.nbytes, grant.label, grant.is_writable)
        # A block that was parked in the place of a destroyed context may cover several of its allocations.
        if not (block and block.usable.holds(address)):
            block = ledger.released_block_at(address) or block
        return Bounds.of_block(block) if block else None

    def describe(self, address: int, passed: Iterable[Bounds] = ()) -> str:
        """Return a phrase such as "is 8 bytes into an allocation (...), allocated at a.py:3".

        The smallest of the `passed` objects that holds the address is preferred.
        """
        around = (bounds for bounds in passed if bounds.holds(address))
        found = min(around, key=lambda bounds: bounds.nbytes, default=None) or self.object_at(address)
        return ", ".join([found.relation_to(address), *found.history()]) if found else NOT_KNOWN

    def _follow_outside_ledger(self, cu: raw.Api, word: int, is_pointer: bool) -> Bounds | None:
        if known := driver_allocation_at(cu, word):
            label = f"another library's {known.label}"
            self.foreign.add(Grant(known.start, known.nbytes, label, True))
            # Memory without a context may have been mapped piece by piece, and continue in the next piece.
            is_whole = known.context is not None and not self.ledger.blocks.overlapping(
                known.start, known.nbytes
            )
            return (
                Bounds(known.start, known.nbytes, label)
                if is_whole and self.zone_at(word).write_end
                else None
            )
        if released := self.ledger.released_block_at(word):
            self.forbidden.add(released.usable)
        elif is_pointer or word >> 32:  # Reading the host's mappings is too slow to do for every large count.
            can_use_host = device_attribute(cu, raw.CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)
            if not can_use_host and (mapping := host_mapping(word)):
                self.forbidden.add(mapping)
        return None

    def _own_zones(self, low: int, high: int) -> Iterator[Zone]:
        for zone in _grant_zones(self.foreign.overlapping(low, high - low), low, high):
            if zone.start != UNKNOWN:
                yield zone
                continue
            spans = self.forbidden.overlapping(zone.low, zone.high - zone.low)
            for part in _grant_zones(
                (Grant(s.start, s.nbytes, "", False) for s in spans), zone.low, zone.high
            ):
                yield part._replace(read_end=0)


def ledger_zones(ledger: Ledger, low: int, high: int) -> list[Zone]:
    """Return zones that exactly cover some addresses, in order, from the ledger's blocks and grants."""
    zones, position = list[Zone](), low
    with ledger.index_lock:
        for block in [*ledger.blocks.overlapping(low, high - low), None]:
            if position < (stop := block.start if block else high):
                zones += _grant_zones(ledger.grants.overlapping(position, stop - position), position, stop)
            if block:
                position = min(block.end, high)
                zones.append(_zone_of(block)._replace(low=max(block.start, low), high=position))
    return zones


def _zone_of(block: Block) -> Zone:
    end = 0 if block.freed else block.usable.end
    return Zone(block.start, block.end, block.usable.start, end, end if block.is_writable else 0)


def _grant_zones(grants: Iterable[Grant], low: int, high: int) -> Iterator[Zone]:
    """Yield zones that cover some addresses. Where grants overlap, an access may use any one of them."""
    position, start, read_end, write_end = low, 0, 0, 0
    for grant in [*sorted(grants, key=lambda grant: grant.start), Grant(high, 0, "", False)]:
        if position < (covered := min(grant.start, read_end)):
            yield Zone(position, covered, start, read_end, write_end)
            position = covered
        if position < grant.start:
            yield Zone(position, grant.start)
            position = grant.start
        start, read_end = grant.start, max(read_end, grant.end)
        write_end = max(write_end, grant.end) if grant.is_writable else write_end
