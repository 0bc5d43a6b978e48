"""Runs the launches of one context one at a time, and raises KernelError for their mistakes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from rawcuda import raw
from rawcuda.core.extension import poll_until_done
from rawcuda.debug.driver_queries import made_current
from rawcuda.debug.extents import Extent
from rawcuda.debug.mode.kernels import report
from rawcuda.debug.mode.kernels.arguments import KernelCall
from rawcuda.debug.mode.kernels.checker import Checker
from rawcuda.debug.mode.kernels.run import Run
from rawcuda.debug.mode.kernels.watch import Watch
from rawcuda.debug.mode.ledger import ContextRecord, Ledger
from rawcuda.debug.mode.options import Options
from rawcuda.debug.mode.ordering.stream_races import StreamRaces
from rawcuda.debug.mode.places import here
from rawcuda.debug.mode.tally import TALLY
from rawcuda.errors import CudaError, KernelError, WaitTimeoutError
from rawcuda.raw.calls import reason_in_log
from rawcuda.raw.failures import STICKY

# This is the `what` of a graph, whose calls were made earlier than its launch.
GRAPH = "a graph"
_ALIGNMENT_ADVICE = "if the kernel counts on aligned allocations, set debug mode's guard_alignment"


class Runner:
    """The one launch at a time of a context, whose kernels all report to the same place.

    A launch that outlasts `launch_wait_ms` is *overdue*. Its call returns, so that the program's own timeouts
    still work. Later launches are queued behind it and join its `Run`, and a later wait reports on them all.
    """

    def __init__(
        self,
        cu: raw.Api,
        context: ContextRecord,
        ledger: Ledger,
        options: Options,
        races: StreamRaces | None,
        note_fault: Callable[[str], None],
    ) -> None:
        """`note_fault` is told of a kernel's fault, so that later errors can quote it."""
        self.checker = Checker(ledger, options)
        self.unchecked_count = 0
        self._cu, self._context, self._ledger, self._options = cu, context, ledger, options
        self._races, self._note_fault = races, note_fault
        self._has_unseen_launches = False
        self._lock, self._watch_lock = threading.RLock(), threading.Lock()
        self._watch: Watch | None = None
        self._done = raw.CUevent()  # This is recorded after each launch.
        self._is_idle = True  # Neither an overdue launch nor the copies for a failed one can be running.

    def watch(self) -> Watch:
        """Return what the context's rewritten kernels read and report to. The context must be current."""
        with self._watch_lock:
            self._watch = self._watch or Watch(self._cu, self._ledger)
            return self._watch

    def run(
        self,
        launch: Callable[[], int],
        stream: int,
        what: str,
        calls: Sequence[KernelCall],
        copies: Sequence[Extent] = (),
    ) -> int:
        """Call `launch`, which queues `calls` and `copies` on a stream, and wait. Return its status."""
        cu = self._cu
        with self._lock:
            self.finish_overdue_run()
            overdue = self.checker.run
            place = here() if what == GRAPH or not calls else calls[0].place
            run = overdue or Run(self._ledger, what, stream, place, self._races is not None)
            with made_current(cu, self._context.handle):
                if overdue:
                    run.footprint = None  # The accesses of several launches cannot be told apart.
                if not self._done:
                    cu.cuEventCreate(self._done, raw.CU_EVENT_DISABLE_TIMING)
                if not self._is_idle:
                    cu.cuStreamWaitEvent(stream, self._done, 0)
                self._is_idle = False
                run.add_launch(cu, calls)
                if self._watch:
                    self._watch.prepare(run, calls, stream)
            if self._races:
                self._races.check_pinned_memory(copies)
                is_known = (calls or copies) and all(call.kernel.module.is_checked for call in calls)
                if overdue or not is_known:
                    self._races.add_unknown_launch()
            if run.footprint is not None:
                for extent in copies:
                    run.footprint.add_extent(extent)
            self.checker.run = run
            try:
                status = launch()
            finally:
                cu.unchecked.cuEventRecord(self._done, stream)
            if not status:
                self._count(calls)
            if status and not overdue:
                self.checker.run = None
            elif not overdue:
                self._finish(run, self._options.launch_wait_ms / 1000)
            return status

    def expect_unseen_launches(self) -> None:
        """Note that another library has captured a kernel. Its replays must not see stale bounds."""
        with self._lock, made_current(self._cu, self._context.handle):
            if self._watch and not (self._has_unseen_launches or self.checker.run):
                self._watch.clear()
            self._has_unseen_launches = True

    def finish_overdue_run(self) -> None:
        """Raise KernelError if an overdue run has ended since the last call, and has made a mistake."""
        if self.checker.run and self._lock.acquire(blocking=False):
            try:
                if run := self.checker.run:
                    run.footprint = None  # The program has gone on meanwhile, so the order is out of date.
                    self._finish(run, 0)
            finally:
                self._lock.release()

    def describe_overdue_run(self, from_driver: str) -> str:
        """Say what is running, or return "". `from_driver` is what the driver itself says, if anything."""
        run = self.checker.run
        return f"{from_driver or f'{run.what} is running'}; it was launched at {run.place}" if run else ""

    def _count(self, calls: Sequence[KernelCall]) -> None:
        reason = (
            "there is no PTX that can be checked" if self._options.check_kernels else "check_kernels is off"
        )
        for call in calls:
            TALLY.add_launch(call.kernel.symbol, "" if call.kernel.module.is_checked else reason)

    def _finish(self, run: Run, timeout: float) -> None:
        """Wait for a run and report on it. If it does not end in time, leave it overdue."""
        try:
            poll_until_done(self._cu, "cuEventQuery", [self._done], timeout)
        except WaitTimeoutError:
            if self._races:
                self._races.add_unknown_launch()
            return
        except CudaError as error:
            self.checker.run = None
            if error.code in STICKY:
                raise self._fault_error(run, error) from None
            raise
        self.checker.run, self._is_idle = None, True
        if self._watch and (self._watch.has_findings or self._has_unseen_launches):
            with made_current(self._cu, self._context.handle):
                self._watch.collect(run, self._context)
                if self._has_unseen_launches:
                    self._watch.clear()
        self.unchecked_count += run.unchecked_count
        if self._races and run.footprint is not None:
            self._races.add_launch(run.what, run.stream, run.place, run.footprint, run.describe)
        if run.mistake:
            raise report.mistake_error(run)
        if self._races:
            self._races.raise_report()

    def _fault_error(self, run: Run, fault: CudaError) -> KernelError:
        reason, suspect = reason_in_log(self._cu, "cuEventQuery", fault.code), None
        if self._watch:
            run.mistake, suspect = self._watch.witnessed(run, self._context)
        is_misaligned = self._options.guard_pages and fault.code == raw.CUDA_ERROR_MISALIGNED_ADDRESS
        advice = [_ALIGNMENT_ADVICE] if is_misaligned else []
        self._note_fault(f"{run.what}, launched at {run.place}, faulted with {fault.name}")
        return report.fault_error(run, fault, reason, suspect, advice)
