"""Reads PyTorch's and CuPy's arrays and streams directly, which is far cheaper than DLPack.

An adapter is chosen by an array's exact type, because a subclass can change what the attributes mean.
rawcuda never imports either library. An adapter finds its library once the program has imported it.
"""

from __future__ import annotations

from rawcuda.core.adapters.adapter import Adapter
from rawcuda.core.adapters.cupy import CuPyAdapter
from rawcuda.core.adapters.pytorch import PyTorchAdapter

__all__ = ["ADAPTERS", "PYTORCH", "Adapter", "adapter_for"]

PYTORCH = PyTorchAdapter()
ADAPTERS: list[Adapter] = [PYTORCH, CuPyAdapter()]


def adapter_for(value: object) -> Adapter | None:
    """Return the adapter that can read `value` directly, or None."""
    value_type = type(value)
    for adapter in ADAPTERS:
        if adapter.is_bound_by(value_type) and value_type in adapter.array_types:
            return adapter
    return None
