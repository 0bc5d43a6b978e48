"""Barriers among the threads of a block, such as `__syncthreads()`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor.batch import BARRIERS_PER_BLOCK, Batch
from rawcuda.cpu.executor.code import Jump, Step, Transfers
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.instructions.cluster import cluster_barrier
from rawcuda.cpu.executor.instructions.warp import synchronize_warp
from rawcuda.cpu.executor.threads import ActiveThreads, Reader, Writer
from rawcuda.cpu.memory import Lanes

_DIVERGENCE = "not all threads of its block reach this barrier"


class _Barrier(NamedTuple):
    """A decoded `bar` or `barrier` instruction."""

    waits: bool  # It is false for `bar.arrive`.
    reduction: str | None  # For `bar.red` it is "popc", "and" or "or".
    needs_whole_block: bool  # If it is true, every thread of a block must run this very instruction.
    number: Reader
    thread_count: Reader  # A count of 0 stands for all threads of the block that have not exited.
    predicate: Reader
    results: list[Writer]


def _decode_barrier(decoder: Decoder) -> _Barrier:
    decoder.flag("cta")
    action = decoder.choice("sync", "arrive", "red")
    is_aligned = decoder.flag("aligned") or decoder.opcode == "bar"
    reduction = decoder.choice("popc", "and", "or") if action == "red" else None
    operands = list(decoder.operands(3, 4) if reduction else decoder.operands(1, 2))
    results = [decoder.write(operands.pop(0), decoder.choice("u32", "pred"))] if reduction else []
    predicate = decoder.read(operands.pop() if reduction else 0, "pred")
    number, thread_count = (decoder.read(operand, "u32") for operand in [*operands, 0][:2])
    needs_whole_block = is_aligned and len(operands) == 1
    return _Barrier(
        action != "arrive", reduction, needs_whole_block, number, thread_count, predicate, results
    )


@lowers("bar barrier", terminator=True)
def _barrier(decoder: Decoder) -> Step:
    if decoder.flag("cluster"):
        return cluster_barrier(decoder)
    if decoder.flag("warp"):
        decoder.choice("sync")
        return synchronize_warp(decoder, decoder.operands(1)[0], lambda _warps, _mask: [])
    barrier, next_block = _decode_barrier(decoder), decoder.next_block
    if barrier.waits:
        # This extra operand lets the rule see whether the threads of a block are at the same instruction.
        instruction_id = decoder.read(id(decoder.block) if barrier.needs_whole_block else 0, "u64")
        readers = [barrier.number, barrier.thread_count, barrier.predicate, instruction_id]
        return decoder.wait(_BarrierRule(barrier.reduction), readers, barrier.results)
    decoder.block.successors.append(next_block)

    def arrive(threads: ActiveThreads) -> Transfers:
        batch, lanes = threads.batch, threads.lanes
        barriers = barrier_indices(batch, lanes, barrier.number(threads))
        np.add.at(batch.barrier_arrivals, barriers, _arrival_weights(batch, lanes))
        if batch.checker:
            batch.checker.arrive(lanes, barriers)
        return [Jump(next_block, threads.depth, lanes)]

    return arrive


class _BarrierRule:
    """The `SyncRule` of a barrier. Its values are the number, thread count, predicate and instruction ID."""

    is_barrier = True

    def __init__(self, reduction: str | None) -> None:
        self.key: Hashable = "barrier", reduction
        self._reduction = reduction

    def ready(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Lanes:
        number, count, *_ = values
        has_count = count.any()
        if len(lanes) == batch.alive_count and not has_count and (number == number[0]).all():
            return np.ones(len(lanes), bool)
        barriers, early = barrier_indices(batch, lanes, number), batch.barrier_arrivals
        alive_in_block = np.bincount(batch.block_of, batch.alive)
        has_whole_block = np.bincount(barriers)[barriers] == alive_in_block[barriers // BARRIERS_PER_BLOCK]
        if not has_count:
            return has_whole_block
        arrived = np.bincount(barriers, _arrival_weights(batch, lanes), len(early)) + early
        # The weights are fractions, so their sum can fall just short of a whole number.
        return np.where(count == 0, has_whole_block, arrived[barriers] > count - 0.5)

    def results(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Sequence[Lanes]:
        number, count, predicate, instruction_id = values
        _check_none_skipped(batch, lanes, count)
        _check_same_instruction(batch, lanes, instruction_id)
        if count.any():
            batch.barrier_arrivals[barrier_indices(batch, lanes, number)] = 0
        if not self._reduction:
            return []
        barriers = barrier_indices(batch, lanes, number)
        true_count = np.bincount(barriers, predicate).astype(np.int64)[barriers]
        if self._reduction == "and":
            return [true_count == np.bincount(barriers)[barriers]]
        return [true_count if self._reduction == "popc" else true_count > 0]

    def describe_missing(self, batch: Batch, lane: int, values: list[int], arrived: Lanes) -> str:
        is_missing = batch.alive & (batch.block_of == batch.block_of[lane])
        is_missing[arrived] = False
        if not is_missing.any():
            return f"{_DIVERGENCE}: the others have exited, or wait at another"
        return f"{_DIVERGENCE}: thread {batch.coordinates(int(is_missing.argmax()))[1]} waits elsewhere"


def _check_none_skipped(batch: Batch, lanes: Lanes, count: Lanes) -> None:
    """Raise FaultError if a thread skipped this barrier and then wrote memory. Exiting early is legal."""
    block_of, skipped = batch.block_of, batch.skipped_barrier
    if not skipped.any():
        return
    skipped[lanes] = False
    waiting = lanes[count == 0]
    offenders = np.flatnonzero(skipped & ~batch.alive & np.isin(block_of, block_of[waiting]))
    if len(offenders):
        waiter = waiting[block_of[waiting] == block_of[offenders[0]]][0]
        raise _divergence_error(batch, waiter, offenders[0], "went round it and on to write memory")


def _check_same_instruction(batch: Batch, lanes: Lanes, instruction_id: Lanes) -> None:
    """Raise FaultError if the threads of one block are at different aligned barrier instructions."""
    if (instruction_id == instruction_id[0]).all():
        return
    lanes, instruction_id = lanes[instruction_id != 0], instruction_id[instruction_id != 0]
    # Each thread is compared with the first of its block. In a reversed assignment, the first one wins.
    blocks, first_in_block = batch.block_of[lanes], np.zeros(len(batch.blocks), np.int64)
    first_in_block[blocks[::-1]] = np.arange(len(lanes))[::-1]
    first = first_in_block[blocks]
    if (differs := instruction_id != instruction_id[first]).any():
        offender = int(differs.argmax())
        raise _divergence_error(
            batch, lanes[first[offender]], lanes[offender], "is at another barrier instruction"
        )


def _divergence_error(batch: Batch, waiter: int, offender: int, what_it_did: str) -> FaultError:
    problem = f"{_DIVERGENCE}: thread {batch.coordinates(int(offender))[1]} {what_it_did}"
    return FaultError(waiter, problem, raw.CUDA_ERROR_LAUNCH_FAILED, "barrier")


def barrier_indices(batch: Batch, lanes: Lanes, number: Lanes) -> Lanes:
    """Return the index of each thread's barrier among all the barriers of the batch."""
    return batch.block_of[lanes] * BARRIERS_PER_BLOCK + (number & BARRIERS_PER_BLOCK - 1)


def _arrival_weights(batch: Batch, lanes: Lanes) -> Lanes:
    """Return what each thread adds to a barrier's count. A warp adds 32, even if some threads have exited."""
    return 32 / np.bincount(batch.warp_of, batch.alive)[batch.warp_of[lanes]]
