"""Many copies between device arrays, in one driver call where that gives the same result as a loop."""

from __future__ import annotations

from collections.abc import Iterator
from ctypes import POINTER, c_size_t

import numpy as np

from rawcuda import raw
from rawcuda.core.buffer import Buffer
from rawcuda.core.interop.array_import import read_array, use_library_arrays
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.streams import StreamLike, resolve_stream
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.transfer import copy
from rawcuda.core.types.dtypes import Array, is_same_type
from rawcuda.core.types.layout import Layout, Region
from rawcuda.core.types.location import is_foreign_array, is_host_tensor
from rawcuda.core.types.numbers import ConversionError
from rawcuda.errors import ArgumentError
from rawcuda.text import counted, describe


def copy_batch(context: Resource, targets: object, sources: object, stream: StreamLike) -> None:
    """Queue a copy from each source to its target. Nothing is queued unless every pair is right."""
    to_arrays, from_arrays = _listed("targets", targets), _listed("sources", sources)
    if len(to_arrays) != len(from_arrays):
        raise ArgumentError(
            f"copy_batch got {counted(len(to_arrays), 'target')} and {counted(len(from_arrays), 'source')}"
        )
    with Submission(resolve_stream(context, stream, [*to_arrays, *from_arrays]), context) as job:
        job.resources.clear()  # A graph needs to keep only the arrays.
        to_regions = _regions(job, "targets", to_arrays, writes=True)
        from_regions = _regions(job, "sources", from_arrays, writes=False)
        table = _table_of(to_regions, from_regions)
        if table is not None and _can_batch(job) and not _has_overlap(table):
            _queue_batch(job, table)
        else:
            for target, source in zip(to_regions, from_regions, strict=True):
                copy.copy(job.state, target, source, job.stream)


def operand_region(job: Submission, array: object, *, writes: bool) -> Region:
    """Return the region of a buffer or of another library's array, and keep it valid for the job's work."""
    if isinstance(array, Buffer):
        array._check_context(job.state)
        job.use(array._resource)
        region, is_read_only = array._region, array._resource.read_only
    elif is_foreign_array(array) or is_host_tensor(array):
        found = read_array(job, array)
        if found.adapter:
            use_library_arrays(job, found.adapter, [array])
        else:
            job.held.append(found.owner)
        region, is_read_only = found.region, found.read_only
    else:
        raise ConversionError(f"takes a device array or a pinned one, got {describe(array)}")
    if writes and is_read_only:
        raise ConversionError(f"got a read-only array ({region.layout})")
    return region


def _listed(name: str, arrays: object) -> list[object]:
    if not isinstance(arrays, list | tuple | Iterator):
        raise ArgumentError(f"{name} is a list of arrays, got {describe(arrays)}")
    return list(arrays)


def _regions(job: Submission, name: str, arrays: list[object], *, writes: bool) -> list[Region]:
    regions = []
    try:
        for array in arrays:
            regions.append(operand_region(job, array, writes=writes))
    except ConversionError as error:
        raise ArgumentError(f"copy_batch: {name}[{len(regions)}] {error}") from None
    return regions


def _table_of(targets: list[Region], sources: list[Region]) -> Array | None:
    """Check each pair, and return three rows: the target addresses, the source addresses and the sizes.

    Return None if some pair is not one contiguous run of bytes.
    """
    sizes: list[int | None] = []
    previous, nbytes = None, None
    for (_, target), (_, source) in zip(targets, sources, strict=True):
        if (target, source) != previous:  # The pairs of a batch are often all alike.
            previous, nbytes = (target, source), _run_bytes(target, source, len(sizes))
        sizes.append(nbytes)
    if None in sizes:
        return None
    table = np.array([[to for to, _ in targets], [start for start, _ in sources], sizes], np.uint64)
    return table.compress(table[2] > 0, axis=1)


def _run_bytes(target: Layout, source: Layout, index: int) -> int | None:
    if target.shape != source.shape or not is_same_type(target.dtype, source.dtype):
        raise ArgumentError(
            f"copy_batch cannot copy sources[{index}], {source}, to {target}: shape and dtype must match"
        )
    is_one_run = target.is_contiguous and source._replace(order=target.order).is_contiguous
    return target.nbytes if is_one_run else None


def _can_batch(job: Submission) -> bool:
    """The driver has had batches since CUDA 12.8. Neither a graph nor the default stream takes them."""
    is_plain_stream = not job.is_captured and job.stream != raw.CU_STREAM_LEGACY
    return is_plain_stream and job.state.part(_driver_has_batches)


def _driver_has_batches(state: ContextState) -> bool:
    return state.cu.supports("cuMemcpyBatchAsync_v12080")


def _has_overlap(table: Array) -> bool:
    """Return whether a target overlaps another target or any source. A batch is copied in no set order."""
    targets, sources, sizes = table
    starts, ends = np.sort(targets), np.sort(targets + sizes)
    if (starts[1:] < ends[:-1]).any():
        return True
    # A source is clear if as many targets have ended by its start as have begun before its end.
    return bool((ends.searchsorted(sources, "right") != starts.searchsorted(sources + sizes)).any())


def _queue_batch(job: Submission, table: Array) -> None:
    if count := table.shape[1]:
        rows = (row.ctypes.data_as(POINTER(c_size_t)) for row in table)
        attributes = raw.CUmemcpyAttributes(raw.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM)
        job.state.cu.cuMemcpyBatchAsync_v12080(
            *rows, count, attributes, c_size_t(0), 1, c_size_t(), job.stream
        )
