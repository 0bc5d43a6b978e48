"""Finds the allocations, modules and contexts that were made and never closed."""

from __future__ import annotations

import contextlib
import gc
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from rawcuda.context import shared_contexts
from rawcuda.core.extension import (
    Allocation,
    ContextState,
    LoadedModule,
    Resource,
    collect,
    resource_of,
    staging_addresses,
    wait_for_our_work,
)
from rawcuda.debug import inventory
from rawcuda.debug.mode.monitor import Monitor, monitor_of
from rawcuda.errors import ClosedError, WaitTimeoutError
from rawcuda.raw import loader
from rawcuda.raw.calls import has_faulted
from rawcuda.text import counted

_MAX_LINES = 20
_WAIT_TIMEOUT_SECONDS = 1


class Leak(NamedTuple):
    """Something that was made and not closed.

    `kind` is "allocation", "module" or "context". `handle` is its address or its driver handle, and `place`
    is the file and line where it was made.
    """

    kind: str
    handle: int
    nbytes: int
    place: str

    def __str__(self) -> str:
        return summary([self])[0]


def finish_queued_work(monitor: Monitor) -> None:
    """Wait briefly for rawcuda's work, so that what has been closed is really released."""
    gc.collect()
    for state in _states_of(monitor):
        if not (state.streams.captures or has_faulted(state.cu)):
            with contextlib.suppress(ClosedError, WaitTimeoutError), state.activated():
                wait_for_our_work(state, _WAIT_TIMEOUT_SECONDS)
    collect()


def find_leaks(monitor: Monitor) -> list[Leak]:
    """Return what is open, apart from the shared contexts and all that is resident."""
    finish_queued_work(monitor)
    ledger = monitor.ledger
    with ledger.lock:
        monitor.notice_lost_contexts()
        blocks = [block for block in ledger.live_blocks() if block.kind != "global"]
        leaks = [Leak("allocation", b.usable.start, b.usable.nbytes, str(b.made)) for b in blocks]
        modules = (m for m in ledger.modules.values() if not (m.unloaded or m.is_meant_to_stay))
        leaks += (Leak("module", module.handle, 0, str(module.made)) for module in modules)
        leaks += (
            Leak("context", c.handle, 0, str(place)) for c in ledger.contexts.values() for place in c.retains
        )
    meant_to_stay = {resource_of(context).state.handle for context in shared_contexts()}
    for state in _states_of(monitor):
        meant_to_stay.update(staging_addresses(state))
        meant_to_stay |= _handles_reached_from(map(resource_of, state.resident.copy().values()))
    return [leak for leak in leaks if leak.handle not in meant_to_stay]


def summary(leaks: list[Leak]) -> list[str]:
    """Return a line for each place that leaked, with the largest leaks first."""
    groups = defaultdict(list)
    for leak in leaks:
        groups[leak.kind, leak.place].append(leak.nbytes)
    lines = []
    for (kind, place), sizes in sorted(groups.items(), key=lambda group: -sum(group[1]))[:_MAX_LINES]:
        size = f" ({counted(sum(sizes), 'byte')})" if any(sizes) else ""
        lines.append(f"{counted(len(sizes), kind)}{size} made at {place}")
    if len(groups) > _MAX_LINES:
        lines.append(f"and those of {counted(len(groups) - _MAX_LINES, 'more place')}")
    return lines


def _states_of(monitor: Monitor) -> list[ContextState]:
    return inventory.states_of(api for api in loader.loaded() if monitor_of(api) is monitor)


def _handles_reached_from(roots: Iterable[Resource]) -> set[int]:
    """Return the addresses and module handles of some resources, and of all that they point to."""
    unvisited, reached = list(roots), set[Resource]()
    while unvisited:
        if (resource := unvisited.pop()) not in reached:
            reached.add(resource)
            unvisited += list(resource.targets)
    return {
        resource.address if isinstance(resource, Allocation) else resource.handle
        for resource in reached
        if isinstance(resource, Allocation | LoadedModule)
    }
