"""What lies where in a tree's block. It keeps none of the user's objects."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rawcuda.core.types.layout import Layout
from rawcuda.trees.kinds import Kind, Numbers, PointerTo, StructLayout, dtype_of

Integers: TypeAlias = Any  # an array of int64


@dataclass(eq=False)
class Group:
    """The nodes of one form and element type, by ascending offset.

    A leaf is an array of numbers, a table one of pointers, and a row one of structs. A record is one
    struct, which may lie inside a row or another record.
    """

    form: Literal["leaf", "table", "row", "record"]
    element: Kind
    offsets: Integers = None
    lengths: Integers = None  # in elements; for a leaf, in numbers
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of leaves that are not flat
    # The pointers that were given lists of structs. Only they lead back to a row, not to its first record.
    lead_to_rows: set[str] = field(default_factory=set)

    @property
    def step(self) -> int:
        """The bytes of each thing that `lengths` counts."""
        return self.element.dtype.itemsize if isinstance(self.element, Numbers) else self.element.nbytes

    def element_offsets(self) -> Integers:
        """Of every element of every node, in order."""
        firsts = np.cumsum(self.lengths) - self.lengths
        origins = (self.offsets - firsts * self.step).repeat(self.lengths)
        return origins + np.arange(len(origins)) * self.step

    def places(self, offsets: Integers) -> tuple[Integers, Integers]:
        """For each offset, the last node that starts at or before it, and how far before."""
        members = np.maximum(np.searchsorted(self.offsets, offsets, "right") - 1, 0)
        return members, offsets - self.offsets[members]


class Node(NamedTuple):
    group: Group
    member: int
    skipped: int = 0  # the numbers of a leaf that a pointer into it has passed

    @property
    def offset(self) -> int:
        return int(self.group.offsets[self.member]) + self.skipped * self.group.step

    @property
    def layout(self) -> Layout:
        group, length = self.group, int(self.group.lengths[self.member]) - self.skipped
        if isinstance(group.element, Numbers):
            shape = None if self.skipped else group.shapes.get(self.member)
            return Layout.packed(length if shape is None else shape, group.element.dtype)
        return Layout.packed(() if group.form == "record" else length, dtype_of(group.element))


class TreeLayout(NamedTuple):
    groups: list[Group]
    root: Node
    nbytes: int
    leads_to: tuple[int, np.dtype[Any]] | None  # if the root is a table with one dtype at one depth

    def place_of(self, node: Node) -> tuple[int, int, int]:
        """A node in numbers alone, which mean the same in a copy of this layout."""
        return self.groups.index(node.group), node.member, node.skipped

    def pointer_slots(self) -> Integers:
        """The offset of every pointer in the block."""
        slots = [np.zeros(0, np.int64)]
        for group in self.groups:
            if group.form == "table":
                slots.append(group.element_offsets())
            elif group.form == "record" and isinstance(group.element, StructLayout):
                pointers = (field for field in group.element._links if isinstance(field.kind, PointerTo))
                slots += (field.places_in(group.offsets) for field in pointers)
        return np.concatenate(slots)

    def candidates(self, target: Kind | None, wants_row: bool) -> list[Group]:
        """The groups that a pointer of some type may lead into, the likeliest first."""

        def fits(group: Group) -> bool:
            if group.form == "row" and not wants_row:
                return False
            if isinstance(target, Numbers):
                return isinstance(group.element, Numbers) and group.element.dtype == target.dtype
            return target is None or group.element == target

        def outermost_first(group: Group) -> tuple[bool, int]:
            # A struct and its first field share an address.
            depth = group.element._depth if isinstance(group.element, StructLayout) else 0
            return group.form != "row", -depth

        return sorted(filter(fits, self.groups), key=outermost_first)

    def node_at(self, offset: int, target: Kind | None, wants_row: bool = False) -> Node | None:
        if not 0 <= offset <= self.nbytes:
            return None
        inside = None
        for group in self.candidates(target, wants_row):
            member, distance = map(int, group.places(offset))
            if not distance:
                return Node(group, member)
            skipped, rest = divmod(distance, group.step)
            if group.form == "leaf" and not rest and 0 < skipped <= group.lengths[member]:
                inside = inside or Node(group, member, skipped)
        return inside

    def describe(self, offset: int) -> str:
        """What is at an offset that a pointer should not lead to."""
        for group in self.candidates(None, wants_row=False):
            member, distance = map(int, group.places(offset))
            if 0 <= distance < max(group.lengths[member], 1) * group.step:
                length = "" if group.form == "record" else f"[{group.lengths[member]}]"
                name = group.element.dtype if isinstance(group.element, Numbers) else group.element.name
                return f"{f'{distance} bytes into ' if distance else ''}the tree's {name}{length}"
        return "padding in the tree"


def cells(block: Any, nbytes: int) -> Any:
    """A view of a block in which `view[offset]` is the `nbytes` that start there."""
    return np.ndarray((len(block) - nbytes + 1,), f"V{nbytes}", block, strides=(1,))
