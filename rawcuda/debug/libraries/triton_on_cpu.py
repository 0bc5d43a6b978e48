"""The adapter that runs Triton's kernels on host tensors. It was tested with Triton 3.6 and 3.9.

Triton compiles each kernel as it would for a GPU, and the CPU driver runs that PTX. The seam is
`driver.set_active`, which takes the driver of a backend.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.backends.nvidia.driver import ty_to_cpp

from rawcuda import raw
from rawcuda.core.extension import LaunchOptions
from rawcuda.cpu import CpuDriver
from rawcuda.debug.driver_queries import device_attribute, made_current
from rawcuda.debug.libraries import host_tensors
from rawcuda.debug.libraries.checked_module import Argument, CannotCheckError, require_monitor, start_launch
from rawcuda.debug.libraries.triton import SCRATCH_PARAMETERS, Kernel, install
from rawcuda.debug.mode.debugger import Debugger
from rawcuda.debug.mode.options import Options
from rawcuda.errors import ArgumentError, DriverError, Error
from rawcuda.raw.calls import has_faulted

_DEFAULT_ARCHITECTURE = "sm80"
_WARP_SIZE, _MAX_THREADS = 32, 1024
# This is the most shared memory that a block can have on each architecture, in KiB.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
# A launch must have ended before its tensors are handed back, so it is never left running.
_LAUNCH_WAIT_MS = 10**12


def attach() -> None:
    install(_Driver())


class _Device:
    """A CPU driver in debug mode, with its context. Triton has its own, so that it can be replaced."""

    def __init__(self) -> None:
        options = Options.from_text(os.environ.get("RAWCUDA_DEBUG", ""))
        options = options._replace(launch_wait_ms=_LAUNCH_WAIT_MS)
        self.cu = raw.load(Debugger(CpuDriver(), **options._asdict()))
        self.process = os.getpid()
        self.cu.cuInit(0)
        self.cu.cuDevicePrimaryCtxRetain(context := raw.CUcontext(), 0)
        self.context = int(context)

    def run(self, kernel: Kernel, grid: tuple[int, int, int], values: Sequence[Any]) -> None:
        """Run a kernel to its end."""
        cu, metadata = self.cu, kernel.metadata
        with made_current(cu, self.context), ExitStack() as undo:
            kernel.module.load(cu)
            arguments = kernel.arguments(values)
            _require_host_arguments(kernel, arguments)
            undo.enter_context(host_tensors.registered(require_monitor(cu).cu, arguments))
            blocks = (grid[0] * metadata.num_ctas, grid[1], grid[2])
            sizes = metadata.global_scratch_size, metadata.profile_scratch_size
            for name, nbytes in zip(SCRATCH_PARAMETERS, sizes, strict=True):
                address = raw.CUdeviceptr()
                if nbytes:
                    cu.cuMemAlloc(address, nbytes * blocks[0] * blocks[1] * blocks[2])
                    undo.callback(cu.unchecked.cuMemFree, address)
                arguments.append(Argument.of_address(name, address.value))
            kernel.module.launch(cu, kernel.name, arguments, 0, partial(self._start, blocks, metadata))

    def _start(self, blocks: tuple[int, int, int], metadata: Any, function: int, table: Any) -> None:
        options = LaunchOptions(
            blocks,
            _WARP_SIZE * metadata.num_warps,
            metadata.shared,
            cooperative=metadata.launch_cooperative_grid,
            cluster=metadata.num_ctas if metadata.num_ctas > 1 else None,
        )
        attribute = raw.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.cu.cuFuncSetAttribute(function, attribute, metadata.shared)
        start_launch(self.cu, options, 0, function, table)


class _Launcher:
    """Runs one kernel. Triton calls it as it calls the launcher of any backend."""

    _lock = threading.RLock()
    _device: _Device | None = None

    def __init__(self, source: Any, metadata: Any) -> None:
        self._kernel = Kernel(source, metadata)

    def __call__(self, x: int, y: int, z: int, _stream: int, _function: object, *rest: Any) -> None:
        _, launch_metadata, enter_hook, exit_hook, *values = rest
        if enter_hook:
            enter_hook(launch_metadata)
        if x * y * z > 0:
            with self._lock:
                self._run((x, y, z), values)
        if exit_hook:
            exit_hook(launch_metadata)

    def _run(self, grid: tuple[int, int, int], values: Sequence[Any]) -> None:
        device = _Launcher._device
        if device is None or device.process != os.getpid():
            device = _Device()
        # The next launch gets a new device if this one faults, or if Ctrl-C leaves its kernel half done.
        _Launcher._device = None
        try:
            device.run(self._kernel, grid, values)
        except CannotCheckError as reason:
            raise DriverError(f"the CPU driver cannot run {self._kernel.name}, because {reason}") from reason
        except Error:
            _Launcher._device = None if has_faulted(device.cu) else device
            raise
        _Launcher._device = device


class _Event:
    """What `triton.testing.do_bench` needs of an event. It reads the host's clock."""

    def __init__(self, enable_timing: bool = True) -> None:
        self._seconds = 0.0

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return 1000 * (end._seconds - self._seconds)


