"""The syntax tree of function bodies and initialisers."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

if TYPE_CHECKING:
    from rawcuda.ptx.variables import Variable


class ExactFloat(float):
    """A literal such as `0f3F800000`. It keeps its bits, since a Python float can alter a NaN's."""

    bits: int
    nbytes: int

    @classmethod
    def from_digits(cls, digits: str) -> Self:
        data = bytes.fromhex(digits)
        number = cls(*struct.unpack(">f" if len(data) == 4 else ">d", data))
        number.bits, number.nbytes = int(digits, 16), len(data)
        return number


class Name(NamedTuple):
    """A register, variable, function or label: `%r1`, `!%p`, `table+8`, `generic(table)`, `table[2]`."""

    name: str
    offset: int = 0
    negated: bool = False
    generic: bool = False
    mask: int | None = None  # `0xFF00(table)` is one byte of an address
    element: int = 0  # an offset that counts elements


class Memory(NamedTuple):
    """`[%rd1+8]`. Texture and tensor instructions put further operands inside the brackets."""

    base: str | None
    offset: int
    further: tuple[Operand, ...] = ()


class Group(NamedTuple):
    """Operands that stand together. `kind` is "{" for a vector, "(" for a call's list, "|" for a pair."""

    kind: str
    items: tuple[Operand, ...]


Operand: TypeAlias = int | float | Name | Memory | Group


class Location(NamedTuple):
    """A place in the compiler's input. `file` is a key of `Description.files`."""

    file: int
    line: int


class Instruction(NamedTuple):
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: Name | None
    line: int
    location: Location | None
    span: tuple[int, int]  # in the module's text


class Label(NamedTuple):
    name: str


class Directive(NamedTuple):
    """`.pragma`, `.callprototype`, `.calltargets` or `.branchtargets`, with its arguments as written."""

    name: str
    arguments: str


class Block(NamedTuple):
    """A scope in braces."""

    statements: tuple[Instruction | Label | Directive | Variable | Block, ...]
