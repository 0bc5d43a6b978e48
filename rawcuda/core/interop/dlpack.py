"""DLPack's C structs and data types, as of version 1.1."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from functools import lru_cache

import numpy as np

from rawcuda.core.types.dtypes import NARROW_FLOATS, DType, narrow_float_name
from rawcuda.core.types.numbers import ConversionError

VERSION = 1, 1
READ_ONLY, IS_COPIED = 1, 2
UNORDERED = -1  # In place of a stream, this says that the consumer takes care of the order itself.

_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
# These are the types that NumPy lacks, by their code and bits.
_NARROW_FLOATS = {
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
    """A `DLTensor`, with its device and its data type flattened."""

    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),  # These count elements. Null means C order.
        ("byte_offset", c_uint64),
    ]


class Versioned(ctypes.Structure):
    """A `DLManagedTensorVersioned`."""

    _fields_ = [
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    ]


# These are separate prototypes, because other libraries change those in `ctypes.pythonapi`.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def inside(capsule: object) -> tuple[Tensor, Versioned | None]:
    """Return the tensor in a capsule, and the versioned struct around it if there is one."""
    if _is_named(capsule, b"dltensor"):
        return Tensor.from_address(_pointer(capsule, b"dltensor")), None
    if not _is_named(capsule, b"dltensor_versioned"):
        raise ConversionError("got something whose __dlpack__ gave no unused DLPack capsule")
    managed = Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise ConversionError(f"got a tensor of DLPack {managed.major}.{managed.minor}, and reads only 1.x")
    return managed.tensor, managed


def dtype_of(tensor: Tensor) -> DType:
    """Return a tensor's dtype. Raises ConversionError if rawcuda has none for it."""
    code, bits = tensor.code, tensor.bits
    if tensor.lanes == 1 and (name := _NARROW_FLOATS.get((code, bits))):
        return NARROW_FLOATS[name]
    if (
        tensor.lanes == 1
        and code in _KINDS
        and bits in {"f": (16, 32, 64), "c": (64, 128), "b": (8,)}.get(_KINDS[code], (8, 16, 32, 64))
    ):
        return np.dtype(f"{_KINDS[code]}{bits // 8}")
    raise ConversionError(
        f"has no dtype for DLPack's type {code}, of {bits} bits in {tensor.lanes} lanes; view it as integers"
    )


@lru_cache(maxsize=256)
def narrow_float_code(dtype: DType) -> int | None:
    """Return DLPack's type code for a narrow float in either spelling, or None for any other dtype."""
    name = narrow_float_name(dtype)
    return next((code for (code, _), narrow in _NARROW_FLOATS.items() if narrow == name), None)
