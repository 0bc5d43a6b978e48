"""NVIDIA's driver library as a source of functions."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rawcuda.errors import DriverError
from rawcuda.raw.failures import WITHOUT_A_GPU
from rawcuda.raw.generated import constants

_FILE_NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class Libcuda:
    def __init__(self, location: str | None = None) -> None:
        self.location = location or _find()
        self._library = library = ctypes.CDLL(self.location)
        version = ctypes.c_int()
        if library.cuDriverGetVersion(ctypes.byref(version)) == constants.CUDA_ERROR_STUB_LIBRARY:
            raise DriverError(
                f"{self.location} is the CUDA toolkit's link stub, not a driver; "
                "take its folder out of LD_LIBRARY_PATH"
            )
        if version.value < 12000:
            raise DriverError(
                f"{self.location} is a driver for CUDA {version.value // 1000}.{version.value % 1000 // 10}, "
                "and rawcuda needs 12.0 or later; update the NVIDIA driver to release 525 or later"
            )

    def resolve(self, symbol: str, version: int, argtypes: Sequence[Any] | None) -> Callable[..., int] | None:
        # Never by exported name: the export `cuMemAlloc` is the 32-bit one from 2008.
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
    """Releases the GIL and returns an int. CFUNCTYPE would too, but converts both ways, at a cost."""

    _flags_ = ctypes.CFUNCTYPE(None)._flags_


def _find() -> str:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return load_nvidia_dynamic_lib("cuda").abs_path or _FILE_NAME
    except DynamicLibNotFoundError as error:
        raise DriverError(
            f"found no NVIDIA driver: {_FILE_NAME} is not on the system's library path. Install the driver "
            "(under WSL, on the Windows side; in a container, start it with the GPU passed in). "
            f"{WITHOUT_A_GPU}"
        ) from error
