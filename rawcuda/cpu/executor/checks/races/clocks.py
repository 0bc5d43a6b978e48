"""The order that barriers and `__syncwarp` give the threads of a block."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.batch import BARRIERS_PER_BLOCK, Batch, LaunchState
from rawcuda.cpu.executor.checks.arrays import all_of
from rawcuda.cpu.executor.checks.requests import Site
from rawcuda.cpu.memory import Lanes

# A *tile* of level n is 2**n threads whose ids differ only in their lowest n bits.
THREAD, WARP, BLOCK = 0, 5, 10


class Event(NamedTuple):
    """One time that an instruction accessed memory."""

    site: Site
    access: Access
    first_node: int  # The nodes of `causality` below this one are older.


class Timeline:
    """Gives out the stamps of one launch, and remembers the instruction that each stands for.

    The low bits of a stamp are the id of a thread: the index of its block, and then 10 bits for its rank.
    Stamps therefore increase in the order in which accesses take effect. No stamp is 0.
    """

    def __init__(self, launch: LaunchState) -> None:
        self._id_bits = BLOCK + math.prod(launch.grid).bit_length()
        self._events: list[Event] = []
        self._latest: dict[int, Event] = {}  # The passes of a loop share one event for each line.
        self.id_mask = (1 << self._id_bits) - 1

    @property
    def now(self) -> int:
        """A number that is above all earlier stamps, and not above any later one."""
        return len(self._events) + 1 << self._id_bits

    def add(self, event: Event) -> int:
        """Return the time of a new access. Its stamps are that time plus the ids of its threads."""
        if self._latest.get(line := event.site.instruction.line) != event:
            self._latest[line] = event
        self._events.append(self._latest[line])
        return len(self._events) << self._id_bits

    def are_in_different_blocks(self, first: Lanes, second: Lanes) -> Lanes:
        return (first ^ second) & self.id_mask >= 1 << BLOCK

    def event_of(self, stamp: int) -> Event:
        return self._events[(stamp >> self._id_bits) - 1]


class Clocks:
    """For each thread of a batch, the time up to which it has seen the accesses of others in its block.

    Nearly all synchronization is among the threads of a tile, and needs one time for each thread. Any other
    mask of lanes, or a barrier among only some warps, needs a vector clock. Those are made when first needed.
    """

    def __init__(self, batch: Batch, id_mask: int) -> None:
        self.ids = (batch.blocks.start + batch.block_of) << BLOCK | batch.rank_in_block
        self._batch = batch
        self._id_mask = id_mask
        self._tile_times: dict[int, Lanes] = {}  # An array has a single time if that holds for all threads.
        self._by_lane: Lanes | None = None  # This has a row for each thread, and a column for each lane.
        self._by_warp: Lanes | None = (
            None  # This has a row for each warp, and a column for each of its block.
        )
        self._by_barrier: Lanes | None = None  # This joins the rows of the warps that have arrived at each.
        self._meetings: list[tuple[Lanes, Lanes]] = []

    def precede(self, earlier: Lanes, lanes: Lanes, stamps: Lanes) -> Lanes:
        """Return which `earlier` stamps are 0, or happen before the present of their threads in `lanes`."""
        distance = earlier ^ stamps
        distance &= self._id_mask
        is_ordered = np.minimum(distance, earlier) == 0
        if all_of(is_ordered):
            return is_ordered
        for level, times in self._tile_times.items():
            is_ordered |= (distance < 1 << level) & (
                earlier < (times if len(times) == 1 else times.take(lanes))
            )
        if self._by_lane is not None:
            is_ordered |= (distance < 1 << WARP) & (earlier < self._by_lane[lanes, earlier & 31])
        if self._by_warp is not None:
            times = self._by_warp[self._batch.warp_of[lanes], earlier >> WARP & 31]
            is_ordered |= (distance < 1 << BLOCK) & (earlier < times)
        return is_ordered

    def without_met(self, indices: Lanes, earlier: Lanes, lanes: Lanes) -> Lanes:
        """Drop the indices at which both threads have run a warp instruction since the `earlier` stamp."""
        for times, masks in self._meetings:
            stamps, own = earlier[indices], lanes[indices]
            is_in_warp = (stamps ^ self.ids[own]) & self._id_mask < 1 << WARP
            indices = indices[~(is_in_warp & (stamps < times[own]) & (masks[own] >> (stamps & 31) & 1 == 1))]
        return indices

    def meet(self, lanes: Lanes, masks: Lanes, now: int) -> None:
        """Note a warp instruction. The latest of whole warps is kept, and the latest of partial ones."""
        if not self._meetings:
            self._meetings = [(np.zeros_like(self.ids), np.zeros_like(self.ids)) for _ in range(2)]
        times, kept_masks = self._meetings[0 if all_of(masks == 0xFFFF_FFFF) else 1]
        times[lanes], kept_masks[lanes] = now, masks

    def seen_by(self, lanes: Lanes) -> Iterator[tuple[Lanes, int, Lanes, Lanes]]:
        """Yield all that some threads have seen, as (lanes, level, id of a thread of a tile, time)."""
        for level, times in self._tile_times.items():
            seers = lanes if len(times) == 1 else lanes[times[lanes] != 0]
            yield seers, level, self.ids[seers], times if len(times) == 1 else times[seers]
        if self._by_lane is None and self._by_warp is None:
            return
        for level, clock, rows in (
            (THREAD, self._by_lane, lanes),
            (WARP, self._by_warp, self._batch.warp_of[lanes]),
        ):
            if clock is not None:
                seers, columns = clock[rows].nonzero()
                ids = (self.ids[lanes[seers]] >> level + 5 << 5 | columns) << level
                yield lanes[seers], level, ids, clock[rows[seers], columns]

    def synchronize_tiles(self, lanes: Lanes, level: int, now: int) -> None:
        """Order the threads of whole tiles, not counting those that have exited."""
        if level < WARP and self._by_lane is not None:
            lane_ids = self.ids[lanes] & 31
            self.synchronize_lanes(lanes, lanes - lane_ids % (1 << level), now)
        elif len(lanes) == self._batch.alive_count:
            self._tile_times = {above: times for above, times in self._tile_times.items() if above > level}
            self._tile_times[level] = np.array([now])
            if level == BLOCK:
                self._by_lane = self._by_warp = None
        else:
            times = self._tile_times.get(level, np.zeros(1, np.int64))
            self._tile_times[level] = times = (
                times if len(times) > 1 else times.repeat(self._batch.thread_count)
            )
            times[lanes] = now

    def synchronize_lanes(self, lanes: Lanes, leaders: Lanes, now: int) -> None:
        """Order the threads that have the same leader, which must be in their own warp."""
        if self._by_lane is None:
            self._by_lane = np.zeros((self._batch.thread_count, 32), np.int64)
            distance = self.ids[:, None] & 31 ^ np.arange(32)
            for level in [level for level in self._tile_times if level < WARP]:
                times = self._tile_times.pop(level)[:, None] * (distance < 1 << level)
                np.maximum(self._by_lane, times, out=self._by_lane)
        self._by_lane[lanes, self.ids[lanes] & 31] = now
        order = np.argsort(leaders, kind="stable")
        is_first = np.diff(leaders[order], prepend=-1) != 0
        joined = np.maximum.reduceat(self._by_lane[lanes[order]], np.flatnonzero(is_first))
        self._by_lane[lanes[order]] = joined[is_first.cumsum() - 1]

    def arrive(self, lanes: Lanes, barriers: Lanes, now: int) -> None:
        """Note that warps have reached barriers that not all warps of their blocks need take part in."""
        batch = self._batch
        if self._by_warp is None:
            self._by_warp = np.zeros((len(batch.blocks) * batch.warps_per_block, 32), np.int64)
        if self._by_barrier is None:
            self._by_barrier = np.zeros((len(batch.blocks) * BARRIERS_PER_BLOCK, 32), np.int64)
        warps, firsts = np.unique(batch.warp_of[lanes], return_index=True)
        np.maximum.at(self._by_barrier, barriers[firsts], self._by_warp[warps])
        self._by_barrier[barriers[firsts], warps % batch.warps_per_block] = now

    def depart(self, lanes: Lanes, barriers: Lanes) -> None:
        """Order warps after all that have arrived at their barriers, which include themselves."""
        assert self._by_warp is not None
        assert self._by_barrier is not None
        warps, firsts = np.unique(self._batch.warp_of[lanes], return_index=True)
        self._by_warp[warps] = self._by_barrier[barriers[firsts]]
        self._by_barrier[barriers[firsts]] = 0
