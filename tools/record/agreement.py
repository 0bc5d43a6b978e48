"""Compares two results of an instruction. They must have the same bits, unless the ISA allows a choice."""

from __future__ import annotations

import numpy as np

from tools.record.cases import Case
from tools.record.values import FLOATS, Bits

# These are the absolute and the relative error that the ISA allows each approximate instruction.
_ERROR_BOUNDS = {
    "sqrt f32": (0, 2**-23),
    "rcp f32": (0, 2**-23),
    "rsqrt f32": (0, 2**-22.9),
    "div f32": (0, 2**-22),
    "ex2 f32": (0, 2**-22),
    "lg2 f32": (2**-22, 2**-22),
    "sin f32": (2**-20.5, 0),
    "cos f32": (2**-20.5, 0),
    "tanh f32": (0, 2**-11),
    "tanh f16": (2**-10.987, 0),
    "tanh bf16": (2**-8, 0),
    "ex2 f16": (0, 2**-9.9),
    "ex2 bf16": (0, 2**-7),
    # The ISA gives no bound for these. The first two compute only 20 bits of the fraction.
    "rcp.ftz f64": (0, 2**-19),
    "rsqrt.ftz f64": (0, 2**-19),
    "rsqrt f64": (0, 2**-51),
}


def disagreements(case: Case, inputs: Bits, ours: Bits, theirs: Bits) -> Bits:
    """Return, for each thread, whether the two results of a case differ by more than is allowed."""
    words = case.text.split()[0].split(".")
    kind = "f32" if "tf32" in words else case.result.removesuffix("x2")
    differs = ours != theirs
    if kind not in FLOATS:
        return differs
    with np.errstate(all="ignore"):
        a, b = (_to_doubles(bits, kind, case.result.endswith("x2")) for bits in (ours, theirs))
        both_nan = np.isnan(a) & np.isnan(b)
        if "approx" in words or "full" in words:
            return differs & ~(both_nan | (a == b) | _is_close(words, kind, inputs, a, b)).all(axis=0)
        # The ISA does not say which NaN results from a conversion, an atomic sum, or several NaN operands.
        any_nan_is_valid = words[0] == "cvt" or "atom.add.f64" in case.text
        if kind == "f64" and not any_nan_is_valid:
            any_nan_is_valid = np.isnan(inputs.view(np.float64)).sum(axis=0) > 1
    return differs & ~(both_nan.all(axis=0) & any_nan_is_valid)


def _is_close(words: list[str], kind: str, inputs: Bits, ours: Bits, theirs: Bits) -> Bits:
    """Return whether the results of an approximate instruction are within its error bound."""
    name = f"{words[0]}{'.ftz' if kind == 'f64' and 'ftz' in words else ''} {kind}"
    absolute, relative = _ERROR_BOUNDS[name]
    exponent_bits, fraction_bits = FLOATS[kind]
    # The CPU driver rounds the exact result, which adds up to half a unit in the last place to the error.
    smallest = 2.0 ** (3 - 2 ** (exponent_bits - 1) - fraction_bits)
    allowed = absolute + (relative + 2.0 ** (-1 - fraction_bits)) * np.abs(ours) + smallest
    error = np.abs(ours - theirs)
    if words[0] in ("sin", "cos"):
        size = np.abs(_to_doubles(inputs[0], kind, False))
        allowed = np.where(size <= 2 * np.pi, allowed, np.where(size <= 100 * np.pi, 2**-14.7, np.inf))
    return np.isfinite(error) & (error <= allowed)


def _to_doubles(bits: Bits, kind: str, is_pair: bool) -> Bits:
    """Convert bits to doubles. The result has one row, or one for each half of a packed type."""
    parts = np.array([bits & 0xFFFF, bits >> 16] if is_pair else [bits])
    if kind == "bf16":
        parts, kind = parts << 16, "f32"
    size = int(kind[1:]) // 8
    return parts.astype(f"u{size}").view(f"f{size}").astype(np.float64)
