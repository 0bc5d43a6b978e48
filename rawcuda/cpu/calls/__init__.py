"""The functions of the C API, under their C names, one group a file."""

from rawcuda.cpu.calls import allocations, contexts, copies, devices, launches, modules, streams, virtual  # noqa: F401
from rawcuda.cpu.calls.table import IMPLEMENTED, unsupported

__all__ = ["IMPLEMENTED", "unsupported"]
