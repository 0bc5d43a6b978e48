"""Conversions between types."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rawcuda.cpu.executor import rounding
from rawcuda.cpu.executor.instructions.floating import Reals, clamp_for
from rawcuda.cpu.executor.rounding import MODES, TO_INTEGER
from rawcuda.cpu.executor.site import Site, lowers
from rawcuda.cpu.executor.types import DTYPES, FLOATS, HALVES, INTEGERS, unsigned
from rawcuda.cpu.executor.wave import Step
from rawcuda.cpu.memory import Lanes

_WHOLE = (*INTEGERS, "s8", "u8")
_REAL = (*FLOATS, *HALVES, "tf32", "e4m3x2", "e5m2x2")
_TO_WHOLE = tuple(f"{mode}i" for mode in MODES)


@lowers("cvt")
def _convert(site: Site) -> Step:
    if site.flag("pack"):
        return _pack(site)
    result, source = site.choice(*_WHOLE, *_REAL), site.choice(*_WHOLE, *_REAL)
    if result == "tf32" and site.flag("rna"):
        return site.compute(partial(_to_tf32_ties_away, site.flag("satfinite")), result, "b32")
    if result not in _WHOLE:
        count = 2 if result.endswith("x2") and not source.endswith("x2") else 1
        return site.compute(_to_real(site, result, source), result, *[source] * count, wider=True)
    saturates, dtype = site.flag("sat"), DTYPES[result]
    if source not in _WHOLE:
        return site.compute(_truncation(site, dtype, source), result, source, wider=True)
    ours, theirs = np.iinfo(DTYPES[source]), np.iinfo(dtype)
    low, high = max(ours.min, theirs.min), min(ours.max, theirs.max)
    return site.compute(
        lambda a: (np.clip(a, low, high) if saturates else a).astype(dtype), result, source, wider=True
    )


def _to_real(site: Site, result: str, source: str) -> Callable[..., Lanes]:
    mode = site.option(*MODES, *_TO_WHOLE) or "rn"
    flushes, clamp, stays_finite = site.flag("ftz"), clamp_for(site), site.flag("satfinite")
    target = Reals(result, flushes and result == "f32")
    reals = (
        None if source in _WHOLE else Reals(source, flushes and source == "f32" and result in ("f32", "f64"))
    )
    to_whole = TO_INTEGER[mode[:2]] if mode in _TO_WHOLE else None
    mode = "rn" if to_whole else mode
    if result == source == "f32" and not (flushes or clamp or to_whole):
        return lambda a: a

    def finished(values: Lanes) -> Lanes:
        values = to_whole(values) if to_whole else values
        values = clamp(values) if clamp else values
        return np.clip(values, -target.form.largest, target.form.largest) if stays_finite else values

    def convert(*operands: Lanes) -> Lanes:
        if reals:  # of two operands, the first is the upper half
            parts = [part for operand in reversed(operands) for part in reals.parts(operand)]
        elif operands[0].itemsize < 8:
            parts = [operands[0].astype(np.float64)]
        else:
            high, low = (operands[0] >> 32).astype(np.float64), (operands[0] & 0xFFFFFFFF).astype(np.float64)
            parts = [rounding.add(target.form, mode, high * 2.0**32, low)]
        return target.whole([finished(part) for part in parts], mode)

    return convert


def _to_tf32_ties_away(stays_finite: bool, bits: Lanes) -> Lanes:
    """GPUs do this one on the bits, so a NaN loses its low payload and may stop being one."""

    def is_finite(value: Lanes) -> Lanes:
        return np.isfinite(value.view(np.float32))

    rounded = np.where(is_finite(bits), bits + 0x1000, bits) >> 13 << 13
    return np.where(is_finite(rounded), rounded, rounded - 0x2000) if stays_finite else rounded


def _truncation(site: Site, dtype: np.dtype[Any], source: str) -> Callable[[Lanes], Lanes]:
    """To an integer, which always saturates."""
    to_whole, limits = TO_INTEGER[site.choice(*_TO_WHOLE)[:2]], np.iinfo(dtype)
    reals = Reals(source, site.flag("ftz") and source == "f32")
    is_wide = source == "f64" or limits.bits == 64
    for_nan = np.array([is_wide << limits.bits - 1], f"u{dtype.itemsize}").view(dtype)

    def convert(a: Lanes) -> Lanes:
        whole = to_whole(reals.parts(a)[0].astype(np.float64))
        fitted = np.where(
            whole >= float(limits.max), dtype.type(limits.max), np.maximum(whole, limits.min).astype(dtype)
        )
        return np.where(np.isnan(whole), for_nan, fitted)

    return convert


def _pack(site: Site) -> Step:
    site.choice("sat")
    part = site.choice(*(f"{sign}{bits}" for sign in "su" for bits in (2, 4, 8, 16)))
    bits, sources = int(part[1:]), [site.choice("s32")] * 2
    low = -(2 ** (bits - 1)) if part[0] == "s" else 0

    def pack(a: Lanes, b: Lanes, rest: Lanes = 0) -> Lanes:
        upper, lower = (unsigned(np.clip(value, low, low + 2**bits - 1)) & (2**bits - 1) for value in (a, b))
        return rest << 2 * bits | upper << bits | lower

    return site.compute(pack, "b32", *sources, *([site.choice("b32")] if bits < 16 else []))
