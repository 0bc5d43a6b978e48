"""The cuStream and cuEvent functions. Those that begin and end captures are in `graphs.py`."""

from __future__ import annotations

from dataclasses import dataclass

from rawcuda import raw
from rawcuda.cpu.calls.contexts import PRIORITIES
from rawcuda.cpu.calls.table import IMPLEMENTED, Out, call, put
from rawcuda.cpu.context import Capture, Context, Stream, invalidate_and_raise
from rawcuda.cpu.status import require
from rawcuda.cpu.system import System
from rawcuda.cpu.work import Task


@dataclass
class Event:
    """What a CUevent handle refers to. Recording it sets `task` or, on a capturing stream, `captured`."""

    context: Context
    is_timed: bool
    task: Task | None = None
    captured: tuple[Capture, Stream] | None = None

    def tasks(self) -> list[Task]:
        return [self.task] if self.task else []


@call()
def cuStreamCreateWithPriority(system: System, handle: Out, flags: int, priority: int) -> None:
    context = system.context()
    require(handle and flags in (raw.CU_STREAM_DEFAULT, raw.CU_STREAM_NON_BLOCKING))
    stream = Stream(
        context, is_blocking=not flags, priority=min(max(priority, PRIORITIES[0]), PRIORITIES[-1])
    )
    put(handle, system.register(stream))


@call()
def cuStreamCreate(system: System, handle: Out, flags: int) -> None:
    cuStreamCreateWithPriority(system, handle, flags, 0)


@call()
def cuStreamDestroy(system: System, handle: int) -> None:
    stream = system.unregister(handle, Stream)
    if stream.capture and stream.capture.origin is stream:  # Nothing could end this capture later.
        system.capture_modes.end(stream.capture)


@call()
def cuStreamGetFlags(system: System, handle: int, flags: Out) -> None:
    put(flags, raw.CU_STREAM_DEFAULT if system.stream(handle).is_blocking else raw.CU_STREAM_NON_BLOCKING)


@call()
def cuStreamGetPriority(system: System, handle: int, priority: Out) -> None:
    put(priority, system.stream(handle).priority)


@call()
def cuStreamGetCtx(system: System, handle: int, context: Out) -> None:
    put(context, system.stream(handle).context.handle)


@call()
def cuStreamQuery(system: System, handle: int) -> int:
    return _poll(system, _work_of_stream(system, handle))


@call()
def cuStreamSynchronize(system: System, handle: int) -> None:
    system.worker.wait(_work_of_stream(system, handle))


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
def cuLaunchHostFunc(system: System, handle: int, function: int, data: int) -> None:
    require(function)
    system.stream(handle).enqueue_action(lambda: raw.CUhostFn(function)(data))


@call()
def cuEventCreate(system: System, handle: Out, flags: int) -> None:
    context = system.context()
    require(handle and flags < 8)
    require(
        flags < raw.CU_EVENT_INTERPROCESS, "the CPU driver has no IPC events", raw.CUDA_ERROR_NOT_SUPPORTED
    )
    put(handle, system.register(Event(context, not flags & raw.CU_EVENT_DISABLE_TIMING)))


@call()
def cuEventDestroy(system: System, handle: int) -> None:
    system.unregister(handle, Event)


@call()
def cuEventRecord(system: System, handle: int, stream_handle: int) -> None:
    event, stream = system.find(handle, Event), system.stream(stream_handle)
    require(
        event.context is stream.context,
        "the event and the stream belong to different contexts",
        raw.CUDA_ERROR_INVALID_HANDLE,
    )
    if stream.capture:
        stream.capture.require_valid()
        event.task, event.captured = None, (stream.capture, stream)
    else:
        event.task, event.captured = stream.submit(), None


@call()
def cuEventQuery(system: System, handle: int) -> int:
    return _poll(system, _work_of_event(system, handle, "cuEventQuery"))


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


def _work_of_stream(system: System, handle: int) -> list[Task]:
    """Return the tasks that a wait for a stream covers. The default stream covers blocking streams too."""
    stream = system.stream(handle)
    stream.require_not_capturing()
    return stream.predecessors() if stream.is_default else stream.last_task()


def _work_of_event(system: System, handle: int, call_name: str) -> list[Task]:
    """Return the tasks that a wait for an event covers. Raises StatusError if a capture forbids the wait."""
    event = system.find(handle, Event)
    if event.captured and event.captured[0].is_active:
        reason = f"{call_name} is not permitted on an event that was recorded in a capture"
        invalidate_and_raise([event.captured[0]], raw.CUDA_ERROR_CAPTURED_EVENT, reason)
    system.capture_modes.check_unsafe_call(call_name)
    return event.tasks()


def _join_capture(stream: Stream, capture: Capture, recorded_on: Stream) -> None:
    """Make a stream wait for an event of a capture, which makes the stream a part of that capture."""
    capture.require_valid()
    if stream.is_default:
        reason = "the default stream cannot wait for an event that was recorded in a capture"
        invalidate_and_raise([capture], raw.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, reason)
    if stream.capture and stream.capture is not capture:
        reason = "a capturing stream cannot wait for an event of another capture"
        invalidate_and_raise([capture, stream.capture], raw.CUDA_ERROR_STREAM_CAPTURE_MERGE, reason)
    capture.unjoined.discard(recorded_on)
    capture.add_stream(stream)


def _poll(system: System, tasks: list[Task]) -> int:
    return raw.CUDA_SUCCESS if system.worker.poll(tasks) else raw.CUDA_ERROR_NOT_READY
