"""What the threads of a warp do together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.instructions.memory import space_of
from rawcuda.cpu.executor.meeting import meet
from rawcuda.cpu.executor.site import Site, lowers
from rawcuda.cpu.executor.types import pack, unpack
from rawcuda.cpu.executor.wave import Reader, Step, Wave, Writer
from rawcuda.cpu.memory import POISON, Lanes
from rawcuda.ptx.syntax import Operand

if TYPE_CHECKING:
    from rawcuda.cpu.executor.batch import Batch

_LANE_BITS = (1 << np.arange(32)).astype(np.uint32)


class Warps:
    """Some threads, seen warp by warp."""

    def __init__(self, batch: Batch, lanes: Lanes) -> None:
        self.warp = batch.warp_of[lanes]
        self.bit = batch.lane_bit[lanes]
        self.lane = batch.thread_of[lanes] & 31
        self._count = len(batch.blocks) * batch.warps_per_block

    def masks(self, chosen: Lanes = True) -> Lanes:
        """For every warp of the batch, the bits of these threads."""
        return np.bincount(self.warp, self.bit * chosen, self._count).astype(np.uint32)

    def ballot(self, chosen: Lanes = True) -> Lanes:
        return self.masks(chosen)[self.warp]

    def table(self, values: Lanes) -> Lanes:
        """By warp and lane. A thread that is not here has junk, as it would on a GPU."""
        table = (
            np.full(self._count * 32 * values.itemsize, POISON, np.uint8).view(values.dtype).reshape(-1, 32)
        )
        table[self.warp, self.lane] = values
        return table


class _Together:
    """Each thread waits for those in its mask that have not exited. The mask is the first value."""

    is_barrier = False

    def __init__(self, kind: Hashable, compute: Callable[..., Sequence[Lanes]], has_mask: bool) -> None:
        self.kind = kind
        self._compute = compute
        self._has_mask = has_mask

    def ready(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Lanes:
        if len(lanes) == batch.alive_count or not self._has_mask:
            return np.ones(len(lanes), bool)
        return values[0] & _absent(batch, lanes)[batch.warp_of[lanes]] == 0

    def results(self, batch: Batch, lanes: Lanes, values: list[Lanes]) -> Sequence[Lanes]:
        return self._compute(Warps(batch, lanes), *values)

    def absentee(self, batch: Batch, lane: int, values: list[int], lanes: Lanes) -> str:
        missing = values[0] & int(_absent(batch, lanes)[batch.warp_of[lane]])
        return f"it waits for lanes {missing:#010x} of its warp, which its mask names but which never come"


def _absent(batch: Batch, lanes: Lanes) -> Lanes:
    others = batch.alive.copy()
    others[lanes] = False
    return Warps(batch, np.flatnonzero(others)).masks()


def together(
    site: Site,
    mask: Operand | None,
    compute: Callable[..., Sequence[Lanes]],
    readers: Sequence[Reader] = (),
    writers: Sequence[Writer] = (),
) -> Step:
    """`compute` takes the `Warps`, the masks and the readers' values. With no mask, nobody waits."""
    rule = _Together((site.opcode, frozenset(site.instruction.modifiers)), compute, mask is not None)
    return meet(site, rule, [site.read(-1 if mask is None else mask, "b32"), *readers], writers)


def _operands_and_mask(site: Site, count: int) -> tuple[Sequence[Operand], Operand | None]:
    """The forms from before `.sync` have no mask."""
    has_mask = site.flag("sync")
    operands = site.operands(count + has_mask)
    return operands[:count], operands[-1] if has_mask else None


@lowers("shfl", ends_block=True)
def _shuffle(site: Site) -> Step:
    mode, kind = site.choice("up", "down", "bfly", "idx"), site.choice("b32")
    (target, *sources), mask = _operands_and_mask(site, 4)

    def shuffle(warps: Warps, _mask: Lanes, values: Lanes, choice: Lanes, bounds: Lanes) -> list[Lanes]:
        lane, choice, segment = warps.lane, choice & 31, bounds >> 8 & 31
        limit = lane & segment | bounds & 31 & ~segment
        if mode == "idx":
            source = lane & segment | choice & ~segment
        else:
            source = lane - choice if mode == "up" else lane + choice if mode == "down" else lane ^ choice
        is_valid = source >= limit if mode == "up" else source <= limit
        return [warps.table(values)[warps.warp, np.where(is_valid, source, lane)], is_valid]

    return together(
        site,
        mask,
        shuffle,
        [site.read(source, kind) for source in sources],
        site.result_pair(target, kind, "pred"),
    )


