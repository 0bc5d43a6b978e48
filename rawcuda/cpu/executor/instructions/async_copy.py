"""The `cp` instructions. This file has `cp.async`, and the groups in which a thread waits for its copies."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.async_copies import finish_copies
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Address, Decoder, lowers
from rawcuda.cpu.executor.errors import InvalidPtxError
from rawcuda.cpu.executor.instructions.bulk_copy import copy_bytes
from rawcuda.cpu.executor.instructions.mbarrier import arrive_after_copies
from rawcuda.cpu.executor.instructions.memory import CACHE_HINTS, decode_space, no_operation
from rawcuda.cpu.executor.instructions.tensor_copy import copy_boxes
from rawcuda.cpu.executor.registers import Register
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Name


@lowers("cp")
def _copy(decoder: Decoder) -> Step:
    """A copy reads at once, but writes shared memory only when it is waited for, so a missing wait shows."""
    decoder.choice("async")
    is_bulk = decoder.flag("bulk")
    if action := decoder.option("commit_group", "wait_group", "wait_all"):
        return _commit_or_wait(decoder, action, is_bulk)
    if not is_bulk:
        return arrive_after_copies(decoder) if decoder.flag("mbarrier") else _start_copy(decoder)
    if "prefetch" in decoder.unread:
        return no_operation(decoder)
    return copy_boxes(decoder) if decoder.flag("tensor") else copy_bytes(decoder)


def _commit_or_wait(decoder: Decoder, action: str, is_bulk: bool) -> Step:
    """Bulk copies have groups of their own, which hold only the copies out of shared memory."""
    decoder.flag("read")
    # `wait_all` includes the copies that are not yet in a group, and so leaves -1 groups pending.
    pending_groups = decoder.read(decoder.operands(1)[0] if action == "wait_group" else -1, "s64")
    kind = is_bulk, "read" if is_bulk else "write"

    def commit(threads: ActiveThreads) -> None:
        threads.batch.groups_committed[int(is_bulk), threads.lanes] += 1

    def wait(threads: ActiveThreads) -> None:
        batch, lanes = threads.batch, threads.lanes
        copies = [copy for copy in batch.async_copies if (copy.is_bulk, copy.verb) == kind]
        finish_copies(
            batch, copies, lanes, batch.groups_committed[int(is_bulk), lanes] - pending_groups(threads)
        )

    return commit if action == "commit_group" else wait


def _start_copy(decoder: Decoder) -> Step:
    decoder.choice("ca", "cg")
    has_policy = "L2::cache_hint" in decoder.unread
    decoder.ignore(*CACHE_HINTS)
    *addresses, size = decoder.operands(3 + has_policy, 4 + has_policy)[:3]
    target, source = (decoder.address(operand, decode_space(decoder)) for operand in addresses)
    if size not in (4, 8, 16) or not isinstance(size, int):
        raise InvalidPtxError("the size of a 'cp.async' must be the constant 4, 8 or 16")
    # An optional operand gives the number of bytes to read, or is a predicate that says to read none.
    limit = decoder.instruction.operands[3] if len(decoder.instruction.operands) > 3 + has_policy else size
    symbol = decoder.resolve(limit) if isinstance(limit, Name) else None
    is_predicate = isinstance(symbol, Register) and symbol.dtype == bool
    read_limit = decoder.read(limit, "pred" if is_predicate else "u32")
    writing = Access("shared", "write", 4, size // 4, "async", pointer=target.pointer)

    def step(threads: ActiveThreads) -> None:
        limits = threads.broadcast(~read_limit(threads) * size if is_predicate else read_limit(threads))
        words = _read_padded(threads, source, size, limits)
        base = threads.broadcast(target.base(threads))
        access.store(threads, writing, base, target.offset, list(words.T))

    return step


def _read_padded(threads: ActiveThreads, source: Address, size: int, limits: Lanes) -> Lanes:
    """Return a row of `size` bytes for each thread, as 32-bit words. The bytes beyond its limit are zero."""
    data, base = np.zeros((len(threads.lanes), size), np.uint8), threads.broadcast(source.base(threads))
    if len(full := np.flatnonzero(limits >= size)):
        reading = Access("global", "read", 4, size // 4, pointer=source.pointer)
        words = access.load(threads.subset(full), reading, base[full], source.offset)
        data.view(np.uint32)[full] = np.transpose(words)
    for byte in range(int(limits[limits < size].max(initial=0))):
        short = np.flatnonzero((limits < size) & (limits > byte))
        reading = Access("global", "read", 1, pointer=source.pointer)
        (data[short, byte],) = access.load(threads.subset(short), reading, base[short], source.offset + byte)
    return data.view(np.uint32)
