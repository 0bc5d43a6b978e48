"""Makes the inputs of instruction cases: edge values of each type, followed by pseudo-random ones.

The *kind* of an input is a PTX type, or one of these 32-bit kinds: "shift" for a shift count, "lane" for 0 to
31, and "few" for 0 to 2. The inputs must never change, since the record holds only the results.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

Bits = Any  # This is an array of uint64, with the bits of one value for each thread.

# These are the numbers of exponent bits and of fraction bits in each float type.
FLOATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}
_SHIFTS = [0, 1, 2, 3, 4, 7, 8, 15, 16, 17, 24, 31, 32, 33, 40, 63, 64, 65, 255, 256, 260, 2**31, 2**32 - 1]


def width(kind: str) -> int:
    """Return the number of bits in the register that holds a kind of value."""
    if kind in ("pred", "shift", "lane", "few") or kind.endswith("x2"):
        return 32
    return max(int(kind.lstrip("bsuf")), 16)


def inputs(kinds: Sequence[str], count: int) -> Bits:
    """Return a row of `count` inputs for each operand.

    One operand gets every edge value, and two get every pair of the first 23. More get a random mixture.
    """
    rows = []
    for position, kind in enumerate(kinds):
        edges = np.array(_edges(kind), np.uint64)
        noise = _random_words(f"{kind} {position}", count)
        row, index = _random_values(kind, noise), np.arange(count)
        if len(kinds) <= 2:
            head = index[: len(edges) if len(kinds) == 1 else 23 * 23]
            row[head] = edges[
                (head // 23 if position else head % 23 if len(kinds) == 2 else head) % len(edges)
            ]
        else:
            is_edge = (index < count // 2) | ((noise >> 60 < 4) & (index < count * 3 // 4))
            row = np.where(is_edge, edges[(noise >> 32) % len(edges)], row)
        rows.append(row)
    if len(kinds) == 3 and set(kinds) <= {"f32", "f64"} and len(set(kinds)) == 1:
        _stress_fma(rows, kinds[0])
    return np.array(rows)


def _random_words(seed: str, count: int) -> Bits:
    """Return pseudo-random words. A hash, unlike NumPy's generators, gives the same ones in every version."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(8 * count), "<u8").copy()


def _random_values(kind: str, noise: Bits) -> Bits:
    if kind.endswith("x2"):
        return _random_values(kind[:-2], noise) | _random_values(kind[:-2], noise >> 24) << 16
    if kind not in FLOATS:
        return noise % np.uint64(
            {"pred": 2, "shift": 40, "lane": 32, "few": 3}.get(kind, 2 ** width(kind) - 1)
        )
    exponent_bits, fraction_bits = FLOATS[kind]
    # Half of the values are near 1, so that their sums need rounding. The others have any exponent.
    near_one = 2 ** (exponent_bits - 1) - 7 + (noise >> 8) % 14
    exponent = np.where(noise & 2, near_one, (noise >> 8) % 2**exponent_bits)
    fraction = (noise * np.uint64(0x9E3779B97F4A7C15)) >> (64 - fraction_bits)
    bits: Bits = ((noise & 1) << exponent_bits | exponent) << fraction_bits | fraction
    return bits


@cache
def _edges(kind: str) -> list[int]:
    """Return the edge values of a kind, with the most important first."""
    if kind.endswith("x2"):
        halves = _edges(kind[:-2])
        return [low | halves[(5 * index + 3) % len(halves)] << 16 for index, low in enumerate(halves)]
    if kind in FLOATS:
        return _float_edges(*FLOATS[kind])
    if small := {"pred": [0, 1], "shift": _SHIFTS, "lane": list(range(32)), "few": [0, 1, 2]}.get(kind):
        return small
    top = 2 ** (width(kind) - 1)
    values = [0, 1, 2, 3, 7, -1, -2, -7, 127, 128, 255, 256, -128, -129, top - 1, top, top + 1, top // 2]
    values += [0x7FFFFF, 0x800000, 0x1000001, 0x5555555555555555, 0x123456789ABCDEF0]
    values += [32767, 32768, 65519, 65520, 65535, 65536]
    values += [2**31, 2**32 - 1, 2**53 + 1, 2**60 + 2**36 + 1, -2049]
    return [value % (2 * top) for value in values]


def _float_edges(exponent_bits: int, fraction_bits: int) -> list[int]:
    unit = 1 << fraction_bits
    bias, sign = 2 ** (exponent_bits - 1) - 1, 1 << exponent_bits + fraction_bits
    one, infinity, half = bias * unit, sign - unit, unit // 2
    both_signs = [0, 1, unit - 1, unit, one, one + half, infinity - 1, infinity]
    nans = [infinity + half, sign + infinity + 1]
    others = [one - 1, one + 1, one - unit, one + unit + half, one - (fraction_bits + 1) * unit]
    # Near these powers of two, a conversion to some other type has a tie, overflows or underflows.
    powers = [-150, -149, -134, -133, -127, -126, -25, -24, -15, -14, -10, -9, -1]
    powers += [1, 7, 8, 15, 16, 31, 32, 63, 64, 128]
    ties = [one + (odd << fraction_bits >> kept) for kept in (3, 4, 8, 11, 24) for odd in (1, 3)]
    ties += [one + unit + unit // 4, *(one + 16 * unit - (unit >> kept) for kept in (3, 11))]
    near = [(bias + power) * unit + step for power in powers for step in (-1, 0, 1)]
    rest = [bits for bits in ties + near if 0 < bits < infinity]
    return [*both_signs, *(sign + b for b in both_signs), *nans, *others, *rest, *(sign + b for b in rest)]


def _stress_fma(rows: list[Bits], kind: str) -> None:
    """Replace the last inputs with ones for which `a * b + c` is wrong if it is rounded twice."""
    real: Any = np.float32 if kind == "f32" else np.float64
    word = f"u{width(kind) // 8}"
    a, b = (row[-64:-32].astype(word).view(real) for row in rows[:2])
    with np.errstate(all="ignore"):
        rows[2][-64:-32] = np.nan_to_num(-a * b).view(word)
    ulp, steps = np.finfo(real).eps, np.arange(1, 33, dtype=real)
    for row, values in zip(
        rows, [(1 + steps * ulp) * ulp / 2, 1 - steps * ulp, 1 + steps * ulp], strict=True
    ):
        row[-32:] = values.astype(real).view(word)
