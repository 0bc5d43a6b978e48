"""Decides which accesses a history keeps, so that its size does not depend on their number."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.checks.arrays import all_of, any_of, is_ascending
from rawcuda.cpu.executor.checks.races.causality import Graph
from rawcuda.cpu.executor.checks.races.clocks import Clocks, Timeline
from rawcuda.cpu.executor.checks.races.history import History
from rawcuda.cpu.executor.checks.races.kinds import conflict_between
from rawcuda.cpu.executor.checks.races.visits import Trace, latest_columns, outermost_columns
from rawcuda.cpu.memory import Lanes

_MAX_POSTPONED_ACCESSES = 1 << 21
_MAX_POSTPONED_TRACES = 256


class Recorder:
    """Adds the accesses of one batch to their histories.

    A read need not be recorded until its store is written. That often never happens: the kernel's inputs are
    only read, and a barrier comes between the reads and the writes of shared memory.
    """

    def __init__(self, clocks: Clocks, timeline: Timeline, graph: Graph) -> None:
        self._clocks = clocks
        self._timeline = timeline
        self._graph = graph
        self._postponed: dict[History, list[Trace]] = {}
        self._postponed_count = 0
        self._busy: set[History] = set()  # These are read so often that postponing would only add work.

    def postpone(self, trace: Trace) -> None:
        """Keep a read until something needs it, or until too many have been kept."""
        if trace.history in self._busy:
            trace.find_cells(self._clocks.ids)
            self.record(trace)
            return
        traces = self._postponed.setdefault(trace.history, [])
        traces.append(trace)
        self._postponed_count += len(trace.lanes)
        if self._postponed_count > _MAX_POSTPONED_ACCESSES or len(traces) > _MAX_POSTPONED_TRACES:
            self._busy.update(self._postponed)
            for history in list(self._postponed):
                self.record_postponed(history)

    def drop_postponed(self, history: History) -> None:
        """Forget the reads of a history that nothing can race with any more."""
        self._busy.discard(history)
        self._take_postponed(history)

    def _take_postponed(self, history: History) -> list[Trace]:
        traces = self._postponed.pop(history, [])
        self._postponed_count -= sum(len(trace.lanes) for trace in traces)
        return traces

    def record_postponed(self, history: History) -> None:
        traces = self._take_postponed(history)[::-1] if history in self._postponed else []
        while traces:
            trace = traces.pop()
            trace.find_cells(self._clocks.ids)
            self.record(trace)

    def record_for_later_batches(self) -> None:
        """Record all that was postponed. For other blocks any one reader will do, unless one has released."""
        for history in list(self._postponed):
            if self._graph.has_releases:
                self.record_postponed(history)
            traces = self._take_postponed(history)
            while traces:
                trace = traces.pop()
                trace.find_cells(self._clocks.ids)
                history.column(outermost_columns(trace.kind)[0])[trace.cells] = trace.stamps

    def record(self, trace: Trace) -> Lanes | None:
        """Add a trace to its history. If its threads share cells, return the first one's stamp for each.

        Of the unordered accesses of one kind, a cell keeps those of the lowest and the highest thread. If a
        later access is unordered with a thread between those two, barriers cannot order it with both.
        """
        history, cells, lanes, stamps = trace.history, trace.cells, trace.cell_lanes, trace.stamps
        low_column, high_column = outermost_columns(trace.kind)
        if trace.kind.follows_its_own_kind:
            history.column(low_column)[cells] = stamps
            return None
        kept = [
            history.columns[key].take(cells) for key in (low_column, high_column) if key in history.columns
        ]
        kept = [earlier for earlier in kept if any_of(earlier)]
        is_shareable = not conflict_between(trace.kind, trace.kind)
        if kept and is_shareable and self._graph.has_releases and (len(kept) == 2 or not is_ascending(cells)):
            # Messages may have ordered the outermost two, and not those since. So the latest are kept too,
            # unless no cell has more than two accesses.
            first, last = map(history.column, latest_columns(trace.kind))
            first[cells[::-1]], last[cells] = stamps[::-1], stamps
        if len(kept) == 2 and is_shareable:
            # Once two blocks have been here, any later thread is outside one of them.
            is_settled = self._timeline.are_in_different_blocks(*kept) & (np.minimum(*kept) != 0)
            (chosen,) = (~is_settled).nonzero()
            if not len(chosen):
                return None
            if len(chosen) < len(cells):
                cells, lanes, stamps, *kept = (
                    values.take(chosen) for values in (cells, lanes, stamps, *kept)
                )
        lowest, highest = self._find_outermost(kept, lanes, stamps)
        # Where several threads assign to one cell, the last assignment stays.
        low, firsts = history.column(low_column), None
        if is_ascending(cells):
            low[cells] = lowest
        else:
            low[cells[::-1]] = stamps[::-1]
            firsts = found if any_of((found := low.take(cells)) != stamps) else None
            if lowest is not stamps:
                low[cells[::-1]] = lowest[::-1]
        if lowest is not stamps or firsts is not None or len(kept) == 2:
            history.column(high_column)[cells] = highest
        return firsts

    def _find_outermost(self, kept: list[Lanes], lanes: Lanes, stamps: Lanes) -> tuple[Lanes, Lanes]:
        """Return the lowest and the highest thread among new stamps and the kept ones that are unordered."""
        lowest, highest, mask = stamps, stamps, self._timeline.id_mask
        for earlier in kept:
            if not all_of(is_ordered := self._clocks.precede(earlier, lanes, stamps)):
                rivals: Lanes = np.where(is_ordered, stamps, earlier)
                lowest = np.where(rivals & mask < lowest & mask, rivals, lowest)
                highest = np.where(rivals & mask > highest & mask, rivals, highest)
        return lowest, highest
