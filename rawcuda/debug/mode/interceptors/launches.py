"""Waits for each launch, so that what goes wrong is blamed on it."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from rawcuda import raw
from rawcuda.core.extension import poll_until_done
from rawcuda.debug.mode.interceptors import contexts
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.ledger import ContextRecord
from rawcuda.debug.mode.ranges import Territory
from rawcuda.debug.mode.report import Report
from rawcuda.errors import CudaError
from rawcuda.ptx.names import source_name
from rawcuda.raw.failures import STICKY

if TYPE_CHECKING:
    from rawcuda.debug.mode.monitor import Monitor


@intercepts("cuLaunchKernelEx")
def _launch_ex(monitor: Monitor, real: Real, config: Any, function: int, table: Any, extra: Any) -> int:
    go = partial(real, config, function, table, extra)
    return _launch(monitor, go, function, config[0].hStream.value or 0, table, extra) if config else go()


@intercepts("cuLaunchKernel", "cuLaunchCooperativeKernel")
def _launch_plain(monitor: Monitor, real: Real, function: int, *rest: Any) -> int:
    return _launch(monitor, partial(real, function, *rest), function, *rest[7:])


@intercepts("cuGraphLaunch")
def _launch_graph(monitor: Monitor, real: Real, graph: int, stream: int) -> int:
    go = partial(real, graph, stream)
    if monitor.calls.is_capturing(stream):
        return go()
    monitor.cu.cuStreamGetCtx(stream, handle := raw.CUcontext())
    with monitor.ledger.lock:
        context = contexts.record_of(monitor, handle.value)
    return _run(monitor, go, Report(monitor, None, None), context, stream, [])


def _launch(
    monitor: Monitor, go: Callable[[], int], function: int, stream: int, table: Any, extra: Any = None
) -> int:
    ledger = monitor.ledger
    with ledger.lock:
        contexts.sweep(monitor)
        module, symbol = ledger.functions.get(function, (None, "of another library"))
    report = Report(monitor, source_name(symbol).short, module)
    if module and module.unloaded:
        raise report.of_unloaded()
    if monitor.calls.is_capturing(stream):
        return go()
    if module is None:
        return _run(monitor, go, report, None, stream, [])
    if module.rewritten:
        sizes = [p.nbytes for p in module.rewritten.description.kernels.by_symbol[symbol].parameters]
    else:
        sizes = list(_parameter_sizes(monitor.cu, function))
    words = list(_words(sizes, table, extra))
    if not module.rewritten and (error := report.of_stale_argument(words)):
        raise error
    return _run(monitor, go, report, module.context, stream, words)


def _run(
    monitor: Monitor,
    go: Callable[[], int],
    report: Report,
    context: ContextRecord | None,
    stream: int,
    words: list[int],
) -> int:
    cu, watch = monitor.cu, context and context.watch
    with monitor.launching:  # there is one Watch, so one launch at a time
        if context and watch:
            with contexts.current(cu, context):
                report.territory = Territory(monitor, context, words)
                report.territory.send_to(watch)
        if status := go():
            return status
        try:
            poll_until_done(cu, "cuStreamQuery", [stream], None)
        except CudaError as error:
            if error.code not in STICKY:
                raise
            raise report.of_fault(error, watch.witnesses()[1] if watch else None) from None
        if context and watch and any(witnesses := watch.witnesses()):
            with contexts.current(cu, context):
                refused, unchecked = watch.counts()
            monitor.unchecked_count += unchecked
            if witnesses[0]:
                raise report.of_refusal(witnesses[0], refused, unchecked)
    return raw.CUDA_SUCCESS


def _parameter_sizes(cu: raw.Api, function: int) -> Iterator[int]:
    for index in itertools.count() if cu.supports("cuFuncGetParamInfo") else ():
        if cu.unchecked.cuFuncGetParamInfo(function, index, ctypes.c_size_t(), size := ctypes.c_size_t()):
            return
        yield size.value


def _words(sizes: list[int], table: Any, extra: Any) -> Iterator[int]:
    blocks = [(table[index], size) for index, size in enumerate(sizes)] if table else []
    if extra and not table:
        given = {extra[at]: extra[at + 1] for at in itertools.takewhile(lambda at: extra[at], range(0, 6, 2))}
        if size := given.get(raw.CU_LAUNCH_PARAM_BUFFER_SIZE):
            blocks = [
                (given.get(raw.CU_LAUNCH_PARAM_BUFFER_POINTER), ctypes.c_size_t.from_address(size).value)
            ]
    for address, nbytes in blocks:
        if address:
            yield from (ctypes.c_uint64 * (nbytes // 8)).from_address(address)
