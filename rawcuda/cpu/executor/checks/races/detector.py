"""Compares each access with the earlier ones to the same place, and then adds it to the history."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from rawcuda.cpu.executor.access import Target, Update
from rawcuda.cpu.executor.batch import AsyncCopy, Batch, LaunchState
from rawcuda.cpu.executor.checks.operations import CheckedOperation
from rawcuda.cpu.executor.checks.races import reports
from rawcuda.cpu.executor.checks.races.causality import Graph
from rawcuda.cpu.executor.checks.races.clocks import BLOCK, Event, Timeline
from rawcuda.cpu.executor.checks.races.history import History
from rawcuda.cpu.executor.checks.races.kinds import (
    ASYNC_WRITE,
    WEAK_READ,
    WEAK_WRITE,
    Conflict,
    Kind,
    conflict_between,
    kind_of,
)
from rawcuda.cpu.executor.checks.races.ordering import Ordering
from rawcuda.cpu.executor.checks.races.reports import Party
from rawcuda.cpu.executor.checks.races.visits import Column, Visit
from rawcuda.cpu.executor.checks.requests import Request, Site
from rawcuda.cpu.executor.program import Kernel
from rawcuda.cpu.memory import Lanes, Store

_MAX_POSTPONED_READS = 128


class LaunchHistory:
    """The accesses to global memory and the messages of one launch, which outlast each batch."""

    def __init__(self, kernel: Kernel, launch: LaunchState) -> None:
        self.kernel = kernel
        self.timeline = Timeline(launch)
        self.graph = Graph()
        self.stores: dict[Store, History] = {}
        self._store_count = 0

    def new_history(self, store: Store) -> History:
        self._store_count += 1
        return History(len(store.bytes), self._store_count)


class RaceDetector:
    """Looks for races in one batch, and between it and earlier ones. Its methods raise FaultError for one."""

    def __init__(self, launch: LaunchHistory, batch: Batch) -> None:
        launch.graph.drop_unreleased()
        self.ordering = Ordering(batch, launch.timeline, launch.graph)
        self._launch = launch
        self._batch = batch
        self._timeline = launch.timeline
        self._clocks = self.ordering.clocks
        self._shared = launch.new_history(batch.shared)
        # Most reads of shared memory are followed by a barrier before any write, and need never be recorded.
        self._postponed_reads: list[Visit] = []

    def load(self, operation: CheckedOperation, request: Request, targets: list[Target]) -> None:
        if request.base is self._batch.launch.arguments_address:
            return
        for visit in self._visits(operation, request, targets):
            self._check(visit)
            if visit.kind == WEAK_READ and visit.history is self._shared:
                self._postponed_reads.append(visit.without_cells())
                if len(self._postponed_reads) > _MAX_POSTPONED_READS:
                    self._record_postponed_reads()
            else:
                self._record(visit)
            self.ordering.read(visit)

    def store(
        self, operation: CheckedOperation, request: Request, targets: list[Target], elements: list[Lanes]
    ) -> None:
        """Check a store that has not yet changed the memory."""
        for visit in self._visits(operation, request, targets, elements):
            self._check(visit)
            self._record(visit)
            self.ordering.write(visit)

    def update(
        self, operation: CheckedOperation, request: Request, targets: list[Target], update: Update
    ) -> None:
        for visit in self._visits(operation, request, targets):
            self._check(visit)
            self._record(visit)
            self.ordering.update(visit, update)

    def finish_copy(self, copy: AsyncCopy) -> None:
        """Turn the writes of a `cp.async` that were in flight into ordinary writes of its threads, now."""
        cells = self._shared.cells(4 * copy.first_word, 4 * copy.words.shape[1])
        in_flight = self._shared.column(Column(ASYNC_WRITE, "lowest"))
        if started := int(in_flight[cells].max()):
            time = self._timeline.add(self._timeline.event_of(started))
            lanes = copy.lanes.repeat(len(cells) // len(copy.lanes))
            self._shared.column(Column(WEAK_WRITE, "lowest"))[cells] = time | self._clocks.ids[lanes]
        for column, stamps in self._shared.columns.items():
            if isinstance(column, Column) and column.kind == ASYNC_WRITE:
                stamps[cells] = 0

    def pass_barrier(self, lanes: Lanes, numbers: Lanes, thread_counts: Lanes) -> None:
        self.ordering.pass_barrier(lanes, numbers, thread_counts)
        if len(lanes) == self._batch.alive_count and not thread_counts.any():
            # No earlier access to shared memory can race any more, unless it is still in flight.
            self._postponed_reads.clear()
            self._shared.columns = {
                column: stamps
                for column, stamps in self._shared.columns.items()
                if self._batch.async_copies and isinstance(column, Column) and column.kind == ASYNC_WRITE
            }

    def allocated(self, addresses: list[int]) -> None:
        """Forget the accesses to the memory of new blocks, since `malloc` is ordered after `free`."""
        for address in addresses:
            block = self._batch.launch.context.space.find(address, 0)
            if block and block.store in self._launch.stores:
                self._launch.stores[block.store].forget(block.offset, block.nbytes)

    def _visits(
        self,
        operation: CheckedOperation,
        request: Request,
        targets: list[Target],
        elements: list[Lanes] | None = None,
    ) -> list[Visit]:
        """Split an access by the stores that it reaches. Local memory is private, so it is left out."""
        if not (targets := [target for target in targets if target.store is not self._batch.local]):
            return []
        site = Site.of(self._launch.kernel, operation.instruction, request.threads)
        time = self._timeline.add(Event(site, request.access, self._launch.graph.kept_size))
        kind = kind_of(operation, request.access)
        return [
            Visit(request, target, self._history_of(target.store), kind, time, self._clocks.ids, elements)
            for target in targets
        ]

    def _history_of(self, store: Store) -> History:
        if store is self._batch.shared:
            return self._shared
        if store not in self._launch.stores:
            self._launch.stores[store] = self._launch.new_history(store)
        return self._launch.stores[store]

    def _record_postponed_reads(self) -> None:
        while self._postponed_reads:
            self._record(self._postponed_reads.pop(0))

    def _check(self, visit: Visit) -> None:
        history = visit.history
        if visit.kind.verb != "read" and history is self._shared:
            self._record_postponed_reads()
        for column in list(history.columns):
            if isinstance(column, Column) and (conflict := conflict_between(visit.kind, column.kind)):
                cells = visit.cells
                if (earlier := history.columns[column].take(cells)).any():
                    self._check_against(visit, column, earlier, conflict)
        if (conflict := conflict_between(visit.kind, visit.kind)) and not visit.is_ascending:
            self._check_against_itself(visit, conflict)

    def _check_against(self, visit: Visit, column: Column, earlier: Lanes, conflict: Conflict) -> None:
        """Require that the accesses in one column of the history happen before those of a visit."""
        other = column.kind
        if other == ASYNC_WRITE:
            first = int((earlier != 0).argmax())
            self._report(visit, first, other, int(earlier[first]))
        suspects = np.flatnonzero(~self._clocks.precede(earlier, visit.cell_lanes, visit.stamps))
        if len(suspects) and conflict is Conflict.DIFFERENT_BLOCKS:
            suspects = suspects[self._are_in_different_blocks(earlier[suspects], visit.stamps[suspects])]
        if len(suspects) and visit.kind.verb == other.verb == "write":
            suspects = suspects[(visit.new_values[suspects] != visit.old_values(suspects)).any(axis=1)]
        if not len(suspects):
            return
        if unordered := self.ordering.find_unordered(visit, suspects, other, earlier[suspects]):
            index, missing = unordered
            self._report(visit, index, other, int(earlier[index]), missing)
        if visit.kind.verb == "write":
            # Whatever follows this store follows those accesses too, so they need not be searched for again.
            visit.history.columns[column][visit.cells[suspects]] = 0

    def _check_against_itself(self, visit: Visit, conflict: Conflict) -> None:
        """Compare each thread of one instruction with the last that accesses the same cell."""
        indices, scratch = np.arange(len(visit.cells)), visit.history.column("last thread")
        scratch[visit.cells] = indices
        last = scratch.take(visit.cells)
        suspects = np.flatnonzero(last != indices)
        if conflict is Conflict.DIFFERENT_BLOCKS:
            suspects = suspects[
                self._are_in_different_blocks(visit.stamps[last[suspects]], visit.stamps[suspects])
            ]
        if len(suspects) and visit.kind.verb == "write":
            suspects = suspects[(visit.new_values[suspects] != visit.new_values[last[suspects]]).any(axis=1)]
        if len(suspects):
            self._report(visit, int(last[suspects[0]]), visit.kind, int(visit.stamps[suspects[0]]))

    def _are_in_different_blocks(self, first: Lanes, second: Lanes) -> Lanes:
        return (first ^ second) & self._timeline.id_mask >= 1 << BLOCK

    def _record(self, visit: Visit) -> None:
        """Add a visit to the history.

        Of the unordered accesses of one kind, each cell keeps those of the lowest and the highest thread. If
        a later access is unordered with a thread between those two, barriers cannot order it with both.
        """
        history, kind, cells, mask = visit.history, visit.kind, visit.cells, self._timeline.id_mask
        lanes, stamps = visit.cell_lanes, visit.stamps
        columns = [Column(kind, side) for side in ("lowest", "highest")]
        kept = [history.columns[column].take(cells) for column in columns if column in history.columns]
        if not (kept and kept[0].any()) and visit.is_ascending:
            history.column(columns[0])[cells] = stamps
            return
        if self.ordering.has_messages and conflict_between(kind, kind) is not Conflict.ALL_THREADS:
            # Messages may have ordered the outermost two, and not those since. So the latest are kept too.
            history.column(Column(kind, "first of the latest"))[cells[::-1]] = stamps[::-1]
            history.column(Column(kind, "last of the latest"))[cells] = stamps
        if len(kept) == 2:
            is_open = ~self._are_in_different_blocks(*kept) | (kept[0] == 0) | (kept[1] == 0)
            if not is_open.all():
                chosen = np.flatnonzero(is_open)
                cells, lanes, stamps, *kept = (
                    values.take(chosen) for values in (cells, lanes, stamps, *kept)
                )
        lowest = highest = stamps
        for earlier in kept:
            if not (is_ordered := self._clocks.precede(earlier, lanes, stamps)).all():
                rivals = np.where(is_ordered, stamps, earlier)
                lowest = np.where(rivals & mask < lowest & mask, rivals, lowest)
                highest = np.where(rivals & mask > highest & mask, rivals, highest)
        # Where several threads access one cell, the last assignment stays.
        history.column(columns[0])[cells[::-1]] = lowest[::-1]
        if lowest is not stamps or len(kept) == 2 or not visit.is_ascending:
            history.column(columns[1])[cells] = highest

    def _report(
        self, visit: Visit, index: int, kind: Kind, stamp: int, missing: str | None = None
    ) -> NoReturn:
        """Raise the error for a race between one cell of a visit and an earlier access."""
        timeline, lane = self._timeline, int(visit.cell_lanes[index])
        this = Party(int(self._clocks.ids[lane]), visit.kind, timeline.event_of(visit.time))
        other = Party(stamp & timeline.id_mask, kind, timeline.event_of(stamp))
        missing = missing or reports.missing_order(this, other, self.ordering.has_polled(lane))
        place = visit.request.place(int(np.searchsorted(visit.request.threads.lanes, lane)))
        raise reports.race_error(self._launch.kernel, self._batch, place, this, other, missing)
