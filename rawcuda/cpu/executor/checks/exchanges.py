"""Checks the instructions through which threads exchange values: shuffles, votes and reductions."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.checks.initialization import Initialization, Unknown
from rawcuda.cpu.executor.checks.operations import CheckedOperation
from rawcuda.cpu.executor.code import SyncRule, WaitingThreads
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes


class Exchanges:
    """Carries unwritten bits between a batch's threads. A shuffle from an absent lane makes new ones."""

    def __init__(self, batch: Batch, initialization: Initialization) -> None:
        self._batch = batch
        self._initialization = initialization
        self._has_unknown_operands = False

    @cached_property
    def _offered(self) -> Unknown:
        """What is unknown about the operand with which each waiting thread arrived."""
        return Unknown(
            np.zeros(self._batch.thread_count, np.uint32), np.zeros(self._batch.thread_count, np.uint8)
        )

    def arrive(self, operation: CheckedOperation, threads: ActiveThreads, group: WaitingThreads) -> None:
        """Note threads that have reached a sync point. Raises FaultError if one is not in its own mask."""
        is_barrier, mask = group.point.rule.is_barrier, group.values[0]
        if not is_barrier and not (is_member := mask & threads.select(self._batch.lane_bit)).all():
            position = int((is_member == 0).argmax())
            lane = threads.lanes[position]
            problem = (
                f"it is lane {self._batch.rank_in_block[lane] & 31} of its warp, and runs a warp instruction "
                f"whose mask {mask[position]:#010x} leaves it out"
            )
            raise FaultError(lane, problem, raw.CUDA_ERROR_LAUNCH_FAILED, "barrier")
        if not operation.outputs:
            return
        operand = operation.sources[-1 if is_barrier else 0]
        if unknown := self._initialization.read(threads, operand):
            self._has_unknown_operands = True
            bits = unknown.bits if unknown.bits.itemsize <= 4 else unknown.bits != 0
            self._offered.bits[threads.lanes], self._offered.cause[threads.lanes] = bits, unknown.cause
        elif self._has_unknown_operands:
            self._offered.bits[threads.lanes] = self._offered.cause[threads.lanes] = 0

    def complete(
        self,
        operations: list[CheckedOperation],
        groups: list[WaitingThreads],
        lanes: Lanes,
        values: list[Lanes],
    ) -> None:
        """Set the shadows of the results of threads that go on from a sync point."""
        operation, rule, unknown = operations[0], groups[0].point.rule, None
        if operation.opcode == "shfl":
            unknown = self._after_shuffle(operation, groups[0], lanes, values)
        elif operation.outputs and self._has_unknown_operands and self._offered.bits[lanes].any():
            unknown = self._after_reduction(operation, rule, lanes, values)
        start = 0
        for own, group in zip(operations, groups, strict=True):
            threads = ActiveThreads(self._batch, group.depth, group.lanes)
            part, start = slice(start, start + len(group.lanes)), start + len(group.lanes)
            for register in own.outputs:
                # The second result of a shuffle only says whether the source lane was in range.
                is_affected = unknown and register is own.targets[0]
                result = Unknown(unknown.bits[part], unknown.cause[part]) if unknown and is_affected else None
                self._initialization.write(threads, register, result)
            for shadows in (self._initialization.bits, self._initialization.causes):
                threads.save(shadows.of(own.outputs))

    def _after_shuffle(
        self, operation: CheckedOperation, group: WaitingThreads, lanes: Lanes, values: list[Lanes]
    ) -> Unknown | None:
        batch = self._batch
        is_complete = np.count_nonzero(np.bincount(batch.warp_of[lanes])) * 32 == len(lanes)
        if is_complete and not (self._has_unknown_operands and self._offered.bits[lanes].any()):
            return None
        mask, _, *selectors = values
        sources = group.point.rule.results(batch, lanes, [mask, lanes.astype(np.uint32), *selectors])[0]
        is_absent = sources >= batch.thread_count  # An absent lane gives junk.
        sources = np.where(is_absent, lanes, sources)
        bits, cause = self._offered.bits[sources], self._offered.cause[sources]
        if is_absent.any():
            readers = ActiveThreads(batch, group.depth, np.sort(lanes[is_absent]))
            bits[is_absent] = 0xFFFF_FFFF
            cause[is_absent] = self._initialization.add_cause(
                operation,
                readers,
                np.arange(len(readers.lanes)),
                lambda _index: ["a shuffle", "its source lane had exited, or did not take part"],
            )
        return Unknown(bits, cause)

    def _after_reduction(
        self, operation: CheckedOperation, rule: SyncRule, lanes: Lanes, values: list[Lanes]
    ) -> Unknown:
        batch, is_unknown = self._batch, self._offered.bits[lanes] != 0
        teams = batch.block_of[lanes] if rule.is_barrier else batch.warp_of[lanes] << 32 | values[0]
        _, team_of = np.unique(teams, return_inverse=True)
        causes = np.zeros(len(lanes), np.uint8)
        np.maximum.at(causes, team_of, self._offered.cause[lanes])
        cause = causes[team_of]
        if "ballot" in operation.modifiers:
            return Unknown(rule.results(batch, lanes, [values[0], is_unknown])[0], cause)
        return Unknown(
            (cause != 0).astype(np.uint32) * (1 if "pred" in operation.modifiers else 0xFFFF_FFFF), cause
        )
