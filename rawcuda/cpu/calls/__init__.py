"""The driver functions, under their C names. Importing each module registers its functions in IMPLEMENTED."""

from rawcuda.cpu.calls import (  # noqa: F401
    advice,
    allocations,
    captures,
    contexts,
    copies,
    devices,
    events,
    graphs,
    launches,
    linking,
    modules,
    pools,
    streams,
    tensor_maps,
    textures,
    virtual,
)
from rawcuda.cpu.calls.table import IMPLEMENTED, unsupported

__all__ = ["IMPLEMENTED", "unsupported"]
