"""Where each node lies in the one allocation, or *block*, that holds a tree.

A node is anything that a pointer can lead to. It has one of four forms: a *leaf* is an array of numbers, a
*table* is an array of pointers, a *row* is an array of structs, and a *record* is one struct. A record may
lie inside a row or inside another record. The layout refers to none of the user's objects.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rawcuda.core.types.dtypes import DType, dtype_name, is_same_type
from rawcuda.core.types.layout import Layout
from rawcuda.trees.kinds import Kind, Numbers, PointerTo, StructLayout, dtype_of

Integers: TypeAlias = Any  # This is a NumPy array of int64.


@dataclass(eq=False)
class Group:
    """All the nodes that have one form and one element type, in the order of their offsets."""

    form: Literal["leaf", "table", "row", "record"]
    element: Kind
    offsets: Integers = None
    lengths: Integers = None  # These count elements, except that a leaf of vectors counts their numbers.
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # A flat leaf has no entry.
    # These fields were given lists of structs. Only they come back as a row, and not as its first record.
    lead_to_rows: set[str] = field(default_factory=set)

    @property
    def step(self) -> int:
        """The size in bytes of each thing that `lengths` counts."""
        return self.element.dtype.itemsize if isinstance(self.element, Numbers) else self.element.nbytes

    def element_offsets(self) -> Integers:
        """Return the offset of every element of every node, in order."""
        firsts = np.cumsum(self.lengths) - self.lengths
        origins = (self.offsets - firsts * self.step).repeat(self.lengths)
        return origins + np.arange(len(origins)) * self.step

    def locate(self, offsets: Integers) -> tuple[Integers, Integers]:
        """Return, for each offset, the last node that starts at or before it, and its distance from that."""
        members = np.maximum(np.searchsorted(self.offsets, offsets, "right") - 1, 0)
        return members, offsets - self.offsets[members]


class Node(NamedTuple):
    """One member of a group, or the rest of a leaf that a pointer leads into the middle of."""

    group: Group
    member: int
    skipped: int = 0  # This counts the leaf's numbers that lie before the pointer.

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
    """The nodes of one block, and which of them is the root."""

    groups: list[Group]
    root: Node
    nbytes: int
    # For a table of leaves of one dtype, this is the count of stars and the dtype: (2, int32) for an `int**`.
    leads_to: tuple[int, DType] | None

    def place_of(self, node: Node) -> tuple[int, int, int]:
        """Return a node as three integers, which mean the same in a copy of this layout."""
        return self.groups.index(node.group), node.member, node.skipped

    def pointer_slots(self) -> Integers:
        """Return the offset of every pointer in the block."""
        slots = [np.zeros(0, np.int64)]
        for group in self.groups:
            if group.form == "table":
                slots.append(group.element_offsets())
            elif group.form == "record" and isinstance(group.element, StructLayout):
                pointers = (field for field in group.element.links if isinstance(field.kind, PointerTo))
                slots += (field.element_offsets(group.offsets) for field in pointers)
        return np.concatenate(slots)

    def candidates(self, target: Kind | None, wants_row: bool) -> list[Group]:
        """Return the groups that a pointer to `target` may lead into, in the order in which to try them."""

        def fits(group: Group) -> bool:
            if group.form == "row" and not wants_row:
                return False
            if isinstance(target, Numbers):
                return isinstance(group.element, Numbers) and is_same_type(group.element.dtype, target.dtype)
            return target is None or group.element == target

        def outermost_first(group: Group) -> tuple[bool, int]:
            # A struct and its first field share an address.
            depth = group.element.depth if isinstance(group.element, StructLayout) else 0
            return group.form != "row", -depth

        return sorted(filter(fits, self.groups), key=outermost_first)

    def node_at(self, offset: int, target: Kind | None, wants_row: bool = False) -> Node | None:
        """Return the node that a pointer to `target` finds at an offset, or None if there is none."""
        if not 0 <= offset <= self.nbytes:
            return None
        inside = None
        for group in self.candidates(target, wants_row):
            member, distance = map(int, group.locate(offset))
            if not distance:
                return Node(group, member)
            skipped, rest = divmod(distance, group.step)
            if group.form == "leaf" and not rest and 0 < skipped <= group.lengths[member]:
                inside = inside or Node(group, member, skipped)
        return inside

    def describe(self, offset: int) -> str:
        """Say what lies at an offset, for an error about a pointer that leads there."""
        for group in self.candidates(None, wants_row=False):
            member, distance = map(int, group.locate(offset))
            if 0 <= distance < max(group.lengths[member], 1) * group.step:
                length = "" if group.form == "record" else f"[{group.lengths[member]}]"
                element = group.element
                name = dtype_name(element.dtype) if isinstance(element, Numbers) else element.name
                return f"{f'{distance} bytes into ' if distance else ''}the tree's {name}{length}"
        return "padding in the tree"


def cells(block: Any, nbytes: int) -> Any:
    """Return a view of a block in which `view[offset]` is the `nbytes` that start there."""
    return np.ndarray((len(block) - nbytes + 1,), f"V{nbytes}", block, strides=(1,))
