"""What was made and never closed."""

from __future__ import annotations

import gc
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from rawcuda import context, raw
from rawcuda.core.extension import Allocation, LoadedModule, Resource, collect, staging_addresses
from rawcuda.debug import inventory
from rawcuda.debug.mode.interceptors import contexts
from rawcuda.text import counted

if TYPE_CHECKING:
    from rawcuda.debug.mode.debugger import Debugger

_MOST_LINES = 20


class Leak(NamedTuple):
    """Something that was made and not closed, and where it was made."""

    kind: str  # "allocation", "module" or "context"
    handle: int  # for an allocation, its address
    nbytes: int
    place: str  # where it was made

    def __str__(self) -> str:
        return summary([self])[0]


def find_leaks(debugger: Debugger) -> list[Leak]:
    """What is resident, and the shared contexts, are meant to stay."""
    gc.collect()
    collect()
    ledger, api = debugger._monitor.ledger, raw.load(debugger)
    with ledger.lock:
        contexts.sweep(debugger._monitor)
        blocks = [block for block in ledger.live_blocks() if block.kind != "global"]
        leaks = [Leak("allocation", b.usable.start, b.usable.nbytes, str(b.made)) for b in blocks]
        leaks += (Leak("module", m.handle, 0, str(m.made)) for m in ledger.modules.values() if not m.unloaded)
        leaks += (
            Leak("context", c.handle, 0, str(place)) for c in ledger.contexts.values() for place in c.holds
        )
    meant = {shared._resource.state.handle for shared in context._shared.values()}
    for state in inventory.states_of([api]):
        meant.update(staging_addresses(state))
        for entry in state.resident.copy().values():
            meant.update(_kept_by(entry._resource))
    return [leak for leak in leaks if leak.handle not in meant]


def summary(leaks: list[Leak]) -> list[str]:
    """A line for each place, the largest first."""
    groups = defaultdict(list)
    for leak in leaks:
        groups[leak.kind, leak.place].append(leak.nbytes)
    lines = []
    for (kind, place), sizes in sorted(groups.items(), key=lambda group: -sum(group[1]))[:_MOST_LINES]:
        size = f" ({counted(sum(sizes), 'byte')})" if any(sizes) else ""
        lines.append(f"{counted(len(sizes), kind)}{size} made at {place}")
    if len(groups) > _MOST_LINES:
        lines.append(f"and those of {counted(len(groups) - _MOST_LINES, 'more place')}")
    return lines


def report_at_exit(debugger: Debugger) -> None:
    is_healthy = os.getpid() == debugger._monitor.process and not raw.load(debugger)._failures.first_fault
    if is_healthy and (leaks := find_leaks(debugger)):
        print("rawcuda: never closed:", *summary(leaks), sep="\n  ", file=sys.stderr)


def _kept_by(resource: Resource) -> Iterator[int]:
    targets: list[Resource] = []
    if isinstance(resource, Allocation):
        yield resource.address
        targets += resource.targets
    elif isinstance(resource, LoadedModule):
        yield resource.handle
        targets += resource.targets
    for target in targets:
        yield from _kept_by(target)
