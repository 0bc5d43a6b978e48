"""Compares two outputs of a kernel case. They must have the same bytes, unless the ISA allows a choice."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from tools.record.kernels import matrices
from tools.record.kernels.case import Array, KernelCase

# A sum may be off by this part of the sum of its terms' magnitudes.
_TOLERANCES = {"f32": 2.0**-20, "f16": 2.0**-9}


def disagreements(case: KernelCase, ours: Array, theirs: Array, run: Callable[[KernelCase], Array]) -> Array:
    """Return the offsets of the results that differ by more than is allowed. `run` can run another case."""
    is_product = case.name.startswith(("mma", "wmma.mma"))
    if is_product:
        kind = matrices.types_of(case.name)[0]
    else:
        kind = "f64" if re.search(r"add\b.*(f64|FLOAT64)", case.name) else "bytes"
    if kind not in matrices.FLOATS:
        return np.flatnonzero(ours != theirs)
    size = matrices.bits_of(kind) // 8
    with np.errstate(invalid="ignore"):
        a, b = (output.view(f"f{size}").astype(np.float64) for output in (ours, theirs))
        # The ISA does not say which NaN results.
        agrees = (ours.view(f"u{size}") == theirs.view(f"u{size}")) | np.isnan(a) & np.isnan(b)
        if is_product and kind != "f64":
            magnitudes = run(matrices.product(case.name, has_signs=False)).view(f"f{size}")
            allowed = _TOLERANCES[kind] * magnitudes.astype(np.float64)
            allowed[: len(a) // matrices.WARPS] = 0  # The first warp's sums are exact.
            agrees |= np.isfinite(a - b) & (np.abs(a - b) <= allowed)
    return size * np.flatnonzero(~agrees)
