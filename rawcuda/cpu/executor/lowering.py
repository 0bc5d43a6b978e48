"""Turns one function's syntax tree into basic blocks of closures."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import instructions
from rawcuda.cpu.executor.code import (
    BasicBlock,
    InvalidError,
    Operation,
    Place,
    Routine,
    UnknownInstructionError,
    UnsupportedError,
)
from rawcuda.cpu.executor.flow import in_running_order
from rawcuda.cpu.executor.places import InFrame, InRegisters
from rawcuda.cpu.executor.scope import Framed, Scope, element_bytes, registers_of
from rawcuda.cpu.executor.site import ENDS_A_BLOCK, Site
from rawcuda.cpu.executor.validation import check_kernel, check_variable
from rawcuda.cpu.executor.wave import CALLER, FRAME_END, FRAME_START, FaultError, Reader, Register, Step, Wave
from rawcuda.ptx import Parameter, Variable
from rawcuda.ptx.description import body_of
from rawcuda.ptx.syntax import Block, Directive, Instruction, Label
from rawcuda.ptx.variables import register_count

if TYPE_CHECKING:
    from rawcuda.cpu.executor.program import Program

_KNOWN_PTX_VERSION = (9, 0)
_RETURN = Instruction("ret", (), (), None, 0, None, (0, 0))


class Lowering:
    def __init__(self, routine: Routine, program: Program) -> None:
        self._routine = routine
        self._program = program
        self._sites: dict[BasicBlock, list[Site]] = defaultdict(list)
        self._locals: list[tuple[Scope, Variable]] = []

    def run(self) -> None:
        routine, declaration = self._routine, self._routine.declaration
        scope = Scope(self._program.scope)
        if declaration.is_kernel:
            check_kernel(declaration, self._program.description)
            for p in declaration.parameters:
                scope.names[p.name] = Framed("arguments", p.offset, p.nbytes, element_bytes(p))
        else:
            routine.parameters = [self._place(scope, parameter) for parameter in declaration.parameters]
            routine.results = [self._place(scope, result) for result in declaration.results]
        outside = [register for meaning in scope.names.values() for register in registers_of(meaning)]

        # All declarations come first, since a branch may go forward.
        statements = [*self._declare(body_of(declaration), Scope(scope)), (scope, _RETURN)]
        # `.local` variables go last in the frame, so that running over their end is noticed.
        for inner, variable in self._locals:
            inner.names[variable.name] = self._allot("local", variable)
        routine.frame_bytes += -routine.frame_bytes % 16

        block = routine.entry
        for inner, statement in statements:
            if isinstance(statement, BasicBlock):
                block.successors.append(statement)
                block = statement
            else:
                block = self._lower(statement, inner, block)
        order = in_running_order(routine.entry)
        for block in order:
            block.rank = next(self._program.ranks)
        self._plan_registers(order, {FRAME_START, FRAME_END, CALLER, *outside})

    def _declare(self, body: Block, scope: Scope) -> Iterator[tuple[Scope, Instruction | BasicBlock]]:
        """Fill the scopes, and give the instructions and labelled blocks in order."""
        for previous, statement, following in zip(
            (None, *body.statements), body.statements, (*body.statements[1:], None), strict=False
        ):
            if isinstance(statement, Instruction):
                yield scope, statement
            elif isinstance(statement, Block):
                yield from self._declare(statement, Scope(scope))
            elif isinstance(statement, Variable):
                self._declare_variable(statement, scope)
            elif isinstance(statement, Label) and not _is_table(following):
                if isinstance(scope.names.get(statement.name), BasicBlock):
                    raise InvalidError(f"Duplicate definition of label '{statement.name}'")
                scope.names[statement.name] = block = BasicBlock()
                yield scope, block
            elif isinstance(previous, Label) and isinstance(statement, Directive) and _is_table(statement):
                scope.names[previous.name] = statement

    def _declare_variable(self, variable: Variable, scope: Scope) -> None:
        check_variable(variable)
        if variable.space == "reg":
            scope.declare_register(
                variable.name, variable.type, math.prod(variable.shape), register_count(variable)
            )
        elif variable.space == "local":
            self._locals.append((scope, variable))
        elif variable.space == "param":
            scope.names[variable.name] = self._allot("param", variable)
        else:
            self._program.declare(variable, scope)

    def _allot(self, space: str, variable: Variable | Parameter) -> Framed:
        self._routine.frame_alignment = max(self._routine.frame_alignment, variable.alignment)
        start = self._routine.frame_bytes + -self._routine.frame_bytes % max(variable.alignment, 8)
        self._routine.frame_bytes = start + (variable.nbytes or 0)
        return Framed(space, start, variable.nbytes or 0, element_bytes(variable))

    def _place(self, scope: Scope, parameter: Parameter) -> Place:
        if parameter.space == "param":
            scope.names[parameter.name] = slot = self._allot("param", parameter)
            return InFrame(slot.offset, slot.nbytes)
        scope.declare_register(parameter.name, parameter.type, math.prod(parameter.shape), None)
        return InRegisters(registers_of(scope.names[parameter.name]))

    def _lower(self, instruction: Instruction, scope: Scope, block: BasicBlock) -> BasicBlock:
        """Add an instruction to a block, and give the block that the next one belongs in."""
        ends_block = instruction.opcode in ENDS_A_BLOCK
        following = BasicBlock() if ends_block else block
        site = Site(instruction, scope, self._routine, self._program, block, following)
        try:
            guard = site.read(instruction.guard, "pred") if instruction.guard else None
            step = instructions.lower(site)
        except (InvalidError, UnsupportedError) as error:
            is_newer = self._program.description.version > _KNOWN_PTX_VERSION
            may_be_valid = is_newer and isinstance(error, UnknownInstructionError)
            if isinstance(error, InvalidError) and not may_be_valid:
                error.line = instruction.line
                raise
            self._routine.unsupported = self._routine.unsupported or instruction
            guard, step = None, _refuse
        self._sites[block].append(site)
        if ends_block:
            block.leave = Operation(
                _guarded_exit(step, guard, block, following) if guard else step, instruction
            )
            block.successors += [following] if guard else []
        else:
            if guard:
                site.reads += site.writes  # threads that skip it keep their values
            block.operations.append(
                Operation(_guarded(step, guard, site.writes) if guard else step, instruction)
            )
        return following

    def _plan_registers(self, blocks: list[BasicBlock], lasting: set[Register]) -> None:
        """Save to the frame only what another block may read, and drop the rest after its last use."""
        for block in blocks:
            written: set[Register] = set()
            for site in self._sites[block]:
                lasting.update(register for register in site.reads if register not in written)
                written.update(site.writes)
        most_passing = 0
        for block in blocks:
            sites, count = self._sites[block], len(block.operations)
            block.exports = tuple(lasting & {register for site in sites[:count] for register in site.writes})
            last_use = {
                register: place for place, site in enumerate(sites) for register in site.reads + site.writes
            }
            live: set[Register] = set()
            for place, site in enumerate(sites[:count]):
                live.update(touched := {*site.reads, *site.writes} - lasting)
                most_passing = max(most_passing, len(live))
                done = tuple(register for register in touched if last_use[register] == place)
                live.difference_update(done)
                block.operations[place] = block.operations[place]._replace(last_uses=done)
        self._routine.register_count = len(lasting) + most_passing


def _guarded(step: Step, guard: Reader, results: list[Register]) -> Step:
    def guarded(wave: Wave) -> None:
        passes = guard(wave)
        if passes.all():
            step(wave)
        elif passes.any():
            pick = np.flatnonzero(passes)
            step(part := wave.subset(pick))
            for register in results:
                merged = np.array(wave.each(wave[register]))
                merged[pick] = part[register]
                wave[register] = merged

    return guarded


def _guarded_exit(step: Step, guard: Reader, block: BasicBlock, following: BasicBlock) -> Step:
    def guarded(wave: Wave) -> None:
        passes = guard(wave)
        if passes.all():
            step(wave)
        elif not passes.any():
            wave.batch.jump(block, following, wave.depth, wave.lanes)
        else:
            wave.batch.jump(block, following, wave.depth, wave.lanes[~passes])
            step(wave.subset(np.flatnonzero(passes)))

    return guarded


def _refuse(wave: Wave) -> None:
    raise FaultError(
        wave.lanes[0], "the CPU driver does not run this instruction", raw.CUDA_ERROR_NOT_SUPPORTED
    )


def _is_table(statement: object) -> bool:
    """Whether a label before this names it, rather than a place in the code."""
    return isinstance(statement, Directive) and statement.name != "pragma"
