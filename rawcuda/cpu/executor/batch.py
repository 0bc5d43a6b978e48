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
from rawcuda.ptx.syntax import Instruction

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
    cluster: tuple[int, ...]
    has_explicit_cluster: bool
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

    @cached_property
    def cluster_size(self) -> int:
        return math.prod(self.cluster)

    @cached_property
    def cluster_grid(self) -> tuple[int, ...]:
        """The number of clusters along each axis."""
        return tuple(length // step for length, step in zip(self.grid, self.cluster, strict=True))

    def block_index(self, number: Any) -> tuple[Any, ...]:
        """Return the blockIdx of a block, or of an array of them. Blocks are numbered cluster by cluster."""
        cluster, rank = divmod(number, self.cluster_size)
        axes = zip(
            _to_xyz(cluster, self.cluster_grid), self.cluster, _to_xyz(rank, self.cluster), strict=True
        )
        return tuple(outer * length + inner for outer, length, inner in axes)

    def coordinates(self, block: int, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the blockIdx and threadIdx that belong to the numbers of a block and of a thread."""
        return self.block_index(block), _to_xyz(rank, self.block)


class AsyncCopy(NamedTuple):
    """The side in shared memory of some asynchronous copies. Each array has an item for each piece."""

    verb: str  # It is "write" for a copy into shared memory, and "read" for one out of it.
    is_bulk: bool
    lanes: Lanes
    group: Lanes
    first_word: Lanes  # This is where each row of `words` belongs, as an index of words in `Batch.shared`.
    words: Lanes
    is_in_flight: Lanes

    def where(self, chosen: Lanes) -> AsyncCopy:
        arrays: tuple[Lanes, ...] = self[2:]
        return AsyncCopy(self.verb, self.is_bulk, *(values[chosen] for values in arrays))


class Signal(NamedTuple):
    """What each of some threads will count at an mbarrier, once its part of `copies` is complete."""

    lanes: Lanes
    barriers: Lanes
    nbytes: Lanes
    arrivals: int
    copies: list[AsyncCopy]

    def where(self, chosen: Lanes) -> Signal:
        return self._replace(
            lanes=self.lanes[chosen], barriers=self.barriers[chosen], nbytes=self.nbytes[chosen]
        )


class FailedWait(NamedTuple):
    """Some threads that have found the phases of their mbarriers incomplete."""

    lanes: Lanes
    barriers: Lanes
    instruction: Instruction
    depth: int


class Batch:
    """Some whole clusters of thread blocks that run at the same time, with their registers and memory.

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
        self.signals: list[Signal] = []
        self.failed_waits: list[FailedWait] = []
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
        axes = [axis.astype(np.uint32) for axis in self.launch.block_index(np.array(self.blocks))]
        return [axis.repeat(self.launch.threads_per_block) if np.ptp(axis) else axis[:1] for axis in axes]

    @cached_property
    def cluster_of(self) -> Lanes:
        """The index of each thread's cluster within the batch."""
        return self.block_of // self.launch.cluster_size

    @cached_property
    def cluster_rank(self) -> Lanes:
        """The rank of each thread's block within its cluster."""
        return self.block_of % self.launch.cluster_size

    @cached_property
    def cluster_barrier_counts(self) -> Lanes:
        """How often each thread has arrived at its cluster's barrier and, in a second row, waited for it."""
        return np.zeros((2, self.thread_count), np.int64)

    @cached_property
    def groups_committed(self) -> Lanes:
        """How many groups of `cp.async` each thread has committed and, in a second row, of bulk copies."""
        return np.zeros((2, self.thread_count), np.int64)

    def _repeat_for_each_block(self, values: Lanes) -> Lanes:
        return np.tile(values, len(self.blocks))


def _to_xyz(index: Any, lengths: tuple[int, ...]) -> tuple[Any, ...]:
    return index % lengths[0], index // lengths[0] % lengths[1], index // (lengths[0] * lengths[1])
