"""How a function of the C API is declared here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from rawcuda import raw
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System

# It takes the system and the C arguments. It raises StatusError, or may return a status that is no failure.
Call: TypeAlias = Callable[..., int | None]
Out: TypeAlias = Any  # a ctypes pointer

IMPLEMENTED: dict[str, Call] = {}


def call(
    works: Literal["always", "after a fault", "while healthy"] = "while healthy",
) -> Callable[[Call], Call]:
    """Implement the declaration that has the function's name."""

    def register(function: Call) -> Call:
        def gated(system: System, *arguments: Any) -> int | None:
            require(system.process or works == "always", status=raw.CUDA_ERROR_NOT_INITIALIZED)
            if works == "while healthy":
                system.worker.check()
            return function(system, *arguments)

        IMPLEMENTED[function.__name__] = gated
        return function

    return register


def unsupported(name: str) -> Call:
    def refuse(*_arguments: Any) -> None:
        raise StatusError(raw.CUDA_ERROR_NOT_SUPPORTED, f"the CPU driver does not implement {name}")

    return refuse


def put(pointer: Out, value: object) -> None:
    require(pointer, "an output is NULL")
    pointer[0] = value


def put_if_asked(pointer: Out, value: object) -> None:
    if pointer:
        pointer[0] = value
