"""Lowers a function: turns its syntax tree into basic blocks, with one closure for each instruction."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import instructions
from rawcuda.cpu.executor.arguments import FrameSlot, RegisterSlot, Slot
from rawcuda.cpu.executor.code import BasicBlock, Jump, Operation, Step, Transfers
from rawcuda.cpu.executor.decoder import CONVERGING, TERMINATORS, Decoder, Handler
from rawcuda.cpu.executor.errors import FaultError, InvalidPtxError, UnknownInstructionError, UnsupportedError
from rawcuda.cpu.executor.flow import in_running_order
from rawcuda.cpu.executor.instructions.warp import converge
from rawcuda.cpu.executor.module_symbols import ModuleSymbols
from rawcuda.cpu.executor.registers import CALLER, FRAME_END, FRAME_START, Register
from rawcuda.cpu.executor.scope import FrameVariable, Routine, Scope, registers_of
from rawcuda.cpu.executor.threads import ActiveThreads, Reader
from rawcuda.cpu.executor.types import element_bytes
from rawcuda.cpu.executor.validation import check_kernel, check_variable
from rawcuda.ptx import Parameter, Variable
from rawcuda.ptx.description import body_of
from rawcuda.ptx.syntax import Block, Directive, Instruction, Label
from rawcuda.ptx.variables import register_count

_KNOWN_PTX_VERSION = (9, 0)
# A function returns when it runs off its end.
_FINAL_RETURN = Instruction("ret", (), (), None, 0, None, (0, 0))


class Statement(NamedTuple):
    """The parts of a lowered instruction, which debug mode's checks put together in their own way."""

    decoder: Decoder
    guard: Reader | None
    step: Step  # It runs for all the threads that it is given, whatever their guard.
    inputs: tuple[Register, ...]  # These are the registers that `step` reads.


def lower_routine(routine: Routine, module: ModuleSymbols) -> dict[BasicBlock, list[Statement]]:
    """Fill in a routine from its body, and return the statements of each of its basic blocks.

    Raises InvalidPtxError, or ImageError for a syntax error.
    """
    lowering = _Lowering(routine, module)
    lowering.run()
    return lowering.statements


