"""Graphs, made by capture."""

from __future__ import annotations

import ctypes
import itertools
from dataclasses import dataclass

from rawcuda import raw
from rawcuda.cpu.calls.launches import Pending, checked_launch
from rawcuda.cpu.calls.modules import Function
from rawcuda.cpu.calls.table import Out, call, put, put_if_asked
from rawcuda.cpu.status import require
from rawcuda.cpu.system import Context, System
from rawcuda.cpu.work import Capture, Work

# The caller is given a pointer to this. A node's handle is its place in its graph, from 1.
_last_node = (raw.CUgraphNode * 1)()


@dataclass
class Graph:
    context: Context
    nodes: list[Work]


class Executable(Graph):
    pass


@call()
def cuStreamBeginCapture(system: System, handle: int, _mode: int) -> None:
    stream = system.stream(handle)
    is_default = stream is stream.context.default_stream
    require(
        not is_default, "the default stream cannot be captured", raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    )
    require(not stream.capture, "it is being captured already", raw.CUDA_ERROR_ILLEGAL_STATE)
    stream.capture = Capture(stream)


@call()
def cuStreamEndCapture(system: System, handle: int, graph: Out) -> None:
    origin = system.stream(handle)
    capture = origin.capture
    require(capture, "it is not being captured", raw.CUDA_ERROR_ILLEGAL_STATE)
    assert capture
    require(capture.origin is origin, status=raw.CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)
    for stream in origin.context.streams:
        stream.capture = None if stream.capture is capture else stream.capture
    require(not capture.is_spoiled, status=raw.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    require(capture.unjoined <= {origin}, status=raw.CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
    put(graph, system.register(Graph(origin.context, capture.nodes)))


@call()
def cuStreamIsCapturing(system: System, handle: int, status: Out) -> None:
    capture = system.stream(handle).capture
    active = (
        raw.CU_STREAM_CAPTURE_STATUS_INVALIDATED
        if capture and capture.is_spoiled
        else raw.CU_STREAM_CAPTURE_STATUS_ACTIVE
    )
    put(status, active if capture else raw.CU_STREAM_CAPTURE_STATUS_NONE)


@call()
def cuStreamGetCaptureInfo_v11030(
    system: System, handle: int, status: Out, number: Out, graph: Out, last: Out, count: Out
) -> None:
    require(not graph, "the CPU driver has no graph until the capture ends", raw.CUDA_ERROR_NOT_SUPPORTED)
    cuStreamIsCapturing(system, handle, status)
    if capture := system.stream(handle).capture:
        _last_node[0] = len(capture.nodes)
        put_if_asked(number, id(capture))
        put_if_asked(last, ctypes.cast(_last_node, ctypes.POINTER(raw.CUgraphNode)))
        put_if_asked(count, bool(capture.nodes))


@call()
def cuGraphInstantiate(system: System, executable: Out, handle: int, _flags: int) -> None:
    graph = system.find(handle, Graph)
    put(executable, system.register(Executable(graph.context, graph.nodes.copy())))


@call()
def cuGraphLaunch(system: System, handle: int, stream: int) -> None:
    nodes = system.find(handle, Executable).nodes.copy()
    system.worker.queue(
        system.stream(stream), lambda: itertools.chain.from_iterable(node() for node in nodes)
    )


@call()
def cuGraphExecKernelNodeSetParams(system: System, handle: int, node: int, parameters: Out) -> None:
    nodes = system.find(handle, Executable).nodes
    old = nodes[node - 1] if 0 < node <= len(nodes) else None
    require(parameters and isinstance(old, Pending), "the node is no kernel's")
    assert isinstance(old, Pending)
    function, *dimensions, table, extra = (
        getattr(parameters[0], field[0]) for field in parameters[0]._fields_[:10]
    )
    nodes[node - 1] = checked_launch(
        system.find(function.value, Function), dimensions, table, extra, old.is_cooperative
    )


@call()
def cuGraphDestroy(system: System, handle: int) -> None:
    system.find(handle, Graph)
    del system.objects[handle]


@call()
def cuGraphExecDestroy(system: System, handle: int) -> None:
    system.find(handle, Executable)
    del system.objects[handle]
