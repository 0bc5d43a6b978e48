"""Host values on their way to the device. Nothing is guessed, and nothing is cut to fit.

A refusal here is the second half of a sentence, such as "takes 0 to 255, got 300". Callers supply
the first half with `blame`.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rawcuda.errors import ArgumentError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

DL_CPU, DL_CUDA, DL_PINNED, DL_MANAGED = 1, 2, 3, 13  # DLPack's kinds of device

FLOAT_CODES = {2: "e", 4: "f", 8: "d"}
INTEGERS = (int, np.integer, np.bool_)
REALS = (*INTEGERS, float, np.floating)

_RAGGED = "takes rows of one length, got ragged ones"
_HAS_BYTES = (bytes, bytearray, memoryview, ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._SimpleCData)

# PTX types that say more than a size. An integer's sign is not to be trusted: `int` is .u32.
PTX_NUMBERS: dict[str, np.dtype[Any]] = {
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}


class MisfitError(ArgumentError):
    pass


@contextmanager
def blame(subject: object) -> Iterator[None]:
    try:
        yield
    except MisfitError as error:
        raise ArgumentError(f"{subject} {error}") from None


def device_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """A dtype that a device can hold, in native byte order."""
    if dtype is None:
        raise ArgumentError("a dtype is needed, such as np.float32")
    if declared := getattr(dtype, "_as_dtype", None):  # a struct class of a higher layer
        dtype = declared()
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{dtype!r} is not a dtype: {error}") from None
    if found.hasobject or not found.itemsize:
        raise ArgumentError(f"dtype {found} has no bytes of its own, so it cannot go to a device")
    return found if found.isnative and not found.shape else found.newbyteorder("=")


def dtype_to_text(dtype: np.dtype[Any]) -> str:
    """As a .npy header has it: `<f4`, or for records the text of a list."""
    try:
        described = np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(dtype))
        text = described if isinstance(described, str) else ascii(described)
        if dtype_from_text(text) == dtype:
            return text
    except ValueError:  # fields that overlap or are out of order
        pass
    raise ArgumentError(f"dtype {dtype} cannot be described to another process; use a view as plain numbers")


def dtype_from_text(text: str) -> np.dtype[Any]:
    import ast

    described: Any = ast.literal_eval(text) if text.startswith("[") else text
    return device_dtype(np.lib.format.descr_to_dtype(described))


def is_untyped(value: object) -> bool:
    """Whether this is a Python number or sequence, which says nothing of its C type."""
    return isinstance(value, int | float | complex | list | tuple | range) and not isinstance(
        value, np.generic
    )


def is_foreign(value: Any) -> bool:
    """Whether this is another library's array in device or managed memory."""
    kind = type(value)
    if kind is np.ndarray or hasattr(kind, "_is_ours"):
        return False
    if hasattr(kind, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in (DL_CUDA, DL_MANAGED)
    return hasattr(value, "__cuda_array_interface__")


def unwrapped(value: object) -> Any:
    """The number inside a ctypes scalar or a 0-d array; any other value as it is."""
    if isinstance(value, ctypes._SimpleCData) and not isinstance(value, ctypes.c_char_p | ctypes.c_wchar_p):
        return 0 if value.value is None else value.value
    if type(value).__name__ == "CUdeviceptr":  # cuda-python's
        return int(value)  # type: ignore[call-overload]
    is_one_number = type(value) is np.ndarray and not value.shape and value.dtype.kind in "biufc"
    return np.asarray(value)[()] if is_one_number else value


def plain_bytes(value: object) -> bytes | None:
    """The content of bytes, or of a ctypes value that is no host pointer."""
    if isinstance(value, ctypes.c_char_p | ctypes.c_wchar_p | np.generic):
        return None
    return bytes(value) if isinstance(value, _HAS_BYTES) else None


def typed_array(value: object) -> Array:
    """A value that brings its own type, as an array in native byte order."""
    if is_untyped(value):
        example = "np.array(..., np.float32)" if np.iterable(value) else "np.int32(...) or np.float32(...)"
        raise MisfitError(f"cannot tell which C type {kind_of(value)} stands for; say it, as in {example}")
    if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):
        raise MisfitError("would lose a masked array's mask; pass its .filled()")
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        if is_foreign(value):
            raise MisfitError(f"takes host data, but {kind_of(value)} is on the device; see ctx.as_buffer")
        array = np.asarray(value)
    else:
        try:
            array = np.asarray(memoryview(value))  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise MisfitError(f"takes a NumPy, ctypes or bytes value, got {kind_of(value)}") from None
    if array.dtype.hasobject or not array.itemsize:
        raise MisfitError(f"cannot take dtype {array.dtype}, which has no bytes of its own")
    return array.astype(device_dtype(array.dtype), copy=False)


