"""Structs, declared with annotations."""

from __future__ import annotations

import inspect
import sys
import typing
from contextlib import ExitStack
from types import GenericAlias, NoneType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import DeviceStruct, Resource
from rawcuda.core.types.cxx import read_type
from rawcuda.errors import ArgumentError
from rawcuda.trees.kinds import Kind, Member, Numbers, PointerTo, StructLayout

if TYPE_CHECKING:
    from typing_extensions import TypeAliasType, TypeVarTuple

    # Each takes values of several Python types, so to a type checker it is Any.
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
    """For one field: `Annotated[np.int32, alignas(16)]`."""

    nbytes: int


class Struct(DeviceStruct):
    """A C struct. Each annotation is a field, and `class Name(Struct, alignas=32)` aligns the whole.

    Fields are given by position or by name, or assigned later. All must have values by the upload.
    """

    _layout: ClassVar[StructLayout]
    _names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, *, alignas: int = 1) -> None:
        if cls._names:
            raise ArgumentError(
                f"{cls.__name__} cannot inherit fields, whose C++ layout varies; embed the struct"
            )
        cls._names = _field_names(cls)
        if reserved := [name for name in cls._names if hasattr(Struct, name) or name == "_layout"]:
            raise ArgumentError(f"{cls.__name__}.{reserved[0]} has a name that Struct itself uses")
        cls._layout = StructLayout(cls, _checked_alignment(alignas))

    def __init__(self, /, *values: Any, **fields: Any) -> None:
        if type(self) is Struct:
            raise ArgumentError("Struct itself has no fields; declare a subclass")
        if len(values) > len(self._names):
            raise ArgumentError(
                f"{type(self).__name__} has {len(self._names)} fields, got {len(values)} values"
            )
        vars(self).update(zip(self._names, values, strict=False))
        for name, value in fields.items():
            if name in vars(self):
                raise ArgumentError(f"{type(self).__name__} got two values for {name!r}")
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._names:
            raise ArgumentError(
                f"{type(self).__name__} has no field {name!r}; it has {', '.join(self._names)}"
            )
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        fields = ", ".join(
            f"{name}={_briefly(getattr(self, name))}" for name in self._names if hasattr(self, name)
        )
        return f"{type(self).__name__}({fields})"

    def _nbytes(self) -> int:
        return self._layout.nbytes

    def _pack(self, context: Resource, *, may_upload: bool) -> tuple[bytes, dict[int, Buffer]]:
        from rawcuda.trees.tree import pack_by_value

        return pack_by_value(context, self, may_upload)

    @classmethod
    def _as_dtype(cls) -> np.dtype[Any]:
        return layout(cls).dtype

    @classmethod
    def _read_members(cls) -> list[Member]:
        # Structs that are declared in one function can name each other too.
        def scope(other: type) -> tuple[str, str]:
            return other.__module__, other.__qualname__.rpartition(".")[0]

        siblings = {other.__name__: other for other in Struct.__subclasses__() if scope(other) == scope(cls)}
        try:
            hints = typing.get_type_hints(cls, localns=siblings | {cls.__name__: cls}, include_extras=True)
        except NameError as error:
            raise ArgumentError(f"cannot read the fields of {cls.__name__}: {error}") from None
        members = []
        for name in cls._names:
            try:
                members.append(_member(name, hints[name]))
            except ArgumentError as error:
                raise ArgumentError(f"{cls.__name__}.{name}: {error}") from None
        _check_finite(cls, members)
        return members


def layout(struct: type[Struct]) -> StructLayout:
    """A struct's C++ layout, with `nbytes`, `alignment`, `offsets` and `dtype`. Print it for a table."""
    if not (isinstance(struct, type) and issubclass(struct, Struct)) or struct is Struct:
        raise ArgumentError(f"layout takes a subclass of Struct, got {struct!r}")
    struct._layout.nbytes  # noqa: B018 (a mistake in the declaration is raised now)
    return struct._layout


