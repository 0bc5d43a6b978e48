"""Pointer structures: C structs declared in Python, and `ctx.upload_tree`.

    class Node(Struct):
        position: float4
        weights: Array[np.float32, 3]
        next: Pointer["Node"]

CUDA's vector types, from `char1` to `double4_32a`, are attributes of this module.
"""

from typing import Any

from rawcuda.trees.declare import Array, Pointer, Struct, alignas, layout, vector_type
from rawcuda.trees.flat import Flat
from rawcuda.trees.tree import Tree

__all__ = ["Array", "Flat", "Pointer", "Struct", "Tree", "alignas", "layout"]


def __getattr__(name: str) -> Any:
    if found := vector_type(name):
        return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
