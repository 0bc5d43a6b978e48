"""Integer arithmetic, including the carry flag and the SIMD video instructions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.errors import InvalidPtxError, UnsupportedError
from rawcuda.cpu.executor.instructions.compare import INTEGER_TESTS
from rawcuda.cpu.executor.registers import CARRY
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.executor.types import DTYPES, INTEGERS, SIGNED, bits_of, pack, unpack, unsigned
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Name

_PACKED_TYPES = ("s16x2", "u16x2")
_Binary = Callable[[Lanes, Lanes], Lanes]
VIDEO_OPERATIONS: dict[str, _Binary] = {
    "add": np.add,
    "sub": np.subtract,
    "avrg": lambda a, b: (a + b + (a + b >= 0)) >> 1,
    "absdiff": lambda a, b: np.abs(a - b),
    "min": np.minimum,
    "max": np.maximum,
}


@lowers("add sub addc subc", types=(*INTEGERS, *_PACKED_TYPES))
def _add(decoder: Decoder) -> Step:
    ptx_type, subtracts = decoder.choice(*INTEGERS, *_PACKED_TYPES), decoder.opcode.startswith("sub")
    operation = np.subtract if subtracts else np.add
    if decoder.opcode.endswith("c") or "cc" in decoder.unread:
        return _with_carry(decoder, ptx_type, 2, lambda a, b: (a, b), subtracts)
    if decoder.flag("sat"):
        return decoder.compute(
            lambda a, b: _saturate_to_32_bits(operation(a.astype(np.int64), b)), ptx_type, ptx_type, ptx_type
        )
    return decoder.compute(_for_each_half(operation, ptx_type), ptx_type, ptx_type, ptx_type)


@lowers("mul mul24", types=INTEGERS)
def _multiply(decoder: Decoder) -> Step:
    ptx_type = decoder.choice(*INTEGERS)
    product, result = _decode_product(decoder, ptx_type)
    return decoder.compute(product, result, ptx_type, ptx_type)


@lowers("mad mad24 madc", types=INTEGERS)
def _multiply_add(decoder: Decoder) -> Step:
    ptx_type = decoder.choice(*INTEGERS)
    product, result = _decode_product(decoder, ptx_type)
    if decoder.opcode == "madc" or "cc" in decoder.unread:
        return _with_carry(decoder, ptx_type, 3, lambda a, b, c: (product(a, b), c), False)
    if decoder.flag("sat"):
        return decoder.compute(
            lambda a, b, c: _saturate_to_32_bits(product(a, b).astype(np.int64) + c),
            ptx_type,
            ptx_type,
            ptx_type,
            ptx_type,
        )
    return decoder.compute(lambda a, b, c: product(a, b) + c, result, ptx_type, ptx_type, result)


@lowers("div rem", types=INTEGERS)
def _divide(decoder: Decoder) -> Step:
    ptx_type, wants_remainder = decoder.choice(*INTEGERS), decoder.opcode == "rem"

    def divide(a: Lanes, b: Lanes) -> Lanes:
        quotient, remainder = np.divmod(unsigned(np.abs(a)), unsigned(np.abs(b)))
        result = remainder if wants_remainder else quotient
        if ptx_type in SIGNED:
            result = np.where(a < 0 if wants_remainder else (a ^ b) < 0, -result, result)
        # The ISA does not define division by zero. A GPU gives all ones.
        return np.where(b == 0, ~np.zeros_like(result), result)

    return decoder.compute(divide, ptx_type, ptx_type, ptx_type)


@lowers("abs neg", types=SIGNED)
def _abs_or_negate(decoder: Decoder) -> Step:
    ptx_type = decoder.choice(*SIGNED)
    return decoder.compute(np.abs if decoder.opcode == "abs" else np.negative, ptx_type, ptx_type)


@lowers("min max", types=(*INTEGERS, *_PACKED_TYPES))
def _min_or_max(decoder: Decoder) -> Step:
    ptx_type, choose = (
        decoder.choice(*INTEGERS, *_PACKED_TYPES),
        np.minimum if decoder.opcode == "min" else np.maximum,
    )
    operation: _Binary = (lambda a, b: np.maximum(choose(a, b), 0)) if decoder.flag("relu") else choose
    return decoder.compute(_for_each_half(operation, ptx_type), ptx_type, ptx_type, ptx_type)


@lowers("sad")
def _add_absolute_difference(decoder: Decoder) -> Step:
    ptx_type = decoder.choice(*INTEGERS)
    return decoder.compute(
        lambda a, b, c: c + np.maximum(a, b) - np.minimum(a, b), ptx_type, ptx_type, ptx_type, ptx_type
    )


@lowers("dp4a dp2a")
def _dot_product(decoder: Decoder) -> Step:
    skipped = 2 * (decoder.opcode == "dp2a" and decoder.choice("lo", "hi") == "hi")
    left, right, count = decoder.choice("s32", "u32"), decoder.choice("s32", "u32"), int(decoder.opcode[2])

    def dot(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        return c + sum(x * y for x, y in zip(_split(a, count), _split(b, 4)[skipped:], strict=False))

    return decoder.compute(dot, "u32", left, right, "u32")


@lowers("vadd2 vsub2 vavrg2 vabsdiff2 vmin2 vmax2 vset2 vadd4 vsub4 vavrg4 vabsdiff4 vmin4 vmax4 vset4")
def _packed_video(decoder: Decoder) -> Step:
    """Run a SIMD video instruction on whole registers, as CUDA's intrinsics do. Selectors are unsupported."""
    if any(isinstance(operand, Name) and "." in operand.name for operand in decoder.operands(4)):
        raise UnsupportedError
    name, count = decoder.opcode[1:-1], int(decoder.opcode[-1])
    result = "u32" if name == "set" else decoder.choice("s32", "u32")
    left, right = decoder.choice("s32", "u32"), decoder.choice("s32", "u32")
    operation = INTEGER_TESTS[decoder.choice(*INTEGER_TESTS)] if name == "set" else VIDEO_OPERATIONS[name]
    limits = np.iinfo(f"{DTYPES[result].kind}{4 // count}") if decoder.flag("sat") else np.iinfo(np.int64)
    accumulates = decoder.flag("add")

    def each_part(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        pairs = zip(_split(a, count), _split(b, count), strict=True)
        parts = [np.clip(operation(x, y).astype(np.int64), limits.min, limits.max) for x, y in pairs]
        return c + sum(parts) if accumulates else pack([part.astype(f"u{4 // count}") for part in parts])

    return decoder.compute(each_part, "u32", left, right, "u32")


def _split(values: Lanes, count: int) -> list[Lanes]:
    """Split each value into `count` equal parts, sign-extended to 64 bits if the value is signed."""
    return [
        part.view(f"{values.dtype.kind}{part.itemsize}").astype(np.int64) for part in unpack(values, count)
    ]


def _for_each_half(operation: _Binary, ptx_type: str) -> _Binary:
    """Return `operation`, made to work on each half of a register if the type is packed."""
    if ptx_type not in _PACKED_TYPES:
        return operation
    half = DTYPES[ptx_type[:-2]]
    return lambda a, b: pack(
        [operation(x.view(half), y.view(half)) for x, y in zip(unpack(a, 2), unpack(b, 2), strict=True)]
    )


def _saturate_to_32_bits(values: Lanes) -> Lanes:
    return np.clip(values, -(2**31), 2**31 - 1)


def _decode_product(decoder: Decoder, ptx_type: str) -> tuple[_Binary, str]:
    """Consume `.lo`, `.hi` or `.wide`. Return a function for that part of the product, and its type."""
    bits, dtype = bits_of(ptx_type), DTYPES[ptx_type]
    part = decoder.choice("lo", "hi", *(["wide"] if bits < 64 else []))
    if decoder.opcode.endswith("24"):
        shift = 16 if part == "hi" else 0
        return lambda a, b: ((a << 8 >> 8).astype(np.int64) * (b << 8 >> 8) >> shift).astype(dtype), ptx_type
    if part == "lo":
        return np.multiply, ptx_type
    if bits == 64:
        return _high_64_bits, ptx_type
    wide = f"{ptx_type[0]}{2 * bits}"
    if part == "wide":
        return lambda a, b: np.multiply(a, b, dtype=DTYPES[wide]), wide
    return lambda a, b: (np.multiply(a, b, dtype=DTYPES[wide]) >> bits).astype(dtype), ptx_type


def _high_64_bits(a: Lanes, b: Lanes) -> Lanes:
    """Return the upper half of a 128-bit product. NumPy has no such type, so this works on 32-bit parts."""
    x, y = unsigned(a), unsigned(b)
    x_low, x_high, y_low, y_high = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    high = x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & 0xFFFFFFFF) >> 32)
    return (high - (a < 0) * y - (b < 0) * x).view(a.dtype)


