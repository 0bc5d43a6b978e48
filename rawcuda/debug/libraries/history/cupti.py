"""Subscribes to CUPTI's callbacks, and sends each call to the history. It was tested with 13.0 and 13.5."""

from __future__ import annotations

import atexit
import ctypes
import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from rawcuda.debug.libraries.history.calls import Call, Caller, Function, Interest, Stack
from rawcuda.debug.libraries.history.failures import FailureReports
from rawcuda.debug.libraries.history.forks import note_fork
from rawcuda.debug.libraries.history.records import HISTORY, RECORDED_FUNCTIONS
from rawcuda.debug.mode.tally import TALLY
from rawcuda.raw.arguments import declarations

DRIVER_DOMAIN, RESOURCE_DOMAIN = 1, 3
CONTEXT_CREATED, CONTEXT_DESTROY_STARTING = 1, 2
_HAS_ANOTHER_SUBSCRIBER = 39
_MAX_FUNCTIONS = 2048
_KERNEL_LAUNCHES = ("cuLaunchKernel", "cuLaunchKernelEx", "cuLaunchCooperativeKernel")
# CUPTI has numbers for these versions, but programs call the first version.
_NOT_IN_THE_DRIVER = ("cuMemHostAlloc_v2", "cuMemcpy_v2")
_CALLBACK_NAME = re.compile(r"(?P<name>.+?)(?:_v(?P<version>\d))?(?:_pt(?:ds|sz))?(?:_v(?P<later>\d))?")


def start() -> str:
    """Begin the history. Return "", or else the reason why there is none, which completes "because ..."."""
    if sys.platform != "linux":
        return "the history of calls needs Linux"
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        cupti = ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
    except (RuntimeError, OSError, ValueError):
        return "CUPTI was not found; install rawcuda[cupti]"
    return subscribe(cupti)


def subscribe(cupti: Any) -> str:
    """Do what `start` does, with a library that has CUPTI's functions."""
    try:
        relay = importlib.import_module(f"{__package__}._relay")
    except ImportError:
        return "the history of calls needs rawcuda to be installed with a C compiler"
    listener, subscriber = _Listener(), ctypes.c_void_p()
    status = cupti.cuptiSubscribe(ctypes.byref(subscriber), ctypes.c_void_p(relay.start(listener)), None)
    if status == _HAS_ANOTHER_SUBSCRIBER:
        print("rawcuda: another tool is using CUPTI, so there is no history of calls", file=sys.stderr)
        return "another tool was using CUPTI"
    if status:
        return f"CUPTI did not start (status {status})"
    atexit.register(relay.stop)
    os.register_at_fork(before=note_fork)
    HISTORY.is_on, HISTORY.catch_up = True, relay.flush
    listener.functions.update(_functions(dict(_callback_names(cupti))))
    for number, function in listener.functions.items():
        relay.watch(number, _interest_in(function), function.parameter_bytes, function.pointee_bytes)
    cupti.cuptiEnableDomain(1, subscriber, DRIVER_DOMAIN)
    for number in (CONTEXT_CREATED, CONTEXT_DESTROY_STARTING):
        cupti.cuptiEnableCallback(1, subscriber, RESOURCE_DOMAIN, number)
    return ""


class _Listener:
    """The relay's handler, which runs on the relay's thread. `functions` is keyed by CUPTI's numbers."""

    def __init__(self) -> None:
        self.functions: dict[int, Function] = {}
        self._failures = FailureReports(HISTORY)

    def __call__(
        self,
        domain: int,
        number: int,
        status: int,
        context: int,
        context_number: int,
        thread: int,
        parameters: bytes,
        pointees: tuple[bytes, bytes],
        symbol: bytes,
        native_stack: bytes,
        stack: Stack | None,
    ) -> None:
        caller = Caller.of(stack, native_stack)
        if domain == RESOURCE_DOMAIN:
            (HISTORY.add_context if number == CONTEXT_CREATED else HISTORY.destroy_context)(context, caller)
            return
        if (function := self.functions.get(number)) is None:
            return
        if context:
            HISTORY.number_context(context, context_number)
        if not status and function.name not in RECORDED_FUNCTIONS:
            _add_launch(function, symbol.decode(errors="replace"), caller)
            return
        call = Call(function, function.decode(parameters, pointees), status, context, thread, caller)
        if status:
            if report := self._failures.report(call):
                print(report, file=sys.stderr, flush=True)
        elif not caller.is_ours:  # Debug mode's ledger knows more about rawcuda's own objects.
            HISTORY.add_call(call)


def _add_launch(function: Function, symbol: str, caller: Caller) -> None:
    if function.name in _KERNEL_LAUNCHES:
        symbol, reason = symbol or "a kernel with no name", "the library does not hand over the kernel's PTX"
    else:
        symbol, reason = "a graph", "the library replays the graph itself"
    HISTORY.add_launch(symbol, caller)
    if not caller.is_ours:
        TALLY.add_launch(symbol, reason)


def _interest_in(function: Function) -> Interest:
    if function.name in _KERNEL_LAUNCHES:
        return Interest.LAUNCHES
    is_recorded = function.declaration and function.name in RECORDED_FUNCTIONS
    return Interest.ALL_CALLS if is_recorded or function.name == "cuGraphLaunch" else Interest.FAILURES


def _callback_names(cupti: Any) -> Iterator[tuple[int, str]]:
    name = ctypes.c_char_p()
    for number in range(1, _MAX_FUNCTIONS):
        if not cupti.cuptiGetCallbackName(DRIVER_DOMAIN, number, ctypes.byref(name)) and name.value:
            yield number, name.value.decode()


def _functions(names: Mapping[int, str]) -> Iterator[tuple[int, Function]]:
    """Yield each function. Only the newest version of a function has the parameters that rawcuda declares."""
    parsed = {
        number: (match["name"], int(match["version"] or match["later"] or 1))
        for number, name in names.items()
        if name not in _NOT_IN_THE_DRIVER and (match := _CALLBACK_NAME.fullmatch(name))
    }
    newest = dict(sorted(parsed.values()))
    by_symbol = {symbol: declaration for (symbol, _), declaration in sorted(declarations().items())}
    for number, (name, version) in parsed.items():
        yield number, Function(name, by_symbol.get(name) if version == newest[name] else None)
