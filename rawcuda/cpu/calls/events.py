"""The functions that record, wait for and share events."""

from __future__ import annotations

from dataclasses import dataclass

from rawcuda import raw
from rawcuda.cpu.calls.table import IMPLEMENTED, Out, call, put
from rawcuda.cpu.context import Capture, Context, Stream, invalidate_and_raise
from rawcuda.cpu.graph import Node
from rawcuda.cpu.shared_event import SharedEvent
from rawcuda.cpu.status import require
from rawcuda.cpu.system import System
from rawcuda.cpu.work import Task


@dataclass
class Event:
    """What a CUevent handle refers to. Recording it sets `task` or, on a capturing stream, `captured`."""

    context: Context
    is_timed: bool
    shared: SharedEvent | None = None
    task: Task | None = None
    captured: tuple[Capture, list[Node]] | None = None

    def tasks(self) -> list[Task]:
        """Return the tasks that a wait for the event covers."""
        if self.shared:
            return self.shared.tasks()
        return [self.task] if self.task else []

    def happen_after(self, task: Task) -> None:
        """Make the event stand for the end of a task that was just queued."""
        self.task, self.captured = task, None
        if self.shared:
            self.shared.record(task)
            self.context.worker.run_in_background(task)  # Another process may be waiting.


@call()
def cuEventCreate(system: System, handle: Out, flags: int) -> None:
    context = system.context()
    require(handle and flags < 8)
    is_timed, is_shared = not flags & raw.CU_EVENT_DISABLE_TIMING, flags & raw.CU_EVENT_INTERPROCESS
    require(not (is_timed and is_shared), "an interprocess event must have timing disabled")
    put(handle, system.register(Event(context, is_timed, SharedEvent.create() if is_shared else None)))


@call()
def cuEventDestroy(system: System, handle: int) -> None:
    system.unregister(handle, Event)


@call()
def cuEventRecord(system: System, handle: int, stream: int) -> None:
    cuEventRecordWithFlags(system, handle, stream, raw.CU_EVENT_RECORD_DEFAULT)


@call()
def cuEventRecordWithFlags(system: System, handle: int, stream_handle: int, flags: int) -> None:
    event, stream = system.find(handle, Event), system.stream(stream_handle)
    require(flags in (raw.CU_EVENT_RECORD_DEFAULT, raw.CU_EVENT_RECORD_EXTERNAL))
    reason = "the event and the stream belong to different contexts"
    require(event.context is stream.context, reason, raw.CUDA_ERROR_INVALID_HANDLE)
    if not (capture := stream.capture):
        require(not flags, "only a capture can record an external event", raw.CUDA_ERROR_ILLEGAL_STATE)
        event.happen_after(stream.submit())
    elif flags:
        capture.record(stream, Node(raw.CU_GRAPH_NODE_TYPE_EVENT_RECORD, event=event))
    else:
        capture.require_valid()
        event.task, event.captured = None, (capture, capture.dependencies[stream])


@call()
def cuStreamWaitEvent(system: System, handle: int, event: int, flags: int) -> None:
    require(not flags, "the flags must be 0")
    stream, awaited = system.stream(handle), system.find(event, Event)
    if awaited.captured and awaited.captured[0].is_active:
        _join_capture(stream, *awaited.captured)
    elif not stream.capture:
        stream.submit(after=awaited.tasks())
    elif awaited.task or awaited.captured:
        reason = "a capturing stream cannot wait for an event that was recorded outside its capture"
        invalidate_and_raise([stream.capture], raw.CUDA_ERROR_STREAM_CAPTURE_ISOLATION, reason)


@call()
def cuEventQuery(system: System, handle: int) -> int:
    return system.worker.query(_work_of_event(system, handle, "cuEventQuery"))


@call()
def cuEventSynchronize(system: System, handle: int) -> None:
    system.worker.wait(_work_of_event(system, handle, "cuEventSynchronize"))


@call()
def cuEventElapsedTime(system: System, milliseconds: Out, *handles: int) -> None:
    events = [system.find(handle, Event) for handle in handles]
    is_timed = all(event.task and event.is_timed for event in events)
    require(is_timed, "both events must be recorded, and have timing enabled", raw.CUDA_ERROR_INVALID_HANDLE)
    start, end = (task for event in events for task in event.tasks())
    require(start.is_done and end.is_done, status=raw.CUDA_ERROR_NOT_READY)
    put(milliseconds, (end.finished_at - start.finished_at) * 1e3)


IMPLEMENTED["cuEventElapsedTime_v2000"] = IMPLEMENTED["cuEventElapsedTime"]


@call()
def cuIpcGetEventHandle(system: System, ipc_handle: Out, handle: int) -> None:
    shared = system.find(handle, Event).shared
    require(shared, "the event was not created with CU_EVENT_INTERPROCESS", raw.CUDA_ERROR_INVALID_HANDLE)
    assert shared
    put(ipc_handle, raw.CUipcEventHandle.from_buffer_copy(shared.handle))


@call()
def cuIpcOpenEventHandle(system: System, handle: Out, ipc_handle: raw.CUipcEventHandle) -> None:
    require(handle)
    put(handle, system.register(Event(system.context(), False, SharedEvent.open(bytes(ipc_handle)))))


def _work_of_event(system: System, handle: int, call_name: str) -> list[Task]:
    """Return the tasks that a wait for an event covers. Raises StatusError if a capture forbids the wait."""
    event = system.find(handle, Event)
    if event.captured and event.captured[0].is_active:
        reason = f"{call_name} is not permitted on an event that was recorded in a capture"
        invalidate_and_raise([event.captured[0]], raw.CUDA_ERROR_CAPTURED_EVENT, reason)
    system.capture_modes.check_unsafe_call(call_name)
    return event.tasks()


def _join_capture(stream: Stream, capture: Capture, nodes: list[Node]) -> None:
    """Make a stream wait for an event of a capture, which makes the stream a part of that capture."""
    capture.require_valid()
    if stream.is_default:
        reason = "the default stream cannot wait for an event that was recorded in a capture"
        invalidate_and_raise([capture], raw.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, reason)
    if stream.capture and stream.capture is not capture:
        reason = "a capturing stream cannot wait for an event of another capture"
        invalidate_and_raise([capture, stream.capture], raw.CUDA_ERROR_STREAM_CAPTURE_MERGE, reason)
    capture.join(stream, nodes)
