"""Floating-point formats, and arithmetic that is correctly rounded in each of PTX's rounding modes.

The modes are to nearest (rn), towards zero (rz), down (rm) and up (rp). NumPy rounds only to nearest, and has
no fused multiply-add. So for a format narrower than a double, the arithmetic here returns a double that is
*rounded to odd*, which means that its last bit is set if it is inexact. When `encode` rounds that double to
the format, in any mode, it gets the same value as it would from the exact result.

Pass the result of every arithmetic function to `encode`, with the same format and mode.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from rawcuda.cpu.memory import Lanes

MODES = ("rn", "rz", "rm", "rp")
TO_INTEGER: dict[str, Callable[[Lanes], Lanes]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
}


class Format(NamedTuple):
    """A binary floating-point format. `largest` is its largest finite value."""

    exponent_bits: int
    fraction_bits: int
    largest: float

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 2 - 2 ** (self.exponent_bits - 1))

    def round(self, values: Lanes, mode: str) -> Lanes:
        """Round doubles to values of this format, and return those as doubles."""
        exponents = (
            np.maximum(np.frexp(values)[1], 3 - 2 ** (self.exponent_bits - 1)) - self.fraction_bits - 1
        )
        rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(values, -exponents)), exponents)
        if mode in ("rm", "rp"):
            # The scaling can turn a tiny value into zero, though these modes must round it away from zero.
            lost = (rounded == 0) & (values > 0 if mode == "rp" else values < 0)
            rounded = np.where(lost, np.copysign(np.ldexp(1.0, exponents), values), rounded)
        stays_finite = {"rz": True, "rm": values > 0, "rp": values < 0}.get(mode, False)
        limit = np.where(np.isfinite(values) & stays_finite, self.largest, np.inf)
        return np.where(np.abs(rounded) > self.largest, np.copysign(limit, values), rounded)


F64 = Format(11, 52, float(np.finfo(np.float64).max))
F32 = Format(8, 23, float(np.finfo(np.float32).max))
TF32 = Format(8, 10, (2 - 2**-10) * 2.0**127)
BF16 = Format(8, 7, (2 - 2**-7) * 2.0**127)
F16 = Format(5, 10, 65504.0)
E5M2 = Format(5, 2, 57344.0)
E4M3 = Format(4, 3, 448.0)
FORMATS = {"f64": F64, "f32": F32, "tf32": TF32, "bf16": BF16, "f16": F16, "e5m2": E5M2, "e4m3": E4M3}


def decode(bits: Lanes, float_format: Format) -> Lanes:
    """Return the values that some bits stand for: as float32 for F32, and as doubles for other formats."""
    if float_format in (F32, F64):
        return bits.view(f"f{bits.itemsize}")
    if float_format is BF16:
        return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    if float_format is F16:
        return bits.view(np.float16).astype(np.float64)
    if float_format is E5M2:
        return decode(bits.astype(np.uint16) << 8, F16)
    wide = bits.astype(np.uint16)
    return np.where(wide & 127 == 127, np.nan, decode((wide & 128) << 8 | (wide & 127) << 7, F16) * 256)


def encode(values: Lanes, float_format: Format, mode: str = "rn") -> Lanes:
    """Round values to a format, and return their bits. Except in F64, a NaN becomes a GPU's canonical NaN."""
    if float_format is F64:
        return values.astype(np.float64, copy=False).view(np.uint64)
    if not (mode == "rn" and float_format in (F32, F16)):
        values = float_format.round(values.astype(np.float64, copy=False), mode)
    if float_format in (F32, TF32, BF16):
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        bits = (bits >> 16).astype(np.uint16) if float_format is BF16 else bits
    elif float_format is E4M3:
        wide = (values / 256).astype(np.float16).view(np.uint16)
        bits = (wide >> 8 & 128 | wide >> 7 & 127).astype(np.uint8)
    else:
        bits = values.astype(np.float16).view(np.uint16)
        bits = (bits >> 8).astype(np.uint8) if float_format is E5M2 else bits
    is_nan = np.isnan(values)
    return np.where(is_nan, bits.dtype.type(2 ** (8 * bits.itemsize - 1) - 1), bits) if is_nan.any() else bits


def flush(values: Lanes, float_format: Format) -> Lanes:
    """Replace each subnormal value with a zero of the same sign."""
    return np.where(np.abs(values) < float_format.smallest_normal, values * 0, values)


def add(float_format: Format, mode: str, a: Lanes, b: Lanes) -> Lanes:
    if mode == "rn" and (float_format is F64 or a.dtype == np.float32):
        return a + b
    a, b = a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)
    total = -(-a - b) if mode == "rm" else a + b  # When rounding down, x - x must be -0.
    if float_format is not F64:
        # A sum with any of these low bits set is neither a value nor a tie of a narrower format. So its error
        # cannot change how it rounds, and need not be computed.
        return (
            total
            if (total.view(np.uint64) & 0xFFFFFFF).all()
            else _round_to_odd(total, _error_of_sum(a, b, total))
        )
    overflowed = np.isinf(total) & np.isfinite(a) & np.isfinite(b)
    return _round_directed(total, np.where(overflowed, -total, _error_of_sum(a, b, total)), mode)


