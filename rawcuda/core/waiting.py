"""Waits that take a timeout and yield to Ctrl-C, which the driver's own do not.

Each is called with the context current.
"""

from __future__ import annotations

import time
from collections.abc import Collection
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


def is_idle(state: ContextState) -> bool:
    with state.streams_lock:
        return all(is_done(state.cu, "cuStreamQuery", stream) for stream in state.streams)


def for_streams(
    state: ContextState, timeout: float | None = None, *, only: int | None = None, default_too: bool = False
) -> None:
    """Wait for what is now in all our streams, or in `only` one."""
    cu = state.cu
    # Events, since another thread may never let a stream run empty.
    events: list[raw.CUevent] = []
    try:
        with state.streams_lock:
            streams = [only] if only else [*state.streams]
            for stream in [*streams, raw.CU_STREAM_LEGACY] if default_too else streams:
                if not is_done(cu, "cuStreamQuery", stream):
                    cu.cuEventCreate(event := raw.CUevent(), raw.CU_EVENT_DISABLE_TIMING)
                    events.append(event)
                    cu.cuEventRecord(event, stream)
        for_events(cu, events, timeout)
    finally:
        for event in events:
            cu.unchecked.cuEventDestroy(event)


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
