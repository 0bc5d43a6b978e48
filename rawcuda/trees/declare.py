"""C structs that are declared as Python classes, with one annotation for each field."""

from __future__ import annotations

import inspect
import sys
import typing
from contextlib import ExitStack
from functools import partial
from types import GenericAlias, NoneType
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import Resource
from rawcuda.core.types.cxx import read_type
from rawcuda.core.types.dtypes import NARROW_FLOATS, DType, device_dtype, ml_dtype, narrow_float_name
from rawcuda.errors import ArgumentError
from rawcuda.trees.kinds import (
    MAX_TYPE_DEPTH,
    Kind,
    LayoutReport,
    Member,
    Numbers,
    PointerTo,
    StructBase,
    StructLayout,
)
from rawcuda.trees.upload import pack_by_value

_SCALAR_TYPES = [np.dtype(code).type for code in "?bBhHiIlLqQefdFD"]
_MAX_ALIGNMENT = 256  # The driver aligns an allocation to no more than this.

if TYPE_CHECKING:
    from typing_extensions import TypeAliasType, TypeVarTuple

    # Such a field takes values of several Python types, so a type checker sees it as Any.
    _Target = TypeVar("_Target")
    _Lengths = TypeVarTuple("_Lengths")
    Pointer = TypeAliasType("Pointer", Any, type_params=(_Target,))
    Array = TypeAliasType("Array", Any, type_params=(_Target, _Lengths))
else:

    class Pointer:
        """`Pointer[T]` is `T*`, and `Pointer[None]` is `void*`."""

        __class_getitem__ = classmethod(GenericAlias)

    class Array:
        """`Array[T, 3]` is `T[3]`. An array of numbers or vectors may have several lengths."""

        __class_getitem__ = classmethod(GenericAlias)


class alignas(NamedTuple):
    """The alignment of one field, as in `Annotated[np.int32, alignas(16)]`."""

    nbytes: int


class Struct(StructBase):
    """A C struct. Each annotation is a field, and `class Name(Struct, alignas=32)` aligns the whole.

    Give the fields by position or by name, or assign them later. Each needs a value before the upload.
    """

    def __init_subclass__(cls, *, alignas: int = 1) -> None:
        if (inherited := getattr(cls, "__layout__", None)) and inherited.field_names:
            raise ArgumentError(
                f"{cls.__name__} cannot inherit fields, whose C++ layout varies; embed the struct"
            )
        names = _field_names(cls)
        if reserved := [name for name in names if hasattr(Struct, name) or name == "__layout__"]:
            raise ArgumentError(f"{cls.__name__}.{reserved[0]} has a name that Struct itself uses")
        cls.__layout__ = StructLayout(cls, names, _checked_alignment(alignas), partial(_read_members, cls))

    def __init__(self, /, *values: Any, **fields: Any) -> None:
        if type(self) is Struct:
            raise ArgumentError("Struct itself has no fields; declare a subclass")
        names = self.__layout__.field_names
        if len(values) > len(names):
            raise ArgumentError(f"{type(self).__name__} has {len(names)} fields, got {len(values)} values")
        vars(self).update(zip(names, values, strict=False))
        for name, value in fields.items():
            if name in vars(self):
                raise ArgumentError(f"{type(self).__name__} got two values for {name!r}")
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in (names := self.__layout__.field_names):
            raise ArgumentError(f"{type(self).__name__} has no field {name!r}; it has {', '.join(names)}")
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        names = (name for name in self.__layout__.field_names if hasattr(self, name))
        fields = ", ".join(f"{name}={_shallow_repr(getattr(self, name))}" for name in names)
        return f"{type(self).__name__}({fields})"

    def _nbytes(self) -> int:
        return self.__layout__.nbytes

    def _pack(self, context: Resource, *, may_upload: bool) -> tuple[bytes, dict[int, Buffer]]:
        return pack_by_value(context, self, may_upload)

    @classmethod
    def _as_dtype(cls) -> DType:
        return layout(cls).dtype


def layout(struct: type[Struct]) -> LayoutReport:
    """Return a struct's C++ layout, which has `nbytes`, `alignment`, `offsets` and `dtype`.

    Printing it gives a table. Raises ArgumentError if the declaration has a mistake.
    """
    if not (isinstance(struct, type) and issubclass(struct, Struct)) or struct is Struct:
        raise ArgumentError(f"layout takes a subclass of Struct, got {struct!r}")
    return struct.__layout__.report


def vector_type(name: str) -> Numbers | None:
    """Return the CUDA vector type that has a name such as `float4`, or None if there is none."""
    cxx = read_type(name) if name.isidentifier() else None
    if cxx is None or cxx.scalar is None or not cxx.lanes:
        return None
    return Numbers(name, _for_arithmetic(cxx.scalar), (cxx.lanes,), cxx.target_alignment)


