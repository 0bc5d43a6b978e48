"""Finds out what is at an address, asking the best informed first."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

from rawcuda import raw
from rawcuda.debug import diagnoses, inventory
from rawcuda.debug.driver_queries import Known, host_mapping, known_to_driver
from rawcuda.debug.inventory import Item
from rawcuda.debug.mode.debugger import Debugger
from rawcuda.debug.mode.ledger import Block, Ledger
from rawcuda.errors import Error
from rawcuda.spans import NEAR_NULL, Span, nearest

_JUST_OUTSIDE = 4096
_MOST_HOLDERS = 6


class Finding(NamedTuple):
    """`str()` of it is a sentence that lacks only its subject."""

    kind: str
    predicate: str
    span: Span | None = None
    device: int | None = None
    context: int | None = None
    holders: tuple[str, ...] = ()
    stories: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = self.predicate
        if self.device is not None:
            text += f", on device {self.device}" + (f" in context {self.context}" if self.context else "")
        if self.holders:
            more = f" and {len(self.holders) - _MOST_HOLDERS:,} more" if self.holders[_MOST_HOLDERS:] else ""
            text += f". It is held by {', '.join(self.holders[:_MOST_HOLDERS])}{more}"
        return ". ".join([text, *self.stories])


class MemorySnapshot:
    """What is live on some drivers at one moment."""

    DEVICE_KINDS = ("buffer", "global", "kept", "device", "managed", "pinned")

    def __init__(self, apis: Sequence[raw.Api]) -> None:
        self._apis = [api for api in apis if api.supports("cuPointerGetAttribute")]
        self._items = [item for state in inventory.states_of(apis) for item in inventory.items(state)]
        self._ledgers: list[Ledger] = [
            debugger._monitor.ledger
            for api in apis
            if isinstance(debugger := api.capabilities.debugger, Debugger)
        ]

    def identify(self, address: int, nbytes: int = 1, *, was_float32: bool = False) -> Finding:
        if not address:
            return Finding("null", "is a null pointer")
        found = (
            self._ours(address, nbytes) or self._recorded(address, nbytes) or self._outside(address, nbytes)
        )
        # An address that was rounded may well land in other memory, though seldom at its very start.
        if found.kind in self.DEVICE_KINDS and found.span and found.span.start == address and not was_float32:
            return found
        live = [*self._items, *(b.usable for ledger in self._ledgers for b in ledger.live_blocks())]
        likely = [*diagnoses.mangled_addresses(address, live)]
        if found.kind == "unknown" and not likely:
            likely += diagnoses.data_in(address)
        return found._replace(stories=(*found.stories, *likely))

    def _ours(self, address: int, nbytes: int) -> Finding | None:
        inside = [item for item in self._items if item.holds(address) or item.start == address]
        return of_item(inside[0], address, nbytes if inside[0].nbytes else 0) if inside else None

    def _recorded(self, address: int, nbytes: int) -> Finding | None:
        for ledger in self._ledgers:
            block = ledger.blocks.find(address)
            if block is None and not self._known(address):
                block = ledger.ghost_at(address)
            if block:
                return _of_block(block, address, nbytes)
        return None

    def _outside(self, address: int, nbytes: int) -> Finding:
        known, neighbour = self._known(address), nearest(self._items, address)
        # The driver knows a kept entry's padding as memory.
        is_close = neighbour and neighbour.distance_to(address) < _JUST_OUTSIDE
        if (
            neighbour
            and is_close
            and (not known or (neighbour.kind == "kept" and known.start == neighbour.start))
        ):
            return of_item(neighbour, address, nbytes)._replace(kind=_side(neighbour, address), holders=())
        if entry := _kept_elsewhere(address):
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

    def _known(self, address: int) -> Known | None:
        return next(filter(None, (known_to_driver(api, address) for api in self._apis)), None)


def of_item(item: Item, address: int, nbytes: int) -> Finding:
    memory, predicate = item.memory, item.relation_to(address, nbytes)
    if memory and memory.read_only:
        predicate += ", read-only"
    if memory and memory.made_at and not memory.source.is_part_of_parent:
        predicate += f", made at {memory.made_at}"
    holders = tuple(inventory.holders(memory)) if memory else ()
    return Finding(item.kind, predicate, item, item.state.device.ordinal, item.state.id, holders)


def _of_block(block: Block, address: int, nbytes: int) -> Finding:
    kind = (
        "freed"
        if block.freed
        else block.kind
        if block.usable.holds(address)
        else _side(block.usable, address)
    )
    predicate = f"{block.usable.relation_to(address, nbytes)}, which was {' and '.join(block.history())}"
    return Finding(kind, predicate, block.usable)


def _side(span: Span, address: int) -> str:
    return "before_start" if address < span.start else "past_end"


def _kept_elsewhere(address: int) -> Span | None:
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
