"""What the generated declarations are built from."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeVar, cast

_Pointee = TypeVar("_Pointee", bound="ctypes._CData")
_Stub = TypeVar("_Stub", bound=Callable[..., object])

if TYPE_CHECKING:
    # What ctypes takes for a `T*`, and for a `void*`.
    Ref: TypeAlias = _Pointee | ctypes._Pointer[_Pointee] | ctypes.Array[_Pointee] | ctypes._CArgObject | None
    Address: TypeAlias = int | bytes | ctypes._CData | ctypes._CArgObject | None


class Handle(ctypes.c_void_p):
    """An opaque driver handle. Each kind is its own type, so a stream does not pass for a context."""

    def __int__(self) -> int:
        return self.value or 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value or 0:#x})"


class OverAligned(ctypes.Structure):
    """A struct with `alignas`, which ctypes does not honour when it allocates."""

    __slots__ = ()
    _alignment_: ClassVar[int]

    def __new__(cls, *_values: Any, **_fields: Any) -> Self:
        room = ctypes.create_string_buffer(ctypes.sizeof(cls) + cls._alignment_)
        return cls.from_buffer(room, -ctypes.addressof(room) % cls._alignment_)


class Declaration:
    """One driver function, tied to the version that its signature comes from.

    As an attribute of a `Table` it binds on first use, and the bound function then shadows it.
    """

    def __init__(
        self, stub: Callable[..., object], symbol: str, version: int, argtypes: tuple[Any, ...]
    ) -> None:
        self.name = stub.__name__
        self.symbol = symbol
        self.version = version
        self.argtypes = argtypes
        self.parameters = stub.__code__.co_varnames[1 : stub.__code__.co_argcount]

    def __get__(self, table: Table | None, owner: type) -> object:
        if table is None:
            return self
        function = vars(table)[self.name] = table._bind(self)
        return function


class Table:
    """A set of declared functions, and a way to bind them."""

    def _bind(self, declaration: Declaration) -> Callable[..., object]:
        raise NotImplementedError


def declare(symbol: str, version: int, *argtypes: Any) -> Callable[[_Stub], _Stub]:
    """Turn a typed stub into a `Declaration`. Editors go on seeing the stub."""
    return lambda stub: cast(Any, Declaration(stub, symbol, version, argtypes))
