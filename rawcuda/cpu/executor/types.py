"""The PTX types, and the NumPy dtypes that hold them."""

from __future__ import annotations

from typing import Any

import numpy as np

from rawcuda.cpu.executor.errors import InvalidPtxError
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx import Parameter, Variable
from rawcuda.ptx.syntax import ExactFloat

# A type that NumPy lacks, or whose NaNs it would change, is held as an unsigned integer of the same size.
DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{letter}{8 * size}": np.dtype(f"u{size}") for letter in "bu" for size in (1, 2, 4, 8)},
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


def bits_of(ptx_type: str) -> int:
    return 8 * DTYPES[ptx_type].itemsize


def element_bytes(declaration: Variable | Parameter) -> int:
    """Return the size of one element of an array. A texture, sampler or surface counts as its handle."""
    return 16 if declaration.type == "b128" else DTYPES.get(declaration.type, DTYPES["b64"]).itemsize


def literal_array(value: int | float, dtype: np.dtype[Any]) -> Lanes:
    """Return an array of one element, with the bits that ptxas gives a literal in an operand of this type."""
    if dtype.kind == "b":
        return np.array([bool(value)])
    if isinstance(value, ExactFloat) and value.nbytes <= dtype.itemsize:
        # Where a double is expected, ptxas extends the bits of a `0f` literal, and does not convert it.
        value = value.bits
    elif isinstance(value, float) or dtype.kind == "f":
        if dtype.itemsize < 2:
            raise InvalidPtxError(f"the float {value} cannot be used as an 8-bit value")
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array([value]).astype(f"f{dtype.itemsize}").view(dtype)
    return np.array([value % 2**64], np.uint64).astype(f"u{dtype.itemsize}").view(dtype)


def unsigned(values: Lanes) -> Lanes:
    """Return a view of the same bits as unsigned integers."""
    return values.view(f"u{values.itemsize}")


def pack(parts: list[Lanes]) -> Lanes:
    """Join values into one wider integer, with the first in the lowest bits."""
    dtype, width = f"u{parts[0].itemsize * len(parts)}", 8 * parts[0].itemsize
    return sum(unsigned(part).astype(dtype) << (width * index) for index, part in enumerate(parts))


def unpack(whole: Lanes, count: int) -> list[Lanes]:
    """Split values into `count` narrower unsigned integers, starting with the lowest bits."""
    size = whole.itemsize // count
    return [(unsigned(whole) >> (8 * size * index)).astype(f"u{size}") for index in range(count)]
