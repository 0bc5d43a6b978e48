"""A value on its way to the keeper: checked and measured first, and written once it has an address."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rawcuda.core import transfer
from rawcuda.core.buffer import Buffer, ours
from rawcuda.core.layout import Layout, Order
from rawcuda.core.lifetime import Resource
from rawcuda.core.transfer import Region
from rawcuda.core.values import blame, typed_array
from rawcuda.errors import ArgumentError
from rawcuda.trees import paths
from rawcuda.trees.atlas import Atlas
from rawcuda.trees.declare import Struct
from rawcuda.trees.encode import Encoding
from rawcuda.trees.survey import Survey
from rawcuda.trees.tree import Tree


class Cargo(NamedTuple):
    layout: Layout  # for a tree, that of its whole block as bytes
    atlas: Atlas | None
    write: Callable[[Buffer], None]


def pack(value: object, context: Resource, order: Order | None) -> Cargo:
    with blame("put"):
        value = ours(context, value)
    if isinstance(value, Buffer):
        with blame("put"):
            value._check_context(context.state)
        if isinstance(value, Tree):
            return _device_tree(value)
        layout = Layout.packed(value.shape, value.dtype, order or value._layout.order)
        return Cargo(layout, None, lambda target: target.copy_from(value))
    if isinstance(value, list | tuple | Struct):
        survey = Survey(value, context)
        if survey.buffers:
            raise _points_outside(value)
        encoding = Encoding(survey)
        layout = Layout.packed(encoding.atlas.nbytes, np.uint8)
        return Cargo(layout, encoding.atlas, lambda target: target.write(encoding.relocated(target.address)))
    with blame("put"):
        array = typed_array(value)
    return Cargo(
        Layout.packed(array.shape, array.dtype, order or "C"), None, lambda target: target.write(array)
    )


def _device_tree(tree: Tree) -> Cargo:
    """The block as it is now, so that what kernels did to its pointers is kept exactly."""
    memory, atlas = tree._resource, tree._contents.atlas
    with tree._use():
        block = transfer.read(memory.state, Region(memory.address, memory.layout))
    words, slots = block[: len(block) // 8 * 8].view(np.uint64), atlas.pointer_slots() // 8
    slots = slots[words[slots] != 0]
    offsets = words[slots] - np.uint64(memory.address)
    if (offsets > len(block)).any():
        raise _points_outside(tree._contents.whole(memory).download())

    def write(target: Buffer) -> None:
        words[slots] = offsets + np.uint64(target.address)
        target.write(block)

    return Cargo(memory.layout, atlas._replace(root=tree._node, leads_to=tree._leads_to()), write)


def _points_outside(root: object) -> ArgumentError:
    found = paths.find(root, lambda value: isinstance(value, Buffer))
    culprit = (
        f"{found[1]} points to {found[0]!r}" if found else "a node that the root no longer leads to does"
    )
    return ArgumentError(f"a kept tree cannot point outside itself, but {culprit}; put the data in the tree")
