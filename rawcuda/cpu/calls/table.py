"""The table of the driver functions that are implemented, and the checks that all of them share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from rawcuda import raw
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System

# A call takes the system and the C arguments. It fails by raising StatusError. It returns None for
# CUDA_SUCCESS, or a status that should not be logged, such as CUDA_ERROR_NOT_READY.
Call: TypeAlias = Callable[..., int | None]
Out: TypeAlias = Any  # This is a ctypes pointer.
Availability: TypeAlias = Literal["always", "after a fault", "while healthy"]

IMPLEMENTED: dict[str, Call] = {}

# Unless the capture mode allows them, these calls fail during a capture and invalidate it. The calls that
# wait for an event, or that allocate or free in stream order, are unsafe too. They check that themselves,
# because it depends on their arguments.
_UNSAFE_DURING_CAPTURE = {
    "cuArray3DCreate",
    "cuCtxSetLimit",
    "cuGraphExecDestroy",
    "cuGraphInstantiate",
    "cuMemAdvise_v8000",
    "cuMemAlloc",
    "cuMemAllocHost",
    "cuMemAllocManaged",
    "cuMemAllocPitch",
    "cuMemFree",
    "cuMemFreeHost",
    "cuMemHostAlloc",
    "cuMemHostRegister",
    "cuMemHostUnregister",
    "cuMemPoolCreate",
    "cuMemPoolDestroy",
    "cuMemPoolTrimTo",
    "cuModuleUnload",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuSurfObjectCreate",
    "cuTexObjectCreate",
}


def call(works: Availability = "while healthy") -> Callable[[Call], Call]:
    """Return a decorator that registers a function as the driver function of the same name.

    `works` says when the function is available: "always", even before cuInit; "after a fault" of a kernel
    too; or only "while healthy".
    """

    def register(function: Call) -> Call:
        IMPLEMENTED[function.__name__] = with_checks(function, works)
        return function

    return register


def with_checks(function: Call, works: Availability = "while healthy") -> Call:
    """Wrap a function so that it first checks for cuInit, for an earlier fault, and for captures."""
    is_unsafe = function.__name__ in _UNSAFE_DURING_CAPTURE

    def checked(system: System, *arguments: Any) -> int | None:
        require(system.initialized_pid or works == "always", status=raw.CUDA_ERROR_NOT_INITIALIZED)
        if works == "while healthy":
            system.worker.raise_if_faulted()
        if is_unsafe:
            system.capture_modes.check_unsafe_call(function.__name__)
        return function(system, *arguments)

    return checked


def unsupported(name: str) -> Call:
    """Return a call that fails with CUDA_ERROR_NOT_SUPPORTED, and names the function that was asked for."""

    def refuse(*_arguments: Any) -> None:
        raise StatusError(raw.CUDA_ERROR_NOT_SUPPORTED, f"the CPU driver does not implement {name}")

    return refuse


def put(pointer: Out, value: object) -> None:
    """Store a result through an output pointer that must not be NULL."""
    require(pointer, "an output pointer is NULL")
    pointer[0] = value


def put_if_asked(pointer: Out, value: object) -> None:
    """Store a result through an output pointer that may be NULL."""
    if pointer:
        pointer[0] = value
