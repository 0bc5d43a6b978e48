"""Rebuilds host objects from a copy of a tree's whole block, following the pointers as they are now."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from rawcuda.trees.kinds import Field, Kind, Numbers, PointerTo, StructLayout
from rawcuda.trees.outside import BrokenPointer, Resolver
from rawcuda.trees.tree_layout import Group, Integers, Node, TreeLayout, cells


class Decoding:
    """The host object for every node of a block.

    All the objects are made first, group by group, and are then linked. So cycles and depth need no care.
    """

    def __init__(self, tree_layout: TreeLayout, base: int, block: Any, resolve_outside: Resolver) -> None:
        """`block` is a copy of the memory at the address `base`."""
        self._tree_layout, self._base, self._block = tree_layout, base, block
        self._resolve_outside = resolve_outside
        # All the objects are in one list, so that NumPy can turn many pointers into indices at once.
        self._objects: list[Any] = [None]
        self._first_index: dict[Group, int] = {}
        self.has_broken_pointers = False
        for group in tree_layout.groups:
            self._first_index[group] = len(self._objects)
            self._make(group)
        for group in tree_layout.groups:
            if group.form != "leaf":
                self._fill(group)

    def value_of(self, node: Node) -> Any:
        """Return the host object for a node."""
        value = self._objects[self._first_index[node.group] + node.member]
        return value.reshape(-1)[node.skipped :] if node.skipped else value

    def _make(self, group: Group) -> None:
        """Make the objects for a group's nodes. Arrays are complete, but lists and structs are empty."""
        element = group.element
        if not isinstance(element, Numbers):
            cls = element.cls if group.form == "record" and isinstance(element, StructLayout) else list
            self._objects += (cls.__new__(cls) for _ in range(len(group.offsets)))
            return
        first, step = int(group.offsets[0]), group.step
        numbers = self._block[first : group.offsets[-1] + group.lengths[-1] * step].view(element.dtype)
        # `windows[length][start]` is `numbers[start : start + length]`, but is quicker to get.
        windows = {
            length: np.ndarray(
                (len(numbers) - length + 1, length), element.dtype, numbers, strides=(step, step)
            )
            for length in np.unique(group.lengths).tolist()
        }
        starts = (group.offsets - first) // step
        self._objects += map(operator.getitem, map(windows.__getitem__, group.lengths.data), starts.data)
        for member, shape in group.shapes.items():
            place = self._first_index[group] + member
            self._objects[place] = self._objects[place].reshape(shape)

    def _fill(self, group: Group) -> None:
        """Give a group's structs their fields, or its lists their items."""
        first = self._first_index[group]
        objects = self._objects[first : first + len(group.offsets)]
        if group.form == "record" and isinstance(group.element, StructLayout):
            names = group.element.field_names
            columns = [self._column(group, field) for field in group.element.fields]
            for record, *values in zip(objects, *columns, strict=True):
                vars(record).update(zip(names, values, strict=True))
        else:
            items = self._values(group, "", group.element, group.element_offsets())
            for sequence, length in zip(objects, group.lengths.data, strict=True):
                sequence.extend(itertools.islice(items, length))

    def _column(self, group: Group, field: Field) -> list[Any]:
        """Return the value of one field in each record of a group."""
        if isinstance(kind := field.kind, Numbers):
            values = cells(self._block, field.nbytes)[group.offsets + field.offset].view(kind.dtype)
            return list(values.reshape(-1, *kind.shape)) if kind.shape else values.tolist()
        items = list(self._values(group, field.name, kind, field.element_offsets(group.offsets)))
        return (
            [items[first : first + field.length] for first in range(0, len(items), field.length)]
            if field.length
            else items
        )

    def _values(self, group: Group, name: str, kind: Kind, offsets: Integers) -> Iterator[Any]:
        """Return the objects for the pointers, or for the embedded structs, at some offsets."""
        if not isinstance(kind, PointerTo):
            return self._follow(offsets.astype(np.uint64) + self._base, kind, False)
        addresses = cells(self._block, 8)[offsets].view(np.uint64)
        return self._follow(addresses, kind.target, name in group.lead_to_rows)

    def _follow(self, addresses: Any, target: Kind | None, wants_row: bool) -> Iterator[Any]:
        """Return the objects that an array of addresses lead to."""
        indices = np.zeros(len(addresses), np.int64)
        offsets, unresolved = (addresses - self._base).view(np.int64), np.flatnonzero(addresses)
        for group in self._tree_layout.candidates(target, wants_row):
            members, distances = group.locate(offsets[unresolved])
            indices[unresolved] = self._first_index[group] + members
            unresolved = unresolved[distances != 0]
        # The rest lead into the middle of a leaf, or to no node at all.
        for place in unresolved.tolist():
            node = self._tree_layout.node_at(int(offsets[place]), target)
            value = self.value_of(node) if node else self._resolve_outside(int(addresses[place]), target)
            self.has_broken_pointers |= isinstance(value, BrokenPointer)
            indices[place] = len(self._objects)
            self._objects.append(value)
        return map(self._objects.__getitem__, indices.data)
