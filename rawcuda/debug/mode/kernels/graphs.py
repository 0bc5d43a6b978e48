"""What each graph does when it is launched, as far as debug mode has seen it being built."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from rawcuda.debug.extents import Extent
from rawcuda.debug.mode.kernels.arguments import KernelCall


class EventRecord(NamedTuple):
    """A node that records an event at each launch of its graph."""

    event: int


# This is what one node does: launches, the extents that copies and fills use, and recordings of events.
Work: TypeAlias = Sequence[KernelCall | Extent | EventRecord]


@dataclass(eq=False)
class _Graph:
    """The work of each node of a graph, including the nodes in the bodies of its conditional nodes."""

    nodes: dict[int, Work] = field(default_factory=dict)
    bodies: list[int] = field(default_factory=list)


class GraphRecords:
    """The graphs and executable graphs, by handle. Those that another library built are ignored."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._graphs: dict[int, _Graph] = {}
        self._by_node: dict[int, _Graph] = {}

    def __contains__(self, handle: int) -> bool:
        return handle in self._graphs

    def create(self, handle: int) -> None:
        with self._lock:
            self.destroy(handle)
            self._graphs[handle] = _Graph()

    def copy(self, original: int, handle: int) -> None:
        """Give `handle` the work that another graph has now."""
        with self._lock:
            self._graphs[handle] = _Graph(self._graphs.get(original, _Graph()).nodes.copy())

    def add_body(self, parent: int, body: int) -> None:
        with self._lock:
            if graph := self._graphs.get(parent):
                self._graphs[body] = graph
                graph.bodies.append(body)

    def destroy(self, handle: int) -> None:
        with self._lock:
            graph = self._graphs.pop(handle, _Graph())
            for body in graph.bodies:
                self._graphs.pop(body, None)
            for node in graph.nodes:
                if self._by_node.get(node) is graph:
                    del self._by_node[node]

    def set_node(self, handle: int | None, node: int, work: Work) -> None:
        """Set the work of a node. If `handle` is None, that is in the graph to which the node was added."""
        with self._lock:
            if graph := self._by_node.get(node) if handle is None else self._graphs.get(handle):
                if node not in graph.nodes:
                    self._by_node[node] = graph
                graph.nodes[node] = work

    def work_in(self, handle: int) -> Work:
        with self._lock:
            return [item for work in self._graphs.get(handle, _Graph()).nodes.values() for item in work]
