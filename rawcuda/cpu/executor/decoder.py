"""Decodes the modifiers and operands of one instruction, for the handler that makes its closure."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rawcuda.cpu.executor.code import BasicBlock, Step, SyncPoint, SyncRule, Transfers, WaitingThreads
from rawcuda.cpu.executor.errors import InvalidPtxError, UnknownInstructionError, UnsupportedError
from rawcuda.cpu.executor.module_symbols import ModuleSymbols
from rawcuda.cpu.executor.registers import FRAME_START, Register
from rawcuda.cpu.executor.scope import (
    FrameVariable,
    OpaqueVariable,
    Pointer,
    Routine,
    Scope,
    SharedVariable,
    StaticVariable,
    Symbol,
)
from rawcuda.cpu.executor.special_registers import SPECIAL_REGISTERS, UNSUPPORTED_PREFIXES
from rawcuda.cpu.executor.threads import ActiveThreads, Reader, Writer
from rawcuda.cpu.executor.types import DTYPES, literal_array
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Element, Group, Instruction, Memory, Name, Operand

Handler: TypeAlias = Callable[["Decoder"], Step]

# Each opcode has a list of handlers, with the types that each one takes. None stands for any type.
HANDLERS: dict[str, list[tuple[Collection[str] | None, Handler]]] = {}
# These opcodes end a basic block.
TERMINATORS: set[str] = set()
# The threads of a warp wait for each other before one of these opcodes.
CONVERGING: set[str] = set()
# PTX discards a result that is written to this.
SINK = Name("_")

_COMPONENTS = {letter: index for letters in ("xyzw", "rgba") for index, letter in enumerate(letters)}


def lowers(
    opcodes: str, *, types: Collection[str] | None = None, terminator: bool = False, converges: bool = False
) -> Callable[[Handler], Handler]:
    """Register a handler for some space-separated opcodes. One such as `st.async` takes precedence over `st`.

    With `types`, the handler gets only the instructions whose last type modifier is one of those. With
    `terminator`, the instructions end their basic block, and their steps return where the threads go next.
    With `converges`, the threads of a warp wait for each other first.
    """

    def register(handler: Handler) -> Handler:
        for opcode in opcodes.split():
            HANDLERS.setdefault(opcode, []).append((types, handler))
            if terminator:
                TERMINATORS.add(opcode)
            if converges:
                CONVERGING.add(opcode)
        return handler

    return register


class Address(NamedTuple):
    """A memory operand. Each thread's address is its value of `base`, plus `offset`."""

    space: str  # It is "global", "shared", "local" or "generic".
    base: Reader
    offset: int
    pointer: Pointer | None = None  # The address is an offset from this.


