"""The mbarrier: a barrier in shared memory, whose phase ends when enough threads and bytes have arrived.

An mbarrier is identified by the index of its word in `Batch.shared`. That word holds all its state.
"""

from __future__ import annotations

from typing import NamedTuple, NoReturn

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.async_copies import finish_copies
from rawcuda.cpu.executor.batch import AsyncCopy, Batch, Signal
from rawcuda.cpu.executor.decoder import Address
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes
from rawcuda.text import counted

MAX_COUNT = (1 << 20) - 1
# Neither zeros nor the poison of new memory have these top two bits.
_VALID = 1


class State(NamedTuple):
    """The fields of some mbarriers, or of the tokens that arriving at them returns."""

    parity: Lanes
    expected: Lanes  # Each phase starts with this many arrivals pending.
    pending: Lanes
    pending_bytes: Lanes  # It is negative if bytes have arrived before they were expected.

    @classmethod
    def from_words(cls, words: Lanes) -> State:
        words = words.view(np.int64)
        return cls(words & 1, words >> 1 & MAX_COUNT, words >> 21 & MAX_COUNT, words << 2 >> 43)

    def to_words(self) -> Lanes:
        fields = self.parity | self.expected << 1 | self.pending << 21 | self.pending_bytes % (1 << 21) << 41
        return (fields | _VALID << 62).view(np.uint64)


def find(threads: ActiveThreads, address: Address, base: Lanes | None = None) -> Lanes:
    """Return the mbarrier that each thread addresses. Raises FaultError unless that is a valid one."""
    using = Access(address.space, "read", 8, order="mbarrier", pointer=address.pointer)
    base = address.base(threads) if base is None else base
    (words,) = access.load(threads, using, base, address.offset)
    barriers = access.index_in_shared(threads, using, base, address.offset)
    if (is_invalid := words >> 62 != _VALID).any():
        problem = "the mbarrier was never initialised, or has been invalidated or overwritten"
        raise_misuse(threads.lanes, is_invalid, problem)
    return barriers


def state_of(batch: Batch, barriers: Lanes) -> State:
    return State.from_words(batch.shared.views[8][barriers])


def update(
    batch: Batch, lanes: Lanes, barriers: Lanes, arrivals: Lanes = 0, nbytes: Lanes = 0, drops: bool = False
) -> Lanes:
    """Let each thread in turn expect `nbytes` more and then arrive. Return the words that they found.

    With `drops`, the later phases expect that many fewer arrivals.
    """
    arrivals, nbytes = (np.broadcast_to(values, len(lanes)).astype(np.int64) for values in (arrivals, nbytes))
    tokens, waiting = np.empty(len(lanes), np.uint64), np.argsort(barriers, kind="stable")
    # Each iteration serves the threads that belong to the current phase of their mbarrier.
    while len(waiting):
        own, counts = barriers[waiting], arrivals[waiting]
        is_first = np.diff(own, prepend=-1) != 0
        before = counts.cumsum() - counts
        before -= before[is_first][is_first.cumsum() - 1]
        found = state_of(batch, own)
        fits = before + counts <= found.pending
        if (is_stuck := is_first & ~fits).any():
            if deliver_signals(batch, own[is_stuck]):
                continue
            first = int(is_stuck.argmax())
            made, state = counted(counts[first], "arrival"), describe(batch, own[first])
            problem = f"it makes {made} at an mbarrier that {state}"
            raise_misuse(lanes[waiting], is_stuck, problem)
        served, waiting = waiting[fits], waiting[~fits]
        tokens[served] = found._replace(pending=found.pending - before).to_words()[fits]
        if batch.checker and len(arriving := np.sort(served[arrivals[served] > 0])):
            batch.checker.arrive_at_phase(lanes[arriving], barriers[arriving])
        starts = np.flatnonzero(is_first[fits])
        arrived, expected = (np.add.reduceat(values[served], starts) for values in (arrivals, nbytes))
        _advance(batch, lanes[served[starts]], barriers[served[starts]], arrived, expected, drops)
    return tokens


def _advance(
    batch: Batch, lanes: Lanes, barriers: Lanes, arrivals: Lanes, nbytes: Lanes, drops: bool
) -> None:
    """Change some distinct mbarriers, and start the next phase of those that have nothing left pending."""
    parity, expected, pending, pending_bytes = state_of(batch, barriers)
    expected, pending, pending_bytes = expected - arrivals * drops, pending - arrivals, pending_bytes + nbytes
    if (overflows := (pending > MAX_COUNT) | (np.abs(pending_bytes) > MAX_COUNT)).any():
        raise_misuse(lanes, overflows, f"an mbarrier can wait for at most {MAX_COUNT:,} arrivals or bytes")
    ends = (pending == 0) & (pending_bytes == 0)
    state = State(parity ^ ends, np.maximum(expected, 0), np.where(ends, expected, pending), pending_bytes)
    batch.shared.views[8][barriers] = state.to_words()
    if batch.checker and ends.any():
        batch.checker.complete_phase(barriers[ends])


def signal_later(
    threads: ActiveThreads, barriers: Lanes, copies: list[AsyncCopy], arrivals: int = 0, nbytes: Lanes = 0
) -> None:
    """Make some threads' copies signal mbarriers. That is put off until a thread waits for one of those."""
    sizes = np.broadcast_to(nbytes, len(barriers)).astype(np.int64)
    threads.batch.signals.append(Signal(threads.lanes, barriers, sizes, arrivals, copies))


def deliver_signals(batch: Batch, barriers: Lanes) -> bool:
    """Complete the copies that signal any of some mbarriers, and return whether there were any."""
    signals, batch.signals, due = batch.signals, [], []
    for signal in signals:
        is_due = np.isin(signal.barriers, barriers)
        due += [signal.where(is_due)] if is_due.any() else []
        batch.signals += [] if is_due.all() else [signal.where(~is_due)]
    for lanes, signalled, nbytes, arrivals, copies in due:
        finish_copies(batch, copies, lanes)
        if batch.checker and not arrivals:
            batch.checker.arrive_at_phase(lanes, signalled)
        update(batch, lanes, signalled, arrivals, -nbytes)
    return bool(due)


def describe(batch: Batch, barrier: int) -> str:
    """Return a clause such as "waits for 2 arrivals and 64 bytes"."""
    *_, pending, nbytes = (int(field[0]) for field in state_of(batch, np.array([barrier])))
    arrivals, size = counted(pending, "arrival"), counted(abs(nbytes), "byte")
    return f"waits for {arrivals}" + (
        f", and got {size} more than it expects" if nbytes < 0 else f" and {size}"
    )


def raise_misuse(lanes: Lanes, is_wrong: Lanes, problem: str) -> NoReturn:
    raise FaultError(lanes[is_wrong.argmax()], problem, raw.CUDA_ERROR_LAUNCH_FAILED, "barrier")
