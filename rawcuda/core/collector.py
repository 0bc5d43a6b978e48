"""Runs the releases that closing and garbage collection have queued."""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import TYPE_CHECKING

from rawcuda.core import waiting
from rawcuda.core.state import STATES, ContextState
from rawcuda.errors import CleanupWarning, ClosedError, CudaError
from rawcuda.raw.failures import STICKY

if TYPE_CHECKING:
    from rawcuda.core.lifetime import Release

# Up to this much garbage is left queued while the device is busy. More is worth waiting for.
_PATIENCE_BYTES = 64 << 20
_PATIENCE_COUNT = 256


def collect(caller: ContextState | None = None, *, wait: bool = False) -> None:
    """Release what every idle context has queued. Only the caller's own context is ever waited for."""
    if caller and caller.captures:
        return
    if caller and caller.garbage and not wait:
        garbage = caller.garbage
        wait = len(garbage) > _PATIENCE_COUNT or sum(r.nbytes for r in garbage) > _PATIENCE_BYTES
    progress = True
    while progress:  # a release can end its parent's lease, in this context or another
        progress = False
        for state in list(STATES.values()):
            if (
                (state.garbage or state.in_flight.pending)
                and state.process == os.getpid()
                and not state.captures
            ):
                progress |= _release_batch(state, wait and state is caller)


def reclaim(state: ContextState, nbytes: int) -> int | None:
    """The address of a block of this size that was just dropped, if the device is idle.

    That spares a free and an allocation, which take longer than a copy of some MiB. The context is current.
    """
    if not state.garbage or state.locate:  # debug mode must see each free
        return None
    try:
        release = state.garbage.pop()
    except IndexError:
        return None
    try:
        if (
            release.block
            and release.nbytes == nbytes
            and waiting.is_idle(state)
            and waiting.for_context(state)
        ):
            state.registry.remove_owned(release.block)
            release.action = release.needs = None
            del state.unreleased[id(release)]
            return release.block
    finally:
        if release.action or release.needs:
            state.garbage.append(release)
    return None


def _release_batch(state: ContextState, wait: bool) -> bool:
    # Taken before the wait, so that the wait covers all the work that could use any of it.
    batch: list[Release] = []
    if state.in_flight.pending and not state.fate:
        state.in_flight.reap()
    try:
        with contextlib.suppress(IndexError):
            while True:
                batch.append(state.garbage.pop())
        is_settled = True
        if any(release.waits for release in batch) or (wait and state.in_flight.pending):
            is_settled = _settle(state, wait)
        ready = [release for release in batch if is_settled or not release.waits]
        for release in reversed(ready):
            _run(state, release)
        return bool(ready or (is_settled and state.garbage))
    finally:
        state.garbage += (release for release in batch if id(release) in state.unreleased)


def _settle(state: ContextState, wait: bool) -> bool:
    """Whether the device is done with everything queued so far. cuMemFree does not promise to wait."""
    fault_was_known = state.cu._failures.first_fault
    try:
        with state.active():
            if not waiting.is_idle(state):
                if not (wait or fault_was_known):
                    return False
                waiting.for_streams(state)
                state.in_flight.reap()
            return waiting.for_context(state)
    except ClosedError:
        state.in_flight.pending.clear()  # the context is gone, and its work with it
        return True
    except CudaError as error:
        if not fault_was_known:
            _warn(f"could not wait for the device before releasing: {error}")
        return error.code in STICKY


def _run(state: ContextState, release: Release) -> None:
    fault_was_known = state.cu._failures.first_fault
    try:
        if release.action:
            release.action()
    except ClosedError:
        pass  # it went with its context, and its handle may be someone else's by now
    except CudaError as error:
        if not fault_was_known:
            _warn(f"could not release {release.label}: {error}")
    finally:
        release.action = release.needs = None
        state.unreleased.pop(id(release), None)  # Ctrl-C may have come before it was listed


def _warn(message: str) -> None:
    warnings.warn(message, CleanupWarning, stacklevel=6)
