"""Waits that take a timeout and yield to Ctrl-C, which the driver's own do not.

Each is called with the context current.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from ctypes import c_int
from typing import TYPE_CHECKING

from rawcuda import raw
from rawcuda.errors import ArgumentError, WaitTimeoutError

if TYPE_CHECKING:
    from rawcuda.core.state import ContextState

# Spin at first. After that, sleep in steps that add at most 2% to the wait.
_SPIN_SECONDS = 0.003
_LONGEST_SLEEP = 0.002


def is_done(cu: raw.Api, query: str, handle: object) -> bool:
    """Ask `cuStreamQuery` or `cuEventQuery`."""
    return cu._succeeds(query, handle, unless=[raw.CUDA_ERROR_NOT_READY])


def is_capturing(cu: raw.Api, stream: int) -> bool:
    # The default stream's answer while a blocking one is captured; work for it is then refused in its turn.
    implicit = [raw.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT]
    answered = cu._succeeds("cuStreamIsCapturing", stream, status := c_int(), unless=implicit)
    return answered and status.value != raw.CU_STREAM_CAPTURE_STATUS_NONE


def is_idle(state: ContextState) -> bool:
    """False, too, if something is amiss. A wait then says what. This needs no current context."""
    query = state.calls.query
    with state.streams_lock:
        if state.captures:
            return False
        for _, stream in state.streams:
            if query(stream):
                return False
    if state.in_flight.pending:
        state.in_flight.reap()
    return not state.in_flight.pending


def for_streams(
    state: ContextState, timeout: float | None = None, *, only: int | None = None, default_too: bool = False
) -> None:
    """Wait for what we have queued so far, or for what is in `only` one stream."""
    cu = state.cu
    state.refuse_in_capture("wait for the device")
    # Events, since another thread may never let a stream run empty.
    events: list[raw.CUevent] = []
    try:
        with state.streams_lock:
            streams = [only] if only else [stream for stream, _ in state.streams]
            for stream in [*streams, raw.CU_STREAM_LEGACY] if default_too else streams:
                if not (state.captures and is_capturing(cu, stream)) and not is_done(
                    cu, "cuStreamQuery", stream
                ):
                    cu.cuEventCreate(event := raw.CUevent(), raw.CU_EVENT_DISABLE_TIMING)
                    events.append(event)
                    cu.cuEventRecord(event, stream)
        for_events(cu, events if only else [*events, *state.in_flight.last_events()], timeout)
    finally:
        for event in events:
            cu.unchecked.cuEventDestroy(event)


def order_after(cu: raw.Api, stream: int, others: Collection[int]) -> None:
    """Hold a stream's later work back until the others' work so far is done. The host does not wait."""
    cu.cuEventCreate(event := raw.CUevent(), raw.CU_EVENT_DISABLE_TIMING)
    try:
        for other in others:
            cu.cuEventRecord(event, other)
            cu.cuStreamWaitEvent(stream, event, 0)
    finally:
        cu.unchecked.cuEventDestroy(event)


def for_context(state: ContextState) -> bool:
    """Wait for other libraries' streams too. False if a capture forbids that."""
    with state.capture_lock:
        if not state.captures and (status := state.calls.wait_for_context()):
            raise state.cu._error("cuCtxSynchronize", (), status)
        return not state.captures


def through_ctrl_c(clean_up: Callable[[], None]) -> None:
    """Run a short clean-up that must not be left half done. It has to bear being started again."""
    try:
        clean_up()
    except KeyboardInterrupt:
        through_ctrl_c(clean_up)
        raise


def raise_callback_error(state: ContextState) -> None:
    if state.callback_errors:
        raise state.callback_errors.popleft()


def for_events(cu: raw.Api, events: Collection[object], timeout: float | None) -> None:
    until_done(cu, "cuEventQuery", events, timeout)


def until_done(cu: raw.Api, query: str, handles: Collection[object], timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ArgumentError(f"timeout is in seconds, zero or more, or None for no limit; got {timeout!r}")
    start = time.monotonic()
    for handle in handles:
        while not is_done(cu, query, handle):
            waited = time.monotonic() - start
            if timeout is not None and waited >= timeout:
                raise WaitTimeoutError(
                    f"the device is still busy after {timeout:g} s. Its work goes on: "
                    "a kernel that never ends stops only with the process"
                )
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 50, _LONGEST_SLEEP))
