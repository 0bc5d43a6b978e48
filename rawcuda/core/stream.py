"""Streams: queues of device work."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from rawcuda import raw
from rawcuda.core import waiting
from rawcuda.core.collector import collect
from rawcuda.core.event import Event
from rawcuda.core.lifetime import Owner, Resource
from rawcuda.core.queues import Queue, StreamLike, Submission, destination, foreign_stream, is_stream
from rawcuda.core.values import kind_of
from rawcuda.errors import ArgumentError


class Stream(Owner[Resource]):
    """Work in one stream runs in order. Work in different streams is ordered only by `wait`."""

    __slots__ = ("_context", "_queue")

    def __init__(self, context: Resource, queue: Queue | None = None) -> None:
        """With no queue, this is the context's own stream."""
        self._context = context
        self._resource = queue or context
        self._queue = queue or context.state

    @property
    def handle(self) -> int:
        """The `CUstream`."""
        self._hold()
        return destination(self._context.state, self._queue)

    def is_done(self) -> bool:
        """Whether all the work queued here has finished."""
        with self._resource.use() as cu:
            self._context.state.refuse_in_capture("ask how far the device is")
            return waiting.is_done(cu, "cuStreamQuery", self._queue.stream)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work queued so far, for at most `timeout` seconds."""
        state = self._context.state
        with self._resource.use():
            waiting.for_streams(state, timeout, only=self._queue.stream)
        if state.in_flight.pending:
            state.in_flight.reap()
        waiting.raise_callback_error(state)

    def record(self) -> Event:
        """An event that happens when the work queued so far has finished."""
        with self._resource.use():
            return Event(self._context, self.handle)

    def wait(self, other: Event | StreamLike) -> None:
        """Hold later work here back until an event, or until another stream's work so far is done."""
        if not isinstance(other, Event) and not is_stream(other):
            raise ArgumentError(f"a stream waits for an Event or a Stream, got {kind_of(other)}")
        if isinstance(other, Event | Stream):
            event = other.record() if isinstance(other, Stream) else other
        else:
            with self._context.use():
                event = Event(self._context, foreign_stream(self._context, other))
        event._resource.state.verify(event._resource)
        with self._resource.use(event._resource) as cu:
            cu.cuStreamWaitEvent(self.handle, event._handle, 0)

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Queue a call of a Python function, on a thread of the driver's. It must not use CUDA.

        Later work here waits for it. What it raises is raised by the next `synchronize`.
        """
        from rawcuda.core.callback import queue_call

        if not callable(function):
            raise ArgumentError(f"call takes a function, got {kind_of(function)}")
        with Submission(self._queue, self._resource) as job:
            job.resources.clear()  # a graph has no need of the stream
            queue_call(job, partial(function, *args))

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def _invalidate(self) -> None:
        if self._resource is not self._context:  # the context's own stream goes only with it
            self._resource.invalidate()

    def _summary(self) -> str:
        return f"{self._queue.stream:#x}"


def create_stream(context: Resource, non_blocking: bool, priority: int) -> Stream:
    state = context.state
    with context.use() as cu:
        collect(state)
        flags = raw.CU_STREAM_NON_BLOCKING if non_blocking else raw.CU_STREAM_DEFAULT
        cu.cuStreamCreateWithPriority(created := raw.CUstream(), flags, priority)
        return Stream(
            context, Queue(context, created.value or 0, partial(state.call, cu.cuStreamDestroy, created))
        )


def wrap_stream(context: Resource, stream: StreamLike) -> Stream:
    handle = foreign_stream(context, stream, may_be_number=True)
    with context.use():
        return Stream(context, Queue(context, handle, None, stream))
