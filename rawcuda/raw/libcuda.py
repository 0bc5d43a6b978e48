"""Finds NVIDIA's driver library, and looks up its functions."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rawcuda.errors import DriverError
from rawcuda.raw.capabilities import CAPABILITIES_SYMBOL
from rawcuda.raw.failures import WITHOUT_A_GPU
from rawcuda.raw.generated import constants

_FILE_NAMES = {"linux": "libcuda.so.1", "win32": "nvcuda.dll"}
_MIN_CUDA_VERSION = 12000


class Libcuda:
    """The `Driver` for a real GPU: the library at `location`, or by default the system's.

    Raises DriverError if the library is missing, is no CUDA driver, or is too old.
    """

    def __init__(self, location: str | None = None) -> None:
        self.location = location or _find_library()
        try:
            self._library = ctypes.CDLL(self.location)
            status = self._library.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
        except (OSError, AttributeError) as error:
            raise DriverError(f"cannot use {self.location} as the NVIDIA driver: {error}") from None
        if status == constants.CUDA_ERROR_STUB_LIBRARY:
            raise DriverError(
                f"{self.location} is the CUDA toolkit's link stub, not a driver; "
                "take its folder out of LD_LIBRARY_PATH"
            )
        if version.value < _MIN_CUDA_VERSION:
            raise DriverError(
                f"{self.location} is a driver for CUDA {version.value // 1000}.{version.value % 1000 // 10}, "
                "and rawcuda needs 12.0 or later; update the NVIDIA driver to release 525 or later"
            )
        if not hasattr(self._library, "cuGetProcAddress_v2"):
            raise DriverError(
                f"cannot use {self.location} as the NVIDIA driver: it does not export cuGetProcAddress_v2"
            )

    def resolve(self, symbol: str, version: int, argtypes: Sequence[Any] | None) -> Callable[..., int] | None:
        """Return the function as it was in that CUDA version, or None if this driver lacks it."""
        if symbol == CAPABILITIES_SYMBOL:
            return None
        # An exported name would give the oldest version. The export `cuMemAlloc` has 32-bit addresses.
        address = ctypes.c_void_p()
        flags = ctypes.c_uint64(constants.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        status = self._library.cuGetProcAddress_v2(
            symbol.encode(), ctypes.byref(address), version, flags, None
        )
        if status or not address.value:
            return None
        function = _Function(address.value)
        if argtypes is not None:
            function.argtypes = argtypes
        return function


class _Function(ctypes._CFuncPtr):  # type: ignore[name-defined, misc]
    """A C function that releases the GIL and returns an int.

    CFUNCTYPE would do the same, but it declares argument and result types, whose conversion slows each call.
    """

    _flags_ = ctypes.CFUNCTYPE(None)._flags_


def _find_library() -> str:
    # This comes before the import, because cuda-pathfinder cannot be imported on other systems.
    if sys.platform not in _FILE_NAMES:
        raise DriverError(
            f"found no NVIDIA driver: CUDA runs only on Linux and Windows, and this is {sys.platform}. "
            f"{WITHOUT_A_GPU}"
        )
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    file_name = _FILE_NAMES[sys.platform]
    try:
        return load_nvidia_dynamic_lib("cuda").abs_path or file_name
    except DynamicLibNotFoundError as error:
        raise DriverError(
            f"found no NVIDIA driver: {file_name} is not on the system's library path. Install the driver "
            "(under WSL, on the Windows side; in a container, start it with the GPU passed in). "
            f"{WITHOUT_A_GPU}"
        ) from error
    except (OSError, RuntimeError) as error:
        raise DriverError(f"cannot load the NVIDIA driver, {file_name}: {error}") from error
