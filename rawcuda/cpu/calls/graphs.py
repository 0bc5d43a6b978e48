"""The cuGraph functions, which build, inspect, update and launch graphs."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

from rawcuda import raw
from rawcuda.cpu.calls.launches import KernelWork, checked_launch
from rawcuda.cpu.calls.modules import Function
from rawcuda.cpu.calls.table import Out, call, put
from rawcuda.cpu.context import Context
from rawcuda.cpu.graph import Graph, Node, run_nodes
from rawcuda.cpu.status import require
from rawcuda.cpu.system import System
from rawcuda.cpu.work import Work

_ALLOWED_IN_BODY = {
    raw.CU_GRAPH_NODE_TYPE_KERNEL,
    raw.CU_GRAPH_NODE_TYPE_MEMCPY,
    raw.CU_GRAPH_NODE_TYPE_MEMSET,
    raw.CU_GRAPH_NODE_TYPE_GRAPH,
    raw.CU_GRAPH_NODE_TYPE_CONDITIONAL,
}


@dataclass
class Executable:
    """What a CUgraphExec handle refers to. It has its own copy of the graph."""

    context: Context
    graph: Graph
    copies: dict[Node, Node]  # This maps each node of the original graph to its copy.


@call()
def cuGraphCreate(system: System, handle: Out, flags: int) -> None:
    require(handle and not flags)
    put(handle, handle_of(system, Graph(system.context())))


@call()
def cuGraphDestroy(system: System, handle: int) -> None:
    graph = system.find(handle, Graph)
    require(not graph.is_owned_by_node, "the graph belongs to a node of another graph")
    destroy_graph(system, graph)


@call()
def cuGraphConditionalHandleCreate(
    system: System, handle: Out, graph_handle: int, context_handle: int, _default: int, flags: int
) -> None:
    require(not flags, "the CPU driver's conditions have no default value", raw.CUDA_ERROR_NOT_SUPPORTED)
    system.find(graph_handle, Graph)
    conditions = system.context(context_handle).conditions
    put(handle, len(conditions) + 1)
    conditions[handle[0]] = 0


@call()
def cuGraphAddNode_v12020(
    system: System, handle: Out, graph_handle: int, dependencies: Out, count: int, parameters: Out
) -> None:
    require(handle and parameters)
    graph, conditional = system.find(graph_handle, Graph), parameters[0].conditional
    is_supported = (
        parameters[0].type == raw.CU_GRAPH_NODE_TYPE_CONDITIONAL
        and conditional.type in (raw.CU_GRAPH_COND_TYPE_IF, raw.CU_GRAPH_COND_TYPE_WHILE)
        and conditional.size == 1
    )
    reason = "on the CPU driver, cuGraphAddNode adds only IF and WHILE nodes with one body"
    require(is_supported, reason, raw.CUDA_ERROR_NOT_SUPPORTED)
    require(conditional.handle in graph.context.conditions, "the conditional handle does not exist")
    node = Node(
        raw.CU_GRAPH_NODE_TYPE_CONDITIONAL,
        body=(body := Graph(graph.context, is_owned_by_node=True)),
        condition=conditional.handle,
        is_loop=conditional.type == raw.CU_GRAPH_COND_TYPE_WHILE,
        dependencies=find_dependencies(system, dependencies, count),
    )
    graph.nodes.append(node)
    node.reported = (raw.CUgraph * 1)(handle_of(system, body))
    conditional.phGraph_out = ctypes.cast(node.reported, ctypes.POINTER(raw.CUgraph))
    put(handle, handle_of(system, node))


@call()
def cuGraphAddChildGraphNode(
    system: System, handle: Out, graph_handle: int, dependencies: Out, count: int, child_handle: int
) -> None:
    require(handle)
    graph, child = system.find(graph_handle, Graph), system.find(child_handle, Graph)
    forbidden = {raw.CU_GRAPH_NODE_TYPE_CONDITIONAL, raw.CU_GRAPH_NODE_TYPE_MEM_FREE} & child.node_types()
    require(
        not forbidden, "a child graph cannot have conditional or free nodes", raw.CUDA_ERROR_NOT_SUPPORTED
    )
    nodes, body = find_dependencies(system, dependencies, count), child.clone()[0]
    body.is_owned_by_node = True
    graph.nodes.append(node := Node(raw.CU_GRAPH_NODE_TYPE_GRAPH, body=body, dependencies=nodes))
    put(handle, handle_of(system, node))


@call()
def cuGraphGetNodes(system: System, handle: int, nodes: Out, count: Out) -> None:
    _put_nodes(system, system.find(handle, Graph).nodes, nodes, count)


@call()
def cuGraphNodeGetDependencies(system: System, handle: int, nodes: Out, edges: Out, count: Out) -> None:
    _put_nodes(system, system.find(handle, Node).dependencies, nodes, count)
    for index in range(count[0] if edges else 0):
        edges[index] = raw.CUgraphEdgeData()


@call()
def cuGraphNodeGetType(system: System, handle: int, node_type: Out) -> None:
    put(node_type, system.find(handle, Node).type)


@call()
def cuGraphChildGraphNodeGetGraph(system: System, handle: int, graph: Out) -> None:
    node = system.find(handle, Node)
    require(node.type == raw.CU_GRAPH_NODE_TYPE_GRAPH, "the node is not a child graph node")
    assert node.body
    put(graph, handle_of(system, node.body))


@call()
def cuGraphKernelNodeGetParams(system: System, handle: int, parameters: Out) -> None:
    """This gives the function and the sizes, but not the arguments."""
    work = system.find(handle, Node).work
    require(isinstance(work, KernelWork), "the node is not a kernel node")
    assert isinstance(work, KernelWork)
    launch = work.make_launch()
    functions = (
        key
        for key, found in system.objects.items()
        if isinstance(found, Function) and found.kernel is launch.kernel
    )
    sizes = *launch.grid, *launch.block, launch.dynamic_shared_bytes
    put(parameters, raw.CUDA_KERNEL_NODE_PARAMS(next(functions, None), *sizes))


@call()
def cuGraphKernelNodeSetParams(system: System, handle: int, parameters: Out) -> None:
    _set_kernel(system, system.find(handle, Node), parameters)


@call()
def cuGraphInstantiate(system: System, executable: Out, handle: int, _flags: int) -> None:
    graph = system.find(handle, Graph)
    for inner in graph.graphs():
        for body in (node.body for node in inner.nodes if node.body and node.condition):
            reason = "the body of a conditional node can have only kernels, copies, fills and graphs of those"
            require(_ALLOWED_IN_BODY.issuperset(node.type for node in body.flattened()), reason)
    put(executable, system.register(Executable(graph.context, *graph.clone())))


@call()
def cuGraphExecKernelNodeSetParams(system: System, handle: int, node_handle: int, parameters: Out) -> None:
    copies, node = system.find(handle, Executable).copies, system.find(node_handle, Node)
    require(node in copies, "the node belongs to another graph")
    _set_kernel(system, copies[node], parameters)


@call()
def cuGraphLaunch(system: System, handle: int, stream_handle: int) -> None:
    executable, stream = system.find(handle, Executable), system.stream(stream_handle)
    # An update must not affect this launch, so the launch takes each node's work now.
    work_of: dict[Node, Work] = {node: node.work for node in executable.copies.values() if node.work}
    # An event stands for the end of a task, so the nodes between event nodes become tasks of their own.
    nodes: list[Node] = []
    for node in executable.graph.flattened():
        if node.event:
            node.event.happen_after(stream.submit(run_nodes(nodes, work_of, executable.context.conditions)))
            nodes = []
        else:
            nodes.append(node)
    stream.submit(run_nodes(nodes, work_of, executable.context.conditions))


@call()
def cuGraphExecDestroy(system: System, handle: int) -> None:
    system.unregister(handle, Executable)


def handle_of(system: System, target: Graph | Node) -> int:
    """Return the handle of a graph or a node, and give it one if it has none yet."""
    target.handle = target.handle or system.register(target)
    return target.handle


def find_dependencies(system: System, handles: Out, count: int) -> list[Node]:
    require(handles or not count, "the pointer to the dependencies is NULL")
    return [system.find(handles[index].value or 0, Node) for index in range(count)]


def destroy_graph(system: System, graph: Graph) -> None:
    """End the handles of a graph, and of all the nodes and graphs in it."""
    for inner in graph.graphs():
        targets: list[Graph | Node] = [inner, *inner.nodes]
        for target in targets:
            if target.handle:
                system.unregister(target.handle, type(target))


def _put_nodes(system: System, nodes: list[Node], handles: Out, count: Out) -> None:
    require(count, "the pointer to the number of nodes is NULL")
    for index in range(count[0] if handles else 0):
        handles[index] = handle_of(system, nodes[index]) if index < len(nodes) else None
    count[0] = min(count[0], len(nodes)) if handles else len(nodes)


def _set_kernel(system: System, node: Node, parameters: Out) -> None:
    require(parameters and isinstance(node.work, KernelWork), "the node is not a kernel node")
    assert isinstance(node.work, KernelWork)
    function, *dimensions, table, extra = (
        getattr(parameters[0], field[0]) for field in parameters[0]._fields_[:10]
    )
    node.work = checked_launch(
        system.find(function.value, Function), dimensions, table, extra, node.work.attributes
    )
