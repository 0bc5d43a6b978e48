"""Moves, logic, shifts and bit fields.

A shift by the width of a type or more needs no special care, since NumPy gives the same result as PTX.
"""

from __future__ import annotations

import numpy as np

from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.errors import InvalidPtxError
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.executor.types import BITS, DTYPES, FLOATS, INTEGERS, bits_of, pack, unpack, unsigned
from rawcuda.cpu.memory import Lanes

_WORD_TYPES = ("s32", "u32", "s64", "u64")
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
# In these modes of `prmt`, the last two bits of the selector operand choose one of four ordinary selectors.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@lowers("mov")
def _move(decoder: Decoder) -> Step:
    """Copy a value. `mov` can also pack a vector into one register, or unpack a register into a vector."""
    vector = decoder.option("v2", "v4")
    ptx_type = decoder.choice(*BITS, *INTEGERS, *FLOATS, "pred", "b128")
    targets, sources = (decoder.elements(operand) for operand in decoder.operands(2))
    total = 128 if ptx_type == "b128" else bits_of(ptx_type) * (int(vector[1]) if vector else 1)

    def part_type(count: int) -> str:
        part = ptx_type if vector or (count == 1 and ptx_type != "b128") else f"b{total // count}"
        if part not in DTYPES or count not in (1, 2, 4):
            raise InvalidPtxError(f"'mov' cannot divide a .{ptx_type} into {count} parts")
        return part

    readers = [decoder.read(source, part_type(len(sources))) for source in sources]
    writers = [decoder.write(target, part_type(len(targets))) for target in targets]
    if len(readers) == len(writers) == 1:
        (read,), (write,) = readers, writers
        return lambda threads: write(threads, read(threads))

    def step(threads: ActiveThreads) -> None:
        values = [read(threads) for read in readers]
        if (ratio := len(readers) // len(writers)) > 1:
            values = [pack(values[first : first + ratio]) for first in range(0, len(values), ratio)]
        elif not ratio:
            values = [part for whole in values for part in unpack(whole, len(writers) // len(readers))]
        for write, part in zip(writers, values, strict=True):
            write(threads, part)

    return step


@lowers("and or xor")
def _logic(decoder: Decoder) -> Step:
    ptx_type = decoder.choice(*BITS, "pred")
    return decoder.compute(getattr(np, f"bitwise_{decoder.opcode}"), ptx_type, ptx_type, ptx_type)


@lowers("not cnot")
def _not(decoder: Decoder) -> Step:
    ptx_type = decoder.choice(*BITS, "pred")
    return decoder.compute(np.invert if decoder.opcode == "not" else np.logical_not, ptx_type, ptx_type)


@lowers("lop3")
def _truth_table(decoder: Decoder) -> Step:
    """Compute any logical function of three operands. The fourth operand is its truth table."""
    ptx_type, combine = decoder.choice("b32"), decoder.option("and", "or")
    target, *sources = decoder.operands(6 if combine else 5)
    readers = [decoder.read(source, ptx_type) for source in sources[:4]]
    other = decoder.read(sources[4] if combine else 0, "pred")
    write, write_test = decoder.write_pair(target, ptx_type, "pred")

    def step(threads: ActiveThreads) -> None:
        a, b, c, table = (read(threads) for read in readers)
        result = np.zeros(1, np.uint32)
        for row in range(8):
            if int(table[0]) >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        write(threads, result)
        if combine:
            write_test(threads, getattr(np, f"logical_{combine}")(result, other(threads)))

    return step


@lowers("shl shr")
def _shift(decoder: Decoder) -> Step:
    ptx_type, shift = (
        decoder.choice(*BITS, *INTEGERS),
        np.left_shift if decoder.opcode == "shl" else np.right_shift,
    )
    return decoder.compute(
        lambda a, count: shift(a, np.minimum(count, 64).astype(a.dtype)), ptx_type, ptx_type, "u32"
    )


@lowers("shf")
def _funnel_shift(decoder: Decoder) -> Step:
    ptx_type, leftwards = decoder.choice("b32"), decoder.choice("l", "r") == "l"
    clamps = decoder.choice("clamp", "wrap") == "clamp"

    def shift(low: Lanes, high: Lanes, count: Lanes) -> Lanes:
        count = _clamp_or_wrap(count, clamps)
        return pack([low, high]) >> (32 - count if leftwards else count)

    return decoder.compute(shift, ptx_type, ptx_type, ptx_type, "u32")


@lowers("popc clz")
def _count_bits(decoder: Decoder) -> Step:
    ptx_type = decoder.choice("b32", "b64")
    count = np.bitwise_count if decoder.opcode == "popc" else lambda a: bits_of(ptx_type) - _bit_length(a)
    return decoder.compute(count, "u32", ptx_type)


@lowers("bfind")
def _highest_bit(decoder: Decoder) -> Step:
    ptx_type, as_shift = decoder.choice(*_WORD_TYPES), decoder.flag("shiftamt")

    def find(a: Lanes) -> Lanes:
        length = _bit_length(unsigned(np.where(a < 0, ~a, a)))
        return np.where(length == 0, -1, bits_of(ptx_type) - length if as_shift else length - 1)

    return decoder.compute(find, "s32", ptx_type)


@lowers("fns")
def _nth_set_bit(decoder: Decoder) -> Step:
    def find(mask: Lanes, base: Lanes, offset: Lanes) -> Lanes:
        start, found = base.astype(np.int64), np.array([-1])
        wanted, seen = np.maximum(np.abs(offset), 1), np.zeros(1, np.int64)
        for distance in range(32):
            position = start + distance * np.sign(offset)
            is_set = (position >= 0) & (position < 32) & (mask >> (position & 31) & 1 == 1)
            seen = seen + is_set
            found = np.where(is_set & (seen == wanted), position, found)
        return found

    return decoder.compute(find, decoder.choice("b32"), "b32", "u32", "s32")


@lowers("brev")
def _reverse(decoder: Decoder) -> Step:
    ptx_type = decoder.choice("b32", "b64")
    return decoder.compute(
        lambda a: _REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype), ptx_type, ptx_type
    )


@lowers("bfe")
def _extract(decoder: Decoder) -> Step:
    ptx_type = decoder.choice(*_WORD_TYPES)

    def extract(a: Lanes, start: Lanes, length: Lanes) -> Lanes:
        field = a >> np.minimum(_field_operand(start, a), 64).astype(a.dtype)
        return _extend_low_bits(field, np.minimum(_field_operand(length, a), bits_of(ptx_type)))

    return decoder.compute(extract, ptx_type, ptx_type, "u32", "u32")


@lowers("bfi")
def _insert(decoder: Decoder) -> Step:
    ptx_type = decoder.choice("b32", "b64")

    def insert(field: Lanes, into: Lanes, start: Lanes, length: Lanes) -> Lanes:
        start = _field_operand(start, into)
        mask = _low_mask(_field_operand(length, into), into) << start
        return into & ~mask | field << start & mask

    return decoder.compute(insert, ptx_type, ptx_type, ptx_type, "u32", "u32")


@lowers("szext")
def _extend(decoder: Decoder) -> Step:
    ptx_type, clamps = decoder.choice("s32", "u32"), decoder.choice("clamp", "wrap") == "clamp"
    return decoder.compute(
        lambda a, length: _extend_low_bits(a, _clamp_or_wrap(length, clamps)), ptx_type, ptx_type, "u32"
    )


@lowers("bmsk")
def _mask(decoder: Decoder) -> Step:
    ptx_type, clamps = decoder.choice("b32"), decoder.choice("clamp", "wrap") == "clamp"
    return decoder.compute(
        lambda start, length: (
            _low_mask(_clamp_or_wrap(length, clamps), start) << _clamp_or_wrap(start, clamps)
        ),
        ptx_type,
        "u32",
        "u32",
    )


@lowers("prmt")
def _permute(decoder: Decoder) -> Step:
    ptx_type, mode = decoder.choice("b32"), decoder.option(*_PERMUTATIONS)

    def permute(a: Lanes, b: Lanes, selector: Lanes) -> Lanes:
        if mode:
            selector = np.array(_PERMUTATIONS[mode], np.uint32)[selector & 3]
        both, result = pack([a, b]), []
        for position in range(4):
            choice = selector >> 4 * position
            byte = (both >> (choice & 7) * 8).astype(np.int8)
            result.append(np.where(choice & 8, byte >> 7, byte))
        return pack(result)

    return decoder.compute(permute, ptx_type, ptx_type, ptx_type, ptx_type)


def _field_operand(count: Lanes, within: Lanes) -> Lanes:
    """Return the start or length of a bit field as a GPU reads it.

    The ISA allows 0 to 255. A GPU takes a larger value modulo 256, but only for 32-bit types.
    """
    return count & 255 if within.itemsize == 4 else count


def _clamp_or_wrap(count: Lanes, clamps: bool) -> Lanes:
    return np.minimum(count, 32) if clamps else count & 31


def _low_mask(count: Lanes, like: Lanes) -> Lanes:
    """Return a mask of the low `count` bits, with the dtype of `like`."""
    return (np.ones(1, like.dtype) << count) - 1


def _extend_low_bits(values: Lanes, length: Lanes) -> Lanes:
    """Return the low `length` bits, sign-extended if the values are signed."""
    spare = (8 * values.itemsize - length).astype(values.dtype)
    return values << spare >> spare


def _bit_length(values: Lanes) -> Lanes:
    for distance in (1, 2, 4, 8, 16, 32):
        values = values | values >> distance
    return np.bitwise_count(values).astype(np.int32)
