"""Instructions at which threads wait for each other: barriers, and what a warp does together."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor.code import BasicBlock
from rawcuda.cpu.executor.wave import FaultError, Reader, Register, Step, Wave, Writer
from rawcuda.cpu.memory import Lanes
from rawcuda.cpu.status import StatusError
from rawcuda.ptx.syntax import Instruction

if TYPE_CHECKING:
    from rawcuda.cpu.executor.batch import Batch
    from rawcuda.cpu.executor.site import Site


class Rule(Protocol):
    """Threads at different instructions can meet if their rules have the same `kind`."""

    kind: Hashable
    is_barrier: bool

    def ready(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Lanes:
        """Which of the waiting threads have all that they wait for."""

    def results(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Sequence[Lanes]: ...

    def absentee(self, batch: Batch, lane: int, values: list[int], lanes: Lanes) -> str:
        """Whom a thread that will never be ready is waiting for."""


class _Point(NamedTuple):
    rule: Rule
    writers: Sequence[Writer]
    results: list[Register]
    instruction: Instruction
    block: BasicBlock
    following: BasicBlock


class _Party(NamedTuple):
    point: _Point
    depth: int
    lanes: Lanes
    values: list[Lanes]

    def part(self, chosen: Lanes) -> _Party:
        return self._replace(lanes=self.lanes[chosen], values=[values[chosen] for values in self.values])


def meet(site: Site, rule: Rule, readers: Sequence[Reader], writers: Sequence[Writer] = ()) -> Step:
    """The step of an instruction that waits by a rule. It ends its basic block."""
    point = _Point(rule, writers, site.writes, site.instruction, site.block, site.following)
    site.block.successors.append(site.following)

    def arrive(wave: Wave) -> None:
        party = _Party(point, wave.depth, wave.lanes, [wave.each(read(wave)) for read in readers])
        wave.batch.meetings.arrive(party)

    return arrive


class Meetings:
    def __init__(self, batch: Batch) -> None:
        self.waiting: list[_Party] = []
        self.arrivals = np.zeros(16 * len(batch.blocks))  # of `bar.arrive`, at each block's 16 barriers
        self.passed_a_barrier = np.zeros(batch.count, bool)
        self._batch = batch

    def arrive(self, party: _Party) -> None:
        if party.point.rule.ready(self._batch, party.lanes, party.values).all():
            self._complete([party])
        else:
            self.waiting.append(party)

    def release(self) -> None:
        """Let go all who are ready, now that nobody else is on the way."""
        by_kind: dict[Hashable, list[_Party]] = {}
        for party in self.waiting:
            by_kind.setdefault(party.point.rule.kind, []).append(party)
        self.waiting = []
        for parties in by_kind.values():
            ready = _split(parties[0].point.rule.ready(self._batch, *_joined(parties)), parties)
            pairs = list(zip(parties, ready, strict=True))
            self.waiting += [party.part(~chosen) for party, chosen in pairs if not chosen.all()]
            if going := [party.part(chosen) for party, chosen in pairs if chosen.any()]:
                self._complete(going)

    def note_passing(self, block: BasicBlock, lanes: Lanes) -> None:
        """Mark threads that write memory in code beyond a barrier at which their block is waiting."""
        block_of = self._batch.block_of
        for party in self.waiting:
            if party.point.rule.is_barrier and block in party.point.block.reachable:
                self.passed_a_barrier[lanes[np.isin(block_of[lanes], block_of[party.lanes])]] = True

    def deadlock(self) -> StatusError:
        party = self.waiting[0]
        rule = party.point.rule
        present, _ = _joined([other for other in self.waiting if other.point.rule.kind == rule.kind])
        problem = rule.absentee(self._batch, int(party.lanes[0]), [int(v[0]) for v in party.values], present)
        fault = FaultError(party.lanes[0], problem, raw.CUDA_ERROR_LAUNCH_FAILED)
        return self._batch.failure(fault, party.point.instruction, party.depth)

    def _complete(self, parties: list[_Party]) -> None:
        batch = self._batch
        try:
            results = parties[0].point.rule.results(batch, *_joined(parties))
        except FaultError as fault:
            culprit = next(party for party in parties if fault.lane in party.lanes)
            raise batch.failure(fault, culprit.point.instruction, culprit.depth) from None
        shares = [_split(values, parties) for values in results]
        for place, (point, depth, lanes, _) in enumerate(parties):
            wave = Wave(batch, depth, lanes)
            for write, share in zip(point.writers, shares, strict=False):
                write(wave, share[place])
            wave.save(point.results)
            batch.jump(point.block, point.following, depth, lanes)


def _joined(parties: list[_Party]) -> tuple[Lanes, list[Lanes]]:
    if len(parties) == 1:
        return parties[0].lanes, parties[0].values
    columns = zip(*(party.values for party in parties), strict=True)
    return np.concatenate([party.lanes for party in parties]), [np.concatenate(column) for column in columns]


def _split(values: Lanes, parties: list[_Party]) -> list[Lanes]:
    if len(parties) == 1:
        return [values]
    return np.split(values, np.cumsum([len(party.lanes) for party in parties[:-1]]))
