"""Floating-point arithmetic, for every type from `.bf16` to `.f64`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from rawcuda.cpu.executor import rounding
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.rounding import F32, F64, FORMATS, MODES, Format
from rawcuda.cpu.executor.types import FLOATS, HALVES, pack, unpack, unsigned
from rawcuda.cpu.memory import Lanes

_FLOAT_TYPES = (*FLOATS, *HALVES)
# These operations are correctly rounded. Each is listed with its number of operands.
_ROUNDED: dict[str, tuple[int, Callable[..., Lanes]]] = {
    "add": (2, rounding.add),
    "sub": (2, lambda float_format, mode, a, b: rounding.add(float_format, mode, a, -b)),
    "mul": (2, rounding.multiply),
    "div": (2, rounding.divide),
    "rcp": (1, lambda float_format, mode, a: rounding.divide(float_format, mode, np.ones(1, a.dtype), a)),
    "sqrt": (1, rounding.square_root),
    "fma": (3, rounding.fused_multiply_add),
    "mad": (3, rounding.fused_multiply_add),
}
# A GPU only approximates these. Computing them in double precision is within the error that the ISA allows.
_APPROXIMATE: dict[str, Callable[[Lanes], Lanes]] = {
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}


class FloatType:
    """A floating-point type as one instruction uses it.

    A register holds one value, or two for a type such as `.f16x2`. If `flushes` is true, as it is for `.ftz`,
    subnormal operands and results become zero.
    """

    def __init__(self, ptx_type: str, flushes: bool) -> None:
        self.format: Format = FORMATS[ptx_type.removesuffix("x2")]
        self.is_pair = ptx_type.endswith("x2")
        self.flushes = flushes

    def decode(self, register: Lanes) -> list[Lanes]:
        """Return the one or two values in a register, the lower first."""
        parts = [
            rounding.decode(bits, self.format)
            for bits in (unpack(register, 2) if self.is_pair else [register])
        ]
        return [rounding.flush(part, self.format) for part in parts] if self.flushes else parts

    def encode(self, parts: list[Lanes], mode: str = "rn") -> Lanes:
        """Round one or two values to this type, and return the bits of their register."""
        if self.flushes:
            parts = [self._flush_result(part, mode) for part in parts]
        bits = [rounding.encode(part, self.format, mode) for part in parts]
        return pack(bits) if self.is_pair else bits[0]

    def _flush_result(self, values: Lanes, mode: str) -> Lanes:
        # A GPU decides whether a result is subnormal after rounding it with an unlimited exponent range.
        if self.format is F64:
            return rounding.flush(values, F64)
        rounded = self.format._replace(exponent_bits=11).round(values.astype(np.float64), mode)
        return np.where(np.abs(rounded) < self.format.smallest_normal, values * 0, values)


def decode_clamp(decoder: Decoder) -> Callable[[Lanes], Lanes] | None:
    """Consume `.sat` or `.relu`, and return the function that applies it, or None if there is neither."""
    if decoder.flag("sat"):
        return lambda values: np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)
    if decoder.flag("relu"):
        return lambda values: np.where(values <= 0, 0, values).astype(values.dtype)
    return None


def _elementwise(
    decoder: Decoder, ptx_type: str, count: int, function: Callable[..., Lanes], mode: str = "rn"
) -> Step:
    """Return the step that applies `function` to `count` operands, and handles `.ftz`, `.sat` and pairs."""
    floats, clamp = FloatType(ptx_type, decoder.flag("ftz")), decode_clamp(decoder)
    if ptx_type == "f64":
        function = partial(_with_nan_payloads, function)
    if ptx_type in FLOATS and not floats.flushes and not clamp:
        float_format = floats.format
        return decoder.compute(
            lambda *operands: rounding.encode(function(*operands), float_format, mode),
            ptx_type,
            *[ptx_type] * count,
        )

    def compute(*operands: Lanes) -> Lanes:
        columns = [[part.astype(np.float64) for part in floats.decode(operand)] for operand in operands]
        results = list(map(function, *columns))
        return floats.encode(list(map(clamp, results)) if clamp else results, mode)

    return decoder.compute(compute, ptx_type, *[ptx_type] * count)


@lowers("add sub mul div rcp sqrt fma mad", types=_FLOAT_TYPES)
def _arithmetic(decoder: Decoder) -> Step:
    ptx_type, (count, operation) = decoder.choice(*_FLOAT_TYPES), _ROUNDED[decoder.opcode]
    mode = decoder.option(*MODES, "approx", "full") or "rn"
    if mode == "approx" and decoder.opcode == "div":
        return _elementwise(decoder, ptx_type, 2, _approximate_quotient)
    if mode == "approx" and ptx_type == "f64":
        return _elementwise(decoder, ptx_type, 1, lambda a: _upper_word(1 / _upper_word(a)))
    mode = mode if mode in MODES else "rn"
    return _elementwise(
        decoder, ptx_type, count, partial(operation, FORMATS[ptx_type.removesuffix("x2")], mode), mode
    )


@lowers("rsqrt sin cos lg2 ex2 tanh")
def _approximate(decoder: Decoder) -> Step:
    ptx_type, function = decoder.choice(*_FLOAT_TYPES), _APPROXIMATE[decoder.opcode]
    decoder.choice("approx")
    if ptx_type == "f64" and "ftz" in decoder.unread:
        return _elementwise(decoder, ptx_type, 1, lambda a: _upper_word(function(_upper_word(a))))
    return _elementwise(decoder, ptx_type, 1, lambda a: function(a.astype(np.float64)))


@lowers("abs neg", types=_FLOAT_TYPES)
def _abs_or_negate(decoder: Decoder) -> Step:
    return _elementwise(
        decoder, decoder.choice(*_FLOAT_TYPES), 1, np.abs if decoder.opcode == "abs" else np.negative
    )


def min_or_max(is_min: bool, a: Lanes, b: Lanes) -> Lanes:
    """Return the lesser or the greater of floats. PTX orders -0 below +0, and prefers a number to a NaN."""
    is_less = (a < b) | ((a == b) & np.signbit(a))
    return np.where(np.isnan(a), b, np.where(np.isnan(b) | (is_less == is_min), a, b))


@lowers("min max", types=_FLOAT_TYPES)
def _min_or_max(decoder: Decoder) -> Step:
    ptx_type, is_min = decoder.choice(*_FLOAT_TYPES), decoder.opcode == "min"
    keeps_nan, xors_signs, by_magnitude = decoder.flag("NaN"), decoder.flag("xorsign"), decoder.flag("abs")

    def choose(a: Lanes, b: Lanes) -> Lanes:
        x, y = (np.abs(a), np.abs(b)) if by_magnitude else (a, b)
        result = min_or_max(is_min, x, y)
        if xors_signs:
            result = np.where(np.signbit(a) != np.signbit(b), -result, result)
        return np.where(np.isnan(a) | np.isnan(b), np.nan, result) if keeps_nan else result

    return _elementwise(decoder, ptx_type, 2, choose)


@lowers("copysign")
def _copy_sign(decoder: Decoder) -> Step:
    ptx_type = decoder.choice(*FLOATS)
    return decoder.compute(lambda sign, magnitude: np.copysign(magnitude, sign), ptx_type, ptx_type, ptx_type)


def _with_nan_payloads(function: Callable[..., Lanes], *operands: Lanes) -> Lanes:
    """Call `function` on doubles, and give each NaN result the payload of a NaN operand, made quiet.

    If several operands are NaN, this takes the last. On a GPU the choice depends on the compiler.
    """
    result = function(*operands)
    if not (is_nan := np.isnan(result)).any():
        return result
    payload: Lanes = np.uint64(1 << 63)
    for operand in operands:
        payload = np.where(np.isnan(operand), unsigned(operand), payload)
    return np.where(is_nan, (payload | np.uint64(0x7FF8 << 48)).view(np.float64), result)


def _approximate_quotient(a: Lanes, b: Lanes) -> Lanes:
    """Divide as `div.approx` does: multiply by the reciprocal, or by zero if that is subnormal."""
    return a * rounding.flush(1 / b.astype(np.float64), F32)


def _upper_word(values: Lanes) -> Lanes:
    """Clear the low 32 bits of doubles. The `.approx.ftz.f64` instructions read and write only the rest."""
    return (unsigned(values) >> 32 << 32).view(np.float64)
