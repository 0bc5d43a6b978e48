"""Keeps objects alive until a stream has finished the work that uses them, without waiting for it."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from itertools import islice

from rawcuda import raw
from rawcuda.core.lifetime.fast_calls import FastCalls, as_param
from rawcuda.raw.calls import error_for
from rawcuda.raw.failures import STICKY

# After these statuses the work has ended, one way or another. After any other, it may still be running.
_FINISHED = STICKY | {raw.CUDA_SUCCESS, raw.CUDA_ERROR_CONTEXT_IS_DESTROYED, raw.CUDA_ERROR_DEINITIALIZED}


class InFlight:
    """For each stream, a queue of events and the objects that must live until each event has happened.

    This queries the events and never the streams, because another library may destroy a stream that it lent.
    Callers must be in relaxed capture mode.
    """

    def __init__(self, cu: raw.Api, calls: FastCalls) -> None:
        # A queue is removed when it runs empty. Only Ctrl-C can leave an empty one here, until the next reap.
        self.pending = OrderedDict[int, deque[tuple[int, list[object]]]]()
        self._cu, self._calls = cu, calls
        self._lock = threading.RLock()
        self._spare_events: list[int] = []

    def add(self, stream: int, held: list[object]) -> None:
        """Hold some objects until the work that is now in a stream is done. The context must be current."""
        with self._lock:
            if not self._spare_events:
                self._cu.cuEventCreate(created := raw.CUevent(), raw.CU_EVENT_DISABLE_TIMING)
                self._spare_events.append(created.value or 0)
            event = self._spare_events.pop()
            self.pending.setdefault(stream, deque()).append((event, held))
            if status := self._calls.record_event(as_param(event), as_param(stream)):
                raise error_for(self._cu, "cuEventRecord", (event, stream), status)

    def add_to_all(self, held: object) -> None:
        """Hold an object until every event that is pending now has happened."""
        with self._lock:
            for queue in filter(None, self.pending.values()):
                queue[-1][1].append(held)

    def last_events(self) -> list[int]:
        """Return the newest pending event of each stream."""
        with self._lock:
            return [queue[-1][0] for queue in self.pending.values() if queue]

    def reap(self, max_streams: int | None = None) -> None:
        """Drop the objects whose work is done. After a kernel fault, that is all of them.

        With `max_streams`, this looks only at the streams that have gone longest without a look.
        """
        finished = []  # These are dropped outside the lock, because that may run other libraries' code.
        with self._lock:
            for stream, queue in list(islice(self.pending.items(), max_streams)):
                while queue and self._calls.query_event(as_param(queue[0][0])) in _FINISHED:
                    finished.append(queue.popleft())
                    self._spare_events.append(finished[-1][0])
                if queue:
                    self.pending.move_to_end(stream)
                else:
                    del self.pending[stream]

    def close(self) -> None:
        self.reap()
        while self._spare_events:
            self._cu.unchecked.cuEventDestroy(self._spare_events.pop())
