"""The functions that capture the work of streams into graphs."""

from __future__ import annotations

import ctypes

from rawcuda import raw
from rawcuda.cpu.calls.graphs import destroy_graph, find_dependencies, handle_of
from rawcuda.cpu.calls.table import Out, call, put, put_if_asked
from rawcuda.cpu.context import Capture, Stream
from rawcuda.cpu.graph import Graph
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System


@call("after a fault")
def cuThreadExchangeStreamCaptureMode(system: System, mode: Out) -> None:
    require(mode, "the pointer to the mode is NULL")
    mode[0] = system.capture_modes.exchange(mode[0])


@call()
def cuStreamBeginCapture(system: System, handle: int, mode: int) -> None:
    stream = _capturable_stream(system, handle)
    system.capture_modes.begin(stream, mode, Graph(stream.context))


@call()
def cuStreamBeginCaptureToGraph(
    system: System, handle: int, graph_handle: int, dependencies: Out, edges: Out, count: int, mode: int
) -> None:
    require(not edges, "the CPU driver has no edge data", raw.CUDA_ERROR_NOT_SUPPORTED)
    stream, graph = _capturable_stream(system, handle), system.find(graph_handle, Graph)
    nodes = find_dependencies(system, dependencies, count)
    system.capture_modes.begin(stream, mode, graph).join(stream, nodes)


@call()
def cuStreamEndCapture(system: System, handle: int, graph: Out) -> None:
    stream = system.stream(handle)
    capture = _capture_of(stream)
    reason = "the capture was begun on another stream"
    require(capture.origin is stream, reason, raw.CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)
    may_end = system.capture_modes.may_end(capture)
    system.capture_modes.end(capture)
    put_if_asked(graph, None)
    try:
        reason = "the capture was begun on another thread, and its mode is not relaxed"
        require(may_end, reason, raw.CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)
        capture.require_valid()
        reason = "the stream that began the capture must wait for every stream that joined it"
        require(capture.is_joined, reason, raw.CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
    except StatusError:
        destroy_graph(system, capture.graph)  # A GPU's driver does this even to the body of a node.
        raise
    put(graph, handle_of(system, capture.graph))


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
    require(not edges, "the CPU driver has no edge data", raw.CUDA_ERROR_NOT_SUPPORTED)
    cuStreamIsCapturing(system, handle, status)
    if capture := (stream := system.stream(handle)).capture:
        handles = [handle_of(system, node) for node in capture.dependencies[stream]] if last else []
        capture.reported[stream] = array = (raw.CUgraphNode * len(handles))(*handles)
        put_if_asked(capture_id, capture.id)
        put_if_asked(graph, graph and handle_of(system, capture.graph))
        put_if_asked(last, ctypes.cast(array, ctypes.POINTER(raw.CUgraphNode)))
        put_if_asked(count, len(capture.dependencies[stream]))


@call()
def cuStreamGetCaptureInfo_v11030(
    system: System, handle: int, status: Out, capture_id: Out, graph: Out, last: Out, count: Out
) -> None:
    cuStreamGetCaptureInfo(system, handle, status, capture_id, graph, last, None, count)


@call()
def cuStreamGetCaptureInfo_v10010(system: System, handle: int, status: Out, capture_id: Out) -> None:
    cuStreamGetCaptureInfo(system, handle, status, capture_id, None, None, None, None)


@call()
def cuStreamUpdateCaptureDependencies_v11030(
    system: System, handle: int, dependencies: Out, count: int, flags: int
) -> None:
    capture = _capture_of(stream := system.stream(handle))
    capture.require_valid()
    nodes = find_dependencies(system, dependencies, count)
    if flags == raw.CU_STREAM_SET_CAPTURE_DEPENDENCIES:
        capture.dependencies[stream] = []
    capture.join(stream, nodes)


def _capturable_stream(system: System, handle: int) -> Stream:
    stream = system.stream(handle)
    reason = "the default stream cannot be captured"
    require(not stream.is_default, reason, raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    require(not stream.capture, "the stream is already capturing", raw.CUDA_ERROR_ILLEGAL_STATE)
    return stream


def _capture_of(stream: Stream) -> Capture:
    if stream.capture is None:
        raise StatusError(raw.CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing")
    return stream.capture
