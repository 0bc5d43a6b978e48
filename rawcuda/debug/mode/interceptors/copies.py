"""Holds copies, fills and queries to the true bounds of allocations, which the gaps hide from the driver."""

from __future__ import annotations

from typing import Any

from rawcuda import raw
from rawcuda.debug.extents import Extent, extents
from rawcuda.debug.mode.interceptors.graph_nodes import record_captured
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.monitor import Monitor


@intercepts("cuMemPrefetch*", "cuMemAdvise*", "cuPointer*")
def _use_address(monitor: Monitor, real: Real, *arguments: Any) -> int:
    if any(_is_out_of_bounds(monitor, extent) for extent in extents(real.declaration, arguments)):
        return raw.CUDA_ERROR_INVALID_VALUE
    return real(*arguments)


@intercepts("cuMemcpy*", "cuMemset*")
def _copy_or_fill(monitor: Monitor, real: Real, *arguments: Any) -> int:
    used = extents(real.declaration, arguments)
    if any(_is_out_of_bounds(monitor, extent) for extent in used):
        return raw.CUDA_ERROR_INVALID_VALUE
    if not (races := monitor.races):
        return real(*arguments)
    is_async, is_fill = "hStream" in real.declaration.parameters, real.name.startswith("cuMemset")
    stream = arguments[-1] if is_async else raw.CU_STREAM_LEGACY
    if monitor.calls.is_capturing(stream):
        return real(*arguments) or record_captured(monitor, stream, used)
    races.check_pinned_memory(used)
    if not (status := real(*arguments)):
        wait_seconds = monitor.options.launch_wait_ms / 1000
        races.add_copy("the fill" if is_fill else "the copy", stream, used, is_async, wait_seconds)
        races.raise_report()
    return status


def _is_out_of_bounds(monitor: Monitor, extent: Extent) -> bool:
    block = monitor.ledger.block_at(extent.address)
    if block is None or not block.hides_bounds:
        return False
    return bool(block.freed) or not block.usable.holds(extent.address, extent.nbytes)
