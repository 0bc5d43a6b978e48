"""Searches the graph of `causality`, to learn whether an earlier access happened before a thread."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor.checks.arrays import all_of, starts_of_runs
from rawcuda.cpu.executor.checks.races import causality
from rawcuda.cpu.executor.checks.races.causality import Graph, location_agent, tile_agent
from rawcuda.cpu.executor.checks.races.clocks import BLOCK, THREAD, WARP, Timeline
from rawcuda.cpu.executor.checks.races.kinds import DEVICE_SCOPE, NO_SCOPE
from rawcuda.cpu.memory import Lanes

_LEVELS = (BLOCK, THREAD, *range(WARP, THREAD, -1))
_ANY_BLOCK = -1
_MAX_KEPT_SEARCHES = 1024
# With fewer questions than this, array operations are slower than Python.
_MIN_QUESTIONS_FOR_ARRAYS = 12
_MAX_HANDOVER_NODES = 7


class Question(NamedTuple):
    """Asks whether one earlier access has happened."""

    stamp: int
    agents: list[int]  # Any of these can stand for it.
    first_node: int  # The nodes below this one are older than the access.


class Searches:
    """Answers the questions of one batch, and keeps its latest searches so that they can go on."""

    def __init__(self, graph: Graph, timeline: Timeline) -> None:
        self.graph = graph
        self.kept: OrderedDict[tuple[int, int], Search] = OrderedDict()
        self._timeline = timeline

    def question(self, stamp: int, location: int | None = None) -> Question:
        """`location` is given if a later poll of that location is enough to follow the access."""
        thread_id = stamp & self._timeline.id_mask
        agents = [thread_id >> level << 4 | level for level in _LEVELS]
        if location is not None:
            agents.append(location_agent(location))
        return Question(stamp, agents, self._timeline.event_of(stamp).first_node)

    def start_at(self, node: int, scope: int, *, may_share: bool = True) -> Search:
        search = self.kept.pop((node, scope), None) or Search(node, scope, may_share=may_share)
        self.kept[node, scope] = search
        if len(self.kept) > _MAX_KEPT_SEARCHES:
            self.kept.popitem(last=False)
        return search

    def first_unordered(
        self, earlier: Lanes, nodes: Lanes, scopes: Lanes, locations: Lanes | None
    ) -> int | None:
        """Return the index of an `earlier` stamp that did not happen before its node, or None if all did.

        `scopes` has the acquire that each later access implies.
        """
        askers, indices = nodes * 4 + scopes, np.arange(len(nodes))
        if len(nodes) >= _MIN_QUESTIONS_FOR_ARRAYS:
            if 4 * np.count_nonzero(starts_of_runs(askers)) > len(nodes):
                indices = indices[~self._are_handed_over(earlier, nodes, scopes)]
            else:
                for level in (BLOCK, WARP):
                    if len(indices) >= _MIN_QUESTIONS_FOR_ARRAYS:
                        indices = indices[self._not_settled_by_tile(earlier[indices], askers[indices], level)]
        for index in indices.tolist():
            question = self.question(
                int(earlier[index]), None if locations is None else int(locations[index])
            )
            if self.start_at(*divmod(int(askers[index]), 4)).find(self, question) is None:
                return int(index)
        return None

    def _not_settled_by_tile(self, earlier: Lanes, askers: Lanes, level: int) -> Lanes:
        """Ask only about each tile's newest access, since barriers mostly make a whole block or warp known.

        Return the indices of the questions that remain, without those that repeat their neighbour.
        """
        tiles = (earlier & self._timeline.id_mask) >> level
        order = np.lexsort((tiles, askers))
        earlier, askers = earlier.take(order), askers.take(order)
        is_start = starts_of_runs(askers) | starts_of_runs(tiles.take(order))
        (starts,) = is_start.nonzero()
        is_open = []
        for asker, stamp in zip(
            askers[starts].tolist(), np.maximum.reduceat(earlier, starts).tolist(), strict=True
        ):
            agent = self.start_at(*divmod(asker, 4)).find(self, self.question(stamp))
            is_open.append(agent is None or agent & 15 < level)
        if not any(is_open):
            return order[:0]
        return order[np.take(is_open, is_start.cumsum() - 1) & (is_start | starts_of_runs(earlier))]

    def _are_handed_over(self, earlier: Lanes, nodes: Lanes, acquired: Lanes) -> Lanes:
        """Follow only the newest path from each node, all at once. That finds the last holder of a lock."""
        ids, observers = earlier & self._timeline.id_mask, np.zeros(len(nodes), np.int64)
        is_found = np.zeros(len(nodes), bool)
        for _ in range(_MAX_HANDOVER_NODES):
            columns: Lanes = self.graph.rows.take(nodes, axis=0).T
            kind, parent, other, agent, time, scope, block = columns
            if (is_seen := time > earlier).any():
                is_found |= is_seen & (kind == causality.SEEN) & (agent == tile_agent(ids, agent & 15))
                if all_of(is_found):
                    break
            is_release = kind == causality.RELEASE
            acquired = np.where(is_release, acquired, np.maximum(acquired, scope))
            is_near = (block == observers) & (acquired != NO_SCOPE)
            counts = is_release & (is_near | (np.minimum(acquired, scope) == DEVICE_SCOPE))
            observers = np.where(is_release, observers, block)
            nodes = np.where(counts | (kind == causality.OBSERVATION), other, parent)
        return is_found


class Search:
    """Finds what happened before one node, by visiting the newest nodes first and only as many as it must.

    A release counts only if an acquire of a matching scope lies on the way to it. `scope` is that of the
    acquire to assume at the start. With `ignores_scopes`, every release counts, which explains a race.
    """

    def __init__(
        self, node: int, scope: int, *, may_share: bool = False, ignores_scopes: bool = False
    ) -> None:
        self.times: dict[int, int] = {}
        self._may_share = may_share
        self._ignores_scopes = ignores_scopes
        # After a grid sync, all blocks have observed the same release. They share one search from there.
        self._shared: Search | None = None
        # An item has the negated node, the scope of the acquire, and the block that observes a release.
        self._frontier = [(-node, scope, _ANY_BLOCK)]
        self._last_visited = (0, 0, 0)

    def find(self, searches: Searches, question: Question) -> int | None:
        """Return an agent of the question whose access has happened, or None."""
        stamp, agents, first_node = question
        if (agent := self.look_up(question)) is not None:
            return agent
        has_asked = False
        while True:
            if self._shared and not has_asked:
                has_asked = True
                if (agent := self._shared.find(searches, question)) is not None:
                    self.times[agent] = self._shared.times[agent]
                    return agent
            if not self._frontier or -self._frontier[0][0] < first_node:
                return None
            if (item := heapq.heappop(self._frontier)) == self._last_visited:
                continue
            self._last_visited = item
            agent, time = self._visit(searches, -item[0], item[1], item[2])
            if time > self.times.get(agent, 0):
                self.times[agent] = time
                if time > stamp and agent in agents:
                    return agent
            # A search from this very node may have gone far back already.
            for scope in (NO_SCOPE, item[1]):
                earlier = searches.kept.get((-item[0], scope))
                if earlier and earlier is not self and (agent := earlier.look_up(question)) is not None:
                    self.times[agent] = earlier.times[agent]
                    return agent

    def look_up(self, question: Question) -> int | None:
        """Do what `find` does, with only the nodes that have been visited already."""
        for agent in question.agents if self.times else ():
            if self.times.get(agent, 0) > question.stamp:
                return agent
        return None

    def _visit(self, searches: Searches, node: int, acquired: int, observer: int) -> tuple[int, int]:
        """Put the nodes that a node leads to on the frontier, and return its agent and time."""
        kind, parent, other, agent, time, scope, block = searches.graph.rows[node].tolist()
        if kind == causality.FENCE:
            acquired = max(acquired, scope)
        if parent:
            heapq.heappush(self._frontier, (-parent, acquired, observer))
        observer_of_other = _ANY_BLOCK
        if kind == causality.OBSERVATION:
            acquired = max(acquired, scope)
            other = other if acquired != NO_SCOPE else 0
            if acquired != DEVICE_SCOPE or searches.graph.has_block_releases:
                observer_of_other = block
            if other and acquired == DEVICE_SCOPE and self._may_share and not self._shared:
                self._shared = searches.start_at(other, acquired, may_share=False)
        elif kind == causality.RELEASE and not (acquired == scope == DEVICE_SCOPE or block == observer):
            other = other if self._ignores_scopes else 0
        if other:
            heapq.heappush(self._frontier, (-other, acquired, observer_of_other))
        return agent, time
