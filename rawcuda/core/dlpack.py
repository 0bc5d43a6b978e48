"""DLPack's C structs and data types, as of version 1.1."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from rawcuda.core.values import MisfitError

VERSION = 1, 1
READ_ONLY, IS_COPIED = 1, 2
UNORDERED = -1  # in place of a stream: the consumer sees to the order itself

_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
# Types that NumPy lacks. A buffer has each as a record whose one field has the type's name.
_EXTRAS = {
    (4, 16): "bfloat16",
    (7, 8): "float8_e3m4",
    (8, 8): "float8_e4m3",
    (9, 8): "float8_e4m3b11fnuz",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}


class Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),  # in elements, or null for C order
        ("byte_offset", c_uint64),
    ]


class Versioned(ctypes.Structure):
    _fields_ = [
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    ]


# Our own prototypes, since other libraries change those of `ctypes.pythonapi`.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def inside(capsule: object) -> tuple[Tensor, Versioned | None]:
    """What a capsule points to. A legacy one begins with its tensor."""
    if _is_named(capsule, b"dltensor"):
        return Tensor.from_address(_pointer(capsule, b"dltensor")), None
    if not _is_named(capsule, b"dltensor_versioned"):
        raise MisfitError("got something whose __dlpack__ gave no unused DLPack capsule")
    managed = Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise MisfitError(f"got a tensor of DLPack {managed.major}.{managed.minor}, and reads only 1.x")
    return managed.tensor, managed


def dtype_of(tensor: Tensor) -> np.dtype[Any]:
    code, bits = tensor.code, tensor.bits
    if tensor.lanes == 1 and (name := _EXTRAS.get((code, bits))):
        return np.dtype([(name, f"u{bits // 8}")], align=True)
    if (
        tensor.lanes == 1
        and code in _KINDS
        and bits in {"f": (16, 32, 64), "c": (64, 128), "b": (8,)}.get(_KINDS[code], (8, 16, 32, 64))
    ):
        return np.dtype(f"{_KINDS[code]}{bits // 8}")
    raise MisfitError(
        f"has no dtype for DLPack's type {code}, of {bits} bits in {tensor.lanes} lanes; view it as integers"
    )


def extra_code(dtype: np.dtype[Any]) -> int | None:
    """For one of those records, or for the dtype of that name from `ml_dtypes`."""
    name = dtype.names[0] if dtype.names and len(dtype.names) == 1 else dtype.name
    return next(
        (code for (code, bits), extra in _EXTRAS.items() if (extra, bits) == (name, 8 * dtype.itemsize)), None
    )
