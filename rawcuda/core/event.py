"""Events: points in a stream."""

from __future__ import annotations

from ctypes import c_float
from functools import partial

from rawcuda import raw
from rawcuda.core import waiting
from rawcuda.core.collector import collect
from rawcuda.core.lifetime import Owner, Resource
from rawcuda.core.values import kind_of
from rawcuda.errors import ArgumentError


class Event(Owner[Resource]):
    """The moment when a stream reaches the point where `Stream.record` made this."""

    __slots__ = ("_handle",)

    def __init__(self, context: Resource, stream: int) -> None:
        """The caller has the context current."""
        state = context.state
        cu = state.cu
        collect(state)
        cu.cuEventCreate(created := raw.CUevent(), raw.CU_EVENT_DEFAULT)
        self._handle = created.value or 0
        destroy = partial(state.call, cu.cuEventDestroy, self._handle)
        self._resource = Resource(context, "an event", destroy, waits=False)
        with self._closed_on_error():
            cu.cuEventRecord(self._handle, stream)

    @property
    def handle(self) -> int:
        """The `CUevent`."""
        self._hold()
        return self._handle

    def is_done(self) -> bool:
        """Whether it has happened. It does not wait."""
        self._resource.state.refuse_in_capture("ask how far the device is")
        with self._resource.use() as cu:
            return waiting.is_done(cu, "cuEventQuery", self._handle)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait until it has happened, for at most `timeout` seconds."""
        self._resource.state.refuse_in_capture("wait for the device")
        with self._resource.use() as cu:
            waiting.for_events(cu, [self._handle], timeout)

    def milliseconds_since(self, start: Event) -> float:
        """The device's time from `start` to this event. It waits for both."""
        if not isinstance(start, Event):
            raise ArgumentError(f"start is an Event, got {kind_of(start)}")
        if start._resource.state is not self._resource.state:
            raise ArgumentError("events of different contexts have no common clock")
        self._resource.state.refuse_in_capture("wait for the device")
        with self._resource.use(start._resource) as cu:
            waiting.for_events(cu, [start._handle, self._handle], None)
            cu.cuEventElapsedTime_v2000(elapsed := c_float(), start._handle, self._handle)
        return elapsed.value

    def _summary(self) -> str:
        return f"{self._handle:#x}"
