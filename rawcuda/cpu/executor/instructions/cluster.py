"""The instructions of clusters: their barrier, and the addresses of each other's shared memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import clusters
from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.code import Jump, Step, Transfers
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes


@lowers("mapa")
def _map_address(decoder: Decoder) -> Step:
    decoder.flag("shared::cluster")
    ptx_type, (target, address, rank) = decoder.choice("u32", "u64"), decoder.operands(3)
    read_address, read_rank = decoder.read(address, ptx_type), decoder.read(rank, "u32")
    write = decoder.write(target, ptx_type)
    return lambda threads: write(
        threads, clusters.map_to_rank(threads.batch, threads.lanes, read_address(threads), read_rank(threads))
    )


@lowers("getctarank")
def _rank_of_address(decoder: Decoder) -> Step:
    decoder.flag("shared::cluster")
    target, address = decoder.operands(2)
    read, write = decoder.read(address, decoder.choice("u32", "u64")), decoder.write(target, "u32")
    return lambda threads: write(threads, clusters.rank_of(threads.batch, threads.lanes, read(threads)))


def cluster_barrier(decoder: Decoder) -> Step:
    """Return the step of `barrier.cluster.arrive` or `barrier.cluster.wait`."""
    decoder.ignore("aligned", "release", "relaxed", "acquire")
    decoder.operands(0)
    if decoder.choice("arrive", "wait") == "wait":
        return decoder.wait(_ClusterRule(), [decoder.read(0, "u32")])
    next_block = decoder.next_block
    decoder.block.successors.append(next_block)

    def arrive(threads: ActiveThreads) -> Transfers:
        batch, lanes = threads.batch, threads.lanes
        arrivals, waits = batch.cluster_barrier_counts
        if (is_repeated := arrivals[lanes] > waits[lanes]).any():
            problem = "it arrives at its cluster's barrier again, without having waited for it"
            raise FaultError(lanes[is_repeated.argmax()], problem, raw.CUDA_ERROR_LAUNCH_FAILED, "barrier")
        arrivals[lanes] += 1
        if batch.checker:
            batch.checker.arrive_at_phase(lanes, _barrier_indices(batch, lanes))
        return [Jump(next_block, threads.depth, lanes)]

    return arrive


class _ClusterRule:
    """The `SyncRule` of `barrier.cluster.wait`. It does not wait for threads that have exited."""

    key: Hashable = "cluster"
    is_barrier = True

    def ready(self, batch: Batch, lanes: Lanes, _values: list[Lanes]) -> Lanes:
        arrivals, waits = batch.cluster_barrier_counts
        by_cluster = np.where(batch.alive, arrivals, np.inf).reshape(batch.cluster_of[-1] + 1, -1)
        return by_cluster.min(axis=1)[batch.cluster_of[lanes]] > waits[lanes]

    def results(self, batch: Batch, lanes: Lanes, _values: list[Lanes]) -> Sequence[Lanes]:
        batch.cluster_barrier_counts[1, lanes] += 1
        if batch.checker:
            batch.checker.complete_phase(barriers := _barrier_indices(batch, lanes))
            batch.checker.pass_phase(lanes, barriers)
        return []

    def describe_missing(self, batch: Batch, lane: int, _values: list[int], _arrived: Lanes) -> str:
        arrivals, waits = batch.cluster_barrier_counts
        is_missing = batch.alive & (batch.cluster_of == batch.cluster_of[lane]) & (arrivals <= waits[lane])
        block, thread = batch.coordinates(int(is_missing.argmax()))
        return (
            f"not all threads of its cluster reach this barrier: block {block}, thread {thread} never arrives"
        )


def _barrier_indices(batch: Batch, lanes: Lanes) -> Lanes:
    """Return the number of each thread's cluster barrier. These follow those of all possible mbarriers."""
    return len(batch.shared.views[8]) + batch.cluster_of[lanes]
