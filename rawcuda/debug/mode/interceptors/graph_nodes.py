"""Remembers the launches and copies in each graph, so that they are checked when the graph runs."""

from __future__ import annotations

import ctypes
from typing import Any

from rawcuda import raw
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.kernels.arguments import KernelCall
from rawcuda.debug.mode.kernels.graphs import Work
from rawcuda.debug.mode.monitor import Monitor


def record_captured(monitor: Monitor, stream: int, work: Work) -> int:
    """Record the work that has just been captured on a stream, and return CUDA_SUCCESS."""
    graph, node = _capture_position(monitor, stream)
    monitor.graphs.set_node(graph, node, work)
    if graph not in monitor.graphs:
        for context in {call.kernel.module.context for call in work if isinstance(call, KernelCall)}:
            monitor.runner(context).expect_unseen_launches()
    return raw.CUDA_SUCCESS


@intercepts("cuStreamBeginCapture")
def _begin_capture(monitor: Monitor, real: Real, stream: int, mode: int) -> int:
    if not (status := real(stream, mode)):
        monitor.graphs.create(_capture_position(monitor, stream)[0])
    return status


@intercepts("cuGraphCreate")
def _create(monitor: Monitor, real: Real, graph: Any, flags: int) -> int:
    if not (status := real(graph, flags)):
        monitor.graphs.create(graph[0].value)
    return status


@intercepts("cuGraphClone", "cuGraphInstantiate", "cuGraphInstantiateWithParams")
def _copy(monitor: Monitor, real: Real, copy: Any, graph: int, *rest: Any) -> int:
    if not (status := real(copy, graph, *rest)):
        monitor.graphs.copy(graph, copy[0].value)
    return status


@intercepts("cuGraphExecUpdate")
def _update(monitor: Monitor, real: Real, executable: int, graph: int, result: Any) -> int:
    if not (status := real(executable, graph, result)):
        monitor.graphs.copy(graph, executable)
    return status


@intercepts("cuGraphDestroy", "cuGraphExecDestroy")
def _destroy(monitor: Monitor, real: Real, graph: int) -> int:
    monitor.graphs.destroy(graph)
    return real(graph)


@intercepts("cuGraphAddKernelNode")
def _add_kernel(monitor: Monitor, real: Real, node: Any, graph: int, *rest: Any) -> int:
    if not (status := real(node, graph, *rest)):
        monitor.graphs.set_node(graph, node[0].value, _launch_in(monitor, rest[-1][0]))
    return status


@intercepts("cuGraphAddChildGraphNode")
def _add_child(monitor: Monitor, real: Real, node: Any, graph: int, *rest: Any) -> int:
    if not (status := real(node, graph, *rest)):
        monitor.graphs.set_node(graph, node[0].value, monitor.graphs.work_in(rest[-1]))
    return status


@intercepts("cuGraphAddNode*")
def _add_node(monitor: Monitor, real: Real, node: Any, graph: int, *rest: Any) -> int:
    if not (status := real(node, graph, *rest)):
        described = rest[-1][0]
        if described.type == raw.CU_GRAPH_NODE_TYPE_KERNEL:
            monitor.graphs.set_node(graph, node[0].value, _launch_in(monitor, described.kernel))
        elif described.type == raw.CU_GRAPH_NODE_TYPE_CONDITIONAL:
            for body in described.conditional.phGraph_out[: described.conditional.size]:
                monitor.graphs.add_body(graph, body.value)
    return status


@intercepts("cuGraphKernelNodeSetParams", "cuGraphExecKernelNodeSetParams")
def _set_kernel(monitor: Monitor, real: Real, *arguments: Any) -> int:
    if not (status := real(*arguments)):
        *executable, node, parameters = arguments
        monitor.graphs.set_node(max(executable, default=None), node, _launch_in(monitor, parameters[0]))
    return status


def _launch_in(monitor: Monitor, parameters: Any) -> Work:
    kernel = monitor.ledger.kernels.get(function := parameters.func.value or 0)
    if kernel is None:
        return []
    return [monitor.arguments.read(monitor.cu, kernel, function, parameters.kernelParams, parameters.extra)]


def _capture_position(monitor: Monitor, stream: int) -> tuple[int, int]:
    """Return the graph that a stream is being captured into, and its newest node. Either may be 0."""
    graph, nodes, count = raw.CUgraph(), ctypes.POINTER(raw.CUgraphNode)(), ctypes.c_size_t()
    monitor.cu.unchecked.cuStreamGetCaptureInfo_v11030(stream, ctypes.c_int(), None, graph, nodes, count)
    return graph.value or 0, (nodes[0].value if count.value else 0)
