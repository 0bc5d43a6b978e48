"""Python functions that a stream calls."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable

from rawcuda import raw
from rawcuda.core.lifetime.context_state import STATES
from rawcuda.core.lifetime.fast_calls import CALLBACK_THREADS
from rawcuda.core.lifetime.synchronize import wait_for_our_work
from rawcuda.core.ordering.submission import Submission
from rawcuda.errors import Error

_EXIT_TIMEOUT_SECONDS = 5


class _Callback:
    """A queued function, and the place where its exception goes."""

    def __init__(self, function: Callable[[], object], errors: deque[BaseException]) -> None:
        self.function, self.errors = function, errors


# The stream or the graph keeps each callback alive. The driver gets only its number.
_callbacks: weakref.WeakValueDictionary[int, _Callback] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


def queue_callback(job: Submission, function: Callable[[], object]) -> None:
    """Have the driver call a function when the stream gets to this point."""
    job.refuse_in_foreign_capture("a Python callback")
    if job.capture:
        job.capture.require_outside_body("a Python callback")
    _callbacks[number := next(_numbers)] = callback = _Callback(function, job.state.streams.callback_errors)
    job.held.append(callback)
    job.state.cu.cuLaunchHostFunc(job.stream, _trampoline, number)


def _run(number: int) -> None:
    if callback := _callbacks.get(number):
        try:
            CALLBACK_THREADS.add(threading.get_ident())
            callback.function()
        except BaseException as error:  # ctypes would discard it.
            callback.errors.append(error)
        finally:
            CALLBACK_THREADS.discard(threading.get_ident())


_trampoline = raw.CUhostFn(_run)


@atexit.register
def _finish_at_exit() -> None:
    """Wait for queued callbacks. One that ran while the interpreter was shutting down could crash it."""
    for state in list(STATES.values()):
        if _callbacks and state.process == os.getpid():
            with contextlib.suppress(Error), state.activated():
                wait_for_our_work(state, _EXIT_TIMEOUT_SECONDS)
        for error in state.streams.callback_errors:
            print("rawcuda: a stream's callback failed, and nothing waited for it:", file=sys.stderr)
            traceback.print_exception(error)
