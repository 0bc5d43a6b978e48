"""The resources of events, and what recording one in a capture means."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable
from functools import partial

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.fast_calls import as_param
from rawcuda.core.lifetime.lease import Lease, ReleaseOrder
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.capture import Capture, capture_id, capture_of_this_thread
from rawcuda.core.ordering.streams import OwnStream, TrackedStream
from rawcuda.raw.calls import error_for, refusal

TIMED = raw.CU_EVENT_DEFAULT
# A thread can sleep until such an event happens. For a timed event, that would double the cost of recording.
UNTIMED = raw.CU_EVENT_DISABLE_TIMING | raw.CU_EVENT_BLOCKING_SYNC
INTERPROCESS = raw.CU_EVENT_DISABLE_TIMING | raw.CU_EVENT_INTERPROCESS

RECORDINGS = itertools.count(1)

_MAX_SPARE_EVENTS = 4096


class EventResource(Resource):
    """A `CUevent`, and what is known of its last recording."""

    __slots__ = ("capture_id", "handle", "param", "recording", "stream")

    flags: int = TIMED
    is_in_graph = False  # Some graph has a node that records it.
    # Such a node orders nothing in the capture itself. So while the capture lasts, this event does that.
    proxy: EventResource | None = None

    def __init__(self, context: Resource, flags: int, handle: int = 0) -> None:
        """Take over `handle`, or else create an event. The context must be current."""
        state = context.state
        collect(state, frees=False)
        self.flags, self.handle = flags, handle or _create(state, flags)
        self.param = as_param(self.handle)
        self.stream = self.recording = 0  # `recording` is a number from RECORDINGS.
        self.capture_id = 0  # This identifies the capture in which it was last recorded, if any.
        destroy = partial(state.call, state.cu.cuEventDestroy, self.handle)
        super().__init__(context, "an event", destroy, order=ReleaseOrder.AT_ONCE)

    @property
    def handle_to_wait_for(self) -> int:
        return (self.proxy or self).handle

    def record(self, stream: int) -> None:
        """Record the event in a stream, which may be part of a capture. The context must be current."""
        cu, proxy = self.state.cu, None
        number = capture_id(cu, stream)
        capture = capture_of_this_thread(self.state) if number else None
        if number and self.flags == INTERPROCESS:
            message = "a graph cannot record an interprocess event; record it after graph.launch()"
            raise refusal(message, raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        if capture and self.flags == TIMED and not capture.depth:
            proxy = self._add_node(capture, stream)
        else:
            cu.cuEventRecord(self.handle, stream)
        self.proxy, self.capture_id, self.stream, self.recording = proxy, number, stream, next(RECORDINGS)
        if capture:
            capture.events.append(self)

    def refuse_if_captured(self, what: str) -> None:
        """Raise CudaError if the host cannot wait for this event. Asking would invalidate a capture."""
        self.state.refuse_in_capture(what)
        if self.capture_id:
            raise refusal(
                "this event was recorded during a graph capture, so it only orders the graph's nodes and "
                "never happens. A graph records an event at each launch only if the event has timing, and "
                "was recorded in ctx.capture() outside if_ and while_",
                raw.CUDA_ERROR_CAPTURED_EVENT,
            )

    def _add_node(self, capture: Capture, stream: int) -> EventResource:
        """Have a graph record this event at each launch, and return the event's proxy."""
        capture.require_outside_body("a graph that records an event with timing")
        cu, proxy = self.state.cu, EventResource(self.context, UNTIMED)
        capture.held.append(self.acquire_lease())  # The graph goes on working if the event is closed.
        capture.timed_events.append(self)
        self.is_in_graph = True
        cu.cuEventRecordWithFlags(self.handle, stream, raw.CU_EVENT_RECORD_EXTERNAL)
        cu.cuEventRecord(proxy.handle, stream)
        return proxy


class _SpareEvent:
    """A timed `CUevent` that serves one `_RecycledEvent` after another."""

    __slots__ = ("handle", "on_lease_end", "param", "user", "watch")

    def __init__(self, handle: int, unused: dict[_SpareEvent, object]) -> None:
        self.handle, self.param = handle, as_param(handle)
        self.user: Callable[[], Resource | None] | None = None  # This is a weak reference.
        self.watch: object = None  # This calls `on_lease_end` when that user's lease goes.
        self.on_lease_end = partial(unused.__setitem__, self)


class _RecycledEvent(EventResource):
    """One use of a spare event, which has just been recorded.

    It has no `Release`: the end of its lease puts the driver's event straight back among the unused ones.
    It is not listed among its context's children either, because the context finds it through the spare.
    """

    __slots__ = ()
    _label = "an event"

    def __init__(self, context: Resource, spare: _SpareEvent, stream: int) -> None:
        self.parent, self.state = context, context.state
        self.handle, self.param = spare.handle, spare.param
        self.stream, self.recording, self.capture_id = stream, next(RECORDINGS), 0
        self.lease = self.keepalive = lease = Lease()
        spare.user, spare.watch = weakref.ref(self), weakref.ref(lease, spare.on_lease_end)
        # This comes last, so that a close of the context in another thread finds this or is noticed here.
        lease.parent = context.lease or context.acquire_lease()


class SpareEvents:
    """The timed events that one context keeps, because creating one costs more than recording it."""

    def __init__(self, state: ContextState) -> None:
        self._state, self._record = state, state.calls.record_event
        self._is_debugged = bool(state.capabilities.caller_location)
        self._all: set[_SpareEvent] = set()
        self._unused: dict[_SpareEvent, object] = {}
        state.on_close.append(self._close)

    def record(self, context: Resource, stream: TrackedStream | OwnStream) -> EventResource | None:
        """Record a spare event in a stream that is not being captured.

        Return None if the caller must create an event and record it with the context current.
        """
        if self._is_debugged:  # Debug mode notes where each event was made.
            return None
        if len(self._unused) > _MAX_SPARE_EVENTS:
            with context.activated(), contextlib.suppress(KeyError):
                while len(self._unused) > _MAX_SPARE_EVENTS // 2:
                    self._destroy(self._unused.popitem()[0])
        try:
            spare = self._unused.popitem()[0]
        except KeyError:
            with context.activated():
                self._all.add(spare := _SpareEvent(_create(self._state, TIMED), self._unused))
        if not (status := self._record(spare.param, stream.param)):
            return _RecycledEvent(context, spare, stream.handle)
        with context.activated() as cu:
            self._destroy(spare)
        if status == raw.CUDA_ERROR_INVALID_CONTEXT:  # cuda.h does not promise that no context is needed.
            return None
        raise error_for(cu, "cuEventRecord", (spare.handle, stream.handle), status)

    def events_of(self, context: Resource) -> list[Resource]:
        """Return the recycled events that were made through one `Context` object."""
        users = (spare.user() for spare in self._all.copy() if spare.user)
        return [event for event in users if event and event.parent is context]

    def _destroy(self, spare: _SpareEvent) -> None:
        self._all.remove(spare)
        self._state.cu.unchecked.cuEventDestroy(spare.handle)

    def _close(self) -> None:
        for spare in list(self._all):
            self._destroy(spare)


def _create(state: ContextState, flags: int) -> int:
    state.cu.cuEventCreate(created := raw.CUevent(), flags)
    return created.value or 0
