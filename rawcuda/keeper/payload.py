"""Prepares a value for `Keeper.put`.

The value is checked and measured first, since the daemon needs its size to choose an address. It is written
afterwards, since the pointers in a tree depend on that address.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import (
    Resource,
    as_buffer_if_foreign,
    buffer_over,
    read_region,
    region_of,
    require_in_context,
    resource_of,
)
from rawcuda.core.types.conversion import refuse_mask, typed_array
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Layout, Order, Region
from rawcuda.core.types.numbers import ConversionError, error_prefix
from rawcuda.errors import ArgumentError
from rawcuda.keeper.mapping import KeptMapping, index_of
from rawcuda.keeper.mapping_index import MappingIndex
from rawcuda.keeper.packing import gathered, pack
from rawcuda.keeper.publishing import Content
from rawcuda.text import describe
from rawcuda.trees import paths
from rawcuda.trees.declare import Struct
from rawcuda.trees.encode import Encoding
from rawcuda.trees.scan import TreeScan
from rawcuda.trees.tree import Tree, node_of, tree_layout_of


class Payload(NamedTuple):
    """A value that is ready to be kept: what the entry will hold, and a function that fills its memory."""

    content: Content
    write: Callable[[Buffer], None]


def prepare(value: object, context: Resource, order: Order | None) -> Payload:
    """Check and measure whatever `Keeper.put` takes. Raise ArgumentError for the rest."""
    if isinstance(value, Mapping):
        return _from_mapping(value, context, order)
    if isinstance(value, list | tuple | Struct):
        return _from_host_structure(value, context)
    with error_prefix("put"):
        array = _checked_array(value, context)
    if isinstance(array, Tree):
        return _from_device_tree(array)
    return Payload(Content.of_array(_layout_for(array, order)), lambda target: _copy(target, array))


def _checked_array(value: object, context: Resource) -> Buffer | Array:
    """Return any library's device array as a buffer, and its host array as NumPy's."""
    refuse_mask(value)
    value = as_buffer_if_foreign(context, value)
    if isinstance(value, Buffer):
        require_in_context(value, context.state)
        return value
    return typed_array(value)


def _layout_for(array: Buffer | Array, order: Order | None) -> Layout:
    own_order = region_of(array).layout.order if isinstance(array, Buffer) else "C"
    return Layout.packed(array.shape, array.dtype, order or own_order)


def _copy(target: Buffer, array: Buffer | Array) -> None:
    if isinstance(array, Buffer):
        target.copy_from(array)
    else:
        target.write(array)


def _from_mapping(mapping: Mapping[object, object], context: Resource, order: Order | None) -> Payload:
    arrays: dict[str, Buffer | Array] = {}
    # An array that has to be converted is converted once, so that its names still share it.
    converted: dict[int, tuple[object, Buffer | Array]] = {}
    for name, value in mapping.items():
        if not isinstance(name, str):
            raise ArgumentError(f"the keys of a kept mapping must be strings, got {describe(name)}")
        with error_prefix(f"put, for the key {name!r:.200},"):
            if isinstance(value, Mapping | Struct | Tree):
                raise ConversionError(f"takes an array, got {describe(value)}; keep that as its own entry")
            if id(value) not in converted:
                converted[id(value)] = value, _checked_array(value, context)
        _, arrays[name] = converted[id(value)]
    members, copies, nbytes = pack(arrays, order, partial(_layout_for, order=order))

    def write(block: Buffer) -> None:
        memory = resource_of(block)
        for offset, layout, array in gathered(copies):
            _copy(Buffer(memory, Region(memory.address + offset, layout)), array)

    index = MappingIndex(members, {})
    if isinstance(mapping, KeptMapping):
        index.metadata.update(mapping.metadata)
        for name, original in index_of(mapping).members.items():
            if "packed" in original:  # Its buffer is plain bytes, and only the index knows its type.
                members[name]["packed"] = original["packed"]
    return Payload(Content.of_mapping(index, nbytes), write)


def _from_host_structure(root: object, context: Resource) -> Payload:
    scan = TreeScan(root, context)
    if scan.buffers:
        raise _outside_pointer_error(root)
    encoding = Encoding(scan)
    content = Content.of_tree(encoding.tree_layout)
    return Payload(content, lambda target: target.write(encoding.relocated(target.address)))


def _from_device_tree(tree: Tree) -> Payload:
    """Copy the tree's bytes and relocate its pointers, so that what kernels did to them is kept exactly."""
    memory, tree_layout = resource_of(tree), tree_layout_of(tree)
    block = read_region(memory, memory.region)
    words, slots = block[: len(block) // 8 * 8].view(np.uint64), tree_layout.pointer_slots() // 8
    slots = slots[words[slots] != 0]
    # The subtraction is unsigned, so a pointer below the block also gives an offset that is too large.
    offsets = words[slots] - np.uint64(memory.address)
    if (offsets > len(block)).any():
        raise _outside_pointer_error(buffer_over(memory).download())

    def write(target: Buffer) -> None:
        words[slots] = offsets + np.uint64(target.address)
        target.write(block)

    if (root := node_of(tree)) != tree_layout.root:
        tree_layout = tree_layout._replace(root=root, leads_to=None)
    return Payload(Content.of_tree(tree_layout), write)


def _outside_pointer_error(root: object) -> ArgumentError:
    if found := paths.find(root, lambda value: isinstance(value, Buffer)):
        target, path = found
        cause = f"{path} points to {target!r}"
    else:
        cause = "a node that is no longer reachable from the root does"
    return ArgumentError(f"a kept tree cannot point outside itself, but {cause}; put that data in the tree")
