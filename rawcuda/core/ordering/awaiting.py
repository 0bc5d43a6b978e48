"""Lets asyncio wait for an event. A thread sleeps in the driver, and then wakes the loop.

A stream's host callback would need no thread, but the driver never calls one after a kernel fault, and a
callback that arrives while Python is shutting down can crash it.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from typing import NamedTuple

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.lease import Lease
from rawcuda.core.lifetime.synchronize import is_done, poll_until_done
from rawcuda.core.ordering.events import TIMED, UNTIMED, EventResource


class _Wait(NamedTuple):
    """One `await`. The lease keeps the event valid, even if it is closed meanwhile."""

    event: EventResource
    recording: int
    lease: Lease
    future: asyncio.Future[None]


class _Waiters:
    """The waiting threads of one context.

    Events of one stream happen in order, so one thread serves all those that are awaited in that order. It
    ends when its queue is empty.
    """

    def __init__(self, state: ContextState) -> None:
        self._state = state
        self._lock = threading.Lock()
        self._queues: dict[object, deque[_Wait]] = {}  # This has the newest queue of each stream.

    def add(self, event: EventResource, future: asyncio.Future[None]) -> None:
        wait = _Wait(event, event.recording, event.acquire_lease(), future)
        # A graph or another process may have recorded the event on any stream.
        is_stream_known = event.flags in (TIMED, UNTIMED) and not event.is_in_graph
        key = event.stream if is_stream_known else object()
        with self._lock:
            queue = self._queues.get(key)
            if queue and queue[-1].recording <= wait.recording:
                queue.append(wait)
            else:
                queue = deque([wait])
                # It is a daemon, so that work which never ends does not keep the process from exiting.
                threading.Thread(
                    target=self._serve, args=(key, queue), name="rawcuda await", daemon=True
                ).start()
                self._queues[key] = queue

    def _serve(self, key: object, queue: deque[_Wait]) -> None:
        has_more = True
        while has_more:
            future, error = queue[0].future, None
            try:
                if not future.cancelled():
                    _sleep_until(self._state, queue[0].event.handle, queue[0].event.flags)
            except Exception as caught:
                error = caught
            with self._lock:
                queue.popleft()  # This ends the lease before the task can go on and close the context.
                if not (has_more := bool(queue)) and self._queues.get(key) is queue:
                    del self._queues[key]
            with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody is waiting any more.
                future.get_loop().call_soon_threadsafe(_resolve, future, error)


async def until_done(event: EventResource) -> None:
    """Return when an event has happened. Raises CudaError if a kernel faults."""
    with event.activated() as cu:
        if is_done(cu, "cuEventQuery", event.handle):
            return
    future = asyncio.get_running_loop().create_future()
    event.state.part(_Waiters).add(event, future)
    await future


def _sleep_until(state: ContextState, event: int, flags: int) -> None:
    """Wait for an event without spinning, which cuEventSynchronize does only for an UNTIMED one."""
    with state.activated() as cu, contextlib.ExitStack() as cleanup:
        if flags != UNTIMED and not is_done(cu, "cuEventQuery", event):
            cu.cuStreamCreate(relay := raw.CUstream(), raw.CU_STREAM_NON_BLOCKING)
            cleanup.callback(cu.unchecked.cuStreamDestroy, relay)
            cu.cuEventCreate(relayed := raw.CUevent(), UNTIMED)
            cleanup.callback(cu.unchecked.cuEventDestroy, relayed)
            cu.cuStreamWaitEvent(relay, event, 0)
            cu.cuEventRecord(relayed, relay)
            cu.cuEventSynchronize(relayed)
        elif flags == UNTIMED:
            cu.cuEventSynchronize(event)
        # That wait may have been for another stream's event, so the event itself is asked about a fault.
        poll_until_done(cu, "cuEventQuery", [event], None)


def _resolve(future: asyncio.Future[None], error: Exception | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(None)
