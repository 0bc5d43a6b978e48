"""Streams, which are queues of device work."""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from rawcuda import raw
from rawcuda.core.adapters.handles import event_handle, stream_handle
from rawcuda.core.event import Event
from rawcuda.core.lifetime import synchronize
from rawcuda.core.lifetime.closeable import Closeable
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.fast_calls import CALLBACK_THREADS
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.capture import ENDED_CAPTURE, capture_id, capture_of_this_thread
from rawcuda.core.ordering.events import RECORDINGS, TIMED, UNTIMED, EventResource, SpareEvents
from rawcuda.core.ordering.streams import (
    OwnStream,
    StreamLike,
    StreamObject,
    StreamTarget,
    TrackedStream,
    checked_handle,
    destroy_stream,
)
from rawcuda.core.ordering.submission import Submission
from rawcuda.errors import ArgumentError
from rawcuda.raw.calls import refusal
from rawcuda.text import describe


class Stream(Closeable[Resource], StreamObject):
    """A queue of work that runs in order. Work in different streams is ordered only by `wait`.

    In asyncio, `await stream` waits for the work that has been queued so far.
    """

    __slots__ = ("_context", "_target")

    def __init__(self, context: Resource, tracked: TrackedStream | None = None) -> None:
        """Without `tracked`, this is the context's own stream."""
        self._context = context
        self._resource = tracked or context
        self._target: TrackedStream | OwnStream = tracked or context.state.part(OwnStream)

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

    def record(self, event: Event | None = None) -> Event:
        """Make an event happen when the work that has been queued so far has finished, and return it.

        Without `event`, this creates one with timing. With it, like a prepared launch, this does not notice
        that another library has reset the context.
        """
        state, target = self._context.state, self._target
        streams, stream = state.streams, target.handle
        # A stream can be captured only by `ctx.capture()`, or by other code that has its handle. While the
        # leases are held, another thread's close() destroys nothing.
        is_plain = (
            (lease := self._resource.lease) is not None
            and not (streams.captures or CALLBACK_THREADS)
            and (event is not None or state.is_alive())
            and (
                stream not in streams.shared
                or not (stream == raw.CU_STREAM_LEGACY or state.calls.is_capturing(stream))
            )
        )
        if event is None:
            if is_plain and (new := state.part(SpareEvents).record(self._context, target)):
                return Event(new)
            del lease  # A traceback would keep it.
            return Event(self._new_event(TIMED))
        if type(event) is not Event:
            raise ArgumentError(f"a stream records an Event from ctx.create_event(), got {describe(event)}")
        resource = event._resource
        if (
            (event_lease := resource.lease) is not None
            and is_plain
            and resource.state is state
            and not (resource.capture_id or state.calls.record_event(resource.param, target.param))
        ):
            resource.stream, resource.recording = stream, next(RECORDINGS)
            return event
        del lease, event_lease
        if resource.state is not state:
            raise ArgumentError(f"{event!r} belongs to another context than {self!r}")
        with self._resource.activated(resource):
            resource.record(self._destination)
        return event

    def wait(self, other: Event | StreamLike) -> None:
        """Make later work in this stream wait for an event, or for the work that is in another stream now.

        `other` may belong to another library. The host does not wait.
        """
        if isinstance(other, Event):
            event = other._resource
        elif isinstance(other, Stream):
            event = other._new_event(UNTIMED)
        elif stream_handle(other) is not None:
            with self._context.activated():
                handle = checked_handle(self._context, other)
                (event := EventResource(self._context, UNTIMED)).record(handle)
        else:
            if (foreign_event := event_handle(other)) is None:
                raise ArgumentError(f"a stream waits for an Event or a Stream, got {describe(other)}")
            if foreign_event:
                self._wait_for_event(foreign_event, None)
            return
        event.state.require_alive(event)
        with self._resource.activated(event):
            self._wait_for_event(event.handle_to_wait_for, event.capture_id)

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Queue a call of a Python function. It runs on a thread of the driver's, and must not use CUDA.

        Later work in this stream waits for it. If it raises, the next `synchronize` raises that exception.
        """
        from rawcuda.core.ordering.host_callback import queue_callback

        if not callable(function):
            raise ArgumentError(f"call takes a function, got {describe(function)}")
        with self._submission() as job:
            queue_callback(job, partial(function, *args))

    def __await__(self) -> Generator[Any, None, None]:
        state = self._context.state
        state.refuse_in_capture("wait for the device")
        with self._resource.activated(), state.streams.lock:
            synchronize.refuse_if_capturing(state, self._target.handle, "wait for it")
            event = Event(self._new_event(UNTIMED))
        yield from event.__await__()
        synchronize.raise_callback_error(state)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    @property
    def _destination(self) -> int:
        return self._target.destination(self._context.state)

    def _new_event(self, flags: int) -> EventResource:
        with self._resource.activated():
            (event := EventResource(self._context, flags)).record(self._destination)
            return event

    def _submission(self) -> Submission:
        job = Submission(self._target, self._resource)
        job.resources.clear()  # A graph does not need the stream on which it was captured.
        return job

    def _wait_for_event(self, event: int, event_capture: int | None) -> None:
        """Queue a wait. `event_capture` is the id of the event's capture, 0 for none, or None if unknown."""
        with self._submission() as job, job.state.streams.lock:
            state, own_capture = job.state, capture_id(job.state.cu, job.stream)
            if event_capture == ENDED_CAPTURE:
                raise refusal(
                    "this event was recorded in a capture that has ended, or on the other side of the start "
                    "or end of an if_ or while_ block; record it again",
                    raw.CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                )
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
            capture = capture_of_this_thread(state)
            if capture and event_capture and self._target.green_context:
                capture.require_outside_body("a stream on part of the device")
                capture.held.append(self._acquire_lease())  # The graph's kernels run in its green context.
            state.cu.cuStreamWaitEvent(job.stream, event, 0)
            if (
                not capture
                and job.stream not in state.streams.shared
                and state.calls.is_capturing(job.stream)
            ):
                state.streams.share(job.stream)  # It has joined another library's capture.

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


def create_stream(
    context: Resource, non_blocking: bool, priority: int, multiprocessors: int | None = None
) -> Stream:
    state = context.state
    with context.activated() as cu:
        collect(state, frees=False)
        if multiprocessors is not None:
            from rawcuda.core.ordering.green import create_green_stream

            return Stream(context, create_green_stream(context, multiprocessors, priority))
        flags = raw.CU_STREAM_NON_BLOCKING if non_blocking else raw.CU_STREAM_DEFAULT
        cu.cuStreamCreateWithPriority(created := raw.CUstream(), flags, priority)
        handle = created.value or 0
        return Stream(context, TrackedStream(context, handle, partial(destroy_stream, state, handle)))


def wrap_stream(context: Resource, stream: StreamLike) -> Stream:
    streams = context.state.streams
    with context.activated():
        handle = checked_handle(context, stream, may_be_int=True)
        streams.share(handle)
        return Stream(context, TrackedStream(context, handle, partial(streams.unshare, handle), stream))
