"""Follows the program's streams, events and waits, and words the reports on unordered uses of memory."""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rawcuda import raw
from rawcuda.core.extension import STATES, FastCalls, memory_kind, poll_until_done
from rawcuda.debug.extents import Extent
from rawcuda.debug.mode.ordering.footprint import PAGE_BYTES, Footprint
from rawcuda.debug.mode.ordering.history import Conflict, History, Operation
from rawcuda.debug.mode.ordering.pinned_copies import PinnedCopies, PinnedCopy
from rawcuda.debug.mode.ordering.timelines import Clock, Timeline, Timelines, joined
from rawcuda.debug.mode.places import Place, here
from rawcuda.errors import KernelError, WaitTimeoutError
from rawcuda.raw.failures import status_name
from rawcuda.raw.kernel_checks import AccessKind
from rawcuda.spans import Span

_VERBS = {AccessKind.READ: "reads", AccessKind.WRITE: "writes", AccessKind.ATOMIC: "atomically updates"}
# A program may wait only through another library. After this many peeks, rawcuda is told the truth, so that
# it can let go of the arrays that it holds.
_MAX_REFUSED_PEEKS = 10_000


class StreamRaces:
    """The race detector of one debugger. `describe` says which object an address is in.

    A report is kept until `raise_report`, because some are found in calls that must not raise.
    """

    def __init__(self, cu: raw.Api, describe: Callable[[int], str]) -> None:
        self._cu, self._calls, self._describe = cu, FastCalls(cu), describe
        self._lock = threading.RLock()
        self._timelines, self._history, self._pinned = Timelines(), History(), PinnedCopies(cu)
        self._report: KernelError | None = None
        self._refused_peeks = Counter[Timeline]()
        self._owners = weakref.WeakSet[Any]()
        self._dropped: deque[Span] = deque()

    def add_stream(self, stream: int, context_id: int | None, is_blocking: bool) -> None:
        with self._lock:
            self._timelines.streams[stream] = Timeline(stream, here(), context_id, is_blocking)

    def forget_handle(self, handle: int, *, is_event: bool) -> None:
        with self._lock:
            (self._timelines.events if is_event else self._timelines.streams).pop(handle, None)

    def forget_context(self, context_id: int) -> None:
        with self._lock:
            self._pinned.discard(
                [c for c in self._pinned.all() if c.operation.timeline.context_id == context_id]
            )
            self.host_waited_for_context(context_id)

    def forget_memory(self, span: Span) -> None:
        """Drop the uses of memory that has been freed."""
        with self._lock:
            self._history.forget_memory(span)
            self._pinned.discard(self._pinned.overlapping(span.start, span.nbytes))

    def forget_memory_with(self, owner: object, span: Span) -> None:
        """Drop the uses of another library's memory once `owner` is gone. The library orders its reuse."""
        with self._lock:
            if owner not in self._owners:
                self._owners.add(owner)
                weakref.finalize(owner, self._dropped.append, span)

    def record_event(self, event: int, stream: int | None) -> None:
        """Note an event at the end of a stream. If `stream` is None, the event comes after all work."""
        is_captured = stream is not None and self._calls.is_capturing(stream)
        with self._lock:
            timelines = self._timelines
            clock = timelines.everything() if stream is None else timelines.now(self._timeline(stream))
            timelines.events[event] = {} if is_captured else clock

    def wait_for_event(self, stream: int, event: int | None) -> None:
        """Order a stream after an event. One that was recorded unseen, or None, may come after all work."""
        with self._lock:
            self._timelines.wait(self._timeline(stream), self._clock_of_event(event))

    def host_waited_for_stream(self, stream: int) -> None:
        with self._lock:
            self._finish(self._timelines.now(self._timeline(stream)))

    def host_waited_for_event(self, event: int) -> None:
        with self._lock:
            self._finish(self._clock_of_event(event))

    def host_waited_for_context(self, context_id: int) -> None:
        with self._lock:
            self._finish(self._timelines.everything(context_id))
            self._timelines.retire(self._timelines.active)

    def peek_stream(self, handle: Any) -> int:
        """Implement `DriverCapabilities.peek_stream`.

        Work counts as running until the program itself has waited for it. Otherwise rawcuda's bookkeeping
        would find every launch finished, as it never would outside debug mode, and so would order it before
        all later ones.
        """
        stream = ctypes.cast(handle, ctypes.c_void_p).value or 0
        return self._calls.query_stream(handle) or self._peek(
            lambda: self._timelines.now(self._timeline(stream))
        )

    def peek_event(self, handle: Any) -> int:
        event = ctypes.cast(handle, ctypes.c_void_p).value or 0
        return self._calls.query_event(handle) or self._peek(lambda: self._timelines.events.get(event, {}))

    def check_pinned_memory(self, extents: Iterable[Extent]) -> None:
        """Look for changes to queued pinned memory, before a new copy uses it and perhaps overwrites them."""
        with self._lock:
            for extent in extents:
                copies = self._pinned.overlapping(extent.address, extent.nbytes)
                self._check_pinned(copy for copy in copies if extent.is_destination or copy.extent == extent)
                if extent.is_destination:
                    self._pinned.discard(copies)

    def add_copy(
        self, what: str, stream: int, extents: Sequence[Extent], is_async: bool, timeout: float
    ) -> None:
        """Record a copy or a fill that has just been queued. `timeout` limits the wait for a pinned one."""
        kinds = [memory_kind(self._cu, extent.address) for extent in extents]
        footprint = Footprint()
        for extent, kind in zip(extents, kinds, strict=True):
            if kind:  # The driver is done with pageable memory when the call returns.
                footprint.add_extent(extent)
        operation = self._add_operation(what, stream, here(), footprint, self._describe)
        # These are the cases in which the driver's documentation promises that the call waits for the copy.
        is_to_pageable = any(e.is_destination and not kind for e, kind in zip(extents, kinds, strict=True))
        pinned = [extent for extent, kind in zip(extents, kinds, strict=True) if kind == "pinned"]
        if is_to_pageable or (not is_async and (pinned or None in kinds)):
            self.host_waited_for_stream(stream)
        elif pinned and self._has_ended(stream, timeout) and operation:
            with self._lock:
                for extent in pinned:
                    self._pinned.add(extent, operation)

    def add_launch(
        self, what: str, stream: int, place: Place, footprint: Footprint, describe: Callable[[int], str]
    ) -> None:
        """Record a launch that has ended. `describe` names the objects of its arguments."""
        self._add_operation(what, stream, place, footprint, describe)
        with self._lock:
            for page, kind, _ in footprint:
                if kind is not AccessKind.READ:
                    self._pinned.discard(self._pinned.overlapping(page * PAGE_BYTES, PAGE_BYTES))

    def add_unknown_launch(self) -> None:
        """Note a launch whose accesses are unknown. It may be what changes any pinned memory from now on."""
        with self._lock:
            self._check_pinned(copies := self._pinned.all())
            self._pinned.discard(copies)

    def raise_report(self) -> None:
        """Raise KernelError for the first race that was found since the last call, if there is one."""
        report, self._report = self._report, None
        if report:
            raise report

    def _timeline(self, stream: int) -> Timeline:
        if timeline := self._timelines.streams.get(stream):
            return timeline
        self._cu.unchecked.cuStreamGetCtx(stream, context := raw.CUcontext())
        self._cu.unchecked.cuCtxGetId(context, context_id := ctypes.c_ulonglong())
        return self._timelines.default_stream(context_id.value)

    def _clock_of_event(self, event: int | None) -> Clock:
        clock = self._timelines.events.get(event or 0)
        return self._timelines.everything() if clock is None else clock

    def _add_operation(
        self, what: str, stream: int, place: Place, footprint: Footprint, describe: Callable[[int], str]
    ) -> Operation | None:
        with self._lock:
            while self._dropped:
                self.forget_memory(self._dropped.popleft())
            timeline = self._timeline(stream)
            if self._timelines.is_foreign(stream):
                return None
            clock = self._timelines.advance(timeline)
            operation = Operation(what, timeline, timeline.queued, place)
            conflict = self._history.add(operation, clock, footprint)
        if conflict:
            self._keep_report(_describe_conflict(operation, conflict, describe(conflict.address)))
        return operation

    def _finish(self, clock: Clock) -> None:
        """Note that the host has waited for all the operations before a clock."""
        for timeline, count in joined([clock]).items():
            timeline.finished = count
            self._refused_peeks.pop(timeline, None)
            self._check_pinned(copies := self._pinned.finished(timeline))
            self._pinned.discard(copies)
            if count == timeline.queued:
                self._history.forget_stream(timeline)
        self._timelines.retire(clock)

    def _peek(self, find_clock: Callable[[], Clock]) -> int:
        with self._lock:
            self._refused_peeks.update((clock := joined([find_clock()])).keys())
            if any(self._refused_peeks[timeline] <= _MAX_REFUSED_PEEKS for timeline in clock):
                return raw.CUDA_ERROR_NOT_READY
            self._finish(clock)
            return raw.CUDA_SUCCESS

    def _has_ended(self, stream: int, timeout: float) -> bool:
        try:
            poll_until_done(self._cu, "cuStreamQuery", [stream], timeout)
        except WaitTimeoutError:
            return False
        return True

    def _check_pinned(self, copies: Iterable[PinnedCopy]) -> None:
        for copy in list(copies):
            if self._pinned.has_changed(copy):
                self._pinned.discard([copy])
                self._keep_report(_describe_change(copy, self._describe(copy.start)))

    def _keep_report(self, lines: list[str]) -> None:
        status = raw.CUDA_ERROR_ILLEGAL_STATE
        self._report = self._report or KernelError(
            "\n  ".join(lines), status, status_name(status), "stream_race"
        )


