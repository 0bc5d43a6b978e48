"""The order that threads create by passing messages: a fence and a strong write, then a read and a fence.

This follows the release and acquire patterns of the PTX memory model. It also accepts the forms that CUDA
programs commonly use, and that work because a fence acts on the whole multiprocessor:

- The fence and the strong access may be in different threads, with a barrier between them.
- A fence directly before an atomic update acquires what that update reads, as in a last-block reduction.
- A volatile or atomic access needs no acquire before it, since it does not use the multiprocessor's cache.
"""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.batch import BARRIERS_PER_BLOCK, Batch
from rawcuda.cpu.executor.checks.arrays import all_of, any_of, distinct, starts_of_runs
from rawcuda.cpu.executor.checks.races import causality
from rawcuda.cpu.executor.checks.races.causality import Graph, location_agent, tile_agent
from rawcuda.cpu.executor.checks.races.clocks import BLOCK, THREAD, Clocks
from rawcuda.cpu.executor.checks.races.kinds import BLOCK_SCOPE, DEVICE_SCOPE, NO_SCOPE
from rawcuda.cpu.memory import Lanes

_SCOPES = (BLOCK_SCOPE, DEVICE_SCOPE)
_LOCATION, _RELEASE, _STAMP, _SCOPE = range(4)


class Messages:
    """What each thread of a batch has learnt from others, and what its next strong write would pass on."""

    def __init__(self, batch: Batch, clocks: Clocks, graph: Graph) -> None:
        count = batch.thread_count
        self._clocks = clocks
        self._graph = graph
        # The first row has the node of all that a thread has learnt. The row of each scope has that of all
        # that fences of that scope have made ready to be released.
        self._nodes = np.zeros((3, count), np.int64)
        self._at_barriers = np.zeros((3, len(batch.blocks) * BARRIERS_PER_BLOCK), np.int64)
        self.learnt = self._nodes[0]
        self._last_acquired = np.zeros(count, np.int64)  # A fence would add nothing to this node.
        # A fence gets its nodes only when they are needed, because often every thread runs one.
        self._fence_times = np.zeros((3, count), np.int64)
        self._is_fence_new = np.zeros((3, count), bool)
        self._scope_just_fenced = np.zeros(count, np.int8)
        # So does a thread's latest observation, because a thread that spins replaces it again and again.
        self._observed: Lanes = np.zeros((4, count), np.int64)
        self._last_release = np.zeros(count, np.int64)  # This is a hash of its location and its nodes.

    def fence(self, lanes: Lanes, order: str, scope: int, now: int) -> None:
        """Note a fence, whose `order` is "acquire", "release" or "acq_rel"."""
        if order == "release":
            self.record_observations(lanes)
        else:
            self._acquire(lanes, scope)
        if order != "acquire":
            self._fence_times[scope][lanes], self._is_fence_new[scope][lanes] = now, True
            if scope == DEVICE_SCOPE:
                self._is_fence_new[BLOCK_SCOPE][lanes] = self._nodes[BLOCK_SCOPE][lanes] = 0
        self._scope_just_fenced[lanes] = scope if order == "acq_rel" else NO_SCOPE

    def _acquire(self, lanes: Lanes, scope: int) -> None:
        """Let all that some threads have observed count as acquired."""
        nodes = self.learnt.take(lanes)
        if any_of(is_new := nodes != self._last_acquired.take(lanes)):
            is_start = starts_of_runs(nodes := nodes[is_new])
            fences = self._graph.add(causality.FENCE, nodes[is_start], scope=scope)
            self.learnt[lanes[is_new]] = fences[is_start.cumsum() - 1]
        self.record_observations(lanes, scope)
        if scope == DEVICE_SCOPE:
            self._last_acquired[lanes] = self.learnt.take(lanes)

    def take_scope_just_fenced(self, lanes: Lanes) -> Lanes:
        """Return the scope of each thread's fence, if it has made no strong access since."""
        scopes = self._scope_just_fenced[lanes]
        self._scope_just_fenced[lanes] = NO_SCOPE
        return scopes

    def release(self, latest: Lanes, cells: Lanes, lanes: Lanes, locations: Lanes, writes: Lanes) -> Lanes:
        """Extend the release sequences of some cells, for the threads that `writes` chooses.

        `latest` has each cell's last release. The result has the last one when each thread's turn came.
        """
        found, (writers,) = latest.take(cells), writes.nonzero()
        self._record_fences(writing := lanes[writers])
        near, far = self._nodes[BLOCK_SCOPE][writing], self._nodes[DEVICE_SCOPE][writing]
        newest = np.maximum(near, far)
        if not any_of(newest):
            return found
        # A thread that polls with an atomic would otherwise release the same thing each time.
        release_ids = locations[writers] * 1_000_003 + newest
        is_news = (release_ids != self._last_release[writing]) | (found[writers] == 0)
        self._last_release[writing] = release_ids
        released = np.concatenate([near * is_news, far * is_news])
        if not len(index := released.nonzero()[0]):
            return found
        self._graph.has_block_releases |= any_of(near)
        # The releases are sorted by cell, and within a cell by the order in which the threads take effect.
        turns = cells * len(cells) + np.arange(len(cells))
        index = index[turns[writers[index % len(writers)]].argsort(kind="stable")]
        scopes = np.where(index < len(writers), BLOCK_SCOPE, DEVICE_SCOPE)
        writers = writers[index % len(writers)]
        blocks = self._clocks.ids[lanes[writers]] >> BLOCK
        nodes = self._graph.extend(
            latest, cells[writers], causality.RELEASE, other=released[index], scope=scopes, block=blocks
        )
        before = turns[writers].searchsorted(turns, "right") - 1
        return np.where((before >= 0) & (cells[writers[before]] == cells), nodes[before], found)

    def observe(self, lanes: Lanes, locations: Lanes, releases: Lanes, stamps: Lanes, scopes: Lanes) -> None:
        """Note strong reads. `scopes` says how far each is itself an acquire."""
        observed = self._observed
        is_replaced = (observed[_LOCATION][lanes] == locations) & (observed[_SCOPE][lanes] <= scopes)
        if not all_of(is_replaced):
            self.record_observations(lanes[~is_replaced])
        # A thread has still seen a release if a later store has ended its sequence.
        releases = np.maximum(releases, observed[_RELEASE][lanes])
        for row, values in enumerate((locations, releases, stamps, scopes)):
            observed[row][lanes] = values

    def record_observations(self, lanes: Lanes, acquired: int = NO_SCOPE) -> None:
        """Bring `learnt` up to date for some threads, which may be repeated. They acquire at `acquired`."""
        if len(lanes := lanes[self._observed[_STAMP].take(lanes) != 0]):
            lanes = distinct(lanes)
            locations, releases, stamps, scopes = self._observed.take(lanes, axis=1)
            self.learnt[lanes] = self._graph.add(
                causality.OBSERVATION,
                self.learnt[lanes],
                other=releases,
                agent=location_agent(locations),
                time=stamps,
                scope=np.maximum(scopes, acquired),
                block=self._clocks.ids[lanes] >> BLOCK,
            )
            self._observed[_STAMP][lanes] = self._observed[_RELEASE][lanes] = 0

    def learnt_apart_from(self, lanes: Lanes, locations: Lanes) -> Lanes:
        """Return the nodes of what some threads know, without what they have just observed at `locations`."""
        self.record_observations(lanes[self._observed[_LOCATION][lanes] != locations])
        return self.learnt[lanes]

    def forget(self, lanes: Lanes, nodes: Lanes, fenced: Lanes) -> None:
        """Make some threads know only `nodes` again. Their fences, of the scopes `fenced`, still count."""
        self.learnt[lanes], self._observed[:, lanes] = (
            self._graph.add(causality.FENCE, nodes, scope=fenced),
            0,
        )

    def _record_fences(self, lanes: Lanes) -> None:
        for scope in _SCOPES:
            if len(fenced := lanes[self._is_fence_new[scope].take(lanes)]):
                self._record_fence(fenced, scope, THREAD)

    def _record_fence(self, lanes: Lanes, scope: int, level: int) -> None:
        """Add the nodes of what happened before the last fence of some threads, or of their whole tiles."""
        graph, ready, lanes = self._graph, self._nodes[scope], np.sort(lanes)
        self._is_fence_new[scope][lanes] = False
        agents, times = tile_agent(self._clocks.ids[lanes], level), self._fence_times[scope][lanes]
        ready[lanes] = graph.add(
            causality.SEEN, ready[lanes], other=self.learnt[lanes], agent=agents, time=times
        )
        for seers, seen_level, ids, times in self._clocks.seen_by(lanes):
            graph.extend(ready, seers, causality.SEEN, agent=tile_agent(ids, seen_level), time=times)

    def _record_fences_of_tiles(self, lanes: Lanes, leaders: Lanes, scope: int, level: int) -> None:
        """Where a whole tile ran a fence together, let the nodes of its leader stand for all its threads."""
        times = self._fence_times[scope]
        is_uneven = times == 0
        is_uneven[leaders[times.take(lanes) != times.take(leaders)]] = True
        if any_of(is_together := ~is_uneven.take(leaders)):
            self._record_fence(lanes[is_together & (lanes == leaders)], scope, level)
            self._is_fence_new[scope][lanes[is_together]] = False

    def synchronize(self, lanes: Lanes, leaders: Lanes, level: int | None) -> None:
        """Share all that is known among the threads with one leader, before their clocks advance.

        `level` is that of the tiles that they form, or None if they form none.
        """
        for scope in _SCOPES:
            if level is not None and any_of(self._is_fence_new[scope].take(lanes)):
                self._record_fences_of_tiles(lanes, leaders, scope, level)
        self.record_observations(lanes)
        self._record_fences(lanes)
        for nodes in self._nodes:
            self._share(nodes, lanes, leaders)

    def share_what_is_learnt(self, lanes: Lanes, leaders: Lanes) -> None:
        self.record_observations(lanes)
        self._share(self.learnt, lanes, leaders)

    def _share(self, nodes: Lanes, lanes: Lanes, leaders: Lanes) -> None:
        if any_of(nodes) and any_of((own := nodes.take(lanes)) != nodes.take(leaders)):
            self._graph.join(joined := np.zeros(len(nodes), np.int64), leaders, own)
            nodes[lanes] = joined.take(leaders)

    def arrive(self, lanes: Lanes, barriers: Lanes) -> None:
        """Leave all that some threads know at their barriers, for the threads that will depart from those."""
        self.leave(lanes, self._at_barriers, barriers)

    def leave(self, lanes: Lanes, places: Lanes, columns: Lanes) -> None:
        """Add all that some threads know to their columns of `places`, which has three rows of nodes."""
        self.record_observations(lanes)
        self._record_fences(lanes)
        for ends, nodes in zip(places, self._nodes, strict=True):
            self._graph.join(ends, columns, nodes.take(lanes))

    def collect(self, lanes: Lanes, left: Lanes) -> None:
        """Let each of some threads know its column of `left` too. Threads that knew the same share a node."""
        for nodes, news in zip(self._nodes, left, strict=True):
            if len(chosen := np.flatnonzero(news)):
                pairs, pair_of = np.unique(nodes[lanes[chosen]] << 32 | news[chosen], return_inverse=True)
                joined = self._graph.add(causality.SEEN, pairs >> 32, other=pairs & 0xFFFF_FFFF)
                nodes[lanes[chosen]] = joined[pair_of]

    def depart(self, lanes: Lanes, barriers: Lanes) -> None:
        self._nodes[:, lanes] = self._at_barriers[:, barriers]
        self._at_barriers[:, barriers] = 0
