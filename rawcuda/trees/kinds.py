"""The C types that a struct's fields can have, and how C++ lays a struct out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np


@dataclass(frozen=True)
class Numbers:
    """A number, a vector or a fixed array of either."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    alignment: int

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


@dataclass(frozen=True)
class PointerTo:
    """`target` is None for `void*`, whose values say for themselves what they are."""

    target: Kind | None
    nbytes = alignment = 8

    @property
    def name(self) -> str:
        return f"{self.target.name if self.target else 'void'}*"


class Field(NamedTuple):
    name: str
    kind: Kind
    length: int | None  # of a fixed array of pointers or structs
    offset: int

    @property
    def nbytes(self) -> int:
        return self.kind.nbytes * (self.length or 1)

    def places_in(self, records: Any) -> Any:
        """The offset of each of its elements, in each of the records at an array of offsets."""
        return (
            records[:, None] + np.arange(self.offset, self.offset + self.nbytes, self.kind.nbytes)
        ).ravel()


class Member(NamedTuple):
    """A field as it is declared."""

    name: str
    kind: Kind
    length: int | None
    alignment: int


class StructLayout:
    """Where a struct's fields lie. `str()` of it is a table."""

    def __init__(self, cls: Any, alignment: int) -> None:
        self.name: str = cls.__name__
        self._cls = cls
        self._least_alignment = alignment

    @cached_property
    def alignment(self) -> int:
        return max([self._least_alignment, *(max(m.alignment, m.kind.alignment) for m in self._members)])

    @cached_property
    def nbytes(self) -> int:
        end = self._fields[-1].offset + self._fields[-1].nbytes if self._fields else 1
        return end + -end % self.alignment

    @property
    def offsets(self) -> Mapping[str, int]:
        return {field.name: field.offset for field in self._fields}

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """For NumPy, with each pointer as a uint64."""
        formats = [(dtype_of(f.kind), (f.length,) if f.length else ()) for f in self._fields]
        spec: Any = {"names": [*self.offsets], "formats": formats, "offsets": [*self.offsets.values()]}
        dtype: np.dtype[Any] = np.dtype(spec | {"itemsize": self.nbytes})
        return dtype

    def __str__(self) -> str:
        lines, end = (
            [f"struct {self.name}: {self.nbytes} bytes, aligned to {self.alignment}", "offset  size"],
            0,
        )
        for field in [*self._fields, None]:
            if padding := (field.offset if field else self.nbytes) - end:
                lines.append(f"{end:6} {padding:5}  (padding)")
            if field:
                length = f"[{field.length}]" if field.length else ""
                lines.append(f"{field.offset:6} {field.nbytes:5}  {field.name}: {field.kind.name}{length}")
                end = field.offset + field.nbytes
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<layout of {self.name}>"

    @cached_property
    def _members(self) -> list[Member]:
        """Read late, since a pointer may name a struct that is declared further down."""
        members: list[Member] = self._cls._read_members()
        return members

    @cached_property
    def _fields(self) -> list[Field]:
        fields, end = [], 0
        for name, kind, length, alignment in self._members:
            fields.append(Field(name, kind, length, end + -end % max(alignment, kind.alignment)))
            end = fields[-1].offset + fields[-1].nbytes
        return fields

    @cached_property
    def _links(self) -> list[Field]:
        """The fields that are pointers or structs."""
        return [field for field in self._fields if not isinstance(field.kind, Numbers)]

    @cached_property
    def _depth(self) -> int:
        """How deep structs are embedded in it."""
        return 1 + max((f.kind._depth for f in self._fields if isinstance(f.kind, StructLayout)), default=0)


Kind: TypeAlias = Numbers | PointerTo | StructLayout


def dtype_of(kind: Kind) -> np.dtype[Any]:
    if isinstance(kind, Numbers):
        return np.dtype((kind.dtype, kind.shape))
    return np.dtype(np.uint64) if isinstance(kind, PointerTo) else kind.dtype


def fields_of(struct: StructLayout) -> list[Field]:
    """Return a struct's fields in the order of their declaration."""
    return struct._fields
