"""Graphs: work that is recorded once, and then launched as a whole."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from rawcuda import raw
from rawcuda.core.graphs.captured_launch import CapturedLaunch
from rawcuda.core.graphs.conditional import conditional_block
from rawcuda.core.graphs.library_pools import private_pools
from rawcuda.core.graphs.resource import GraphResource
from rawcuda.core.lifetime.closeable import Closeable, closed_on_error
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import refuse_if_capturing
from rawcuda.core.ordering.streams import StreamLike, resolve_stream
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.stream import Stream, create_stream
from rawcuda.errors import ArgumentError
from rawcuda.text import counted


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
        graph = self._resource
        executable = graph.require_executable()
        with graph.lock:
            graph.is_exposed = True
            graph.update_executable()
        return executable.value or 0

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
        """Queue all of the graph's work. Raises ClosedError if something that it uses was closed.

        Inside another capture, this records a copy of the graph with the arguments that it has now.
        """
        graph = self._resource
        graph.require_executable()
        target = resolve_stream(graph, stream)
        if target.green_context and graph.green_contexts - {target.green_context}:
            raise ArgumentError(
                "a graph's kernels run on the multiprocessors of the stream on which they were captured, so "
                "launching it on a stream with multiprocessors= would not confine them; capture them on it"
            )
        with Submission(target, graph) as job, graph.lock:
            job.resources.clear()  # Another graph needs what this one uses, but not this one.
            if isinstance(job.capture, GraphResource):
                graph.add_to(job.capture, job.stream)
                return
            if job.is_captured:
                refuse_if_capturing(job.state, job.stream, "launch a graph on it")
            was_updated = bool(graph.changed)
            graph.launch(job.stream)
        if was_updated:
            collect(graph.state, frees=False)  # This lets go of the arrays that updates have replaced.

    def if_(self, flag: object) -> AbstractContextManager[None]:
        """Record a `with` block whose work runs only if `flag` is not zero when the device gets there.

        `flag` is a buffer, or another library's device array, of one integer or bool.
        """
        return conditional_block(self._resource, "if_", flag)

    def while_(self, flag: object) -> AbstractContextManager[None]:
        """Record a `with` block whose work the device repeats for as long as `flag` is not zero.

        `flag` is as for `if_`. It is tested before each round, so some work in the block must clear it.
        """
        return conditional_block(self._resource, "while_", flag)

    def _summary(self) -> str:
        return f"of {counted(len(self._resource.kernel_nodes), 'kernel')}"


@contextmanager
def capture(context: Resource) -> Iterator[Graph]:
    """Record what this thread queues on the context's own stream.

    The capture is thread-local and its stream is non-blocking, so other threads and the default stream go on.
    """
    state, thread = context.state, threading.get_ident()
    state.refuse_in_capture("hold another capture")
    collect(state)
    stream = create_stream(context, non_blocking=True, priority=0)
    with context.activated():
        resource = GraphResource(context, stream._target.handle)
    graph, leases = Graph(resource, stream), [stream._acquire_lease(), resource.acquire_lease()]
    end_capture, handles = state.cu.unchecked.cuStreamEndCapture, resource.handles
    with closed_on_error(graph), private_pools(resource):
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
                resource.end_ordering_by_events()
            resource.finish(status)
        finally:
            resource.free_blocks, resource.timed_events = {}, []
            if resource.stream in state.streams.shared:
                # cuBLAS has a workspace for each stream's handle, so no new stream may get this one.
                state.streams.forget(resource.stream)
                resource.held.append(leases[0])
            leases.clear()
            stream._close()
