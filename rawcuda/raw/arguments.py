"""Converts the arguments of a driver call to plain values, for drivers that are written in Python.

Such a driver is called with whatever ctypes would accept, but no C call takes place to convert it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from rawcuda.raw.declare import Declaration
from rawcuda.raw.generated.functions import Functions

# This is the type of what `byref` and `from_param` return. ctypes has no public name for it.
_CARG_OBJECT = type(ctypes.byref(ctypes.c_int()))


@cache
def declarations() -> dict[tuple[str, int], Declaration]:
    """Return every function's declaration, keyed by the symbol and version that `Driver.resolve` takes."""
    return {(d.symbol, d.version): d for d in vars(Functions).values() if isinstance(d, Declaration)}


def reader(declaration: Declaration, *, is_bare: bool = False) -> Callable[[Sequence[Any]], list[Any]]:
    """Return a function that converts the arguments of one call to plain values.

    A typed pointer becomes a ctypes pointer, and any other pointer or handle becomes an integer. A bad
    argument raises what ctypes would raise. `is_bare` is for a function that was resolved without `argtypes`.
    """
    converters = [_converter(argtype, is_bare) for argtype in declaration.argtypes]

    def read(arguments: Sequence[Any]) -> list[Any]:
        if len(arguments) < len(converters):
            raise TypeError(
                f"this function takes at least {len(converters)} arguments ({len(arguments)} given)"
            )
        values = []
        for number, (convert, argument) in enumerate(zip(converters, arguments, strict=False), 1):
            try:
                values.append(convert(argument))
            except Exception as error:
                raise ctypes.ArgumentError(f"argument {number}: {type(error).__name__}: {error}") from None
        return values

    return read


def _converter(argtype: Any, is_bare: bool) -> Callable[[Any], Any]:
    if issubclass(argtype, ctypes._Pointer):
        return lambda value: ctypes.cast(value if is_bare else argtype.from_param(value), argtype)

    def convert(value: Any) -> Any:
        if not is_bare:
            argtype.from_param(value)
        if issubclass(argtype, ctypes.c_void_p | ctypes.c_char_p | ctypes._CFuncPtr):  # type: ignore[attr-defined]
            return ctypes.cast(value, ctypes.c_void_p).value or 0
        if issubclass(argtype, ctypes.Structure):
            return value
        if is_bare and isinstance(value, _CARG_OBJECT):
            # Without `argtypes`, the caller passes a 64-bit integer as if it were a pointer.
            return ctypes.cast(value, ctypes.c_void_p).value or 0
        value = getattr(value, "_as_parameter_", value)
        return (value if isinstance(value, argtype) else argtype(value)).value

    return convert
