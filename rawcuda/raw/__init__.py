"""The CUDA driver's C API under its C names.

    cu = rawcuda.raw.load()
    cu.cuInit(0)                        # raises CudaError on failure
    status = cu.unchecked.cuInit(0)     # returns the status

Structs, handles, enums and constants are attributes of this module.
"""

import importlib
from typing import TYPE_CHECKING

from rawcuda.raw.generated import constants
from rawcuda.raw.generated.constants import *  # noqa: F403
from rawcuda.raw.loader import load as load

if TYPE_CHECKING:
    from rawcuda.raw.api import Api as Api
    from rawcuda.raw.api import Driver as Driver
    from rawcuda.raw.generated.enums import *  # noqa: F403
    from rawcuda.raw.generated.structs import *  # noqa: F403
else:
    # These take 35 ms to build, so each waits until one of its names is asked for.
    def _late_modules() -> object:
        names = ("generated.structs", "api", "generated.enums")
        return (importlib.import_module(f"{__name__}.{name}") for name in names)

    def __dir__() -> list[str]:
        late = (name for module in _late_modules() for name in module.__all__)
        return ["load", *(name for name in vars(constants) if not name.startswith("_")), *late]

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return __dir__()
        for module in _late_modules() if not name.startswith("_") else ():
            if name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
