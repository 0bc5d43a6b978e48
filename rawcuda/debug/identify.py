"""Finds out what is at an address, from rawcuda's objects, debug mode's ledger, the driver or the system."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rawcuda import raw
from rawcuda.debug import diagnoses, inventory
from rawcuda.debug.driver_queries import DriverAllocation, driver_allocation_at, host_mapping
from rawcuda.debug.inventory import Item
from rawcuda.debug.libraries.history.records import HISTORY
from rawcuda.debug.mode.ledger import Block
from rawcuda.debug.mode.monitor import monitor_of
from rawcuda.errors import Error
from rawcuda.spans import NEAR_NULL, Span, nearest

# These are the kinds of live memory that a device can use.
DEVICE_KINDS = ("buffer", "global", "kept", "device", "managed", "pinned")

# An address that is closer than this to a buffer is described as just outside it.
_NEARBY_BYTES = 4096
_MAX_HOLDERS_SHOWN = 6


class Finding(NamedTuple):
    """What is at an address. As text it is a sentence without its subject, such as "is a null pointer"."""

    kind: str
    predicate: str
    span: Span | None = None
    device: int | None = None
    context: int | None = None
    holders: tuple[str, ...] = ()
    diagnoses: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = self.predicate
        if self.device is not None:
            text += f", on device {self.device}" + (f" in context {self.context}" if self.context else "")
        if self.holders:
            hidden = len(self.holders) - _MAX_HOLDERS_SHOWN
            text += f". It is held by {', '.join(self.holders[:_MAX_HOLDERS_SHOWN])}"
            text += f" and {hidden:,} more" if hidden > 0 else ""
        return ". ".join([text, *self.diagnoses])


class AddressIdentifier:
    """Identifies addresses on some drivers. It asks the best informed source first."""

    def __init__(self, apis: Sequence[raw.Api]) -> None:
        self._apis = [api for api in apis if api.supports("cuPointerGetAttribute")]
        self._states = inventory.states_of(apis)
        self._ledgers = [monitor.ledger for monitor in map(monitor_of, apis) if monitor]

    def identify(self, address: int, nbytes: int = 1, *, was_float32: bool = False) -> Finding:
        """Describe the range of `nbytes` at an address. `was_float32` says that it may have been rounded."""
        if not address:
            return Finding("null", "is a null pointer")
        found = (
            self._in_our_objects(address, nbytes)
            or self._in_a_ledger(address, nbytes)
            or self._elsewhere(address, nbytes)
        )
        # An address that was rounded may well land in other memory, though seldom at its very start.
        if found.kind in DEVICE_KINDS and found.span and found.span.start == address and not was_float32:
            return found
        likely = [*diagnoses.of_mangled_address(address, self._live_near)]
        if found.kind == "unknown" and not likely:
            likely += diagnoses.of_data(address)
        return found._replace(diagnoses=tuple(likely))

    def _in_our_objects(self, address: int, nbytes: int) -> Finding | None:
        item = next(filter(None, (inventory.item_at(state, address) for state in self._states)), None)
        return finding_for(item, address, nbytes if item.nbytes else 0) if item else None

    def _in_a_ledger(self, address: int, nbytes: int) -> Finding | None:
        for ledger in self._ledgers:
            block = ledger.block_at(address)
            if block is None and not self._driver_allocation(address):
                block = ledger.released_block_at(address)
            if block:
                return _finding_for_block(block, address, nbytes)
        return None

    def _elsewhere(self, address: int, nbytes: int) -> Finding:
        known = self._driver_allocation(address)
        if recorded := _in_the_history(address, nbytes, known):
            return recorded
        neighbour = nearest(self._items_near(address, _NEARBY_BYTES), address)
        if neighbour and (not known or _is_padding_of(neighbour, known)):
            return finding_for(neighbour, address, nbytes)._replace(
                kind=_side(neighbour, address), holders=()
            )
        if entry := _unattached_kept_entry(address):
            return Finding("kept", f"{entry.relation_to(address)}, which this process has not got", entry)
        if known:
            predicate = f"{known.relation_to(address, nbytes)} that raw calls or another library allocated"
            return Finding(known.kind, predicate, known, known.device, known.context)
        if address < NEAR_NULL:
            return Finding(
                "null", f"is too small for an address: it is a count, or {address:,} past a null pointer"
            )
        if host_mapping(address):
            return Finding("host", "is in ordinary host memory, which is no device pointer; upload the data")
        return Finding("unknown", "is in no memory that rawcuda, the driver or the host knows of")

    def _items_near(self, address: int, margin: int) -> Iterator[Item]:
        return (item for state in self._states for item in inventory.items_near(state, address, margin))

    def _live_near(self, address: int, margin: int) -> Iterator[Span]:
        yield from self._items_near(address, margin)
        for ledger in self._ledgers:
            yield from ledger.live_near(address, margin)
        yield from (record for record in HISTORY.allocations_near(address, margin) if not record.freed)

    def _driver_allocation(self, address: int) -> DriverAllocation | None:
        return next(filter(None, (driver_allocation_at(api, address) for api in self._apis)), None)


def finding_for(item: Item, address: int, nbytes: int) -> Finding:
    """Describe a range that is in or next to one of rawcuda's objects."""
    memory, predicate = item.memory, item.relation_to(address, nbytes)
    if memory and memory.read_only:
        predicate += ", read-only"
    if memory and memory.made_at and not memory.source.is_part_of_parent:
        predicate += f", made at {memory.made_at}"
    holders = tuple(inventory.holders(memory)) if memory else ()
    return Finding(item.kind, predicate, item, item.state.device.ordinal, item.state.id, holders)


