"""Graphs: work that is recorded once, and then launched as a whole."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, c_int, c_size_t
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rawcuda import raw
from rawcuda.core import geometry
from rawcuda.core.collector import collect
from rawcuda.core.lifetime import Owner, ProcessBound, Resource
from rawcuda.core.queues import StreamLike, Submission, queue_for
from rawcuda.core.state import ContextState
from rawcuda.core.stream import Stream, create_stream
from rawcuda.core.waiting import through_ctrl_c
from rawcuda.errors import ArgumentError, ClosedError, counted

if TYPE_CHECKING:
    from rawcuda.core.launcher import Launcher

_ADVICE = {
    raw.CUDA_ERROR_STREAM_CAPTURE_UNJOINED: "A stream that joined the capture must be waited for in it",
    raw.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED: "Some call in the block waited for the device, or allocated",
}


@dataclass
class _Node:
    handle: int
    launcher: Launcher
    config: bytes
    uses: list[Resource]


@dataclass
class _Handles:
    state: ContextState
    graph: raw.CUgraph = field(default_factory=raw.CUgraph)  # kept, since updates name its nodes
    executable: raw.CUgraphExec = field(default_factory=raw.CUgraphExec)
    held: list[object] = field(default_factory=list)

    def destroy(self) -> None:
        self.held.clear()
        with self.state.active() as cu:
            if self.executable:
                cu.cuGraphExecDestroy(self.executable)
            if self.graph:
                cu.cuGraphDestroy(self.graph)


class Recording(Resource):
    """A graph, and all that its work uses."""

    noun = "graph"

    def __init__(self, context: Resource, stream: int) -> None:
        self.stream = stream
        self.handles = _Handles(context.state)
        self.nodes: list[_Node] = []
        self.uses: set[Resource] = set()
        self.lock = threading.RLock()  # the driver's graph objects have none
        self._used_by_copies: set[Resource] = set()
        super().__init__(context, "a graph", self.handles.destroy)

    def keep(self, resources: list[Resource], held: list[object]) -> None:
        self._used_by_copies.update(resources)
        self.handles.held += held

    def add_launch(self, stream: int, launcher: Launcher, config: bytes, uses: list[Resource]) -> None:
        """The launch that was just captured is all that the stream's next work would depend on."""
        last = POINTER(raw.CUgraphNode)()
        self.state.cu.cuStreamGetCaptureInfo_v11030(stream, c_int(), None, None, last, c_size_t())
        self.nodes.append(_Node(last[0].value or 0, launcher, config, uses))

    def recount(self) -> None:
        self.uses = self._used_by_copies.union(*(node.uses for node in self.nodes))

    def invalidate(self, fate: str = "") -> None:
        super().invalidate(fate)
        self.nodes, self.uses, self._used_by_copies = [], set(), set()


class Graph(Owner[Recording]):
    """What `ctx.capture()` recorded. It keeps alive the modules, buffers and arrays that it uses."""

    __slots__ = ("_stream",)

    def __init__(self, recording: Recording, stream: Stream) -> None:
        self._resource, self._stream = recording, stream

    @property
    def stream(self) -> Stream:
        """The stream that is being captured, for other libraries' work.

        It is closed with the `with` block.
        """
        return self._stream

    @property
    def handle(self) -> int:
        """The `CUgraphExec`."""
        return _finished(self._resource).executable.value or 0

    @property
    def launches(self) -> Sequence[CapturedLaunch]:
        """The kernel launches that rawcuda recorded, in order."""
        self._hold()
        return [CapturedLaunch(self._resource, index) for index in range(len(self._resource.nodes))]

    def launch(self, *, stream: StreamLike = None) -> None:
        """Queue all of it."""
        recording = self._resource
        executable = _finished(recording).executable
        recording.state.refuse_in_capture("launch a graph")
        with Submission(queue_for(recording, stream), recording) as job, recording.lock:
            try:
                tickets = [resource.ticket_or_refusal() for resource in recording.uses]
            except ClosedError as error:
                raise ClosedError(f"the graph cannot be launched: {error}") from None
            try:
                job.state.cu.cuGraphLaunch(executable, job.stream)
            finally:
                tickets.clear()

    def _summary(self) -> str:
        return f"of {counted(len(self._resource.nodes), 'kernel')}"


class CapturedLaunch(ProcessBound):
    """One kernel launch in a graph."""

    def __init__(self, recording: Recording, index: int) -> None:
        self._recording, self._index = recording, index
        self.signature = recording.nodes[index].launcher.signature

    def update(self, *args: object) -> None:
        """Give it new arguments, checked as at a launch. Launches of the graph so far keep the old ones."""
        from rawcuda.core.foreign import as_buffer

        recording = self._recording
        executable = _finished(recording).executable
        with recording.use() as cu, recording.lock:
            node = recording.nodes[self._index]
            packed = node.launcher.pack(args, lambda array: as_buffer(recording.context, array))
            dimensions = geometry.CONFIG.unpack(node.config)[:7]
            parameters = raw.CUDA_KERNEL_NODE_PARAMS(node.launcher.function, *dimensions, packed.table)
            cu.cuGraphExecKernelNodeSetParams(executable, node.handle, parameters)
            node.uses = packed.uses
            recording.recount()

    def __repr__(self) -> str:
        return f"<CapturedLaunch {self._index}: {self.signature}>"


@contextmanager
def capture(context: Resource) -> Iterator[Graph]:
    state = context.state
    state.refuse_in_capture("hold another capture")
    collect(state)
    stream = create_stream(context, non_blocking=True, priority=0)
    with context.use():
        recording = Recording(context, stream.handle)
    graph, handles, leases = Graph(recording, stream), recording.handles, [stream._hold(), recording.hold()]
    with graph._closed_on_error():
        try:
            with _capturing(recording):
                yield graph
            with recording.use() as cu:
                cu.cuGraphInstantiate(handles.executable, handles.graph, 0)
            recording.recount()
        finally:
            leases.clear()
            stream._invalidate()


@contextmanager
def _capturing(recording: Recording) -> Iterator[None]:
    """In thread-local mode, and on a stream that the default one does not wait for, so that others go on."""
    state, statuses = recording.state, list[int]()

    def end() -> None:
        if not statuses and not state.fate:  # it needs no current context
            statuses.append(state.cu.unchecked.cuStreamEndCapture(recording.stream, recording.handles.graph))
        _set_capture(state, None)

    try:
        with state.active() as cu, state.capture_lock, state.streams_lock:
            _set_capture(state, recording)
            cu.cuStreamBeginCapture(recording.stream, raw.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        yield
    finally:
        through_ctrl_c(end)
    if status := max(statuses, default=0):
        error = state.cu._error("cuStreamEndCapture", (recording.stream, None), status)
        raise error._reworded(f"{error}. {_ADVICE[status]}") if status in _ADVICE else error


def _set_capture(state: ContextState, recording: Recording | None) -> None:
    with state.capture_lock:
        if recording:
            state.captures[threading.get_ident()] = recording
        else:
            state.captures.pop(threading.get_ident(), None)
        state.ticket = None if state.captures else True
        for queue in list(state.queues):
            queue.reissue_ticket()


def _finished(recording: Recording) -> _Handles:
    recording.hold()
    if not recording.handles.executable:
        raise ArgumentError("the graph is still being captured; use it after the `with` block")
    return recording.handles
