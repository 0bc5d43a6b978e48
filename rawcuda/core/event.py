"""Events, which mark points in a stream."""

from __future__ import annotations

from ctypes import c_float
from functools import partial

from rawcuda import raw
from rawcuda.core.lifetime.closeable import Closeable, closed_on_error
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.lease import ReleaseOrder
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import is_done, poll_until_done
from rawcuda.core.ordering.capture import capture_id
from rawcuda.errors import ArgumentError
from rawcuda.raw.calls import refusal
from rawcuda.text import describe


class EventResource(Resource):
    """A `CUevent`. The context must be current to construct it."""

    def __init__(self, context: Resource, flags: int) -> None:
        state = context.state
        collect(state)
        state.cu.cuEventCreate(created := raw.CUevent(), flags)
        self.handle = created.value or 0
        self.capture_id = 0  # This identifies the capture in which the event was last recorded, if any.
        destroy = partial(state.call, state.cu.cuEventDestroy, self.handle)
        super().__init__(context, "an event", destroy, order=ReleaseOrder.AT_ONCE)

    def record(self, stream: int) -> None:
        """Record the event in a stream. The context must be current."""
        self.capture_id = capture_id(self.state.cu, stream)
        self.state.cu.cuEventRecord(self.handle, stream)

    def refuse_if_captured(self, what: str) -> None:
        """Raise CudaError if the host cannot wait for this event.

        Asking the driver would invalidate a capture.
        """
        self.state.refuse_in_capture(what)
        if self.capture_id:
            raise refusal(
                "this event was recorded during a graph capture, so it only orders "
                "the graph's nodes and never happens; record one outside the capture",
                raw.CUDA_ERROR_CAPTURED_EVENT,
            )


class Event(Closeable[EventResource]):
    """The moment when a stream reaches the point at which `Stream.record` was called."""

    __slots__ = ()

    def __init__(self, context: Resource, stream: int) -> None:
        """The caller must have made the context current."""
        self._resource = EventResource(context, raw.CU_EVENT_DEFAULT)
        with closed_on_error(self):
            self._resource.record(stream)

    @property
    def handle(self) -> int:
        """The `CUevent`."""
        self._acquire_lease()
        return self._resource.handle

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
        if start._resource.state is not self._resource.state:
            raise ArgumentError("events of different contexts have no common clock")
        start.synchronize()
        self.synchronize()
        with self._resource.activated(start._resource) as cu:
            cu.cuEventElapsedTime_v2000(elapsed := c_float(), start._resource.handle, self._resource.handle)
        return elapsed.value

    def _summary(self) -> str:
        return f"{self._resource.handle:#x}"
