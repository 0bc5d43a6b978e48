"""Branches, and the instructions that stop or pause a thread."""

from __future__ import annotations

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor.code import BasicBlock, Jump, Step, Transfers
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.errors import FaultError, InvalidPtxError
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.ptx.syntax import Directive, Name, Operand


@lowers("bra", terminator=True)
def _branch(decoder: Decoder) -> Step:
    decoder.flag("uni")
    target = _add_successor(decoder, *decoder.operands(1))
    return lambda threads: [Jump(target, threads.depth, threads.lanes)]


@lowers("brx", terminator=True)
def _branch_by_index(decoder: Decoder) -> Step:
    decoder.choice("idx")
    decoder.flag("uni")
    index, name = decoder.operands(2)
    if not isinstance(table := decoder.resolve(name), Directive):
        raise InvalidPtxError("the second operand of 'brx' must be the label of a .branchtargets list")
    targets = [_add_successor(decoder, Name(label.strip())) for label in table.arguments.split(",")]
    read_index = decoder.read(index, "u32")

    def step(threads: ActiveThreads) -> Transfers:
        indices, jumps = threads.broadcast(read_index(threads)), []
        for index in np.unique(indices).tolist():
            lanes = threads.lanes[indices == index]
            if index >= len(targets):
                problem = f"it branches to index {index} of a jump table that has {len(targets)} entries"
                raise FaultError(lanes[0], problem, raw.CUDA_ERROR_INVALID_PC)
            jumps.append(Jump(targets[index], threads.depth, lanes))
        return jumps

    return step


@lowers("exit", terminator=True)
def _exit(_decoder: Decoder) -> Step:
    return lambda threads: threads.batch.exit_threads(threads.lanes)


@lowers("trap brkpt", terminator=True)
def _trap(_decoder: Decoder) -> Step:
    def step(threads: ActiveThreads) -> None:
        raise FaultError(threads.lanes[0], "it reached a trap", raw.CUDA_ERROR_LAUNCH_FAILED)

    return step


@lowers("nanosleep")
def _sleep(decoder: Decoder) -> Step:
    """A thread that sleeps is waiting for another, so this lets the others run. It takes no time itself."""
    decoder.read(decoder.operands(1)[0], decoder.choice("u32"))

    def step(threads: ActiveThreads) -> None:
        threads.batch.has_polled = True

    return step


def _add_successor(decoder: Decoder, label: Operand) -> BasicBlock:
    if not isinstance(block := decoder.resolve(label), BasicBlock):
        raise InvalidPtxError(f"the target of '{decoder.opcode}' must be a label")
    decoder.block.successors.append(block)
    return block
