"""Reads a graph's nodes and edges from the driver, for a diagram. It sees other libraries' work too."""

from __future__ import annotations

from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t
from dataclasses import dataclass, field

from rawcuda import raw
from rawcuda.core.graphs.resource import GraphResource
from rawcuda.core.loading.loaded_module import LoadedModule
from rawcuda.ptx.names import source_name

_TITLES = {
    raw.CU_GRAPH_NODE_TYPE_MEMCPY: "copy",
    raw.CU_GRAPH_NODE_TYPE_MEMSET: "fill",
    raw.CU_GRAPH_NODE_TYPE_HOST: "host callback",
    raw.CU_GRAPH_NODE_TYPE_GRAPH: "graph",
    raw.CU_GRAPH_NODE_TYPE_EVENT_RECORD: "record an event",
    raw.CU_GRAPH_NODE_TYPE_WAIT_EVENT: "wait for an event",
    raw.CU_GRAPH_NODE_TYPE_MEM_ALLOC: "allocate",
    raw.CU_GRAPH_NODE_TYPE_MEM_FREE: "free",
}


@dataclass(eq=False)
class Step:
    """One node of a graph. A child graph, a condition and a loop are the `parent` of the steps in them."""

    title: str
    parent: Step | None
    after: list[Step]
    details: list[str] = field(default_factory=list)
    has_body: bool = False


def outline(graph: GraphResource, max_steps: int) -> tuple[list[Step], bool]:
    """Return a graph's first steps, each after its parent and dependencies, and whether there are more."""
    graph.require_executable()
    steps: list[Step] = []
    # The kernel that tests a flag is left out, so it stands for the steps that it comes after.
    shown: dict[int, list[Step]] = {}
    launches = {node.handle: index for index, node in enumerate(graph.kernel_nodes)}
    modules = [target for target in list(graph.targets) if isinstance(target, LoadedModule)]
    with graph.activated(*modules) as cu, graph.lock:
        graph.update_graph()
        stack: list[tuple[Step | None, Iterator[int]]] = [(None, _nodes_of(cu, graph.handles.graph.value))]
        while stack:
            parent, nodes = stack[-1]
            if (node := next(nodes, None)) is None:
                stack.pop()
                continue
            after = [step for dependency in _dependencies_of(cu, node) for step in shown.get(dependency, ())]
            if node in graph.flag_tests:
                shown[node] = after
                continue
            if len(steps) == max_steps:
                return steps, True
            title, details, body = _describe(graph, node, launches.get(node))
            steps.append(step := Step(title, parent, after, details, has_body=bool(body)))
            shown[node] = [step]
            if body:
                stack.append((step, _nodes_of(cu, body)))
    return steps, False


def _describe(graph: GraphResource, node: int, launch: int | None) -> tuple[str, list[str], int | None]:
    """Return a node's title, its details, and the graph inside it if it has one."""
    cu, body = graph.state.cu, raw.CUgraph()
    if conditional := graph.conditionals.get(node):
        return conditional.keyword, [f"on {conditional.flag}"], conditional.body
    cu.cuGraphNodeGetType(node, node_type := c_int())
    if node_type.value == raw.CU_GRAPH_NODE_TYPE_GRAPH:
        cu.cuGraphChildGraphNodeGetGraph(node, body)
    if node_type.value != raw.CU_GRAPH_NODE_TYPE_KERNEL:
        return _TITLES.get(node_type.value, f"a node of type {node_type.value}"), [], body.value
    cu.cuGraphKernelNodeGetParams(node, kernel := raw.CUDA_KERNEL_NODE_PARAMS())
    cu.cuFuncGetName(symbol := c_char_p(), kernel.func)
    grid = _lengths(kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ)
    block = _lengths(kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ)
    details = [f"grid {grid}, block {block}", *([] if launch is None else [f"launches[{launch}]"])]
    return source_name((symbol.value or b"").decode(errors="replace")).short, details, None


def _lengths(*lengths: int) -> str:
    return "x".join(map(str, lengths)).removesuffix("x1").removesuffix("x1")


def _nodes_of(cu: raw.Api, graph: int | None) -> Iterator[int]:
    """Yield a graph's nodes in the order in which they were captured."""
    cu.cuGraphGetNodes(graph, None, count := c_size_t())
    if count:
        cu.cuGraphGetNodes(graph, nodes := (raw.CUgraphNode * count.value)(), count)
        yield from (node.value or 0 for node in nodes)


def _dependencies_of(cu: raw.Api, node: int) -> list[int]:
    cu.cuGraphNodeGetDependencies(node, None, None, count := c_size_t())
    nodes, edges = (raw.CUgraphNode * count.value)(), (raw.CUgraphEdgeData * count.value)()
    if count:
        cu.cuGraphNodeGetDependencies(node, nodes, edges, count)
    return [dependency.value or 0 for dependency in nodes]
