"""The state that all the parts of one debugger share."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int, c_ulonglong

from rawcuda import raw
from rawcuda.core.extension import ContextBarrier, FastCalls
from rawcuda.debug.mode.external_memory import ExternalMemory
from rawcuda.debug.mode.kernels.access_map import AccessMap
from rawcuda.debug.mode.kernels.arguments import ArgumentNotes
from rawcuda.debug.mode.kernels.graphs import GraphRecords
from rawcuda.debug.mode.kernels.runner import Runner
from rawcuda.debug.mode.ledger import ContextRecord, Ledger
from rawcuda.debug.mode.options import Options
from rawcuda.debug.mode.ordering.stream_races import StreamRaces
from rawcuda.errors import CudaError
from rawcuda.raw import loader
from rawcuda.raw.calls import note_fault

_CONTEXT_IS_GONE = (raw.CUDA_ERROR_CONTEXT_IS_DESTROYED, raw.CUDA_ERROR_INVALID_CONTEXT)


class Monitor:
    """What one debugger knows. `cu` is the driver behind it, whose calls debug mode does not see."""

    def __init__(self, cu: raw.Api, options: Options) -> None:
        self.cu, self.options, self.calls = cu, options, FastCalls(cu)
        self.process = os.getpid()
        self.ledger = Ledger(options.quarantine_bytes)
        self.external_memory = ExternalMemory(self.ledger)
        self.races = StreamRaces(cu, AccessMap(self.ledger).describe) if options.races else None
        self.arguments = ArgumentNotes(self.ledger, options.exact_views, self.races)
        self.graphs = GraphRecords()
        self.runners: dict[ContextRecord, Runner] = {}
        self._barriers = weakref.WeakKeyDictionary[ContextRecord, ContextBarrier]()
        self._lost_unchecked_count = 0

    @property
    def unchecked_count(self) -> int:
        """The number of accesses of checked kernels that went to unknown memory."""
        return self._lost_unchecked_count + sum(runner.unchecked_count for runner in [*self.runners.values()])

    def context(self, handle: int | None = None) -> ContextRecord:
        """Return the record of a context, by default the current one. Raises CudaError if there is none."""
        if handle is None:
            self.cu.cuCtxGetCurrent(current := raw.CUcontext())
            handle = current.value or 0
        self.cu.cuCtxGetId(handle, number := c_ulonglong())
        with self.ledger.lock:
            contexts = self.ledger.contexts
            return contexts.get(number.value) or contexts.setdefault(
                number.value, ContextRecord(handle, number.value)
            )

    def runner(self, context: ContextRecord) -> Runner:
        """Return the object that runs a context's launches."""
        with self.ledger.lock:
            if context not in self.runners:
                self.runners[context] = Runner(
                    self.cu, context, self.ledger, self.options, self.races, self._note_fault
                )
            return self.runners[context]

    def notice_lost_contexts(self, how: str = "destroyed with its context by other code") -> None:
        """Ask the driver which of the known contexts no longer exist, and record that they are gone."""
        with self.ledger.lock:
            for context in list(self.ledger.contexts.values()):
                status = self.cu.unchecked.cuCtxGetId(context.handle, number := c_ulonglong())
                if status in _CONTEXT_IS_GONE or (not status and number.value != context.id):
                    self.lose_context(context, how)

    def lose_context(self, context: ContextRecord, how: str) -> None:
        self.ledger.lose_context(context, how)
        if runner := self.runners.pop(context, None):
            self._lost_unchecked_count += runner.unchecked_count
        if self.races:
            self.races.forget_context(context.id)

    def wait_for_all_streams(self) -> int:
        """Wait for all work in the current context without invalidating a capture, and return a status."""
        try:
            with capture_mode(self.cu, raw.CU_STREAM_CAPTURE_MODE_RELAXED):
                context = self.context()
                self._barriers.setdefault(context, ContextBarrier(self.cu)).wait()
                if self.races:
                    self.races.host_waited_for_context(context.id)
        except CudaError as error:
            return error.code
        return raw.CUDA_SUCCESS

    def raise_late_reports(self) -> None:
        """Raise KernelError for a mistake that came to light only after its own call had returned."""
        for runner in [*self.runners.values()]:
            runner.finish_overdue_run()
        if self.races:
            self.races.raise_report()

    def describe_running_kernel(self) -> str:
        """Implement `DriverCapabilities.describe_running_kernel`."""
        ask_driver = self.cu.capabilities.describe_running_kernel
        from_driver = ask_driver() if ask_driver else ""
        phrases = (runner.describe_overdue_run(from_driver) for runner in [*self.runners.values()])
        return "; ".join(filter(None, phrases)) or from_driver

    def _note_fault(self, summary: str) -> None:
        for api in loader.loaded():
            if monitor_of(api) is self:
                note_fault(api, summary)


def monitor_of(cu: raw.Api) -> Monitor | None:
    """Return the monitor of a driver that is in debug mode, even behind a wrapper. Otherwise return None."""
    monitor = cu.capabilities.debugger
    return monitor if isinstance(monitor, Monitor) else None


@contextmanager
def capture_mode(cu: raw.Api, mode: int) -> Iterator[int]:
    """Put this thread in a stream capture mode for the `with` block, which gets the previous mode."""
    exchange, other = cu.unchecked.cuThreadExchangeStreamCaptureMode, c_int(mode)
    failed = exchange(other)
    try:
        yield other.value
    finally:
        if not failed and other.value != mode:
            exchange(other)
