"""Hands each launch to its context's `Runner`, which waits for it so that its mistakes are blamed on it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from rawcuda import raw
from rawcuda.debug.extents import Extent
from rawcuda.debug.mode.interceptors.graph_nodes import record_captured
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.kernels import report
from rawcuda.debug.mode.kernels.arguments import KernelCall
from rawcuda.debug.mode.kernels.graphs import EventRecord
from rawcuda.debug.mode.kernels.runner import GRAPH
from rawcuda.debug.mode.ledger import ContextRecord
from rawcuda.debug.mode.monitor import Monitor


@intercepts("cuLaunchKernelEx")
def _launch_ex(monitor: Monitor, real: Real, config: Any, function: int, table: Any, extra: Any) -> int:
    launch = partial(real, config, function, table, extra)
    if not config:
        return launch()
    return launch_kernel(monitor, launch, function, config[0].hStream.value or 0, table, extra)


@intercepts("cuLaunchKernel", "cuLaunchCooperativeKernel")
def _launch_plain(monitor: Monitor, real: Real, function: int, *rest: Any) -> int:
    return launch_kernel(monitor, partial(real, function, *rest), function, *rest[7:])


@intercepts("cuGraphLaunch")
def _launch_graph(monitor: Monitor, real: Real, graph: int, stream: int) -> int:
    work = monitor.graphs.work_in(graph)
    if monitor.calls.is_capturing(stream):
        return real(graph, stream) or record_captured(monitor, stream, work)
    monitor.notice_lost_contexts()
    calls = [item for item in work if isinstance(item, KernelCall) and not item.kernel.module.context.is_gone]
    context = calls[0].kernel.module.context if calls else _context_of(monitor, stream)
    monitor.external_memory.update_ledger()
    copies = [item for item in work if isinstance(item, Extent)]
    status = monitor.runner(context).run(partial(real, graph, stream), stream, GRAPH, calls, copies)
    if not status and monitor.races:
        # A graph counts as one piece of work, so each of its events counts as coming after all of it.
        for record in (item for item in work if isinstance(item, EventRecord)):
            monitor.races.record_event(record.event, stream)
    return status


def launch_kernel(
    monitor: Monitor, launch: Callable[[], int], function: int, stream: int, table: Any, extra: Any = None
) -> int:
    """Call `launch`, which queues a function with the arguments in `table` or `extra`, and check it."""
    monitor.notice_lost_contexts()
    kernel = monitor.ledger.kernels.get(function)
    if kernel and kernel.module.unloaded:
        raise report.unloaded_module_error(kernel)
    calls = [monitor.arguments.read(monitor.cu, kernel, function, table, extra)] if kernel else []
    if monitor.calls.is_capturing(stream):
        return launch() or record_captured(monitor, stream, calls)
    if (
        kernel
        and not kernel.module.is_checked
        and (error := report.stale_argument_error(calls[0], monitor.ledger))
    ):
        raise error
    monitor.external_memory.update_ledger()
    context = kernel.module.context if kernel else _context_of(monitor, stream)
    return monitor.runner(context).run(
        launch, stream, f"kernel {kernel.name if kernel else 'of another library'}", calls
    )


def _context_of(monitor: Monitor, stream: int) -> ContextRecord:
    monitor.cu.cuStreamGetCtx(stream, handle := raw.CUcontext())
    return monitor.context(handle.value)
