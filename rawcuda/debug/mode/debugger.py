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

    _locate = staticmethod(here)

    def __init__(self, driver: str | raw.Driver | None = None, **options: int) -> None:
        checked, inner = Options.checked(dict(options)), raw.load(driver).driver
        cu = inner._monitor.cu if isinstance(inner, Debugger) else raw.load(inner)
        self._monitor: Monitor = Monitor(self, cu, checked)
        self.location: str = f"{cu.driver.location}, in debug mode"
        if hasattr(cu.driver, "_host_address"):
            self._host_address = cu.driver._host_address

    def resolve(self, symbol: str, version: int, argtypes: Sequence[Any] | None) -> Callable[..., int] | None:
        """As `raw.Driver` has it."""
        return self._monitor.resolve(symbol, version, argtypes)
