"""The base classes and the decorator that the modules in `generated` are built on."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeVar, cast

_Pointee = TypeVar("_Pointee", bound="ctypes._CData")
_Stub = TypeVar("_Stub", bound=Callable[..., object])

if TYPE_CHECKING:
    # `Ref[T]` is what ctypes accepts for a `T*`, and `Address` is what it accepts for a `void*`.
    Ref: TypeAlias = _Pointee | ctypes._Pointer[_Pointee] | ctypes.Array[_Pointee] | ctypes._CArgObject | None
    Address: TypeAlias = int | bytes | ctypes._CData | ctypes._CArgObject | None


class Handle(ctypes.c_void_p):
    """An opaque driver handle. Each kind has a subclass, so that a stream is refused as a context."""

    def __int__(self) -> int:
        return self.value or 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value or 0:#x})"


class OverAligned(ctypes.Structure):
    """A struct that is declared with `alignas`. It aligns its own memory, because ctypes would not."""

    __slots__ = ()
    _alignment_: ClassVar[int]

    def __new__(cls, *_values: Any, **_fields: Any) -> Self:
        storage = ctypes.create_string_buffer(ctypes.sizeof(cls) + cls._alignment_)
        return cls.from_buffer(storage, -ctypes.addressof(storage) % cls._alignment_)


class Declaration:
    """The signature of one driver function, and the CUDA version in which it has that signature.

    It is a descriptor on a `Table`. The first access binds the function and stores it in the table's instance
    dictionary, so that later accesses are plain attribute look-ups.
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
    """A class whose attributes are `Declaration`s. A subclass says how each becomes a callable."""

    def _bind(self, declaration: Declaration) -> Callable[..., object]:
        raise NotImplementedError


def declare(symbol: str, version: int, *argtypes: Any) -> Callable[[_Stub], _Stub]:
    """Return a decorator that replaces a typed stub with a `Declaration`. Editors still see the stub."""
    return lambda stub: cast(Any, Declaration(stub, symbol, version, argtypes))
