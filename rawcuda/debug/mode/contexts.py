"""Follows contexts, since their memory and modules go with them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int, c_uint, c_ulonglong
from typing import TYPE_CHECKING, Any

from rawcuda import raw
from rawcuda.debug.mode.ledger import ContextRecord
from rawcuda.debug.mode.places import here
from rawcuda.debug.mode.table import Real, intercepts

if TYPE_CHECKING:
    from rawcuda.debug.mode.debugger import Debugger

_GONE = (raw.CUDA_ERROR_CONTEXT_IS_DESTROYED, raw.CUDA_ERROR_INVALID_CONTEXT)


@intercepts("cuCtxCreate", "cuCtxCreate_v3020", "cuCtxCreate_v11040", "cuDevicePrimaryCtxRetain")
def _create(debugger: Debugger, real: Real, handle: Any, *rest: Any) -> int:
    with debugger.ledger.lock:
        sweep(debugger)
        if not (status := real(handle, *rest)):
            record_of(debugger, handle[0].value).holds.append(here())
    return status


@intercepts("cuCtxDestroy")
def _destroy(debugger: Debugger, real: Real, handle: int) -> int:
    with debugger.ledger.lock:
        if not (status := real(handle)):
            for record in [record for record in debugger.ledger.contexts.values() if record.handle == handle]:
                debugger.ledger.lose(record, f"destroyed with its context at {here()}")
    return status


@intercepts("cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset")
def _release(debugger: Debugger, real: Real, device: int) -> int:
    with debugger.ledger.lock:
        sweep(debugger)
        handle = _primary_handle(debugger.cu, device)
        if not (status := real(device)):
            for record in debugger.ledger.contexts.values():
                if record.handle == handle and record.holds:
                    record.holds.pop()
            sweep(debugger, f"destroyed with its context at {here()}")
    return status


def record_of(debugger: Debugger, handle: int | None = None) -> ContextRecord:
    """Of a context; by default, of the current one."""
    if handle is None:
        debugger.cu.cuCtxGetCurrent(current := raw.CUcontext())
        handle = current.value or 0
    debugger.cu.cuCtxGetId(handle, number := c_ulonglong())
    return debugger.ledger.contexts.setdefault(number.value, ContextRecord(handle, number.value))


def sweep(debugger: Debugger, how: str = "destroyed with its context by other code") -> None:
    """Notice the contexts that have gone."""
    for record in list(debugger.ledger.contexts.values()):
        status = debugger.cu.unchecked.cuCtxGetId(record.handle, number := c_ulonglong())
        if status in _GONE or (not status and number.value != record.id):
            debugger.ledger.lose(record, how)


@contextmanager
def current(cu: raw.Api, record: ContextRecord) -> Iterator[None]:
    cu.cuCtxPushCurrent(record.handle)
    try:
        yield
    finally:
        cu.unchecked.cuCtxPopCurrent(raw.CUcontext())


def _primary_handle(cu: raw.Api, device: int) -> int | None:
    """Only a retain tells, and that must not start a context."""
    failed = cu.unchecked.cuDevicePrimaryCtxGetState(device, c_uint(), is_active := c_int())
    if (
        failed
        or not is_active.value
        or cu.unchecked.cuDevicePrimaryCtxRetain(handle := raw.CUcontext(), device)
    ):
        return None
    cu.unchecked.cuDevicePrimaryCtxRelease(device)
    return handle.value
