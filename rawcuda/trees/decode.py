"""Rebuilds host objects from a copy of a tree's block, following the pointers as they are now."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rawcuda.errors import Error
from rawcuda.trees import paths
from rawcuda.trees.kinds import Field, Kind, Numbers, PointerTo, StructLayout
from rawcuda.trees.tree_layout import Group, Integers, Node, TreeLayout, cells


@dataclass
class Broken:
    """Stands where a pointer leads nowhere valid. It is an error only if the root leads to it."""

    error_type: type[Error]
    problem: str

    def error(self, path: str) -> Error:
        return self.error_type(f"{path} {self.problem}")


class Decoding:
    """Every node is made first, group by group, and then linked. So cycles and depth cost nothing."""

    def __init__(
        self, tree_layout: TreeLayout, base: int, block: Any, stray: Callable[[int, Kind | None], object]
    ) -> None:
        """`stray` gives the value of a pointer that leads to no node."""
        self._tree_layout, self._base, self._block, self._stray = tree_layout, base, block, stray
        # One list, so that a pointer's value is an index. Each pass over 100,000 objects shows.
        self._objects: list[Any] = [None]
        self._firsts: dict[Group, int] = {}
        self._has_broken = False
        for group in tree_layout.groups:
            self._firsts[group] = len(self._objects)
            self._make(group)
        for group in tree_layout.groups:
            nodes = itertools.islice(
                self._objects, self._firsts[group], self._firsts[group] + len(group.offsets)
            )
            if group.form == "record" and isinstance(group.element, StructLayout):
                names = group.element._cls._names
                columns = [self._column(group, field) for field in group.element._fields]
                for record, *values in zip(nodes, *columns, strict=True):
                    vars(record).update(zip(names, values, strict=True))
            elif group.form != "leaf":
                items = self._values(group, "", group.element, group.element_offsets())
                for sequence, length in zip(nodes, group.lengths.data, strict=True):
                    sequence.extend(itertools.islice(items, length))

    def value_of(self, node: Node) -> Any:
        value = self._objects[self._firsts[node.group] + node.member]
        return value.reshape(-1)[node.skipped :] if node.skipped else value

    def first_broken(self, root: object, error_type: type[Error] = Error) -> Error | None:
        def is_wanted(value: object) -> bool:
            return isinstance(value, Broken) and issubclass(value.error_type, error_type)

        found: Any = self._has_broken and paths.find(root, is_wanted)
        return found[0].error(found[1]) if found else None

    def _make(self, group: Group) -> None:
        element = group.element
        if not isinstance(element, Numbers):
            cls = element._cls if group.form == "record" and isinstance(element, StructLayout) else list
            self._objects += (cls.__new__(cls) for _ in range(len(group.offsets)))
            return
        first, step = int(group.offsets[0]), group.step
        numbers = self._block[first : group.offsets[-1] + group.lengths[-1] * step].view(element.dtype)
        # `windows[length][start]` is `numbers[start : start + length]`, and quicker to take.
        windows = {
            length: np.ndarray(
                (len(numbers) - length + 1, length), element.dtype, numbers, strides=(step, step)
            )
            for length in np.unique(group.lengths).tolist()
        }
        starts = (group.offsets - first) // step
        self._objects += map(operator.getitem, map(windows.__getitem__, group.lengths.data), starts.data)
        for member, shape in group.shapes.items():
            place = self._firsts[group] + member
            self._objects[place] = self._objects[place].reshape(shape)

    def _column(self, group: Group, field: Field) -> list[Any]:
        if isinstance(kind := field.kind, Numbers):
            values = cells(self._block, field.nbytes)[group.offsets + field.offset].view(kind.dtype)
            return list(values.reshape(-1, *kind.shape)) if kind.shape else values.tolist()
        items = list(self._values(group, field.name, kind, field.places_in(group.offsets)))
        return (
            [items[first : first + field.length] for first in range(0, len(items), field.length)]
            if field.length
            else items
        )

    def _values(self, group: Group, name: str, kind: Kind, offsets: Integers) -> Iterator[Any]:
        """Of the pointers, or the embedded structs, at some offsets."""
        if not isinstance(kind, PointerTo):
            return self._follow(offsets.astype(np.uint64) + self._base, kind, False)
        addresses = cells(self._block, 8)[offsets].view(np.uint64)
        return self._follow(addresses, kind.target, name in group.lead_to_rows)

    def _follow(self, addresses: Any, target: Kind | None, wants_row: bool) -> Iterator[Any]:
        indices = np.zeros(len(addresses), np.int64)
        offsets, open_places = (addresses - self._base).view(np.int64), np.flatnonzero(addresses)
        for group in self._tree_layout.candidates(target, wants_row):
            members, distances = group.places(offsets[open_places])
            indices[open_places] = self._firsts[group] + members
            open_places = open_places[distances != 0]
        for place in open_places.tolist():
            node = self._tree_layout.node_at(int(offsets[place]), target)
            value = self.value_of(node) if node else self._stray(int(addresses[place]), target)
            self._has_broken |= isinstance(value, Broken)
            indices[place] = len(self._objects)
            self._objects.append(value)
        return map(self._objects.__getitem__, indices.data)
