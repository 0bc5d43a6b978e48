"""Prepares a value for `Keeper.put`.

The value is checked and measured first, since the daemon needs its size to choose an address. It is written
afterwards, since the pointers in a tree depend on that address.
"""

from __future__ import annotations

from collections.abc import Callable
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
from rawcuda.core.types.layout import Layout, Order
from rawcuda.core.types.numbers import error_prefix
from rawcuda.errors import ArgumentError
from rawcuda.trees import paths
from rawcuda.trees.declare import Struct
from rawcuda.trees.encode import Encoding
from rawcuda.trees.scan import TreeScan
from rawcuda.trees.tree import Tree, node_of, tree_layout_of
from rawcuda.trees.tree_layout import TreeLayout


class Payload(NamedTuple):
    """A value that is ready to be kept: the memory that it needs, and a function that fills that memory."""

    layout: Layout  # For a tree, this describes its whole block as bytes.
    tree_layout: TreeLayout | None
    write: Callable[[Buffer], None]


def prepare(value: object, context: Resource, order: Order | None) -> Payload:
    """Check and measure an array, a buffer, a tree or a host structure. Raise ArgumentError for the rest."""
    with error_prefix("put"):
        refuse_mask(value)
        value = as_buffer_if_foreign(context, value)
    if isinstance(value, Buffer):
        with error_prefix("put"):
            require_in_context(value, context.state)
        if isinstance(value, Tree):
            return _from_device_tree(value)
        layout = Layout.packed(value.shape, value.dtype, order or region_of(value).layout.order)
        return Payload(layout, None, lambda target: target.copy_from(value))
    if isinstance(value, list | tuple | Struct):
        return _from_host_structure(value, context)
    with error_prefix("put"):
        array = typed_array(value)
    layout = Layout.packed(array.shape, array.dtype, order or "C")
    return Payload(layout, None, lambda target: target.write(array))


def _from_host_structure(root: object, context: Resource) -> Payload:
    scan = TreeScan(root, context)
    if scan.buffers:
        raise _outside_pointer_error(root)
    encoding = Encoding(scan)
    layout = Layout.packed(encoding.tree_layout.nbytes, np.uint8)
    return Payload(
        layout, encoding.tree_layout, lambda target: target.write(encoding.relocated(target.address))
    )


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
    return Payload(memory.layout, tree_layout, write)


def _outside_pointer_error(root: object) -> ArgumentError:
    if found := paths.find(root, lambda value: isinstance(value, Buffer)):
        target, path = found
        cause = f"{path} points to {target!r}"
    else:
        cause = "a node that is no longer reachable from the root does"
    return ArgumentError(f"a kept tree cannot point outside itself, but {cause}; put that data in the tree")
