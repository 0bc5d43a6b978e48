"""The CPU driver's side of the seam: ctypes arguments in, a status out."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from rawcuda import raw
from rawcuda.cpu import calls, interrupts
from rawcuda.cpu.status import StatusError
from rawcuda.cpu.system import System
from rawcuda.errors import ArgumentError
from rawcuda.raw.arguments import declarations, reader

_MOST_DEVICES = 64


class CpuDriver:
    """A machine with some simulated devices; by default `RAWCUDA_CPU_DEVICES` of them, or one.

    `memory_bytes` is each device's capacity. Host memory is taken only as it is allocated.
    """

    location = "the CPU driver"

    def __init__(self, *, devices: int | None = None, memory_bytes: int = 4 << 30) -> None:
        source, count = "devices", str(devices)
        if devices is None:
            source, count = "RAWCUDA_CPU_DEVICES", os.environ.get("RAWCUDA_CPU_DEVICES", "").strip() or "1"
        if not count.isdecimal() or not 1 <= int(count) <= _MOST_DEVICES:
            raise ArgumentError(f"{source} takes 1 to {_MOST_DEVICES}, got {count}")
        if not isinstance(memory_bytes, int) or memory_bytes < 1:
            raise ArgumentError(f"memory_bytes takes a positive integer, got {memory_bytes!r}")
        self._system = System(int(count), memory_bytes)

    def _host_address(self, address: int) -> tuple[int, object]:
        """Where the host has the byte at a device address, and what keeps that there. DLPack uses it."""
        with self._system.lock:
            region = self._system.space.find(address, 0)
            if region is None or region.store is None:
                raise BufferError(f"the CPU driver has no memory at {address:#x}")
            return region.store.bytes.ctypes.data + region.offset + address - region.start, region.store

    def resolve(self, symbol: str, version: int, argtypes: Sequence[Any] | None) -> Callable[..., int] | None:
        """As `raw.Driver` has it."""
        declaration = declarations().get((symbol, version))
        if declaration is None:
            return None
        system, call = (
            self._system,
            calls.IMPLEMENTED.get(declaration.name) or calls.unsupported(declaration.name),
        )
        read = reader(declaration, is_bare=argtypes is None)

        def status_of(values: list[Any]) -> int:
            with system.lock:
                try:
                    return call(system, *values) or raw.CUDA_SUCCESS
                except StatusError as error:
                    system.log_failure(symbol, error)
                    return error.status

        def function(*arguments: Any) -> int:
            values = read(arguments)
            if system.is_forked():  # before the lock, which another thread may have held at the fork
                return raw.CUDA_ERROR_NOT_INITIALIZED
            return interrupts.deferring(lambda: status_of(values))

        return function