class _Lowering:
    """The state that is needed while one routine is lowered."""

    def __init__(self, routine: Routine, module: ModuleSymbols) -> None:
        self._routine = routine
        self._module = module
        self.statements: dict[BasicBlock, list[Statement]] = defaultdict(list)
        self._local_variables: list[tuple[Scope, Variable]] = []
        self._converged_block: BasicBlock | None = None  # Only whole warps enter this block.

    def run(self) -> None:
        routine, outer_scope = self._routine, self._declare_parameters()
        # Everything is declared before any instruction is decoded, because a branch may go forward.
        body = self._declare_block(body_of(routine.declaration), Scope(outer_scope))
        statements = [*body, (outer_scope, _FINAL_RETURN)]
        # The `.local` variables go last in the frame, so that an access beyond their end is caught.
        for scope, variable in self._local_variables:
            scope.symbols[variable.name] = self._add_to_frame("local", variable)
        routine.frame_bytes += -routine.frame_bytes % 16

        block = routine.entry
        for scope, statement in statements:
            if isinstance(statement, BasicBlock):
                block.successors.append(statement)
                block = statement
            else:
                block = self._add_instruction(statement, scope, block)
        blocks = in_running_order(routine.entry)
        for block in blocks:
            block.rank = next(self._module.block_ranks)
        parameters = [
            register for symbol in outer_scope.symbols.values() for register in registers_of(symbol)
        ]
        self._analyse_liveness(blocks, {FRAME_START, FRAME_END, CALLER, *parameters})

    def _declare_parameters(self) -> Scope:
        routine, declaration, scope = self._routine, self._routine.declaration, Scope(self._module.scope)
        if declaration.is_kernel:
            check_kernel(declaration, self._module.description)
            for p in declaration.parameters:
                scope.symbols[p.name] = FrameVariable("arguments", p.offset, p.nbytes, element_bytes(p))
        else:
            routine.parameters = [
                self._declare_slot(parameter, scope) for parameter in declaration.parameters
            ]
            routine.results = [self._declare_slot(result, scope) for result in declaration.results]
        return scope

    def _declare_slot(self, parameter: Parameter, scope: Scope) -> Slot:
        if parameter.space == "param":
            scope.symbols[parameter.name] = variable = self._add_to_frame("param", parameter)
            return FrameSlot(variable.offset, variable.nbytes)
        scope.declare_register(parameter.name, parameter.type, math.prod(parameter.shape))
        return RegisterSlot(registers_of(scope.symbols[parameter.name]))

    def _declare_block(self, body: Block, scope: Scope) -> Iterator[tuple[Scope, Instruction | BasicBlock]]:
        """Declare a block's variables and labels. Yield its instructions, and a BasicBlock for each label."""
        for previous, statement, following in zip(
            (None, *body.statements), body.statements, (*body.statements[1:], None), strict=False
        ):
            if isinstance(statement, Instruction):
                yield scope, statement
            elif isinstance(statement, Block):
                yield from self._declare_block(statement, Scope(scope))
            elif isinstance(statement, Variable):
                self._declare_variable(statement, scope)
            elif isinstance(statement, Label) and not _takes_a_label(following):
                if isinstance(scope.symbols.get(statement.name), BasicBlock):
                    raise InvalidPtxError(f"Duplicate definition of label '{statement.name}'")
                scope.symbols[statement.name] = block = BasicBlock()
                yield scope, block
            elif (
                isinstance(previous, Label) and isinstance(statement, Directive) and _takes_a_label(statement)
            ):
                scope.symbols[previous.name] = statement

    def _declare_variable(self, variable: Variable, scope: Scope) -> None:
        check_variable(variable)
        if variable.space == "reg":
            components = math.prod(variable.shape)
            scope.declare_register(variable.name, variable.type, components, register_count(variable))
        elif variable.space == "local":
            self._local_variables.append((scope, variable))
        elif variable.space == "param":
            scope.symbols[variable.name] = self._add_to_frame("param", variable)
        else:
            self._module.declare(variable, scope)

    def _add_to_frame(self, space: str, variable: Variable | Parameter) -> FrameVariable:
        routine, nbytes = self._routine, variable.nbytes or 0
        start = routine.frame_bytes + -routine.frame_bytes % max(variable.alignment, 8)
        routine.frame_bytes = start + nbytes
        routine.frame_alignment = max(routine.frame_alignment, variable.alignment)
        return FrameVariable(space, start, nbytes, element_bytes(variable), variable.name)

    def _add_instruction(self, instruction: Instruction, scope: Scope, block: BasicBlock) -> BasicBlock:
        """Add an instruction to a block, and return the block that the next instruction belongs in."""
        if instruction.opcode in CONVERGING and block is not self._converged_block:
            block = self._add_statement(instruction._replace(operands=()), scope, block, converge, True)
            self._converged_block = None if instruction.guard else block
        is_terminator = instruction.opcode in TERMINATORS
        return self._add_statement(instruction, scope, block, instructions.lower, is_terminator)

    def _add_statement(
        self, instruction: Instruction, scope: Scope, block: BasicBlock, handler: Handler, is_terminator: bool
    ) -> BasicBlock:
        next_block = BasicBlock() if is_terminator else block
        decoder = Decoder(instruction, scope, self._routine, self._module, block, next_block)
        guard, step = self._decode(decoder, handler)
        inputs = tuple(decoder.reads[bool(guard) :])
        self.statements[block].append(Statement(decoder, guard, step, inputs))
        if is_terminator:
            if guard:
                step = guard_terminator(step, guard, next_block)
                block.successors.append(next_block)
            block.terminator = Operation(step, instruction)
        else:
            if guard:
                step = _guard_step(step, guard, decoder.writes)
                decoder.reads += decoder.writes  # The threads that skip it keep their old values.
            block.operations.append(Operation(step, instruction))
        return next_block

    def _decode(self, decoder: Decoder, handler: Handler) -> tuple[Reader | None, Step]:
        """Return the reader of an instruction's guard predicate, if it has one, and its step."""
        instruction = decoder.instruction
        try:
            guard = decoder.read(instruction.guard, "pred") if instruction.guard else None
            return guard, handler(decoder)
        except UnsupportedError:
            pass
        except InvalidPtxError as error:
            is_newer = self._module.description.version > _KNOWN_PTX_VERSION
            if not (is_newer and isinstance(error, UnknownInstructionError)):
                error.line = instruction.line
                raise
        # The module still loads. Only the kernels that need this instruction are refused, at their launch.
        self._routine.unsupported = self._routine.unsupported or instruction
        return None, _fault_as_unsupported

    def _analyse_liveness(self, blocks: list[BasicBlock], saved: set[Register]) -> None:
        """Find the registers that each block must save to the frame, and where it can free the others.

        A register is saved if it is in `saved`, or if any block reads it before writing it.
        """
        for block in blocks:
            written: set[Register] = set()
            for decoded, *_ in self.statements[block]:
                saved.update(register for register in decoded.reads if register not in written)
                written.update(decoded.writes)
        max_temporaries = 0
        for block in blocks:
            with_terminator = [statement.decoder for statement in self.statements[block]]
            body = with_terminator[: len(block.operations)]
            block.live_out = tuple(saved & {register for decoded in body for register in decoded.writes})
            last_use = {r: index for index, d in enumerate(with_terminator) for r in d.reads + d.writes}
            live: set[Register] = set()
            for index, decoded in enumerate(body):
                live.update(temporaries := {*decoded.reads, *decoded.writes} - saved)
                max_temporaries = max(max_temporaries, len(live))
                dead = tuple(register for register in temporaries if last_use[register] == index)
                live.difference_update(dead)
                block.operations[index] = block.operations[index]._replace(last_uses=dead)
        self._routine.register_count = len(saved) + max_temporaries


