"""Integer arithmetic, with and without the carry flag."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rawcuda.cpu.executor.code import InvalidError, UnsupportedError
from rawcuda.cpu.executor.instructions.compare import INTEGER_TESTS
from rawcuda.cpu.executor.site import Site, lowers
from rawcuda.cpu.executor.types import DTYPES, INTEGERS, SIGNED, bits_of, pack, unpack, unsigned
from rawcuda.cpu.executor.wave import CARRY, Step, Wave
from rawcuda.cpu.memory import Lanes

_PAIRS = ("s16x2", "u16x2")
_Binary = Callable[[Lanes, Lanes], Lanes]


@lowers("add sub addc subc", types=(*INTEGERS, *_PAIRS))
def _add(site: Site) -> Step:
    kind, subtracts = site.choice(*INTEGERS, *_PAIRS), site.opcode.startswith("sub")
    operation = np.subtract if subtracts else np.add
    if site.opcode.endswith("c") or "cc" in site.unread:
        return _with_carry(site, kind, 2, lambda a, b: (a, b), subtracts)
    if site.flag("sat"):
        return site.compute(lambda a, b: _saturated(operation(a.astype(np.int64), b)), kind, kind, kind)
    return site.compute(_by_halves(operation, kind), kind, kind, kind)


@lowers("mul mul24", types=INTEGERS)
def _multiply(site: Site) -> Step:
    kind = site.choice(*INTEGERS)
    product, result = _product(site, kind)
    return site.compute(product, result, kind, kind)


@lowers("mad mad24 madc", types=INTEGERS)
def _multiply_add(site: Site) -> Step:
    kind = site.choice(*INTEGERS)
    product, result = _product(site, kind)
    if site.opcode == "madc" or "cc" in site.unread:
        return _with_carry(site, kind, 3, lambda a, b, c: (product(a, b), c), False)
    if site.flag("sat"):
        return site.compute(
            lambda a, b, c: _saturated(product(a, b).astype(np.int64) + c), kind, kind, kind, kind
        )
    return site.compute(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@lowers("div rem", types=INTEGERS)
def _divide(site: Site) -> Step:
    kind, wants_remainder = site.choice(*INTEGERS), site.opcode == "rem"

    def divide(a: Lanes, b: Lanes) -> Lanes:
        quotient, remainder = np.divmod(unsigned(np.abs(a)), unsigned(np.abs(b)))
        result = remainder if wants_remainder else quotient
        if kind in SIGNED:
            result = np.where(a < 0 if wants_remainder else (a ^ b) < 0, -result, result)
        # The ISA leaves division by zero open. This is what GPUs give.
        return np.where(b == 0, ~np.zeros_like(result), result)

    return site.compute(divide, kind, kind, kind)


@lowers("abs neg", types=SIGNED)
def _sign(site: Site) -> Step:
    kind = site.choice(*SIGNED)
    return site.compute(np.abs if site.opcode == "abs" else np.negative, kind, kind)


@lowers("min max", types=(*INTEGERS, *_PAIRS))
def _extreme(site: Site) -> Step:
    kind, choose = site.choice(*INTEGERS, *_PAIRS), np.minimum if site.opcode == "min" else np.maximum
    operation: _Binary = (lambda a, b: np.maximum(choose(a, b), 0)) if site.flag("relu") else choose
    return site.compute(_by_halves(operation, kind), kind, kind, kind)


@lowers("sad")
def _add_distance(site: Site) -> Step:
    kind = site.choice(*INTEGERS)
    return site.compute(lambda a, b, c: c + np.maximum(a, b) - np.minimum(a, b), kind, kind, kind, kind)


@lowers("dp4a dp2a")
def _dot_product(site: Site) -> Step:
    skipped = 2 * (site.opcode == "dp2a" and site.choice("lo", "hi") == "hi")
    left, right, count = site.choice("s32", "u32"), site.choice("s32", "u32"), int(site.opcode[2])

    def dot(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        return c + sum(x * y for x, y in zip(_parts(a, count), _parts(b, 4)[skipped:], strict=False))

    return site.compute(dot, "u32", left, right, "u32")


@lowers("vadd2 vsub2 vavrg2 vabsdiff2 vmin2 vmax2 vset2 vadd4 vsub4 vavrg4 vabsdiff4 vmin4 vmax4 vset4")
def _packed_video(site: Site) -> Step:
    """These on whole registers, as CUDA's SIMD intrinsics use them."""
    if any("." in getattr(operand, "name", "") for operand in site.operands(4)):
        raise UnsupportedError
    name, count = site.opcode[1:-1], int(site.opcode[-1])
    result = "u32" if name == "set" else site.choice("s32", "u32")
    left, right = site.choice("s32", "u32"), site.choice("s32", "u32")
    operation = INTEGER_TESTS[site.choice(*INTEGER_TESTS)] if name == "set" else _VIDEO[name]
    limits = np.iinfo(f"{DTYPES[result].kind}{4 // count}") if site.flag("sat") else np.iinfo(np.int64)
    accumulates = site.flag("add")

    def each_part(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        pairs = zip(_parts(a, count), _parts(b, count), strict=True)
        parts = [np.clip(operation(x, y).astype(np.int64), limits.min, limits.max) for x, y in pairs]
        return c + sum(parts) if accumulates else pack([part.astype(f"u{4 // count}") for part in parts])

    return site.compute(each_part, "u32", left, right, "u32")


_VIDEO: dict[str, _Binary] = {
    "add": np.add,
    "sub": np.subtract,
    "avrg": lambda a, b: (a + b + (a + b >= 0)) >> 1,
    "absdiff": lambda a, b: np.abs(a - b),
    "min": np.minimum,
    "max": np.maximum,
}


def _parts(values: Lanes, count: int) -> list[Lanes]:
    """The equal parts of each value, extended as its own type would be."""
    return [
        part.view(f"{values.dtype.kind}{part.itemsize}").astype(np.int64) for part in unpack(values, count)
    ]


def _by_halves(operation: _Binary, kind: str) -> _Binary:
    if kind not in _PAIRS:
        return operation
    half = DTYPES[kind[:-2]]
    return lambda a, b: pack(
        [operation(x.view(half), y.view(half)) for x, y in zip(unpack(a, 2), unpack(b, 2), strict=True)]
    )


def _saturated(values: Lanes) -> Lanes:
    return np.clip(values, -(2**31), 2**31 - 1)


def _product(site: Site, kind: str) -> tuple[_Binary, str]:
    """The part of the product that the modifier asks for, and its type."""
    bits, dtype = bits_of(kind), DTYPES[kind]
    part = site.choice("lo", "hi", *(["wide"] if bits < 64 else []))
    if site.opcode.endswith("24"):
        shift = 16 if part == "hi" else 0
        return lambda a, b: ((a << 8 >> 8).astype(np.int64) * (b << 8 >> 8) >> shift).astype(dtype), kind
    if part == "lo":
        return np.multiply, kind
    if bits == 64:
        return _high_64_bits, kind
    wide = f"{kind[0]}{2 * bits}"
    if part == "wide":
        return lambda a, b: np.multiply(a, b, dtype=DTYPES[wide]), wide
    return lambda a, b: (np.multiply(a, b, dtype=DTYPES[wide]) >> bits).astype(dtype), kind


def _high_64_bits(a: Lanes, b: Lanes) -> Lanes:
    x, y = unsigned(a), unsigned(b)
    x_low, x_high, y_low, y_high = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    high = x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & 0xFFFFFFFF) >> 32)
    return (high - (a < 0) * y - (b < 0) * x).view(a.dtype)


def _with_carry(
    site: Site, kind: str, count: int, terms: Callable[..., tuple[Lanes, Lanes]], subtracts: bool
) -> Step:
    """Add or subtract two terms.

    A GPU computes `a - b` as `a + ~b + 1`, and keeps the carry of that sum. So after a subtraction the flag
    is set if there was *no* borrow, which shows when a chain mixes additions and subtractions.
    """
    if bits_of(kind) < 32 or kind in _PAIRS:
        raise InvalidError(f"the carry flag works with 32-bit and 64-bit integers, not with .{kind}")
    target, *operands = site.operands(1 + count)
    readers = [site.read(operand, kind) for operand in operands]
    carry_in = site.read(CARRY if site.opcode.endswith("c") else int(subtracts), "pred")
    write = site.write(target, kind)
    carry_out = site.write(CARRY, "pred") if site.flag("cc") else None

    def step(wave: Wave) -> None:
        a, b = map(unsigned, terms(*[read(wave) for read in readers]))
        carry = carry_in(wave)
        result = a + (~b if subtracts else b) + carry
        write(wave, result)
        if carry_out:
            carry_out(wave, (result < a) | (carry & (result == a)))

    return step
