"""Many copies between device arrays, in one driver call where that gives the same result as a loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, ValuesView
from ctypes import POINTER, c_size_t

import numpy as np

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import order_after
from rawcuda.core.operands import Operands
from rawcuda.core.ordering.streams import StreamLike, resolve_stream
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.transfer import copy
from rawcuda.core.types.dtypes import Array, is_same_type
from rawcuda.core.types.layout import Layout, Region
from rawcuda.core.types.numbers import ConversionError, error_prefix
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
        operands = Operands(job)
        to_regions = _regions(operands, "targets", to_arrays, writes=True)
        from_regions = _regions(operands, "sources", from_arrays, writes=False)
        table = _table_of(to_regions, from_regions)
        with error_prefix("copy_batch"):
            operands.secure()
        if table is None or _has_overlap(table):
            for target, source in zip(to_regions, from_regions, strict=True):
                copy.copy(job.state, target, source, job.stream)
        elif table.size and not job.is_captured and job.state.part(_driver_has_batches):
            _queue_batch(job.state, table, job.stream)
        else:  # A graph cannot record a batch.
            for to, start, nbytes in table.T.tolist():
                job.state.cu.cuMemcpyDtoDAsync(to, start, nbytes, job.stream)


def _listed(name: str, arrays: object) -> list[object]:
    if not isinstance(arrays, Sequence | Iterator | ValuesView):
        raise ArgumentError(f"{name} is a list of arrays, got {describe(arrays)}")
    return list(arrays)


def _regions(operands: Operands, name: str, arrays: list[object], *, writes: bool) -> list[Region]:
    regions = []
    try:
        for array in arrays:
            regions.append(operands.add(array, writes=writes))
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


def _queue_batch(state: ContextState, table: Array, stream: int) -> None:
    if stream == raw.CU_STREAM_LEGACY:
        # The default stream takes no batch. It waits for the context's own stream, which takes its place.
        order_after(state.cu, state.streams.own, [stream])
        _queue_batch(state, table, state.streams.own)
        order_after(state.cu, stream, [state.streams.own])
        return
    targets, sources, sizes = (row.ctypes.data_as(POINTER(c_size_t)) for row in table)
    attributes = raw.CUmemcpyAttributes(raw.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM)
    state.cu.cuMemcpyBatchAsync_v12080(
        targets, sources, sizes, table.shape[1], attributes, c_size_t(0), 1, c_size_t(), stream
    )
