"""Holds the threads that wait for each other, at a barrier or at a warp instruction such as `shfl.sync`."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.code import BasicBlock, Jump, WaitingThreads
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes


class SyncPoints:
    """The threads of one batch that are waiting at sync points."""

    def __init__(self, batch: Batch) -> None:
        self.waiting: list[WaitingThreads] = []
        self._batch = batch

    def arrive(self, group: WaitingThreads) -> list[Jump]:
        """Add threads that have reached a sync point. If they wait for no others, return where they go."""
        if group.point.rule.ready(self._batch, group.lanes, group.values).all():
            return self._complete([group])
        self.waiting.append(group)
        return []

    def release(self) -> list[Jump]:
        """Remove the threads whose wait is over, and return where they go.

        The scheduler calls this when nothing else can run, so every thread that will arrive has done so.
        """
        by_key: dict[Hashable, list[WaitingThreads]] = {}
        for group in self.waiting:
            by_key.setdefault(group.point.rule.key, []).append(group)
        self.waiting, jumps = [], []
        for groups in by_key.values():
            ready = _split(groups[0].point.rule.ready(self._batch, *_concatenate(groups)), groups)
            pairs = list(zip(groups, ready, strict=True))
            self.waiting += [group.where(~is_ready) for group, is_ready in pairs if not is_ready.all()]
            if released := [group.where(is_ready) for group, is_ready in pairs if is_ready.any()]:
                jumps += self._complete(released)
        return jumps

    def mark_skipped_barriers(self, block: BasicBlock, lanes: Lanes) -> None:
        """Mark the threads that are about to run `block`, if it follows a barrier that holds their peers."""
        block_of = self._batch.block_of
        for group in self.waiting:
            if group.point.rule.is_barrier and block in group.point.block.reachable:
                self._batch.skipped_barrier[lanes[np.isin(block_of[lanes], block_of[group.lanes])]] = True

    def deadlock_error(self) -> FaultError:
        """Return the error for a batch in which threads are waiting, and none can continue."""
        point, depth, lanes, values = self.waiting[0]
        arrived, _ = _concatenate([group for group in self.waiting if group.point.rule.key == point.rule.key])
        problem = point.rule.describe_missing(
            self._batch, int(lanes[0]), [int(v[0]) for v in values], arrived
        )
        fault = FaultError(lanes[0], problem, raw.CUDA_ERROR_LAUNCH_FAILED, "barrier")
        fault.locate(point.instruction, depth)
        return fault

    def _complete(self, groups: list[WaitingThreads]) -> list[Jump]:
        """Compute and write the instruction's results for threads that are ready."""
        lanes, values = _concatenate(groups)
        try:
            results = groups[0].point.rule.results(self._batch, lanes, values)
        except FaultError as fault:
            faulting = next(group for group in groups if fault.lane in group.lanes)
            fault.locate(faulting.point.instruction, faulting.depth)
            raise
        if checker := self._batch.checker:
            checker.synchronize(groups, lanes, values)
        results_by_group = [_split(result, groups) for result in results]
        for index, (point, depth, own_lanes, _) in enumerate(groups):
            threads = ActiveThreads(self._batch, depth, own_lanes)
            for write, result in zip(point.writers, results_by_group, strict=False):
                write(threads, result[index])
            threads.save(point.results)
        return [Jump(group.point.next_block, group.depth, group.lanes) for group in groups]


def _concatenate(groups: list[WaitingThreads]) -> tuple[Lanes, list[Lanes]]:
    """Return the lanes and the operand values of several groups, as if they were one."""
    if len(groups) == 1:
        return groups[0].lanes, groups[0].values
    operands = zip(*(group.values for group in groups), strict=True)
    return np.concatenate([group.lanes for group in groups]), [np.concatenate(parts) for parts in operands]


def _split(values: Lanes, groups: list[WaitingThreads]) -> list[Lanes]:
    """Undo `_concatenate` for one array."""
    if len(groups) == 1:
        return [values]
    return np.split(values, np.cumsum([len(group.lanes) for group in groups[:-1]]))
