"""The functions that create and destroy contexts, make them current, and change their settings."""

from __future__ import annotations

from rawcuda import raw
from rawcuda.cpu.calls.table import Out, call, put, put_if_asked
from rawcuda.cpu.context import Context, invalidate_and_raise
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System

PRIORITIES = range(-5, 1)
# A limit cannot change once a kernel that makes one of these system calls has been launched.
_LIMIT_SYSCALLS = {
    raw.CU_LIMIT_MALLOC_HEAP_SIZE: {"malloc", "free"},
    raw.CU_LIMIT_PRINTF_FIFO_SIZE: {"vprintf"},
}


@call("after a fault")
def cuDevicePrimaryCtxRetain(system: System, context: Out, device: int) -> None:
    handle = system.primary_handles[system.device(device)]
    if not _active_primary(system, device):
        system.worker.raise_if_faulted()
        system.create_context(device, system.primary_flags[device], handle)
    put(context, handle)
    system.retain_counts[device] += 1


@call("after a fault")
def cuDevicePrimaryCtxRelease(system: System, device: int) -> None:
    require(
        system.retain_counts[system.device(device)],
        "the primary context is not retained",
        raw.CUDA_ERROR_INVALID_CONTEXT,
    )
    system.retain_counts[device] -= 1
    if not system.retain_counts[device]:
        cuDevicePrimaryCtxReset(system, device)


@call("after a fault")
def cuDevicePrimaryCtxReset(system: System, device: int) -> None:
    if context := _active_primary(system, device):
        system.destroy_context(context)


@call("after a fault")
def cuDevicePrimaryCtxGetState(system: System, device: int, flags: Out, active: Out) -> None:
    put(active, _active_primary(system, device) is not None)
    put(flags, system.primary_flags[device])


@call()
def cuDevicePrimaryCtxSetFlags(system: System, device: int, flags: int) -> None:
    system.primary_flags[system.device(device)] = _checked_flags(flags)
    if context := _active_primary(system, device):
        context.flags = flags


@call()
def cuCtxCreate_v3020(system: System, context: Out, flags: int, device: int) -> None:
    require(context, "the output pointer is NULL")
    created = system.create_context(system.device(device), _checked_flags(flags))
    put(context, created.handle)
    system.thread.stack.append(created.handle)


@call()
def cuCtxCreate_v11040(
    system: System, context: Out, _affinities: Out, count: int, flags: int, device: int
) -> None:
    require(
        not count,
        "the CPU driver supports neither execution affinity nor graphics contexts",
        raw.CUDA_ERROR_NOT_SUPPORTED,
    )
    cuCtxCreate_v3020(system, context, flags, device)


@call()
def cuCtxCreate(system: System, context: Out, options: Out, flags: int, device: int) -> None:
    has_options = options and (options[0].numExecAffinityParams or options[0].cigParams)
    cuCtxCreate_v11040(system, context, None, bool(has_options), flags, device)


@call("after a fault")
def cuCtxDestroy(system: System, handle: int) -> None:
    require(handle)
    require(
        handle not in system.primary_handles,
        "a primary context cannot be destroyed; call cuDevicePrimaryCtxRelease",
        raw.CUDA_ERROR_INVALID_CONTEXT,
    )
    system.destroy_context(system.context(handle))
    if system.thread.stack[-1:] == [handle]:
        system.thread.stack.pop()


@call("after a fault")
def cuCtxPushCurrent(system: System, handle: int) -> None:
    require(handle, "the context is NULL")
    require(isinstance(system.objects.get(handle), Context), status=raw.CUDA_ERROR_INVALID_CONTEXT)
    system.thread.stack.append(handle)


@call("after a fault")
def cuCtxPopCurrent(system: System, context: Out) -> None:
    require(system.thread.stack, "no context is current", raw.CUDA_ERROR_INVALID_CONTEXT)
    put_if_asked(context, system.thread.stack.pop())


@call("after a fault")
def cuCtxSetCurrent(system: System, handle: int) -> None:
    require(
        not handle or isinstance(system.objects.get(handle), Context), status=raw.CUDA_ERROR_INVALID_CONTEXT
    )
    system.thread.stack[-1:] = [handle] if handle else []


@call("after a fault")
def cuCtxGetCurrent(system: System, context: Out) -> None:
    put(context, (system.thread.stack or [0])[-1])


@call("after a fault")
def cuCtxGetDevice(system: System, device: Out) -> None:
    put(device, system.context().device)


@call("after a fault")
def cuCtxGetId(system: System, handle: int, context_id: Out) -> None:
    if not handle:
        system.worker.raise_if_faulted()
    put(context_id, system.context(handle).id)


@call()
def cuCtxGetFlags(system: System, flags: Out) -> None:
    put(flags, system.context().flags)


@call()
def cuCtxSynchronize(system: System) -> None:
    cuCtxSynchronize_v2(system, 0)


@call()
def cuCtxSynchronize_v2(system: System, handle: int) -> None:
    context = system.context(handle)
    if context.capturing_streams:
        reason = "cuCtxSynchronize is not permitted while a stream of the context is capturing"
        invalidate_and_raise(
            context.capturing_streams.values(), raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, reason
        )
    context.wait_for_all_streams()


def wait_for_all_streams(system: System) -> None:
    """Do what cuCtxSynchronize does, but leave captures alone."""
    system.context().wait_for_all_streams()


@call()
def cuCtxGetLimit(system: System, value: Out, limit: int) -> None:
    put(value, system.context().limits[_checked_limit(system, limit)])


@call()
def cuCtxSetLimit(system: System, limit: int, value: int) -> None:
    context = system.context()
    require(
        not context.syscalls_used & _LIMIT_SYSCALLS.get(limit, set()),
        "the limit cannot change, because a kernel has used it already",
    )
    require(value <= system.memory_bytes, status=raw.CUDA_ERROR_OUT_OF_MEMORY)
    context.limits[_checked_limit(system, limit)] = value


@call()
def cuCtxGetStreamPriorityRange(system: System, least: Out, greatest: Out) -> None:
    system.context()
    put_if_asked(least, PRIORITIES[-1])
    put_if_asked(greatest, PRIORITIES[0])


@call()
def cuCtxEnablePeerAccess(system: System, peer: int, flags: int) -> None:
    require(not flags, "the flags must be 0")
    context, device = system.context(), system.context(peer).device
    require(
        device != context.device,
        "both contexts are on the same device",
        raw.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
    )
    require(device not in context.reachable_devices, status=raw.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
    context.reachable_devices.add(device)


@call()
def cuCtxDisablePeerAccess(system: System, peer: int) -> None:
    context, device = system.context(), system.context(peer).device
    require(
        device in context.reachable_devices - {context.device}, status=raw.CUDA_ERROR_PEER_ACCESS_NOT_ENABLED
    )
    context.reachable_devices.remove(device)


def _active_primary(system: System, device: int) -> Context | None:
    context = system.objects.get(system.primary_handles[system.device(device)])
    return context if isinstance(context, Context) and not context.is_destroyed else None


def _checked_flags(flags: int) -> int:
    require(not flags & ~raw.CU_CTX_FLAGS_MASK, f"{flags:#x} has unknown flags")
    return flags


def _checked_limit(system: System, limit: int) -> int:
    require(limit in range(raw.CU_LIMIT_MAX), f"there is no context limit {limit}")
    if limit not in system.context().limits:
        raise StatusError(raw.CUDA_ERROR_UNSUPPORTED_LIMIT)
    return limit
