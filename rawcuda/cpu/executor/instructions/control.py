"""Branches, and the ways that a thread stops."""

from __future__ import annotations

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor.code import BasicBlock, InvalidError
from rawcuda.cpu.executor.site import Site, lowers
from rawcuda.cpu.executor.wave import FaultError, Step, Wave
from rawcuda.ptx.syntax import Directive, Name, Operand


@lowers("bra", ends_block=True)
def _branch(site: Site) -> Step:
    site.flag("uni")
    source, target = site.block, _successor(site, *site.operands(1))
    return lambda wave: wave.batch.jump(source, target, wave.depth, wave.lanes)


@lowers("brx", ends_block=True)
def _branch_by_index(site: Site) -> Step:
    site.choice("idx")
    site.flag("uni")
    index, name = site.operands(2)
    if not isinstance(table := site.meaning(name), Directive):
        raise InvalidError("'brx' needs a list of .branchtargets")
    targets = [_successor(site, Name(label.strip())) for label in table.arguments.split(",")]
    read, source = site.read(index, "u32"), site.block

    def step(wave: Wave) -> None:
        choices = wave.each(read(wave))
        for choice in np.unique(choices).tolist():
            lanes = wave.lanes[choices == choice]
            if choice >= len(targets):
                problem = f"it takes branch {choice} of a table of {len(targets)}"
                raise FaultError(lanes[0], problem, raw.CUDA_ERROR_INVALID_PC)
            wave.batch.jump(source, targets[choice], wave.depth, lanes)

    return step


@lowers("exit", ends_block=True)
def _exit(_site: Site) -> Step:
    return lambda wave: wave.batch.retire(wave.lanes)


@lowers("trap brkpt", ends_block=True)
def _trap(_site: Site) -> Step:
    def step(wave: Wave) -> None:
        raise FaultError(wave.lanes[0], "it reached a trap", raw.CUDA_ERROR_LAUNCH_FAILED)

    return step


@lowers("nanosleep")
def _sleep(site: Site) -> Step:
    site.read(site.operands(1)[0], site.choice("u32"))

    def step(wave: Wave) -> None:
        wave.batch.has_polled = True

    return step


def _successor(site: Site, label: Operand) -> BasicBlock:
    if not isinstance(block := site.meaning(label), BasicBlock):
        raise InvalidError(f"'{site.opcode}' needs a label")
    site.block.successors.append(block)
    return block
