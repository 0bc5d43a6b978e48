"""Streams and events."""

from __future__ import annotations

from dataclasses import dataclass

from rawcuda import raw
from rawcuda.cpu.calls.contexts import PRIORITIES
from rawcuda.cpu.calls.table import IMPLEMENTED, Out, call, put
from rawcuda.cpu.status import require
from rawcuda.cpu.system import Context, System
from rawcuda.cpu.work import Capture, Stream, Task


@dataclass
class Event:
    context: Context
    is_timed: bool
    recorded: Task | None = None
    captured: tuple[Capture, Stream] | None = None

    def goals(self) -> list[Task]:
        return [self.recorded] if self.recorded else []


@call()
def cuStreamCreateWithPriority(system: System, handle: Out, flags: int, priority: int) -> None:
    context = system.context()
    require(handle and flags in (raw.CU_STREAM_DEFAULT, raw.CU_STREAM_NON_BLOCKING))
    stream = Stream(
        context, is_blocking=not flags, priority=min(max(priority, PRIORITIES[0]), PRIORITIES[-1])
    )
    context.streams = [*(other for other in context.streams if other.queue or not other.is_destroyed), stream]
    put(handle, system.register(stream))


@call()
def cuStreamCreate(system: System, handle: Out, flags: int) -> None:
    cuStreamCreateWithPriority(system, handle, flags, 0)


@call()
def cuStreamDestroy(system: System, handle: int) -> None:
    system.find(handle, Stream).is_destroyed = True
    del system.objects[handle]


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
    return _poll(system, _own_work(system, handle))


@call()
def cuStreamSynchronize(system: System, handle: int) -> None:
    system.worker.wait(_own_work(system, handle))


@call()
def cuStreamWaitEvent(system: System, handle: int, event: int, flags: int) -> None:
    require(not flags, "the flags must be 0")
    stream, awaited = system.stream(handle), system.find(event, Event)
    if awaited.captured and awaited.captured[0].origin.capture:
        stream.capture = capture = awaited.captured[0]
        capture.unjoined = capture.unjoined - {awaited.captured[1]} | {stream}
    else:
        require(
            not stream.capture,
            "a capture cannot wait for other work",
            raw.CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
        )
        system.worker.submit(stream, after=awaited.recorded)


@call()
def cuLaunchHostFunc(system: System, handle: int, function: int, data: int) -> None:
    require(function)
    system.worker.submit_action(system.stream(handle), lambda: raw.CUhostFn(function)(data))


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
    system.find(handle, Event)
    del system.objects[handle]


@call()
def cuEventRecord(system: System, handle: int, stream_handle: int) -> None:
    event, stream = system.find(handle, Event), system.stream(stream_handle)
    require(
        event.context is stream.context, "they belong to different contexts", raw.CUDA_ERROR_INVALID_HANDLE
    )
    event.captured = (stream.capture, stream) if stream.capture else None
    event.recorded = None if stream.capture else system.worker.submit(stream)


@call()
def cuEventQuery(system: System, handle: int) -> int:
    return _poll(system, system.find(handle, Event).goals())


@call()
def cuEventSynchronize(system: System, handle: int) -> None:
    system.worker.wait(system.find(handle, Event).goals())


@call()
def cuEventElapsedTime(system: System, milliseconds: Out, *handles: int) -> None:
    events = [system.find(handle, Event) for handle in handles]
    is_timed = all(event.recorded and event.is_timed for event in events)
    require(is_timed, "both must have been recorded, with timing", raw.CUDA_ERROR_INVALID_HANDLE)
    start, end = (task for event in events for task in event.goals())
    require(start.is_done and end.is_done, status=raw.CUDA_ERROR_NOT_READY)
    put(milliseconds, (end.finished_at - start.finished_at) * 1e3)


IMPLEMENTED["cuEventElapsedTime_v2000"] = IMPLEMENTED["cuEventElapsedTime"]


def _own_work(system: System, handle: int) -> list[Task]:
    """What waiting for a stream means. The default stream stands for the blocking ones too."""
    stream = system.stream(handle)
    stream.refuse_if_captured()
    return stream.tails() if stream is stream.context.default_stream else list(stream.queue)[-1:]


def _poll(system: System, goals: list[Task]) -> int:
    return raw.CUDA_SUCCESS if system.worker.poll(goals) else raw.CUDA_ERROR_NOT_READY
