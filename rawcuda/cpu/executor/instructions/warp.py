"""The instructions that the threads of a warp run together: shuffles, votes, reductions and matrix moves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.instructions.memory import decode_space
from rawcuda.cpu.executor.threads import ActiveThreads, Reader, Writer
from rawcuda.cpu.executor.types import pack, unpack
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


@lowers("ldmatrix stmatrix")
def _move_matrices(decoder: Decoder) -> Step:
    """Move 8 x 8 matrices of 16-bit values. Triton uses these to rearrange data, even without tensor cores.

    For each matrix, eight threads supply the addresses of its rows, and every thread of the warp holds two of
    its values in a register.
    """
    count, transposes = int(decoder.choice("x1", "x2", "x4")[1]), decoder.flag("trans")
    is_load = decoder.opcode == "ldmatrix"
    for required in ("sync", "aligned", "m8n8", "b16"):
        decoder.choice(required)
    vector, address = decoder.operands(2)[:: 1 if is_load else -1]
    space, base, offset, pointer = decoder.address(address, decode_space(decoder))
    registers = decoder.elements(vector, count)
    writers = [decoder.write(register, "b32") for register in registers if is_load]
    readers = [decoder.read(register, "b32") for register in registers if not is_load]
    row_access = Access(space, "read" if is_load else "write", 2, 8, pointer=pointer)
    decoder.block.writes_memory |= not is_load

    def step(threads: ActiveThreads) -> None:
        warps = Warps(threads.batch, threads.lanes)
        positions = np.flatnonzero(warps.lane_id < 8 * count)
        suppliers, addresses = threads.subset(positions), threads.broadcast(base(threads))[positions]
        in_memory = np.zeros((warps.warp[-1] + 1, count, 8, 8), np.uint16)
        rows = warps.warp[positions], warps.lane_id[positions] // 8, warps.lane_id[positions] % 8
        in_registers = in_memory.swapaxes(2, 3) if transposes else in_memory
        row, columns = warps.lane_id // 4, [warps.lane_id % 4 * 2 + half for half in (0, 1)]
        if is_load:
            in_memory[rows] = np.transpose(access.load(suppliers, row_access, addresses, offset))
            for matrix, write in enumerate(writers):
                write(threads, pack([in_registers[warps.warp, matrix, row, column] for column in columns]))
        else:
            for matrix, read in enumerate(readers):
                for column, half in zip(columns, unpack(read(threads), 2), strict=True):
                    in_registers[warps.warp, matrix, row, column] = half
            access.store(suppliers, row_access, addresses, offset, list(in_memory[rows].T.copy()))

    return step
