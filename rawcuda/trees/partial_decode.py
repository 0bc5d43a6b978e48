"""Downloads a small part of a large tree node by node, without reading the rest of its block."""

from __future__ import annotations

from collections import deque
from typing import Any

from rawcuda.core.extension import Allocation, read_region
from rawcuda.core.types.layout import Region
from rawcuda.trees.kinds import Kind, Numbers, PointerTo, StructLayout
from rawcuda.trees.outside import BrokenPointer, Resolver
from rawcuda.trees.tree_layout import Node, TreeLayout

# Following one pointer here takes about as long as `Decoding` takes for this many nodes, or this many bytes.
_NODES_PER_STEP, _BYTES_PER_STEP = 64, 1 << 18


class PartTooLargeError(Exception):
    """The part reaches so many nodes that it is quicker to decode the whole block."""


class PartialDecoding:
    """The host objects for the nodes that one node leads to. They are the same as those of `Decoding`.

    It gives up once it has taken about as long as the whole block would. So a download that falls back on
    `Decoding` still takes time in proportion to the part.
    """

    def __init__(self, tree_layout: TreeLayout, memory: Allocation, resolve_outside: Resolver) -> None:
        self._tree_layout, self._memory, self._resolve_outside = tree_layout, memory, resolve_outside
        node_count = sum(len(group.offsets) for group in tree_layout.groups)
        self._steps_left = node_count // _NODES_PER_STEP + tree_layout.nbytes // _BYTES_PER_STEP
        self._objects: dict[Node, Any] = {}
        self._unfilled: deque[Node] = deque()
        self.has_broken_pointers = False

    def value_of(self, node: Node) -> Any:
        """Return the host object for a node. Raises PartTooLargeError if it leads to too many others."""
        value = self._object_for(node)
        while self._unfilled:
            self._fill(self._unfilled.popleft())
        return value

    def _object_for(self, node: Node) -> Any:
        """Return a node's object, making it if need be. A new list or struct is filled later."""
        if node.skipped:
            return self._object_for(Node(node.group, node.member)).reshape(-1)[node.skipped :]
        if node not in self._objects:
            element = node.group.element
            if isinstance(element, Numbers):
                self._objects[node] = self._read(node)
            else:
                cls: Any = (
                    element.cls if node.group.form == "record" and isinstance(element, StructLayout) else list
                )
                self._objects[node] = cls.__new__(cls)
                self._unfilled.append(node)
        return self._objects[node]

    def _fill(self, node: Node) -> None:
        data, element, value = self._read(node), node.group.element, self._objects[node]
        if node.group.form != "record":
            value += self._follow(node, "", element, 0, data)
            return
        assert isinstance(element, StructLayout)
        for name, kind, length, offset in element.fields:
            if isinstance(kind, Numbers):
                vars(value)[name] = data[name] if kind.shape else data[name].tolist()
            else:
                items = self._follow(node, name, kind, offset, data[name].reshape(-1))
                vars(value)[name] = items if length else items[0]

    def _follow(self, node: Node, name: str, kind: Kind, offset: int, items: Any) -> list[Any]:
        """Return the objects for an array of pointers or structs that lies at an offset in a node."""
        self._steps_left -= len(items)
        if self._steps_left < 0:
            raise PartTooLargeError
        if isinstance(kind, PointerTo):
            wants_row = name in node.group.lead_to_rows
            return [
                self._at(address, kind.target, wants_row) if address else None for address in items.tolist()
            ]
        start = self._memory.address + node.offset + offset
        return [self._at(start + index * kind.nbytes, kind, False) for index in range(len(items))]

    def _at(self, address: int, target: Kind | None, wants_row: bool) -> Any:
        if node := self._tree_layout.node_at(address - self._memory.address, target, wants_row):
            return self._object_for(node)
        value = self._resolve_outside(address, target)
        self.has_broken_pointers |= isinstance(value, BrokenPointer)
        return value

    def _read(self, node: Node) -> Any:
        return read_region(self._memory, Region(self._memory.address + node.offset, node.layout))
