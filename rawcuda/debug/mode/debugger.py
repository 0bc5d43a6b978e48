"""The driver that debug mode puts in front of the real one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rawcuda import raw
from rawcuda.debug.mode.monitor import Monitor
from rawcuda.debug.mode.options import Options
from rawcuda.debug.mode.places import here


class Debugger:
    """Debug mode for one driver alone: `Context(driver=Debugger("cpu"))`. Its options are `enable`'s."""

    def __init__(self, driver: str | raw.Driver | None = None, **options: int) -> None:
        checked, cu = Options.checked(dict(options)), raw.load(raw.load(driver).driver)
        if isinstance(inner := cu.capabilities.debugger, Debugger):
            cu = inner._monitor.cu
        self._monitor: Monitor = Monitor(self, cu, checked)
        self.location: str = f"{cu.driver.location}, in debug mode"
        self._capabilities = cu.capabilities._replace(
            checks_addresses=True,
            checks_use_after_free=True,
            needs_ptx=True,
            caller_location=here,
            set_usable_bytes=None,
            wait_for_all_streams=self._monitor.wait_for_all_streams,
            debugger=self,
        )

    def resolve(self, symbol: str, version: int, argtypes: Sequence[Any] | None) -> Callable[..., int] | None:
        """As `raw.Driver` has it."""
        if symbol == raw.CAPABILITIES_SYMBOL:
            return self._capabilities.report
        return self._monitor.resolve(symbol, version, argtypes)
