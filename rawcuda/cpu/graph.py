"""Graphs and their nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rawcuda import raw
from rawcuda.cpu.work import Work


@dataclass(eq=False)
class Node:
    """What a CUgraphNode handle refers to. Its `CU_GRAPH_NODE_TYPE_*` says which fields apply."""

    type: int
    work: Work | None = None  # This is the kernel, copy, fill or host function.
    body: Graph | None = None  # This is a child graph, or the body of a conditional node.
    condition: int = 0  # This is the handle of the value that a conditional node tests.
    is_loop: bool = False
    event: Any = None  # An event node records this `Event`, which a higher layer defines.
    dependencies: list[Node] = field(default_factory=list)
    handle: int = 0  # A node gets its handle when the caller first asks for it.
    reported: Any = None  # cuGraphAddNode returns a pointer into this array.


@dataclass(eq=False)
class Graph:
    """What a CUgraph handle refers to. Each node comes after its dependencies, so they can run in order."""

    context: Any  # This is the `Context`, which a higher layer defines.
    nodes: list[Node] = field(default_factory=list)
    handle: int = 0
    is_owned_by_node: bool = False

    def graphs(self) -> Iterator[Graph]:
        """Yield this graph and all the graphs inside it."""
        unvisited = [self]
        while unvisited:
            yield (graph := unvisited.pop())
            unvisited += (node.body for node in graph.nodes if node.body)

    def node_types(self) -> set[int]:
        """Return the types of all nodes, at any depth."""
        return {node.type for graph in self.graphs() for node in graph.nodes}

    def clone(self) -> tuple[Graph, dict[Node, Node]]:
        """Return a copy with no handles, and the copy of each node at any depth."""
        graphs = {graph: Graph(self.context) for graph in self.graphs()}
        copies: dict[Node, Node] = {}
        for graph, copy in graphs.items():
            for node in graph.nodes:
                dependencies = [copies[dependency] for dependency in node.dependencies]
                body = node.body and graphs[node.body]
                copies[node] = replace(node, body=body, dependencies=dependencies, handle=0)
                copy.nodes.append(copies[node])
        return graphs[self], copies

    def flattened(self) -> Iterator[Node]:
        """Yield the nodes in order, with the nodes of each child graph in its place."""
        stack = [iter(self.nodes)]
        while stack:
            if (node := next(stack[-1], None)) is None:
                stack.pop()
            elif node.body and node.type == raw.CU_GRAPH_NODE_TYPE_GRAPH:
                stack.append(iter(node.body.nodes))
            else:
                yield node


def run_nodes(nodes: Iterable[Node], work_of: dict[Node, Work], conditions: dict[int, int]) -> Iterator[None]:
    """Run some nodes in order. Kernels change `conditions` meanwhile."""

    def body_of(node: Node) -> Iterator[Node]:
        assert node.body
        while conditions[node.condition]:
            yield from node.body.flattened()
            if not node.is_loop:
                return
            yield _END_OF_ROUND

    stack = [iter(nodes)]
    while stack:
        if (node := next(stack[-1], None)) is None:
            stack.pop()
        elif node.body:
            stack.append(body_of(node))
        elif node in work_of:
            yield from work_of[node]()
        yield


# This gives a step even to a loop with an empty body, so that a wait for it can time out.
_END_OF_ROUND = Node(raw.CU_GRAPH_NODE_TYPE_EMPTY)
