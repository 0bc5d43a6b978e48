"""Turns debug mode on for the whole process, and asks it things."""

from __future__ import annotations

import atexit
import logging
import os
from contextlib import ExitStack

from rawcuda import raw
from rawcuda.core.extension import STATES
from rawcuda.core.types.location import exact_address
from rawcuda.debug.mode.debugger import Debugger
from rawcuda.debug.mode.leaks import Leak, find_leaks, report_at_exit
from rawcuda.debug.mode.monitor import LOG
from rawcuda.debug.mode.options import Options
from rawcuda.errors import ArgumentError, DriverError
from rawcuda.raw import loader
from rawcuda.spans import Span


def enable(**options: int) -> None:
    """Debug every driver that is named, here and in child processes. Call it before making a context.

    check_kernels=True: rewrite PTX so that it checks its accesses.
    guard_pages=False: end each device allocation against unmapped addresses, which works for cubins too.
    guard_alignment=1: with guard pages, what each allocation's start is a multiple of, besides its size.
    quarantine_bytes=2**28: how much freed memory is held back.
    leak_report=True: at exit, print what was never closed.
    trace=False: print each driver call. They always go to the logger "rawcuda.driver".
    """
    wanted = Options.checked(dict(options))
    named = [api for api in loader.loaded() if loader.name_of(api)]
    if named and all(
        isinstance(api.driver, Debugger) and api.driver._monitor.options == wanted for api in named
    ):
        return
    if any(api in named for api, _ in list(STATES)):
        raise DriverError("debug mode must be chosen before any context is made; or set RAWCUDA_DEBUG=1")
    os.environ["RAWCUDA_DEBUG"] = wanted.as_text()
    loader.wrap_named(debugged)


def debugged(driver: raw.Driver) -> Debugger:
    """As RAWCUDA_DEBUG asks."""
    options = Options.from_text(os.environ["RAWCUDA_DEBUG"])
    debugger = Debugger(driver, **options._asdict())
    if options.leak_report:
        atexit.register(report_at_exit, debugger)
    if options.trace and not LOG.handlers:
        LOG.addHandler(logging.StreamHandler())
        LOG.setLevel(logging.DEBUG)
    return debugger


def declare(
    address: int, nbytes: int, *, read_only: bool = False, driver: str | raw.Driver | None = None
) -> ExitStack:
    """Have kernels' accesses to a range count as checked, until the result is closed or its `with` ends.

    Outside debug mode it does nothing.
    """
    if not isinstance(nbytes, int) or not 0 < nbytes < 2**64 - exact_address(address):
        raise ArgumentError(f"a declared range has a positive number of bytes, got {nbytes!r}")
    declaration, undo = (Span(exact_address(address), nbytes, "a declared range"), not read_only), ExitStack()
    if isinstance(debugger := raw.load(driver).driver, Debugger):
        debugger._monitor.declared.append(declaration)
        undo.callback(debugger._monitor.declared.remove, declaration)
    return undo


def leaks(*, driver: str | raw.Driver | None = None) -> list[Leak]:
    """The allocations, modules and contexts that are not closed yet, after a garbage collection."""
    return find_leaks(_debugger(driver))


def unchecked_accesses(*, driver: str | raw.Driver | None = None) -> int:
    """How many accesses of checked kernels have gone to memory that debug mode does not know."""
    return _debugger(driver)._monitor.unchecked_count


def _debugger(driver: str | raw.Driver | None) -> Debugger:
    found = raw.load(driver).driver
    if not isinstance(found, Debugger):
        raise DriverError(f"{found.location} is not in debug mode; set RAWCUDA_DEBUG=1")
    return found
