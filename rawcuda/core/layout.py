"""Where a buffer's elements lie, and what slicing and viewing do to that."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rawcuda.core.values import device_dtype
from rawcuda.errors import ArgumentError, BoundsError, counted

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Order: TypeAlias = Literal["C", "F"]
ShapeLike: TypeAlias = int | Sequence[int]

_MOST_AXES = 64


class Rows(NamedTuple):
    """A pitched allocation's rows: the bytes in use, and the distance from one to the next."""

    nbytes: int
    pitch: int


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Order
    rows: Rows | None = None

    @classmethod
    def packed(cls, shape: ShapeLike, dtype: DTypeLike, order: Order = "C") -> Layout:
        """Check what a user gave, and lay it out with no gaps."""
        if order not in ("C", "F"):
            raise ArgumentError(f"order is 'C' or 'F', got {order!r}")
        element = device_dtype(dtype)
        lengths = _lengths(shape) + element.shape
        return cls(lengths, _strides(lengths, element.base.itemsize, order), element.base, order)

    @classmethod
    def strided(cls, shape: Sequence[int], strides: Sequence[int] | None, dtype: np.dtype[Any]) -> Layout:
        """Another library's array. Without strides it is in C order."""
        if strides is None:
            return cls.packed(shape, dtype)
        packed = (cls.packed(shape, dtype, order) for order in ("C", "F"))
        given = cls(tuple(shape), tuple(strides), dtype, "C")
        return next((layout for layout in packed if given._has_strides(layout.strides)), given)

    def with_pitch(self, pitch: int) -> Layout:
        strides = _strides(self.shape, self.dtype.itemsize, self.order, pitch)
        return self._replace(strides=strides, rows=Rows(self.row_bytes, pitch))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.shape[self._inner_axis] * self.dtype.itemsize

    @property
    def pitch(self) -> int:
        if len(self.shape) < 2:
            raise ArgumentError(f"{self} has no rows, so it has no pitch")
        return self.strides[-2 if self.order == "C" else 1]

    @property
    def is_contiguous(self) -> bool:
        return self._has_strides(_strides(self.shape, self.dtype.itemsize, self.order))

    @property
    def is_whole(self) -> bool:
        """Whether an address is all that a kernel needs, or an address and the pitch."""
        if self.is_contiguous:
            return True
        if self.rows is None or len(self.shape) < 2 or self.row_bytes != self.rows.nbytes:
            return False
        return self._has_strides(self.with_pitch(self.rows.pitch).strides)

    def extent(self, address: int) -> range:
        """The addresses from the lowest byte to the highest, with the first element at `address`."""
        if not self.nbytes:
            return range(address, address)
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return range(address + below, address + above + self.dtype.itemsize)

    def select(self, key: object) -> tuple[int, Layout]:
        """The byte offset and the layout of `[key]`, by NumPy's rules for integers, slices and `...`."""
        offset, shape, strides = 0, [], []
        for axis, index in enumerate(self._one_index_an_axis(key)):
            length, stride = self.shape[axis], self.strides[axis]
            if isinstance(index, slice):
                try:
                    chosen = range(length)[index]
                except (TypeError, ValueError) as error:
                    raise ArgumentError(f"cannot slice {self} with {index}: {error}") from None
                offset += chosen.start * stride if chosen else 0
                shape.append(len(chosen))
                strides.append(chosen.step * stride if len(chosen) > 1 else stride)
            elif isinstance(index, bool) or not isinstance(index, int | np.integer):
                raise ArgumentError(
                    f"a view is taken with integers, slices and ..., not {type(index).__name__}"
                )
            elif -length <= int(index) < length:
                offset += int(index) % length * stride
            else:
                raise BoundsError(f"index {index} is outside axis {axis} of {self}")
        return offset, self._replace(shape=tuple(shape), strides=tuple(strides))

    def reinterpret(self, dtype: DTypeLike, shape: ShapeLike | None) -> Layout:
        """The same bytes as another dtype. With no shape given, only the rows' length changes."""
        if shape is not None:
            wanted = Layout.packed(shape, dtype, self.order)
            if not self.is_contiguous:
                raise ArgumentError(f"{self} has gaps, so it cannot take another shape")
            if wanted.nbytes != self.nbytes:
                raise ArgumentError(
                    f"{self} is {counted(self.nbytes, 'byte')}, but {wanted} is {wanted.nbytes:,}"
                )
            return wanted
        element = device_dtype(dtype)
        if element.shape:
            raise ArgumentError(f"a view as {element} needs a shape")
        if element.itemsize == self.dtype.itemsize:
            return self._replace(dtype=element)
        if not self.shape or self.strides[self._inner_axis] != self.dtype.itemsize:
            raise ArgumentError(f"{self} has no contiguous rows to view as {element}")
        if self.row_bytes % element.itemsize:
            raise ArgumentError(f"rows of {counted(self.row_bytes, 'byte')} do not divide into {element}")
        lengths, strides = list(self.shape), list(self.strides)
        lengths[self._inner_axis], strides[self._inner_axis] = (
            self.row_bytes // element.itemsize,
            element.itemsize,
        )
        return self._replace(shape=tuple(lengths), strides=tuple(strides), dtype=element)

    def __str__(self) -> str:
        """`float32[1024, 20]`"""
        return f"{_dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"

    @property
    def _inner_axis(self) -> int:
        return -1 if self.order == "C" else 0

    def _has_strides(self, strides: tuple[int, ...]) -> bool:
        if strides == self.strides or not self.nbytes:
            return True
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, strides, strict=True))

    def _one_index_an_axis(self, key: object) -> list[object]:
        indices: list[object] = list(key) if isinstance(key, tuple) else [key]
        gap = next((place for place, index in enumerate(indices) if index is ...), len(indices))
        before, after = indices[:gap], indices[gap + 1 :]
        missing = len(self.shape) - len(before) - len(after)
        if missing < 0:
            raise BoundsError(f"too many indices for {self}")
        return [*before, *[slice(None)] * missing, *after]