@lowers("vote", ends_block=True)
def _vote(site: Site) -> Step:
    mode = site.choice("all", "any", "uni", "ballot")
    (target, source), mask = _operands_and_mask(site, 2)

    def vote(warps: Warps, mask: Lanes, says_yes: Lanes) -> list[Lanes]:
        ayes, noes = warps.ballot(says_yes) & mask, warps.ballot(~says_yes) & mask
        return [{"all": noes == 0, "any": ayes != 0, "uni": (ayes == 0) | (noes == 0), "ballot": ayes}[mode]]

    return together(
        site, mask, vote, [site.read(source, "pred")], [site.write(target, site.choice("pred", "b32"))]
    )


@lowers("match", ends_block=True)
def _match(site: Site) -> Step:
    wants_all, kind = site.choice("any", "all") == "all", site.choice("b32", "b64")
    (target, source), mask = _operands_and_mask(site, 2)

    def match(warps: Warps, mask: Lanes, values: Lanes) -> list[Lanes]:
        members = mask & warps.ballot()
        alike = members & np.bitwise_or.reduce(
            (warps.table(values)[warps.warp] == values[:, None]) * _LANE_BITS, axis=1
        )
        return [alike * (alike == members) if wants_all else alike, alike == members]

    return together(site, mask, match, [site.read(source, kind)], site.result_pair(target, "b32", "pred"))


@lowers("redux", ends_block=True)
def _reduce(site: Site) -> Step:
    functions = {
        "add": np.add,
        "min": np.minimum,
        "max": np.maximum,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
    }
    name, kind = site.choice(*functions), site.choice("s32", "u32", "b32")
    (target, source), mask = _operands_and_mask(site, 2)

    def reduce(warps: Warps, mask: Lanes, values: Lanes) -> list[Lanes]:
        is_member = (mask & warps.ballot())[:, None] & _LANE_BITS != 0
        neutral = np.zeros(1, values.dtype) if name in ("add", "xor") else values[:, None]
        rows = np.where(is_member, warps.table(values)[warps.warp], neutral)
        return [functions[name].reduce(rows, axis=1, dtype=values.dtype)]

    return together(site, mask, reduce, [site.read(source, kind)], [site.write(target, kind)])


@lowers("elect", ends_block=True)
def _elect(site: Site) -> Step:
    (target,), mask = _operands_and_mask(site, 1)

    def elect(warps: Warps, mask: Lanes) -> list[Lanes]:
        members = mask & warps.ballot()
        lowest = members & -members
        return [np.bitwise_count(lowest - 1), lowest == warps.bit]

    return together(site, mask, elect, [], site.result_pair(target, "b32", "pred"))


@lowers("activemask")
def _active_mask(site: Site) -> Step:
    write = site.write(site.operands(1)[0], site.choice("b32"))
    return lambda wave: write(wave, Warps(wave.batch, wave.lanes).ballot())


@lowers("ldmatrix stmatrix")
def _move_matrices(site: Site) -> Step:
    """8 x 8 matrices of 16-bit values, which Triton also uses to rearrange plain data.

    Eight threads each give the address of a row of one matrix, and every thread has two of its values.
    """
    count, transposes, loads = (
        int(site.choice("x1", "x2", "x4")[1]),
        site.flag("trans"),
        site.opcode == "ldmatrix",
    )
    for required in ("sync", "aligned", "m8n8", "b16"):
        site.choice(required)
    registers, place = site.operands(2)[:: 1 if loads else -1]
    space, base, offset = site.address(place, space_of(site))
    parts = site.elements(registers, count)
    writers = [site.write(part, "b32") for part in parts if loads]
    readers = [site.read(part, "b32") for part in parts if not loads]
    rows_access = Access(space, "read" if loads else "write", 2, 8)
    site.block.writes_memory |= not loads

    def step(wave: Wave) -> None:
        warps = Warps(wave.batch, wave.lanes)
        givers = np.flatnonzero(warps.lane < 8 * count)
        giving, addresses = wave.subset(givers), wave.each(base(wave))[givers]
        matrices = np.zeros((warps.warp[-1] + 1, count, 8, 8), np.uint16)
        given = warps.warp[givers], warps.lane[givers] // 8, warps.lane[givers] % 8
        held = matrices.swapaxes(2, 3) if transposes else matrices
        row, columns = warps.lane // 4, [warps.lane % 4 * 2 + half for half in (0, 1)]
        if loads:
            matrices[given] = np.transpose(access.load(giving, rows_access, addresses, offset))
        for number, write in enumerate(writers):
            write(wave, pack([held[warps.warp, number, row, column] for column in columns]))
        for number, read in enumerate(readers):
            for column, half in zip(columns, unpack(read(wave), 2), strict=True):
                held[warps.warp, number, row, column] = half
        if not loads:
            access.store(giving, rows_access, addresses, offset, list(matrices[given].T.copy()))

    return step
