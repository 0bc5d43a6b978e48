"""Python functions that a stream calls."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable

from rawcuda import raw
from rawcuda.core import waiting
from rawcuda.core.queues import Submission
from rawcuda.core.state import STATES
from rawcuda.errors import Error

_PATIENCE_AT_EXIT_SECONDS = 5


class _Call:
    def __init__(self, function: Callable[[], object], errors: deque[BaseException]) -> None:
        self.function, self.errors = function, errors


# The stream or the graph holds each call. The driver has only its number.
_calls: weakref.WeakValueDictionary[int, _Call] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


def queue_call(job: Submission, function: Callable[[], object]) -> None:
    job.refuse_in_their_graph("a Python callback")
    _calls[number := next(_numbers)] = call = _Call(function, job.state.callback_errors)
    job.held.append(call)
    job.state.cu.cuLaunchHostFunc(job.stream, _trampoline, number)


def _run(number: int) -> None:
    if call := _calls.get(number):
        try:
            call.function()
        except BaseException as error:  # ctypes would drop it
            call.errors.append(error)


_trampoline = raw.CUhostFn(_run)


@atexit.register
def _finish() -> None:
    """A call that came while the interpreter was being taken down could crash it."""
    for state in list(STATES.values()):
        if _calls and state.process == os.getpid():
            with contextlib.suppress(Error), state.active():
                waiting.for_streams(state, _PATIENCE_AT_EXIT_SECONDS)
        for error in state.callback_errors:
            print("rawcuda: a stream's callback failed, and nothing waited for it:", file=sys.stderr)
            traceback.print_exception(error)
