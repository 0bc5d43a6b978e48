"""Compares each access with the earlier ones to the same place, and then adds it to the history."""

from __future__ import annotations

import math
from typing import NoReturn

import numpy as np

from rawcuda.cpu.executor.access import Target, Update
from rawcuda.cpu.executor.batch import AsyncCopy, Batch, LaunchState
from rawcuda.cpu.executor.checks.arrays import any_of
from rawcuda.cpu.executor.checks.operations import CheckedOperation, operations_of
from rawcuda.cpu.executor.checks.races import reports
from rawcuda.cpu.executor.checks.races.causality import Graph
from rawcuda.cpu.executor.checks.races.clocks import Event, Timeline
from rawcuda.cpu.executor.checks.races.discarded_loads import find_users
from rawcuda.cpu.executor.checks.races.history import History
from rawcuda.cpu.executor.checks.races.kinds import (
    Conflict,
    Kind,
    conflict_between,
    kind_of,
)
from rawcuda.cpu.executor.checks.races.ordering import Ordering
from rawcuda.cpu.executor.checks.races.recorder import Recorder
from rawcuda.cpu.executor.checks.races.remote_accesses import RemoteAccesses
from rawcuda.cpu.executor.checks.races.reports import Party
from rawcuda.cpu.executor.checks.races.visits import Column, Visit, outermost_columns
from rawcuda.cpu.executor.checks.requests import Request, Site
from rawcuda.cpu.executor.program import Kernel
from rawcuda.cpu.memory import Lanes, Store


