"""The `mbarrier` instructions, on which `cuda::barrier` and `cuda::pipeline` are built."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor import access, clusters, mbarriers
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.batch import FailedWait
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Address, Decoder, lowers
from rawcuda.cpu.executor.instructions.memory import decode_space
from rawcuda.cpu.executor.mbarriers import MAX_COUNT, State, raise_misuse
from rawcuda.cpu.executor.threads import ActiveThreads, Reader
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Operand


@lowers("mbarrier")
def _mbarrier(decoder: Decoder) -> Step:
    # An arrival may have the modifier `expect_tx` too, but that comes later.
    action = decoder.choice(*_ACTIONS)
    decoder.choice("b64")
    decoder.option("release", "acquire", "relaxed")
    decoder.option("cta", "cluster")
    return _ACTIONS[action](decoder, action)


def _initialise(decoder: Decoder, action: str) -> Step:
    """`init` and `inval` are plain stores, so they race with any use that is not ordered with them."""
    operand, *count = decoder.operands(2 if action == "init" else 1)
    space, base, offset, pointer = decoder.address(operand, decode_space(decoder))
    read_count = _count_reader(decoder, count[0], 1) if count else None
    writing = Access(space, "write", 8, pointer=pointer)
    decoder.block.writes_memory = True

    def step(threads: ActiveThreads) -> None:
        mbarriers.deliver_signals(
            threads.batch, access.index_in_shared(threads, writing, base(threads), offset)
        )
        words = np.zeros(1, np.uint64)
        if read_count:
            words = State(0, counts := read_count(threads), counts, 0).to_words()
        access.store(threads, writing, base(threads), offset, [words])

    return step


def _arrive(decoder: Decoder, action: str) -> Step:
    expects_bytes, must_not_complete = decoder.flag("expect_tx"), decoder.flag("noComplete")
    target, operand, *count = decoder.operands(*((3,) if expects_bytes or must_not_complete else (2, 3)))
    address, write = decoder.address(operand, decode_space(decoder)), decoder.write(target, "b64")
    read_arrivals = _count_reader(decoder, count[0] if count and not expects_bytes else 1, 1)
    read_bytes = _count_reader(decoder, count[0] if expects_bytes else 0, 0)
    decoder.block.writes_memory = True

    def step(threads: ActiveThreads) -> None:
        batch, lanes, barriers = threads.batch, threads.lanes, mbarriers.find(threads, address)
        counts = read_arrivals(threads), read_bytes(threads)
        tokens = mbarriers.update(batch, lanes, barriers, *counts, drops=action == "arrive_drop")
        if must_not_complete:
            has_ended = mbarriers.state_of(batch, barriers).parity != State.from_words(tokens).parity
            if has_ended.any():
                raise_misuse(
                    lanes, has_ended, "an arrival with .noComplete has completed its mbarrier's phase"
                )
        write(threads, tokens)

    return step


def _count_bytes(decoder: Decoder, action: str) -> Step:
    operand, count = decoder.operands(2)
    address, read = decoder.address(operand, decode_space(decoder)), _count_reader(decoder, count, 0)
    sign = 1 if action == "expect_tx" else -1
    decoder.block.writes_memory = True

    def step(threads: ActiveThreads) -> None:
        barriers = mbarriers.find(threads, address)
        mbarriers.update(threads.batch, threads.lanes, barriers, nbytes=sign * read(threads))

    return step


def _test_phase(decoder: Decoder, action: str) -> Step:
    """`try_wait` may wait for a while, but need not. So it is the same as `test_wait` here."""
    by_parity = decoder.flag("parity")
    target, operand, phase, *_time_limit = decoder.operands(*((3, 4) if action == "try_wait" else (3,)))
    address, write = decoder.address(operand, decode_space(decoder)), decoder.write(target, "pred")
    read_phase, instruction = decoder.read(phase, "u32" if by_parity else "b64"), decoder.instruction

    def step(threads: ActiveThreads) -> None:
        batch, lanes, barriers = threads.batch, threads.lanes, mbarriers.find(threads, address)
        _require_own_block(threads, address)
        parity = read_phase(threads) & 1  # A token has its parity in the lowest bit too.

        def has_ended() -> Lanes:
            return batch.shared.views[8][barriers] & 1 != parity

        is_done = has_ended()
        if not is_done.all() and mbarriers.deliver_signals(batch, barriers[~is_done]):
            is_done = has_ended()
        if not is_done.all():
            batch.has_polled = True
            batch.failed_waits.append(
                FailedWait(lanes[~is_done], barriers[~is_done], instruction, threads.depth)
            )
        if batch.checker and is_done.any():
            batch.checker.pass_phase(lanes[is_done], barriers[is_done])
        write(threads, is_done)

    return step


def _pending_count(decoder: Decoder, _action: str) -> Step:
    return decoder.compute(lambda token: State.from_words(token).pending, "u32", "b64")


def arrive_after_copies(decoder: Decoder) -> Step:
    """Return the step of `cp.async.mbarrier.arrive`, which arrives after the thread's `cp.async`."""
    decoder.choice("arrive")
    decoder.choice("b64")
    adds_arrival = not decoder.flag("noinc")
    address = decoder.address(decoder.operands(1)[0], decode_space(decoder))

    def step(threads: ActiveThreads) -> None:
        batch, barriers = threads.batch, mbarriers.find(threads, address)
        if adds_arrival:
            mbarriers.update(batch, threads.lanes, barriers, arrivals=-1)
        copies = [copy for copy in batch.async_copies if not copy.is_bulk]
        mbarriers.signal_later(threads, barriers, copies, arrivals=1)

    return step


def _count_reader(decoder: Decoder, operand: Operand, least: int) -> Reader:
    """Return a reader for a number of arrivals or bytes, which raises FaultError if it is out of range."""
    read = decoder.read(operand, "u32")

    def read_count(threads: ActiveThreads) -> Lanes:
        counts = read(threads).astype(np.int64)
        if (is_wrong := (counts < least) | (counts > MAX_COUNT)).any():
            problem = f"a count of an mbarrier must be {least} to {MAX_COUNT:,}, got {counts[is_wrong][0]:,}"
            raise_misuse(threads.lanes, is_wrong, problem)
        return counts

    return read_count


def _require_own_block(threads: ActiveThreads, address: Address) -> None:
    batch, lanes = threads.batch, threads.lanes
    if batch.launch.cluster_size > 1:
        is_remote = clusters.rank_of(batch, lanes, address.base(threads)) != batch.cluster_rank[lanes]
        if is_remote.any():
            raise_misuse(lanes, is_remote, "a thread can wait only for an mbarrier of its own block")


_ACTIONS = {
    **dict.fromkeys(("init", "inval"), _initialise),
    **dict.fromkeys(("arrive", "arrive_drop"), _arrive),
    **dict.fromkeys(("expect_tx", "complete_tx"), _count_bytes),
    **dict.fromkeys(("test_wait", "try_wait"), _test_phase),
    "pending_count": _pending_count,
}
