"""How a matrix is spread over the registers of a warp. Each thread's part of it is a *fragment*."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor import rounding
from rawcuda.cpu.executor.rounding import FORMATS
from rawcuda.cpu.memory import Lanes

ELEMENT_BITS = {
    "b1": 1,
    **dict.fromkeys(("s4", "u4"), 4),
    **dict.fromkeys(("s8", "u8", "e4m3", "e5m2"), 8),
    **dict.fromkeys(("f16", "bf16"), 16),
    **dict.fromkeys(("s32", "f32", "tf32"), 32),
    "f64": 64,
}
_LANES = np.arange(32)[:, None]


class Shape(NamedTuple):
    """The size of a product of an m x k matrix A and a k x n matrix B, to which C is added."""

    m: int
    n: int
    k: int

    def of(self, matrix: str) -> tuple[int, int]:
        """Return the numbers of rows and columns of the matrix "a", "b" or "c"."""
        return {"a": (self.m, self.k), "b": (self.k, self.n), "c": (self.m, self.n)}[matrix]


class Fragment:
    """The layout of one operand. Element `i` of a thread is at `rows[lane, i]` and `columns[lane, i]`.

    A warp usually has one matrix. If it has several, `matrices` says which one each lane belongs to.
    """

    def __init__(self, element_type: str, rows: Lanes, columns: Lanes, matrices: Lanes = 0) -> None:
        self.element_type = element_type
        self.bits = ELEMENT_BITS[element_type]
        self.rows, self.columns = np.broadcast_arrays(rows, columns)
        self.shape = int(rows.max()) + 1, int(columns.max()) + 1
        self.register_type = "b64" if self.bits == 64 else "b32"
        self.register_count = self.rows.shape[1] * min(self.bits, 32) // 32
        self._places = ((matrices * self.shape[0] + rows) * self.shape[1] + columns).ravel()
        # If a fragment has an element more than once, the first copy counts.
        self._holders = np.unique(self._places, return_index=True)[1]

    def to_matrices(self, registers: list[Lanes]) -> Lanes:
        """Return the bits of the elements in the registers of whole warps, as `[matrix, row, column]`."""
        words = np.stack(registers, axis=1)
        if self.bits >= 8:
            elements = words.view(f"u{self.bits // 8}")
        else:
            shifts = np.arange(0, 8, self.bits, dtype=np.uint8)
            elements = words.view(np.uint8)[..., None] >> shifts & (1 << self.bits) - 1
        return elements.reshape(-1, len(self._places)).take(self._holders, axis=1).reshape(-1, *self.shape)

    def to_registers(self, matrices: Lanes) -> list[Lanes]:
        """Undo `to_matrices`, for elements of at least 8 bits."""
        elements = matrices.reshape(-1, len(self._holders)).take(self._places, axis=1)
        words = elements.view(f"u{max(self.bits, 32) // 8}").reshape(-1, self.register_count)
        return list(np.ascontiguousarray(words.T))

    def to_numbers(self, registers: list[Lanes]) -> Lanes:
        """Do what `to_matrices` does, but return the values as doubles, which hold each of them exactly."""
        bits = self.to_matrices(registers)
        if self.bits <= 16:
            return _all_values(self.element_type).take(bits)
        if self.element_type == "tf32":
            bits &= 0xFFFF_E000  # A tensor core ignores the rest, and does not round.
        dtype = {"s32": np.int32, "f64": np.float64}.get(self.element_type, np.float32)
        return bits.view(dtype).astype(np.float64, copy=False)


@cache
def mma_fragment(shape: Shape, matrix: str, element_type: str) -> Fragment:
    """Return the layout of an operand of `mma`, as the ISA defines it."""
    if matrix == "b":
        return Fragment(element_type, *_tiles(shape.n, shape.k, _per_register(element_type), 8)[::-1])
    return Fragment(
        element_type, *_tiles(*shape.of(matrix), 2 if matrix == "c" else _per_register(element_type), 16)
    )


@cache
def quad_pair_fragment(matrix: str, element_type: str, by_rows: bool) -> Fragment:
    """Return the layout for `mma.m8n8k4` with f16, in which a warp computes four separate products."""
    upper, own = _LANES >> 4 << 2, np.arange(8 if matrix == "c" else 4)
    if element_type == "f32":
        rows, columns = upper + (_LANES & 1) + (own & 2), (own & 5) + (_LANES & 2)
    else:
        rows, columns = (_LANES & 3, own) if by_rows else (own, _LANES & 3)
        rows, columns = (rows, columns + upper) if matrix == "b" else (rows + upper, columns)
    return Fragment(element_type, rows, columns, _LANES >> 2 & 3)


@cache
def wmma_fragment(shape: Shape, matrix: str, element_type: str) -> Fragment:
    """Return the layout of an operand of `wmma`. The ISA leaves it open, so this is what an H100 uses."""
    if shape.n == 32:
        # This is computed as the transpose of a product with the shape m32n8k16.
        other = wmma_fragment(Shape(32, 8, shape.k), {"a": "b", "b": "a", "c": "c"}[matrix], element_type)
        return Fragment(element_type, other.columns, other.rows)
    plain = mma_fragment(shape, matrix, element_type)
    # A fragment of A or B always has eight registers if its type is f16, and repeats itself to fill them.
    copies = 8 // plain.register_count if element_type == "f16" and matrix != "c" else 1
    return Fragment(element_type, np.tile(plain.rows, copies), np.tile(plain.columns, copies))


def _tiles(height: int, width: int, run: int, band: int) -> tuple[Lanes, Lanes]:
    """Return the rows and columns of a matrix that is cut into tiles of 8 rows.

    Four lanes share each row of a tile, and each has `run` neighbours of it. The tiles go down a band of
    `band` rows, then across the band, and then on to the next band.
    """
    elements = [
        (row, column + offset)
        for top in range(0, height, band)
        for column in range(0, width, 4 * run)
        for row in range(top, min(top + band, height), 8)
        for offset in range(run)
    ]
    rows, columns = np.transpose(elements)
    return rows + (_LANES >> 2), columns + (_LANES & 3) * run


def _per_register(element_type: str) -> int:
    return max(32 // ELEMENT_BITS[element_type], 1)


@cache
def _all_values(element_type: str) -> Lanes:
    """Return the value of each pattern of bits. Looking them up is much faster than converting them."""
    count = 1 << ELEMENT_BITS[element_type]
    patterns = np.arange(count)
    if element_type in FORMATS:
        return rounding.decode(patterns.astype(np.min_scalar_type(count - 1)), FORMATS[element_type])
    is_negative = (patterns >= count // 2) & (element_type[0] == "s")
    return (patterns - count * is_negative).astype(np.float64)
