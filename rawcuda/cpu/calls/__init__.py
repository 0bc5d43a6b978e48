"""The driver functions, under their C names. Importing each module registers its functions in IMPLEMENTED."""

from rawcuda.cpu.calls import (  # noqa: F401
    allocations,
    contexts,
    copies,
    devices,
    graphs,
    launches,
    linking,
    modules,
    pools,
    streams,
    virtual,
)
from rawcuda.cpu.calls.table import IMPLEMENTED, unsupported

__all__ = ["IMPLEMENTED", "unsupported"]
