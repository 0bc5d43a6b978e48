"""Streams, which are queues of device work."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from rawcuda import raw
from rawcuda.core.adapters.handles import event_handle, stream_handle
from rawcuda.core.event import Event
from rawcuda.core.lifetime import synchronize
from rawcuda.core.lifetime.closeable import Closeable
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.capture import capture_id
from rawcuda.core.ordering.streams import (
    OwnStream,
    StreamLike,
    StreamObject,
    StreamTarget,
    TrackedStream,
    checked_handle,
)
from rawcuda.core.ordering.submission import Submission
from rawcuda.errors import ArgumentError
from rawcuda.raw.calls import refusal
from rawcuda.text import describe


class Stream(Closeable[Resource], StreamObject):
    """A queue of work that runs in order. Work in different streams is ordered only by `wait`."""

    __slots__ = ("_context", "_target")

    def __init__(self, context: Resource, tracked: TrackedStream | None = None) -> None:
        """Without `tracked`, this is the context's own stream."""
        self._context = context
        self._resource = tracked or context
        self._target: StreamTarget = tracked or context.state.part(OwnStream)

    @property
    def handle(self) -> int:
        """The `CUstream`."""
        lease, streams = self._acquire_lease(), self._context.state.streams
        if (handle := self._destination) not in streams.shared:
            streams.share(handle)
        del lease
        return handle

    def is_done(self) -> bool:
        """Return whether all the work that is queued here has finished. This does not wait."""
        state = self._context.state
        with self._resource.activated() as cu, state.streams.lock:
            state.refuse_in_capture("ask how far the device is")
            synchronize.refuse_if_capturing(state, self._target.handle, "query it")
            return synchronize.is_done(cu, "cuStreamQuery", self._target.handle)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work that has been queued so far. Raises WaitTimeoutError after `timeout` seconds."""
        state = self._context.state
        with self._resource.activated():
            synchronize.wait_for_stream(state, self._target.handle, timeout)
        collect(state, frees=False)
        synchronize.raise_callback_error(state)

    def record(self) -> Event:
        """Return an event that happens when the work that has been queued so far has finished."""
        with self._resource.activated():
            return Event(self._context, self._destination)

    def wait(self, other: Event | StreamLike) -> None:
        """Make later work in this stream wait for an event, or for the work that is in another stream now.

        `other` may belong to another library. The host does not wait.
        """
        if isinstance(other, Stream):
            other = other.record()
        elif stream_handle(other) is not None:
            with self._context.activated():
                other = Event(self._context, checked_handle(self._context, other))
        if isinstance(other, Event):
            event = other._resource
            event.state.require_alive(event)
            with self._resource.activated(event):
                self._wait_for_event(event.handle, event.capture_id)
        elif (handle := event_handle(other)) is None:
            raise ArgumentError(f"a stream waits for an Event or a Stream, got {describe(other)}")
        elif handle:
            self._wait_for_event(handle, None)

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Queue a call of a Python function. It runs on a thread of the driver's, and must not use CUDA.

        Later work in this stream waits for it. If it raises, the next `synchronize` raises that exception.
        """
        from rawcuda.core.ordering.host_callback import queue_callback

        if not callable(function):
            raise ArgumentError(f"call takes a function, got {describe(function)}")
        with self._submission() as job:
            queue_callback(job, partial(function, *args))

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    @property
    def _destination(self) -> int:
        return self._target.destination(self._context.state)

    def _submission(self) -> Submission:
        job = Submission(self._target, self._resource)
        job.resources.clear()  # A graph does not need the stream on which it was captured.
        return job

    def _wait_for_event(self, event: int, event_capture: int | None) -> None:
        """`event_capture` identifies the capture in which the event was recorded.

        It is None if that is unknown.
        """
        with self._submission() as job, job.state.streams.lock:
            own_capture = capture_id(job.state.cu, job.stream)
            if own_capture and event_capture not in (None, own_capture):
                raise refusal(
                    "a stream that is being captured can wait only for work in the same capture; "
                    "wait for the other work before the capture, or before launching the graph",
                    raw.CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                )
            if event_capture and job.stream == raw.CU_STREAM_LEGACY:
                raise refusal(
                    "the default stream cannot join a capture", raw.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
                )
            job.state.cu.cuStreamWaitEvent(job.stream, event, 0)
            if job.stream == job.state.streams.own and job.state.calls.is_capturing(job.stream):
                job.state.streams.share(job.stream)  # It has joined another library's capture.

    def _target_for(self, user: Resource) -> StreamTarget:
        if self._resource.state is not user.state:
            self._acquire_lease()
            raise ArgumentError(f"{self!r} belongs to another context than {user.label}")
        return self._target

    def _close(self) -> bool:
        # The context's own stream is closed only with the context.
        return self._resource is self._context or super()._close()

    def _summary(self) -> str:
        return f"{self._target.handle:#x}"


def create_stream(context: Resource, non_blocking: bool, priority: int) -> Stream:
    state = context.state
    with context.activated() as cu:
        collect(state)
        flags = raw.CU_STREAM_NON_BLOCKING if non_blocking else raw.CU_STREAM_DEFAULT
        cu.cuStreamCreateWithPriority(created := raw.CUstream(), flags, priority)
        handle = created.value or 0
        return Stream(context, TrackedStream(context, handle, partial(destroy_stream, state, handle)))


def destroy_stream(state: ContextState, handle: int) -> None:
    state.streams.forget(handle)
    state.call(state.cu.cuStreamDestroy, handle)


def wrap_stream(context: Resource, stream: StreamLike) -> Stream:
    streams = context.state.streams
    with context.activated():
        handle = checked_handle(context, stream, may_be_int=True)
        streams.share(handle)
        return Stream(context, TrackedStream(context, handle, partial(streams.unshare, handle), stream))
