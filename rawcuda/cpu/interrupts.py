"""Ctrl-C cannot land in the middle of a real driver's call.

Here it lands between a kernel's steps, or after.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps each call in slow enum conversions
import threading
from collections.abc import Callable
from typing import Any

_pending: list[Callable[[], object]] = []


def run_deferring(call: Callable[[], int]) -> int:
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
    if _pending and threading.current_thread() is threading.main_thread():
        _pending.pop()()
