"""Where a buffer's elements lie, and what slicing and viewing do to that."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rawcuda.core.types.dtypes import DType, device_dtype, dtype_from_text, dtype_name, dtype_to_text
from rawcuda.core.types.numbers import checked_integers
from rawcuda.errors import ArgumentError, BoundsError
from rawcuda.text import counted

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Order: TypeAlias = Literal["C", "F"]
ShapeLike: TypeAlias = int | Sequence[int]

MAX_AXES = 64


class Rows(NamedTuple):
    """The rows of a pitched allocation: the bytes that each uses, and the distance from one to the next."""

    nbytes: int
    pitch: int


class Layout(NamedTuple):
    """The shape, strides and dtype of an array. The strides are in bytes, as in NumPy."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    order: Order
    rows: Rows | None = None

    @classmethod
    def packed(cls, shape: ShapeLike, dtype: DTypeLike, order: Order = "C") -> Layout:
        """Return a layout without gaps. Raises ArgumentError for a bad shape, dtype or order."""
        if not isinstance(order, str) or order not in ("C", "F"):
            raise ArgumentError(f"order is 'C' or 'F', got {order!r}")
        element = device_dtype(dtype)
        lengths = _lengths(shape) + element.shape
        return cls(lengths, _strides(lengths, element.base.itemsize, order), element.base, order)

    @classmethod
    def strided(cls, shape: Sequence[int], strides: Sequence[int] | None, dtype: DType) -> Layout:
        """Return the layout of another library's array. If `strides` is None, the array is in C order."""
        if strides is None:
            return cls.packed(shape, dtype)
        if len(strides) != len(shape):
            raise ArgumentError(f"{counted(len(strides), 'stride')} do not fit the shape {shape}")
        packed = (cls.packed(shape, dtype, order) for order in ("C", "F"))
        given = cls(tuple(shape), tuple(map(operator.index, strides)), dtype, "C")
        return next((layout for layout in packed if given._has_strides(layout.strides)), given)

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Layout:
        """Read what `to_json` wrote. The last field, the rows of a pitched layout, may be left out."""
        shape, strides, dtype, order, *rows = fields
        return cls(
            tuple(shape), tuple(strides), dtype_from_text(dtype), order, Rows(*rows[0]) if any(rows) else None
        )

    def to_json(self) -> list[Any]:
        """Return the layout as plain values. IPC handles and pickled keeper references store this list."""
        rows = self.rows and tuple(self.rows)
        return [self.shape, self.strides, dtype_to_text(self.dtype), self.order, rows]

    def with_pitch(self, pitch: int) -> Layout:
        """Return this layout with its rows `pitch` bytes apart."""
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
    def is_transposed(self) -> bool:
        """Whether the elements have no gaps, but the axes are in another order than `order` says."""
        is_dense = len(self.extent(0)) == self.nbytes and min(self.strides, default=0) >= 0
        return is_dense and not self.is_contiguous

    @property
    def is_contiguous(self) -> bool:
        return self._has_strides(_strides(self.shape, self.dtype.itemsize, self.order))

    @property
    def is_addressable_by_pointer(self) -> bool:
        """Whether a kernel can find every element from the first address, and perhaps the pitch."""
        if self.is_contiguous:
            return True
        if self.rows is None or len(self.shape) < 2 or self.row_bytes != self.rows.nbytes:
            return False
        return self._has_strides(self.with_pitch(self.rows.pitch).strides)

    def extent(self, address: int) -> range:
        """Return the addresses from the lowest byte to the highest, if the first element is at `address`."""
        if not self.nbytes:
            return range(address, address)
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return range(address + below, address + above + self.dtype.itemsize)

    def select(self, key: object) -> tuple[int, Layout]:
        """Return the byte offset and the layout of `[key]`, by NumPy's rules for basic indexing."""
        offset, shape, strides = 0, [], []
        axes = enumerate(zip(self.shape, self.strides, strict=True))
        for index in self._expand_ellipsis(key):
            if index is None:
                shape.append(1)
                strides.append(0)
                continue
            axis, (length, stride) = next(axes)
            if isinstance(index, slice):
                try:
                    chosen = range(length)[index]
                except (RuntimeError, TypeError, ValueError) as error:
                    raise ArgumentError(f"cannot slice {self} with {index}: {error}") from None
                offset += chosen.start * stride if chosen else 0
                shape.append(len(chosen))
                strides.append(chosen.step * stride if len(chosen) > 1 else stride)
            elif isinstance(index, bool) or not isinstance(index, int | np.integer):
                raise ArgumentError(
                    f"a view is taken with integers, slices and ..., not {type(index).__name__}; "
                    "None adds an axis"
                )
            elif -length <= int(index) < length:
                offset += int(index) % length * stride
            else:
                raise BoundsError(f"index {index} is outside axis {axis} of {self}")
        return offset, self._with_axes(shape, strides)

    def transposed(self) -> Layout:
        """Return the layout with its axes reversed.

        The result counts as C order, so a launch sees that a transposed matrix is not contiguous.
        """
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1], order="C")

    def reshaped(self, shape: Any) -> Layout:
        """Return the same elements, in C order, in another shape. One length may be -1.

        Raises ArgumentError if the sizes differ, or if the elements would have to move.
        """
        # NumPy works out the strides on an array that is never read, since copy=False forbids that.
        model = np.lib.stride_tricks.as_strided(
            np.empty(1, f"V{self.dtype.itemsize}"), self.shape, self.strides
        )
        try:
            model = np.reshape(model, shape, copy=False)
        except (RuntimeError, TypeError, ValueError) as error:
            reason = "its strides do not allow that without a copy" if "copy" in str(error) else error
            raise ArgumentError(f"cannot reshape {self} to {shape!r:.60}: {reason}") from None
        return self._replace(order="C")._with_axes(model.shape, model.strides)

    def reinterpret(self, dtype: DTypeLike, shape: ShapeLike | None) -> Layout:
        """Return the same bytes as another dtype. Without a `shape`, only the length of the rows changes."""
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
        if not self.shape or not self._has_contiguous_rows:
            raise ArgumentError(f"{self} has no contiguous rows to view as {element}")
        if self.row_bytes % element.itemsize:
            raise ArgumentError(f"rows of {counted(self.row_bytes, 'byte')} do not divide into {element}")
        lengths, strides = list(self.shape), list(self.strides)
        lengths[self._inner_axis] = self.row_bytes // element.itemsize
        strides[self._inner_axis] = element.itemsize
        return self._replace(shape=tuple(lengths), strides=tuple(strides), dtype=element)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"

    @property
    def _inner_axis(self) -> int:
        return -1 if self.order == "C" else 0

    @property
    def _has_contiguous_rows(self) -> bool:
        return self.shape[self._inner_axis] == 1 or self.strides[self._inner_axis] == self.dtype.itemsize

    def _with_axes(self, shape: Sequence[int], strides: Sequence[int]) -> Layout:
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def _has_strides(self, strides: tuple[int, ...]) -> bool:
        """Compare strides, ignoring those that never matter because their axis has one element."""
        if strides == self.strides or not self.nbytes:
            return True
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, strides, strict=True))

    def _expand_ellipsis(self, key: object) -> list[object]:
        """Return one index for each axis, with any `None` left in its place."""
        indices: list[object] = list(key) if isinstance(key, tuple) else [key]
        gap = next((place for place, index in enumerate(indices) if index is ...), len(indices))
        before, after = indices[:gap], indices[gap + 1 :]
        missing = len(self.shape) - sum(index is not None for index in (*before, *after))
        if missing < 0:
            raise BoundsError(f"too many indices for {self}")
        return [*before, *[slice(None)] * missing, *after]


