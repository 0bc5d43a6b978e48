"""The CUDA driver API for Python, through ctypes, with nothing to compile.

Importing this touches no driver.
"""

import importlib
from typing import TYPE_CHECKING

from rawcuda import drivers, raw  # noqa: F401 (importing `drivers` registers them)
from rawcuda.context import Context, shared_context
from rawcuda.core.buffer import Buffer
from rawcuda.core.device import Device, devices
from rawcuda.core.event import Event
from rawcuda.core.ordering.streams import StreamLike
from rawcuda.core.stream import Stream
from rawcuda.core.types.layout import Order, ShapeLike
from rawcuda.errors import (
    AddressError,
    ArgumentError,
    BoundsError,
    CleanupWarning,
    ClosedError,
    CompileError,
    CudaError,
    DriverError,
    Error,
    ImageError,
    KeeperError,
    KernelError,
    LayoutWarning,
    NameTakenError,
    OutOfMemoryError,
    SymbolError,
    WaitTimeoutError,
)

# The modules of these names are imported on first use.
_LATE = {
    "CapturedLaunch": "core.graphs.captured_launch",
    "Dimensions": "core.launch.config",
    "Global": "core.global_variable",
    "Graph": "core.graph",
    "Keeper": "keeper.client",
    "KeptMapping": "keeper.mapping",
    "Kernel": "core.kernel",
    "Limits": "core.limits",
    "Measurement": "core.timing",
    "Module": "core.module",
    "Pool": "core.pool",
    "Reservation": "core.reservation",
    "Resident": "core.resident",
    "Surface": "core.texture",
    "TensorMap": "core.tensor_map",
    "Texture": "core.texture",
    "compile_ptx": "nvrtc",
    "debug": "debug",
    "diagram": "debug.diagrams",
    "explain": "debug.explanation",
    "measure": "core.timing",
    "ptx": "ptx",
}

if TYPE_CHECKING:
    from rawcuda import debug, ptx
    from rawcuda.core.global_variable import Global
    from rawcuda.core.graph import Graph
    from rawcuda.core.graphs.captured_launch import CapturedLaunch
    from rawcuda.core.kernel import Kernel
    from rawcuda.core.launch.config import Dimensions
    from rawcuda.core.limits import Limits
    from rawcuda.core.module import Module
    from rawcuda.core.pool import Pool
    from rawcuda.core.reservation import Reservation
    from rawcuda.core.resident import Resident
    from rawcuda.core.tensor_map import TensorMap
    from rawcuda.core.texture import Surface, Texture
    from rawcuda.core.timing import Measurement, measure
    from rawcuda.debug.diagrams import diagram
    from rawcuda.debug.explanation import explain
    from rawcuda.keeper.client import Keeper
    from rawcuda.keeper.mapping import KeptMapping
    from rawcuda.nvrtc import compile_ptx
else:

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_LATE[name]}")
        return module if name == _LATE[name] else getattr(module, name)

    def __dir__() -> list[str]:
        return [*globals(), *_LATE]


__version__ = "0.1.0"

__all__ = [
    "AddressError",
    "ArgumentError",
    "BoundsError",
    "Buffer",
    "CapturedLaunch",
    "CleanupWarning",
    "ClosedError",
    "CompileError",
    "Context",
    "CudaError",
    "Device",
    "Dimensions",
    "DriverError",
    "Error",
    "Event",
    "Global",
    "Graph",
    "ImageError",
    "Keeper",
    "KeeperError",
    "KeptMapping",
    "Kernel",
    "KernelError",
    "LayoutWarning",
    "Limits",
    "Measurement",
    "Module",
    "NameTakenError",
    "Order",
    "OutOfMemoryError",
    "Pool",
    "Reservation",
    "Resident",
    "ShapeLike",
    "Stream",
    "StreamLike",
    "Surface",
    "SymbolError",
    "TensorMap",
    "Texture",
    "WaitTimeoutError",
    "compile_ptx",
    "debug",
    "devices",
    "diagram",
    "explain",
    "measure",
    "ptx",
    "raw",
    "shared_context",
]
