"""Functions in the form that they are run in."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from rawcuda.cpu.executor.wave import Register, Step, Wave
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx import Function
from rawcuda.ptx.syntax import Instruction


class Operation(NamedTuple):
    run: Step
    instruction: Instruction
    last_uses: tuple[Register, ...] = ()  # registers that can be dropped afterwards


@dataclass(eq=False)
class BasicBlock:
    """Straight-line code. `leave` sends each thread on, to a successor or into a wait, a call or an exit."""

    operations: list[Operation] = field(default_factory=list)
    leave: Operation | None = None
    successors: list[BasicBlock] = field(default_factory=list)
    exports: tuple[Register, ...] = ()  # written here, and read in some block before it is written there
    writes_memory: bool = False
    rank: int = 0  # lower runs first

    @cached_property
    def reachable(self) -> set[BasicBlock]:
        found: set[BasicBlock] = set()
        frontier = list(self.successors)
        while frontier:
            if (block := frontier.pop()) not in found:
                found.add(block)
                frontier += block.successors
        return found


class Place(Protocol):
    """Where an argument or a result is passed, in 8-byte words: a register, or a `.param` in the frame."""

    nbytes: int

    def get(self, wave: Wave, nbytes: int) -> list[Lanes]: ...

    def put(self, wave: Wave, words: list[Lanes]) -> None: ...


class SharedVariable(NamedTuple):
    name: str
    address: int
    nbytes: int  # 0 for dynamic shared memory
    element_bytes: int = 1


@dataclass(eq=False)
class Routine:
    """A kernel or a device function."""

    declaration: Function
    address: int
    entry: BasicBlock = field(default_factory=BasicBlock)
    parameters: list[Place] = field(default_factory=list)
    results: list[Place] = field(default_factory=list)
    frame_bytes: int = 0
    frame_alignment: int = 16
    register_count: int = 0  # the most that hold values at once
    callees: set[Routine] = field(default_factory=set)
    calls_through_pointers: bool = False
    shared: set[SharedVariable] = field(default_factory=set)
    services: set[str] = field(default_factory=set)  # "malloc", "vprintf", "lock" and so on
    unsupported: Instruction | None = None


class InvalidError(Exception):
    """PTX that a real driver would not load."""

    line = 0


class UnknownInstructionError(InvalidError):
    """An opcode, type or modifier that PTX 9.0 does not have. A later version may have it."""


class UnsupportedError(Exception):
    """Valid PTX that this executor does not run."""
