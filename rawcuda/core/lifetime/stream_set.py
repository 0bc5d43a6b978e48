"""The streams of one context that may hold unfinished work of rawcuda's."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from rawcuda import raw
from rawcuda.core.lifetime.fast_calls import FastCalls, as_param
from rawcuda.core.lifetime.in_flight import InFlight


class StreamSet:
    """Knows which streams a synchronous call has to wait for. The context must be current to construct it.

    A stream becomes *busy* when rawcuda queues work on it, and stays so until a poll finds it idle. Polls
    therefore cost nothing for streams that are not in use. A stream whose handle other code has is *shared*.
    It always counts as busy, because that code can queue work on it unseen.
    """

    def __init__(self, cu: raw.Api, calls: FastCalls) -> None:
        cu.cuStreamCreate(created := raw.CUstream(), raw.CU_STREAM_DEFAULT)
        # Every Context object on this driver context uses this one stream, so their launches are ordered.
        self.own = created.value or 0
        self.own_param = as_param(self.own)
        # This maps each busy stream to an object that keeps it valid. The launch stubs read it.
        self.busy: dict[int, object] = {}
        self.shared: Counter[int] = Counter()
        self.in_flight = InFlight(cu, calls)
        self.captures: dict[int, Any] = {}  # This maps a thread to the `Capture` that it has begun.
        self.callback_errors: deque[BaseException] = deque()
        # Hold this while using a handle from `busy`, and while a stream begins or joins a capture.
        self.lock = threading.RLock()
        self._cu, self._calls = cu, calls

    def mark_busy(self, stream: int, owner: object = None) -> None:
        """Note that a stream has work. Call this after the work is queued, so that no poll can miss it."""
        with self.lock:
            self.busy.setdefault(stream, owner)

    def share(self, stream: int) -> None:
        """Count a stream as busy until `unshare` has been called as often as this."""
        with self.lock:
            self.shared[stream] += 1
            self.busy.setdefault(stream, None)

    def unshare(self, stream: int) -> None:
        """Undo one `share`. The caller has waited for the stream's work."""
        with self.lock:
            self.shared[stream] -= 1
            if self.shared[stream] <= 0:
                self.forget(stream)

    def forget(self, stream: int) -> None:
        """Never use a stream's handle again, because the stream may be destroyed."""
        with self.lock:
            self.busy.pop(stream, None)
            self.shared.pop(stream, None)

    def running(self) -> Iterator[int]:
        """Yield the streams that have unfinished work or report an error. The others are no longer busy.

        The caller must hold `lock`, be in relaxed capture mode, and have made the context current.
        """
        for stream in list(self.busy):
            if self._is_running(stream):
                yield stream

    def is_idle(self) -> bool:
        """Return whether all of rawcuda's work is done and no thread is capturing.

        A driver error gives False, and the wait that follows reports it. The caller must be in relaxed
        capture mode, and have made the context current.
        """
        with self.lock:
            if self.captures or (self.busy and any(True for _ in self.running())):
                return False
        if self.in_flight.pending:
            self.in_flight.reap()
        return not self.in_flight.pending

    def is_own_stream_alone_and_idle(self) -> bool:
        """Return whether the context's own stream is idle, and no other stream can have work.

        Unlike `is_idle`, this needs neither a current context nor relaxed capture mode.
        """
        with self.lock:
            if self.captures or self.in_flight.pending:
                return False
            if not self.busy:
                return True
            if len(self.busy) > 1 or self.own not in self.busy or self._calls.is_capturing(self.own):
                return False
            return not self._calls.relaxed(self._is_running, self.own)

    def close(self) -> None:
        self.in_flight.close()
        self._cu.cuStreamDestroy(self.own)

    def _is_running(self, stream: int) -> bool:
        if self._calls.is_capturing(stream):
            return False
        # A launch tests `busy` without the lock, after it has queued its work. So the stream is removed
        # first. Then either the query sees that work, or the launch sees no entry and calls `mark_busy`.
        is_running, owner = True, self.busy[stream]
        try:
            del self.busy[stream]
            is_running = bool(self._calls.query_stream(as_param(stream)))
        finally:
            if is_running or stream in self.shared:
                self.busy[stream] = owner
        return is_running
