"""Follows pointers from the user's objects, and reads no more of the device than the diagram shows."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.context import BaseContext
from rawcuda.core.extension import (
    MAX_SEARCHED_BYTES,
    Allocation,
    Closeable,
    ContextState,
    GlobalSymbol,
    LoadedModule,
    alive,
    buffer_over,
    closed_reason,
    loaded_modules,
    parts_of_global,
    read_region,
    region_of,
    resource_of,
)
from rawcuda.core.global_variable import Global
from rawcuda.core.module import Module
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Layout, Region
from rawcuda.debug import inventory
from rawcuda.debug.diagrams.boxes import Box, Row
from rawcuda.debug.driver_queries import host_mapping
from rawcuda.debug.identify import DEVICE_KINDS, AddressIdentifier
from rawcuda.errors import ArgumentError
from rawcuda.ptx.names import source_name
from rawcuda.raw import loader
from rawcuda.spans import BEYOND_ANY_MEMORY
from rawcuda.text import counted, describe
from rawcuda.trees.kinds import Kind, Numbers, PointerTo, StructLayout, fields_of
from rawcuda.trees.tree import Tree, node_of, tree_layout_of
from rawcuda.trees.tree_layout import Node

_MIN_LIKELY_ADDRESS = 1 << 32
_MAX_NUMBERS_SHOWN = 4
_PROBLEMS = {
    "host": "host memory",
    "freed": "freed",
    "past_end": "past an end",
    "before_start": "before a start",
}


class PointerWalk:
    """A breadth-first walk that makes a box for each piece of memory, until it has `max_boxes` of them."""

    def __init__(self, max_boxes: int, max_rows: int) -> None:
        self._max_boxes, self._max_rows = max_boxes, max_rows
        self._boxes: dict[Hashable, Box] = {}
        self._unread: deque[tuple[Box, Callable[[], Iterable[Row]]]] = deque()

    def from_handles(self, handles: list[tuple[str, object]]) -> list[Box]:
        """Return the boxes for some named objects, and for all that they lead to."""
        roots = [Box("host", f"{name}: {type(thing).__name__}".removeprefix(": ")) for name, thing in handles]
        for box, (_, thing) in zip(roots, handles, strict=True):
            box.rows += self._of_handle(thing)
        while self._unread:
            box, read = self._unread.popleft()
            box.rows += read()
        return [*roots, *self._boxes.values()]

    def _of_handle(self, thing: object) -> Iterable[Row]:
        if isinstance(thing, Closeable) and thing.closed:
            return [Row("", note=closed_reason(thing).removeprefix("was "), is_dangling=True)]
        if isinstance(thing, Tree):
            return [self._to_node("", resource_of(thing), node_of(thing))]
        if isinstance(thing, Buffer):
            return [self._to_memory("", resource_of(thing), region_of(thing).address)]
        if isinstance(thing, Global):
            return [self._to_global("", *parts_of_global(thing)[:2])]
        if isinstance(thing, Module):
            return self._of_modules([resource_of(thing)])
        if isinstance(thing, BaseContext):
            return self._of_context(resource_of(thing).state)
        if (
            isinstance(thing, int | np.integer | float)
            and not isinstance(thing, bool)
            and float(thing).is_integer()
        ):
            states = inventory.states_of(loader.loaded())
            owner = next((state for state in states if state.addresses.find(int(thing))), None)
            return [self._pointer("", int(thing) % 2**64, owner)]
        raise ArgumentError(
            f"diagram draws buffers, trees, globals, modules, contexts and addresses; got {describe(thing)}"
        )

    def _of_context(self, state: ContextState) -> Iterator[Row]:
        """Yield a context's globals, and its memory that nothing on the device is known to point to."""
        yield from self._of_modules(loaded_modules(state))
        names = {resource_of(entry): f"resident[{name!r}]" for name, entry in state.resident.copy().items()}
        names |= dict.fromkeys(state.detached.copy(), "detached")
        memories = [memory for memory in state.addresses.all() if not memory.source.is_part_of_parent]
        roots = [memory for memory in memories if memory in names or not alive(memory.referrers)]
        yield from self._abridged(roots, lambda memory: self._to_whole(names.get(memory, ""), memory))

    def _of_modules(self, modules: Iterable[LoadedModule]) -> Iterator[Row]:
        """Return a row for each global that is a pointer, or that has pointers in it now."""
        symbols = [
            (source_name(symbol.symbol).short, module, symbol)
            for module in modules
            for symbol in module.symbols.values()
            if symbol.may_hold_pointers
            and (symbol.nbytes == 8 or _are_likely_addresses(_words(module, symbol)).any())
        ]
        return self._abridged(symbols, lambda found: self._to_global(*found))

    def _pointer(
        self, name: str, address: int, state: ContextState | None, known_targets: Iterable[Allocation] = ()
    ) -> Row:
        """Return the row for a stored pointer.

        `known_targets` are the allocations that it was given. If one of those is closed, the pointer dangles
        even though its address may have a new owner by now.
        """
        if not address:
            return Row(name, note="null")
        if gone := next(
            (memory for memory in known_targets if memory.closed_reason and memory.contains(address)), None
        ):
            return Row(name, note=f"{address:#x}, closed {gone.layout}", is_dangling=True)
        if memory := state and state.addresses.find(address):
            if memory.source.is_part_of_parent and isinstance(module := memory.parent, LoadedModule):
                return self._to_global(name, module, _symbol_at(module, address), address)
            return self._to_memory(name, memory, address)
        found = AddressIdentifier([state.cu] if state else loader.loaded()).identify(address)
        if found.span and found.kind in DEVICE_KINDS:
            box = Box("host" if found.kind == "pinned" else "device", found.span.label, found.span.start)
            return self._arrow(name, address, found.span.start, box, list)
        return Row(
            name, note=f"{address:#x}, {_PROBLEMS.get(found.kind, 'unknown memory')}", is_dangling=True
        )

    def _to_whole(self, name: str, memory: Allocation) -> Row:
        return self._to_memory(name, memory, region_of(buffer_over(memory)).address)

    def _to_memory(
        self, name: str, memory: Allocation, address: int, target: Kind | None = None, is_row: bool = False
    ) -> Row:
        if isinstance(tree := buffer_over(memory), Tree):
            offset, root = address - memory.address, tree_layout_of(tree).root
            is_root = offset == root.offset and target is None
            if node := root if is_root else tree_layout_of(tree).node_at(offset, target, is_row):
                return self._to_node(name, memory, node)
            return Row(name, note=f"{address:#x}, {tree_layout_of(tree).describe(offset)}", is_dangling=True)
        title = (
            f"{memory.source.description}: {memory.layout}"
            if memory.source.description
            else str(memory.layout)
        )
        read = partial(self._array_rows, memory, Region(memory.address, memory.layout))
        return self._arrow(name, address, memory, Box("device", title, memory.address), read)

    def _to_node(self, name: str, memory: Allocation, node: Node) -> Row:
        whole, element = node._replace(skipped=0), node.group.element
        title = str(whole.layout) if isinstance(element, Numbers) else element.name
        if node.group.form in ("table", "row"):
            title += f"[{whole.layout.shape[0]}]"
        box = Box("device", title, memory.address + whole.offset)
        return self._arrow(
            name, memory.address + node.offset, (memory, whole), box, partial(self._node_rows, memory, whole)
        )

    def _to_global(
        self, name: str, module: LoadedModule, symbol: GlobalSymbol, address: int | None = None
    ) -> Row:
        box = Box("device", f"global {source_name(symbol.symbol).short}", symbol.address)
        return self._arrow(
            name, address or symbol.address, symbol.address, box, partial(self._global_rows, module, symbol)
        )

    def _arrow(
        self, name: str, address: int, key: Hashable, box: Box, read: Callable[[], Iterable[Row]]
    ) -> Row:
        """Return a row that points into a box. If the box is new, `read` will later give its rows."""
        if key not in self._boxes:
            if len(self._boxes) >= self._max_boxes:
                return Row(name, note=f"{box.title}, not drawn")
            self._boxes[key] = box
            self._unread.append((box, read))
        offset = address - (box.address or 0)
        return Row(name, target=self._boxes[key], note=f"+ {counted(offset, 'byte')}" if offset else "")

    def _global_rows(self, module: LoadedModule, symbol: GlobalSymbol) -> Iterable[Row]:
        if not symbol.may_hold_pointers:
            return [Row("", counted(symbol.nbytes, "byte"))]
        words = _words(module, symbol)
        slots = [0] if len(words) == 1 else np.flatnonzero(_are_likely_addresses(words)).tolist()

        def row(slot: int) -> Row:
            word, name = int(words[slot]), f"+{8 * slot}" if len(words) > 1 else ""
            if word and not _are_likely_addresses(words[slot]):
                return Row(name, str(word))
            given = module.known_target(symbol.address + 8 * slot, word)
            return self._pointer(name, word, module.state, [resource_of(given)] if given else [])

        return self._abridged(slots, row)

    def _array_rows(self, memory: Allocation, region: Region) -> Iterable[Row]:
        """Return an array's first values. An array of uint64 that begins with addresses becomes a table."""
        layout = region.layout
        if not layout.nbytes or layout.dtype.names:
            return []
        corner = (
            region.select((*[0] * (len(layout.shape) - 1), slice(self._max_rows))) if layout.shape else region
        )
        first = _read(memory, *corner).ravel()
        if layout.dtype == np.uint64 and len(layout.shape) == 1 and any(map(_is_address, first.tolist())):
            return self._items("", PointerTo(None), layout.shape[0], memory, region.address, False)
        return [Row("", _numbers(first, layout.nbytes // layout.dtype.itemsize))]

    def _node_rows(self, memory: Allocation, node: Node) -> Iterator[Row]:
        group, address = node.group, memory.address + node.offset
        if group.form == "leaf":
            yield from self._array_rows(memory, Region(address, node.layout))
        elif group.form != "record":
            yield from self._items(
                "", group.element, node.layout.shape[0], memory, address, "" in group.lead_to_rows
            )
        elif isinstance(group.element, StructLayout):
            for field in fields_of(group.element):
                start, is_row = address + field.offset, field.name in group.lead_to_rows
                if field.length:
                    yield from self._items(field.name, field.kind, field.length, memory, start, is_row)
                else:
                    yield self._member(field.name, field.kind, memory, start, is_row)

    def _items(
        self, name: str, kind: Kind, count: int, memory: Allocation, address: int, is_row: bool
    ) -> Iterator[Row]:
        return self._abridged(
            range(count),
            lambda index: self._member(
                f"{name}[{index}]", kind, memory, address + index * kind.nbytes, is_row
            ),
        )

    def _member(self, name: str, kind: Kind, memory: Allocation, address: int, is_row: bool) -> Row:
        if isinstance(kind, Numbers):
            count = kind.nbytes // kind.dtype.itemsize
            return Row(
                name,
                _numbers(
                    _read(memory, address, Layout.packed(min(count, _MAX_NUMBERS_SHOWN), kind.dtype)), count
                ),
            )
        if isinstance(kind, StructLayout):
            return self._to_memory(f"{name} (inside)", memory, address, kind)
        stored = int(_read(memory, address, Layout.packed((), np.uint64)))
        if memory.contains(stored):
            return self._to_memory(name, memory, stored, kind.target, is_row)
        return self._pointer(name, stored, memory.state, memory.targets)

    def _abridged(self, items: Any, row: Callable[[Any], Row]) -> Iterator[Row]:
        """Yield a row for each item. If there are too many, yield only the first few and the last."""
        shown = len(items) if len(items) <= self._max_rows else self._max_rows - 2
        yield from map(row, items[:shown])
        if shown < len(items):
            yield Row("", f"... {len(items) - shown - 1:,} more")
            yield row(items[-1])


def _words(module: LoadedModule, symbol: GlobalSymbol) -> Array:
    return _read(
        module, symbol.address, Layout.packed(min(symbol.nbytes, MAX_SEARCHED_BYTES) // 8, np.uint64)
    )


def _symbol_at(module: LoadedModule, address: int) -> GlobalSymbol:
    return next(symbol for symbol in module.symbols.values() if 0 <= address - symbol.address < symbol.nbytes)


def _read(owner: Allocation | LoadedModule, address: int, layout: Layout) -> Array:
    return read_region(owner, Region(address, layout))


def _are_likely_addresses(words: Any) -> Any:
    return (words >= _MIN_LIKELY_ADDRESS) & (words < BEYOND_ANY_MEMORY)


def _is_address(word: int) -> bool:
    """Also accept a low host address, where a program that is not position-independent has its heap."""
    return bool(_are_likely_addresses(word) or host_mapping(word))


def _numbers(first: Array, count: int) -> str:
    shown = (
        f"{value:.4g}" if first.dtype.kind in "fc" else str(value)
        for value in first[:_MAX_NUMBERS_SHOWN].tolist()
    )
    return ", ".join(shown) + (", ..." if count > min(len(first), _MAX_NUMBERS_SHOWN) else "")
