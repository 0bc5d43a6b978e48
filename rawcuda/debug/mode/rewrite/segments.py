"""Cuts a function's body into segments: straight runs whose addresses are all known at their start."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rawcuda.debug.mode.rewrite.accesses import accesses_of
from rawcuda.debug.mode.rewrite.scopes import Scope, destinations, instructions_in, names_in
from rawcuda.debug.mode.rewrite.sites import Site
from rawcuda.ptx.syntax import Block, Instruction, Name

# These can be computed a second time at the start of a segment. The compiler then drops one of the two.
_PURE_OPCODES = {
    *("abs", "add", "and", "bfe", "bfi", "cvt", "cvta", "div", "lop3", "mad", "max", "min", "mov"),
    *("mul", "neg", "not", "or", "prmt", "rem", "selp", "setp", "shf", "shl", "shr", "sub", "xor"),
}
_CHANGING_REGISTERS = ("%clock", "%globaltimer", "%smid", "%warpid", "%pm")
# After one of these, a thread may not go on, or another may have freed a block of the heap.
_BOUNDARY_OPCODES = {"bar", "barrier", "bra", "brx", "call", "exit", "ret", "trap"}
# All of a segment's addresses are live at its start, so a long one would need too many registers.
_MAX_POINTERS = 8
_MAX_SUMS = 64


class Step(NamedTuple):
    """One instruction of a segment, with the accesses that it makes."""

    instruction: Instruction
    sites: list[Site]
    is_pure: bool  # Its result can be computed at the start of the segment.


class Segment(NamedTuple):
    """A run of instructions in one scope. The first and the last of them access memory."""

    scope: Scope
    steps: list[Step]
    sums: dict[str, tuple[str, int]]  # At its start, each of these registers is another one plus a constant.


def segments_of(
    block: Block, outer: Scope, sites_of: Callable[[Instruction, Scope], list[Site]]
) -> Iterator[Segment]:
    """Yield segments that together have all the checked accesses of a block."""
    scope = Scope(block.statements, outer)
    builder = _Builder(scope)
    for statement in block.statements:
        if isinstance(statement, Instruction) and statement.opcode not in _BOUNDARY_OPCODES:
            sites = sites_of(statement, scope)
            if not builder.can_take(statement, sites):
                yield from builder.finish()
            builder.take(statement, sites)
        elif isinstance(statement, Block) and _is_arithmetic(statement):
            for instruction, _ in instructions_in(statement, scope):
                builder.take(instruction, [], is_inner=True)
        else:
            yield from builder.finish()
            builder = _Builder(scope)
            if isinstance(statement, Block):
                yield from segments_of(statement, scope, sites_of)
    yield from builder.finish()


def constant_sum(instruction: Instruction, scope: Scope) -> tuple[str, int] | None:
    """Return the register and the constant that an instruction adds, or None if it does anything else."""
    match instruction:
        case Instruction("add", ("s32" | "u32" | "s64" | "u64",), (_, Name(base, 0), int(offset)), None):
            return (base, offset) if scope.register_type(base) else None
    return None


class _Builder:
    """Collects the steps of one segment after another, from code without labels or branches."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._segment = Segment(scope, [], {})
        self._late: set[str] = set()  # The values of these registers are not known at the segment's start.
        self._pointers: set[str] = set()
        self._sums: dict[str, tuple[str, int]] = {}

    def can_take(self, instruction: Instruction, sites: list[Site]) -> bool:
        needed = {instruction.guard.name} if instruction.guard and sites else set()
        for access in (site.access for site in sites if site.access):
            further = [access.nbytes, access.source_size, access.rows and access.rows.stride]
            needed |= {access.address.base or "", *(o.name for o in further if isinstance(o, Name))}
        return (
            not any(map(self._is_late, needed))
            and len(self._pointers | self._pointers_of(sites)) <= _MAX_POINTERS
        )

    def take(self, instruction: Instruction, sites: list[Site], *, is_inner: bool = False) -> None:
        written, steps = destinations(instruction), self._segment.steps
        if sites and not steps:
            self._segment.sums.update(self._sums)
        if sites or steps:
            is_pure = not is_inner and self._is_pure(instruction)
            steps.append(Step(instruction, sites, is_pure))
            (self._late.difference_update if is_pure else self._late.update)(map(_register_of, written))
            self._pointers |= self._pointers_of(sites)
        self._update_sums(written, None if is_inner else constant_sum(instruction, self._scope))

    def finish(self) -> list[Segment]:
        segment, self._segment = self._segment, Segment(self._scope, [], {})
        self._late, self._pointers = set(), set()
        while segment.steps and not segment.steps[-1].sites:
            segment.steps.pop()
        return [segment] if segment.steps else []

    def _is_late(self, name: str) -> bool:
        return _register_of(name) in self._late

    def _pointers_of(self, sites: list[Site]) -> set[str]:
        bases = (site.access.address.base or "" for site in sites if site.access)
        return {self._sums.get(base, (base,))[0] for base in bases}

    def _update_sums(self, written: list[str], new_sum: tuple[str, int] | None) -> None:
        if new_sum:
            base, offset = self._sums.get(new_sum[0], (new_sum[0], 0))
            self._sums.pop(written[0], None)
        newest = list(self._sums.items())[-_MAX_SUMS:]
        self._sums = {
            name: found for name, found in newest if name not in written and found[0] not in written
        }
        if new_sum and base != written[0]:
            self._sums[written[0]] = base, offset + new_sum[1]

    def _is_pure(self, instruction: Instruction) -> bool:
        operands = instruction.operands
        if instruction.opcode not in _PURE_OPCODES or instruction.guard or "cc" in instruction.modifiers:
            return False
        if not all(isinstance(operand, int | Name) for operand in operands):
            return False
        target, *inputs = names_in(operands)
        return (self._scope.register_type(target) or "f")[0] != "f" and not any(
            self._is_late(name) or name.startswith(_CHANGING_REGISTERS) for name in inputs
        )


def _register_of(name: str) -> str:
    """Return `v` for `v.x`, which is a part of that vector register."""
    return name.partition(".")[0]


def _is_arithmetic(block: Block) -> bool:
    """Return whether an inner block only computes, as those of cuda_fp16.h do. A segment can span it."""
    return all(
        statement.opcode not in _BOUNDARY_OPCODES and not accesses_of(statement)
        if isinstance(statement, Instruction)
        else getattr(statement, "space", None) == "reg"
        for statement in block.statements
    )
