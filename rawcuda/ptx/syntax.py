"""The nodes of the syntax tree that function bodies and initialisers are parsed into."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

if TYPE_CHECKING:
    from rawcuda.ptx.variables import Variable

# The readers recurse, so they refuse scopes and expressions that nest deeper than this.
MAX_NESTING = 100


class ExactFloat(float):
    """A hexadecimal float literal, such as `0f3F800000`.

    It keeps its bits, because conversion to a Python float can change those of a NaN.
    """

    bits: int
    nbytes: int

    @classmethod
    def from_digits(cls, digits: str) -> Self:
        data = bytes.fromhex(digits)
        number = cls(*struct.unpack(">f" if len(data) == 4 else ">d", data))
        number.bits, number.nbytes = int(digits, 16), len(data)
        return number


class Name(NamedTuple):
    """A reference to a register, variable, function or label: `%r1`, `!%p`, `table+8` or `generic(table)`."""

    name: str
    offset: int = 0
    negated: bool = False
    generic: bool = False
    mask: int | None = None  # An initialiser can select one byte of an address, as in `0xFF00(table)`.


class Element(NamedTuple):
    """An element of an array, such as `table[2]` or `table[%r1+2]`. The index counts elements, not bytes."""

    array: str
    register: str | None
    offset: int


class Memory(NamedTuple):
    """An address in brackets, such as `[%rd1+8]`.

    Texture and tensor instructions put `further` operands inside the brackets.
    """

    base: str | None
    offset: int
    further: tuple[Operand, ...] = ()


class Group(NamedTuple):
    """Several operands that form one. `kind` is "{" for a vector, "(" for a call's list, or "|" for `d|p`."""

    kind: str
    items: tuple[Operand, ...]


Operand: TypeAlias = int | float | Name | Element | Memory | Group


class Location(NamedTuple):
    """A line of the compiler's input, from a `.loc` directive. `file` is a key of `Description.files`."""

    file: int
    line: int


class Instruction(NamedTuple):
    """One instruction, such as `@%p ld.global.u32 %r1, [%rd1];`."""

    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: Name | None
    line: int  # This is a line of the PTX, whereas `location` is a line of the compiler's input.
    location: Location | None
    span: tuple[int, int]  # These are its start and end in `Source.code`.
    inlined_at: tuple[Location, ...] = ()  # These are the calls that were inlined, the innermost first.


class Label(NamedTuple):
    """A label. It names the instruction or the directive that follows it."""

    name: str


class Directive(NamedTuple):
    """A `.pragma`, `.callprototype`, `.calltargets` or `.branchtargets`, with its arguments as text."""

    name: str
    arguments: str


class Block(NamedTuple):
    """The statements between a pair of braces, which form a scope."""

    statements: tuple[Instruction | Label | Directive | Variable | Block, ...]
