"""Events, which mark points in a stream."""

from __future__ import annotations

from collections.abc import Generator
from ctypes import c_float
from typing import Any

from rawcuda import raw
from rawcuda.core.lifetime.closeable import Closeable
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import is_done, poll_until_done
from rawcuda.core.ordering.events import INTERPROCESS, TIMED, UNTIMED, EventResource
from rawcuda.errors import ArgumentError
from rawcuda.raw.calls import succeeds
from rawcuda.text import describe


class Event(Closeable[EventResource]):
    """The moment when a stream reaches the point at which `Stream.record` was last called with this event.

    In asyncio, `await event` waits for that moment. An event that was never recorded counts as done.
    """

    __slots__ = ()

    def __init__(self, resource: EventResource) -> None:
        self._resource = resource

    @property
    def handle(self) -> int:
        """The `CUevent`."""
        self._acquire_lease()
        return self._resource.handle_to_wait_for

    def is_done(self) -> bool:
        """Return whether the event has happened. This does not wait."""
        self._resource.refuse_if_captured("ask how far the device is")
        with self._resource.activated() as cu:
            return is_done(cu, "cuEventQuery", self._resource.handle)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait until the event has happened. Raises WaitTimeoutError after `timeout` seconds."""
        self._resource.refuse_if_captured("wait for the device")
        with self._resource.activated() as cu:
            poll_until_done(cu, "cuEventQuery", [self._resource.handle], timeout)
        collect(self._resource.state, frees=False)

    def milliseconds_since(self, start: Event) -> float:
        """Wait for `start` and for this event, and return the device's time between them."""
        if not isinstance(start, Event):
            raise ArgumentError(f"start is an Event, got {describe(start)}")
        first, last = start._resource, self._resource
        if first.state is not last.state:
            raise ArgumentError("events of different contexts have no common clock")
        if not first.flags == last.flags == TIMED:
            raise ArgumentError("an event that is interprocess, or has timing=False, does not note the time")
        start.synchronize()
        self.synchronize()
        with last.activated(first) as cu:
            elapsed, unrecorded = c_float(), [raw.CUDA_ERROR_INVALID_HANDLE]
            if succeeds(
                cu, "cuEventElapsedTime_v2000", elapsed, first.handle, last.handle, unless=unrecorded
            ):
                return elapsed.value
        if first.recording and last.recording:
            raise ArgumentError(
                "an event that was recorded in a capture has no time until the graph is launched"
            )
        raise ArgumentError("an event has no time until it is recorded; pass it to stream.record first")

    def ipc_handle(self) -> bytes:
        """Return bytes from which another process's `ctx.open_ipc_event` makes this same event."""
        from rawcuda.core.ordering.event_ipc import make_handle

        return make_handle(self._resource)

    def __await__(self) -> Generator[Any, None, None]:
        from rawcuda.core.ordering.awaiting import until_done

        self._resource.refuse_if_captured("wait for the device")
        yield from until_done(self._resource).__await__()
        collect(self._resource.state, frees=False)

    def _summary(self) -> str:
        return f"{self._resource.handle:#x}"


def create_event(context: Resource, timing: bool | None, interprocess: bool) -> Event:
    if timing and interprocess:
        raise ArgumentError("the driver cannot time an interprocess event; leave out timing=True")
    flags = INTERPROCESS if interprocess else TIMED if timing or timing is None else UNTIMED
    with context.activated():
        return Event(EventResource(context, flags))
