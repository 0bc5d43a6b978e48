"""Copies and fills for any layout, in as few driver calls as it allows.

Each function is called with the context current and the memory held.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.core import waiting
from rawcuda.core.layout import Layout
from rawcuda.core.state import ContextState
from rawcuda.core.values import Array

_MAX_PITCH = 2**31 - 1
_HOST, _DEVICE = raw.CU_MEMORYTYPE_HOST, raw.CU_MEMORYTYPE_DEVICE


class Region(NamedTuple):
    address: int
    layout: Layout

    def select(self, key: object) -> Region:
        offset, layout = self.layout.select(key)
        return Region(self.address + offset, layout)


def write(state: ContextState, target: Region, array: Array) -> None:
    """Copy an array of the target's shape and dtype, after all our queued work, and wait for it."""
    waiting.for_streams(state)
    if not array.size:
        return
    if not (target.layout.is_contiguous and _is_packed(array, target.layout)):
        array = _arranged_like(target.layout, array)
    plan = _Plan(target, array.ctypes.data, array.strides)
    for to, source in plan.starts():
        if plan.rows.length == 1:
            state.cu.cuMemcpyHtoD(to, source, plan.width)
        else:
            state.cu.cuMemcpy2DUnaligned(plan.rectangle(to, _DEVICE, source, _HOST))
    # A copy from pageable memory returns once it is staged, which may be before it has arrived.
    state.cu.cuStreamSynchronize(None)


def read(state: ContextState, source: Region) -> Array:
    """A new array of what the region holds after all our queued work."""
    waiting.for_streams(state)
    layout = source.layout
    array = (
        np.empty(layout.shape, layout.dtype, layout.order) if layout.is_contiguous else _arranged_like(layout)
    )
    if not array.size:
        return array
    plan = _Plan(
        Region(array.ctypes.data, layout._replace(strides=array.strides)), source.address, layout.strides
    )
    for to, start in plan.starts():
        if plan.rows.length == 1:
            state.cu.cuMemcpyDtoH(to, start, plan.width)
        else:
            state.cu.cuMemcpy2DUnaligned(plan.rectangle(to, _HOST, start, _DEVICE))
    return array.copy(layout.order) if min(array.strides, default=0) < 0 else array


def copy(state: ContextState, target: Region, source: Region, stream: int) -> None:
    """Queue a copy between regions of one shape and dtype."""
    ours, theirs = target.layout.extent(target.address), source.layout.extent(source.address)
    if max(ours.start, theirs.start) < min(ours.stop, theirs.stop):
        write(state, target, read(state, source))
    elif ours:
        _copy_apart(state, target, source, stream)


