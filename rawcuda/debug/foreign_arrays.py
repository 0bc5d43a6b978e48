"""Finds where another library's array lies, and which memory its library set aside for it.

Allocators carve many arrays out of one driver allocation, so the driver cannot tell where an array ends.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from rawcuda.core.types.layout import Layout, Region
from rawcuda.spans import Span
from rawcuda.text import describe

# CuPy's pool rounds each request up to a multiple of this.
_CUPY_ROUNDING_BYTES = 512


def data_address(array: Any) -> int | None:
    """Return the address of an array's first element, or None if the value is not an array."""
    if isinstance(array, np.generic):
        return None
    if isinstance(array, ctypes.Array | ctypes.Structure):
        return ctypes.addressof(array)
    if _is_instance(array, "torch", "Tensor"):
        return int(array.data_ptr())  # PyTorch refuses the array interface if the tensor has a gradient.
    for name in ("__cuda_array_interface__", "__array_interface__"):
        if isinstance(interface := getattr(array, name, None), dict):
            return int(interface["data"][0])
    return int(array.unsafe_buffer_pointer()) if _is_instance(array, "jax", "Array") else None


def region_of_array(array: Any) -> Region | None:
    """Return where the elements of a PyTorch or CuPy array lie. Return None for any other value."""
    if _is_instance(array, "torch", "Tensor"):
        address, strides = array.data_ptr(), tuple(stride * array.itemsize for stride in array.stride())
    elif _is_instance(array, "cupy", "ndarray"):
        address, strides = array.data.ptr, array.strides
    else:
        return None
    return Region(address, Layout(tuple(array.shape), strides, np.dtype((np.void, array.itemsize)), "C"))


def label_of_array(array: Any) -> str:
    """Return a phrase such as "a Tensor of float32[2, 3]"."""
    if isinstance(array, np.ndarray) or not (hasattr(array, "dtype") and hasattr(array, "shape")):
        return describe(array)
    noun = "a CuPy array" if _is_instance(array, "cupy", "ndarray") else describe(array)
    return f"{noun} of {str(array.dtype).removeprefix('torch.')}{list(array.shape)}"


def storage_of(array: Any) -> Span | None:
    """Return the memory that an array shares with its views, or None if its library does not say."""
    if _is_instance(array, "torch", "Tensor"):
        storage = array.untyped_storage()
        start, nbytes = storage.data_ptr(), storage.nbytes()
    elif _is_instance(array, "cupy", "ndarray"):
        owner = array if array.base is None else array.base
        start, nbytes = array.data.mem.ptr, array.data.mem.size
        if owner.data.ptr == start and owner.flags.forc and 0 < nbytes - owner.nbytes < _CUPY_ROUNDING_BYTES:
            nbytes = owner.nbytes
        elif not nbytes:  # CuPy does not always know the size of memory that it has only borrowed.
            return None
    elif _is_instance(array, "jax", "Array"):  # JAX has no views.
        start, nbytes = array.unsafe_buffer_pointer(), array.nbytes
    else:
        return None
    return Span(start, nbytes, f"the storage of {label_of_array(array)}")


def storage_owner(array: Any) -> object | None:
    """Return an object that lives until the library may reuse an array's storage, or None."""
    return array.untyped_storage() if _is_instance(array, "torch", "Tensor") else None


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """Test for a library's class without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
