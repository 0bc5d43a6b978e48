"""Pickles a kept buffer, mapping or tree as a small reference, which any process on this machine can follow.

Stored pickles name `restore`, so it must stay in this module and keep its arguments.
"""

from __future__ import annotations

import os
from typing import Any

from rawcuda.context import shared_context
from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import is_view, region_of, resource_of
from rawcuda.core.types.layout import Layout, Region
from rawcuda.errors import ArgumentError
from rawcuda.keeper.attachment import Attachment
from rawcuda.keeper.client import attach
from rawcuda.keeper.connection import connected
from rawcuda.keeper.entry import find_device
from rawcuda.keeper.mapping import KeptMapping
from rawcuda.raw.loader import name_of
from rawcuda.trees.tree import Tree, node_of, path_of, tree_layout_of
from rawcuda.trees.tree_layout import Node

FORMAT = 1


def reduce(attachment: Attachment, buffer: Buffer | KeptMapping) -> tuple[Any, ...]:
    """Return `restore` and the arguments with which it gives this object again."""
    reference: dict[str, Any] = {
        "name": attachment.entry["name"],
        "generation": attachment.entry["generation"],
        "device": attachment.entry["device"],
        "socket": os.fspath(attachment.connection.path),
        "driver": name_of(resource_of(buffer).state.cu),
        "read_only": resource_of(buffer).read_only,
    }
    if isinstance(buffer, Tree) and is_view(buffer):
        reference["node"] = tree_layout_of(buffer).place_of(node_of(buffer)), path_of(buffer)
    elif isinstance(buffer, Buffer) and (is_view(buffer) or attachment.entry.get("is_mapping")):
        address, layout = region_of(buffer)
        reference["view"] = address, *layout.to_json()[:4]  # Format 1 has no pitched rows.
    return restore, (FORMAT, reference)


def restore(version: int, reference: dict[str, Any]) -> Buffer | KeptMapping:
    """Attach the entry that a pickle refers to. Raise SymbolError if it was dropped or replaced since."""
    if version != FORMAT:
        raise ArgumentError(
            f"this kept object was pickled in format {version}, and this rawcuda reads {FORMAT}; upgrade it"
        )
    name, generation, read_only = reference["name"], reference["generation"], reference["read_only"]
    ctx = shared_context(find_device(name, reference["device"], reference["driver"]))
    with connected(reference["socket"]) as connection:
        whole = attach(resource_of(ctx), connection, name, generation=generation, read_only=read_only)
    if "node" in reference and isinstance(whole, Tree):
        (group, *place), path = reference["node"]
        tree_layout = tree_layout_of(whole)
        return Tree(resource_of(whole), tree_layout, Node(tree_layout.groups[group], *place), path)
    if "view" in reference:
        address, *layout = reference["view"]
        return Buffer(resource_of(whole), Region(address, Layout.from_json(layout)))
    return whole