def vector_type(name: str) -> Numbers | None:
    cxx = read_type(name) if name.isidentifier() else None
    if cxx is None or cxx.scalar is None or not cxx.lanes:
        return None
    return Numbers(name, cxx.scalar, (cxx.lanes,), cxx.target_alignment)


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


def _member(name: str, hint: Any) -> Member:
    alignment = 1
    if typing.get_origin(hint) is Annotated:
        hint, *notes = typing.get_args(hint)
        alignment = max(
            [1, *(_checked_alignment(note.nbytes) for note in notes if isinstance(note, alignas))]
        )
    return Member(name, *_kind_and_length(hint), alignment)


def _kind_and_length(hint: Any) -> tuple[Kind, int | None]:
    if getattr(typing.get_origin(hint), "__name__", None) != "Array":
        return _kind(hint), None
    element, *given = typing.get_args(hint)
    lengths = [typing.get_args(n)[0] if typing.get_origin(n) is Literal else n for n in given]
    if not lengths or not all(isinstance(length, int) and length > 0 for length in lengths):
        raise ArgumentError("an Array has a type and then positive lengths, as in Array[np.float32, 3]")
    kind = _kind(element)
    if isinstance(kind, Numbers):
        name = kind.name + "".join(f"[{length}]" for length in lengths)
        return Numbers(name, kind.dtype, (*lengths, *kind.shape), kind.alignment), None
    if len(lengths) > 1:
        raise ArgumentError("an Array of pointers or structs has one length")
    return kind, lengths[0]


def _kind(hint: Any) -> Kind:
    origin = getattr(typing.get_origin(hint), "__name__", None)
    if isinstance(hint, Numbers):
        return hint
    if origin == "Pointer" and len(arguments := typing.get_args(hint)) == 1:
        return PointerTo(None if arguments[0] in (None, NoneType) else _kind(arguments[0]))
    if origin == "Array":
        kind, length = _kind_and_length(hint)
        if length:
            raise ArgumentError("an Array of pointers or structs can only be a field itself")
        return kind
    if isinstance(hint, type) and issubclass(hint, Struct) and hint is not Struct:
        return hint._layout
    if hint is bool or hint in _SCALARS:
        dtype = np.dtype(hint)
        # A complex number is laid out as a float2 or a double2.
        return Numbers(dtype.name, dtype, (), dtype.itemsize)
    raise ArgumentError(
        f"{getattr(hint, '__name__', hint)} is no C type; use a NumPy number such as np.int32, "
        "a vector such as float4, a Struct, Pointer[...] or Array[...]"
    )


_SCALARS = [np.dtype(code).type for code in "?bBhHiIlLqQefdFD"]


def _check_finite(cls: type[Struct], members: list[Member]) -> None:
    """A struct that embeds itself, however indirectly, has no size."""
    cls._layout._members = members  # so that the walk stops here
    frontier, seen = [member.kind for member in members], set()
    while frontier:
        if isinstance(kind := frontier.pop(), StructLayout) and kind not in seen:
            try:
                if kind is cls._layout:
                    raise ArgumentError(f"{cls.__name__} contains itself; use Pointer[{cls.__name__!r}]")
                frontier += [member.kind for member in kind._members]
            except ArgumentError:
                del cls._layout._members
                raise
            seen.add(kind)


def _checked_alignment(nbytes: int) -> int:
    # A device allocation itself is aligned to no more.
    if nbytes not in [2**power for power in range(9)]:
        raise ArgumentError(f"alignas takes a power of two up to 256, got {nbytes!r}")
    return int(nbytes)


def _briefly(value: object) -> str:
    """Without following links, which may go round in a circle or on for millions."""
    if isinstance(value, Struct):
        return f"<{type(value).__name__}>"
    return f"<list of {len(value)}>" if isinstance(value, list | tuple) else repr(value)
