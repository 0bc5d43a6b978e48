"""Logic, shifts, bit fields and moves. NumPy's shifts by a type's width or more give what PTX's do."""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.code import InvalidError
from rawcuda.cpu.executor.site import Site, lowers
from rawcuda.cpu.executor.types import BITS, DTYPES, FLOATS, INTEGERS, bits_of, pack, unpack, unsigned
from rawcuda.cpu.executor.wave import Step, Wave
from rawcuda.cpu.memory import Lanes

_WORDS = ("s32", "u32", "s64", "u64")
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
# For each mode of prmt, the selector that each value of the last two bits stands for.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@lowers("mov")
def _move(site: Site) -> Step:
    """Also packs a vector into one register, and the reverse."""
    vector = site.option("v2", "v4")
    kind = site.choice(*BITS, *INTEGERS, *FLOATS, "pred", "b128")
    targets, sources = (site.elements(operand) for operand in site.operands(2))
    total = 128 if kind == "b128" else bits_of(kind) * (int(vector[1]) if vector else 1)

    def type_of(count: int) -> str:
        part = kind if vector or (count == 1 and kind != "b128") else f"b{total // count}"
        if part not in DTYPES or count not in (1, 2, 4):
            raise InvalidError(f"{count} parts do not make a .{kind}")
        return part

    readers = [site.read(source, type_of(len(sources))) for source in sources]
    writers = [site.write(target, type_of(len(targets))) for target in targets]
    if len(readers) == len(writers) == 1:
        (read,), (write,) = readers, writers
        return lambda wave: write(wave, read(wave))

    def step(wave: Wave) -> None:
        values = [read(wave) for read in readers]
        if (many := len(readers) // len(writers)) > 1:
            values = [pack(values[first : first + many]) for first in range(0, len(values), many)]
        elif not many:
            values = [part for whole in values for part in unpack(whole, len(writers) // len(readers))]
        for write, part in zip(writers, values, strict=True):
            write(wave, part)

    return step


@lowers("and or xor")
def _logic(site: Site) -> Step:
    kind = site.choice(*BITS, "pred")
    return site.compute(getattr(np, f"bitwise_{site.opcode}"), kind, kind, kind)


@lowers("not cnot")
def _not(site: Site) -> Step:
    kind = site.choice(*BITS, "pred")
    return site.compute(np.invert if site.opcode == "not" else np.logical_not, kind, kind)


@lowers("lop3")
def _truth_table(site: Site) -> Step:
    kind, combine = site.choice("b32"), site.option("and", "or")
    target, *sources = site.operands(6 if combine else 5)
    readers = [site.read(source, kind) for source in sources[:4]]
    other = site.read(sources[4] if combine else 0, "pred")
    write, write_test = site.result_pair(target, kind, "pred")

    def step(wave: Wave) -> None:
        a, b, c, table = (read(wave) for read in readers)
        result = np.zeros(1, np.uint32)
        for row in range(8):
            if int(table[0]) >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        write(wave, result)
        if combine:
            write_test(wave, getattr(np, f"logical_{combine}")(result, other(wave)))

    return step


@lowers("shl shr")
def _shift(site: Site) -> Step:
    kind, shift = site.choice(*BITS, *INTEGERS), np.left_shift if site.opcode == "shl" else np.right_shift
    return site.compute(lambda a, count: shift(a, np.minimum(count, 64).astype(a.dtype)), kind, kind, "u32")


@lowers("shf")
def _funnel_shift(site: Site) -> Step:
    kind, leftwards, clamps = (
        site.choice("b32"),
        site.choice("l", "r") == "l",
        site.choice("clamp", "wrap") == "clamp",
    )

    def shift(low: Lanes, high: Lanes, count: Lanes) -> Lanes:
        count = _limited(count, clamps)
        return pack([low, high]) >> (32 - count if leftwards else count)

    return site.compute(shift, kind, kind, kind, "u32")


@lowers("popc clz")
def _count(site: Site) -> Step:
    kind = site.choice("b32", "b64")
    count = np.bitwise_count if site.opcode == "popc" else lambda a: bits_of(kind) - _length(a)
    return site.compute(count, "u32", kind)


@lowers("bfind")
def _highest_bit(site: Site) -> Step:
    kind, as_shift = site.choice(*_WORDS), site.flag("shiftamt")

    def find(a: Lanes) -> Lanes:
        length = _length(unsigned(np.where(a < 0, ~a, a)))
        return np.where(length == 0, -1, bits_of(kind) - length if as_shift else length - 1)

    return site.compute(find, "s32", kind)


@lowers("fns")
def _nth_set_bit(site: Site) -> Step:
    def find(mask: Lanes, base: Lanes, offset: Lanes) -> Lanes:
        start, found = base.astype(np.int64), np.array([-1])
        wanted, seen = np.maximum(np.abs(offset), 1), np.zeros(1, np.int64)
        for distance in range(32):
            place = start + distance * np.sign(offset)
            is_set = (place >= 0) & (place < 32) & (mask >> (place & 31) & 1 == 1)
            seen = seen + is_set
            found = np.where(is_set & (seen == wanted), place, found)
        return found

    return site.compute(find, site.choice("b32"), "b32", "u32", "s32")


@lowers("brev")
def _reverse(site: Site) -> Step:
    kind = site.choice("b32", "b64")
    return site.compute(lambda a: _REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype), kind, kind)


@lowers("bfe")
def _extract(site: Site) -> Step:
    kind = site.choice(*_WORDS)

    def extract(a: Lanes, start: Lanes, length: Lanes) -> Lanes:
        field = a >> np.minimum(_position(start, a), 64).astype(a.dtype)
        return _extended(field, np.minimum(_position(length, a), bits_of(kind)))

    return site.compute(extract, kind, kind, "u32", "u32")


@lowers("bfi")
def _insert(site: Site) -> Step:
    kind = site.choice("b32", "b64")

    def insert(field: Lanes, into: Lanes, start: Lanes, length: Lanes) -> Lanes:
        start = _position(start, into)
        mask = _ones(_position(length, into), into) << start
        return into & ~mask | field << start & mask

    return site.compute(insert, kind, kind, kind, "u32", "u32")


@lowers("szext")
def _extend(site: Site) -> Step:
    kind, clamps = site.choice("s32", "u32"), site.choice("clamp", "wrap") == "clamp"
    return site.compute(lambda a, length: _extended(a, _limited(length, clamps)), kind, kind, "u32")


@lowers("bmsk")
def _mask(site: Site) -> Step:
    kind, clamps = site.choice("b32"), site.choice("clamp", "wrap") == "clamp"
    return site.compute(
        lambda start, length: _ones(_limited(length, clamps), start) << _limited(start, clamps),
        kind,
        "u32",
        "u32",
    )


@lowers("prmt")
def _permute(site: Site) -> Step:
    kind, mode = site.choice("b32"), site.option(*_PERMUTATIONS)

    def permute(a: Lanes, b: Lanes, selector: Lanes) -> Lanes:
        if mode:
            selector = np.array(_PERMUTATIONS[mode], np.uint32)[selector & 3]
        both, result = pack([a, b]), []
        for place in range(4):
            choice = selector >> 4 * place
            byte = (both >> (choice & 7) * 8).astype(np.int8)
            result.append(np.where(choice & 8, byte >> 7, byte))
        return pack(result)

    return site.compute(permute, kind, kind, kind, kind)


def _position(count: Lanes, within: Lanes) -> Lanes:
    """The ISA allows 0 to 255. Beyond that, GPUs wrap for 32 bits and not for 64."""
    return count & 255 if within.itemsize == 4 else count


def _limited(count: Lanes, clamps: bool) -> Lanes:
    return np.minimum(count, 32) if clamps else count & 31


def _ones(count: Lanes, like: Lanes) -> Lanes:
    return (np.ones(1, like.dtype) << count) - 1


def _extended(values: Lanes, length: Lanes) -> Lanes:
    """The low bits, extended as the type is."""
    spare = (8 * values.itemsize - length).astype(values.dtype)
    return values << spare >> spare


def _length(values: Lanes) -> Lanes:
    for distance in (1, 2, 4, 8, 16, 32):
        values = values | values >> distance
    return np.bitwise_count(values).astype(np.int32)
