"""The instructions that the threads of a warp run together: shuffles, votes and reductions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.threads import ActiveThreads, Reader, Writer
from rawcuda.cpu.memory import POISON, Lanes
from rawcuda.ptx.syntax import Operand

_LANE_BITS = (1 << np.arange(32)).astype(np.uint32)
_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Warps:
    """Groups some threads of a batch by warp. `warp`, `lane_id` and `bit` have an element for each thread."""

    def __init__(self, batch: Batch, lanes: Lanes) -> None:
        self.warp = batch.warp_of[lanes]
        self.lane_id = batch.rank_in_block[lanes] & 31
        self.bit = batch.lane_bit[lanes]
        self._warp_count = len(batch.blocks) * batch.warps_per_block

    def masks(self, chosen: Lanes = True) -> Lanes:
        """Return a mask for each warp of the batch, with the bits of the chosen threads set."""
        return np.bincount(self.warp, self.bit * chosen, self._warp_count).astype(np.uint32)

    def ballot(self, chosen: Lanes = True) -> Lanes:
        """Return, for each thread, the mask of the chosen threads in its warp."""
        return self.masks(chosen)[self.warp]

    def table(self, values: Lanes) -> Lanes:
        """Arrange values as `table[warp, lane_id]`. A thread that is absent has junk, as on a GPU."""
        junk = np.full(self._warp_count * 32 * values.itemsize, POISON, np.uint8)
        table = junk.view(values.dtype).reshape(-1, 32)
        table[self.warp, self.lane_id] = values
        return table


class _WarpRule:
    """The `SyncRule` of a warp instruction. Its first value is the member mask.

    A thread waits for the threads in its mask that have not exited.
    """

    is_barrier = False

    def __init__(self, key: Hashable, compute: Callable[..., Sequence[Lanes]], has_mask: bool) -> None:
        self.key = key
        self._compute = compute
        self._has_mask = has_mask

    def ready(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Lanes:
        if len(lanes) == batch.alive_count or not self._has_mask:
            return np.ones(len(lanes), bool)
        return values[0] & _missing_masks(batch, lanes)[batch.warp_of[lanes]] == 0

    def results(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Sequence[Lanes]:
        return self._compute(Warps(batch, lanes), *values)

    def describe_missing(self, batch: Batch, lane: int, values: list[int], arrived: Lanes) -> str:
        missing = values[0] & int(_missing_masks(batch, arrived)[batch.warp_of[lane]])
        return f"it waits for lanes {missing:#010x} of its warp, which its mask names but which never come"


def _missing_masks(batch: Batch, arrived: Lanes) -> Lanes:
    """Return a mask for each warp of the batch, of its threads that have neither exited nor arrived."""
    is_missing = batch.alive.copy()
    is_missing[arrived] = False
    return Warps(batch, np.flatnonzero(is_missing)).masks()


def synchronize_warp(
    decoder: Decoder,
    mask: Operand | None,
    compute: Callable[..., Sequence[Lanes]],
    readers: Sequence[Reader] = (),
    writers: Sequence[Writer] = (),
) -> Step:
    """Return the step of an instruction that waits for the threads in `mask`, or for none if that is None.

    `compute` takes a `Warps`, the masks and the values of `readers`. It returns the values for `writers`.
    """
    rule = _WarpRule((decoder.opcode, frozenset(decoder.instruction.modifiers)), compute, mask is not None)
    return decoder.wait(rule, [decoder.read(-1 if mask is None else mask, "b32"), *readers], writers)


def _operands_and_mask(decoder: Decoder, count: int) -> tuple[Sequence[Operand], Operand | None]:
    """Return the first `count` operands and the member mask. The old forms without `.sync` have no mask."""
    has_mask = decoder.flag("sync")
    operands = decoder.operands(count + has_mask)
    return operands[:count], operands[-1] if has_mask else None


@lowers("shfl", terminator=True)
def _shuffle(decoder: Decoder) -> Step:
    mode, ptx_type = decoder.choice("up", "down", "bfly", "idx"), decoder.choice("b32")
    (target, *sources), mask = _operands_and_mask(decoder, 4)

    def shuffle(warps: Warps, _mask: Lanes, values: Lanes, selector: Lanes, bounds: Lanes) -> list[Lanes]:
        # `bounds` packs the mask that splits a warp into segments, and the last lane within a segment.
        lane, selector, segment = warps.lane_id, selector & 31, bounds >> 8 & 31
        limit = lane & segment | bounds & 31 & ~segment
        if mode == "idx":
            source = lane & segment | selector & ~segment
        elif mode == "bfly":
            source = lane ^ selector
        else:
            source = lane - selector if mode == "up" else lane + selector
        is_valid = source >= limit if mode == "up" else source <= limit
        return [warps.table(values)[warps.warp, np.where(is_valid, source, lane)], is_valid]

    readers = [decoder.read(source, ptx_type) for source in sources]
    return synchronize_warp(decoder, mask, shuffle, readers, decoder.write_pair(target, ptx_type, "pred"))


@lowers("vote", terminator=True)
def _vote(decoder: Decoder) -> Step:
    mode = decoder.choice("all", "any", "uni", "ballot")
    (target, source), mask = _operands_and_mask(decoder, 2)

    def vote(warps: Warps, mask: Lanes, predicate: Lanes) -> list[Lanes]:
        true, false = warps.ballot(predicate) & mask, warps.ballot(~predicate) & mask
        return [
            {"all": false == 0, "any": true != 0, "uni": (true == 0) | (false == 0), "ballot": true}[mode]
        ]

    read, write = decoder.read(source, "pred"), decoder.write(target, decoder.choice("pred", "b32"))
    return synchronize_warp(decoder, mask, vote, [read], [write])


@lowers("match", terminator=True)
def _match(decoder: Decoder) -> Step:
    needs_all, ptx_type = decoder.choice("any", "all") == "all", decoder.choice("b32", "b64")
    (target, source), mask = _operands_and_mask(decoder, 2)

    def match(warps: Warps, mask: Lanes, values: Lanes) -> list[Lanes]:
        members = mask & warps.ballot()
        is_equal = warps.table(values)[warps.warp] == values[:, None]
        matching = members & np.bitwise_or.reduce(is_equal * _LANE_BITS, axis=1)
        all_match = matching == members
        return [matching * all_match if needs_all else matching, all_match]

    read = decoder.read(source, ptx_type)
    return synchronize_warp(decoder, mask, match, [read], decoder.write_pair(target, "b32", "pred"))


@lowers("redux", terminator=True)
def _reduce(decoder: Decoder) -> Step:
    name, ptx_type = decoder.choice(*_REDUCTIONS), decoder.choice("s32", "u32", "b32")
    (target, source), mask = _operands_and_mask(decoder, 2)

    def reduce(warps: Warps, mask: Lanes, values: Lanes) -> list[Lanes]:
        is_member = (mask & warps.ballot())[:, None] & _LANE_BITS != 0
        # For the other operations, it is harmless to count a thread's own value again.
        neutral = np.zeros(1, values.dtype) if name in ("add", "xor") else values[:, None]
        rows = np.where(is_member, warps.table(values)[warps.warp], neutral)
        return [_REDUCTIONS[name].reduce(rows, axis=1, dtype=values.dtype)]

    read, write = decoder.read(source, ptx_type), decoder.write(target, ptx_type)
    return synchronize_warp(decoder, mask, reduce, [read], [write])


@lowers("elect", terminator=True)
def _elect(decoder: Decoder) -> Step:
    (target,), mask = _operands_and_mask(decoder, 1)

    def elect(warps: Warps, mask: Lanes) -> list[Lanes]:
        members = mask & warps.ballot()
        lowest = members & -members
        return [np.bitwise_count(lowest - 1), lowest == warps.bit]

    return synchronize_warp(decoder, mask, elect, [], decoder.write_pair(target, "b32", "pred"))


@lowers("activemask")
def _active_mask(decoder: Decoder) -> Step:
    write = decoder.write(decoder.operands(1)[0], decoder.choice("b32"))
    return lambda threads: write(threads, Warps(threads.batch, threads.lanes).ballot())


def converge(decoder: Decoder) -> Step:
    """Return a step at which threads wait for the rest of their warp, before an instruction that needs it."""
    rule = _WarpRule("converge", lambda _warps, _mask: [], has_mask=True)
    return decoder.wait(rule, [decoder.read(-1, "b32")])


def require_whole_warps(threads: ActiveThreads) -> None:
    """Raise FaultError unless the threads are whole warps, so that each run of 32 of them is one."""
    batch, lanes = threads.batch, threads.lanes
    if len(lanes) == batch.thread_count and batch.launch.threads_per_block % 32 == 0:
        return
    present = Warps(batch, lanes).ballot()
    if (is_partial := present != 0xFFFF_FFFF).any():
        first = int(is_partial.argmax())
        problem = f"all 32 lanes of its warp must run this instruction, and only {present[first]:#010x} do"
        raise FaultError(lanes[first], problem, raw.CUDA_ERROR_LAUNCH_FAILED, "barrier")
