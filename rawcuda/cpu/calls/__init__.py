"""The functions of the C API, under their C names, one group a file."""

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
