"""Follows pointers from some handles, breadth first, reading no more of the device than it shows."""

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
    buffer_over,
    loaded_modules,
    read_region,
)
from rawcuda.core.global_variable import Global
from rawcuda.core.module import Module
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Layout, Region
from rawcuda.debug import inventory
from rawcuda.debug.diagrams.boxes import Box, Row
from rawcuda.debug.driver_queries import host_mapping
from rawcuda.debug.identify import MemorySnapshot
from rawcuda.errors import ArgumentError
from rawcuda.ptx.names import source_name
from rawcuda.raw import loader
from rawcuda.spans import BEYOND_ANY_MEMORY
from rawcuda.text import counted, describe
from rawcuda.trees.kinds import Kind, Numbers, PointerTo, StructLayout, fields_of
from rawcuda.trees.tree import Tree, node_of, tree_layout_of
from rawcuda.trees.tree_layout import Node

_LEAST_LIKELY_ADDRESS = 1 << 32
_MOST_NUMBERS = 4
_PROBLEMS = {
    "host": "host memory",
    "freed": "freed",
    "past_end": "past an end",
    "before_start": "before a start",
}


class Walk:
    def __init__(self, max_boxes: int, max_rows: int) -> None:
        self._max_boxes, self._max_rows = max_boxes, max_rows
        self._boxes: dict[Hashable, Box] = {}
        self._unread: deque[tuple[Box, Callable[[], Iterable[Row]]]] = deque()
        self._surveys: dict[ContextState | None, MemorySnapshot] = {}

    def from_handles(self, handles: list[tuple[str, object]]) -> list[Box]:
        roots = [Box("host", f"{name}: {type(thing).__name__}".removeprefix(": ")) for name, thing in handles]
        for box, (_, thing) in zip(roots, handles, strict=True):
            box.rows += self._of_handle(thing)
        while self._unread:
            box, read = self._unread.popleft()
            box.rows += read()
        return [*roots, *self._boxes.values()]

    def _of_handle(self, thing: object) -> Iterable[Row]:
        if isinstance(thing, Closeable) and thing.closed:
            return [Row("", note=thing._closed_reason.removeprefix("was "), is_dangling=True)]
        if isinstance(thing, Tree):
            return [self._to_node("", thing._resource, node_of(thing))]
        if isinstance(thing, Buffer):
            return [self._to_memory("", thing._resource, thing._address)]
        if isinstance(thing, Global):
            return [self._to_global("", thing._module, thing._place)]
        if isinstance(thing, Module):
            return self._of_programs([thing._resource])
        if isinstance(thing, BaseContext):
            return self._of_context(thing._resource.state)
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
        """Its globals, and the memory that nothing on the device is known to point to."""
        yield from self._of_programs(loaded_modules(state))
        names = {entry._resource: f"resident[{name!r}]" for name, entry in state.resident.copy().items()}
        names |= dict.fromkeys(state.detached.copy(), "detached")
        memories = [item.memory for item in inventory.items(state) if item.memory]
        roots = [memory for memory in memories if memory in names or not inventory.holders(memory)]
        yield from self._abridged(roots, lambda memory: self._to_whole(names.get(memory, ""), memory))

    def _of_programs(self, programs: Iterable[LoadedModule]) -> Iterator[Row]:
        """The globals that are pointers, or have some in them now."""
        places = [
            (source_name(place.symbol).short, program, place)
            for program in programs
            for place in program.symbols.values()
            if place.may_hold_pointers
            and (place.nbytes == 8 or _are_likely_addresses(_words(program, place)).any())
        ]
        return self._abridged(places, lambda found: self._to_global(*found))

    def _pointer(
        self, name: str, address: int, state: ContextState | None, closed: Iterable[Allocation] = ()
    ) -> Row:
        """`closed` are targets that it was given, whose addresses may have a new owner by now."""
        if not address:
            return Row(name, note="null")
        if gone := next(
            (memory for memory in closed if memory.closed_reason and memory.contains(address)), None
        ):
            return Row(name, note=f"{address:#x}, closed {gone.layout}", is_dangling=True)
        if memory := state and state.addresses.find(address):
            if memory.source.is_part_of_parent and isinstance(program := memory.parent, LoadedModule):
                return self._to_global(name, program, _place_at(program, address), address)
            return self._to_memory(name, memory, address)
        if state not in self._surveys:
            self._surveys[state] = MemorySnapshot([state.cu] if state else loader.loaded())
        found = self._surveys[state].identify(address)
        if found.span and found.kind in MemorySnapshot.DEVICE_KINDS:
            box = Box("host" if found.kind == "pinned" else "device", found.span.label, found.span.start)
            return self._arrow(name, address, found.span.start, box, list)
        return Row(
            name, note=f"{address:#x}, {_PROBLEMS.get(found.kind, 'unknown memory')}", is_dangling=True
        )

    def _to_whole(self, name: str, memory: Allocation) -> Row:
        return self._to_memory(name, memory, buffer_over(memory)._address)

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
        self, name: str, program: LoadedModule, place: GlobalSymbol, address: int | None = None
    ) -> Row:
        box = Box("device", f"global {source_name(place.symbol).short}", place.address)
        return self._arrow(
            name, address or place.address, place.address, box, partial(self._global_rows, program, place)
        )

    def _arrow(
        self, name: str, address: int, key: Hashable, box: Box, read: Callable[[], Iterable[Row]]
    ) -> Row:
        if key not in self._boxes:
            if len(self._boxes) >= self._max_boxes:
                return Row(name, note=f"{box.title}, not drawn")
            self._boxes[key] = box
            self._unread.append((box, read))
        offset = address - (box.address or 0)
        return Row(name, target=self._boxes[key], note=f"+ {counted(offset, 'byte')}" if offset else "")

    def _global_rows(self, program: LoadedModule, place: GlobalSymbol) -> Iterable[Row]:
        if not place.may_hold_pointers:
            return [Row("", counted(place.nbytes, "byte"))]
        words = _words(program, place)
        slots = [0] if len(words) == 1 else np.flatnonzero(_are_likely_addresses(words)).tolist()

        def row(slot: int) -> Row:
            word, name = int(words[slot]), f"+{8 * slot}" if len(words) > 1 else ""
            if word and not _are_likely_addresses(words[slot]):
                return Row(name, str(word))
            given = program.known_target(place.address + 8 * slot, word)
            return self._pointer(name, word, program.state, [given._resource] if given else [])

        return self._abridged(slots, row)

    def _array_rows(self, memory: Allocation, region: Region) -> Iterable[Row]:
        """A plain buffer of uint64 is drawn as a table if it begins with addresses."""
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
                _numbers(_read(memory, address, Layout.packed(min(count, _MOST_NUMBERS), kind.dtype)), count),
            )
        if isinstance(kind, StructLayout):
            return self._to_memory(f"{name} (inside)", memory, address, kind)
        stored = int(_read(memory, address, Layout.packed((), np.uint64)))
        if memory.contains(stored):
            return self._to_memory(name, memory, stored, kind.target, is_row)
        return self._pointer(name, stored, memory.state, memory.targets)

    def _abridged(self, items: Any, row: Callable[[Any], Row]) -> Iterator[Row]:
        """The first few and the last."""
        shown = len(items) if len(items) <= self._max_rows else self._max_rows - 2
        yield from map(row, items[:shown])
        if shown < len(items):
            yield Row("", f"... {len(items) - shown - 1:,} more")
            yield row(items[-1])


def _words(program: LoadedModule, place: GlobalSymbol) -> Array:
    return _read(program, place.address, Layout.packed(min(place.nbytes, MAX_SEARCHED_BYTES) // 8, np.uint64))


def _place_at(program: LoadedModule, address: int) -> GlobalSymbol:
    return next(place for place in program.symbols.values() if 0 <= address - place.address < place.nbytes)


def _read(owner: Allocation | LoadedModule, address: int, layout: Layout) -> Array:
    return read_region(owner, Region(address, layout))


def _are_likely_addresses(words: Any) -> Any:
    return (words >= _LEAST_LIKELY_ADDRESS) & (words < BEYOND_ANY_MEMORY)


def _is_address(word: int) -> bool:
    """A program that is not position-independent has its heap at low addresses."""
    return bool(_are_likely_addresses(word) or host_mapping(word))


def _numbers(first: Array, count: int) -> str:
    shown = (
        f"{value:.4g}" if first.dtype.kind in "fc" else str(value) for value in first[:_MOST_NUMBERS].tolist()
    )
    return ", ".join(shown) + (", ..." if count > min(len(first), _MOST_NUMBERS) else "")
