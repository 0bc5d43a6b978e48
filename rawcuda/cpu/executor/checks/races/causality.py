"""The graph of what threads have learnt from each other through fences and atomics.

A vector clock for each of a million threads would be far too large. So a thread keeps only the number of one
node, and the nodes that can be reached from there say what happened before it. Adding nodes for a whole batch
takes a few array operations. They are followed, in `search`, only when an access needs that to be ordered.
"""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.checks.arrays import all_of, distinct, starts_of_runs
from rawcuda.cpu.memory import Lanes

# A node is a row of (kind, parent, other, agent, time, scope, block). It leads to its `parent` and to one
# `other` node, where 0 stands for none. These are the kinds.
SEEN = 0  # All that `agent` did before `time` has happened.
FENCE = 1  # The observations that can be reached from here have been acquired, at `scope`.
OBSERVATION = 2  # A thread of `block` read the location `agent` at `time`. `other` is its latest release.
RELEASE = 3  # A thread of `block` released `other` at `scope`. `parent` is the location's previous release.

_COLUMNS = {"other": 2, "agent": 3, "time": 4, "scope": 5, "block": 6}
LOCATION_LEVEL = 15


def tile_agent(ids: Lanes, level: Lanes) -> Lanes:
    """Return the number that stands for the tile that a thread is in. Its lowest 4 bits are the level."""
    return ids >> level << 4 | level


def location_agent(locations: Lanes) -> Lanes:
    """Return the number that stands for the strong writes to a location, and to the rest of its 16 bytes."""
    return locations | LOCATION_LEVEL


class Graph:
    """The nodes of one launch. A node never changes, and leads only to nodes with lower numbers."""

    def __init__(self) -> None:
        self.rows = np.zeros((64, 7), np.int64)
        self.has_block_releases = False
        self.size = 1
        self.kept_size = 1  # The nodes below this are never dropped.

    @property
    def has_releases(self) -> bool:
        return self.kept_size > 1

    def add(self, kind: int, parent: Lanes, **columns: Lanes) -> Lanes:
        """Add a node for each item of `parent`, and return their numbers."""
        first, self.size = self.size, self.size + len(parent)
        if self.size > len(self.rows):
            old, self.rows = self.rows, np.zeros((2 * self.size, 7), np.int64)
            self.rows[:first] = old[:first]
        rows = self.rows[first : self.size]
        rows[:, 0], rows[:, 1] = kind, parent
        for name, values in columns.items():
            rows[:, _COLUMNS[name]] = values
        if kind == RELEASE:
            self.kept_size = self.size
        return np.arange(first, self.size)

    def extend(self, ends: Lanes, chains: Lanes, kind: int, **columns: Lanes) -> Lanes:
        """Add a node to each of `chains`, which are sorted indices of `ends`. That has their last nodes."""
        previous = np.arange(self.size - 1, self.size - 1 + len(chains))
        ends[chains] = nodes = self.add(
            kind, np.where(starts_of_runs(chains), ends[chains], previous), **columns
        )
        return nodes

    def join(self, ends: Lanes, groups: Lanes, nodes: Lanes) -> None:
        """Make `ends[group]` lead to each node of that group too."""
        pairs = distinct((groups << 32 | nodes)[nodes != 0])
        groups, nodes = pairs >> 32, pairs & 0xFFFF_FFFF
        is_start = starts_of_runs(groups) & (ends[groups] == 0)
        ends[groups[is_start]] = nodes[is_start]
        if not all_of(is_start):
            self.extend(ends, groups[~is_start], SEEN, other=nodes[~is_start])

    def keep_all(self) -> None:
        """Treat all the nodes so far as released, because other threads can reach them through a barrier."""
        self.kept_size = self.size

    def drop_unreleased(self) -> None:
        """Drop the nodes since the last release. Once their threads have exited, nothing leads to them."""
        self.rows[self.kept_size : self.size] = 0
        self.size = self.kept_size