class Decoder:
    """One instruction while it is being lowered.

    Its handler consumes the modifiers that it understands, and any that are left in `unread` are an error. It
    turns operands into readers and writers, which records their registers in `reads` and `writes`. The
    methods raise InvalidPtxError if the instruction does not have what they ask for.
    """

    def __init__(
        self,
        instruction: Instruction,
        scope: Scope,
        routine: Routine,
        module: ModuleSymbols,
        block: BasicBlock,
        next_block: BasicBlock,
    ) -> None:
        self.instruction = instruction
        self.opcode = instruction.opcode
        self.unread = list(instruction.modifiers)
        self.scope = scope
        self.routine = routine
        self.module = module
        self.block = block
        self.next_block = next_block  # It differs from `block` only if the instruction is a terminator.
        self.reads: list[Register] = []
        self.writes: list[Register] = []
        # A handler sets this if its results depend on other threads' operands. It takes the operands, and the
        # same with their uninitialised bits inverted. It returns each result's bits that depend on those.
        self.spread_unknown: Callable[[ActiveThreads, ActiveThreads], list[Lanes]] | None = None
        # A handler whose step also changes an mbarrier sets this to the rest, which the checks may run again.
        self.move_data: Callable[[ActiveThreads], object] | None = None

    def option(self, *choices: str) -> str | None:
        """Consume and return the first modifier that is one of `choices`, or return None."""
        found = next((modifier for modifier in self.unread if modifier in choices), None)
        if found:
            self.unread.remove(found)
        return found

    def flag(self, name: str) -> bool:
        """Consume an optional modifier, and return whether it was there."""
        return self.option(name) is not None

    def choice(self, *choices: str) -> str:
        """Consume and return the first modifier that is one of `choices`. There must be one."""
        if found := self.option(*choices):
            return found
        raise UnknownInstructionError(f"'{self.opcode}' needs one of .{', .'.join(choices)}")

    def vector_length(self) -> int:
        """Consume a modifier such as `.v4` and return its number, or return 1."""
        vector = self.option("v2", "v4", "v8")
        return int(vector[1]) if vector else 1

    def ignore(self, *prefixes: str) -> None:
        """Consume every modifier that starts with one of `prefixes`."""
        self.unread = [modifier for modifier in self.unread if not modifier.startswith(prefixes)]

    def operands(self, *counts: int) -> tuple[Operand, ...]:
        """Return the operands, whose number must be one of `counts`."""
        found = self.instruction.operands
        if len(found) not in counts:
            allowed = " or ".join(map(str, counts))
            raise InvalidPtxError(f"'{self.opcode}' takes {allowed} operands, not {len(found)}")
        return found

    def compute(
        self, function: Callable[..., Lanes], result_type: str, *source_types: str, wider: bool = False
    ) -> Step:
        """Return a step that sets the first operand to `function` of the others."""
        target, *sources = self.operands(1 + len(source_types))
        readers = [self.read(*source, wider=wider) for source in zip(sources, source_types, strict=True)]
        write = self.write(target, result_type, wider=wider)
        if len(readers) == 2:
            left, right = readers
            return lambda threads: write(threads, function(left(threads), right(threads)))
        return lambda threads: write(threads, function(*[read(threads) for read in readers]))

    def wait(self, rule: SyncRule, readers: Sequence[Reader], writers: Sequence[Writer] = ()) -> Step:
        """Return the step of a terminator at which threads wait until `rule` lets them continue."""
        point = SyncPoint(rule, writers, self.writes, self.instruction, self.block, self.next_block)
        self.block.successors.append(self.next_block)

        def step(threads: ActiveThreads) -> Transfers:
            values = [threads.broadcast(read(threads)) for read in readers]
            return [WaitingThreads(point, threads.depth, threads.lanes, values)]

        return step

    def read(self, operand: Operand | Register, ptx_type: str, *, wider: bool = False) -> Reader:
        """Return a function that reads an operand as `ptx_type`. A variable's value is its address.

        With `wider`, a register may be wider than the type, as PTX allows for `ld`, `st` and `cvt`.
        """
        dtype = DTYPES[ptx_type]
        if isinstance(operand, float) and ptx_type[0] in "us":
            raise InvalidPtxError(f"'{self.opcode}' needs an integer here, and {operand} is a float")
        if isinstance(operand, int | float):
            constant = literal_array(operand, dtype)
            return lambda _threads: constant
        if isinstance(operand, Element):
            return _read_address(self._element_address(operand), dtype)
        if (
            isinstance(operand, Name)
            and operand.name in SPECIAL_REGISTERS
            and not self.scope.find(operand.name)
        ):
            read_special = SPECIAL_REGISTERS[operand.name]
            return lambda threads: threads.select(read_special(threads.batch)).astype(dtype, copy=False)
        symbol = self.resolve(operand)
        if not isinstance(symbol, Register):
            assert isinstance(operand, Name)
            return _read_address(self._address_of(operand, symbol), dtype)

        register = self._check_type(symbol, ptx_type, wider)
        self.reads.append(register)
        if isinstance(operand, Name) and operand.negated:
            if ptx_type != "pred":
                raise InvalidPtxError(f"'{self.opcode}' cannot negate {operand.name}, which is no predicate")
            return lambda threads: ~threads[register]
        if isinstance(operand, Name) and operand.offset:
            offset = literal_array(operand.offset, dtype)
            return lambda threads: threads[register].view(dtype) + offset
        if register.dtype == dtype:
            return itemgetter(register)
        if register.dtype.itemsize == dtype.itemsize:
            return lambda threads: threads[register].view(dtype)
        return lambda threads: threads[register].astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, operand: Operand | Register, ptx_type: str, *, wider: bool = False) -> Writer:
        """Return a function that writes values of `ptx_type` to a register.

        It stores the bits of values of the type's size, and converts bools and integers of other sizes.
        """
        if operand == SINK:
            return lambda _threads, _values: None
        dtype, symbol = DTYPES[ptx_type], self.resolve(operand)
        if not isinstance(symbol, Register):
            raise InvalidPtxError(f"the result of '{self.opcode}' must be a register")
        register = self._check_type(symbol, ptx_type, wider)
        self.writes.append(register)
        stored = register.dtype
        # A signed type is sign-extended into a wider register, and any other type is zero-extended.
        integer = dtype if dtype.kind in "ib" else np.dtype(f"u{dtype.itemsize}")
        is_same_size = stored.itemsize == dtype.itemsize

        def write(threads: ActiveThreads, values: Lanes) -> None:
            if values.itemsize != dtype.itemsize or values.dtype.kind == "b":
                values = values.astype(integer, copy=False)
            threads[register] = values.view(stored) if is_same_size else values.view(integer).astype(stored)

        return write

    def write_pair(self, operand: Operand, first_type: str, second_type: str) -> tuple[Writer, Writer]:
        """Return the writers for a result of the form `d|p`, in which `|p` is optional."""
        first, second = self.elements(operand, 2) if is_pair(operand) else (operand, SINK)
        return self.write(first, first_type), self.write(second, second_type)

    def elements(self, operand: Operand, count: int | None = None) -> Sequence[Operand | Register]:
        """Return the components of a vector operand, or a list of just the operand if it is a scalar."""
        parts: Sequence[Operand | Register] = [operand]
        if isinstance(operand, Group):
            parts = operand.items
        elif isinstance(operand, Name) and isinstance(symbol := self.scope.find(operand.name), list):
            parts = symbol
        elif isinstance(operand, Name) and f"{operand.name}.w" in SPECIAL_REGISTERS:
            parts = [Name(f"{operand.name}.{component}") for component in "xyzw"]
        if count not in (None, len(parts)):
            raise InvalidPtxError(f"'{self.opcode}' needs a vector of {count} here, and got {len(parts)}")
        return parts

    def address(self, operand: Operand, space: str | None) -> Address:
        """Decode a memory operand. `space` is the instruction's state space, or None if it names none.

        Constants and a kernel's parameters are kept in read-only global memory, and a device function's
        parameters in local memory.
        """
        if isinstance(operand, Element):
            return self._element_address(operand)
        if not isinstance(operand, Memory):
            raise InvalidPtxError(f"'{self.opcode}' needs an address in brackets")
        param_space = "global" if self.routine.declaration.is_kernel else "local"
        space = {"const": "global", "param": param_space}.get(space, space) if space else "generic"
        if operand.base is None:
            return Address(space, self.read(operand.offset, "u64"), 0)
        symbol = self.resolve(name := Name(operand.base, operand.offset))
        if not isinstance(symbol, Register):
            return self._address_of(name, symbol)
        if symbol.dtype.itemsize < 4:
            raise InvalidPtxError(
                f"register {symbol.name} is too narrow for an address, which needs 32 or 64 bits"
            )
        self.reads.append(symbol)
        return Address(space, itemgetter(symbol), operand.offset, symbol)

    def resolve(self, operand: Operand | Register) -> Symbol:
        """Return what a name refers to. Raises UnsupportedError for a texture or a rare special register."""
        if isinstance(operand, Register):
            return operand
        if not isinstance(operand, Name):
            raise InvalidPtxError(f"'{self.opcode}' needs a name as this operand")
        name, _, component = operand.name.partition(".")
        symbol = self.scope.find(name)
        if component and isinstance(symbol, list) and _COMPONENTS.get(component, 4) < len(symbol):
            return symbol[_COMPONENTS[component]]
        if isinstance(symbol, OpaqueVariable) or (symbol is None and name.startswith(UNSUPPORTED_PREFIXES)):
            raise UnsupportedError
        if symbol is None or component:
            raise InvalidPtxError(f"Unknown symbol '{operand.name}'")
        return symbol

    def _element_address(self, element: Element) -> Address:
        array = self.resolve(Name(element.array))
        if not isinstance(array, StaticVariable | FrameVariable | SharedVariable):
            raise InvalidPtxError(f"'{element.array}' is not an array in memory")
        size = array.element_bytes
        space, start, offset, _ = self._address_of(Name(element.array, element.offset * size), array)
        if element.register is None:
            return Address(space, start, offset, array)
        register = self.resolve(Name(element.register))
        if not isinstance(register, Register) or register.dtype.kind == "b":
            raise InvalidPtxError(f"the index '{element.register}' must be an integer register")
        index = self.read(register, f"s{8 * register.dtype.itemsize}")
        return Address(
            space, lambda threads: start(threads) + index(threads).astype(np.uint64) * size, offset, array
        )

    def _address_of(self, name: Name, symbol: Symbol) -> Address:
        if isinstance(symbol, FrameVariable):
            offset = symbol.offset + name.offset
            if symbol.space == "arguments":
                return Address(
                    "global", lambda threads: threads.batch.launch.arguments_address, offset, symbol
                )
            self.reads.append(FRAME_START)
            return Address("local", itemgetter(FRAME_START), offset, symbol)
        if isinstance(symbol, SharedVariable):
            self.routine.shared_variables.add(symbol)
            return Address("shared", self.read(symbol.address, "u64"), name.offset, symbol)
        if isinstance(symbol, Routine):
            symbol.is_address_taken = True
        if isinstance(symbol, StaticVariable | Routine):
            variable = symbol if isinstance(symbol, StaticVariable) else None
            return Address("global", self.read(symbol.address, "u64"), name.offset, variable)
        raise InvalidPtxError(f"'{name.name}' has no value or address that '{self.opcode}' can use")

    def _check_type(self, register: Register, ptx_type: str, wider: bool) -> Register:
        dtype, size = DTYPES[ptx_type], register.dtype.itemsize
        fits = size == dtype.itemsize or (wider and size > dtype.itemsize)
        if not fits or (register.dtype.kind == "b") != (dtype.kind == "b"):
            actual = "is a predicate" if register.dtype.kind == "b" else f"has {8 * size} bits"
            raise InvalidPtxError(
                f"register {register.name} has the wrong type for '{self.opcode}': "
                f"it {actual}, and the operand is .{ptx_type}"
            )
        return register


def is_pair(operand: Operand) -> bool:
    """Return whether an operand has the form `d|p`."""
    return isinstance(operand, Group) and operand.kind == "|"


def _read_address(address: Address, dtype: np.dtype[Any]) -> Reader:
    _, base, offset, _ = address
    return lambda threads: (base(threads) + np.uint64(offset % 2**64)).astype(dtype)
