"""Looks up the memory that rawcuda's own objects stand for: buffers, trees, kept entries and globals."""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rawcuda import raw
from rawcuda.core.extension import (
    STATES,
    Allocation,
    ContextState,
    LoadedModule,
    alive,
    loaded_modules,
    resource_of,
)
from rawcuda.errors import Error
from rawcuda.ptx.names import source_name
from rawcuda.spans import Span, SpanTable

_globals_by_module = weakref.WeakKeyDictionary[LoadedModule, SpanTable[Span]]()


@dataclass(eq=False)
class Item(Span):
    """The memory of one of rawcuda's objects. `kind` is "buffer", "kept" or "global"."""

    kind: str
    state: ContextState
    memory: Allocation | None  # This is None for a global that was found through its module.


def states_of(apis: Iterable[raw.Api]) -> list[ContextState]:
    """Return the states of this process's live contexts on some drivers, newest first for each driver."""
    states = [
        state for state in list(STATES.values()) if state.process == os.getpid() and not state.closed_reason
    ]
    return [state for api in apis for state in reversed(states) if state.cu is api]


def item_at(state: ContextState, address: int) -> Item | None:
    """Return the object of a context that contains an address, or None."""
    if (memory := state.addresses.find(address)) and not memory.source.is_part_of_parent:
        return item_for(memory)
    return next(_globals_near(state, address, 0), None)


def items_near(state: ContextState, address: int, margin: int) -> Iterator[Item]:
    """Yield the objects of a context that come within `margin` bytes of an address."""
    for memory in state.addresses.near(address, margin):
        if not memory.source.is_part_of_parent:
            yield item_for(memory)
    yield from _globals_near(state, address, margin)


def item_for(memory: Allocation) -> Item:
    kind = "global" if memory.source.is_part_of_parent else "kept" if memory.source.description else "buffer"
    return Item(memory.address, memory.nbytes, span_label(memory), kind, memory.state, memory)


def holders(memory: Allocation) -> list[str]:
    """Name everything that keeps an allocation alive, apart from Python's own references."""
    state = memory.state
    names = [name for referrer in alive(memory.referrers) for name in referrer.describe_pointers_to(memory)]
    names += (
        f"ctx.resident[{name!r}]"
        for name, entry in state.resident.copy().items()
        if resource_of(entry) is memory
    )
    return sorted(names) + ["its detached address"] * (memory in state.detached)


def span_label(memory: Allocation) -> str:
    """Return the label for an allocation's span, such as "kept entry 'x', a buffer of float32[4]"."""
    description, label = memory.source.description, without_parentheses(memory.label)
    return f"{description}, {label}" if description else label


def without_parentheses(label: str) -> str:
    """Turn "a view (int8[4])" into "a view of int8[4]", since a span adds parentheses of its own."""
    return re.sub(r" \((.*)\)$", r" of \1", label)


def _globals_near(state: ContextState, address: int, margin: int) -> Iterator[Item]:
    for module in loaded_modules(state):
        with contextlib.suppress(Error):  # After a fault, the driver no longer says where the globals are.
            if len(getattr(_globals_by_module.get(module), "spans", ())) != len(module.symbols):
                symbols = list(module.symbols.values())
                _globals_by_module[module] = SpanTable(Span(s.address, s.nbytes, s.symbol) for s in symbols)
        table = _globals_by_module.get(module)
        for span in table.overlapping(address - margin, 2 * margin + 1) if table else ():
            label = f"global {source_name(span.label).short!r} of {module.name}"
            yield Item(span.start, span.nbytes, label, "global", state, None)
