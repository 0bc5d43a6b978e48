"""The drivers that `raw`, which lies beneath them, cannot name itself."""

from __future__ import annotations

from rawcuda import raw
from rawcuda.core.device import devices
from rawcuda.errors import CudaError, DriverError
from rawcuda.raw.loader import DRIVERS


def _cpu() -> raw.Driver:
    from rawcuda.cpu import CpuDriver

    return CpuDriver()


def _auto() -> raw.Driver:
    try:
        has_gpu = bool(devices(driver="cuda"))
    except (DriverError, CudaError) as error:
        # A forked child has a GPU, and must hear why it cannot use it.
        if isinstance(error, CudaError) and error.code == raw.CUDA_ERROR_NOT_INITIALIZED:
            raise
        has_gpu = False
    return raw.load("cuda" if has_gpu else "cpu").driver


DRIVERS.update(cpu=_cpu, auto=_auto)
