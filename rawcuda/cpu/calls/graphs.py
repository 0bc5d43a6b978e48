"""The functions that capture streams into graphs, and the cuGraph functions that run those."""

from __future__ import annotations

import ctypes
import itertools
from dataclasses import dataclass

from rawcuda import raw
from rawcuda.cpu.calls.launches import KernelWork, checked_launch
from rawcuda.cpu.calls.modules import Function
from rawcuda.cpu.calls.table import Out, call, put, put_if_asked
from rawcuda.cpu.context import Context
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System
from rawcuda.cpu.work import Work


@dataclass
class Graph:
    """What a CUgraph handle refers to. The handle of a node is its position in `nodes`, counting from 1."""

    context: Context
    nodes: list[Work]


class Executable(Graph):
    """What a CUgraphExec handle refers to. It has its own copy of the graph's nodes."""


@call("after a fault")
def cuThreadExchangeStreamCaptureMode(system: System, mode: Out) -> None:
    require(mode, "the pointer to the mode is NULL")
    mode[0] = system.capture_modes.exchange(mode[0])


@call()
def cuStreamBeginCapture(system: System, handle: int, mode: int) -> None:
    stream = system.stream(handle)
    reason = "the default stream cannot be captured"
    require(not stream.is_default, reason, raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    require(not stream.capture, "the stream is already capturing", raw.CUDA_ERROR_ILLEGAL_STATE)
    system.capture_modes.begin(stream, mode)


@call()
def cuStreamEndCapture(system: System, handle: int, graph: Out) -> None:
    stream = system.stream(handle)
    capture = stream.capture
    if capture is None:
        raise StatusError(raw.CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing")
    reason = "the capture was begun on another stream"
    require(capture.origin is stream, reason, raw.CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)
    may_end = system.capture_modes.may_end(capture)
    system.capture_modes.end(capture)
    put_if_asked(graph, None)
    reason = "the capture was begun on another thread, and its mode is not relaxed"
    require(may_end, reason, raw.CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)
    capture.require_valid()
    reason = "the stream that began the capture must wait for every stream that joined it"
    require(capture.unjoined <= {stream}, reason, raw.CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
    put(graph, system.register(Graph(stream.context, capture.nodes)))


@call()
def cuStreamIsCapturing(system: System, handle: int, status: Out) -> None:
    stream = system.stream(handle)
    reason = "the default stream cannot be queried while a blocking stream is capturing"
    is_implicit = stream.is_default and stream.context.blocking_captures()
    require(not is_implicit, reason, raw.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
    if not stream.capture:
        put(status, raw.CU_STREAM_CAPTURE_STATUS_NONE)
    elif stream.capture.invalidated_by:
        put(status, raw.CU_STREAM_CAPTURE_STATUS_INVALIDATED)
    else:
        put(status, raw.CU_STREAM_CAPTURE_STATUS_ACTIVE)


@call()
def cuStreamGetCaptureInfo(
    system: System, handle: int, status: Out, capture_id: Out, graph: Out, last: Out, edges: Out, count: Out
) -> None:
    reason = "the CPU driver reports neither the graph nor the edge data of an active capture"
    require(not graph and not edges, reason, raw.CUDA_ERROR_NOT_SUPPORTED)
    cuStreamIsCapturing(system, handle, status)
    if capture := system.stream(handle).capture:
        capture.last_node[0] = len(capture.nodes)
        put_if_asked(capture_id, capture.id)
        put_if_asked(last, ctypes.cast(capture.last_node, ctypes.POINTER(raw.CUgraphNode)))
        put_if_asked(count, bool(capture.nodes))


@call()
def cuStreamGetCaptureInfo_v11030(
    system: System, handle: int, status: Out, capture_id: Out, graph: Out, last: Out, count: Out
) -> None:
    cuStreamGetCaptureInfo(system, handle, status, capture_id, graph, last, None, count)


@call()
def cuStreamGetCaptureInfo_v10010(system: System, handle: int, status: Out, capture_id: Out) -> None:
    cuStreamGetCaptureInfo(system, handle, status, capture_id, None, None, None, None)


@call()
def cuGraphInstantiate(system: System, executable: Out, handle: int, _flags: int) -> None:
    graph = system.find(handle, Graph)
    put(executable, system.register(Executable(graph.context, graph.nodes.copy())))


@call()
def cuGraphLaunch(system: System, handle: int, stream: int) -> None:
    nodes = system.find(handle, Executable).nodes.copy()
    system.stream(stream).submit(itertools.chain.from_iterable(node() for node in nodes))


@call()
def cuGraphExecKernelNodeSetParams(system: System, handle: int, node: int, parameters: Out) -> None:
    nodes = system.find(handle, Executable).nodes
    old = nodes[node - 1] if 0 < node <= len(nodes) else None
    require(parameters and isinstance(old, KernelWork), "the node is not a kernel node")
    assert isinstance(old, KernelWork)
    function, *dimensions, table, extra = (
        getattr(parameters[0], field[0]) for field in parameters[0]._fields_[:10]
    )
    nodes[node - 1] = checked_launch(
        system.find(function.value, Function), dimensions, table, extra, old.is_cooperative
    )


@call()
def cuGraphDestroy(system: System, handle: int) -> None:
    system.unregister(handle, Graph)


@call()
def cuGraphExecDestroy(system: System, handle: int) -> None:
    system.unregister(handle, Executable)
