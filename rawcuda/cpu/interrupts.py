"""Postpones Ctrl-C during a driver call, so that it cannot leave the driver's state half updated.

A real driver's calls are C code, which KeyboardInterrupt cannot interrupt. Here it is raised between two
steps of a kernel, or when the call returns.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # The wrappers in `signal` are too slow for every call.
import threading
from collections.abc import Callable
from typing import Any

_pending: list[Callable[[], object]] = []


def run_deferring(call: Callable[[], int]) -> int:
    """Return `call()`. If SIGINT arrives meanwhile, its handler runs at the next `deliver`, or afterwards."""
    handler = threading.current_thread() is threading.main_thread() and _signal.getsignal(_signal.SIGINT)
    if not callable(handler):
        return call()

    def defer(*details: Any) -> None:
        _pending[:] = [lambda: handler(*details)]

    try:
        _signal.signal(_signal.SIGINT, defer)
        return call()
    finally:
        _signal.signal(_signal.SIGINT, handler)
        deliver()


def deliver() -> None:
    """Run the handler of a postponed SIGINT, if there is one. That usually raises KeyboardInterrupt."""
    if _pending and threading.current_thread() is threading.main_thread():
        _pending.pop()()
