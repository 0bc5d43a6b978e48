"""Graphs: work that is recorded once, and then launched as a whole."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rawcuda import raw
from rawcuda.core.launch.launcher import Launch
from rawcuda.core.lifetime.closeable import Closeable, ProcessBound, closed_on_error
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import refuse_if_capturing
from rawcuda.core.ordering.capture import Capture
from rawcuda.core.ordering.streams import StreamLike, resolve_stream
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.stream import Stream, create_stream
from rawcuda.errors import ArgumentError, ClosedError, reworded
from rawcuda.raw.calls import error_for
from rawcuda.text import counted

_ADVICE = {
    raw.CUDA_ERROR_STREAM_CAPTURE_UNJOINED: "A stream that joined the capture must be waited for in it",
    raw.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED: "Some call in the block waited for the device, or allocated",
}


class _Handles:
    """The driver's two objects for a graph. The `CUgraph` is kept, because updates name its nodes."""

    def __init__(self, state: ContextState) -> None:
        self.state, self.graph, self.executable = state, raw.CUgraph(), raw.CUgraphExec()

    def destroy(self) -> None:
        with self.state.activated() as cu:
            if self.executable:
                cu.cuGraphExecDestroy(self.executable)
            if self.graph:
                cu.cuGraphDestroy(self.graph)


class GraphResource(Capture):
    """A capture, and the graph that it becomes."""

    def __init__(self, context: Resource, stream: int) -> None:
        self.handles = _Handles(context.state)
        super().__init__(context, stream, self.handles.destroy)

    def require_executable(self) -> raw.CUgraphExec:
        self.acquire_lease()
        if not self.handles.executable:
            raise ArgumentError("the graph is still being captured; use it after the `with` block")
        return self.handles.executable


class Graph(Closeable[GraphResource]):
    """What `ctx.capture()` recorded. It keeps alive the modules, buffers and arrays that it uses."""

    __slots__ = ("_launches", "_stream")

    def __init__(self, resource: GraphResource, stream: Stream) -> None:
        self._resource, self._stream = resource, stream
        self._launches: list[CapturedLaunch] = []

    @property
    def stream(self) -> Stream:
        """The stream that is being captured, on which other libraries can add work.

        It closes with the block.
        """
        return self._stream

    @property
    def handle(self) -> int:
        """The `CUgraphExec`."""
        return self._resource.require_executable().value or 0

    @property
    def launches(self) -> Sequence[CapturedLaunch]:
        """The kernel launches that rawcuda recorded, in order."""
        self._acquire_lease()
        # The list is kept, so that `graph.launches[i]` does not cost time in proportion to the graph's size.
        made = self._launches
        made += (
            CapturedLaunch(self._resource, i) for i in range(len(made), len(self._resource.kernel_nodes))
        )
        return made

    def launch(self, *, stream: StreamLike = None) -> None:
        """Queue all of the graph's work. Raises ClosedError if something that it uses was closed."""
        graph = self._resource
        executable = graph.require_executable()
        graph.state.refuse_in_capture("launch a graph")
        with Submission(resolve_stream(graph, stream), graph) as job, graph.lock:
            if job.is_captured:
                refuse_if_capturing(job.state, job.stream, "launch a graph on it")
            try:
                keepalive = graph.require_keepalive()
            except ClosedError as error:
                raise ClosedError(f"the graph cannot be launched: {error}") from None
            try:
                job.state.cu.cuGraphLaunch(executable, job.stream)
            finally:
                del keepalive  # A traceback would keep it.

    def _summary(self) -> str:
        return f"of {counted(len(self._resource.kernel_nodes), 'kernel')}"


class CapturedLaunch(ProcessBound):
    """One kernel launch in a graph."""

    def __init__(self, graph: GraphResource, index: int) -> None:
        self._graph, self._index = graph, index
        self.signature: str = graph.kernel_nodes[index].launch.launcher.arguments.signature

    def update(self, *args: object) -> None:
        """Replace the arguments, which are checked as at a launch. Runs that are queued keep the old ones."""
        graph = self._graph
        executable = graph.require_executable()
        with Submission(resolve_stream(graph, None), graph) as job, graph.lock:
            job.resources.clear()
            node = graph.kernel_nodes[self._index]
            launch: Launch = node.launch
            assert launch.config
            config, packed = launch.config, launch.launcher.arguments.pack(args, job, launch.is_strided)
            sizes = *config.grid, *config.block, config.shared_bytes
            parameters = raw.CUDA_KERNEL_NODE_PARAMS(launch.launcher.function, *sizes, packed.table)
            job.state.cu.cuGraphExecKernelNodeSetParams(executable, node.handle, parameters)
            graph.replace_arguments(node, packed.resources, [*packed.arrays, *job.held])
            job.held = []

    def __repr__(self) -> str:
        return f"<CapturedLaunch {self._index}: {self.signature}>"


@contextmanager
def capture(context: Resource) -> Iterator[Graph]:
    """Record what this thread queues on the context's own stream.

    The capture is thread-local, and its stream is non-blocking, so that other threads and the default stream
    go on.
    """
    state, thread = context.state, threading.get_ident()
    state.refuse_in_capture("hold another capture")
    collect(state)
    stream = create_stream(context, non_blocking=True, priority=0)
    with context.activated():
        resource = GraphResource(context, stream._target.handle)
    graph, leases = Graph(resource, stream), [stream._acquire_lease(), resource.acquire_lease()]
    end_capture, handles = state.cu.unchecked.cuStreamEndCapture, resource.handles
    with closed_on_error(graph):
        try:
            try:
                with state.activated() as cu, state.streams.lock:
                    state.streams.captures[thread] = resource
                    cu.cuStreamBeginCapture(resource.stream, raw.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
                yield graph
            finally:
                # Ctrl-C can land at any call of a Python function. None comes before these two steps.
                try:
                    status = 0 if state.closed_reason else end_capture(resource.stream, handles.graph)
                finally:
                    if thread in state.streams.captures:
                        del state.streams.captures[thread]
            if status:
                error = error_for(state.cu, "cuStreamEndCapture", (resource.stream, None), status)
                raise reworded(error, f"{error}. {_ADVICE[status]}") if status in _ADVICE else error
            with resource.activated() as cu:
                cu.cuGraphInstantiate(handles.executable, handles.graph, 0)
        finally:
            leases.clear()
            stream._close()
