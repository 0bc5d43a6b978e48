"""Splits a strided copy into the contiguous runs, rectangles or boxes that the driver copies in one call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from rawcuda import raw
from rawcuda.core.types.layout import Layout
from rawcuda.raw.calls import succeeds

HOST, DEVICE = raw.CU_MEMORYTYPE_HOST, raw.CU_MEMORYTYPE_DEVICE

_MAX_PITCH = 2**31 - 1  # This is CU_DEVICE_ATTRIBUTE_MAX_PITCH.
_REFUSAL = [raw.CUDA_ERROR_INVALID_VALUE]
_LETTERS = {HOST: "H", DEVICE: "D"}


class End(NamedTuple):
    """The source or the target of a copy: HOST or DEVICE, and the address of the first element."""

    side: int
    address: int


class Axis(NamedTuple):
    """One axis of a copy, with its stride in the target and in the source."""

    length: int
    to_stride: int
    from_stride: int


_NO_AXIS = Axis(1, 0, 0)


class Plan:
    """A copy as one driver call for each of `starts()`.

    Each call copies runs of `width` bytes, repeated along the axes `rows` and `planes`. Axes that are
    contiguous on both sides are merged first.
    """

    def __init__(
        self, target: Layout, to: End, source: End, source_strides: tuple[int, ...], max_axes: int = 2
    ) -> None:
        self.to_side, self._to = to
        self.from_side, self._from = source
        axes = []
        for length, to_stride, from_stride in zip(*target[:2], source_strides, strict=True):
            if length > 1 and to_stride < 0:
                self._to += (length - 1) * to_stride
                self._from += (length - 1) * from_stride
                axes.append(Axis(length, -to_stride, -from_stride))
            elif length > 1:
                axes.append(Axis(length, to_stride, from_stride))
        self.reverses = any(axis.from_stride < 0 for axis in axes)

        merged = [Axis(target.dtype.itemsize, 1, 1)]
        for axis in sorted(axes, key=lambda axis: axis.to_stride):
            length, to_stride, from_stride = merged[-1]
            if (axis.to_stride, axis.from_stride) == (length * to_stride, length * from_stride):
                merged[-1] = Axis(length * axis.length, to_stride, from_stride)
            else:
                merged.append(axis)
        self.width = merged.pop(0).length
        usable = [axis for axis in merged if self.width <= min(axis[1:]) and max(axis[1:]) <= _MAX_PITCH]
        boxes = [
            (rows, planes) for rows in usable for planes in merged if max_axes > 1 and _stacks(rows, planes)
        ]
        self.rows, self.planes = max(
            [(_NO_AXIS, _NO_AXIS), *((rows, _NO_AXIS) for rows in usable), *boxes],
            key=lambda pair: pair[0].length * pair[1].length,
        )
        self._outer = [axis for axis in merged if axis is not self.rows and axis is not self.planes]

    def starts(self) -> Iterator[tuple[int, int]]:
        """Yield the target address and the source address of each call."""
        for place in itertools.product(*(range(axis.length) for axis in self._outer)):
            steps = list(zip(place, self._outer, strict=True))
            yield (
                self._to + sum(index * axis.to_stride for index, axis in steps),
                self._from + sum(index * axis.from_stride for index, axis in steps),
            )

    @property
    def is_one_rectangle(self) -> bool:
        return not self._outer and self.planes is _NO_AXIS

    def run(self, cu: raw.Api, stream: int, *, may_refuse: bool = False) -> bool:
        """Copy to or from the host on a stream, and wait for that stream.

        If the driver refuses the copy and `may_refuse` is true, this returns False and does not raise.
        """
        if stream != raw.CU_STREAM_LEGACY:
            try:
                return self.queue(cu, stream, may_refuse=may_refuse)
            finally:
                cu.cuStreamSynchronize(stream)
        for start in self.starts():
            name, arguments = self.call(*start, self.rows.length)
            name = "cuMemcpy2DUnaligned" if name == "cuMemcpy2D" else name
            if not succeeds(cu, name, *arguments, unless=_REFUSAL if may_refuse else ()):
                return False
        if self.to_side == DEVICE:
            # A copy from pageable memory can return when the driver has staged it, before it arrives.
            cu.cuStreamSynchronize(None)
        return True

    def queue(self, cu: raw.Api, stream: int, *, may_refuse: bool = False) -> bool:
        """Queue the copy on a stream. `may_refuse` has the same meaning as for `run`."""
        is_plain_device_copy = self.rows.length == 1 and self.to_side == self.from_side
        refusal = _REFUSAL if may_refuse and not is_plain_device_copy else ()
        calls = (self.call(*start, self.rows.length) for start in self.starts())
        return all(
            succeeds(cu, f"{name}Async", *arguments, stream, unless=refusal) for name, arguments in calls
        )

    def call(self, to: int, start: int, height: int) -> tuple[str, tuple[Any, ...]]:
        """Return the name and arguments of the synchronous function that copies some rows of every plane."""
        rows, planes = self.rows, self.planes
        if rows is _NO_AXIS:
            return f"cuMemcpy{_LETTERS[self.from_side]}to{_LETTERS[self.to_side]}", (to, start, self.width)
        # The driver reads whichever of the two address fields the memory type names.
        fields = {"WidthInBytes": self.width, "Height": height}
        for end, side, address, pitch in [
            ("dst", self.to_side, to, rows.to_stride),
            ("src", self.from_side, start, rows.from_stride),
        ]:
            fields |= {
                f"{end}MemoryType": side,
                f"{end}Host": address,
                f"{end}Device": address,
                f"{end}Pitch": pitch,
            }
        if planes is _NO_AXIS:
            return "cuMemcpy2D", (raw.CUDA_MEMCPY2D(**fields),)
        heights = {
            "dstHeight": planes.to_stride // rows.to_stride,
            "srcHeight": planes.from_stride // rows.from_stride,
        }
        return "cuMemcpy3D", (raw.CUDA_MEMCPY3D(**fields, **heights, Depth=planes.length),)


def _stacks(rows: Axis, planes: Axis) -> bool:
    """Return whether two axes make a box. The driver counts the distance between planes in rows."""
    return all(
        outer % inner == 0 and inner * rows.length <= outer <= _MAX_PITCH
        for inner, outer in zip(rows[1:], planes[1:], strict=True)
    )
