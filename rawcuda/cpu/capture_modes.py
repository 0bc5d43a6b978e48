"""The capture modes, which decide whether an unsafe call such as cuMemAlloc invalidates a stream capture.

`tests/cpu/record/captures.json` shows what a GPU does in each mode.
"""

from __future__ import annotations

import itertools
import threading

from rawcuda import raw
from rawcuda.cpu.context import Capture, Stream, invalidate_and_raise
from rawcuda.cpu.graph import Graph
from rawcuda.cpu.status import require

_GLOBAL, _RELAXED = raw.CU_STREAM_CAPTURE_MODE_GLOBAL, raw.CU_STREAM_CAPTURE_MODE_RELAXED
_MODES = (_GLOBAL, raw.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, _RELAXED)


class _ThreadState(threading.local):
    """The capture mode of one thread."""

    mode: int = _GLOBAL


class CaptureModes:
    """Begins and ends captures, and knows each thread's mode and which captures forbid unsafe calls."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._thread = _ThreadState()
        self._strict: dict[Capture, threading.Thread] = {}  # These are not relaxed. The thread began them.

    def exchange(self, mode: int) -> int:
        """Set this thread's mode, and return its previous one."""
        previous, self._thread.mode = self._thread.mode, _checked_mode(mode)
        return previous

    def begin(self, origin: Stream, mode: int, graph: Graph) -> Capture:
        capture = Capture(next(self._ids), _checked_mode(mode), origin, graph)
        if mode != _RELAXED:
            self._strict[capture] = threading.current_thread()
        return capture

    def end(self, capture: Capture) -> None:
        capture.release_streams()
        self._strict.pop(capture, None)

    def may_end(self, capture: Capture) -> bool:
        """Return whether this thread may end a capture. Any thread may end a relaxed one."""
        return self._strict.get(capture) in (None, threading.current_thread())

    def check_unsafe_call(self, name: str) -> None:
        """Refuse a call that is unsafe during capture, and invalidate the captures that forbid it.

        A relaxed thread may make any call. Other threads are bound by the strict captures that they began,
        and a thread in global mode also by everyone's global captures, in whatever context.
        """
        mode = self._thread.mode
        if not self._strict or mode == _RELAXED:
            return
        caller = threading.current_thread()
        forbidding = [
            capture
            for capture, thread in self._strict.items()
            if thread is caller or capture.mode == mode == _GLOBAL
        ]
        if forbidding:
            reason = f"{name} is not permitted while a stream is capturing, except in relaxed capture mode"
            invalidate_and_raise(forbidding, raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, reason)


def _checked_mode(mode: int) -> int:
    require(mode in _MODES, f"there is no capture mode {mode}")
    return mode
