"""One instruction's access to one store, laid out as the arrays that the search for races works on."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor.access import Access, Target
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


@cache
def outermost_columns(kind: Kind) -> tuple[Column, Column]:
    return Column(kind, "lowest thread"), Column(kind, "highest thread")


@cache
def latest_columns(kind: Kind) -> tuple[Column, Column]:
    return Column(kind, "first of the latest threads"), Column(kind, "last of the latest threads")


class Trace:
    """What a history needs to know about the accesses of some threads to its store, at one time.

    `lanes` has an item for each thread. The other arrays have one for each cell of each thread, and exist
    only after `find_cells`.
    """

    def __init__(
        self, history: History, kind: Kind, time: int, access: Access, target: Target, lanes: Lanes
    ) -> None:
        self.history = history
        self.kind = kind
        self.time = time
        self.access = access
        self.target = target
        self.lanes = lanes

    def find_cells(self, ids: Lanes) -> None:
        """Make the arrays. `ids` has the id of every thread of the batch."""
        lanes, access, target = self.lanes, self.access, self.target
        cells = self.history.cells(target.index, target.start, access.element_bytes, access.nbytes)
        self.cells = cells if len(target.index) == len(lanes) else cells[None].repeat(len(lanes), 0).ravel()
        self.cells_per_thread = count = access.nbytes // self.history.cell_bytes
        self.cell_lanes = lanes if count == 1 else lanes.repeat(count)
        self.stamps = self.time | (ids.take(self.cell_lanes))


class Visit(Trace):
    """A trace of the instruction that is running. `elements` has the values that a store writes."""

    def __init__(
        self, history: History, kind: Kind, time: int, request: Request, target: Target, elements: list[Lanes]
    ) -> None:
        lanes = request.threads.lanes
        own_lanes = lanes if target.positions is None else lanes.take(target.positions)
        super().__init__(history, kind, time, request.access, target, own_lanes)
        self.request = request
        self.elements = elements
        self._locations: Lanes | None = None

    def trace(self) -> Trace:
        """Return the part that is worth keeping. It does not keep the threads' registers alive."""
        return Trace(self.history, self.kind, self.time, self.access, self.target, self.lanes)

    def own(self, values: Lanes) -> Lanes:
        """Return the part of an instruction's operand that belongs to the threads of this visit."""
        values = self.request.threads.broadcast(values)
        return values if self.target.positions is None else values.take(self.target.positions)

    @property
    def locations(self) -> Lanes:
        """For each thread, a number that tells its address from those in all other stores."""
        if self._locations is None:
            size, store_start = self.access.element_bytes, self.history.number << _OFFSET_BITS
            locations = self.target.index * size + (store_start + self.target.start * size)
            self._locations = locations if len(locations) > 1 else locations.repeat(len(self.lanes))
        return self._locations

    def cell_locations(self, indices: Lanes) -> Lanes:
        if self.cells_per_thread == 1:
            return self.locations[indices]
        threads, cells = np.divmod(indices, self.cells_per_thread)
        return self.locations[threads] + cells * self.history.cell_bytes

    def new_values(self, indices: Lanes) -> Lanes:
        """Return a row for each of some cells, with the words that a store writes there."""
        columns = [self.own(unsigned(values)) for values in self.elements]
        rows = np.ascontiguousarray(columns[0][:, None]) if len(columns) == 1 else np.stack(columns, axis=1)
        return rows.view(f"u{min(self.history.cell_bytes, 8)}").reshape(len(self.cells), -1)[indices]

    def changes(self, indices: Lanes) -> Lanes:
        """Return which of some cells a store gives another value than they hold now."""
        new = self.new_values(indices)
        first = (self.cell_locations(indices) & (1 << _OFFSET_BITS) - 1) // new.itemsize
        old = self.target.store.views[new.itemsize][first[:, None] + np.arange(new.shape[1])]
        return (new != old).any(axis=1)