def _finding_for_block(block: Block, address: int, nbytes: int) -> Finding:
    live_kind = block.kind if block.usable.holds(address) else _side(block.usable, address)
    predicate = f"{block.usable.relation_to(address, nbytes)}, which was {' and '.join(block.history())}"
    return Finding("freed" if block.freed else live_kind, predicate, block.usable)


def _in_the_history(address: int, nbytes: int, known: DriverAllocation | None) -> Finding | None:
    """Describe a range in another library's live or freed memory. `known` is what the driver has there."""
    record = next(iter(HISTORY.allocations_near(address)), None)
    if record is None or (record.freed and known):
        return None
    predicate = f"{record.relation_to(address, nbytes)}, which was {record.history()}"
    if (previous := record.previous) and previous.holds(address):
        predicate += f". Before that, the address was in memory that was {previous.history()}"
    found = Finding("freed" if record.freed else record.kind, predicate, record)
    if not record.freed and (array := HISTORY.array_at(record, address)):
        predicate = f"{array.relation_to(address, nbytes)}, which was {array.history}. It {predicate}"
        found = Finding("freed" if array.is_freed else record.kind, predicate, array)
    return found._replace(device=known.device, context=known.context) if known else found


def _is_padding_of(item: Item, known: DriverAllocation) -> bool:
    """Return whether the driver's memory is only what rounds up a kept entry or a reservation's rows."""
    is_mapped = item.kind == "kept" or bool(item.memory and item.memory.source.kind == "reserved")
    return is_mapped and known.context is None and known.start >= item.start


def _side(span: Span, address: int) -> str:
    return "before_start" if address < span.start else "past_end"


def _unattached_kept_entry(address: int) -> Span | None:
    """Ask the keeper's daemon, if one is running, which of its entries is at an address."""
    if sys.platform != "linux":
        return None
    from rawcuda.keeper import connection, startup
    from rawcuda.keeper.keeperd.ranges import REGION

    if address in REGION:
        with (
            contextlib.suppress(Error),
            contextlib.closing(connection.Connection(startup.socket_path(None), may_start=False)) as daemon,
        ):
            for entry in connection.listing(daemon)["entries"]:
                span = Span(entry["address"], entry["nbytes"], f"kept entry {entry['name']!r}")
                if span.holds(address) and entry["state"] == "kept":
                    return span
    return None
