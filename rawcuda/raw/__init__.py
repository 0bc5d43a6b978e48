"""The CUDA driver's C API under its C names.

    cu = rawcuda.raw.load()
    cu.cuInit(0)                        # raises CudaError on failure
    status = cu.unchecked.cuInit(0)     # returns the status

Structs, handles, enums and constants are attributes of this module.
"""

import importlib
from typing import TYPE_CHECKING

from rawcuda.raw.capabilities import CAPABILITIES_SYMBOL as CAPABILITIES_SYMBOL
from rawcuda.raw.capabilities import DriverCapabilities as DriverCapabilities
from rawcuda.raw.generated import constants
from rawcuda.raw.generated.constants import *  # noqa: F403
from rawcuda.raw.loader import load as load

if TYPE_CHECKING:
    from rawcuda.raw.api import Api as Api
    from rawcuda.raw.api import Driver as Driver
    from rawcuda.raw.generated.enums import *  # noqa: F403
    from rawcuda.raw.generated.structs import *  # noqa: F403
else:
    # Importing these modules takes 35 ms, so each is imported only when one of its names is first used.
    def _lazy_modules() -> object:
        names = ("generated.structs", "api", "generated.enums")
        return (importlib.import_module(f"{__name__}.{name}") for name in names)

    def __dir__() -> list[str]:
        lazy = (name for module in _lazy_modules() for name in module.__all__)
        own = "load", "CAPABILITIES_SYMBOL", "DriverCapabilities"
        return [*own, *(name for name in vars(constants) if not name.startswith("_")), *lazy]

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return __dir__()
        for module in _lazy_modules() if not name.startswith("_") else ():
            if name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
