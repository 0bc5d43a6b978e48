"""For drivers written in Python: the arguments that ctypes would take, as plain values."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from rawcuda.raw.declare import Declaration
from rawcuda.raw.generated.functions import Functions

_READY = type(ctypes.byref(ctypes.c_int()))


@cache
def declarations() -> dict[tuple[str, int], Declaration]:
    """By the symbol and version that `Driver.resolve` is given."""
    return {(d.symbol, d.version): d for d in vars(Functions).values() if isinstance(d, Declaration)}


def reader(declaration: Declaration, *, is_bare: bool = False) -> Callable[[Sequence[Any]], list[Any]]:
    """A `T*` comes out as a ctypes pointer, any other pointer as an address. It fails as ctypes would."""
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
            except TypeError as error:
                raise ctypes.ArgumentError(f"argument {number}: TypeError: {error}") from None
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
        if is_bare and isinstance(value, _READY):  # a 64-bit number, passed as if it were a pointer
            return ctypes.cast(value, ctypes.c_void_p).value or 0
        value = getattr(value, "_as_parameter_", value)
        return (value if isinstance(value, argtype) else argtype(value)).value

    return convert
