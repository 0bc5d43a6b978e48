"""Streams: queues of device work."""

from __future__ import annotations

from functools import partial

from rawcuda import raw
from rawcuda.core import waiting
from rawcuda.core.collector import collect
from rawcuda.core.event import Event
from rawcuda.core.lifetime import Owner, Resource
from rawcuda.core.values import kind_of
from rawcuda.errors import ArgumentError


class Stream(Owner[Resource]):
    """Work in one stream runs in order. Work in different streams is ordered only by `wait`."""

    __slots__ = ("_context", "_handle")

    def __init__(self, context: Resource, resource: Resource, handle: int) -> None:
        self._context = context
        self._resource = resource
        self._handle = handle

    @property
    def handle(self) -> int:
        """The `CUstream`."""
        self._hold()
        return self._handle

    def is_done(self) -> bool:
        """Whether all the work queued here has finished."""
        with self._resource.use() as cu:
            return waiting.is_done(cu, "cuStreamQuery", self._handle)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work queued so far, for at most `timeout` seconds."""
        with self._resource.use():
            waiting.for_streams(self._resource.state, timeout, only=self._handle)

    def record(self) -> Event:
        """An event that happens when the work queued so far has finished."""
        with self._resource.use():
            return Event(self._context, self._handle)

    def wait(self, other: Event | Stream) -> None:
        """Hold later work here back until an event, or until another stream's work so far is done."""
        if not isinstance(other, Event | Stream):
            raise ArgumentError(f"a stream waits for an Event or a Stream, got {kind_of(other)}")
        event = other.record() if isinstance(other, Stream) else other
        event._resource.state.verify(event._resource)
        with self._resource.use(event._resource) as cu:
            cu.cuStreamWaitEvent(self._handle, event._handle, 0)

    def _invalidate(self) -> None:
        if self._resource is not self._context:  # the context's own stream goes only with it
            self._resource.invalidate()

    def _summary(self) -> str:
        return f"{self._handle:#x}"


def create_stream(context: Resource, non_blocking: bool, priority: int) -> Stream:
    state = context.state
    with context.use() as cu:
        collect(state)
        flags = raw.CU_STREAM_NON_BLOCKING if non_blocking else raw.CU_STREAM_DEFAULT
        cu.cuStreamCreateWithPriority(created := raw.CUstream(), flags, priority)
        handle = created.value or 0
        with state.streams_lock:
            state.streams.add(handle)
        return Stream(context, Resource(context, "a stream", partial(state.destroy_stream, handle)), handle)


def queue_for(user: Resource, stream: Stream | None) -> tuple[Resource, int]:
    """What to hold while `user` queues work on a stream, and the stream's handle."""
    if stream is None:
        return user, user.state.stream
    if not isinstance(stream, Stream):
        raise ArgumentError(f"stream is a Stream, or None for the context's own; got {kind_of(stream)}")
    if stream._resource.state is not user.state:
        stream._hold()
        raise ArgumentError(f"{stream!r} belongs to another context than {user.label}")
    return stream._resource, stream._handle
