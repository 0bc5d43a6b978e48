"""The protocol by which an object can be passed to a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.types.dtypes import DType
from rawcuda.core.types.layout import Region
from rawcuda.core.types.numbers import ConversionError
from rawcuda.text import counted


class Pointee(NamedTuple):
    """The data behind a pointer argument."""

    region: Region
    label: str
    # For a table of pointers, this says how many pointers deep its numbers lie, and what their dtype is.
    leads_to: tuple[int, DType] | None = None

    def require_addressable(self) -> None:
        """Raise ConversionError if the address alone would mislead a kernel."""
        if not (layout := self.region.layout).is_addressable_by_pointer:
            flaw = "transposed axes" if layout.is_transposed else "gaps or a reversed axis"
            raise ConversionError(
                f"got {self.label} with {flaw}, which a pointer cannot describe; "
                "copy it, or launch with strided=True and pass its strides"
            )


class ParameterSlot:
    """What an argument may ask about the parameter that it is given for."""

    nbytes: int
    is_struct = False  # The parameter is a struct by value, or nothing but its size is known.

    def check_pointee(self, pointee: Pointee) -> None:
        """Raise ConversionError unless the parameter can be a pointer to this data."""
        raise ConversionError(f"is no pointer, but got {pointee.label}")

    def refusal(self, value: object) -> ConversionError:
        """Return the error for a value of a type that the parameter never takes."""
        raise NotImplementedError

    def require_size(self, what: str, nbytes: int) -> None:
        """Raise ConversionError unless the parameter has this size. `what` names the argument."""
        if nbytes != self.nbytes:
            raise ConversionError(f"takes {counted(self.nbytes, 'byte')}, got {what} of {nbytes:,}")


class PackedArgument(NamedTuple):
    """The bytes that a kernel gets, and the resources that must stay alive while it runs."""

    data: bytes
    resources: Sequence[Resource] = ()


class KernelArgument:
    """The base of rawcuda's objects that can be passed to a kernel, such as buffers and structs."""

    __slots__ = ()

    def _as_argument(self, slot: ParameterSlot, user: Resource, is_strided: bool) -> PackedArgument:
        """Return this object as the argument for a parameter of a kernel in the module `user`.

        Raises ConversionError if it does not fit, and ClosedError if it is closed.
        """
        raise NotImplementedError