def multiply(float_format: Format, mode: str, a: Lanes, b: Lanes) -> Lanes:
    if float_format is not F64:
        return a.astype(np.float64) * b if mode != "rn" else a * b
    return a * b if mode == "rn" else _evaluate_exactly(lambda x, y: x * y, a * b, mode, a, b)


def divide(float_format: Format, mode: str, a: Lanes, b: Lanes) -> Lanes:
    # An inexact quotient or square root of narrow values is never so close to a narrow value that it rounds
    # to it as a double. So neither needs rounding to odd.
    if float_format is not F64:
        return a.astype(np.float64) / b if mode != "rn" else a / b
    return a / b if mode == "rn" else _evaluate_exactly(lambda x, y: x / y, a / b, mode, a, b, where=b != 0)


def square_root(float_format: Format, mode: str, a: Lanes) -> Lanes:
    root = np.sqrt(a if mode == "rn" else a.astype(np.float64))
    if float_format is not F64 or mode == "rn":
        return root
    pairs = zip(a.tolist(), root.tolist(), strict=True)
    errors = [_sign(Fraction(x) - Fraction(r) ** 2) if math.isfinite(r) else 0 for x, r in pairs]
    return _round_directed(root, np.array(errors), mode)


def fused_multiply_add(float_format: Format, mode: str, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    if float_format is not F64:
        return add(
            float_format, mode, np.multiply(a, b, dtype=np.float64), c
        )  # The product is exact as a double.
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    finite_factors = np.isfinite(a) & np.isfinite(b)
    # The unfused result is right if a factor is zero or an operand is not finite. If the result is zero, it
    # also has the right sign.
    unfused = add(F64, mode, np.where(finite_factors & np.isinf(c), 0, product), c)
    remaining = finite_factors & np.isfinite(c) & (a != 0) & (b != 0)
    if mode == "rn":
        # This is Boldo and Melquiond's emulation of FMA. It is exact unless a step overflows or underflows.
        total = c + product
        result = total + _add_to_odd(_error_of_sum(c, product, total), _error_of_product(a, b, product))
        is_safe = (
            remaining & _is_far_from_limits(a) & _is_far_from_limits(b) & (_is_far_from_limits(c) | (c == 0))
        )
        unfused, remaining = np.where(is_safe, result, unfused), remaining & ~is_safe
    return _evaluate_exactly(lambda x, y, z: x * y + z, unfused, mode, a, b, c, where=remaining)


def _is_far_from_limits(values: Lanes) -> Lanes:
    sizes = np.abs(values)
    return (sizes > 2.0**-400) & (sizes < 2.0**400)


def _error_of_sum(a: Lanes, b: Lanes, total: Lanes) -> Lanes:
    """Return the exact value of `a + b - total`, where `total` is the sum rounded to nearest."""
    is_larger = np.abs(a) > np.abs(b)
    return np.where(is_larger, b, a) - (total - np.where(is_larger, a, b))


def _error_of_product(a: Lanes, b: Lanes, product: Lanes) -> Lanes:
    """Return the exact value of `a * b - product`, where `product` is the product rounded to nearest."""
    (a_high, a_low), (b_high, b_low) = _split_significand(a), _split_significand(b)
    return ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _split_significand(values: Lanes) -> tuple[Lanes, Lanes]:
    """Split doubles into two parts of at most 26 bits each, so that products of parts are exact."""
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def _add_to_odd(a: Lanes, b: Lanes) -> Lanes:
    total = a + b
    return _round_to_odd(total, _error_of_sum(a, b, total))


def _round_to_odd(nearest: Lanes, error: Lanes) -> Lanes:
    """Round `nearest + error` to odd, where `nearest` is that sum rounded to nearest."""
    bits = nearest.view(np.uint64)
    inexact = (error != 0) & np.isfinite(nearest)
    rounded_up = inexact & ((error < 0) != (nearest < 0))
    return ((bits - rounded_up) | inexact).view(np.float64)


def _round_directed(nearest: Lanes, error: Lanes, mode: str) -> Lanes:
    """Round `nearest + error` to a double in a directed mode. Only the sign of `error` matters."""
    down = (error < 0) & {"rm": True, "rz": nearest > 0}.get(mode, False)
    up = (error > 0) & {"rp": True, "rz": nearest < 0}.get(mode, False)
    return np.where(down | up, np.nextafter(nearest, np.where(up, np.inf, -np.inf)), nearest)


def _evaluate_exactly(
    formula: Callable[..., Fraction], otherwise: Lanes, mode: str, *operands: Lanes, where: Any = True
) -> Lanes:
    """Evaluate `formula` with exact fractions, and round it to a double. This is slow, and is for rare cases.

    The result is taken from `otherwise` if `where` is false, an operand is not finite, or the value is zero.
    """
    if not np.any(where):
        return otherwise
    columns = np.broadcast_arrays(*operands)
    nearest, errors = otherwise.copy(), np.zeros(len(otherwise))
    for lane in np.flatnonzero(where & np.isfinite(columns).all(axis=0)).tolist():
        if exact := formula(*(Fraction(column[lane]) for column in columns)):
            try:
                nearest[lane] = float(exact)
                errors[lane] = _sign(exact - Fraction(nearest[lane]))
            except OverflowError:
                nearest[lane], errors[lane] = math.inf * _sign(exact), -_sign(exact)
    return _round_directed(nearest, errors, mode)


def _sign(value: Fraction) -> int:
    return (value > 0) - (value < 0)
