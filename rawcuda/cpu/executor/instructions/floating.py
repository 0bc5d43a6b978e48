"""Floating-point arithmetic, in every precision."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from rawcuda.cpu.executor import rounding
from rawcuda.cpu.executor.rounding import F32, F64, FORMATS, MODES, Format
from rawcuda.cpu.executor.site import Site, lowers
from rawcuda.cpu.executor.types import FLOATS, HALVES, pack, unpack, unsigned
from rawcuda.cpu.executor.wave import Step
from rawcuda.cpu.memory import Lanes

_REALS = (*FLOATS, *HALVES)
_ROUNDED: dict[str, tuple[int, Callable[..., Lanes]]] = {
    "add": (2, rounding.add),
    "sub": (2, lambda form, mode, a, b: rounding.add(form, mode, a, -b)),
    "mul": (2, rounding.multiply),
    "div": (2, rounding.divide),
    "rcp": (1, lambda form, mode, a: rounding.divide(form, mode, np.ones(1, a.dtype), a)),
    "sqrt": (1, rounding.square_root),
    "fma": (3, rounding.fused),
    "mad": (3, rounding.fused),
}
# These are computed as well as a double allows, which is within the error that the ISA states.
_APPROXIMATE: dict[str, Callable[[Lanes], Lanes]] = {
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}


class Reals:
    """A float type as one instruction reads and writes it: alone or in pairs, with or without subnormals."""

    def __init__(self, kind: str, flushes: bool) -> None:
        self.form: Format = FORMATS[kind.removesuffix("x2")]
        self.is_pair = kind.endswith("x2")
        self.flushes = flushes

    def parts(self, register: Lanes) -> list[Lanes]:
        parts = [
            rounding.decode(bits, self.form) for bits in (unpack(register, 2) if self.is_pair else [register])
        ]
        return [rounding.flush(part, self.form) for part in parts] if self.flushes else parts

    def whole(self, parts: list[Lanes], mode: str = "rn") -> Lanes:
        if self.flushes:
            parts = [self._flushed(part, mode) for part in parts]
        bits = [rounding.encode(part, self.form, mode) for part in parts]
        return pack(bits) if self.is_pair else bits[0]

    def _flushed(self, values: Lanes, mode: str) -> Lanes:
        # What counts is the value once rounded, as if exponents went on down.
        if self.form is F64:
            return rounding.flush(values, F64)
        rounded = self.form._replace(exponent_bits=11).round(values.astype(np.float64), mode)
        return np.where(np.abs(rounded) < self.form.smallest_normal, values * 0, values)


def clamp_for(site: Site) -> Callable[[Lanes], Lanes] | None:
    if site.flag("sat"):
        return lambda values: np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)
    if site.flag("relu"):
        return lambda values: np.where(values <= 0, 0, values).astype(values.dtype)
    return None


def _elementwise(site: Site, kind: str, count: int, function: Callable[..., Lanes], mode: str = "rn") -> Step:
    reals, clamp = Reals(kind, site.flag("ftz")), clamp_for(site)
    if kind == "f64":
        function = partial(_with_nan_payloads, function)
    if kind in FLOATS and not reals.flushes and not clamp:
        form = reals.form
        return site.compute(
            lambda *operands: rounding.encode(function(*operands), form, mode), kind, *[kind] * count
        )

    def compute(*operands: Lanes) -> Lanes:
        columns = [[part.astype(np.float64) for part in reals.parts(operand)] for operand in operands]
        results = list(map(function, *columns))
        return reals.whole(list(map(clamp, results)) if clamp else results, mode)

    return site.compute(compute, kind, *[kind] * count)


@lowers("add sub mul div rcp sqrt fma mad", types=_REALS)
def _rounded(site: Site) -> Step:
    kind, (count, operation) = site.choice(*_REALS), _ROUNDED[site.opcode]
    mode = site.option(*MODES, "approx", "full") or "rn"
    if mode == "approx" and site.opcode == "div":
        return _elementwise(site, kind, 2, _quick_quotient)
    if mode == "approx" and kind == "f64":
        return _elementwise(site, kind, 1, lambda a: _upper_word(1 / _upper_word(a)))
    mode = mode if mode in MODES else "rn"
    return _elementwise(site, kind, count, partial(operation, FORMATS[kind.removesuffix("x2")], mode), mode)


@lowers("rsqrt sin cos lg2 ex2 tanh")
def _approximate(site: Site) -> Step:
    kind, function = site.choice(*_REALS), _APPROXIMATE[site.opcode]
    site.choice("approx")
    if kind == "f64" and "ftz" in site.unread:
        return _elementwise(site, kind, 1, lambda a: _upper_word(function(_upper_word(a))))
    return _elementwise(site, kind, 1, lambda a: function(a.astype(np.float64)))


@lowers("abs neg", types=_REALS)
def _sign(site: Site) -> Step:
    return _elementwise(site, site.choice(*_REALS), 1, np.abs if site.opcode == "abs" else np.negative)


@lowers("min max", types=_REALS)
def _extreme(site: Site) -> Step:
    kind, wants_least = site.choice(*_REALS), site.opcode == "min"
    keeps_nan, mixes_signs, by_size = site.flag("NaN"), site.flag("xorsign"), site.flag("abs")

    def choose(a: Lanes, b: Lanes) -> Lanes:
        x, y = (np.abs(a), np.abs(b)) if by_size else (a, b)
        is_less = (x < y) | ((x == y) & np.signbit(x))  # -0 is below +0
        result = np.where(np.isnan(x), y, np.where(np.isnan(y) | (is_less == wants_least), x, y))
        if mixes_signs:
            result = np.where(np.signbit(a) != np.signbit(b), -result, result)
        return np.where(np.isnan(a) | np.isnan(b), np.nan, result) if keeps_nan else result

    return _elementwise(site, kind, 2, choose)


@lowers("copysign")
def _copy_sign(site: Site) -> Step:
    kind = site.choice(*FLOATS)
    return site.compute(lambda sign, size: np.copysign(size, sign), kind, kind, kind)


def _with_nan_payloads(function: Callable[..., Lanes], *operands: Lanes) -> Lanes:
    """A double's NaN is passed on, made quiet. Which of several is up to the compiler."""
    result = function(*operands)
    if not (is_nan := np.isnan(result)).any():
        return result
    payload: Lanes = np.uint64(1 << 63)
    for operand in operands:
        payload = np.where(np.isnan(operand), unsigned(operand), payload)
    return np.where(is_nan, (payload | np.uint64(0x7FF8 << 48)).view(np.float64), result)


def _quick_quotient(a: Lanes, b: Lanes) -> Lanes:
    """`div.approx` multiplies by a reciprocal, which is zero where it would be subnormal."""
    return a * rounding.flush(1 / b.astype(np.float64), F32)


def _upper_word(values: Lanes) -> Lanes:
    """The quick double approximations see and give only 32 bits."""
    return (unsigned(values) >> 32 << 32).view(np.float64)
