"""A copy of another library's kernels with debug mode's checks, which the adapters launch in their place."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.core.extension import LaunchConfig, LaunchOptions, poll_until_done
from rawcuda.core.types.layout import Layout, Region
from rawcuda.debug.mode.interceptors.launches import launch_kernel
from rawcuda.debug.mode.kernels.bounds import Bounds
from rawcuda.debug.mode.ledger import ContextRecord
from rawcuda.debug.mode.monitor import Monitor, capture_mode, monitor_of
from rawcuda.debug.mode.places import here
from rawcuda.debug.mode.tally import TALLY
from rawcuda.errors import ArgumentError, CudaError, ImageError, UncheckedWarning, WaitTimeoutError
from rawcuda.ptx.parser import describe
from rawcuda.ptx.source import Source
from rawcuda.raw.failures import STICKY
from rawcuda.text import counted

IN_CAPTURE = "the launch was captured into a graph, which the library replays itself"
_CACHE_FOLDER = "rawcuda-debug"
# A program sets these on the library's own function, and a launch can depend on them.
_COPIED_ATTRIBUTES = (
    raw.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    raw.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
)


class CannotCheckError(Exception):
    """A launch that has to go to the library unchanged. The message completes "because ..."."""


class Argument(NamedTuple):
    """One parameter's bytes. If they begin with the address of an array, this has the array too."""

    name: str
    data: bytes
    array: object = None
    region: Region | None = None
    bounds: Bounds | None = None  # This is for memory that has a size and is no array.

    @classmethod
    def of_address(cls, name: str, address: int) -> Argument:
        return cls(name, (address % 2**64).to_bytes(8, "little"))

    @classmethod
    def of_array(cls, name: str, array: Any, address: int, strides: Sequence[int]) -> Argument:
        """Describe an array that has a `shape` and an `itemsize`. The strides are in bytes."""
        layout = Layout(tuple(array.shape), tuple(strides), np.dtype(f"V{array.itemsize}"), "C")
        return cls.of_address(name, address)._replace(array=array, region=Region(address, layout))


class CheckedModule:
    """PTX that is loaded through debug mode, once in each context that uses it.

    `get_ptx` is called once, at the first use. It may raise CannotCheckError, which every later use repeats.
    """

    def __init__(self, get_ptx: Callable[[], bytes]) -> None:
        self._get_ptx, self._ptx, self._obstacle = get_ptx, b"", ""
        self._lock = threading.RLock()
        self._handles = weakref.WeakKeyDictionary[ContextRecord, int]()
        self.parameter_sizes: dict[str, list[int]] = {}
        self.has_variables = False

    def load(self, cu: raw.Api) -> int:
        """Return the module's handle in the current context. Raises CannotCheckError."""
        monitor = require_monitor(cu)
        with self._lock:
            if self._obstacle:
                raise CannotCheckError(self._obstacle)
            if (context := monitor.context()) not in self._handles:
                try:
                    self._handles[context] = self._load(cu, monitor)
                except CannotCheckError as error:
                    self._obstacle, place = str(error), here()
                    message = f"this kernel runs unchecked, because {error}"
                    message += f": {error.__cause__}" if error.__cause__ else ""
                    warnings.warn_explicit(message, UncheckedWarning, place.file, place.line)
                    raise
            return self._handles[context]

    def launch(
        self,
        cu: raw.Api,
        symbol: str,
        arguments: Sequence[Argument],
        stream: int,
        start: Callable[[int, Any], object],
        original: int = 0,
    ) -> None:
        """Run a kernel on a stream of the current context, and raise KernelError for its mistakes.

        `start` does the launch itself, given the checked function and a table of the arguments. `original`
        is the library's own function. Raises CannotCheckError if `start` was not called.
        """
        monitor, failures = require_monitor(cu), list[Exception]()
        cu.cuModuleGetFunction(handle := raw.CUfunction(), self.load(cu), symbol.encode())
        function, sizes = int(handle), self.parameter_sizes[symbol]
        if len(arguments) < len(sizes):
            raise ArgumentError(f"{symbol} takes {counted(len(sizes), 'argument')}, got {len(arguments)}")
        if original:
            _copy_attributes(monitor.cu, original, function)
        # The driver reads as many bytes as each parameter has, whatever the library made of the argument.
        values = [
            ctypes.create_string_buffer(argument.data[:size], size)
            for argument, size in zip(arguments, sizes, strict=False)
        ]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        table = ctypes.cast(addresses, ctypes.POINTER(ctypes.c_void_p))

        def launch() -> int:
            try:
                start(function, table)
            except Exception as error:
                failures.append(error)
                return raw.CUDA_ERROR_UNKNOWN
            return raw.CUDA_SUCCESS

        with capture_mode(monitor.cu, raw.CU_STREAM_CAPTURE_MODE_RELAXED):
            if monitor.calls.is_capturing(stream):
                TALLY.add_launch(symbol, IN_CAPTURE)
            else:
                # The fault of one of the library's earlier kernels must not be blamed on this one.
                with contextlib.suppress(WaitTimeoutError):
                    poll_until_done(cu, "cuStreamQuery", [stream], monitor.options.launch_wait_ms / 1000)
            _expect_arrays(monitor, table, arguments)
            launch_kernel(monitor, launch, function, stream, table)
        if failures:
            raise failures.pop()

    def _load(self, cu: raw.Api, monitor: Monitor) -> int:
        try:
            if not self._ptx:
                ptx = self._get_ptx()
                description = describe(Source(ptx, "the PTX"))
                self.parameter_sizes = {
                    symbol: [parameter.nbytes for parameter in kernel.parameters]
                    for symbol, kernel in description.kernels.by_symbol.items()
                }
                variables = description.globals.by_symbol.values()
                self.has_variables = any(variable.space in ("global", "const") for variable in variables)
                self._ptx = ptx
            cu.cuModuleLoadData(handle := raw.CUmodule(), self._ptx)
        except (CudaError, ImageError) as error:
            if isinstance(error, CudaError) and error.code in STICKY:
                raise
            raise CannotCheckError("the kernel's PTX does not load") from error
        monitor.ledger.modules[int(handle)].is_meant_to_stay = True
        return int(handle)


