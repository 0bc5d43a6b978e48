"""Turns the synchronizing instructions of a batch into changes of its clocks, messages and locks."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.access import Update
from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.checks.arrays import all_of, any_of
from rawcuda.cpu.executor.checks.races import reports
from rawcuda.cpu.executor.checks.races.causality import Graph
from rawcuda.cpu.executor.checks.races.clocks import BLOCK, Clocks, Timeline
from rawcuda.cpu.executor.checks.races.kinds import BLOCK_SCOPE, DEVICE_SCOPE, NO_SCOPE, Kind, reach_of
from rawcuda.cpu.executor.checks.races.locks import Locks
from rawcuda.cpu.executor.checks.races.messages import Messages
from rawcuda.cpu.executor.checks.races.phases import Phases
from rawcuda.cpu.executor.checks.races.search import Searches
from rawcuda.cpu.executor.checks.races.visits import Column, Visit
from rawcuda.cpu.executor.instructions.barrier import barrier_indices
from rawcuda.cpu.executor.instructions.warp import Warps
from rawcuda.cpu.executor.types import unsigned
from rawcuda.cpu.memory import Lanes

# These are the keys of two columns of a history.
_LATEST_RELEASE = "latest release"
_UNFENCED_LOCK = "lock of the last store, if that had no acquire before it"


class Ordering:
    """All that orders the threads of one batch. A kernel that only uses barriers pays only for the clocks."""

    def __init__(self, batch: Batch, timeline: Timeline, graph: Graph) -> None:
        self.clocks = Clocks(batch, timeline.id_mask)
        self._batch = batch
        self._timeline = timeline
        self._graph = graph
        self._searches = Searches(graph, timeline)
        self._has_polled = np.zeros(batch.thread_count, bool)
        self._messages: Messages | None = None
        self._locks: Locks | None = None
        self._phases: Phases | None = None

    def suggest_order(self, lane: int) -> str | None:
        """Say how a thread's own way of waiting could be made to order an access, if it has one."""
        if self._phases and self._phases.has_used_mbarrier(lane):
            return reports.MBARRIER_ORDER
        return reports.FLAG_ORDER if self._has_polled[lane] else None

    def _start_messages(self) -> Messages:
        if self._messages is None:
            self._messages = Messages(self._batch, self.clocks, self._graph)
        return self._messages

    def fence(self, lanes: Lanes, order: str, scope: str | None) -> None:
        self._start_messages().fence(lanes, order, reach_of(scope), self._timeline.now)
        if self._locks and order != "release":
            self._locks.acquire(lanes, reach_of(scope))

    def synchronize_warps(self, lanes: Lanes, masks: Lanes) -> None:
        """Note a `__syncwarp`."""
        if (level := self._level_of(lanes, masks)) is not None:
            self._synchronize_tiles(lanes, level)
            return
        leaders = self._leaders_of(lanes, masks)
        self._share_messages(lanes, leaders, None)
        self.clocks.synchronize_lanes(lanes, leaders, self._timeline.now)

    def exchange(self, lanes: Lanes, masks: Lanes) -> None:
        """Note a shuffle, a vote or a reduction, which does not make the threads' writes visible.

        Cooperative groups rely on two weaker effects. No lane's later write can change what another has
        already read, and what one lane has acquired holds for all.
        """
        self.clocks.meet(lanes, masks, self._timeline.now)
        if self._messages and self._graph.has_releases:
            self._messages.share_what_is_learnt(lanes, self._leaders_of(lanes, masks))

    def _level_of(self, lanes: Lanes, masks: Lanes) -> int | None:
        """Return the level of the tiles that some masks of lanes describe, or None if they are irregular."""
        size = int(masks[0]).bit_count()
        tile_masks = 0xFFFF_FFFF if size == 32 else (1 << size) - 1 << (self.clocks.ids[lanes] & 31 & -size)
        return size.bit_length() - 1 if size.bit_count() == 1 and all_of(masks == tile_masks) else None

    def _leaders_of(self, lanes: Lanes, masks: Lanes) -> Lanes:
        """Return, for each thread, the first thread of its mask that is present."""
        warps = Warps(self._batch, lanes)
        members = masks & warps.ballot()
        return lanes - warps.lane_id + np.bitwise_count((members & -members) - 1)

    def pass_barrier(self, lanes: Lanes, numbers: Lanes, thread_counts: Lanes) -> None:
        """Note that threads go on from barriers. A count of 0 stands for the whole block."""
        if any_of(thread_counts):
            counted = thread_counts != 0
            barriers = barrier_indices(self._batch, lanes[counted], numbers[counted])
            self.arrive(lanes[counted], barriers)
            self.clocks.depart(lanes[counted], barriers)
            if self._messages:
                self._messages.depart(lanes[counted], barriers)
            lanes = lanes[~counted]
        if len(lanes):
            self._synchronize_tiles(lanes, BLOCK)

    def arrive(self, lanes: Lanes, barriers: Lanes) -> None:
        self._let_others_into_locks(lanes)
        if self._messages:
            self._messages.arrive(lanes, barriers)
        self.clocks.arrive(lanes, barriers, self._timeline.now)

    @property
    def phases(self) -> Phases:
        self._phases = self._phases or Phases(self._batch, self.clocks, self._start_messages(), self._graph)
        return self._phases

    def arrive_at_phase(self, lanes: Lanes, barriers: Lanes) -> None:
        self._let_others_into_locks(lanes)
        self.phases.arrive(lanes, barriers, self._timeline.now)

    def _synchronize_tiles(self, lanes: Lanes, level: int) -> None:
        if self._messages:
            self._share_messages(lanes, lanes - (self.clocks.ids.take(lanes) & (1 << level) - 1), level)
        self.clocks.synchronize_tiles(lanes, level, self._timeline.now)

    def _share_messages(self, lanes: Lanes, leaders: Lanes, level: int | None) -> None:
        self._let_others_into_locks(lanes)
        if self._messages:
            self._messages.synchronize(lanes, leaders, level)

    def _let_others_into_locks(self, lanes: Lanes) -> None:
        """A lock that is held across a barrier is a group's, so the rules for one thread do not apply."""
        if self._locks:
            self._locks.acquire(lanes, DEVICE_SCOPE)
            self._locks.note_dependence(lanes)

    def read(self, visit: Visit) -> None:
        """Note a load that has been checked."""
        if self._locks:
            self._locks.note_access(visit.lanes)
            if not visit.kind.is_weak:
                self._locks.acquire(visit.lanes, DEVICE_SCOPE)
        if visit.kind.polls:
            self._start_messages().take_scope_just_fenced(visit.lanes)
            cells = visit.cells[:: visit.cells_per_thread]
            self._observe(visit, visit.history.column(_LATEST_RELEASE)[cells], _acquired_scope(visit))

    def write(self, visit: Visit) -> None:
        """Note a store that has been checked. A strong one ends the release sequence of its location."""
        lanes, history = visit.lanes, visit.history
        if self._locks:
            if not visit.kind.is_weak:
                self._locks.write(lanes, visit.locations, visit.own(unsigned(visit.elements[0])))
            self._locks.note_access(lanes)
            lacks_acquire = self._locks.lacks_acquire(visit.cell_lanes)
            if _UNFENCED_LOCK in history.columns or any_of(lacks_acquire):
                history.column(_UNFENCED_LOCK)[visit.cells] = (
                    self._locks.marks(visit.cell_lanes) * lacks_acquire
                )
        elif _UNFENCED_LOCK in history.columns:
            history.columns[_UNFENCED_LOCK][visit.cells] = 0
        if visit.kind.is_weak:
            return
        if _LATEST_RELEASE in history.columns:
            history.columns[_LATEST_RELEASE][visit.cells] = 0
        if self._messages or _is_release(visit):
            # If several threads store to one place, only the last one's value can be read.
            _, last_from_end = np.unique(visit.locations[::-1], return_index=True)
            stays = np.zeros(len(lanes), bool)
            stays[-1 - last_from_end] = True
            self._release(visit, stays)

    def update(self, visit: Visit, update: Update) -> None:
        """Note an atomic instruction that has been checked."""
        if not (self._messages or visit.kind.polls or _is_release(visit)):
            return
        messages, lanes, scope = self._start_messages(), visit.lanes, _acquired_scope(visit)
        old, new = (visit.own(unsigned(values)) for values in (update.old, update.operands[-1]))
        is_cas = update.name == "cas"
        writes = visit.own(update.swapped) if is_cas else np.ones(len(lanes), bool)
        scopes = scope if is_cas else np.maximum(messages.take_scope_just_fenced(lanes), scope)
        if self._locks and not visit.kind.polls:
            self._locks.note_dependence(lanes, visit.locations)
        writers, locations = lanes[writes], visit.locations[writes]
        if self._locks and len(writers):
            self._locks.write(writers, locations, new[writes] if update.name in ("cas", "exch") else None)
        releases = self._release(visit, writes)
        if visit.kind.polls:
            self._observe(visit, releases, scopes)
        if is_cas and visit.kind.polls and len(writers):
            self._locks = self._locks or Locks(messages, self._batch.thread_count)
            self._locks.take(writers, locations, old[writes], scope)

    def _release(self, visit: Visit, writes: Lanes) -> Lanes:
        messages, cells = self._start_messages(), visit.cells[:: visit.cells_per_thread]
        if _is_release(visit):
            messages.fence(visit.lanes[writes], "release", visit.kind.scope, visit.time)
        return messages.release(
            visit.history.column(_LATEST_RELEASE), cells, visit.lanes, visit.locations, writes
        )

    def _observe(self, visit: Visit, releases: Lanes, scopes: Lanes) -> None:
        self._has_polled[visit.lanes] = True
        if any_of(releases) or _observes_unrecorded_order(visit):
            stamps = visit.stamps[:: visit.cells_per_thread]
            self._start_messages().observe(visit.lanes, visit.locations, releases, stamps, scopes)
        if self._locks and visit.kind.strength == "strong":
            self._locks.note_dependence(visit.lanes, visit.locations)

    def find_unknown_to_blocks(self, stamps: Lanes, locations: Lanes, blocks: Lanes) -> int | None:
        """Return the index of an access that happened before no thread of its block in `blocks`."""
        messages, nodes = self._start_messages(), np.zeros(len(self._batch.blocks), np.int64)
        messages.record_observations(np.arange(self._batch.thread_count))
        self._graph.join(nodes, self._batch.block_of, messages.learnt)
        scopes = np.full(len(stamps), DEVICE_SCOPE)
        return self._searches.first_unordered(stamps, nodes[blocks], scopes, locations)

    def find_unordered(
        self, visit: Visit, suspects: Lanes, kind: Kind, earlier: Lanes
    ) -> tuple[int, str | None] | None:
        """Look among some cells of a visit for one that no message orders after its `earlier` access.

        Return its index in `suspects` and, if a fence is to blame, what is missing. Else return None.
        """
        messages, lanes = self._messages, visit.cell_lanes[suspects]
        if messages is None:
            return 0, None
        skips_cache = not visit.kind.is_weak or visit.kind.skips_cache
        scopes = np.full(len(lanes), DEVICE_SCOPE if skips_cache else NO_SCOPE)
        if self._locks:
            self._locks.note_dependence(lanes)
            if visit.kind.verb == "write":
                scopes[self._locks.lacks_acquire(lanes)] = NO_SCOPE
        # A poll follows the strong writes to its location. It also shows that volatile accesses there are
        # meant as atomic ones.
        follows_poll = not kind.is_weak and (kind.verb != "read" or not visit.kind.is_weak)
        locations = visit.cell_locations(suspects) if follows_poll else None
        messages.record_observations(lanes)
        nodes = messages.learnt[lanes]
        if (index := self._searches.first_unordered(earlier, nodes, scopes, locations)) is not None:
            missing = reports.missing_fence(self._searches, int(nodes[index]), int(earlier[index]))
            return index, missing
        if self._locks and kind.verb == "write" and _UNFENCED_LOCK in visit.history.columns:
            marks = visit.history.columns[_UNFENCED_LOCK][visit.cells[suspects]]
            is_far = self._timeline.are_in_different_blocks(earlier, visit.stamps[suspects])
            is_same_lock = (marks != 0) & (marks >> 2 == self._locks.marks(lanes) >> 2)
            if (is_unfenced := is_same_lock & ((marks & 3 < BLOCK_SCOPE) | is_far)).any():
                return int(is_unfenced.argmax()), reports.UNFENCED_LOCK
        return None


def _observes_unrecorded_order(visit: Visit) -> bool:
    """Return whether a poll may follow strong accesses that it does not replace in the history.

    If not, it needs no node. So the memory of a hash table or a work list does not grow with every atomic.
    """
    kinds = (column.kind for column in visit.history.columns if isinstance(column, Column))
    return any(not kind.is_weak and not (kind == visit.kind and kind.follows_its_own_kind) for kind in kinds)


def _is_release(visit: Visit) -> bool:
    return visit.access.order in ("release", "acq_rel")


def _acquired_scope(visit: Visit) -> int:
    return visit.kind.scope if visit.access.order in ("acquire", "acq_rel") else NO_SCOPE
