"""Decides which threads of a batch run next, and runs them through one basic block at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.code import BasicBlock, Jump, Transfers
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.stalls import StallWatch
from rawcuda.cpu.executor.sync_points import SyncPoints
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Instruction

# A loop can wait for another thread without a volatile load, so every loop lets others run now and then.
_ITERATIONS_BEFORE_YIELDING = 1024


class Scheduler:
    """Runs the threads of one batch until all have exited.

    The threads in the deepest call run first, and among those the ones at the basic block of lowest rank. So
    threads that have diverged wait for each other where their paths join, and then run together again.

    That order would never end a loop that waits for another thread. So when a loop has polled memory, its
    threads are set aside until no others can run.
    """

    def __init__(self, batch: Batch, entry: BasicBlock) -> None:
        self.batch = batch
        self._sync_points = SyncPoints(batch)
        self._stalls = StallWatch(batch)
        # The key is (-depth, rank), so that the smallest key is the one to run next.
        self._ready: dict[tuple[int, int], tuple[BasicBlock, list[Lanes]]] = {}
        self._set_aside: list[Jump] = []
        self._iterations = 0
        self._enqueue(Jump(entry, 0, np.arange(batch.thread_count)))

    def run(self) -> Iterator[None]:
        """Run to the end, and yield after each basic block. Raises FaultError for a fault or a deadlock."""
        while self._ready or self._wake_threads():
            key = min(self._ready)
            block, groups = self._ready.pop(key)
            lanes = groups[0] if len(groups) == 1 else np.sort(np.concatenate(groups), kind="stable")
            depth = -key[0]
            for transfer in self._run_block(block, ActiveThreads(self.batch, depth, lanes)):
                if not isinstance(transfer, Jump):
                    self._resume(self._sync_points.arrive(transfer))
                elif transfer.depth == depth and transfer.target.rank <= block.rank:
                    self._repeat_loop(transfer)
                else:
                    self._enqueue(transfer)
            yield

    def find_next_thread(self) -> tuple[int, int, Instruction] | None:
        """Return the lane, call depth and next instruction of a thread that is at no sync point."""
        ready = (Jump(block, -key[0], groups[0]) for key, (block, groups) in sorted(self._ready.items()))
        for block, depth, lanes in (*self._set_aside, *ready):
            while not block.operations and not block.terminator:
                (block,) = block.successors
            return int(lanes[0]), depth, (block.terminator or block.operations[0]).instruction
        return None

    def _run_block(self, block: BasicBlock, threads: ActiveThreads) -> Transfers:
        if block.writes_memory:
            self._stalls.note_progress()
            self._sync_points.mark_skipped_barriers(block, threads.lanes)
        if checker := self.batch.checker:
            transfers: Transfers = checker.run_block(block, threads)
            return transfers
        try:
            for step, instruction, last_uses in block.operations:  # noqa: B007 (the except clause uses it)
                step(threads)
                for register in last_uses:
                    threads.pop(register, None)
            threads.save(block.live_out)
            if block.terminator is None:
                return [Jump(block.successors[0], threads.depth, threads.lanes)]
            step, instruction, _ = block.terminator
            return step(threads) or ()
        except FaultError as fault:
            fault.locate(instruction, threads.depth)
            raise

    def _enqueue(self, jump: Jump) -> None:
        target, depth, lanes = jump
        self._ready.setdefault((-depth, target.rank), (target, []))[1].append(lanes)

    def _resume(self, jumps: list[Jump]) -> None:
        for jump in jumps:
            self._enqueue(jump)

    def _repeat_loop(self, jump: Jump) -> None:
        self._iterations += 1
        if self.batch.has_polled or self._iterations % _ITERATIONS_BEFORE_YIELDING == 0:
            self.batch.has_polled = False
            self._set_aside.append(jump)
        else:
            self._enqueue(jump)

    def _wake_threads(self) -> bool:
        """Make ready all waiting threads that can continue. Return False if every thread has exited."""
        released = self._sync_points.release()
        self._stalls.end_round([] if released else self._set_aside)
        self._resume(released)
        self._resume(self._set_aside)
        self._set_aside.clear()
        if not self._ready and self.batch.alive_count:
            raise self._sync_points.deadlock_error()
        return bool(self._ready)
