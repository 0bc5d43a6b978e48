"""Resolves the pointers that lead to no node of their tree: to a buffer, to freed memory or to nowhere."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import Allocation, buffer_over, region_of, resource_of
from rawcuda.core.types.layout import Layout, Region
from rawcuda.errors import AddressError, ClosedError, Error
from rawcuda.spans import OverlappingSpans, Span
from rawcuda.trees import paths
from rawcuda.trees.kinds import Kind


@dataclass
class BrokenPointer:
    """The value of a pointer that leads nowhere valid. It is an error only if the root leads to it."""

    error_type: type[Error]
    problem: str

    def error(self, path: str) -> Error:
        return self.error_type(f"{path} {self.problem}")


# A resolver takes an address at which there is no node, and the type that the pointer should lead to.
Resolver: TypeAlias = Callable[[int, Kind | None], Buffer | BrokenPointer]


class _TargetSpan(Span):
    """The address range of an allocation that a tree was given a pointer into."""

    def __init__(self, allocation: Allocation) -> None:
        self.start, self.nbytes, self.label = allocation.address, allocation.nbytes, ""
        self.allocation = allocation


class OutsideTargets:
    """The buffers that a tree pointed to when it was uploaded."""

    def __init__(self, buffers: list[Buffer]) -> None:
        self._by_address = {region_of(buffer).address: buffer for buffer in buffers}

    def resolve(self, tree: Allocation, address: int) -> Buffer | BrokenPointer:
        """Return the value of a pointer from a tree to an address outside it."""
        given = self._by_address.get(address)
        if given and not given.closed:
            return given
        # Closed targets come first, because the driver may have reused their addresses.
        for span in self._spans.around(address):
            if (target := span.allocation).closed_reason and target in tree.targets:
                return BrokenPointer(ClosedError, f"points to {target.label} that {target.closed_reason}")
        if other := tree.state.addresses.find(address):
            return _rest_of(other, address)
        return BrokenPointer(
            AddressError, f"points to {address:#x}, which is neither in the tree nor in a live buffer"
        )

    @cached_property
    def _spans(self) -> OverlappingSpans[_TargetSpan]:
        """An index of the targets. It is built only once a pointer has moved or a target has been closed."""
        spans = OverlappingSpans[_TargetSpan]()
        for allocation in dict.fromkeys(
            resource_of(buffer) for _, buffer in sorted(self._by_address.items())
        ):
            spans.add(_TargetSpan(allocation))
        return spans


def refuse_broken_pointers(root: object, root_path: str, error_type: type[Error] = Error) -> None:
    """Raise the error of the nearest broken pointer that a downloaded value leads to, if it has this type."""

    def is_wanted(value: object) -> bool:
        return isinstance(value, BrokenPointer) and issubclass(value.error_type, error_type)

    found: Any = paths.find(root, is_wanted)
    if found:
        broken, path = found
        raise broken.error(root_path + path.removeprefix("root"))


def _rest_of(allocation: Allocation, address: int) -> Buffer:
    """Return an allocation from some address on, so that uploading it again stores the same pointer."""
    if address == allocation.address:
        return buffer_over(allocation)
    nbytes, dtype = allocation.address + allocation.nbytes - address, allocation.layout.dtype
    dtype = np.dtype(np.uint8) if nbytes % dtype.itemsize else dtype
    return Buffer(allocation, Region(address, Layout.packed(nbytes // dtype.itemsize, dtype)))
