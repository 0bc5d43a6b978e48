"""Holds objects until a stream has finished the work that uses them, without waiting for it."""

from __future__ import annotations

import threading
from collections import deque

from rawcuda import raw
from rawcuda.raw.failures import STICKY

# Any other answer leaves it open whether the work still runs.
_OVER = STICKY | {raw.CUDA_SUCCESS, raw.CUDA_ERROR_CONTEXT_IS_DESTROYED, raw.CUDA_ERROR_DEINITIALIZED}


class InFlight:
    """Events, not the streams, are asked: another library may destroy a stream that it lent us."""

    def __init__(self, cu: raw.Api) -> None:
        self.pending: dict[int, deque[tuple[int, object]]] = {}  # by stream; none is empty
        self._cu = cu
        self._lock = threading.RLock()
        self._spare_events: list[int] = []

    def add(self, stream: int, held: object) -> None:
        """After the work has been queued, with the context current."""
        with self._lock:
            if not self._spare_events:
                self._cu.cuEventCreate(created := raw.CUevent(), raw.CU_EVENT_DISABLE_TIMING)
                self._spare_events.append(created.value or 0)
            event = self._spare_events.pop()
            self.pending.setdefault(stream, deque()).append((event, held))
            self._cu.cuEventRecord(event, stream)

    def last_events(self) -> list[int]:
        with self._lock:
            return [queue[-1][0] for queue in self.pending.values()]

    def reap(self) -> None:
        """Let go of what is done with. After a fault, that is everything."""
        finished = []  # dropped outside the lock, since that may run other libraries' code
        with self._lock:
            for stream, queue in list(self.pending.items()):
                while queue and self._cu.unchecked.cuEventQuery(queue[0][0]) in _OVER:
                    finished.append(queue.popleft())
                    self._spare_events.append(finished[-1][0])
                if not queue:
                    del self.pending[stream]

    def close(self) -> None:
        self.reap()
        while self._spare_events:
            self._cu.unchecked.cuEventDestroy(self._spare_events.pop())
