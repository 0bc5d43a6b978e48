"""Follows the order that streams, events and waits give to work. A wait also raises late reports."""

from __future__ import annotations

from typing import Any

from rawcuda import raw
from rawcuda.debug.mode.interceptors.graph_nodes import record_captured
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.kernels.graphs import EventRecord
from rawcuda.debug.mode.monitor import Monitor


@intercepts("cuStreamCreate", "cuStreamCreateWithPriority")
def _create(monitor: Monitor, real: Real, stream: Any, flags: int, *priority: int) -> int:
    if not (status := real(stream, flags, *priority)) and monitor.races:
        is_blocking = not flags & raw.CU_STREAM_NON_BLOCKING
        monitor.races.add_stream(stream[0].value, monitor.context().id, is_blocking)
    return status


@intercepts("cuGreenCtxStreamCreate")
def _create_in_green_context(monitor: Monitor, real: Real, stream: Any, *rest: int) -> int:
    if not (status := real(stream, *rest)) and monitor.races:
        monitor.races.add_stream(stream[0].value, None, False)
    return status


@intercepts("cuStreamDestroy", "cuEventDestroy")
def _destroy(monitor: Monitor, real: Real, handle: int) -> int:
    # This comes first, because another thread may get the same handle as soon as the driver has it back.
    if monitor.races:
        monitor.races.forget_handle(handle, is_event=real.name == "cuEventDestroy")
    return real(handle)


@intercepts("cuEventRecord", "cuEventRecordWithFlags")
def _record(monitor: Monitor, real: Real, event: int, stream: int, *flags: int) -> int:
    if not (status := real(event, stream, *flags)) and monitor.races:
        if raw.CU_EVENT_RECORD_EXTERNAL in flags:
            return record_captured(monitor, stream, [EventRecord(event)])
        monitor.races.record_event(event, stream)
    return status


@intercepts("cuCtxRecordEvent", "cuGreenCtxRecordEvent")
def _record_for_context(monitor: Monitor, real: Real, context: int, event: int) -> int:
    if not (status := real(context, event)) and monitor.races:
        monitor.races.record_event(event, None)
    return status


@intercepts("cuStreamWaitEvent")
def _wait_for_event(monitor: Monitor, real: Real, stream: int, event: int, flags: int) -> int:
    if (
        not (status := real(stream, event, flags))
        and monitor.races
        and not monitor.calls.is_capturing(stream)
    ):
        monitor.races.wait_for_event(stream, event)
    return status


@intercepts("cuStreamWaitValue*", "cuStreamBatchMemOp")
def _wait_for_value(monitor: Monitor, real: Real, stream: int, *rest: Any) -> int:
    """Assume that the stream waits for all earlier work, since any of it may be what writes the value."""
    if not (status := real(stream, *rest)) and monitor.races:
        monitor.races.wait_for_event(stream, None)
    return status


@intercepts("cuLaunchHostFunc", "cuStreamAddCallback")
def _queue_callback(monitor: Monitor, real: Real, stream: int, *rest: Any) -> int:
    """Count a callback as a wait for its stream, because the program may use it to wake a thread."""
    if monitor.races and not monitor.calls.is_capturing(stream):
        monitor.races.host_waited_for_stream(stream)
    return real(stream, *rest)


@intercepts("cuStreamSynchronize", "cuStreamQuery")
def _wait_for_stream(monitor: Monitor, real: Real, stream: int) -> int:
    if not (status := real(stream)):
        if monitor.races:
            monitor.races.host_waited_for_stream(stream)
        monitor.raise_late_reports()
    return status


@intercepts("cuEventSynchronize", "cuEventQuery", "cuCtxWaitEvent", "cuGreenCtxWaitEvent")
def _wait_on_host_for_event(monitor: Monitor, real: Real, *handles: int) -> int:
    if not (status := real(*handles)):
        if monitor.races:
            monitor.races.host_waited_for_event(handles[-1])
        monitor.raise_late_reports()
    return status


@intercepts("cuCtxSynchronize", "cuCtxSynchronize_v2")
def _wait_for_context(monitor: Monitor, real: Real, *context: int) -> int:
    if not (status := real(*context)):
        if monitor.races:
            monitor.races.host_waited_for_context(monitor.context(max(context, default=0) or None).id)
        monitor.raise_late_reports()
    return status