def fill(state: ContextState, target: Region, element: bytes, stream: int) -> None:
    """Queue the setting of every element."""
    layout, cu = target.layout, state.cu
    if not layout.nbytes:
        return
    setters = {
        1: (cu.cuMemsetD8Async, cu.cuMemsetD2D8Async),
        2: (cu.cuMemsetD16Async, cu.cuMemsetD2D16Async),
        4: (cu.cuMemsetD32Async, cu.cuMemsetD2D32Async),
    }
    alignment = math.gcd(target.address, len(element), *layout.strides)
    for unit, (set_run, set_rows) in setters.items():
        if alignment % unit == 0 and element == element[:unit] * (len(element) // unit):
            value = int.from_bytes(element[:unit], "little")
            plan = _Plan(target, target.address, layout.strides)
            for to, _ in plan.starts():
                if plan.rows.length == 1:
                    set_run(to, value, plan.width // unit, stream)
                else:
                    set_rows(to, plan.rows.to_stride, value, plan.width // unit, plan.rows.length, stream)
            return

    # The driver repeats at most 4 bytes. So set one element, and double what is set, axis by axis.
    for offset, byte in enumerate(element):
        cu.cuMemsetD8Async(target.address + offset, byte, 1, stream)
    key = [slice(1)] * len(layout.shape)
    for axis in sorted(range(len(key)), key=lambda axis: abs(layout.strides[axis])):
        done = 1
        while (count := min(done, layout.shape[axis] - done)) > 0:
            to_part, from_part = (
                target.select((*key[:axis], slice(first, first + count), *key[axis + 1 :]))
                for first in (done, 0)
            )
            _copy_apart(state, to_part, from_part, stream)
            done += count
        key[axis] = slice(None)


def _copy_apart(state: ContextState, target: Region, source: Region, stream: int) -> None:
    plan = _Plan(target, source.address, source.layout.strides)

    def queue(to: int, start: int) -> bool:
        if plan.rows.length == 1:
            state.cu.cuMemcpyDtoDAsync(to, start, plan.width, stream)
            return True
        # cuda.h lets a driver refuse pitches that it did not choose.
        rectangle = plan.rectangle(to, _DEVICE, start, _DEVICE)
        return state.cu._succeeds("cuMemcpy2DAsync", rectangle, stream, unless=[raw.CUDA_ERROR_INVALID_VALUE])

    if plan.reverses or not all(queue(to, start) for to, start in plan.starts()):
        write(state, target, read(state, source))


def _is_packed(array: Array, layout: Layout) -> bool:
    return array.flags.c_contiguous if layout.order == "C" else array.flags.f_contiguous


def _arranged_like(layout: Layout, content: Array | None = None) -> Array:
    """A host array without gaps whose axes run as the layout's do; `content` itself, if it is one."""
    outer_first = sorted(range(len(layout.shape)), key=lambda axis: -abs(layout.strides[axis]))
    flips: Any = (*(slice(None, None, -1 if stride < 0 else 1) for stride in layout.strides), ...)
    if content is None:
        packed = np.empty([layout.shape[axis] for axis in outer_first], layout.dtype)
    else:
        packed = np.asarray(content[flips].transpose(outer_first), order="C")
    arranged: Array = packed.transpose([outer_first.index(axis) for axis in range(packed.ndim)])[flips]
    return arranged


class _Axis(NamedTuple):
    length: int
    to_stride: int
    from_stride: int


class _Plan:
    """A strided copy as rectangles: runs of `width` bytes along the axis `rows`, at each of `starts`."""

    def __init__(self, target: Region, source: int, source_strides: tuple[int, ...]) -> None:
        self._to, self._from = target.address, source
        axes = []
        for length, to_stride, from_stride in zip(*target.layout[:2], source_strides, strict=True):
            if length > 1 and to_stride < 0:
                self._to += (length - 1) * to_stride
                self._from += (length - 1) * from_stride
                axes.append(_Axis(length, -to_stride, -from_stride))
            elif length > 1:
                axes.append(_Axis(length, to_stride, from_stride))
        self.reverses = any(axis.from_stride < 0 for axis in axes)

        merged = [_Axis(target.layout.dtype.itemsize, 1, 1)]
        for axis in sorted(axes, key=lambda axis: axis.to_stride):
            length, to_stride, from_stride = merged[-1]
            if (axis.to_stride, axis.from_stride) == (length * to_stride, length * from_stride):
                merged[-1] = _Axis(length * axis.length, to_stride, from_stride)
            else:
                merged.append(axis)
        self.width = merged.pop(0).length
        usable = [axis for axis in merged if self.width <= min(axis[1:]) and max(axis[1:]) <= _MAX_PITCH]
        self.rows = max(usable, default=_Axis(1, 0, 0))
        self._outer = [axis for axis in merged if axis is not self.rows]

    def starts(self) -> Iterator[tuple[int, int]]:
        for place in itertools.product(*(range(axis.length) for axis in self._outer)):
            steps = list(zip(place, self._outer, strict=True))
            yield (
                self._to + sum(index * axis.to_stride for index, axis in steps),
                self._from + sum(index * axis.from_stride for index, axis in steps),
            )

    def rectangle(self, to: int, to_side: int, start: int, from_side: int) -> raw.CUDA_MEMCPY2D:
        # The driver reads whichever of the two address fields the memory type names.
        return raw.CUDA_MEMCPY2D(
            dstMemoryType=to_side, dstHost=to, dstDevice=to, dstPitch=self.rows.to_stride,
            srcMemoryType=from_side, srcHost=start, srcDevice=start, srcPitch=self.rows.from_stride,
            WidthInBytes=self.width, Height=self.rows.length,
        )  # fmt: skip
