"""Waits for the device. Unlike the driver's own waits, these take a timeout and yield to Ctrl-C.

Callers must be inside an `Activation` of the context.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection

import numpy as np

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.errors import ArgumentError, WaitTimeoutError
from rawcuda.raw.calls import refusal, succeeds

# A wait spins at first. After that it sleeps, in steps that add at most 2% to its length.
_SPIN_SECONDS = 0.003
_MAX_SLEEP_SECONDS = 0.002

_NUMBERS = (int, float, np.integer, np.floating)


def wait_for_our_work(
    state: ContextState, timeout: float | None = None, *, default_too: bool = False
) -> None:
    """Wait for the work that rawcuda has queued so far on any stream, and perhaps for the default stream.

    Streams that are being captured are left out.
    """
    streams = state.streams

    def running() -> list[int]:
        if default_too:
            streams.mark_busy(raw.CU_STREAM_LEGACY)
        return list(streams.running())

    _wait_for_streams(state, running, streams.in_flight.last_events(), timeout)


def wait_for_stream(state: ContextState, stream: int, timeout: float | None = None) -> None:
    """Wait for the work that is in one stream now. Raises CudaError if the stream is being captured."""

    def running() -> list[int]:
        refuse_if_capturing(state, stream, "wait for it")
        return [] if is_done(state.cu, "cuStreamQuery", stream) else [stream]

    _wait_for_streams(state, running, [], timeout)


def wait_for_context(state: ContextState) -> None:
    """Wait for every stream of the context, including other libraries'. This does not yield to Ctrl-C."""
    if threading.active_count() == 1:  # No other thread exists, so none can have a capture to invalidate.
        state.cu.cuCtxSynchronize()
    else:
        state.barrier.wait()
        state.cu.cuStreamSynchronize(state.streams.own)  # This makes the driver flush kernels' printf output.


def refuse_if_capturing(state: ContextState, stream: int, what: str) -> None:
    """Raise CudaError if a stream is being captured, before the driver can invalidate the capture."""
    if state.calls.is_capturing(stream):
        raise refusal(
            f"stream {stream:#x} is being captured into a graph, "
            f"so rawcuda cannot {what} until the capture ends",
            raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
        )


def order_after(cu: raw.Api, stream: int, others: Collection[int]) -> None:
    """Make a stream's later work wait for the work that is in the other streams now.

    The host does not wait.
    """
    cu.cuEventCreate(event := raw.CUevent(), raw.CU_EVENT_DISABLE_TIMING)
    try:
        for other in others:
            cu.cuEventRecord(event, other)
            cu.cuStreamWaitEvent(stream, event, 0)
    finally:
        cu.unchecked.cuEventDestroy(event)


def order_after_our_work(state: ContextState, stream: int) -> None:
    """Make a stream's later work wait for all that rawcuda has queued so far. The host does not wait."""
    with state.streams.lock:
        order_after(state.cu, stream, [other for other in state.streams.running() if other != stream])
    for event in state.streams.in_flight.last_events():
        state.cu.cuStreamWaitEvent(stream, event, 0)


def is_done(cu: raw.Api, query: str, handle: object) -> bool:
    """Call cuStreamQuery or cuEventQuery, whichever `query` names."""
    return succeeds(cu, query, handle, unless=[raw.CUDA_ERROR_NOT_READY])


def poll_until_done(cu: raw.Api, query: str, handles: Collection[object], timeout: float | None) -> None:
    """Repeat `is_done` until it is true of every handle. Raises WaitTimeoutError after `timeout` seconds."""
    check_timeout(timeout)
    start = time.monotonic()
    for handle in handles:
        # Each handle has its own spin. Otherwise, each of many short waits would end with a long sleep.
        first_query = time.monotonic()
        while not is_done(cu, query, handle):
            now = time.monotonic()
            if timeout is not None and now - start >= timeout:
                raise timeout_error(cu, timeout)
            if (waited := now - first_query) > _SPIN_SECONDS:
                time.sleep(min(waited / 50, _MAX_SLEEP_SECONDS))


def timeout_error(cu: raw.Api, timeout: float) -> WaitTimeoutError:
    """Return the error for a wait that has run out of time. It names the kernel if the driver can."""
    describe_kernel = cu.capabilities.describe_running_kernel
    kernel = describe_kernel() if describe_kernel else ""
    hint = "" if kernel or cu.capabilities.debugger else ". Debug mode (RAWCUDA_DEBUG=1) names the kernel"
    return WaitTimeoutError(
        f"the device is still busy after {timeout:g} s{': ' if kernel else ''}{kernel}. Its work goes on: "
        f"a kernel that never ends stops only with the process{hint}"
    )


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, _NUMBERS) and timeout >= 0):
        raise ArgumentError(f"timeout is in seconds, zero or more, or None for no limit; got {timeout!r}")


def raise_callback_error(state: ContextState) -> None:
    """Raise the oldest exception of a host callback that has not been raised yet, if there is one."""
    with state.streams.lock:
        if state.streams.callback_errors:
            raise state.streams.callback_errors.popleft()


def finish_despite_ctrl_c(clean_up: Callable[[], None]) -> None:
    """Run a short clean-up to its end, and only then raise KeyboardInterrupt.

    It must be safe to start again.
    """
    try:
        clean_up()
    except KeyboardInterrupt:
        finish_despite_ctrl_c(clean_up)
        raise


def _wait_for_streams(
    state: ContextState, running: Callable[[], list[int]], earlier_events: list[int], timeout: float | None
) -> None:
    """Wait for an event in each running stream. Another thread may never let the stream itself run empty."""
    state.refuse_in_capture("wait for the device")
    cu, events = state.cu, list[raw.CUevent]()
    try:
        with state.streams.lock:
            for stream in running():
                cu.cuEventCreate(event := raw.CUevent(), raw.CU_EVENT_DISABLE_TIMING)
                events.append(event)
                cu.cuEventRecord(event, stream)
        poll_until_done(cu, "cuEventQuery", [*events, *earlier_events], timeout)
    finally:
        for event in events:
            cu.unchecked.cuEventDestroy(event)
