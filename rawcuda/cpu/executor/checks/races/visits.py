"""One instruction's access to one store, laid out as the arrays that the search for races works on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor.access import Target
from rawcuda.cpu.executor.checks.races.history import History
from rawcuda.cpu.executor.checks.races.kinds import Kind
from rawcuda.cpu.executor.checks.requests import Request
from rawcuda.cpu.executor.types import unsigned
from rawcuda.cpu.memory import Lanes

_OFFSET_BITS = 40


class Column(NamedTuple):
    """The key of a column of a history that holds stamps."""

    kind: Kind
    which: str  # This says which of a cell's accesses of that kind the column keeps.


@dataclass(eq=False)
class Visit:
    """The accesses of some threads to one store. Its arrays are computed only if they are needed.

    `lanes`, `offsets` and `locations` have an item for each thread, and the others for each cell of each one.
    """

    request: Request
    target: Target
    history: History
    kind: Kind
    time: int
    ids: Lanes  # This has the id of every thread of the batch.
    elements: list[Lanes] | None  # These are the values that a store writes.

    def without_cells(self) -> Visit:
        """Return a copy that stays valid even if the size of the history's cells changes."""
        return replace(self) if "cells" in vars(self) else self

    def own(self, values: Lanes) -> Lanes:
        """Return the part of an instruction's operand that belongs to the threads of this visit."""
        values = self.request.threads.broadcast(values)
        return values if self.target.positions is None else values.take(self.target.positions)

    @cached_property
    def lanes(self) -> Lanes:
        return self.own(self.request.threads.lanes)

    @cached_property
    def offsets(self) -> Lanes:
        offsets = self.target.index + self.target.start
        offsets *= self.request.access.element_bytes
        return offsets if len(offsets) == len(self.lanes) else offsets.repeat(len(self.lanes))

    @cached_property
    def locations(self) -> Lanes:
        """Numbers that tell these places from those in all other stores."""
        return self.history.number << _OFFSET_BITS | self.offsets

    @cached_property
    def is_ascending(self) -> bool:
        """Whether the addresses increase, which is the quickest proof that no two threads share a cell."""
        return bool((self.offsets[1:] > self.offsets[:-1]).all())

    @cached_property
    def cells(self) -> Lanes:
        return self.history.cells(self.offsets, self.request.access.nbytes)

    @cached_property
    def cells_per_thread(self) -> int:
        return len(self.cells) // len(self.lanes)

    @cached_property
    def cell_lanes(self) -> Lanes:
        return self.lanes if self.cells_per_thread == 1 else self.lanes.repeat(self.cells_per_thread)

    @cached_property
    def stamps(self) -> Lanes:
        is_everyone = len(self.lanes) == len(self.ids) and self.cells_per_thread == 1
        return self.time | (self.ids if is_everyone else self.ids.take(self.cell_lanes))

    def cell_offsets(self, indices: Lanes) -> Lanes:
        threads, cells = np.divmod(indices, self.cells_per_thread)
        return self.offsets[threads] + cells * self.history.cell_bytes

    def cell_locations(self, indices: Lanes) -> Lanes:
        return self.history.number << _OFFSET_BITS | self.cell_offsets(indices)

    @cached_property
    def new_values(self) -> Lanes:
        """A row for each cell, with the words that a store writes to it."""
        assert self.elements
        rows = np.stack([self.own(unsigned(values)) for values in self.elements], axis=1)
        return rows.view(f"u{min(self.history.cell_bytes, 8)}").reshape(len(self.cells), -1)

    def old_values(self, indices: Lanes) -> Lanes:
        """Return some rows like those of `new_values`, with what the cells hold now."""
        size = self.new_values.itemsize
        first = self.cell_offsets(indices) // size
        return self.target.store.views[size][first[:, None] + np.arange(self.new_values.shape[1])]
