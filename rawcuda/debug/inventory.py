"""All the memory that rawcuda's objects stand for, in any number of contexts."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rawcuda import raw
from rawcuda.core.extension import (
    STATES,
    Allocation,
    ContextState,
    alive,
    loaded_modules,
)
from rawcuda.errors import Error
from rawcuda.ptx.names import source_name
from rawcuda.spans import Span


@dataclass(eq=False)
class Item(Span):
    kind: str
    state: ContextState
    memory: Allocation | None  # None for a global


def states_of(apis: Iterable[raw.Api]) -> list[ContextState]:
    states = [
        state for state in list(STATES.values()) if state.process == os.getpid() and not state.closed_reason
    ]
    return [state for api in apis for state in reversed(states) if state.cu is api]


def items(state: ContextState) -> Iterator[Item]:
    for memory in state.addresses.all():
        if not memory.source.is_part_of_parent:
            yield item_for(memory)
    for program in loaded_modules(state):
        with contextlib.suppress(Error):  # after a fault the driver no longer says where globals are
            for place in list(program.symbols.values()):
                label = f"global {source_name(place.symbol).short!r} of {program.name}"
                yield Item(place.address, place.nbytes, label, "global", state, None)


def item_for(memory: Allocation) -> Item:
    kind = "global" if memory.source.is_part_of_parent else "kept" if memory.source.description else "buffer"
    label = re.sub(r" \((.*)\)$", r" of \1", memory.label)  # a span's own parentheses follow it
    label = f"{memory.source.description}, {label}" if memory.source.description else label
    return Item(memory.address, memory.nbytes, label, kind, memory.state, memory)


def holders(memory: Allocation) -> list[str]:
    """What keeps it alive, Python's own references aside."""
    state = memory.state
    names = [name for referrer in alive(memory.referrers) for name in referrer.describe_pointers_to(memory)]
    names += (
        f"ctx.resident[{name!r}]"
        for name, entry in state.resident.copy().items()
        if entry._resource is memory
    )
    return sorted(names) + ["its detached address"] * (memory in state.detached)