class Region(NamedTuple):
    """A layout, and the address of its first element."""

    address: int
    layout: Layout

    @property
    def extent(self) -> range:
        """The addresses from the lowest byte to the highest."""
        return self.layout.extent(self.address)

    def select(self, key: object) -> Region:
        """Return the region of `[key]`."""
        offset, layout = self.layout.select(key)
        return Region(self.address + offset, layout)

    def covering(self) -> Region:
        """Return this region if it has no gaps. Otherwise return its whole extent, as bytes."""
        if self.layout.is_contiguous:
            return self
        return Region(self.extent.start, Layout.packed(len(self.extent), np.uint8))


class Traits(NamedTuple):
    """What every new buffer needs to know about its layout.

    It takes microseconds to work out, so it is cached.
    """

    label: str
    padded_nbytes: int
    is_addressable_by_pointer: bool


@lru_cache(maxsize=1024)
def traits_of(layout: Layout) -> Traits:
    padded_nbytes = layout.nbytes // layout.rows.nbytes * layout.rows.pitch if layout.rows else layout.nbytes
    return Traits(f"a buffer ({layout})", padded_nbytes, layout.is_addressable_by_pointer)


def checked_size(layout: Layout) -> int:
    """Return the bytes of a layout that is to be allocated. Raises ArgumentError if they overflow 63 bits."""
    if (nbytes := layout.nbytes) >> 63:
        raise ArgumentError(f"{layout} needs more bytes than an address can count")
    return nbytes


def packer_for(dtype: DTypeLike) -> Callable[[Any], tuple[Layout, int]]:
    """Return a function that gives the layout in C order of `dtype` in any shape, and its size in bytes.

    A pool calls that function for every new shape, so the usual shapes skip the general checks.
    """
    element = device_dtype(dtype)
    itemsize, is_scalar, new = element.itemsize, not element.shape, tuple.__new__
    unit_strides = (itemsize,)

    def pack(shape: Any) -> tuple[Layout, int]:
        if is_scalar and type(shape) is int and 0 <= shape < 1 << 63:
            return new(Layout, ((shape,), unit_strides, element, "C", None)), shape * itemsize
        if is_scalar and type(shape) is tuple and len(shape) <= MAX_AXES:
            strides: tuple[int, ...] = ()
            step = itemsize
            for length in shape[::-1]:
                if type(length) is not int or not 0 <= length < 1 << 63:
                    break
                strides, step = (step,) + strides, step * length  # noqa: RUF005 (This is the faster form.)
            else:
                return new(Layout, (shape, strides, element, "C", None)), step
        layout = Layout.packed(shape, element)
        return layout, layout.nbytes

    return pack


def _lengths(shape: Any) -> tuple[int, ...]:
    """Check a shape that a user gave, and return it as a tuple of ints."""
    lengths = checked_integers("a shape", shape)
    if len(lengths) > MAX_AXES:
        raise ArgumentError(f"a shape has at most {MAX_AXES} axes, as in NumPy; got {len(lengths):,}")
    if any(length >> 63 > 0 for length in lengths):
        raise ArgumentError("a shape has a length that needs more bytes than an address can count")
    if any(length < 0 for length in lengths):
        raise ArgumentError(f"a shape has no negative lengths, got {lengths}")
    return lengths


def _strides(shape: tuple[int, ...], itemsize: int, order: Order, pitch: int = 0) -> tuple[int, ...]:
    """Return the strides of an array without gaps, or of one whose rows are `pitch` bytes apart."""
    strides, step = [], itemsize
    for length in reversed(shape) if order == "C" else shape:
        strides.append(step)
        step, pitch = pitch or step * length, 0
    return tuple(reversed(strides) if order == "C" else strides)