def _guard_step(step: Step, guard: Reader, results: list[Register]) -> Step:
    """Return a step that runs `step` only for the threads whose guard is true."""

    def guarded(threads: ActiveThreads) -> None:
        is_enabled = guard(threads)
        enabled_count = np.count_nonzero(is_enabled)
        if enabled_count == len(is_enabled):
            step(threads)
        elif enabled_count:
            positions = is_enabled.nonzero()[0]
            step(enabled := threads.subset(positions))
            threads.merge(enabled, positions, results)

    return guarded


def guard_terminator(step: Step, guard: Reader, next_block: BasicBlock) -> Step:
    """Return a step that runs `step` for the threads whose guard is true, and lets the rest fall through."""

    def guarded(threads: ActiveThreads) -> Transfers | None:
        is_enabled = guard(threads)
        enabled_count = np.count_nonzero(is_enabled)
        if enabled_count == len(is_enabled):
            return step(threads)
        if not enabled_count:
            return [Jump(next_block, threads.depth, threads.lanes)]
        transfers = step(threads.subset(is_enabled.nonzero()[0])) or ()
        return [Jump(next_block, threads.depth, threads.lanes[~is_enabled]), *transfers]

    return guarded


def _fault_as_unsupported(threads: ActiveThreads) -> None:
    problem = "the CPU driver does not run this instruction"
    raise FaultError(threads.lanes[0], problem, raw.CUDA_ERROR_NOT_SUPPORTED)


def _takes_a_label(statement: object) -> bool:
    """Return whether a label before this statement is its name, and not a target for branches."""
    return isinstance(statement, Directive) and statement.name != "pragma"
