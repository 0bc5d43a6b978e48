"""How debug mode steps in front of a driver function."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

# It takes the monitor, the real function and the C arguments as plain values. It returns a status, or
# raises CudaError for one.
Interceptor: TypeAlias = Callable[..., int]
Real: TypeAlias = Callable[..., int]

INTERCEPTORS: dict[str, Interceptor] = {}


def intercepts(*names: str) -> Callable[[Interceptor], Interceptor]:
    def register(function: Interceptor) -> Interceptor:
        INTERCEPTORS.update(dict.fromkeys(names, function))
        return function

    return register
