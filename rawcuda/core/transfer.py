"""Copies and fills for any layout, in as few driver calls as it allows.

Each function is called with the context current and the memory held.

The driver refuses a copy that starts in pinned memory and runs out of it, as with an array of which a part is
registered. One that waits is then made through a spare array.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.core import waiting
from rawcuda.core.layout import Layout
from rawcuda.core.plan import DEVICE, HOST, End, Plan
from rawcuda.core.queues import Submission
from rawcuda.core.state import ContextState
from rawcuda.core.values import Array
from rawcuda.errors import ArgumentError, CudaError

# Below this, the driver's own way with pageable memory is the quicker.
LEAST_STAGED_BYTES = 32 << 20


class Region(NamedTuple):
    address: int
    layout: Layout

    def select(self, key: object) -> Region:
        offset, layout = self.layout.select(key)
        return Region(self.address + offset, layout)


def write(state: ContextState, target: Region, array: Array) -> None:
    """Copy an array of the target's shape and dtype, after all our queued work, and wait for it."""
    waiting.for_streams(state)
    if array.size and not _carry_out(state, *_upward(target, array), may_refuse=True):
        _carry_out(state, *_upward(target, array.copy()))


def read(state: ContextState, source: Region, out: Array | None = None) -> Array:
    """What the region holds after all our queued work, in a new array or in `out`."""
    waiting.for_streams(state)
    layout = source.layout
    if out is not None and _runs_like(layout, out):
        array = out
    else:
        array = (
            np.empty(layout.shape, layout.dtype, layout.order)
            if layout.is_contiguous
            else _arranged_like(layout)
        )
    if array.size and not _carry_out(state, array, _downward(source, array), may_refuse=array is out):
        array = read(state, source)
    if out is None:
        return array.copy(layout.order) if min(array.strides, default=0) < 0 else array
    if array is not out:
        np.copyto(out, array)
    return out


def queue_write(job: Submission, target: Region, array: Array) -> None:
    if array.size:
        arranged, plan = _upward(target, array)
        if job.is_captured and not np.may_share_memory(arranged, array):
            raise ArgumentError(
                f"a graph reads the array anew at each launch, so it must be laid out as {target.layout} is"
            )
        _queue(job, arranged, plan)


def queue_read(job: Submission, source: Region, out: Array) -> None:
    if not _runs_like(source.layout, out):
        raise ArgumentError(
            f"a queued download needs an array with no gaps, whose axes run as {source.layout}'s do"
        )
    if out.size:
        _queue(job, out, _downward(source, out))


def copy(state: ContextState, target: Region, source: Region, stream: int) -> None:
    """Queue a copy between regions of one shape and dtype."""
    ours, theirs = target.layout.extent(target.address), source.layout.extent(source.address)
    if max(ours.start, theirs.start) < min(ours.stop, theirs.stop):
        _copy_through_the_host(state, target, source, stream)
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
            plan = Plan(
                layout, End(DEVICE, target.address), End(DEVICE, target.address), layout.strides, most_axes=1
            )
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
    plan = Plan(
        target.layout, End(DEVICE, target.address), End(DEVICE, source.address), source.layout.strides
    )
    # cuda.h lets a driver refuse pitches that it did not choose.
    if plan.reverses or not plan.queue(state.cu, stream, may_refuse=True):
        _copy_through_the_host(state, target, source, stream)


def _copy_through_the_host(state: ContextState, target: Region, source: Region, stream: int) -> None:
    state.refuse_in_capture("wait for the device")
    if waiting.is_capturing(state.cu, stream):
        raise ArgumentError("this copy has to go through the host, which a capturing stream cannot record")
    waiting.for_streams(state, only=stream)  # it may be another library's
    write(state, target, read(state, source))


def _upward(target: Region, array: Array) -> tuple[Array, Plan]:
    if not _runs_like(target.layout, array):
        array = _arranged_like(target.layout, array)
    return array, Plan(
        target.layout, End(DEVICE, target.address), End(HOST, array.ctypes.data), array.strides
    )


def _downward(source: Region, array: Array) -> Plan:
    layout = source.layout._replace(strides=array.strides)
    return Plan(layout, End(HOST, array.ctypes.data), End(DEVICE, source.address), source.layout.strides)


def _carry_out(state: ContextState, array: Array, plan: Plan, *, may_refuse: bool = False) -> bool:
    if array.nbytes >= LEAST_STAGED_BYTES:
        from rawcuda.core.staging import try_staged

        if try_staged(state, plan, array):
            return True
    return plan.run(state.cu, may_refuse=may_refuse)


def _queue(job: Submission, array: Array, plan: Plan) -> None:
    job.held.append(array)
    try:
        plan.queue(job.state.cu, job.stream)
    except CudaError as error:
        if error.code == raw.CUDA_ERROR_INVALID_VALUE:
            raise error._reworded(
                f"{error}. A queued copy needs its array pinned in one piece, or not at all"
            ) from None
        raise


def _runs_like(layout: Layout, array: Array) -> bool:
    """Whether the array has no gaps, and its axes lie in the same order and direction as the layout's."""
    if layout.is_contiguous:
        return array.flags.c_contiguous if layout.order == "C" else array.flags.f_contiguous
    return _outer_first(layout, array).flags.c_contiguous


def _outer_first(layout: Layout, array: Array) -> Array:
    turned: Array = array[_flips(layout)].transpose(_axes(layout))
    return turned


def _axes(layout: Layout) -> list[int]:
    return sorted(range(len(layout.shape)), key=lambda axis: -abs(layout.strides[axis]))


def _flips(layout: Layout) -> Any:
    return (*(slice(None, None, -1 if stride < 0 else 1) for stride in layout.strides), ...)


def _arranged_like(layout: Layout, content: Array | None = None) -> Array:
    """A host array without gaps whose axes run as the layout's do; `content` itself, if it is one."""
    axes = _axes(layout)
    if content is None:
        packed = np.empty([layout.shape[axis] for axis in axes], layout.dtype)
    else:
        packed = np.asarray(_outer_first(layout, content), order="C")
    arranged: Array = packed.transpose([axes.index(axis) for axis in range(packed.ndim)])[_flips(layout)]
    return arranged
