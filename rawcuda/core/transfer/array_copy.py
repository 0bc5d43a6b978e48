"""Copies between a CUDA array and ordinary memory. Callers must be inside a `Submission`."""

from __future__ import annotations

import numpy as np

from rawcuda import raw
from rawcuda.core.lifetime.synchronize import refuse_if_capturing, wait_for_our_work, wait_for_stream
from rawcuda.core.memory.cuda_array import CudaArray
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.transfer.copy_plan import DEVICE, HOST
from rawcuda.core.types.dtypes import Array, is_same_type
from rawcuda.core.types.layout import Region
from rawcuda.core.types.numbers import ConversionError


def write(job: Submission, array: CudaArray, content: Array, *, after_all: bool) -> None:
    """Copy from a host array in C order that has the right shape and dtype, and wait for the copy.

    It comes after the work in the job's stream or, with `after_all`, after all of rawcuda's work.
    """
    _copy_with_host(job, array, content, after_all, is_write=True)


def read(job: Submission, array: CudaArray, *, after_all: bool) -> Array:
    """Return what a CUDA array holds. `after_all` has the same meaning as for `write`."""
    layout = array.texels.layout
    _copy_with_host(job, array, content := np.empty(layout.shape, layout.dtype), after_all, is_write=False)
    return content


def queue_with_device(job: Submission, array: CudaArray, region: Region, *, is_write: bool) -> None:
    """Queue a copy from a region of device memory or, unless `is_write`, to it."""
    texels, layout = array.texels, region.layout
    if layout.shape != texels.layout.shape or not is_same_type(layout.dtype, texels.layout.dtype):
        raise ConversionError(f"takes {texels.layout}, got {layout}")
    depth, height = (1, 1, *texels.shape[:-1])[-2:]
    plane_stride, pitch = (0, 0, *layout.strides[: len(texels.shape) - 1])[-2:]
    pitch = pitch if height > 1 else plane_stride if depth > 1 else texels.row_bytes
    plane_stride = plane_stride if depth > 1 else pitch * height
    has_ordered_rows = (
        pitch >= texels.row_bytes and plane_stride >= pitch * height and not plane_stride % pitch
    )
    if not (has_ordered_rows and texels._replace(layout=layout).has_packed_rows):
        raise ConversionError(
            f"takes an array in C order whose only gaps are between rows, got strides {layout.strides}"
        )
    if pitch > (limit := job.state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_MAX_PITCH)):
        raise ConversionError(
            f"takes rows that are at most {limit:,} bytes apart, got strides {layout.strides}"
        )
    _queue(job, array, DEVICE, region.address, pitch, plane_stride // pitch, is_write)


def _copy_with_host(
    job: Submission, array: CudaArray, content: Array, after_all: bool, *, is_write: bool
) -> None:
    job.state.refuse_in_capture("wait for the device")
    refuse_if_capturing(job.state, job.stream, "wait for it")
    if after_all:
        wait_for_our_work(job.state)
    else:
        wait_for_stream(job.state, job.stream)
    height = (1, *array.texels.shape)[-2]
    try:
        _queue(job, array, HOST, content.ctypes.data, array.texels.row_bytes, height, is_write)
    finally:
        job.state.cu.cuStreamSynchronize(job.stream)


def _queue(
    job: Submission, array: CudaArray, side: int, address: int, pitch: int, plane_rows: int, is_write: bool
) -> None:
    depth, height = (1, 1, *array.texels.shape[:-1])[-2:]
    ours, theirs = ("dst", "src") if is_write else ("src", "dst")
    fields = {
        f"{ours}MemoryType": raw.CU_MEMORYTYPE_ARRAY,
        f"{ours}Array": array.handle,
        f"{theirs}MemoryType": side,
        f"{theirs}{'Host' if side == HOST else 'Device'}": address,
        f"{theirs}Pitch": pitch,
        f"{theirs}Height": plane_rows,
    }
    box = raw.CUDA_MEMCPY3D(**fields, WidthInBytes=array.texels.row_bytes, Height=height, Depth=depth)
    job.state.cu.cuMemcpy3DAsync(box, job.stream)
