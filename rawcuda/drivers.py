"""What `raw` needs from the layers above it: drivers, debug mode and explanations. All load on first use."""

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


def _debugged_if_asked(make: Callable[[], raw.Driver]) -> Callable[[], raw.Driver]:
    def load() -> raw.Driver:
        if os.environ.get("RAWCUDA_DEBUG", "").strip() in ("", "0"):
            return make()
        from rawcuda.debug.mode.switch import debugged

        return debugged(make())

    return load


class _Explainer(Explainer):
    def of_address(self, api: raw.Api, address: object) -> str:
        from rawcuda.debug.explanation import explain_for

        return str(explain_for(address, [api]))

    def of_call(self, api: raw.Api, declaration: Declaration, arguments: Sequence[object]) -> str:
        try:
            from rawcuda.debug.explanation import about_call

            return about_call(api, declaration, arguments)
        except Exception:  # an import at exit, say. Nothing may hide the error that this is only a note on.
            return ""


DRIVERS.update(cuda=_debugged_if_asked(Libcuda), cpu=_debugged_if_asked(_cpu), auto=_auto)
Failures.explainer = _Explainer()
