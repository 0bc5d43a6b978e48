"""The members of a device array that depend only on its layout."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rawcuda.core.types.layout import Layout
from rawcuda.errors import ArgumentError


class OwnArray:
    """The base of rawcuda's own arrays, which describes their shape as a NumPy array would.

    These arrays speak DLPack too, but rawcuda never imports them through it.
    """

    __slots__ = ()
    _layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements in bytes, without any padding or gaps."""
        return self._layout.nbytes

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours along each axis, in bytes, as in NumPy."""
        return self._layout.strides

    @property
    def pitch_bytes(self) -> int:
        """The distance from one row to the next. In Fortran order it is the distance between columns."""
        return self._layout.pitch

    @property
    def pitch_elements(self) -> int:
        """`pitch_bytes` in elements, which is how most kernels take it."""
        elements, rest = divmod(self.pitch_bytes, self.dtype.itemsize)
        if rest:
            raise ArgumentError(
                f"the pitch of {self._layout}, {self.pitch_bytes} bytes, is no whole number of its "
                f"{self.dtype.itemsize}-byte elements; step by pitch_bytes"
            )
        return elements

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("a 0-d buffer has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True
