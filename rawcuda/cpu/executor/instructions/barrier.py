"""Barriers among the threads of a block."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor.code import UnsupportedError
from rawcuda.cpu.executor.instructions.warp import together
from rawcuda.cpu.executor.meeting import meet
from rawcuda.cpu.executor.site import Site, lowers
from rawcuda.cpu.executor.wave import FaultError, Step, Wave
from rawcuda.cpu.memory import Lanes

if TYPE_CHECKING:
    from rawcuda.cpu.executor.batch import Batch

_NOT_ALL = "not all threads of its block reach this barrier"


@lowers("bar barrier", ends_block=True)
def _barrier(site: Site) -> Step:
    if site.flag("cluster"):
        raise UnsupportedError
    if site.flag("warp"):
        site.choice("sync")
        return together(site, site.operands(1)[0], lambda _warps, _mask: [])
    site.flag("cta")
    action, is_aligned = site.choice("sync", "arrive", "red"), site.flag("aligned") or site.opcode == "bar"
    reduction = site.choice("popc", "and", "or") if action == "red" else None
    operands = list(site.operands(3, 4) if reduction else site.operands(1, 2))
    writers = [site.write(operands.pop(0), site.choice("u32", "pred"))] if reduction else []
    says_yes = site.read(operands.pop() if reduction else 0, "pred")
    number, count = (site.read(operand, "u32") for operand in [*operands, 0][:2])

    if action == "arrive":
        site.block.successors.append(following := site.following)
        block = site.block

        def arrive(wave: Wave) -> None:
            batch, lanes = wave.batch, wave.lanes
            np.add.at(batch.meetings.arrivals, _barriers(batch, lanes, number(wave)), _weights(batch, lanes))
            batch.jump(block, following, wave.depth, lanes)

        return arrive
    # The ISA wants a whole block at the same aligned barrier instruction. This tells one from another.
    identity = site.read(id(site.block) if is_aligned and len(operands) == 1 else 0, "u64")
    return meet(site, _Barrier(reduction), [number, count, says_yes, identity], writers)


class _Barrier:
    """It waits for a count of threads or, given none, for all of the block that have not exited."""

    is_barrier = True

    def __init__(self, reduction: str | None) -> None:
        self.kind: Hashable = "barrier", reduction
        self._reduction = reduction

    def ready(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Lanes:
        number, count, *_ = values
        is_counted = count.any()
        if len(lanes) == batch.alive_count and not is_counted and (number == number[0]).all():
            return np.ones(len(lanes), bool)
        barriers, arrivals = _barriers(batch, lanes, number), batch.meetings.arrivals
        alive = np.bincount(batch.block_of, batch.alive)
        has_all = np.bincount(barriers)[barriers] == alive[barriers // 16]
        if not is_counted:
            return has_all
        arrived = np.bincount(barriers, _weights(batch, lanes), len(arrivals)) + arrivals
        return np.where(count == 0, has_all, arrived[barriers] > count - 0.5)

    def results(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Sequence[Lanes]:
        number, count, says_yes, identity = values
        _check_nobody_strayed(batch, lanes, count, identity)
        if count.any():
            batch.meetings.arrivals[_barriers(batch, lanes, number)] = 0
        if not self._reduction:
            return []
        barriers = _barriers(batch, lanes, number)
        ayes = np.bincount(barriers, says_yes).astype(np.int64)[barriers]
        return [
            {"popc": ayes, "or": ayes > 0, "and": ayes == np.bincount(barriers)[barriers]}[self._reduction]
        ]

    def absentee(self, batch: Batch, lane: int, values: list[int], lanes: Lanes) -> str:
        missing = batch.alive & (batch.block_of == batch.block_of[lane])
        missing[lanes] = False
        if not missing.any():
            return f"{_NOT_ALL}: the others have exited, or wait at another"
        return f"{_NOT_ALL}: thread {batch.coordinates(int(missing.argmax()))[1]} waits elsewhere"


def _check_nobody_strayed(batch: Batch, lanes: Lanes, count: Lanes, identity: Lanes) -> None:
    """A thread may exit early. It may not go round the barrier and on with the work, or use another."""
    block_of, passed = batch.block_of, batch.meetings.passed_a_barrier
    if passed.any():
        passed[lanes] = False
        waiters = lanes[count == 0]
        strays = np.flatnonzero(passed & ~batch.alive & np.isin(block_of, block_of[waiters]))
        if len(strays):
            waiter = waiters[block_of[waiters] == block_of[strays[0]]][0]
            raise _stray(batch, waiter, strays[0], "went round it and on to write memory")
    if (identity != identity[0]).any():
        lanes, identity = lanes[identity != 0], identity[identity != 0]
        first_in_block = np.zeros(len(batch.blocks), np.int64)
        first_in_block[block_of[lanes][::-1]] = np.arange(len(lanes))[::-1]
        witnesses = first_in_block[block_of[lanes]]
        if (differs := identity != identity[witnesses]).any():
            stray = int(differs.argmax())
            raise _stray(batch, lanes[witnesses[stray]], lanes[stray], "is at another barrier instruction")


def _stray(batch: Batch, waiter: int, stray: int, deed: str) -> FaultError:
    problem = f"{_NOT_ALL}: thread {batch.coordinates(int(stray))[1]} {deed}"
    return FaultError(waiter, problem, raw.CUDA_ERROR_LAUNCH_FAILED)


def _barriers(batch: Batch, lanes: Lanes, number: Lanes) -> Lanes:
    return batch.block_of[lanes] * 16 + (number & 15)


def _weights(batch: Batch, lanes: Lanes) -> Lanes:
    """A warp counts as 32, however many threads it has left."""
    return 32 / np.bincount(batch.warp_of, batch.alive)[batch.warp_of[lanes]]