class Traits(NamedTuple):
    """What every new buffer needs to know of its layout, and would take microseconds to work out."""

    label: str
    span: int  # the bytes that it takes, padding included
    is_whole: bool
    run: int  # its bytes, if they are plain numbers in C order with no gaps


@lru_cache(maxsize=1024)
def traits_of(layout: Layout) -> Traits:
    span = layout.nbytes // layout.rows.nbytes * layout.rows.pitch if layout.rows else layout.nbytes
    is_run = layout.dtype.kind in "biufc" and layout._has_strides(
        _strides(layout.shape, layout.dtype.itemsize, "C")
    )
    return Traits(f"a buffer ({layout})", span, layout.is_whole, layout.nbytes if is_run else 0)


@lru_cache(maxsize=1024)
def layout_of_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Layout | None:
    """None unless its elements are plain numbers, which go to a device as they are."""
    return Layout.packed(shape, dtype) if dtype.kind in "biufc" and dtype.isnative else None


@lru_cache(maxsize=256)  # NumPy takes microseconds to name a dtype
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return f"struct({', '.join(dtype.names)})" if dtype.names else str(dtype)


def _lengths(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise ArgumentError(f"a shape is an integer or a sequence of them, got {shape!r:.60}") from None
    if len(lengths) > _MOST_AXES:
        raise ArgumentError(f"a shape has at most {_MOST_AXES} axes, as in NumPy; got {len(lengths):,}")
    if any(length >> 63 > 0 for length in lengths):
        raise ArgumentError("a shape has a length that needs more bytes than an address can count")
    if any(length < 0 for length in lengths):
        raise ArgumentError(f"a shape has no negative lengths, got {lengths}")
    return lengths


def _strides(shape: tuple[int, ...], itemsize: int, order: Order, pitch: int = 0) -> tuple[int, ...]:
    strides, step = [], itemsize
    for length in reversed(shape) if order == "C" else shape:
        strides.append(step)
        step, pitch = pitch or step * length, 0
    return tuple(reversed(strides) if order == "C" else strides)
