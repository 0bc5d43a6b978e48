"""The entry point of the CPU driver. It turns ctypes arguments into values, and errors into statuses."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from rawcuda import raw
from rawcuda.cpu import calls, interrupts
from rawcuda.cpu.calls import contexts, pools
from rawcuda.cpu.calls.modules import Module
from rawcuda.cpu.calls.table import Call, with_checks
from rawcuda.cpu.context import Context
from rawcuda.cpu.status import StatusError
from rawcuda.cpu.system import System
from rawcuda.errors import ArgumentError
from rawcuda.raw.arguments import declarations, reader
from rawcuda.raw.capabilities import CAPABILITIES_SYMBOL, DriverCapabilities
from rawcuda.raw.kernel_checks import KernelChecker

_MAX_DEVICES = 64
_MAX_MULTIPROCESSORS = 256


class CpuDriver:
    """A driver whose devices are simulated on the CPU.

    `devices` is their number, which defaults to `RAWCUDA_CPU_DEVICES`, or else 1. `memory_bytes` is the
    capacity of each. Host memory is used only for what is allocated. `multiprocessors` is how many each
    device has, and defaults to `RAWCUDA_CPU_MULTIPROCESSORS`, or else 1.
    """

    location = "the CPU driver"

    def __init__(
        self, *, devices: int | None = None, memory_bytes: int = 4 << 30, multiprocessors: int | None = None
    ) -> None:
        devices = _read_count("devices", devices, _MAX_DEVICES)
        multiprocessors = _read_count("multiprocessors", multiprocessors, _MAX_MULTIPROCESSORS)
        if not isinstance(memory_bytes, int) or memory_bytes < 1:
            raise ArgumentError(f"memory_bytes takes a positive integer, got {memory_bytes!r}")
        self._system = System(devices, memory_bytes, multiprocessors)

    def resolve(self, symbol: str, version: int, argtypes: Sequence[Any] | None) -> Callable[..., int] | None:
        """Return the function for a symbol, or None if the API has no such symbol. See `raw.Driver`."""
        if symbol == CAPABILITIES_SYMBOL:
            return DriverCapabilities(
                checks_addresses=True,
                needs_ptx=True,
                host_address=self._host_address,
                wait_for_all_streams=self._wait_for_all_streams,
                set_usable_bytes=self._set_usable_bytes,
                check_module=self._check_module,
                track_initialization=self._track_initialization,
                describe_running_kernel=self._describe_running_kernel,
            ).report
        declaration = declarations().get((symbol, version))
        if declaration is None:
            return None
        call = calls.IMPLEMENTED.get(declaration.name) or calls.unsupported(declaration.name)
        read = reader(declaration, is_bare=argtypes is None)
        return lambda *arguments: self._run(symbol, call, *read(arguments))

    def _run(self, symbol: str, call: Call, *values: Any) -> int:
        """Make one driver call under the lock, and return its status. A failure is logged under `symbol`."""
        system = self._system
        # This check comes before the lock, because another thread may have held that when the process forked.
        if system.is_forked():
            return raw.CUDA_ERROR_NOT_INITIALIZED

        def run_locked() -> int:
            with system.lock:
                try:
                    return call(system, *values) or raw.CUDA_SUCCESS
                except StatusError as error:
                    system.log_failure(symbol, error)
                    return error.status

        return interrupts.run_deferring(run_locked)

    def _host_address(self, address: int) -> tuple[int, object]:
        """Return the host address of the byte at a device address, and an object that keeps it valid."""
        with self._system.lock:
            region = self._system.space.find(address, 0)
            if region is None or region.store is None:
                raise BufferError(f"the CPU driver has no memory at {address:#x}")
            region.store.unwritten = None  # The host may now write any of it.
            return region.store.bytes.ctypes.data + region.offset + address - region.start, region.store

    def _wait_for_all_streams(self) -> int:
        return self._run("cuCtxSynchronize", with_checks(contexts.wait_for_all_streams))

    def _set_usable_bytes(self, address: int, nbytes: int, stream: int) -> None:
        # This fails only if the block or the stream is gone, which the next call that uses them reports.
        self._run("set_usable_bytes", pools.set_usable_bytes, address, nbytes, stream)

    def _check_module(self, handle: int, checker: KernelChecker) -> None:
        with self._system.lock:
            self._system.find(handle, Module).program.checker = checker

    def _track_initialization(self) -> None:
        self._system.space.tracks_initialization = True

    def _describe_running_kernel(self) -> str:
        with self._system.lock:
            live = [target for target in self._system.objects.values() if isinstance(target, Context)]
            return "; ".join(describe() for context in live for describe in context.running_kernels)


def _read_count(name: str, given: int | None, limit: int) -> int:
    """Return a count that was given as an argument, or else in its environment variable, or else 1."""
    count = str(given)
    if given is None:
        name = f"RAWCUDA_CPU_{name.upper()}"
        count = os.environ.get(name, "").strip() or "1"
    if not count.isdecimal() or not 1 <= int(count) <= limit:
        raise ArgumentError(f"{name} takes 1 to {limit}, got {count}")
    return int(count)
