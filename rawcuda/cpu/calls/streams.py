"""The cuStream functions, apart from those in `captures.py` and `events.py`."""

from __future__ import annotations

from rawcuda import raw
from rawcuda.cpu.calls.contexts import PRIORITIES
from rawcuda.cpu.calls.table import Out, call, put
from rawcuda.cpu.context import Stream
from rawcuda.cpu.status import require
from rawcuda.cpu.system import System
from rawcuda.cpu.work import Task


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
    return system.worker.query(_work_of_stream(system, handle))


@call()
def cuStreamSynchronize(system: System, handle: int) -> None:
    system.worker.wait(_work_of_stream(system, handle))


@call()
def cuLaunchHostFunc(system: System, handle: int, function: int, data: int) -> None:
    require(function)
    system.stream(handle).enqueue_action(lambda: raw.CUhostFn(function)(data), raw.CU_GRAPH_NODE_TYPE_HOST)


def _work_of_stream(system: System, handle: int) -> list[Task]:
    """Return the tasks that a wait for a stream covers. The default stream covers blocking streams too."""
    stream = system.stream(handle)
    stream.require_not_capturing()
    return stream.predecessors() if stream.is_default else stream.last_task()
