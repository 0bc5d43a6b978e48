"""Runs some thread blocks to their end."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from rawcuda.cpu.executor.code import BasicBlock
from rawcuda.cpu.executor.meeting import Meetings
from rawcuda.cpu.executor.wave import CALLER, FRAME_END, FaultError, Frame, Wave
from rawcuda.cpu.memory import Lanes, Store
from rawcuda.cpu.status import StatusError
from rawcuda.ptx.syntax import Instruction
from rawcuda.spans import thread_of

if TYPE_CHECKING:
    from rawcuda.cpu.executor.grid import Launch

# Even a loop that polls nothing lets other threads run once in this many turns.
_TURNS_BEFORE_GIVING_WAY = 1024


class Batch:
    """A thread is known by its *lane*: its place among all the threads here, block after block.

    The deepest call runs first, and within a function the earliest basic block, so threads that have
    diverged wait for each other where their paths meet. A loop that polls memory gives way instead.
    """

    def __init__(self, launch: Launch, blocks: range) -> None:
        self.launch: Launch = launch
        self.blocks = blocks
        self.count = len(blocks) * launch.threads_per_block
        self.warps_per_block = -(-launch.threads_per_block // 32)
        self.alive = np.ones(self.count, bool)
        self.alive_count = self.count
        self.has_polled = False
        self.meetings = Meetings(self)
        self.shared = Store.poisoned(len(blocks) * launch.shared_bytes)
        self.copies: list[Any] = []  # what cp.async has started
        self._frames: list[Frame] = []
        self._ready: dict[tuple[int, int], tuple[BasicBlock, list[Lanes]]] = {}
        self._giving_way: list[tuple[BasicBlock, int, Lanes]] = []
        self._turns = 0

        entry = launch.kernel.routine
        self.local_store = Store.poisoned(0)
        self.grow_local(entry.frame_bytes)
        self.frame(0)[FRAME_END] = np.array([entry.frame_bytes], np.uint64)
        self.resume(entry.entry, 0, np.arange(self.count))

    def run(self) -> Iterator[None]:
        while self._ready or self._wake():
            first = min(self._ready)
            block, groups = self._ready.pop(first)
            lanes = groups[0] if len(groups) == 1 else np.sort(np.concatenate(groups), kind="stable")
            self._run_block(block, Wave(self, -first[0], lanes))
            yield

    def resume(self, block: BasicBlock, depth: int, lanes: Lanes) -> None:
        self._ready.setdefault((-depth, block.rank), (block, []))[1].append(lanes)

    def jump(self, source: BasicBlock, target: BasicBlock, depth: int, lanes: Lanes) -> None:
        """Go from one block of a function to another."""
        if target.rank <= source.rank:
            self._turns += 1
            if self.has_polled or self._turns % _TURNS_BEFORE_GIVING_WAY == 0:
                self.has_polled = False
                self._giving_way.append((target, depth, lanes))
                return
        self.resume(target, depth, lanes)

    def retire(self, lanes: Lanes) -> None:
        self.alive[lanes] = False
        self.alive_count -= len(lanes)

    def frame(self, depth: int) -> Frame:
        if depth == len(self._frames):
            self._frames.append(Frame(self.count))
        return self._frames[depth]

    def grow_local(self, nbytes: int) -> None:
        """Local memory is interleaved, as on a GPU: `local[word, lane]`, in words of 8 bytes."""
        old = self.local_store.bytes
        if nbytes * self.count > len(old) or not len(old):
            self.local_store = Store.poisoned(
                max(nbytes + -nbytes % 8, len(old) // self.count // 16 * 24) * self.count
            )
            self.local_store.bytes[: len(old)] = old
            self.local = self.local_store.views[8].reshape(-1, self.count)

    def failure(self, fault: FaultError, instruction: Instruction, depth: int) -> StatusError:
        kernel = self.launch.kernel
        block, thread = self.coordinates(fault.lane)
        where = thread_of(kernel.name, block, thread)
        numbers = (np.broadcast_to(self._frames[level][CALLER], self.count) for level in range(depth, 0, -1))
        callers = [kernel.program.call_sites[number[fault.lane]].instruction for number in numbers]
        return StatusError(
            fault.status, f"{where}: {fault}, at {kernel.program.place_of(instruction, callers)}"
        )

    def coordinates(self, lane: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        block, thread = divmod(lane, self.launch.threads_per_block)
        return _xyz(self.blocks[block], self.launch.grid), _xyz(thread, self.launch.block)

    @cached_property
    def block_of(self) -> Lanes:
        """Each thread's block, counted within the batch."""
        return np.arange(len(self.blocks)).repeat(self.launch.threads_per_block)

    @cached_property
    def thread_of(self) -> Lanes:
        return self._in_every_block(np.arange(self.launch.threads_per_block))

    @cached_property
    def warp_of(self) -> Lanes:
        return self.block_of * self.warps_per_block + (self.thread_of >> 5)

    @cached_property
    def lane_bit(self) -> Lanes:
        return self._in_every_block((1 << np.arange(self.launch.threads_per_block) % 32).astype(np.uint32))

    @cached_property
    def shared_start(self) -> Lanes:
        return self.block_of * self.launch.shared_bytes

    @cached_property
    def thread_index(self) -> list[Lanes]:
        axes = _xyz(np.arange(self.launch.threads_per_block, dtype=np.uint32), self.launch.block)
        return [self._in_every_block(axis) if axis.any() else axis[:1] for axis in axes]

    @cached_property
    def block_index(self) -> list[Lanes]:
        axes = [axis.astype(np.uint32) for axis in _xyz(np.array(self.blocks), self.launch.grid)]
        return [axis.repeat(self.launch.threads_per_block) if np.ptp(axis) else axis[:1] for axis in axes]

    @cached_property
    def groups_committed(self) -> Lanes:
        return np.zeros(self.count, np.int64)

    def _in_every_block(self, values: Lanes) -> Lanes:
        return np.tile(values, len(self.blocks))

    def _run_block(self, block: BasicBlock, wave: Wave) -> None:
        if block.writes_memory and self.meetings.waiting:
            self.meetings.note_passing(block, wave.lanes)
        try:
            for step, instruction, last_uses in block.operations:  # noqa: B007 (the handler names it)
                step(wave)
                for register in last_uses:
                    wave.pop(register, None)
            wave.save(block.exports)
            if block.leave:
                step, instruction, _ = block.leave
                step(wave)
            else:
                self.jump(block, block.successors[0], wave.depth, wave.lanes)
        except FaultError as fault:
            raise self.failure(fault, instruction, wave.depth) from None

    def _wake(self) -> bool:
        """With nothing ready: release whoever can go on. False when all have exited."""
        self.meetings.release()
        for entry in self._giving_way:
            self.resume(*entry)
        self._giving_way.clear()
        if not self._ready and self.alive_count:
            raise self.meetings.deadlock()
        return bool(self._ready)


def _xyz(index: Any, lengths: tuple[int, ...]) -> tuple[Any, ...]:
    return index % lengths[0], index // lengths[0] % lengths[1], index // (lengths[0] * lengths[1])
