"""The driver that debug mode puts in front of the real one."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from rawcuda import raw
from rawcuda.debug.mode.interceptors.table import Interceptor, Real, interceptor_for
from rawcuda.debug.mode.monitor import Monitor, capture_mode, monitor_of
from rawcuda.debug.mode.options import Options
from rawcuda.debug.mode.places import here
from rawcuda.errors import CudaError, KernelError
from rawcuda.raw.arguments import declarations, reader
from rawcuda.raw.declare import Declaration
from rawcuda.raw.failures import show_call, status_name

LOG = logging.getLogger("rawcuda.driver")


class Debugger:
    """A driver that puts another in debug mode, as in `Context(driver=Debugger("cpu"))`.

    It takes the same options as `enable`.
    """

    def __init__(self, driver: str | raw.Driver | None = None, **options: int) -> None:
        checked, cu = Options.checked(options), raw.load(raw.load(driver).driver)
        if inner := monitor_of(cu):
            cu = inner.cu
        if checked.uninitialized and cu.capabilities.track_initialization:
            cu.capabilities.track_initialization()
        self._monitor = monitor = Monitor(cu, checked)
        self.location: str = f"{cu.driver.location}, in debug mode"
        self._capabilities = cu.capabilities._replace(
            checks_addresses=True,
            checks_use_after_free=True,
            caller_location=here,
            set_usable_bytes=None,
            wait_for_all_streams=monitor.wait_for_all_streams,
            check_module=None,
            describe_running_kernel=monitor.describe_running_kernel,
            note_external_range=monitor.external_memory.note,
            wrap_launch_stub=monitor.arguments.wrap_stub,
            note_arguments=monitor.arguments.note,
            peek_stream=monitor.races.peek_stream if monitor.races else None,
            peek_event=monitor.races.peek_event if monitor.races else None,
            needs_ptx=cu.capabilities.needs_ptx or bool(checked.check_kernels),
            debugger=monitor,
        )

    def resolve(self, symbol: str, version: int, argtypes: Sequence[Any] | None) -> Callable[..., int] | None:
        """Return the checked form of a driver function, or None if the driver lacks it. See `raw.Driver`."""
        if symbol == raw.CAPABILITIES_SYMBOL:
            return self._capabilities.report
        monitor = self._monitor
        if (plain := monitor.cu.driver.resolve(symbol, version, argtypes)) is None:
            return None
        declaration = declarations()[symbol, version]
        read, interceptor = reader(declaration, is_bare=argtypes is None), interceptor_for(declaration)

        def intercepted(*arguments: Any) -> int:
            # The driver refuses a forked child anyway, and another thread may have held our locks at the
            # fork.
            if os.getpid() != monitor.process:
                return plain(*arguments)
            try:
                status = (
                    self._run(interceptor, declaration, read(arguments)) if interceptor else plain(*arguments)
                )
            except KernelError as error:
                _log(declaration, read(arguments), error.code)
                raise
            if LOG.isEnabledFor(logging.DEBUG):
                _log(declaration, read(arguments), status)
            return status

        return intercepted

    def _run(self, interceptor: Interceptor, declaration: Declaration, values: list[Any]) -> int:
        """Call an interceptor in relaxed capture mode, so that its own driver calls invalidate no capture."""
        cu = self._monitor.cu
        with capture_mode(cu, raw.CU_STREAM_CAPTURE_MODE_RELAXED) as callers_mode:
            try:
                return interceptor(self._monitor, Real(cu, declaration, callers_mode), *values)
            except KernelError:
                raise
            except CudaError as error:
                return error.code


def _log(declaration: Declaration, values: Sequence[object], status: int) -> None:
    outcome = status_name(status) if status else "CUDA_SUCCESS"
    LOG.debug("%s: %s -> %s", here(), show_call(declaration, values), outcome)
