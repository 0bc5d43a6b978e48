"""Turns host values into NumPy arrays that can go to a device. Nothing is guessed, and nothing is cut to fit.

The functions here raise ConversionError. Their callers add the subject with `error_prefix`.
"""

from __future__ import annotations

import ctypes
from functools import singledispatch
from typing import Any

import numpy as np

from rawcuda.core.adapters import PYTORCH, adapter_for
from rawcuda.core.types.dtypes import (
    Array,
    DType,
    device_dtype,
    dtype_name,
    dtype_named,
    is_same_type,
    narrow_float_name,
)
from rawcuda.core.types.layout import MAX_AXES, Layout
from rawcuda.core.types.location import is_foreign_array, is_host_tensor
from rawcuda.core.types.numbers import INTEGERS, ConversionError, as_real, number_bytes, unwrapped
from rawcuda.text import describe

_RAGGED = "takes rows of one length, got ragged ones"
_HAS_BYTES = (bytes, bytearray, memoryview, ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._SimpleCData)


def is_untyped(value: object) -> bool:
    """Return whether `value` is a Python number or sequence, which says nothing about its C type."""
    is_python_value = isinstance(value, int | float | complex | list | tuple | range)
    return is_python_value and not isinstance(value, np.generic)


def plain_bytes(value: object) -> bytes | None:
    """Return the content of a bytes-like or ctypes value. Return None for a host pointer or anything else."""
    if isinstance(value, ctypes.c_char_p | ctypes.c_wchar_p | np.generic):
        return None
    return bytes(value) if isinstance(value, _HAS_BYTES) else None


def refuse_mask(value: object) -> None:
    """Raise ConversionError for a masked array, because a device would get the data without the mask."""
    # Both NumPy's and Astropy's masked arrays are subclasses of ndarray with this property.
    has_mask = isinstance(value, np.ndarray) and hasattr(type(value), "mask")
    if has_mask or type(value).__name__ == "MaskedTensor":
        raise ConversionError("would lose a masked array's mask; pass its .filled()")


def typed_array(value: Any) -> Array:
    """Return a value that has a dtype of its own as an array in native byte order."""
    if is_untyped(value):
        example = "np.array(..., np.float32)" if np.iterable(value) else "np.int32(...) or np.float32(...)"
        raise ConversionError(
            f"cannot tell which C type {describe(value)} stands for; say it, as in {example}"
        )
    array = view_on_host(value)
    if array.dtype.hasobject or not array.itemsize:
        raise ConversionError(f"cannot take dtype {array.dtype}, which has no bytes of its own")
    return array.astype(device_dtype(array.dtype), copy=False)


def view_on_host(value: Any) -> Array:
    """Return any library's host array as a NumPy array, without a copy where that is possible."""
    if type(value) is np.ndarray:
        return value
    refuse_mask(value)
    if is_foreign_array(value):
        raise ConversionError(f"takes host data, but {describe(value)} is on the device; see ctx.as_buffer")
    try:
        if adapter_for(value) is PYTORCH:
            bits, name = PYTORCH.view_on_host(value)
            return np.asarray(bits).view(dtype_named(name))
        if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            refuse_mask(array := np.asanyarray(value))  # A netCDF variable, for one, gives a masked array.
            return np.asarray(array)
        if is_host_tensor(value):
            return np.from_dlpack(value)
    except ConversionError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ConversionError(f"cannot read {describe(value)}: {error}") from None
    try:
        return np.asarray(memoryview(value))
    except (TypeError, ValueError):
        raise ConversionError(f"takes a NumPy, ctypes or bytes value, got {describe(value)}") from None


def array_of(value: object, dtype: DType, *, either_sign: bool = False) -> Array:
    """Return a value as an array of a known dtype. Numbers are converted, but an array must match already."""
    value = unwrapped(value)
    is_text = dtype.kind in "SU" and isinstance(value, str | bytes)
    is_number = isinstance(value, np.number | np.bool_) or as_real(value) is not None
    if is_untyped(value) or is_text or (is_number and not is_same_type(np.asarray(value).dtype, dtype)):
        return _converted(value, dtype, either_sign)
    array = typed_array(value)
    if array.dtype == dtype:
        return array
    is_same_width = {array.dtype.kind, dtype.kind} <= set("iub") and array.itemsize == dtype.itemsize
    if is_same_type(array.dtype, dtype) or (either_sign and is_same_width):
        return array.view(dtype)
    # Casting to the record spelling of a narrow float would cut each value to an integer.
    target = f"ml_dtypes.{name}" if (name := narrow_float_name(dtype)) else ""
    raise ConversionError(
        f"takes {name or dtype}, got an array of {narrow_float_name(array.dtype) or array.dtype}; "
        f"convert it with .astype({target})"
    )


def array_for_layout(value: object, layout: Layout, *, may_broadcast: bool = False) -> Array:
    """Return a value as an array that has a layout's shape and dtype."""
    content = array_of(value, layout.dtype)
    if content.shape != layout.shape and may_broadcast:
        try:
            return np.broadcast_to(content, layout.shape)
        except ValueError:
            raise ConversionError(f"cannot be assigned an array of shape {content.shape}") from None
    if content.shape != layout.shape:
        hint = "; to set every element, use fill" if not content.shape else ""
        raise ConversionError(f"takes shape {layout.shape}, got {content.shape}{hint}")
    return content