class _Driver(DriverBase):  # type: ignore[misc]
    """A backend driver for Triton, whose target is an NVIDIA GPU and whose tensors are on the host."""

    launcher_cls = _Launcher

    @property
    def utils(self) -> _Driver:
        """Triton finds `get_device_properties`, `load_binary` and `unload_module` here."""
        return self

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> GPUTarget:
        name = triton.knobs.runtime.override_arch or _DEFAULT_ARCHITECTURE
        if name not in (known := [f"sm{number}" for number in _SHARED_KIB]):
            raise ArgumentError(f"TRITON_OVERRIDE_ARCH takes one of {', '.join(known)}; got {name!r}")
        return GPUTarget("cuda", int(name.removeprefix("sm")), _WARP_SIZE)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return divmod(int(self.get_current_target().arch), 10)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_device_properties(self, device: object) -> dict[str, int]:
        cu = (fresh := _Device()).cu
        with made_current(cu, fresh.context):
            return {
                "max_shared_mem": _SHARED_KIB[self.get_current_target().arch] << 10,
                "max_num_regs": device_attribute(cu, raw.CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK),
                "multiprocessor_count": device_attribute(cu, raw.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                "warpSize": _WARP_SIZE,
            }

    def load_binary(self, name: str, cubin: bytes, shared_bytes: int, device: int) -> tuple[int, ...]:
        """Return a module, a function, the counts of registers and spills, and the most threads of a block.

        The cubin is of no use here. The launcher loads the PTX, and ignores these handles. Programs divide by
        the count of registers, so it is 1.
        """
        return 0, 0, 1, 0, _MAX_THREADS

    def unload_module(self, module: int) -> None:
        """Do nothing, since `load_binary` loaded nothing."""

    def map_python_to_cpp_type(self, ty: str) -> str:
        return str(ty_to_cpp(ty))

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return _run_once

    def get_device_interface(self) -> object:
        return SimpleNamespace(Event=_Event, synchronize=lambda: None)

    def get_empty_cache_for_benchmark(self) -> None:
        """Return no buffer, since there is no device cache to flush."""

    def clear_cache(self, cache: None) -> None:
        """Do nothing, since there is no device cache to flush."""


def _run_once(kernel_call: Callable[[], object], *, quantiles: Sequence[float], **_: object) -> list[float]:
    """Check one configuration of an autotuned kernel, and give it the same time as all the others.

    Time on the CPU driver says nothing about a GPU. With a tie, every run chooses the first one that fits.
    """
    kernel_call()
    return [1.0] * len(quantiles)


def _require_host_arguments(kernel: Kernel, arguments: Sequence[Argument]) -> None:
    for name, data, tensor, *_ in arguments:
        if not data:
            raise ArgumentError(
                f"on this architecture, argument {name} of {kernel.name} is a tensor map, which only "
                "Triton's launcher for GPUs can make; unset TRITON_OVERRIDE_ARCH"
            )
        if (device := getattr(tensor, "device", None)) and device.type != "cpu":
            raise ArgumentError(
                f"argument {name} of {kernel.name} is on {device}, but the CPU driver takes host tensors"
            )
