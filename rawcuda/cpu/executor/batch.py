"""The state of a running kernel: what its whole grid shares, and what each batch of thread blocks has."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from rawcuda.cpu.executor.registers import Frame
from rawcuda.cpu.heap import Heap
from rawcuda.cpu.memory import AddressSpace, Lanes, RegionTable, Store

BARRIERS_PER_BLOCK = 16


class KernelContext(Protocol):
    """The parts of a CUDA context that a running kernel uses."""

    device: int
    multiprocessors: int
    space: AddressSpace
    reachable_devices: set[int | None]
    running_kernels: list[Callable[[], str]]  # Each function says where one kernel is.
    texel_objects: dict[int, object]
    conditions: dict[int, int]

    @property
    def heap(self) -> Heap: ...

    @property
    def stack_bytes(self) -> int: ...


@dataclass
class LaunchState:
    """What all batches of one launch have in common."""

    context: KernelContext
    grid: tuple[int, ...]
    block: tuple[int, ...]
    grid_id: int
    arguments_address: Lanes
    grid_barrier_address: int  # It is 0 unless the launch is cooperative.
    shared_variables: RegionTable
    shared_bytes: int  # This is each block's static and dynamic shared memory, with padding.
    dynamic_shared_bytes: int
    routine_count: int  # Only recursion can make calls go deeper than this.
    max_register_count: int

    @cached_property
    def threads_per_block(self) -> int:
        return math.prod(self.block)

    def coordinates(self, block: int, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the blockIdx and threadIdx that belong to the linear indices of a block and of a thread."""
        return _to_xyz(block, self.grid), _to_xyz(rank, self.block)


class AsyncCopy(NamedTuple):
    """The data that some threads have read with `cp.async`, and have not yet waited for."""

    lanes: Lanes
    group: Lanes
    first_word: (
        Lanes  # This is where each thread's row of `words` goes, as an index of words in `Batch.shared`.
    )
    words: Lanes


class Batch:
    """Some consecutive thread blocks that run at the same time, with their registers and memory.

    A thread is identified by its *lane*, which is its index among all threads of the batch. The arrays here
    are indexed by lane.
    """

    def __init__(self, launch: LaunchState, blocks: range) -> None:
        self.launch = launch
        self.blocks = blocks
        self.thread_count = len(blocks) * launch.threads_per_block
        self.warps_per_block = -(-launch.threads_per_block // 32)
        self.alive = np.ones(self.thread_count, bool)
        self.alive_count = self.thread_count
        self.shared = Store.poisoned(len(blocks) * launch.shared_bytes)
        self.local = Store.poisoned(0)
        self.checker: Any = None  # In debug mode, this is the batch's `checks.BatchChecker`.
        self.async_copies: list[AsyncCopy] = []
        # An instruction sets this if it may be waiting for another thread, so that the scheduler runs others.
        self.has_polled = False
        # This counts the threads that have done `bar.arrive`, for each barrier of each block.
        self.barrier_arrivals = np.zeros(BARRIERS_PER_BLOCK * len(blocks))
        # This marks the threads that wrote memory beyond a barrier while their block was waiting at it.
        self.skipped_barrier = np.zeros(self.thread_count, bool)
        self._frames: list[Frame] = []

    def exit_threads(self, lanes: Lanes) -> None:
        self.alive[lanes] = False
        self.alive_count -= len(lanes)

    def frame(self, depth: int) -> Frame:
        """Return the registers at a call depth, which may be one deeper than any so far."""
        if depth == len(self._frames):
            self._frames.append(Frame(self.thread_count))
        return self._frames[depth]

    def grow_local_memory(self, nbytes: int) -> None:
        """Make sure that each thread has at least `nbytes` of local memory.

        As on a GPU, the threads' local memory is interleaved: `local_words[word, lane]` is one 8-byte word.
        """
        old = self.local.bytes
        if nbytes * self.thread_count > len(old) or not len(old):
            half_as_much_again = len(old) // self.thread_count // 16 * 24
            self.local = Store.poisoned(max(nbytes + -nbytes % 8, half_as_much_again) * self.thread_count)
            self.local.bytes[: len(old)] = old
            self.local_words = self.local.views[8].reshape(-1, self.thread_count)

    def coordinates(self, lane: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return a thread's blockIdx and threadIdx."""
        block, thread = divmod(lane, self.launch.threads_per_block)
        return self.launch.coordinates(self.blocks[block], thread)

    @cached_property
    def block_of(self) -> Lanes:
        """The index of each thread's block within the batch."""
        return np.arange(len(self.blocks)).repeat(self.launch.threads_per_block)

    @cached_property
    def rank_in_block(self) -> Lanes:
        """The linear index of each thread within its block."""
        return self._repeat_for_each_block(np.arange(self.launch.threads_per_block))

    @cached_property
    def warp_of(self) -> Lanes:
        """The index of each thread's warp within the batch."""
        return self.block_of * self.warps_per_block + (self.rank_in_block >> 5)

    @cached_property
    def lane_bit(self) -> Lanes:
        """The bit that stands for each thread in a mask of its warp."""
        bits = 1 << np.arange(self.launch.threads_per_block) % 32
        return self._repeat_for_each_block(bits.astype(np.uint32))

    @cached_property
    def shared_start(self) -> Lanes:
        """The offset in `shared` of the shared memory of each thread's block."""
        return self.block_of * self.launch.shared_bytes

    @cached_property
    def thread_index(self) -> list[Lanes]:
        """The x, y and z of threadIdx. An axis that is the same for all threads has one element."""
        axes = _to_xyz(np.arange(self.launch.threads_per_block, dtype=np.uint32), self.launch.block)
        return [self._repeat_for_each_block(axis) if axis.any() else axis[:1] for axis in axes]

    @cached_property
    def block_index(self) -> list[Lanes]:
        """The x, y and z of blockIdx. An axis that is the same for all threads has one element."""
        axes = [axis.astype(np.uint32) for axis in _to_xyz(np.array(self.blocks), self.launch.grid)]
        return [axis.repeat(self.launch.threads_per_block) if np.ptp(axis) else axis[:1] for axis in axes]

    @cached_property
    def groups_committed(self) -> Lanes:
        """How many times each thread has run `cp.async.commit_group`."""
        return np.zeros(self.thread_count, np.int64)

    def _repeat_for_each_block(self, values: Lanes) -> Lanes:
        return np.tile(values, len(self.blocks))


def _to_xyz(index: Any, lengths: tuple[int, ...]) -> tuple[Any, ...]:
    return index % lengths[0], index // lengths[0] % lengths[1], index // (lengths[0] * lengths[1])
