"""Floating-point formats, and arithmetic that is correctly rounded in each of PTX's modes.

NumPy rounds only to nearest, and has no fused multiply-add. For formats narrower than a double, the
result is worked out as a double that is *rounded to odd*: its last bit is set if anything was lost.
Rounding that once more, in any mode, gives what rounding the exact result would.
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
    exponent_bits: int
    fraction_bits: int
    largest: float

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 2 - 2 ** (self.exponent_bits - 1))

    def round(self, values: Lanes, mode: str) -> Lanes:
        """To the nearby values of this format, still as doubles."""
        exponents = (
            np.maximum(np.frexp(values)[1], 3 - 2 ** (self.exponent_bits - 1)) - self.fraction_bits - 1
        )
        rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(values, -exponents)), exponents)
        if mode in ("rm", "rp"):  # scaling may have lost a value far below the smallest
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


def decode(bits: Lanes, form: Format) -> Lanes:
    """The values in a register: float32 for a float32, and doubles for the rest."""
    if form in (F32, F64):
        return bits.view(f"f{bits.itemsize}")
    if form is BF16:
        return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    if form is F16:
        return bits.view(np.float16).astype(np.float64)
    if form is E5M2:
        return decode(bits.astype(np.uint16) << 8, F16)
    wide = bits.astype(np.uint16)
    return np.where(wide & 127 == 127, np.nan, decode((wide & 128) << 8 | (wide & 127) << 7, F16) * 256)


def encode(values: Lanes, form: Format, mode: str = "rn") -> Lanes:
    """The bits of the rounded values. Every NaN but a double's becomes the one that GPUs make."""
    if form is F64:
        return values.astype(np.float64, copy=False).view(np.uint64)
    if not (mode == "rn" and form in (F32, F16)):
        values = form.round(values.astype(np.float64, copy=False), mode)
    if form in (F32, TF32, BF16):
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        bits = (bits >> 16).astype(np.uint16) if form is BF16 else bits
    elif form is E4M3:
        wide = (values / 256).astype(np.float16).view(np.uint16)
        bits = (wide >> 8 & 128 | wide >> 7 & 127).astype(np.uint8)
    else:
        bits = values.astype(np.float16).view(np.uint16)
        bits = (bits >> 8).astype(np.uint8) if form is E5M2 else bits
    is_nan = np.isnan(values)
    return np.where(is_nan, bits.dtype.type(2 ** (8 * bits.itemsize - 1) - 1), bits) if is_nan.any() else bits


def flush(values: Lanes, form: Format) -> Lanes:
    """Subnormals to zero, with their sign."""
    return np.where(np.abs(values) < form.smallest_normal, values * 0, values)


def add(form: Format, mode: str, a: Lanes, b: Lanes) -> Lanes:
    """Like the rest below, this gives a value that `encode` with the same mode finishes."""
    if mode == "rn" and (form is F64 or a.dtype == np.float32):
        return a + b
    a, b = a.astype(np.float64, copy=False), b.astype(np.float64, copy=False)
    total = -(-a - b) if mode == "rm" else a + b  # rounding down, x - x is -0
    if form is not F64:
        # With some of these bits set, it is no narrower format's value or midpoint.
        return (
            total if (total.view(np.uint64) & 0xFFFFFFF).all() else _to_odd(total, _error_of_sum(a, b, total))
        )
    overflowed = np.isinf(total) & np.isfinite(a) & np.isfinite(b)
    return _directed(total, np.where(overflowed, -total, _error_of_sum(a, b, total)), mode)


def multiply(form: Format, mode: str, a: Lanes, b: Lanes) -> Lanes:
    if form is not F64:
        return a.astype(np.float64) * b if mode != "rn" else a * b
    return a * b if mode == "rn" else _exactly(lambda x, y: x * y, a * b, mode, a, b)


def divide(form: Format, mode: str, a: Lanes, b: Lanes) -> Lanes:
    # A narrow quotient or root is never so near a narrow value that a double cannot tell them apart.
    if form is not F64:
        return a.astype(np.float64) / b if mode != "rn" else a / b
    return a / b if mode == "rn" else _exactly(lambda x, y: x / y, a / b, mode, a, b, where=b != 0)


def square_root(form: Format, mode: str, a: Lanes) -> Lanes:
    root = np.sqrt(a if mode == "rn" else a.astype(np.float64))
    if form is not F64 or mode == "rn":
        return root
    pairs = zip(a.tolist(), root.tolist(), strict=True)
    errors = [_sign(Fraction(x) - Fraction(r) ** 2) if math.isfinite(r) else 0 for x, r in pairs]
    return _directed(root, np.array(errors), mode)


def fused(form: Format, mode: str, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    if form is not F64:
        return add(form, mode, np.multiply(a, b, dtype=np.float64), c)  # the product is exact
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    finite_factors = np.isfinite(a) & np.isfinite(b)
    # Right wherever the product is exactly zero or anything is not finite, and for the sign of a zero.
    plain = add(F64, mode, np.where(finite_factors & np.isinf(c), 0, product), c)
    remaining = finite_factors & np.isfinite(c) & (a != 0) & (b != 0)
    if mode == "rn":
        # Boldo and Melquiond's emulation, which holds while nothing overflows or underflows.
        total = c + product
        result = total + _odd_sum(_error_of_sum(c, product, total), _error_of_product(a, b, product))
        is_safe = remaining & _moderate(a) & _moderate(b) & (_moderate(c) | (c == 0))
        plain, remaining = np.where(is_safe, result, plain), remaining & ~is_safe
    return _exactly(lambda x, y, z: x * y + z, plain, mode, a, b, c, where=remaining)


def _moderate(values: Lanes) -> Lanes:
    sizes = np.abs(values)
    return (sizes > 2.0**-400) & (sizes < 2.0**400)


def _error_of_sum(a: Lanes, b: Lanes, total: Lanes) -> Lanes:
    is_larger = np.abs(a) > np.abs(b)
    return np.where(is_larger, b, a) - (total - np.where(is_larger, a, b))


def _error_of_product(a: Lanes, b: Lanes, product: Lanes) -> Lanes:
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _halves(values: Lanes) -> tuple[Lanes, Lanes]:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def _odd_sum(a: Lanes, b: Lanes) -> Lanes:
    total = a + b
    return _to_odd(total, _error_of_sum(a, b, total))


def _to_odd(nearest: Lanes, error: Lanes) -> Lanes:
    bits = nearest.view(np.uint64)
    inexact = (error != 0) & np.isfinite(nearest)
    rounded_up = inexact & ((error < 0) != (nearest < 0))
    return ((bits - rounded_up) | inexact).view(np.float64)


def _directed(nearest: Lanes, error: Lanes, mode: str) -> Lanes:
    """From the nearest double, and the sign of the exact value less that."""
    down = (error < 0) & {"rm": True, "rz": nearest > 0}.get(mode, False)
    up = (error > 0) & {"rp": True, "rz": nearest < 0}.get(mode, False)
    return np.where(down | up, np.nextafter(nearest, np.where(up, np.inf, -np.inf)), nearest)


def _exactly(
    formula: Callable[..., Fraction], otherwise: Lanes, mode: str, *operands: Lanes, where: Any = True
) -> Lanes:
    """Thread by thread in fractions, for rare cases. It leaves exact zeros and non-finite operands."""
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
    return _directed(nearest, errors, mode)


def _sign(value: Fraction) -> int:
    return (value > 0) - (value < 0)
