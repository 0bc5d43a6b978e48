"""Runs the releases that `close()` and garbage collection have queued."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings

from rawcuda.core.lifetime.context_state import STATES, ContextState
from rawcuda.core.lifetime.fast_calls import CALLBACK_THREADS
from rawcuda.core.lifetime.lease import Release, ReleaseOrder
from rawcuda.core.lifetime.synchronize import wait_for_our_work
from rawcuda.errors import CleanupWarning, ClosedError, CudaError
from rawcuda.raw.calls import has_faulted
from rawcuda.raw.failures import STICKY
from rawcuda.user_code import stack_level_of_user

# Up to this much garbage stays queued while the device is busy. More than that is worth a wait.
_MAX_QUEUED_BYTES = 64 << 20
_MAX_QUEUED_COUNT = 256


def collect(caller: ContextState | None = None, *, wait: bool = False, frees: bool = True) -> None:
    """Run the queued releases of every context whose work is done.

    With `wait`, or with too much garbage, this waits for the work of the caller's context. It never waits for
    rawcuda's work in another context. It does nothing in a context that is capturing a graph.

    A free waits for other libraries' streams. A call that must wait for no unrelated work passes
    `frees=False`, which runs only the releases that wait for nothing.
    """
    if (caller and caller.streams.captures) or threading.get_ident() in CALLBACK_THREADS:
        return
    if caller and (caller.garbage or caller.postponed) and frees and not wait:
        waiting = [release.nbytes for release in caller.garbage + caller.postponed if release.order.waits]
        wait = len(waiting) > _MAX_QUEUED_COUNT or sum(waiting) > _MAX_QUEUED_BYTES
    made_progress = True
    while made_progress:  # A release can end its parent's lease, in this context or in another.
        made_progress = False
        for state in list(STATES.values()):
            has_work = state.garbage or state.streams.in_flight.pending or (frees and state.postponed)
            if has_work and state.process == os.getpid() and not state.streams.captures:
                made_progress |= _release_batch(state, wait and state is caller, frees)


def _release_batch(state: ContextState, wait: bool, frees: bool) -> bool:
    """Run those of a context's queued releases that are safe now.

    Return whether another round may do more.
    """
    batch: list[Release] = []
    try:
        # The batch is taken before the wait, so that the wait covers all the work that could use any of it.
        for queue in (state.garbage, state.postponed) if frees else (state.garbage,):
            with contextlib.suppress(IndexError):
                while True:
                    batch.append(queue.pop())
        batch.reverse()
        ready = [release for release in batch if frees or not release.order.waits]
        if not _settle(state, ready, wait):
            ready = [release for release in ready if not release.order.waits]
        # A free that waits for the whole context goes first, and so serves as the barrier for the rest.
        for release in sorted(ready, key=lambda release: release.order is not ReleaseOrder.AS_WAITING_FREE):
            _run(state, release)
        return bool(ready or state.garbage)
    finally:
        # Setting the frees aside spares the next call that must not wait from looking at them all again.
        queue = state.garbage if frees else state.postponed
        queue += (release for release in batch if id(release) in state.unreleased)


def _settle(state: ContextState, batch: list[Release], wait: bool) -> bool:
    """Make the batch safe to release.

    Return False if the releases that wait for the device must stay queued.
    """
    streams, orders = state.streams, {release.order for release in batch}
    if orders <= {ReleaseOrder.AT_ONCE} and not streams.in_flight.pending:
        return True
    must_settle = any(order.waits for order in orders)
    fault_was_known = has_faulted(state.cu)
    try:
        with state.activated() as cu:
            streams.in_flight.reap()
            if wait or (must_settle and fault_was_known):
                wait_for_our_work(state)
                streams.in_flight.reap()
            elif orders - {ReleaseOrder.AT_ONCE} and not streams.is_idle():
                _hold_in_background(state, batch)
                return False
            frees_wait = not cu.capabilities.wait_for_all_streams
            if must_settle and not (frees_wait and ReleaseOrder.AS_WAITING_FREE in orders):
                state.barrier.wait()
            return True
    except ClosedError:
        streams.in_flight.pending.clear()  # The context is gone, and its work went with it.
        return True
    except CudaError as error:
        if not fault_was_known:
            _warn(f"could not wait for the device before releasing: {error}")
        if error.code in STICKY:
            return True
        for release in batch:
            if release.order is ReleaseOrder.IN_BACKGROUND:
                release.order = ReleaseOrder.AFTER_ALL_WORK
        return False


def _hold_in_background(state: ContextState, batch: list[Release]) -> None:
    """Keep the owners of other libraries' memory alive until the work that is queued now is done."""
    streams = state.streams
    if owners := [release.needs for release in batch if release.order is ReleaseOrder.IN_BACKGROUND]:
        streams.in_flight.add_to_all(owners)
        with streams.lock:
            for stream in streams.running():
                streams.in_flight.add(stream, [owners])


def _run(state: ContextState, release: Release) -> None:
    fault_was_known = has_faulted(state.cu)
    try:
        # The action is taken out before it runs. Ctrl-C can then leak an object, but cannot free it twice.
        action, release.action = release.action, None
        if action:
            action()
    except ClosedError:
        pass  # The object went with its context, and its handle may belong to something else by now.
    except CudaError as error:
        if not fault_was_known:
            _warn(f"could not release {release.label}: {error}")
    finally:
        release.needs = None
        state.unreleased.pop(id(release), None)  # Ctrl-C may have come before it was listed.


def _warn(message: str) -> None:
    warnings.warn(message, CleanupWarning, stacklevel=stack_level_of_user())
