"""Registers the named drivers, and the code that explains addresses, with `rawcuda.raw`.

`raw` is the lowest layer, so it cannot import the CPU driver or debug mode itself. Both are slow to import,
and are imported here only when they are first used.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from rawcuda import raw
from rawcuda.core.device import devices
from rawcuda.errors import CudaError, DriverError
from rawcuda.raw.declare import Declaration
from rawcuda.raw.failures import Explainer, Failures
from rawcuda.raw.libcuda import Libcuda
from rawcuda.raw.loader import DRIVERS


def _cpu_driver() -> raw.Driver:
    from rawcuda.cpu import CpuDriver

    return CpuDriver()


def _auto_driver() -> raw.Driver:
    """Return NVIDIA's driver if it sees a GPU, and otherwise the CPU driver."""
    try:
        has_gpu = bool(devices(driver="cuda"))
    except (DriverError, CudaError) as error:
        # A forked child gets this status. It does have a GPU, so it must be told why it cannot use it.
        if isinstance(error, CudaError) and error.code == raw.CUDA_ERROR_NOT_INITIALIZED:
            raise
        has_gpu = False
    return raw.load("cuda" if has_gpu else "cpu").driver


def _with_debug_mode(make: Callable[[], raw.Driver]) -> Callable[[], raw.Driver]:
    """Wrap a function that makes a driver, so that RAWCUDA_DEBUG puts the driver in debug mode."""

    def load() -> raw.Driver:
        if os.environ.get("RAWCUDA_DEBUG", "").strip() in ("", "0"):
            return make()
        from rawcuda.debug.mode.switch import debugged

        return debugged(make())

    return load


class _Explainer(Explainer):
    """Describes the addresses in error messages as `rawcuda.explain` does."""

    def of_address(self, api: raw.Api, address: object) -> str:
        from rawcuda.debug.explanation import explain_for

        return str(explain_for(address, [api]))

    def of_call(self, api: raw.Api, declaration: Declaration, arguments: Sequence[object]) -> str:
        try:
            from rawcuda.debug.explanation import about_call

            return about_call(api, declaration, arguments)
        except Exception:
            # This only adds a note to another error. A failure here, such as an import that
            # fails at exit, must not hide that error.
            return ""


DRIVERS.update(cuda=_with_debug_mode(Libcuda), cpu=_with_debug_mode(_cpu_driver), auto=_auto_driver)
Failures.explainer = _Explainer()
