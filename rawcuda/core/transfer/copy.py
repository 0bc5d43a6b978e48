"""Copies and fills for any layout, in as few driver calls as the layout allows.

Callers must have made the context current, and must hold the leases of the memory.

The driver refuses a copy that starts in pinned memory and runs out of it, as it would with an array of which
only a part is registered. A synchronous copy is then made through a temporary array.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.synchronize import refuse_if_capturing, wait_for_our_work, wait_for_stream
from rawcuda.core.memory.pointer_queries import memory_kind
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.transfer.copy_plan import DEVICE, HOST, End, Plan
from rawcuda.core.transfer.staged_copy import MIN_STAGED_BYTES, try_staged
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Layout, Region
from rawcuda.errors import ArgumentError, CudaError, reworded


def write(state: ContextState, target: Region, array: Array, stream: int | None = None) -> None:
    """Copy an array of the target's shape and dtype to the device, and wait for the copy.

    The copy comes after the work in `stream` or, without one, after all of rawcuda's work.
    """
    stream = _wait_before_copy(state, stream)
    if array.size and not _run(state, *_plan_upload(target, array), stream, may_refuse=True):
        _run(state, *_plan_upload(target, array.copy()), stream)


def read(state: ContextState, source: Region, out: Array | None = None, stream: int | None = None) -> Array:
    """Return what a region holds, in `out` or in a new array.

    `stream` has the same meaning as for `write`.
    """
    stream, layout = _wait_before_copy(state, stream), source.layout
    if out is not None and is_arranged_like(layout, out):
        array = out
    elif layout.is_contiguous:
        array = _empty(layout)
    else:
        array = _arranged_like(layout)
    if array.size and not _run(state, array, _plan_download(source, array), stream, may_refuse=array is out):
        array = read(state, source, None, stream)
    if out is None:
        return array.copy(layout.order) if min(array.strides, default=0) < 0 else array
    if array is not out:
        np.copyto(out, array)
    return out


def queue_write(job: Submission, target: Region, array: Array) -> None:
    """Queue a copy to the device. An array that is arranged otherwise than the target is rearranged now."""
    if array.size:
        arranged, plan = _plan_upload(target, array)
        if job.is_captured and not np.may_share_memory(arranged, array):
            raise ArgumentError(
                f"a graph reads the array anew at each launch, so it must be laid out as {target.layout} is"
            )
        _queue(job, arranged, plan)


def queue_read(job: Submission, source: Region, out: Array) -> None:
    """Queue a copy from the device into an array that is arranged as the source is."""
    if not is_arranged_like(source.layout, out):
        raise ArgumentError(
            f"a queued download needs an array with no gaps, whose axes run as {source.layout}'s do"
        )
    if out.size:
        _queue(job, out, _plan_download(source, out))


def copy(state: ContextState, target: Region, source: Region, stream: int) -> None:
    """Queue a copy between two regions of the same shape and dtype, which may overlap."""
    ours, theirs = target.extent, source.extent
    if max(ours.start, theirs.start) < min(ours.stop, theirs.stop):
        _copy_through_host(state, target, source, stream)
    elif ours:
        _copy_disjoint(state, target, source, stream)


def fill(state: ContextState, target: Region, element: bytes, stream: int) -> None:
    """Queue the work that sets every element of a region to the same bytes."""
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
                layout, End(DEVICE, target.address), End(DEVICE, target.address), layout.strides, max_axes=1
            )
            for to, _ in plan.starts():
                if plan.rows.length == 1:
                    set_run(to, value, plan.width // unit, stream)
                else:
                    set_rows(to, plan.rows.to_stride, value, plan.width // unit, plan.rows.length, stream)
            return

    # The driver repeats at most 4 bytes. So this sets one element, and then doubles the part that is set, one
    # axis at a time.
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
            _copy_disjoint(state, to_part, from_part, stream)
            done += count
        key[axis] = slice(None)


def _wait_before_copy(state: ContextState, stream: int | None) -> int:
    """Wait for the work that a synchronous copy comes after, and return the stream to copy on."""
    if stream is not None:
        wait_for_stream(state, stream)
        return stream
    wait_for_our_work(state)
    if not state.calls.is_capturing(raw.CU_STREAM_LEGACY):
        return int(raw.CU_STREAM_LEGACY)
    # Using the default stream now would invalidate another library's capture of a blocking stream.
    refuse_if_capturing(state, state.streams.own, "wait for it")
    return state.streams.own


def _copy_disjoint(state: ContextState, target: Region, source: Region, stream: int) -> None:
    plan = Plan(
        target.layout, End(DEVICE, target.address), End(DEVICE, source.address), source.layout.strides
    )
    # cuda.h lets a driver refuse pitches that it did not choose.
    if plan.reverses or not plan.queue(state.cu, stream, may_refuse=True):
        _copy_through_host(state, target, source, stream)


def _copy_through_host(state: ContextState, target: Region, source: Region, stream: int) -> None:
    state.refuse_in_capture("wait for the device")
    if state.calls.is_capturing(stream):
        raise ArgumentError("this copy has to go through the host, which a capturing stream cannot record")
    wait_for_stream(state, stream)  # This may be another library's stream, which the waits below leave out.
    write(state, target, read(state, source))


def _plan_upload(target: Region, array: Array) -> tuple[Array, Plan]:
    """Return the array to copy from, which may be a rearranged copy, and the plan."""
    if not is_arranged_like(target.layout, array):
        array = _arranged_like(target.layout, array)
    return array, Plan(
        target.layout, End(DEVICE, target.address), End(HOST, array.ctypes.data), array.strides
    )


def _plan_download(source: Region, array: Array) -> Plan:
    layout = source.layout._replace(strides=array.strides)
    return Plan(layout, End(HOST, array.ctypes.data), End(DEVICE, source.address), source.layout.strides)


def _run(state: ContextState, array: Array, plan: Plan, stream: int, *, may_refuse: bool = False) -> bool:
    if array.nbytes >= MIN_STAGED_BYTES and try_staged(state, plan, array, stream):
        return True
    return plan.run(state.cu, stream, may_refuse=may_refuse)


def _queue(job: Submission, array: Array, plan: Plan) -> None:
    if job.capture and not memory_kind(job.state.cu, array.ctypes.data):
        job.capture.require_outside_body("a copy of host memory that is not pinned")
    job.held.append(array)
    try:
        plan.queue(job.state.cu, job.stream)
    except CudaError as error:
        if error.code == raw.CUDA_ERROR_INVALID_VALUE:
            raise reworded(
                error, f"{error}. A queued copy needs its array pinned in one piece, or not at all"
            ) from None
        raise


def _empty(layout: Layout) -> Array:
    try:
        return np.empty(layout.shape, layout.dtype, layout.order)
    except ValueError as error:  # A buffer without elements can have other axes that are too long for NumPy.
        raise ArgumentError(f"NumPy cannot make an array for {layout}: {error}") from None


def is_arranged_like(layout: Layout, array: Array) -> bool:
    """Return whether an array has no gaps, and its axes have the same order and direction as the layout's."""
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
    """Return a host array of which `is_arranged_like` is true. It holds `content`, if that is given."""
    axes = _axes(layout)
    if content is None:
        packed = np.empty([layout.shape[axis] for axis in axes], layout.dtype)
    else:
        packed = np.asarray(_outer_first(layout, content), order="C")
    arranged: Array = packed.transpose([axes.index(axis) for axis in range(packed.ndim)])[_flips(layout)]
    return arranged
