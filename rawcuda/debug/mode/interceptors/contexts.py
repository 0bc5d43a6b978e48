"""Follows contexts, since their memory and modules go with them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_ulonglong
from typing import TYPE_CHECKING, Any

from rawcuda import raw
from rawcuda.core.extension import primary_handle
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.ledger import ContextRecord
from rawcuda.debug.mode.places import here

if TYPE_CHECKING:
    from rawcuda.debug.mode.monitor import Monitor

_GONE = (raw.CUDA_ERROR_CONTEXT_IS_DESTROYED, raw.CUDA_ERROR_INVALID_CONTEXT)


@intercepts("cuCtxCreate", "cuCtxCreate_v3020", "cuCtxCreate_v11040", "cuDevicePrimaryCtxRetain")
def _create(monitor: Monitor, real: Real, handle: Any, *rest: Any) -> int:
    with monitor.ledger.lock:
        sweep(monitor)
        if not (status := real(handle, *rest)):
            record_of(monitor, handle[0].value).holds.append(here())
    return status


@intercepts("cuCtxDestroy")
def _destroy(monitor: Monitor, real: Real, handle: int) -> int:
    with monitor.ledger.lock:
        if not (status := real(handle)):
            for record in [record for record in monitor.ledger.contexts.values() if record.handle == handle]:
                monitor.ledger.lose(record, f"destroyed with its context at {here()}")
    return status


@intercepts("cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset")
def _release(monitor: Monitor, real: Real, device: int) -> int:
    with monitor.ledger.lock:
        sweep(monitor)
        handle = primary_handle(monitor.cu, device)
        if not (status := real(device)):
            for record in monitor.ledger.contexts.values():
                if record.handle == handle and record.holds:
                    record.holds.pop()
            sweep(monitor, f"destroyed with its context at {here()}")
    return status


def record_of(monitor: Monitor, handle: int | None = None) -> ContextRecord:
    """Of a context; by default, of the current one."""
    if handle is None:
        monitor.cu.cuCtxGetCurrent(current := raw.CUcontext())
        handle = current.value or 0
    monitor.cu.cuCtxGetId(handle, number := c_ulonglong())
    return monitor.ledger.contexts.setdefault(number.value, ContextRecord(handle, number.value))


def sweep(monitor: Monitor, how: str = "destroyed with its context by other code") -> None:
    """Notice the contexts that have gone."""
    for record in list(monitor.ledger.contexts.values()):
        status = monitor.cu.unchecked.cuCtxGetId(record.handle, number := c_ulonglong())
        if status in _GONE or (not status and number.value != record.id):
            monitor.ledger.lose(record, how)


@contextmanager
def current(cu: raw.Api, record: ContextRecord) -> Iterator[None]:
    cu.cuCtxPushCurrent(record.handle)
    try:
        yield
    finally:
        cu.unchecked.cuCtxPopCurrent(raw.CUcontext())
