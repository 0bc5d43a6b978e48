"""Keeps the ledger up to date with the memory that rawcuda uses without having allocated it."""

from __future__ import annotations

import dataclasses
from typing import Any

from rawcuda.debug.inventory import without_parentheses
from rawcuda.debug.mode.ledger import Grant, Ledger
from rawcuda.spans import Span


class ExternalMemory:
    """Turns borrowed buffers into the ledger's grants, and gives each kept entry its own name and bounds."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._new: dict[Any, None] = {}
        self._grants: dict[Any, Grant] = {}

    def note(self, entry: Any, is_added: bool) -> None:
        """Implement `DriverCapabilities.note_external_range`."""
        with self._ledger.index_lock:
            if is_added:
                self._new[entry] = None
                return
            self._new.pop(entry, None)
            if grant := self._grants.pop(entry, None):
                self._ledger.revoke(grant)

    def update_ledger(self) -> None:
        """Enter the ranges that are new since the last call."""
        ledger = self._ledger
        with ledger.lock, ledger.index_lock:
            while self._new:
                entry, _ = self._new.popitem()
                if not (memory := entry.allocation()):
                    continue
                block, name = ledger.blocks.find(memory.address), memory.source.description
                if block is None:
                    label = without_parentheses(memory.label)
                    self._grants[entry] = Grant(memory.address, memory.nbytes, label, not memory.read_only)
                    ledger.grant(self._grants[entry])
                elif name and memory.nbytes and not block.hides_bounds:
                    # The rest of a kept entry's reservation serves as its gap.
                    reserved = ledger.reservations.find(block.start) or block
                    is_alone = len(ledger.blocks.overlapping(reserved.start, reserved.nbytes)) == 1
                    end, usable = (
                        (reserved if is_alone else block).end,
                        Span(memory.address, memory.nbytes, name),
                    )
                    ledger.remove(block)
                    ledger.add(dataclasses.replace(block, nbytes=end - block.start, usable=usable))
