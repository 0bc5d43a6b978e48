"""The `cvt` instruction, which converts between integer and floating-point types."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rawcuda.cpu.executor import rounding
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.instructions.floating import FloatType, decode_clamp
from rawcuda.cpu.executor.rounding import MODES, TO_INTEGER
from rawcuda.cpu.executor.types import DTYPES, FLOATS, HALVES, INTEGERS, unsigned
from rawcuda.cpu.memory import Lanes

_INTEGER_TYPES = (*INTEGERS, "s8", "u8")
_FLOAT_TYPES = (*FLOATS, *HALVES, "tf32", "e4m3x2", "e5m2x2")
_INTEGER_ROUNDINGS = tuple(f"{mode}i" for mode in MODES)


@lowers("cvt")
def _convert(decoder: Decoder) -> Step:
    if decoder.flag("pack"):
        return _pack(decoder)
    result, source = (
        decoder.choice(*_INTEGER_TYPES, *_FLOAT_TYPES),
        decoder.choice(*_INTEGER_TYPES, *_FLOAT_TYPES),
    )
    if result == "tf32" and decoder.flag("rna"):
        return decoder.compute(partial(_to_tf32_ties_away, decoder.flag("satfinite")), result, "b32")
    if result not in _INTEGER_TYPES:
        count = 2 if result.endswith("x2") and not source.endswith("x2") else 1
        return decoder.compute(_to_float(decoder, result, source), result, *[source] * count, wider=True)
    saturates, dtype = decoder.flag("sat"), DTYPES[result]
    if source not in _INTEGER_TYPES:
        return decoder.compute(_to_integer(decoder, dtype, source), result, source, wider=True)
    source_range, result_range = np.iinfo(DTYPES[source]), np.iinfo(dtype)
    low, high = max(source_range.min, result_range.min), min(source_range.max, result_range.max)
    return decoder.compute(
        lambda a: (np.clip(a, low, high) if saturates else a).astype(dtype), result, source, wider=True
    )


def _to_float(decoder: Decoder, result: str, source: str) -> Callable[..., Lanes]:
    """Return the function that converts integers or floats to the float type `result`."""
    mode = decoder.option(*MODES, *_INTEGER_ROUNDINGS) or "rn"
    flushes, clamp, stays_finite = decoder.flag("ftz"), decode_clamp(decoder), decoder.flag("satfinite")
    target = FloatType(result, flushes and result == "f32")
    floats = (
        None
        if source in _INTEGER_TYPES
        else FloatType(source, flushes and source == "f32" and result in ("f32", "f64"))
    )
    round_to_integer = TO_INTEGER[mode[:2]] if mode in _INTEGER_ROUNDINGS else None
    mode = "rn" if round_to_integer else mode
    if result == source == "f32" and not (flushes or clamp or round_to_integer):
        return lambda a: a

    def apply_modifiers(values: Lanes) -> Lanes:
        values = round_to_integer(values) if round_to_integer else values
        values = clamp(values) if clamp else values
        return np.clip(values, -target.format.largest, target.format.largest) if stays_finite else values

    def convert(*operands: Lanes) -> Lanes:
        if floats:
            # If there are two operands, the first becomes the upper half of the result.
            parts = [part for operand in reversed(operands) for part in floats.decode(operand)]
        elif operands[0].itemsize < 8:
            parts = [operands[0].astype(np.float64)]
        else:
            # A double cannot hold every 64-bit integer, so converting it directly would round twice.
            high, low = (operands[0] >> 32).astype(np.float64), (operands[0] & 0xFFFFFFFF).astype(np.float64)
            parts = [rounding.add(target.format, mode, high * 2.0**32, low)]
        return target.encode([apply_modifiers(part) for part in parts], mode)

    return convert


def _to_tf32_ties_away(stays_finite: bool, bits: Lanes) -> Lanes:
    """Round to tf32, with ties away from zero.

    A GPU does this on the bits, so a NaN loses the low part of its payload, and may become an infinity.
    """

    def is_finite(value: Lanes) -> Lanes:
        return np.isfinite(value.view(np.float32))

    rounded = np.where(is_finite(bits), bits + 0x1000, bits) >> 13 << 13
    return np.where(is_finite(rounded), rounded, rounded - 0x2000) if stays_finite else rounded


def _to_integer(decoder: Decoder, dtype: np.dtype[Any], source: str) -> Callable[[Lanes], Lanes]:
    """Return the function that converts floats to integers. It saturates, with or without `.sat`."""
    round_to_integer, limits = TO_INTEGER[decoder.choice(*_INTEGER_ROUNDINGS)[:2]], np.iinfo(dtype)
    floats = FloatType(source, decoder.flag("ftz") and source == "f32")
    # A GPU converts NaN to 0, unless either type has 64 bits. Then it sets only the top bit.
    is_wide = source == "f64" or limits.bits == 64
    for_nan = np.array([is_wide << limits.bits - 1], f"u{dtype.itemsize}").view(dtype)

    def convert(a: Lanes) -> Lanes:
        rounded = round_to_integer(floats.decode(a)[0].astype(np.float64))
        saturated = np.where(
            rounded >= float(limits.max),
            dtype.type(limits.max),
            np.maximum(rounded, limits.min).astype(dtype),
        )
        return np.where(np.isnan(rounded), for_nan, saturated)

    return convert


def _pack(decoder: Decoder) -> Step:
    """`cvt.pack` saturates two integers to a narrow type, and shifts them into the low end of a register."""
    decoder.choice("sat")
    part = decoder.choice(*(f"{sign}{bits}" for sign in "su" for bits in (2, 4, 8, 16)))
    bits, sources = int(part[1:]), [decoder.choice("s32")] * 2
    low = -(2 ** (bits - 1)) if part[0] == "s" else 0

    def pack(a: Lanes, b: Lanes, rest: Lanes = 0) -> Lanes:
        upper, lower = (unsigned(np.clip(value, low, low + 2**bits - 1)) & (2**bits - 1) for value in (a, b))
        return rest << 2 * bits | upper << bits | lower

    return decoder.compute(pack, "b32", *sources, *([decoder.choice("b32")] if bits < 16 else []))
