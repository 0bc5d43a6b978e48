"""Executable code: basic blocks of closures, and the ways in which threads leave a basic block."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, TypeAlias

from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.registers import Register
from rawcuda.cpu.executor.threads import ActiveThreads, Writer
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Instruction


class Operation(NamedTuple):
    """One instruction, with the closure that runs it."""

    run: Step
    instruction: Instruction
    last_uses: tuple[Register, ...] = ()  # These registers are not needed afterwards, and can be freed.


@dataclass(eq=False)
class BasicBlock:
    """A run of instructions with no branch into or out of its middle.

    If it has no `terminator`, its threads go on to its only successor.
    """

    operations: list[Operation] = field(default_factory=list)
    terminator: Operation | None = None
    successors: list[BasicBlock] = field(default_factory=list)
    live_out: tuple[Register, ...] = ()  # It writes these registers, and another block may read them.
    writes_memory: bool = False
    rank: int = 0  # Of the blocks that have threads, the scheduler runs the one with the lowest rank.

    @cached_property
    def reachable(self) -> set[BasicBlock]:
        """The blocks that can run after this one, within its function."""
        found: set[BasicBlock] = set()
        frontier = list(self.successors)
        while frontier:
            if (block := frontier.pop()) not in found:
                found.add(block)
                frontier += block.successors
        return found


class SyncRule(Protocol):
    """Decides when the threads at a barrier or a warp instruction may continue, and what they receive.

    `values` has an array for each operand, with one element for each of `lanes`.
    """

    key: Hashable  # Threads at different instructions synchronize with each other if their keys are equal.
    is_barrier: bool

    def ready(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Lanes:
        """Return, for each waiting thread, whether all the threads that it waits for have arrived."""

    def results(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Sequence[Lanes]:
        """Return the values of the instruction's results, for threads that are ready."""

    def describe_missing(self, batch: Batch, lane: int, values: list[int], arrived: Lanes) -> str:
        """Say which threads a deadlocked thread is waiting for."""


class SyncPoint(NamedTuple):
    """An instruction at which threads wait for each other. It is the terminator of `block`."""

    rule: SyncRule
    writers: Sequence[Writer]
    results: list[Register]
    instruction: Instruction
    block: BasicBlock
    next_block: BasicBlock


class WaitingThreads(NamedTuple):
    """Threads that have reached a sync point, with the values of its operands."""

    point: SyncPoint
    depth: int
    lanes: Lanes
    values: list[Lanes]

    def where(self, chosen: Lanes) -> WaitingThreads:
        return self._replace(lanes=self.lanes[chosen], values=[values[chosen] for values in self.values])


class Jump(NamedTuple):
    """Threads that continue at another basic block. For a call or a return, the depth changes too."""

    target: BasicBlock
    depth: int
    lanes: Lanes


# A step runs one instruction. That of a terminator returns where its threads go next, leaving out any that
# have exited. Every other step returns None.
Transfers: TypeAlias = Sequence[Jump | WaitingThreads]
Step: TypeAlias = Callable[[ActiveThreads], Transfers | None]
