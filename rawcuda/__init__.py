"""The CUDA driver API for Python, through ctypes, with nothing to compile.

Importing this touches no driver.
"""

from rawcuda import drivers, ptx, raw  # noqa: F401 (importing `drivers` registers them)
from rawcuda.context import Context, shared_context
from rawcuda.core.buffer import Buffer
from rawcuda.core.device import Device, devices
from rawcuda.core.event import Event
from rawcuda.core.kernel import Kernel
from rawcuda.core.module import Module
from rawcuda.core.stream import Stream
from rawcuda.core.symbol import Global
from rawcuda.errors import (
    AddressError,
    ArgumentError,
    BoundsError,
    CleanupWarning,
    ClosedError,
    CudaError,
    DriverError,
    Error,
    ImageError,
    OutOfMemoryError,
    SymbolError,
    WaitTimeoutError,
)

__version__ = "0.1.0"

__all__ = [
    "AddressError",
    "ArgumentError",
    "BoundsError",
    "Buffer",
    "CleanupWarning",
    "ClosedError",
    "Context",
    "CudaError",
    "Device",
    "DriverError",
    "Error",
    "Event",
    "Global",
    "ImageError",
    "Kernel",
    "Module",
    "OutOfMemoryError",
    "Stream",
    "SymbolError",
    "WaitTimeoutError",
    "devices",
    "ptx",
    "raw",
    "shared_context",
]