def array_of(value: object, dtype: np.dtype[Any], *, either_sign: bool = False) -> Array:
    """A value as an array of a known dtype. Numbers convert, and arrays must match already."""
    value = unwrapped(value)
    is_text = dtype.kind in "SU" and isinstance(value, str | bytes)
    if is_untyped(value) or is_text or (isinstance(value, np.number | np.bool_) and value.dtype != dtype):
        return _converted(value, dtype, either_sign)
    array = typed_array(value)
    same_width = {array.dtype.kind, dtype.kind} <= set("iub") and array.itemsize == dtype.itemsize
    if array.dtype != dtype and not (either_sign and same_width):
        raise MisfitError(f"takes {dtype}, got an array of {array.dtype}; convert it with .astype()")
    return array


def number_bytes(value: object, dtype: np.dtype[Any], *, either_sign: bool = False) -> bytes:
    """One number, as the bytes of a numeric dtype."""
    size = dtype.itemsize
    if dtype.kind in "iub":
        if not isinstance(value, INTEGERS):
            raise MisfitError(f"takes an integer, got {kind_of(value)}")
        span = 2 if dtype.kind == "b" else 1 << 8 * size
        lowest = -span // 2 if dtype.kind == "i" or either_sign else 0
        highest = span // 2 - 1 if dtype.kind == "i" and not either_sign else span - 1
        if not lowest <= (integer := int(value)) <= highest:
            raise MisfitError(f"takes {lowest} to {highest}, got {_shown(integer)}")
        return (integer % span).to_bytes(size, "little")
    if dtype.kind == "c" and isinstance(value, (*REALS, complex, np.complexfloating)):
        part = np.dtype(f"f{size // 2}")
        return number_bytes(value.real, part) + number_bytes(value.imag, part)
    if not isinstance(value, REALS) or dtype.kind != "f":
        raise MisfitError(f"takes {dtype}, got {kind_of(value)}")
    try:
        if size not in FLOAT_CODES:  # the host's long double
            return np.array(value, dtype).tobytes()
        return struct.pack("<" + FLOAT_CODES[size], float(value))
    except OverflowError:
        raise MisfitError(f"takes {dtype}, which {_shown(value)} overflows") from None


def kind_of(value: object) -> str:
    """A value, as a message names it."""
    if isinstance(value, np.ndarray):
        return f"a host array ({value.dtype}{list(value.shape)})"
    if isinstance(value, REALS):
        return f"the {type(value).__name__} {_shown(value)}"
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def _shown(number: object) -> str:
    too_long = isinstance(number, int) and number.bit_length() > 128
    return f"an integer of {number.bit_length()} bits" if too_long else str(number)  # type: ignore[attr-defined]


def _converted(value: Any, dtype: np.dtype[Any], either_sign: bool) -> Array:
    if dtype.names:
        return _records(value, dtype)
    try:
        items = np.array(value, object)
    except ValueError:
        raise MisfitError(_RAGGED) from None
    if any(isinstance(item, list | tuple | np.ndarray) for item in items.flat):
        raise MisfitError(_RAGGED)
    if dtype.kind in "SU":
        return _texts(items, dtype)
    data = b"".join(number_bytes(item, dtype, either_sign=either_sign) for item in items.flat)
    return np.frombuffer(data, dtype).reshape(items.shape)


def _texts(items: Array, dtype: np.dtype[Any]) -> Array:
    for item in items.flat:
        if (
            not isinstance(item, bytes if dtype.kind == "S" else str)
            or np.array(item).itemsize > dtype.itemsize
        ):
            raise MisfitError(f"takes {dtype}, got {item!r:.60}")
    return items.astype(dtype)


def _records(value: Any, dtype: np.dtype[Any]) -> Array:
    """Tuples as records, each field converted like any other number."""
    assert dtype.names is not None
    if isinstance(value, list):
        rows = [_records(item, dtype) for item in value]
        if len({row.shape for row in rows}) > 1:
            raise MisfitError(_RAGGED)
        return np.array(rows, dtype)
    if not isinstance(value, tuple) or len(value) != len(dtype.names):
        raise MisfitError(f"takes records as tuples of ({', '.join(dtype.names)}), got {value!r:.60}")
    record = np.zeros((), dtype)
    for name, item in zip(dtype.names, value, strict=True):
        field = array_of(item, dtype[name].base)
        if field.shape != dtype[name].shape:
            raise MisfitError(f"takes shape {dtype[name].shape} for field {name!r}, got {field.shape}")
        record[name] = field
    return record
