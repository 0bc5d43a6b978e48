"""Scopes, and the things that a name in a PTX function can refer to."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from rawcuda.cpu.executor.arguments import Slot
from rawcuda.cpu.executor.code import BasicBlock
from rawcuda.cpu.executor.errors import InvalidPtxError
from rawcuda.cpu.executor.registers import Register
from rawcuda.cpu.executor.types import DTYPES
from rawcuda.ptx import Function
from rawcuda.ptx.syntax import Directive, Instruction


class StaticVariable(NamedTuple):
    """A `.global` or `.const` variable. Its address is known once the module is loaded."""

    address: int
    element_bytes: int


class FrameVariable(NamedTuple):
    """A variable at an offset from an address that is known only at run time.

    If `space` is "local" or "param", the offset is from the start of the current call's frame. If it is
    "arguments", the variable is a kernel's parameter, and the offset is into the launch's arguments.
    """

    space: str
    offset: int
    nbytes: int
    element_bytes: int
    name: str = ""


class SharedVariable(NamedTuple):
    """A `.shared` variable. `nbytes` is 0 for dynamic shared memory, whose size each launch chooses."""

    label: str
    address: int
    nbytes: int
    element_bytes: int = 1


class OpaqueVariable:
    """A texture, sampler or surface. A module may declare one, but no kernel that uses it can run."""


@dataclass(eq=False)
class Routine:
    """A kernel or a device function. Lowering fills in all but the first two fields."""

    declaration: Function
    address: int
    entry: BasicBlock = field(default_factory=BasicBlock)
    parameters: list[Slot] = field(default_factory=list)
    results: list[Slot] = field(default_factory=list)
    frame_bytes: int = 0
    frame_alignment: int = 16
    register_count: int = 0  # This is the greatest number of registers that hold values at the same time.
    callees: set[Routine] = field(default_factory=set)
    calls_through_pointers: bool = False
    is_address_taken: bool = False  # A call through a pointer can reach only such a function.
    may_poll: bool = False  # It has a load or an atomic with which a thread can wait for another.
    may_spin_on_lock: bool = False
    shared_variables: set[SharedVariable] = field(default_factory=set)
    syscalls: set[str] = field(default_factory=set)
    unsupported: Instruction | None = None  # This is its first instruction that the executor cannot run.


# A vector register, or one of 128 bits, is a list of scalar registers. A label is a BasicBlock, or a
# Directive if it names a table or a prototype.
Symbol: TypeAlias = (
    Register
    | list[Register]
    | StaticVariable
    | FrameVariable
    | SharedVariable
    | OpaqueVariable
    | Routine
    | BasicBlock
    | Directive
)
# A pointer is held in a register, or is the address of a variable.
Pointer: TypeAlias = Register | StaticVariable | FrameVariable | SharedVariable


class Scope:
    """The names that a module, a parameter list or a block in braces declares."""

    def __init__(self, outer: Scope | None = None) -> None:
        self.symbols: dict[str, Symbol] = {}
        self._numbered_registers: dict[str, tuple[int, str, int]] = {}
        self._outer = outer

    def declare_register(self, name: str, ptx_type: str, components: int, count: int | None = None) -> None:
        """Declare one register, or the `count` registers of a declaration such as `%r<1000>`."""
        if count is None:
            self.symbols[name] = _make_register(name, ptx_type, components)
        else:
            # Compilers declare far more than they use, so `find` makes each one on demand.
            self._numbered_registers[name] = count, ptx_type, components

    def find(self, name: str) -> Symbol | None:
        """Look a name up in this scope, and then in the outer ones."""
        if name not in self.symbols and (numbered := re.fullmatch(r"(.*?)(\d{1,9})", name)):
            # The declared prefix may itself end in a digit, so every split of the digits has to be tried.
            for split in range(len(numbered[1]), len(name)):
                count, ptx_type, components = self._numbered_registers.get(name[:split], (0, "", 0))
                if int(name[split:]) < count:
                    self.symbols[name] = _make_register(name, ptx_type, components)
        if name in self.symbols:
            return self.symbols[name]
        return self._outer.find(name) if self._outer else None


def registers_of(symbol: Symbol) -> list[Register]:
    """Return the scalar registers that a symbol consists of. The list is empty if it is not a register."""
    if isinstance(symbol, Register):
        return [symbol]
    return symbol if isinstance(symbol, list) else []


def _make_register(name: str, ptx_type: str, components: int) -> Register | list[Register]:
    if ptx_type == "b128":
        ptx_type, components = "b64", 2
    if ptx_type not in DTYPES:
        raise InvalidPtxError(f"register '{name}' cannot have the type .{ptx_type}")
    registers = [Register(name, DTYPES[ptx_type]) for _ in range(components)]
    return registers if components > 1 else registers[0]
