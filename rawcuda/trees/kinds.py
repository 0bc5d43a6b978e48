"""The C types that a struct's fields can have, and how C++ lays a struct out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from rawcuda.core.extension import DeviceStruct
from rawcuda.core.types.dtypes import DType
from rawcuda.errors import ArgumentError

# This limits how deep types nest by value. It does not limit the depth of data, such as a list's length.
MAX_TYPE_DEPTH = 100


@dataclass(frozen=True)
class Numbers:
    """The type of a number, of a vector such as `float4`, or of a fixed array of either."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    alignment: int

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


@dataclass(frozen=True)
class PointerTo:
    """A pointer type. `target` is None for `void*`, which takes its type from the value that it is given."""

    target: Kind | None
    nbytes = alignment = 8

    @property
    def name(self) -> str:
        return f"{self.target.name if self.target else 'void'}*"


class Member(NamedTuple):
    """A field as it is declared, before it has an offset."""

    name: str
    kind: Kind
    length: int | None
    alignment: int


class Field(NamedTuple):
    """A field at its offset in a struct. Only a fixed array of pointers or structs has a `length`."""

    name: str
    kind: Kind
    length: int | None
    offset: int

    @property
    def nbytes(self) -> int:
        return self.kind.nbytes * (self.length or 1)

    def element_offsets(self, record_offsets: Any) -> Any:
        """Return the offset of each element of this field, in each of the records at an array of offsets."""
        within_record = np.arange(self.offset, self.offset + self.nbytes, self.kind.nbytes)
        return (record_offsets[:, None] + within_record).ravel()


class StructBase(DeviceStruct):
    """The part of `Struct` that uploads and downloads need."""

    # A name with double underscores cannot collide with the user's field names.
    __layout__: ClassVar[StructLayout]


class StructLayout:
    """A struct type, with its fields at the offsets that C++ gives them.

    The declaration is read on first use, because a pointer may name a struct that is declared later.
    """

    def __init__(
        self, cls: type[StructBase], names: tuple[str, ...], alignment: int, read: Callable[[], list[Member]]
    ) -> None:
        self.cls, self.name, self.field_names = cls, cls.__name__, names
        self._min_alignment, self._read_members = alignment, read

    @cached_property
    def members(self) -> list[Member]:
        return self._read_members()

    @cached_property
    def depth(self) -> int:
        """The number of levels of structs in this one, counting itself.

        Raises ArgumentError if a struct contains itself, or if there are too many levels.
        """
        # This maps each struct of one level to the structs that it is embedded in.
        level: dict[StructLayout, tuple[StructLayout, ...]] = {self: ()}
        for depth in range(1, MAX_TYPE_DEPTH + 1):
            level = {
                member.kind: (*outers, struct)
                for struct, outers in level.items()
                for member in struct.members
                if isinstance(member.kind, StructLayout)
            }
            if not level:
                return depth
            if name := next((struct.name for struct, outers in level.items() if struct in outers), None):
                raise ArgumentError(f"{name} contains itself; use Pointer[{name!r}]")
        raise ArgumentError(f"{self.name} embeds structs more than {MAX_TYPE_DEPTH} levels deep; use Pointer")

    @cached_property
    def alignment(self) -> int:
        self.depth  # noqa: B018 (This refuses a declaration for which the recursion below would not end.)
        return max([self._min_alignment, *(max(m.alignment, m.kind.alignment) for m in self.members)])

    @cached_property
    def fields(self) -> list[Field]:
        fields, end = [], 0
        for name, kind, length, alignment in self.members:
            fields.append(Field(name, kind, length, end + -end % max(alignment, kind.alignment)))
            end = fields[-1].offset + fields[-1].nbytes
        return fields

    @cached_property
    def links(self) -> list[Field]:
        """The fields that are pointers or structs."""
        return [field for field in self.fields if not isinstance(field.kind, Numbers)]

    @cached_property
    def nbytes(self) -> int:
        alignment = self.alignment
        end = self.fields[-1].offset + self.fields[-1].nbytes if self.fields else 1
        return end + -end % alignment

    @cached_property
    def dtype(self) -> DType:
        """The struct as a NumPy record, in which each pointer is a uint64."""
        description: Any = {
            "itemsize": self.nbytes,
            "names": self.field_names,
            "formats": [(dtype_of(f.kind), (f.length,) if f.length else ()) for f in self.fields],
            "offsets": [field.offset for field in self.fields],
        }
        dtype: DType = np.dtype(description)
        return dtype

    @cached_property
    def has_pointers(self) -> bool:
        return any(holds_pointers(field.kind) for field in self.links)

    @cached_property
    def report(self) -> LayoutReport:
        offsets = {field.name: field.offset for field in self.fields}
        return LayoutReport(self.name, self.nbytes, self.alignment, offsets, self.dtype, self.fields)


@dataclass(frozen=True, eq=False)
class LayoutReport:
    """What `layout` returns: where a struct's fields lie. Printing it gives a table with the padding."""

    name: str
    nbytes: int
    alignment: int
    offsets: Mapping[str, int]
    dtype: DType
    _fields: list[Field]

    def __str__(self) -> str:
        lines = [f"struct {self.name}: {self.nbytes} bytes, aligned to {self.alignment}", "offset  size"]
        end = 0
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


Kind: TypeAlias = Numbers | PointerTo | StructLayout


def dtype_of(kind: Kind) -> DType:
    """Return the dtype of one value of a type. A pointer is a uint64."""
    if isinstance(kind, Numbers):
        return np.dtype((kind.dtype, kind.shape))
    return np.dtype(np.uint64) if isinstance(kind, PointerTo) else kind.dtype


def holds_pointers(kind: Kind) -> bool:
    """Return whether a type is a pointer, or a struct with a pointer anywhere in it."""
    return kind.has_pointers if isinstance(kind, StructLayout) else isinstance(kind, PointerTo)


def fields_of(struct: StructLayout) -> list[Field]:
    """Return a struct's fields in the order of their declaration."""
    return struct.fields
