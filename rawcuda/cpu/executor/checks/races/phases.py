"""The order that mbarriers and the barriers of clusters give. Their threads arrive and wait separately."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.checks.races import causality
from rawcuda.cpu.executor.checks.races.causality import Graph, tile_agent
from rawcuda.cpu.executor.checks.races.clocks import BLOCK, THREAD, WARP, Clocks
from rawcuda.cpu.executor.checks.races.messages import Messages
from rawcuda.cpu.memory import Lanes


class Phases:
    """What the threads that arrive at each barrier of a batch pass on to those that wait for it.

    Any threads can take part, even of different blocks, so this uses the graph and not the clocks.
    """

    def __init__(self, batch: Batch, clocks: Clocks, messages: Messages, graph: Graph) -> None:
        self._batch = batch
        self._clocks = clocks
        self._messages = messages
        self._graph = graph
        # These have the same rows as the nodes of `Messages`, and a column for each barrier.
        shape = 3, len(batch.shared.views[8]) + len(batch.blocks)
        self._arrived, self._completed = np.zeros(shape, np.int64), np.zeros(shape, np.int64)

    def arrive(self, lanes: Lanes, barriers: Lanes, now: int) -> None:
        """Leave at their barriers all that some threads have done, have seen and have learnt."""
        self._messages.leave(lanes, self._arrived, barriers)
        barrier_of = np.zeros(self._batch.thread_count, np.int64)
        barrier_of[lanes] = barriers
        lanes, levels = self._stand_ins(lanes, barriers)
        seen = [(lanes, levels, self._clocks.ids[lanes], now), *self._clocks.seen_by(lanes[levels != BLOCK])]
        rows = [
            np.broadcast_arrays(barrier_of[seers], tile_agent(ids, level), times)
            for seers, level, ids, times in seen
        ]
        chains, agents, times = np.unique(np.concatenate(rows, axis=1), axis=1)
        self._graph.extend(self._arrived[0], chains, causality.SEEN, agent=agents, time=times)
        self._graph.keep_all()

    def has_used_mbarrier(self, lane: int) -> bool:
        """Return whether any thread has arrived at an mbarrier of this thread's block."""
        words = self._batch.launch.shared_bytes // 8
        return bool(self._arrived[0, self._batch.block_of[lane] * words :][:words].any())

    def complete(self, barriers: Lanes) -> None:
        self._completed[:, barriers] = self._arrived[:, barriers]

    def wait(self, lanes: Lanes, barriers: Lanes) -> None:
        """Order threads after the arrivals of the last phases that their barriers have completed."""
        self._messages.collect(lanes, self._completed[:, barriers])

    def _stand_ins(self, lanes: Lanes, barriers: Lanes) -> tuple[Lanes, Lanes]:
        """Return one thread for each block or warp that arrives whole, and the rest, with their levels."""
        batch, chosen, levels = self._batch, [], []
        for level, tile_of in ((BLOCK, batch.block_of), (WARP, batch.warp_of)):
            keys = barriers * batch.thread_count + tile_of[lanes]
            _, firsts, team_of, sizes = np.unique(
                keys, return_index=True, return_inverse=True, return_counts=True
            )
            is_whole = sizes == np.bincount(tile_of)[tile_of[lanes[firsts]]]
            chosen.append(lanes[firsts[is_whole]])
            levels.append(level)
            lanes, barriers = lanes[~is_whole[team_of]], barriers[~is_whole[team_of]]
        return np.concatenate([*chosen, lanes]), np.repeat([*levels, THREAD], [*map(len, chosen), len(lanes)])
