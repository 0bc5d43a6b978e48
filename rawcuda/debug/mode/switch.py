"""The public functions that turn debug mode on for the whole process, and that ask it questions."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from contextlib import ExitStack

from rawcuda import raw
from rawcuda.core.extension import STATES
from rawcuda.core.types.location import exact_address
from rawcuda.debug.mode.debugger import LOG, Debugger
from rawcuda.debug.mode.leaks import Leak, find_leaks, finish_queued_work, summary
from rawcuda.debug.mode.ledger import Grant
from rawcuda.debug.mode.monitor import Monitor, monitor_of
from rawcuda.debug.mode.options import Options
from rawcuda.errors import ArgumentError, CudaError, DriverError
from rawcuda.raw import loader
from rawcuda.raw.calls import has_faulted
from rawcuda.spans import BEYOND_ANY_MEMORY


def enable(**options: int) -> None:
    """Turn debug mode on for every named driver, in this process and its children.

    Call it before any context is made, or it raises DriverError. The options and their defaults are:

    check_kernels=True: check each access of a kernel against the object that its pointer came from.
    exact_views=False: check it against the very view that was passed, and not the whole buffer or storage.
    races=False: report unordered uses of memory by two streams and, on the CPU driver, by two threads.
    uninitialized=False: on the CPU driver, report the use of a value that was never written.
    all=False: turn on exact_views, races and uninitialized.
    guard_pages=False: end each device allocation at unmapped addresses, which works for cubins too.
    guard_alignment=1: with guard pages, round the size of each allocation up to a multiple of this.
    quarantine_bytes=2**28: hold back this much freed memory, so that its addresses are not reused.
    launch_wait_ms=5000: wait this long for each launch. A later wait reports the mistakes of a slower one.
    leak_report=True: at exit, print what was never closed.
    trace=False: print each driver call. The calls always go to the logger "rawcuda.driver".
    cupti=True: under `rawcuda debug` and the pytest plugin, keep a history of other libraries' driver calls.
    """
    wanted = Options.checked(options)
    named = [api for api in loader.loaded() if loader.name_of(api)]
    if named and all((monitor := monitor_of(api)) and monitor.options == wanted for api in named):
        return
    if any(api in named for api, _ in list(STATES)):
        raise DriverError("debug mode must be chosen before any context is made; or set RAWCUDA_DEBUG=1")
    os.environ["RAWCUDA_DEBUG"] = wanted.as_text()
    loader.wrap_named(debugged)


def debugged(driver: raw.Driver) -> Debugger:
    """Return a driver in debug mode, with the options that RAWCUDA_DEBUG gives."""
    options = Options.from_text(os.environ["RAWCUDA_DEBUG"])
    debugger = Debugger(driver, **options._asdict())
    atexit.register(_report_at_exit, debugger)
    if options.trace and not LOG.handlers:
        LOG.addHandler(logging.StreamHandler())
        LOG.setLevel(logging.DEBUG)
    return debugger


def declare(
    address: int, nbytes: int, *, read_only: bool = False, driver: str | raw.Driver | None = None
) -> ExitStack:
    """Tell debug mode that kernels may use a range of memory that it does not know.

    This holds until the result is closed, or its `with` block ends. Outside debug mode it does nothing.
    """
    start, undo = exact_address(address), ExitStack()
    if not isinstance(nbytes, int) or not 0 < nbytes < 2**64 - start:
        raise ArgumentError(f"a declared range has a positive number of bytes, got {nbytes!r}")
    if (monitor := monitor_of(raw.load(driver))) and start < BEYOND_ANY_MEMORY:
        grant = Grant(start, min(nbytes, BEYOND_ANY_MEMORY - start), "a declared range", not read_only)
        monitor.ledger.grant(grant)
        undo.callback(monitor.ledger.revoke, grant)
    return undo


def leaks(*, driver: str | raw.Driver | None = None) -> list[Leak]:
    """Collect garbage, and return the allocations, modules and contexts that are still open."""
    return find_leaks(_require_monitor(driver))


def unchecked_accesses(*, driver: str | raw.Driver | None = None) -> int:
    """Return how many accesses of checked kernels have gone to memory that debug mode does not know."""
    return _require_monitor(driver).unchecked_count


def _require_monitor(driver: str | raw.Driver | None) -> Monitor:
    cu = raw.load(driver)
    if (monitor := monitor_of(cu)) is None:
        raise DriverError(f"{cu.driver.location} is not in debug mode; set RAWCUDA_DEBUG=1")
    return monitor


def _report_at_exit(debugger: Debugger) -> None:
    monitor = _require_monitor(debugger)
    if os.getpid() != monitor.process or has_faulted(raw.load(debugger)):
        return
    try:
        monitor.raise_late_reports()
        finish_queued_work(monitor)
    except CudaError as error:  # The program never waited for the work that this is about.
        print(f"rawcuda: {error}", file=sys.stderr)
        return
    if monitor.options.leak_report and (found := find_leaks(monitor)):
        print("rawcuda: never closed:", *summary(found), sep="\n  ", file=sys.stderr)