def gpu_driver(device: int) -> raw.Api:
    """Return NVIDIA's driver. If this thread has no context, make a device's primary context current.

    The libraries do the same before a launch. Raises CannotCheckError if the driver is not in debug mode.
    """
    plain = require_monitor(cu := raw.load("cuda")).cu
    plain.cuCtxGetCurrent(context := raw.CUcontext())
    if not context:
        plain.cuDevicePrimaryCtxRetain(context, device)
        plain.cuCtxSetCurrent(context)
    return cu


def start_launch(cu: raw.Api, options: LaunchOptions, stream: int, function: int, table: Any) -> None:
    """Serve as the `start` of `CheckedModule.launch`, where the library cannot launch the function itself."""
    config = LaunchConfig(options)
    packed = raw.CUlaunchConfig.from_buffer_copy(config.packed_for(stream))
    require_monitor(cu).cu.cuLaunchKernelEx(packed, function, table, None)


def refuse_capture(cu: raw.Api, stream: int) -> None:
    """Raise CannotCheckError if a stream is capturing. Nobody would read the checks of a replayed kernel."""
    if require_monitor(cu).calls.is_capturing(stream):
        raise CannotCheckError(IN_CAPTURE)


def own_cache_folder(usual: str) -> str:
    """Return the folder that a compiler's cache should use in debug mode, in place of its usual one.

    Autotuners store their choices there. Those that were timed with checks must not reach an ordinary run.
    """
    return usual if _CACHE_FOLDER in Path(usual).parts else str(Path(usual, _CACHE_FOLDER))


def require_monitor(cu: raw.Api) -> Monitor:
    """Return a driver's monitor. Raises CannotCheckError if it is not in debug mode."""
    if (monitor := monitor_of(cu)) is None:
        raise CannotCheckError("the program turned debug mode off")
    return monitor


def _copy_attributes(cu: raw.Api, original: int, function: int) -> None:
    wanted, present = ctypes.c_int(), ctypes.c_int()
    for attribute in _COPIED_ATTRIBUTES:
        cu.cuFuncGetAttribute(wanted, attribute, original)
        cu.cuFuncGetAttribute(present, attribute, function)
        if wanted.value > present.value:
            cu.unchecked.cuFuncSetAttribute(function, attribute, wanted)  # The launch reports what matters.


def _expect_arrays(monitor: Monitor, table: Any, arguments: Sequence[Argument]) -> None:
    found = {
        index: monitor.arguments.bounds_of_array(f"argument {name}", array, region) if region else bounds
        for index, (name, _, array, region, bounds) in enumerate(arguments)
    }
    monitor.arguments.expect(ctypes.addressof(table.contents), {i: one for i, one in found.items() if one})
