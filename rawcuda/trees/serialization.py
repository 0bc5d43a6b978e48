"""Saves a tree's layout as bytes, for a process that may not have the struct classes.

docs/keeper-protocol.md describes the format.
"""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rawcuda.core.types.dtypes import dtype_from_text, dtype_to_text, ml_dtype, narrow_float_name
from rawcuda.errors import ArgumentError, Error
from rawcuda.trees.declare import Struct
from rawcuda.trees.kinds import Kind, Member, Numbers, PointerTo, StructLayout
from rawcuda.trees.tree_layout import Group, Node, TreeLayout

FORMAT = 1


class _StandIn(Struct):
    """The base of the classes that are made for structs which this process has not declared.

    It keeps them out of `Struct.__subclasses__()`, which would otherwise grow with every tree that is loaded.
    """


def dump(tree_layout: TreeLayout) -> bytes:
    """Return a layout as a line of JSON, followed by one .npy array for each group."""
    structs: list[StructLayout] = []
    groups = [
        [
            group.form,
            _kind_to_json(group.element, structs),
            [*group.shapes.items()],
            sorted(group.lead_to_rows),
        ]
        for group in tree_layout.groups
    ]
    leads_to = tree_layout.leads_to
    header = {
        "format": FORMAT,
        "structs": _structs_to_json(structs),
        "groups": groups,
        "root": tree_layout.place_of(tree_layout.root),
        "nbytes": tree_layout.nbytes,
        "leads_to": leads_to and [leads_to[0], dtype_to_text(leads_to[1])],
    }
    file = io.BytesIO()
    file.write(json.dumps(header).encode() + b"\n")
    for group in tree_layout.groups:
        np.save(file, np.array([group.offsets, group.lengths], np.int64))
    return file.getvalue()


def load(data: bytes) -> TreeLayout:
    """Read what `dump` wrote. Raises ArgumentError if it is in a newer format."""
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
        groups.append(
            Group(form, _kind_from_json(element, structs), offsets, lengths, by_member, set(lead_to_rows))
        )
    (group, *place), leads_to = header["root"], header["leads_to"]
    return TreeLayout(
        groups,
        Node(groups[group], *place),
        header["nbytes"],
        leads_to and (leads_to[0], dtype_from_text(leads_to[1])),
    )


def _kind_to_json(kind: Kind, structs: list[StructLayout]) -> list[Any]:
    """Return a type as a list. A struct is saved as its index in `structs`, and is appended if it is new."""
    if isinstance(kind, Numbers):
        return ["numbers", kind.name, dtype_to_text(kind.dtype), list(kind.shape), kind.alignment]
    if isinstance(kind, PointerTo):
        return ["pointer", kind.target and _kind_to_json(kind.target, structs)]
    if kind not in structs:
        structs.append(kind)
    return ["struct", structs.index(kind)]


def _kind_from_json(saved: list[Any], structs: list[StructLayout]) -> Kind:
    match saved:
        case ["numbers", name, text, shape, alignment]:
            dtype = dtype_from_text(text)
            # The text always spells a narrow float as a record. The name is NumPy's name for that record,
            # such as "void16", only if the tree spelled it so too.
            if (narrow := narrow_float_name(dtype)) and name != dtype.name:
                dtype = ml_dtype(narrow)
            return Numbers(name, dtype, tuple(shape), alignment)
        case ["pointer", target]:
            return PointerTo(target and _kind_from_json(target, structs))
    return structs[int(saved[1])]


def _structs_to_json(structs: list[StructLayout]) -> list[list[Any]]:
    """Describe some structs and all those that they name. The list grows while it is being walked."""
    return [
        [
            layout.name,
            layout.alignment,
            [[m.name, _kind_to_json(m.kind, structs), m.length, m.alignment] for m in layout.members],
            f"{layout.cls.__module__}.{layout.cls.__qualname__}",
        ]
        for layout in structs
    ]


def _layouts_for(described: list[list[Any]]) -> list[StructLayout]:
    """Return the layout of a declared class with the same name and fields, or a stand-in, for each struct."""
    made = [_stand_in(name, alignment, members) for name, alignment, members, _ in described]
    for layout, (*_, members, _) in zip(made, described, strict=True):
        layout.members = [Member(name, _kind_from_json(kind, made), *rest) for name, kind, *rest in members]

    chosen: dict[StructLayout, StructLayout] = {}
    for layout, (*_, full_name) in zip(made, described, strict=True):
        for pairs in _matches(layout, full_name):
            if all(chosen.get(ours, theirs) is theirs for ours, theirs in pairs.items()):
                chosen |= pairs
                break

    layouts = [chosen.get(layout, layout) for layout in made]
    for layout, (*_, members, _) in zip(made, described, strict=True):
        layout.members = [
            Member(name, _kind_from_json(kind, layouts), *rest) for name, kind, *rest in members
        ]
    return layouts


def _matches(layout: StructLayout, full_name: str) -> Iterator[dict[StructLayout, StructLayout]]:
    """Yield a match for each declared class that is laid out like a stand-in, the likeliest first.

    A match maps the stand-in, and each struct that it names, to the declared one.
    """
    ours = [layout]
    wanted = [entry[:-1] for entry in _structs_to_json(ours)]
    namesakes = [
        cls for cls in Struct.__subclasses__() if cls.__name__ == layout.name and cls.__module__ != __name__
    ]
    namesakes.sort(key=lambda cls: f"{cls.__module__}.{cls.__qualname__}" == full_name)
    for cls in reversed(namesakes):  # A notebook may have declared one many times, and the last is likeliest.
        theirs = [cls.__layout__]
        try:
            if [entry[:-1] for entry in _structs_to_json(theirs)] == wanted:
                yield dict(zip(ours, theirs, strict=True))
        except Error:
            continue  # This class has a mistake in its declaration, which is reported where it is used.


def _stand_in(name: str, alignment: int, members: list[list[Any]]) -> StructLayout:
    namespace = {"__module__": __name__, "__annotations__": {member[0]: Any for member in members}}
    cls: Any = type(name, (_StandIn,), namespace, alignas=alignment)
    layout: StructLayout = cls.__layout__
    return layout