def output_for_layout(out: object, layout: Layout) -> Array:
    """Check an array that a download is to fill, and return a view of it with the layout's dtype."""
    refuse_mask(out)
    if (
        not isinstance(out, np.ndarray)
        or out.shape != layout.shape
        or not is_same_type(out.dtype, layout.dtype)
    ):
        raise ConversionError(f"is downloaded into an array of that shape and dtype, got {describe(out)}")
    if not out.flags.writeable:
        raise ConversionError("cannot be downloaded into a read-only array")
    return np.asarray(out) if out.dtype == layout.dtype else np.asarray(out).view(layout.dtype)


@singledispatch
def pointer_advice(value: object) -> str:
    """Return what to do instead of passing `value` where a device pointer belongs, or "".

    Classes of the higher layers register their own advice.
    """
    if isinstance(value, float):
        return "ctx.lookup(number) gives the buffer at an address kept in a double"
    if isinstance(value, list):
        return "ctx.upload_tree() puts a structure on the device, and ctx.upload() an array"
    if isinstance(value, np.ndarray | bytes):
        return "ctx.upload() puts it on the device, and ctx.as_buffer() shares pinned memory"
    if is_host_tensor(value):
        return (
            "it is in host (CPU) memory, so move it to the device with its own library or with ctx.upload()"
        )
    return ""


def not_a_pointer(expected: str, value: object) -> ConversionError:
    """Return the error for a value that was given where a device pointer belongs."""
    advice = pointer_advice(value)
    return ConversionError(f"{expected}, got {describe(value)}{'; ' if advice else ''}{advice}")


def _converted(value: Any, dtype: DType, either_sign: bool) -> Array:
    """Convert a number, or nested sequences of numbers, one element at a time."""
    if dtype.names and (not narrow_float_name(dtype) or _holds_bit_records(value)):
        return _records(value, dtype)
    _refuse_nested_masks(value)
    try:
        items = np.array(value, object)
    except (RuntimeError, TypeError) as error:  # NumPy reads fewer tensors than `view_on_host` does.
        raise ConversionError(f"cannot read {describe(value)}: {error}") from None
    except ValueError:
        raise ConversionError(_RAGGED) from None
    elements = items.reshape(-1)  # NumPy's `flat` fails for more than 32 axes.
    if any(isinstance(item, list | tuple | np.ndarray) for item in elements):
        raise ConversionError(_RAGGED)
    if dtype.kind in "SU":
        return _texts(items, dtype)
    data = b"".join(number_bytes(item, dtype, either_sign=either_sign) for item in elements)
    return np.frombuffer(data, dtype).reshape(items.shape)


def _refuse_nested_masks(value: object) -> None:
    """Look for masked arrays inside lists, where NumPy would drop their masks in silence."""
    unvisited, seen = [value], set[int]()
    while unvisited:
        refuse_mask(item := unvisited.pop())
        if isinstance(item, list | tuple) and id(item) not in seen:
            seen.add(id(item))
            unvisited += (part for part in item if not isinstance(part, int | float))
        elif hasattr(item, "__array__") and not isinstance(item, np.ndarray | np.generic):
            view_on_host(item)  # This refuses a mask, and whatever else NumPy could not read.


def _holds_bit_records(value: Any) -> bool:
    """Return whether narrow floats are given as records of their bits, such as `[(0x3F80,)]`."""
    for _ in range(MAX_AXES):
        if not (isinstance(value, list) and value):
            break
        value = value[0]
    return isinstance(value, tuple) and len(value) == 1 and isinstance(value[0], INTEGERS)


def _texts(items: Array, dtype: DType) -> Array:
    text_type = bytes if dtype.kind == "S" else str
    for item in items.reshape(-1):
        if not isinstance(item, text_type) or np.array(item).itemsize > dtype.itemsize:
            raise ConversionError(f"takes {dtype_name(dtype)}, got {item!r:.60}")
    return items.astype(dtype)


def _records(value: Any, dtype: DType, axes: int = 0) -> Array:
    """Convert tuples to records. Each field is converted like any other number."""
    assert dtype.names is not None
    if isinstance(value, list):
        if axes == MAX_AXES:
            raise ConversionError(f"takes at most {MAX_AXES} axes, got lists that are nested more deeply")
        rows = [_records(item, dtype, axes + 1) for item in value]
        if len({row.shape for row in rows}) > 1:
            raise ConversionError(_RAGGED)
        return np.array(rows, dtype)
    if not isinstance(value, tuple) or len(value) != len(dtype.names):
        raise ConversionError(f"takes records as tuples of ({', '.join(dtype.names)}), got {value!r:.60}")
    record = np.zeros((), dtype)
    for name, item in zip(dtype.names, value, strict=True):
        field = array_of(item, dtype[name].base)
        if field.shape != dtype[name].shape:
            raise ConversionError(f"takes shape {dtype[name].shape} for field {name!r}, got {field.shape}")
        record[name] = field
    return record
