"""A tree layout as bytes, for a process that may lack the struct classes. See docs/keeper-protocol.md."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rawcuda.core.types.dtypes import dtype_from_text, dtype_to_text
from rawcuda.errors import ArgumentError, Error
from rawcuda.trees.declare import Struct
from rawcuda.trees.kinds import Kind, Member, Numbers, PointerTo, StructLayout
from rawcuda.trees.tree_layout import Group, Node, TreeLayout

FORMAT = 1


def dump(tree_layout: TreeLayout) -> bytes:
    structs: list[StructLayout] = []
    groups = [
        [group.form, _spelled(group.element, structs), [*group.shapes.items()], sorted(group.lead_to_rows)]
        for group in tree_layout.groups
    ]
    header = {
        "format": FORMAT,
        "structs": _described(structs),
        "groups": groups,
        "root": tree_layout.place_of(tree_layout.root),
        "nbytes": tree_layout.nbytes,
        "leads_to": tree_layout.leads_to
        and [tree_layout.leads_to[0], dtype_to_text(tree_layout.leads_to[1])],
    }
    file = io.BytesIO()
    file.write(json.dumps(header).encode() + b"\n")
    for group in tree_layout.groups:
        np.save(file, np.array([group.offsets, group.lengths], np.int64))
    return file.getvalue()


def load(data: bytes) -> TreeLayout:
    file = io.BytesIO(data)
    header = json.loads(file.readline())
    if header["format"] != FORMAT:
        raise ArgumentError(
            f"the tree is in format {header['format']}, and this rawcuda reads {FORMAT}; upgrade it"
        )
    structs = _layouts_for(header["structs"])
    groups = []
    for form, element, shapes, lead_to_rows in header["groups"]:
        offsets, lengths = np.load(file)
        by_member = {member: tuple(shape) for member, shape in shapes}
        groups.append(Group(form, _kind(element, structs), offsets, lengths, by_member, set(lead_to_rows)))
    (group, *place), leads_to = header["root"], header["leads_to"]
    return TreeLayout(
        groups,
        Node(groups[group], *place),
        header["nbytes"],
        leads_to and (leads_to[0], dtype_from_text(leads_to[1])),
    )


def _spelled(kind: Kind, structs: list[StructLayout]) -> list[Any]:
    """A struct is spelled as its place in `structs`, to which it is added if it is new."""
    if isinstance(kind, Numbers):
        return ["numbers", kind.name, dtype_to_text(kind.dtype), list(kind.shape), kind.alignment]
    if isinstance(kind, PointerTo):
        return ["pointer", kind.target and _spelled(kind.target, structs)]
    if kind not in structs:
        structs.append(kind)
    return ["struct", structs.index(kind)]


def _kind(spelled: list[Any], structs: list[StructLayout]) -> Kind:
    match spelled:
        case ["numbers", name, dtype, shape, alignment]:
            return Numbers(name, dtype_from_text(dtype), tuple(shape), alignment)
        case ["pointer", target]:
            return PointerTo(target and _kind(target, structs))
    return structs[int(spelled[1])]


def _described(structs: list[StructLayout]) -> list[list[Any]]:
    """These and all that they name, which the list grows to hold."""
    return [
        [
            layout.name,
            layout.alignment,
            [[m.name, _spelled(m.kind, structs), m.length, m.alignment] for m in layout._members],
            f"{layout._cls.__module__}.{layout._cls.__qualname__}",
        ]
        for layout in structs
    ]


def _layouts_for(described: list[list[Any]]) -> list[StructLayout]:
    """This process's own classes, where they have the same names and fields. The others are made up."""
    made = [_stand_in(name, alignment, members) for name, alignment, members, _ in described]
    for layout, (*_, members, _) in zip(made, described, strict=True):
        layout._members = [Member(name, _kind(kind, made), *rest) for name, kind, *rest in members]

    chosen: dict[StructLayout, StructLayout] = {}
    for layout, (*_, full_name) in zip(made, described, strict=True):
        for pairs in _matches(layout, full_name):
            if all(chosen.get(ours, theirs) is theirs for ours, theirs in pairs.items()):
                chosen |= pairs
                break

    layouts = [chosen.get(layout, layout) for layout in made]
    for layout, (*_, members, _) in zip(made, described, strict=True):
        layout._members = [Member(name, _kind(kind, layouts), *rest) for name, kind, *rest in members]
    return layouts


def _matches(layout: StructLayout, full_name: str) -> Iterator[dict[StructLayout, StructLayout]]:
    """For each class that is laid out alike, the likeliest first: its twin of each struct that is named."""
    ours = [layout]
    wanted = [entry[:-1] for entry in _described(ours)]
    namesakes = [
        cls for cls in Struct.__subclasses__() if cls.__name__ == layout.name and cls.__module__ != __name__
    ]
    namesakes.sort(key=lambda cls: f"{cls.__module__}.{cls.__qualname__}" == full_name)
    for cls in reversed(namesakes):  # a notebook may have declared one many times
        theirs = [cls._layout]
        try:
            if [entry[:-1] for entry in _described(theirs)] == wanted:
                yield dict(zip(ours, theirs, strict=True))
        except Error:
            continue  # its declaration has a mistake, which is for its own users to hear


def _stand_in(name: str, alignment: int, members: list[list[Any]]) -> StructLayout:
    namespace = {"__module__": __name__, "__annotations__": {member[0]: Any for member in members}}
    cls: Any = type(name, (Struct,), namespace, alignas=alignment)
    layout: StructLayout = cls._layout
    return layout