class LaunchHistory:
    """The accesses to global memory and the messages of one launch, which outlast each batch."""

    def __init__(self, kernel: Kernel, launch: LaunchState) -> None:
        self.kernel = kernel
        self.timeline = Timeline(launch)
        self.graph = Graph()
        self.stores: dict[Store, History] = {}
        blocks, own_blocks = operations_of(kernel), kernel.program.statements[kernel.routine]
        self.users = find_users([operation for block in own_blocks for operation in blocks[block]], launch)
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
        self._recorder = Recorder(self._clocks, launch.timeline, launch.graph)
        has_clusters = batch.launch.cluster_size > 1
        self._remote = RemoteAccesses(batch, launch.timeline, self.ordering) if has_clusters else None

    def load(self, operation: CheckedOperation, request: Request, targets: list[Target]) -> None:
        if request.base is self._batch.launch.arguments_address:
            return
        if (users := self._launch.users.get(operation)) is not None and request.access.order == "weak":
            is_used = users[request.threads.select(self._batch.rank_in_block)]
            targets = [part for target in targets if len((part := target.where(is_used)).index)]
        for visit in self._visits(operation, request, targets, []):
            if visit.kind.strength != "weak":
                self._check_and_record(visit)
            else:
                if columns := self._conflicting_columns(visit):
                    self._check(visit, columns)
                self._recorder.postpone(visit.trace())
            self.ordering.read(visit)

    def store(
        self, operation: CheckedOperation, request: Request, targets: list[Target], elements: list[Lanes]
    ) -> None:
        """Check a store that has not yet changed the memory."""
        for visit in self._visits(operation, request, targets, elements):
            self._check_and_record(visit)
            self.ordering.write(visit)

    def update(
        self, operation: CheckedOperation, request: Request, targets: list[Target], update: Update
    ) -> None:
        for visit in self._visits(operation, request, targets, []):
            self._check_and_record(visit)
            self.ordering.update(visit, update)

    def finish_copy(self, copy: AsyncCopy) -> None:
        """Turn the accesses of a copy that were in flight into ordinary ones of its threads, now."""
        cells = self._shared.cells(copy.first_word, 0, 4, 4 * copy.words.shape[1])
        in_flight, finished = Kind(copy.verb, "async"), Kind(copy.verb, "weak")
        if started := int(self._shared.column(outermost_columns(in_flight)[0])[cells].max()):
            event = self._timeline.event_of(started)._replace(first_node=self._launch.graph.kept_size)
            lanes = copy.lanes.repeat(len(cells) // len(copy.lanes))
            stamps = self._timeline.add(event) | self._clocks.ids[lanes]
            self._shared.column(outermost_columns(finished)[0])[cells] = stamps
        for column, stamps in self._shared.columns.items():
            if isinstance(column, Column) and column.kind == in_flight:
                stamps[cells] = 0

    def pass_barrier(self, lanes: Lanes, numbers: Lanes, thread_counts: Lanes) -> None:
        self.ordering.pass_barrier(lanes, numbers, thread_counts)
        if len(lanes) == self._batch.alive_count and not thread_counts.any() and not self._remote:
            # No earlier access to shared memory can race any more, unless it is still in flight.
            self._recorder.drop_postponed(self._shared)
            self._shared.columns = {
                column: stamps
                for column, stamps in self._shared.columns.items()
                if self._batch.async_copies and isinstance(column, Column) and column.kind.strength == "async"
            }

    def finish(self) -> None:
        """Note that all threads have exited, and leave the history complete for any batches that follow."""
        if self._remote:
            self._remote.check()
        if self._batch.blocks.stop < math.prod(self._batch.launch.grid):
            self._recorder.drop_postponed(self._shared)
            self._recorder.record_for_later_batches()

    def allocated(self, addresses: list[int]) -> None:
        """Forget the accesses to the memory of new blocks, since `malloc` is ordered after `free`."""
        for address in addresses:
            block = self._batch.launch.context.space.find(address, 0)
            if block and block.store in self._launch.stores:
                self._recorder.record_postponed(history := self._launch.stores[block.store])
                history.forget(block.offset, block.nbytes)

    def _visits(
        self,
        operation: CheckedOperation,
        request: Request,
        targets: list[Target],
        elements: list[Lanes],
    ) -> list[Visit]:
        """Split an access by the stores that it reaches. Local memory is private, so it is left out."""
        if not (targets := [target for target in targets if target.store is not self._batch.local]):
            return []
        site = Site.of(self._launch.kernel, operation.instruction, request.threads)
        time = self._timeline.add(Event(site, request.access, self._launch.graph.kept_size))
        kind = kind_of(operation, request.access)
        visits = [Visit(self._history_of(t.store), kind, time, request, t, elements) for t in targets]
        for visit in visits:
            if self._remote and visit.history is self._shared:
                self._remote.note(visit)
        return visits

    def _history_of(self, store: Store) -> History:
        if store is self._batch.shared:
            return self._shared
        if store not in self._launch.stores:
            self._launch.stores[store] = self._launch.new_history(store)
        return self._launch.stores[store]

    def _check_and_record(self, visit: Visit) -> None:
        if visit.kind.verb != "read":
            self._recorder.record_postponed(visit.history)
        self._check(visit, self._conflicting_columns(visit))
        firsts = self._recorder.record(visit)
        if firsts is not None and (conflict := conflict_between(visit.kind, visit.kind)):
            self._check_within_instruction(visit, firsts, conflict)

    def _conflicting_columns(self, visit: Visit) -> list[tuple[Column, Conflict]]:
        return [
            (column, conflict)
            for column in visit.history.columns
            if isinstance(column, Column) and (conflict := conflict_between(visit.kind, column.kind))
        ]

    def _check(self, visit: Visit, columns: list[tuple[Column, Conflict]]) -> None:
        """Require that all the accesses in the history that conflict with a visit happen before it."""
        visit.find_cells(self._clocks.ids)
        supersedes = visit.kind.verb == "write" and self._launch.graph.has_releases
        doubts: dict[Kind, list[tuple[Lanes, Lanes]]] = {}
        for column, conflict in columns:
            stamps = visit.history.columns[column]
            if not any_of(earlier := stamps.take(visit.cells)):
                continue
            suspects, has_same_value = self._find_suspects(visit, column.kind, earlier, conflict)
            if len(suspects):
                doubts.setdefault(column.kind, []).append((suspects, earlier[suspects]))
            if supersedes and conflict is Conflict.ALL_THREADS:
                # Whatever follows this store follows those accesses too, and need not search for them.
                stamps[visit.cells] = 0
                if len(has_same_value):
                    stamps[visit.cells[has_same_value]] = earlier[has_same_value]
        for kind, parts in doubts.items():
            suspects, earlier = map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]
            if found := self.ordering.find_unordered(visit, suspects, kind, earlier):
                index, missing = found
                self._report(visit, int(suspects[index]), kind, int(earlier[index]), missing)

    def _find_suspects(
        self, visit: Visit, other: Kind, earlier: Lanes, conflict: Conflict
    ) -> tuple[Lanes, Lanes]:
        """Return the cells of a visit that only a message can order after their `earlier` accesses.

        The second result has those that need no order because both accesses store the same value.
        """
        if other.strength == "async":
            first = int((earlier != 0).argmax())
            self._report(visit, first, other, int(earlier[first]))
        (suspects,) = (~self._clocks.precede(earlier, visit.cell_lanes, visit.stamps)).nonzero()
        if len(suspects) and conflict is Conflict.DIFFERENT_BLOCKS:
            suspects = suspects[
                self._timeline.are_in_different_blocks(earlier[suspects], visit.stamps[suspects])
            ]
        if len(suspects) and other.verb == "read":
            suspects = self._clocks.without_met(suspects, earlier, visit.cell_lanes)
        elif len(suspects) and visit.kind.verb == other.verb == "write":
            changes = visit.changes(suspects)
            return suspects[changes], suspects[~changes]
        return suspects, suspects[:0]

    def _check_within_instruction(self, visit: Visit, firsts: Lanes, conflict: Conflict) -> None:
        """Compare each thread with the first one that accesses the same cell, whose stamp is in `firsts`."""
        if conflict is Conflict.DIFFERENT_BLOCKS:
            (suspects,) = self._timeline.are_in_different_blocks(firsts, visit.stamps).nonzero()
        else:
            (suspects,) = (firsts != visit.stamps).nonzero()
        if len(suspects) and visit.kind.verb == "write":
            _, first_indices, cell_of = np.unique(visit.cells, return_index=True, return_inverse=True)
            rivals = first_indices[cell_of[suspects]]
            suspects = suspects[(visit.new_values(suspects) != visit.new_values(rivals)).any(axis=1)]
        if len(suspects):
            self._report(visit, int(suspects[0]), visit.kind, int(firsts[suspects[0]]))

    def _report(
        self, visit: Visit, index: int, kind: Kind, stamp: int, missing: str | None = None
    ) -> NoReturn:
        """Raise the error for a race between one cell of a visit and an earlier access."""
        timeline, lane = self._timeline, int(visit.cell_lanes[index])
        this = Party(visit.time, int(self._clocks.ids[lane]), visit.kind, timeline.event_of(visit.time))
        other = Party(stamp & ~timeline.id_mask, stamp & timeline.id_mask, kind, timeline.event_of(stamp))
        missing = missing or reports.missing_order(
            this, other, self.ordering.suggest_order(lane), visit.history is self._shared
        )
        positions = visit.own(np.arange(len(visit.request.threads.lanes)))
        place = visit.request.place(int(positions[index // visit.cells_per_thread]))
        raise reports.race_error(self._launch.kernel, self._batch, place, this, other, missing)
