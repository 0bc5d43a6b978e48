"""The table that says which interceptor stands in front of which driver function."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from rawcuda import raw
from rawcuda.debug.mode.monitor import capture_mode
from rawcuda.raw.declare import Declaration

# An interceptor takes the `Monitor`, the `Real` function, and the C arguments as plain values. It returns a
# status, or raises CudaError for one. It runs in relaxed capture mode.
Interceptor: TypeAlias = Callable[..., int]

_INTERCEPTORS: dict[str, Interceptor] = {}


class Real:
    """The driver function that the program called.

    It runs in the program's own capture mode, so a call that is forbidden during a capture still fails.
    """

    def __init__(self, cu: raw.Api, declaration: Declaration, callers_mode: int) -> None:
        self.cu, self.declaration, self.name, self.callers_mode = (
            cu,
            declaration,
            declaration.name,
            callers_mode,
        )

    def __call__(self, *arguments: Any) -> int:
        function: Callable[..., int] = getattr(self.cu.unchecked, self.name)
        # The capture mode has no effect on a launch, and a launch should cost little.
        is_launch = self.name.startswith("cuLaunch")
        return function(*arguments) if is_launch else self._as_caller(function, *arguments)

    def refusal_in_capture(self) -> int:
        """Fail as the function would if a capture forbids it, for an interceptor that does not call it.

        This makes a harmless call that is forbidden in the same cases, and returns its status.
        """
        cu, stream = self.cu.unchecked, raw.CUstream()
        if self._is_relaxed or cu.cuStreamCreate(stream, raw.CU_STREAM_NON_BLOCKING):
            return raw.CUDA_SUCCESS
        try:
            status = self._as_caller(cu.cuStreamQuery, stream)
        finally:
            cu.cuStreamDestroy(stream)
        return status if status == raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED else raw.CUDA_SUCCESS

    @property
    def _is_relaxed(self) -> bool:
        return self.callers_mode == raw.CU_STREAM_CAPTURE_MODE_RELAXED

    def _as_caller(self, function: Callable[..., int], *arguments: Any) -> int:
        if self._is_relaxed:
            return function(*arguments)
        with capture_mode(self.cu, self.callers_mode):
            return function(*arguments)


def intercepts(*names: str) -> Callable[[Interceptor], Interceptor]:
    """Register an interceptor for some driver functions. A name may have a `*`, but an exact name wins."""

    def register(function: Interceptor) -> Interceptor:
        _INTERCEPTORS.update(dict.fromkeys(names, function))
        return function

    return register


def interceptor_for(declaration: Declaration) -> Interceptor | None:
    matches = (
        found for name, found in _INTERCEPTORS.items() if "*" in name and fnmatchcase(declaration.name, name)
    )
    return _INTERCEPTORS.get(declaration.name) or next(matches, None)