def _with_carry(
    decoder: Decoder, ptx_type: str, count: int, terms: Callable[..., tuple[Lanes, Lanes]], subtracts: bool
) -> Step:
    """Return the step that adds or subtracts the two values of `terms`, and reads or sets the carry flag.

    A GPU computes `a - b` as `a + ~b + 1`, and keeps the carry of that sum. So after a subtraction the flag
    is set if there was *no* borrow, which shows when a chain mixes additions and subtractions.
    """
    if bits_of(ptx_type) < 32 or ptx_type in _PACKED_TYPES:
        raise InvalidPtxError(f"the carry flag works with 32-bit and 64-bit integers, not with .{ptx_type}")
    target, *operands = decoder.operands(1 + count)
    readers = [decoder.read(operand, ptx_type) for operand in operands]
    carry_in = decoder.read(CARRY if decoder.opcode.endswith("c") else int(subtracts), "pred")
    write = decoder.write(target, ptx_type)
    carry_out = decoder.write(CARRY, "pred") if decoder.flag("cc") else None

    def step(threads: ActiveThreads) -> None:
        a, b = map(unsigned, terms(*[read(threads) for read in readers]))
        carry = carry_in(threads)
        result = a + (~b if subtracts else b) + carry
        write(threads, result)
        if carry_out:
            carry_out(threads, (result < a) | (carry & (result == a)))

    return step
