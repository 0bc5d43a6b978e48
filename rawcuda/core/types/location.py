"""Tells whether another library's array is on a device or on the host, and checks addresses."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from rawcuda.core.types.numbers import unwrapped
from rawcuda.core.types.own_array import OwnArray
from rawcuda.errors import ArgumentError
from rawcuda.text import describe

# These are DLPack's device types.
DL_CPU, DL_CUDA, DL_PINNED, DL_MANAGED = 1, 2, 3, 13


def is_foreign_array(value: Any) -> bool:
    """Return whether `value` is another library's array in device or managed memory."""
    if type(value) is np.ndarray or isinstance(value, OwnArray):
        return False
    if hasattr(type(value), "__dlpack_device__"):
        return dlpack_device_type(value) in (DL_CUDA, DL_MANAGED)
    return hasattr(value, "__cuda_array_interface__")


def is_host_tensor(value: Any) -> bool:
    """Return whether `value` is an array that DLPack places in host memory. A NumPy scalar is not one."""
    if isinstance(value, OwnArray | np.generic) or not hasattr(type(value), "__dlpack_device__"):
        return False
    return dlpack_device_type(value) in (DL_CPU, DL_PINNED)


def dlpack_device_type(array: Any) -> int | None:
    """Return an array's DLPack device type, or None if it is on no single device, as a meta tensor is."""
    try:
        return int(array.__dlpack_device__()[0])
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None


def exact_address(value: Any) -> int:
    """Return an address that was given as an integer, or as a double that holds it exactly."""
    value = unwrapped(value)
    if isinstance(value, float):
        if not value.is_integer() or value > 2**53:
            raise ArgumentError(f"{value!r} is no address: a double holds only whole ones, up to 2**53")
        value = int(value)
    if isinstance(value, np.floating):
        raise ArgumentError(f"a {value.dtype} is too narrow for an address; keep it in an int or a double")
    if not isinstance(value, int | np.integer) or not 0 <= int(value) < 2**64:
        raise ArgumentError(f"an address is an integer from 0 to 2**64 - 1, got {describe(value)}")
    return operator.index(value)