def _field_names(cls: type[Struct]) -> tuple[str, ...]:
    """Evaluate the annotations of a class that is being defined, and return their names."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        # Python 3.14 allows unquoted names of classes that are not defined yet. Those become forward
        # references. Everything else is evaluated now, before a variable in it can change. An annotation
        # looks in its class first, so there the class's own name hides any earlier class of that name.
        with ExitStack() as undo:
            if cls.__name__ not in vars(cls):
                setattr(cls, cls.__name__, cls)
                undo.callback(delattr, cls, cls.__name__)
            cls.__annotations__ = get_annotations(cls, format=Format.FORWARDREF)
    return tuple(inspect.get_annotations(cls))


def _read_members(cls: type[Struct]) -> list[Member]:
    """Resolve the names in a struct's annotations, and return its fields as they are declared."""

    def scope(struct: type) -> tuple[str, str]:
        return struct.__module__, struct.__qualname__.rpartition(".")[0]

    # Structs that are declared inside one function can name each other, although they are not globals.
    siblings = {other.__name__: other for other in Struct.__subclasses__() if scope(other) == scope(cls)}
    try:
        hints = typing.get_type_hints(cls, localns=siblings | {cls.__name__: cls}, include_extras=True)
    except (NameError, RecursionError) as error:
        raise ArgumentError(f"cannot read the fields of {cls.__name__}: {error}") from None
    members = []
    for name in cls.__layout__.field_names:
        try:
            members.append(_member(name, hints[name]))
        except ArgumentError as error:
            raise ArgumentError(f"{cls.__name__}.{name}: {error}") from None
    return members


def _member(name: str, hint: Any) -> Member:
    alignment = 1
    if typing.get_origin(hint) is Annotated:
        hint, *notes = typing.get_args(hint)
        alignment = max(
            [1, *(_checked_alignment(note.nbytes) for note in notes if isinstance(note, alignas))]
        )
    return Member(name, *_kind_and_length(hint, 0), alignment)


def _kind_and_length(hint: Any, depth: int) -> tuple[Kind, int | None]:
    """Return the type that an annotation means, with its length if it is an array of pointers or structs."""
    if getattr(typing.get_origin(hint), "__name__", None) != "Array":
        return _kind(hint, depth), None
    element, *given = typing.get_args(hint)
    lengths = [typing.get_args(n)[0] if typing.get_origin(n) is Literal else n for n in given]
    if not lengths or not all(isinstance(length, int) and length > 0 for length in lengths):
        raise ArgumentError("an Array has a type and then positive lengths, as in Array[np.float32, 3]")
    kind = _kind(element, depth + 1)
    if isinstance(kind, Numbers):
        name = kind.name + "".join(f"[{length}]" for length in lengths)
        return Numbers(name, kind.dtype, (*lengths, *kind.shape), kind.alignment), None
    if len(lengths) > 1:
        raise ArgumentError("an Array of pointers or structs has one length")
    return kind, lengths[0]


def _kind(hint: Any, depth: int) -> Kind:
    """Return the type that an annotation means. `depth` counts the `Pointer` and `Array` around it."""
    if depth > MAX_TYPE_DEPTH:
        raise ArgumentError(f"Pointer and Array are nested more than {MAX_TYPE_DEPTH} levels deep")
    origin = getattr(typing.get_origin(hint), "__name__", None)
    if isinstance(hint, Numbers):
        return hint
    if origin == "Pointer" and len(arguments := typing.get_args(hint)) == 1:
        return PointerTo(None if arguments[0] in (None, NoneType) else _kind(arguments[0], depth + 1))
    if origin == "Array":
        kind, length = _kind_and_length(hint, depth)
        if length:
            raise ArgumentError("an Array of pointers or structs can only be a field itself")
        return kind
    if isinstance(hint, type) and issubclass(hint, Struct) and hint is not Struct:
        return hint.__layout__
    if (dtype := _number_dtype(hint)) is not None:
        # A complex number is aligned to its whole size, as a float2 or a double2 is.
        return Numbers(dtype.name, dtype, (), dtype.itemsize)
    raise ArgumentError(
        f"{getattr(hint, '__name__', hint)} is no C type; use a NumPy number such as np.int32, "
        "ml_dtypes.bfloat16, a vector such as float4, a Struct, Pointer[...] or Array[...]"
    )


def _number_dtype(hint: Any) -> DType | None:
    """Return the dtype of an annotation that names a number, or None for any other annotation."""
    if isinstance(hint, np.dtype):
        hint = _for_arithmetic(hint).type
    is_scalar_type = isinstance(hint, type) and issubclass(hint, np.generic)
    if hint is bool or (is_scalar_type and (hint in _SCALAR_TYPES or hint.__name__ in NARROW_FLOATS)):
        return device_dtype(hint)
    return None


def _for_arithmetic(dtype: DType) -> DType:
    """Return a narrow float as `ml_dtypes` spells it, so that its values come back as numbers."""
    return ml_dtype(name) if (name := narrow_float_name(dtype)) else dtype


def _checked_alignment(nbytes: int) -> int:
    if nbytes not in [2**power for power in range(_MAX_ALIGNMENT.bit_length())]:
        raise ArgumentError(f"alignas takes a power of two up to {_MAX_ALIGNMENT}, got {nbytes!r}")
    return int(nbytes)


def _shallow_repr(value: object) -> str:
    """Describe a field's value without following its links, which may form a cycle or a very long chain."""
    if isinstance(value, Struct):
        return f"<{type(value).__name__}>"
    return f"<list of {len(value)}>" if isinstance(value, list | tuple) else repr(value)
