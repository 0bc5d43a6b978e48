"""Converts between the protocol's strings and bytes, and NumPy's dtypes and arrays.

A value that cannot be converted raises ArgumentError.
"""

from __future__ import annotations

import ast
import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from rawcuda.core.types.dtypes import NARROW_FLOATS, Array, dtype_from_text, dtype_to_text, ml_dtype
from rawcuda.core.types.layout import Layout, Order
from rawcuda.errors import ArgumentError
from rawcuda.server.framing import Message
from rawcuda.text import counted


def parse_dtype(text: Any) -> np.dtype[Any]:
    """Return the dtype as a device holds it, which is in native byte order."""
    try:
        return ml_dtype(text) if text in NARROW_FLOATS else dtype_from_text(text)
    except Exception as error:  # NumPy and Python's parser raise many kinds of exception for bad text.
        raise ArgumentError(f"{text!r:.60} is no dtype for a device: {error}") from None


def parse_data_dtype(text: Any) -> np.dtype[Any]:
    """Return the dtype of bytes that the client sent. It keeps a stated byte order, as in `>f4`."""
    dtype = parse_dtype(text)
    if text in NARROW_FLOATS:
        return dtype
    described: Any = ast.literal_eval(text) if text.startswith("[") else text
    return np.lib.format.descr_to_dtype(described)


def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return a name such as `float32` for numbers, and for other dtypes their text in a .npy header."""
    is_number = dtype.kind in "biufc" or dtype.name in NARROW_FLOATS
    return dtype.name if is_number else dtype_to_text(dtype)


def parse_order(text: str) -> Order:
    if text not in ("C", "F"):
        raise ArgumentError(f'order must be "C" or "F", got {text!r:.60}')
    return "C" if text == "C" else "F"


def parse_path(text: str) -> Path:
    with contextlib.suppress(UnicodeError):
        if b"\0" not in os.fsencode(text):
            return Path(text)
    raise ArgumentError(f"the path {text!r:.60} has a character that no file name can have")


def to_array(data: Array, shape: list[Any], dtype: str, order: str) -> Array:
    """View a request's bytes as the array that its parameters describe, without copying them."""
    layout = Layout.packed(shape, parse_dtype(dtype), parse_order(order))
    if layout.nbytes != data.nbytes:
        raise ArgumentError(f"{layout} is {counted(layout.nbytes, 'byte')}, but the data has {data.nbytes:,}")
    return np.ndarray(layout.shape, parse_data_dtype(dtype).base, data, order=layout.order)


def to_message(array: Array, order: Order) -> Message:
    """Return a result that describes an array, with the array's bytes in this order as its data."""
    data = array.ravel(order).view(np.uint8)
    return Message({"shape": array.shape, "dtype": dtype_name(array.dtype)}, data)
