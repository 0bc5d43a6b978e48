"""Converts one Python or NumPy number to the bytes of a dtype. A number that does not fit is refused."""

from __future__ import annotations

import ctypes
import math
import operator
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from rawcuda.core.types.dtypes import DType, dtype_name, is_floating, ml_dtype, narrow_float_name
from rawcuda.errors import ArgumentError
from rawcuda.text import describe, show_number

FLOAT_CODES = {2: "e", 4: "f", 8: "d"}  # These are `struct` formats, by size.
INTEGERS = (int, np.integer, np.bool_)


class ConversionError(ArgumentError):
    """A value that does not fit. The message lacks its subject, as in "takes 0 to 255, got 300"."""


@contextmanager
def error_prefix(subject: object) -> Iterator[None]:
    """Turn a ConversionError from the block into an ArgumentError whose message begins with `subject`."""
    try:
        yield
    except ConversionError as error:
        raise ArgumentError(f"{subject} {error}") from None


def unwrapped(value: object) -> Any:
    """Return the number inside a ctypes scalar or a 0-d array. Any other value is returned as it is."""
    if isinstance(value, ctypes._SimpleCData) and not isinstance(value, ctypes.c_char_p | ctypes.c_wchar_p):
        return 0 if value.value is None else value.value
    if type(value).__name__ == "CUdeviceptr":  # This is cuda-python's class.
        return int(value)  # type: ignore[call-overload]
    if (
        type(value) is np.ndarray
        and not value.shape
        and (value.dtype.kind in "biu" or is_floating(value.dtype))
    ):
        return value[()]
    return value


def as_integer(value: Any) -> int | None:
    """Return an option as an int, or None if it is not one. Arrays have `__index__`, but most refuse it."""
    try:
        return operator.index(value)
    except (RuntimeError, TypeError):  # PyTorch raises the first for a tensor that has no data.
        return None


def checked_integers(name: str, values: Any) -> tuple[int, ...]:
    """Return one integer, or a sequence of them, as a tuple of ints. `name` starts the error's message."""
    numbers = tuple(map(as_integer, values if np.iterable(values) else [values]))
    if None in numbers:
        raise ArgumentError(f"{name} is an integer or a sequence of them, got {values!r:.60}")
    return cast("tuple[int, ...]", numbers)


def as_real(value: object) -> Any:
    """Return `value` as something that `float` takes, or None if it is not a real number."""
    if isinstance(value, (*INTEGERS, float, np.floating)):
        return value
    if isinstance(value, np.generic) and (name := narrow_float_name(value.dtype)):
        return float(np.frombuffer(value.tobytes(), ml_dtype(name))[0])
    return None


def integer_range(nbytes: int, *, signed: bool | None) -> range:
    """Return the values of an integer type. If `signed` is None, the sign is unknown and either will do."""
    span = 1 << 8 * nbytes
    return range(0 if signed is False else -span // 2, span // 2 if signed else span)


def integer_bytes(value: Any, nbytes: int, allowed: range) -> bytes:
    """Return an integer in two's complement. Raises ConversionError unless it is in the allowed range."""
    if not isinstance(value, INTEGERS):
        raise ConversionError(f"takes an integer, got {describe(value)}")
    if (integer := int(value)) not in allowed:
        raise ConversionError(f"takes {allowed.start} to {allowed.stop - 1}, got {show_number(integer)}")
    return (integer % (1 << 8 * nbytes)).to_bytes(nbytes, "little")


def number_bytes(value: Any, dtype: DType, *, either_sign: bool = False) -> bytes:
    """Return a number as the bytes of a numeric dtype, rounding a real number to the nearest.

    Raises ConversionError if it is the wrong kind of number, or is out of range.
    """
    size = dtype.itemsize
    if dtype.kind in "iub":
        allowed = integer_range(size, signed=None if either_sign else dtype.kind == "i")
        return integer_bytes(value, size, range(2) if dtype.kind == "b" else allowed)
    real = as_real(value)
    if dtype.kind == "c" and (real is not None or isinstance(value, complex | np.complexfloating)):
        part, number = np.dtype(f"f{size // 2}"), value if real is None else real
        return number_bytes(number.real, part) + number_bytes(number.imag, part)
    narrow = narrow_float_name(dtype)
    if real is None or not (narrow or dtype.kind == "f"):
        raise ConversionError(f"takes {dtype_name(dtype)}, got {describe(value)}")
    try:
        if narrow:
            return _narrow_float_bytes(float(real), narrow)
        if size not in FLOAT_CODES:  # This is the host's long double.
            return np.array(real, dtype).tobytes()
        return struct.pack("<" + FLOAT_CODES[size], float(real))
    except OverflowError:
        raise ConversionError(f"takes {dtype_name(dtype)}, which {show_number(value)} overflows") from None


def _narrow_float_bytes(value: float, name: str) -> bytes:
    """Round to a narrow float. ml_dtypes turns what does not fit into infinity, NaN or the largest value."""
    import ml_dtypes

    with np.errstate(all="ignore"):
        rounded = np.array(value).astype(ml_dtype(name))
        result, limits = float(rounded), ml_dtypes.finfo(rounded.dtype)  # type: ignore[no-untyped-call]
    if math.isfinite(value):
        if abs(value) > float(limits.max) * (1 + float(limits.eps) / 2) or math.isinf(result):
            raise OverflowError
        is_representable = not math.isnan(result)
    else:
        is_representable = result == value or (math.isnan(result) and math.isnan(value))
    if not is_representable:
        raise ConversionError(f"takes {name}, which cannot represent {value}")
    return rounded.tobytes()