def _describe_conflict(later: Operation, conflict: Conflict, where: str) -> list[str]:
    earlier = conflict.earlier
    return [
        f"{later.what} {_VERBS[conflict.kind]} memory that {earlier.what} "
        f"{_VERBS[conflict.earlier_kind]} on another stream, and nothing orders them: "
        f"{conflict.address:#x} {where}",
        *map(_describe_operation, (earlier, later)),
        "before the second, make its stream wait for the first: second_stream.wait(first_stream.record()), "
        "or call first_stream.synchronize()",
        *_unseen_waits_note(),
    ]


def _describe_change(copy: PinnedCopy, where: str) -> list[str]:
    direction = "to" if copy.extent.is_destination else "from"
    return [
        f"the host changed pinned memory while a copy {direction} it was still queued: "
        f"{copy.start:#x} {where}",
        _describe_operation(copy.operation),
        f"the change was made before {here()}",
        "before changing the array, wait for the copy with stream.synchronize() or with an event",
        *_unseen_waits_note(),
    ]


def _describe_operation(operation: Operation) -> str:
    timeline = operation.timeline
    stream = f"the stream made at {timeline.made}" if timeline.made else "the default stream"
    if any(state.streams.own == timeline.handle for state in list(STATES.values())):
        stream = "the context's own stream"
    return f"{operation.what} was queued at {operation.place}, on {stream}"


def _unseen_waits_note() -> list[str]:
    if {"torch", "cupy", "jax"}.isdisjoint(sys.modules):
        return []
    return ["debug mode cannot see another library's waits, such as torch.cuda.synchronize()"]
