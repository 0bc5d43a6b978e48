"""PTX types as NumPy holds them."""

from __future__ import annotations

from typing import Any

import numpy as np

from rawcuda.cpu.memory import Lanes

# A type that NumPy lacks, or would convert on the way, is held as its bits.
DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), np.dtype("u2")),
    **dict.fromkeys(("f16x2", "bf16x2", "u16x2", "s16x2", "tf32"), np.dtype("u4")),
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    "pred": np.dtype(bool),
}
SIGNED = ("s16", "s32", "s64")
INTEGERS = (*SIGNED, "u16", "u32", "u64")
BITS = ("b16", "b32", "b64")
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
FLOATS = ("f32", "f64")


def bits_of(name: str) -> int:
    return 8 * DTYPES[name].itemsize


def unsigned(values: Lanes) -> Lanes:
    return values.view(f"u{values.itemsize}")


def pack(parts: list[Lanes]) -> Lanes:
    """Side by side in a wider integer, the first lowest."""
    dtype, width = f"u{parts[0].itemsize * len(parts)}", 8 * parts[0].itemsize
    return sum(unsigned(part).astype(dtype) << (width * place) for place, part in enumerate(parts))


def unpack(whole: Lanes, count: int) -> list[Lanes]:
    size = whole.itemsize // count
    return [(unsigned(whole) >> (8 * size * place)).astype(f"u{size}") for place in range(count)]
