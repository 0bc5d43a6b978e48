"""Explains another library's failed driver call, as rawcuda explains its own."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from ctypes import _Pointer

from rawcuda import raw
from rawcuda.debug.explanation import about_call
from rawcuda.debug.libraries.history.calls import Call
from rawcuda.debug.libraries.history.records import History, kernel_name
from rawcuda.raw.calls import reason_in_log
from rawcuda.raw.declare import Handle
from rawcuda.raw.failures import STICKY, show_call, status_name

# A library expects the other statuses and handles them, such as running out of memory.
_MISTAKES = (
    raw.CUDA_ERROR_INVALID_VALUE,
    raw.CUDA_ERROR_INVALID_HANDLE,
    raw.CUDA_ERROR_INVALID_CONTEXT,
    raw.CUDA_ERROR_CONTEXT_IS_DESTROYED,
    raw.CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
)
# Libraries use the failure of these functions to find things out, such as whether a pointer is the host's.
_QUESTIONS = re.compile(r"Get|Query|Can[A-Z]|Is[A-Z]|Occupancy|cuLogs")


class FailureReports:
    """Words a report for the first failure of each function at each line, and for the first fault."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._reported: set[object] = set()

    def report(self, call: Call) -> str:
        """Return the report on a failed call, or "" if it needs none."""
        if call.status in STICKY:
            return _text(call, self._last_launches()) if self._is_first("fault") else ""
        if call.caller.is_ours:  # rawcuda raises an error of its own.
            return ""
        if call.status not in _MISTAKES or _QUESTIONS.search(call.function.name):
            return ""
        if not self._is_first((call.function, call.status, call.caller.place)):
            return ""
        return _text(call, [*_from_driver(call), *self._about_context(call), *self._about_handles(call)])

    def _is_first(self, key: object) -> bool:
        is_first = key not in self._reported
        self._reported.add(key)
        return is_first

    def _last_launches(self) -> list[str]:
        launches = [
            f"  {kernel_name(symbol)}, at {caller.place or 'an unknown line'}"
            + (f", {repeats:,} times" if repeats > 1 else "")
            for symbol, caller, repeats in self._history.launches
        ]
        return [
            "A kernel launched earlier has faulted. These were the last launches, the newest last:",
            *launches,
            "Only a new process can use CUDA again. With CUDA_LAUNCH_BLOCKING=1, the guilty launch is last",
        ]

    def _about_context(self, call: Call) -> Iterator[str]:
        contexts = self._history.contexts
        if (current := contexts.get(call.context)) and current.destroyed:
            yield f"This thread's current context is {current}, which was destroyed {current.destroyed}"
        elif call.status == raw.CUDA_ERROR_CONTEXT_IS_DESTROYED and not current:
            for context in [context for context in contexts.values() if context.destroyed][-1:]:
                yield f"The last context to be destroyed was {context}, {context.destroyed}"
        elif call.status == raw.CUDA_ERROR_INVALID_CONTEXT and not call.context:
            names = (f" ({thread.name})" for thread in threading.enumerate() if thread.ident == call.thread)
            yield f"No context is current on this thread{next(names, '')}. Each thread must set its own"
            for context in list(contexts.values())[-3:]:
                yield (
                    f"There was {context}, destroyed {context.destroyed}"
                    if context.destroyed
                    else f"There is {context}"
                )

    def _about_handles(self, call: Call) -> Iterator[str]:
        history = self._history
        current = history.contexts.get(call.context)
        for name, handle in _handles(call):
            if (context := history.contexts.get(handle)) and context.destroyed:
                yield f"{name} is {context}, which was destroyed {context.destroyed}"
            elif (record := history.handles.get(handle)) is None:
                continue
            elif record.destroyed:
                yield f"{name} was made {record.made}, and destroyed {record.destroyed}"
            elif record.context and record.context.destroyed:
                yield f"{name} belongs to {record.context}, which was destroyed {record.context.destroyed}"
            elif record.context and current and record.context is not current:
                yield f"{name} belongs to {record.context}, but this thread's current context is {current}"


def _text(call: Call, lines: list[str]) -> str:
    declaration = call.function.declaration
    shown = show_call(declaration, [*call.arguments.values()]) if declaration else call.function.name
    headline = f"rawcuda: {shown}, called {call.caller}, failed with {status_name(call.status)}"
    return "\n  ".join([headline, *lines])


def _from_driver(call: Call) -> Iterator[str]:
    """Yield the reason in the driver's log, and what is wrong with the addresses among the arguments."""
    if (declaration := call.function.declaration) and call.arguments:
        cu, arguments = (
            raw.load("cuda"),
            [None if value is ... else value for value in call.arguments.values()],
        )
        reason = reason_in_log(cu, declaration.symbol, call.status, call.thread)
        yield from filter(None, [reason, about_call(cu, declaration, arguments)])


def _handles(call: Call) -> Iterator[tuple[str, int]]:
    for name, value in call.arguments.items():
        if isinstance(value, _Pointer) and isinstance(value.contents, raw.CUlaunchConfig):
            name, value = "config.hStream", value.contents.hStream
        if isinstance(value, Handle) and value:
            yield name, int(value)
