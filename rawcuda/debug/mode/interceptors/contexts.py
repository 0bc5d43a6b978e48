"""Follows the lives of contexts, because their memory and modules are destroyed with them."""

from __future__ import annotations

from typing import Any

from rawcuda.core.extension import primary_handle
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.monitor import Monitor
from rawcuda.debug.mode.places import here


@intercepts("cuCtxCreate", "cuCtxCreate_v3020", "cuCtxCreate_v11040", "cuDevicePrimaryCtxRetain")
def _create(monitor: Monitor, real: Real, handle: Any, *rest: Any) -> int:
    with monitor.ledger.lock:
        monitor.notice_lost_contexts()
        if not (status := real(handle, *rest)):
            monitor.context(handle[0].value).retains.append(here())
    return status


@intercepts("cuCtxDestroy")
def _destroy(monitor: Monitor, real: Real, handle: int) -> int:
    with monitor.ledger.lock:
        if not (status := real(handle)):
            for context in [record for record in monitor.ledger.contexts.values() if record.handle == handle]:
                monitor.lose_context(context, f"destroyed with its context at {here()}")
    return status


@intercepts("cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset")
def _release(monitor: Monitor, real: Real, device: int) -> int:
    with monitor.ledger.lock:
        monitor.notice_lost_contexts()
        handle = primary_handle(monitor.cu, device)
        if not (status := real(device)):
            for context in monitor.ledger.contexts.values():
                if context.handle == handle and context.retains:
                    context.retains.pop()
            monitor.notice_lost_contexts(f"destroyed with its context at {here()}")
    return status
