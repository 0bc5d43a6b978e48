"""One instruction while it is being lowered: its modifiers, and its operands as readers and writers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from rawcuda.cpu.executor import special
from rawcuda.cpu.executor.code import (
    BasicBlock,
    InvalidError,
    Routine,
    SharedVariable,
    UnknownInstructionError,
    UnsupportedError,
)
from rawcuda.cpu.executor.scope import Fixed, Framed, Meaning, Opaque, Scope
from rawcuda.cpu.executor.types import DTYPES
from rawcuda.cpu.executor.wave import FRAME_START, Reader, Register, Step, Wave, Writer
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Element, ExactFloat, Group, Instruction, Memory, Name, Operand

if TYPE_CHECKING:
    from rawcuda.cpu.executor.program import Program

_Handler = TypeVar("_Handler", bound=Callable[["Site"], Step])
_COMPONENTS = {**dict(zip("xyzw", range(4), strict=True)), **dict(zip("rgba", range(4), strict=True))}

HANDLERS: dict[str, list[tuple[Collection[str] | None, Callable[[Site], Step]]]] = {}
ENDS_A_BLOCK: set[str] = set()


def lowers(
    opcodes: str, *, types: Collection[str] | None = None, ends_block: bool = False
) -> Callable[[_Handler], _Handler]:
    """Register a handler for some opcodes, or for those of them whose last type is among `types`."""

    def register(handler: _Handler) -> _Handler:
        for opcode in opcodes.split():
            HANDLERS.setdefault(opcode, []).append((types, handler))
            if ends_block:
                ENDS_A_BLOCK.add(opcode)
        return handler

    return register


class Address(NamedTuple):
    space: str  # "global", "shared", "local" or "generic"
    base: Reader
    offset: int


class Site:
    def __init__(
        self,
        instruction: Instruction,
        scope: Scope,
        routine: Routine,
        program: Program,
        block: BasicBlock,
        following: BasicBlock,
    ) -> None:
        self.instruction = instruction
        self.opcode = instruction.opcode
        self.unread = list(instruction.modifiers)
        self.scope = scope
        self.routine = routine
        self.program = program
        self.block = block
        self.following = following  # where threads go on from an instruction that ends its block
        self.reads: list[Register] = []
        self.writes: list[Register] = []

    def option(self, *choices: str) -> str | None:
        """Take the first modifier that is one of these. One that no handler takes is an error."""
        found = next((modifier for modifier in self.unread if modifier in choices), None)
        if found:
            self.unread.remove(found)
        return found

    def flag(self, name: str) -> bool:
        return self.option(name) is not None

    def choice(self, *choices: str) -> str:
        if found := self.option(*choices):
            return found
        raise UnknownInstructionError(f"'{self.opcode}' needs one of .{', .'.join(choices)}")

    def ignore(self, *prefixes: str) -> None:
        self.unread = [modifier for modifier in self.unread if not modifier.startswith(prefixes)]

    def operands(self, *counts: int) -> tuple[Operand, ...]:
        found = self.instruction.operands
        if len(found) not in counts:
            raise InvalidError(
                f"'{self.opcode}' takes {' or '.join(map(str, counts))} operands, not {len(found)}"
            )
        return found

    def compute(
        self, function: Callable[..., Lanes], result: str, *sources: str, wider: bool = False
    ) -> Step:
        """The step of an instruction that gives its first operand a function of the others."""
        target, *operands = self.operands(1 + len(sources))
        readers = [
            self.read(operand, source, wider=wider) for operand, source in zip(operands, sources, strict=True)
        ]
        write = self.write(target, result, wider=wider)
        if len(readers) == 2:
            left, right = readers
            return lambda wave: write(wave, function(left(wave), right(wave)))
        return lambda wave: write(wave, function(*[read(wave) for read in readers]))

    def read(self, operand: Operand | Register, type_name: str, *, wider: bool = False) -> Reader:
        """`wider` lets a register be wider than the type, as it may be for ld, st and cvt."""
        dtype = DTYPES[type_name]
        if isinstance(operand, float) and type_name[0] in "us":
            raise InvalidError(f"'{self.opcode}' needs an integer here, and {operand} is a float")
        if isinstance(operand, int | float):
            constant = _immediate(operand, dtype)
            return lambda _wave: constant
        if (
            isinstance(operand, Name)
            and operand.name in special.REGISTERS
            and not self.scope.find(operand.name)
        ):
            source = special.REGISTERS[operand.name]
            return lambda wave: wave.own(source(wave.batch)).astype(dtype, copy=False)
        if isinstance(operand, Element):
            return _read_address(self._element_address(operand), dtype)
        meaning = self.meaning(operand)
        if not isinstance(meaning, Register):
            assert isinstance(operand, Name)
            return _read_address(self._address_of(operand, meaning), dtype)

        register = self._checked(meaning, dtype, wider)
        self.reads.append(register)
        if isinstance(operand, Name) and operand.negated:
            return lambda wave: ~wave[register]
        if isinstance(operand, Name) and operand.offset:
            step = _immediate(operand.offset, dtype)
            return lambda wave: wave[register].view(dtype) + step
        if register.dtype == dtype:
            return itemgetter(register)
        if register.dtype.itemsize == dtype.itemsize:
            return lambda wave: wave[register].view(dtype)
        return lambda wave: wave[register].astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, operand: Operand | Register, type_name: str, *, wider: bool = False) -> Writer:
        """The writer converts integers of any width, and takes anything else as bits of the type's size."""
        if operand == Name("_"):
            return lambda _wave, _values: None
        dtype, meaning = DTYPES[type_name], self.meaning(operand)
        if not isinstance(meaning, Register):
            raise InvalidError(f"the result of '{self.opcode}' must be a register")
        register = self._checked(meaning, dtype, wider)
        self.writes.append(register)
        stored = register.dtype
        narrow = dtype if dtype.kind == "i" else np.dtype(bool if dtype.kind == "b" else f"u{dtype.itemsize}")

        def write(wave: Wave, values: Lanes) -> None:
            if values.itemsize != dtype.itemsize or values.dtype.kind == "b":
                values = values.astype(narrow, copy=False)
            wave[register] = (
                values.view(stored)
                if stored.itemsize == dtype.itemsize
                else values.view(narrow).astype(stored)
            )

        return write

    def elements(self, operand: Operand, count: int | None = None) -> Sequence[Operand | Register]:
        """The parts of a vector operand, or any other operand alone."""
        parts: Sequence[Operand | Register] = [operand]
        if isinstance(operand, Group):
            parts = operand.items
        elif isinstance(operand, Name) and isinstance(meaning := self.scope.find(operand.name), list):
            parts = meaning
        elif isinstance(operand, Name) and f"{operand.name}.w" in special.REGISTERS:
            parts = [Name(f"{operand.name}.{component}") for component in "xyzw"]
        if count not in (None, len(parts)):
            raise InvalidError(f"'{self.opcode}' needs a vector of {count} here")
        return parts

    def result_pair(self, operand: Operand, first: str, second: str) -> tuple[Writer, Writer]:
        """For `d|p`, of which `|p` is optional."""
        is_pair = isinstance(operand, Group) and operand.kind == "|"
        one, other = self.elements(operand, 2) if is_pair else (operand, Name("_"))
        return self.write(one, first), self.write(other, second)

    def address(self, operand: Operand, space: str | None) -> Address:
        """A memory operand. Constants and a kernel's parameters are in read-only global memory."""
        if isinstance(operand, Element):
            return self._element_address(operand)
        if not isinstance(operand, Memory):
            raise InvalidError(f"'{self.opcode}' needs an address in brackets")
        in_frame = "global" if self.routine.declaration.is_kernel else "local"
        space = {None: "generic", "const": "global", "param": in_frame}.get(space, space) or "generic"
        if operand.base is None:
            return Address(space, self.read(operand.offset, "u64"), 0)
        meaning = self.meaning(name := Name(operand.base, operand.offset))
        if not isinstance(meaning, Register):
            return self._address_of(name, meaning)
        if meaning.dtype.itemsize < 4:
            raise InvalidError(f"{meaning.name} is too narrow for an address")
        self.reads.append(meaning)
        return Address(space, itemgetter(meaning), operand.offset)

    def meaning(self, operand: Operand | Register) -> Meaning:
        if isinstance(operand, Register):
            return operand
        if not isinstance(operand, Name):
            raise InvalidError(f"'{self.opcode}' needs a name as this operand")
        name, _, component = operand.name.partition(".")
        meaning = self.scope.find(name)
        if component and isinstance(meaning, list) and _COMPONENTS.get(component, 4) < len(meaning):
            return meaning[_COMPONENTS[component]]
        if isinstance(meaning, Opaque) or (meaning is None and name.startswith(special.UNSUPPORTED)):
            raise UnsupportedError
        if meaning is None or component:
            raise InvalidError(f"Unknown symbol '{operand.name}'")
        return meaning

    def _element_address(self, element: Element) -> Address:
        array = self.meaning(Name(element.array))
        if not isinstance(array, Fixed | Framed | SharedVariable):
            raise InvalidError(f"'{element.array}' is not an array in memory")
        size = array.element_bytes
        space, start, offset = self._address_of(Name(element.array, element.offset * size), array)
        if element.register is None:
            return Address(space, start, offset)
        register = self.meaning(Name(element.register))
        if not isinstance(register, Register) or register.dtype.kind == "b":
            raise InvalidError(f"the index '{element.register}' must be an integer register")
        index = self.read(register, f"s{8 * register.dtype.itemsize}")
        return Address(space, lambda wave: start(wave) + index(wave).astype(np.uint64) * size, offset)

    def _address_of(self, name: Name, meaning: Meaning) -> Address:
        offset = name.offset
        if isinstance(meaning, Framed):
            if meaning.space == "arguments":
                return Address(
                    "global", lambda wave: wave.batch.launch.arguments_address, meaning.offset + offset
                )
            self.reads.append(FRAME_START)
            return Address("local", itemgetter(FRAME_START), meaning.offset + offset)
        if isinstance(meaning, SharedVariable):
            self.routine.shared.add(meaning)
        elif not isinstance(meaning, Fixed | Routine):
            raise InvalidError(f"'{name.name}' has no value or address")
        space = "shared" if isinstance(meaning, SharedVariable) else "global"
        return Address(space, self.read(meaning.address, "u64"), offset)

    def _checked(self, register: Register, dtype: np.dtype[Any], wider: bool) -> Register:
        size = register.dtype.itemsize
        fits = size == dtype.itemsize or (wider and size > dtype.itemsize)
        if not fits or (register.dtype.kind == "b") != (dtype.kind == "b"):
            raise InvalidError(f"register {register.name} has the wrong type for '{self.opcode}'")
        return register


def _read_address(address: Address, dtype: np.dtype[Any]) -> Reader:
    _, base, offset = address
    return lambda wave: (base(wave) + np.uint64(offset % 2**64)).astype(dtype)


def _immediate(value: int | float, dtype: np.dtype[Any]) -> Lanes:
    if dtype.kind == "b":
        return np.array([bool(value)])
    if isinstance(value, ExactFloat) and value.nbytes <= dtype.itemsize:
        value = value.bits
    elif isinstance(value, float) or dtype.kind == "f":
        if dtype.itemsize < 2:
            raise InvalidError(f"{value} is no 8-bit value")
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array([value]).astype(f"f{dtype.itemsize}").view(dtype)
    return np.array([value % 2**64], np.uint64).astype(f"u{dtype.itemsize}").view(dtype)


def constant_bytes(value: int | float, type_name: str) -> bytes:
    return bytes(_immediate(value, DTYPES[type_name]).data)
