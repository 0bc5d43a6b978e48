"""Puts a host structure on the device, as a tree or as the bytes of a struct that is passed by value."""

from __future__ import annotations

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import (
    Resource,
    allocate,
    closed_on_error,
    resource_of,
    wait_for_earlier_work,
    write_region,
)
from rawcuda.core.types.layout import Layout
from rawcuda.errors import ArgumentError
from rawcuda.trees.encode import Encoding
from rawcuda.trees.kinds import Kind, StructBase, StructLayout
from rawcuda.trees.scan import NULL, TreeScan
from rawcuda.trees.tree import Tree, attach_tree, view_at


def upload_tree(context: Resource, value: object) -> Tree:
    """Check a structure, and then upload it with one allocation and one copy."""
    wait_for_earlier_work(context)
    return _upload(context, Encoding(TreeScan(value, context)))


def pack_by_value(context: Resource, value: StructBase, may_upload: bool) -> tuple[bytes, dict[int, Buffer]]:
    """Return a struct's bytes, and the buffers that they point into, by the offset of each pointer.

    With `may_upload`, the host data that the struct points to is uploaded as a tree. Otherwise it is refused.
    """
    if may_upload:
        wait_for_earlier_work(context)
    struct, encoding = value.__layout__, Encoding(TreeScan(value, context))
    start, buffers = encoding.tree_layout.root.offset, encoding.scan.buffers
    is_own = (start <= encoding.slots) & (encoding.slots < start + struct.nbytes)
    pointers = list(
        zip((encoding.slots[is_own] - start).tolist(), encoding.targets[is_own].tolist(), strict=True)
    )
    targets = {offset: buffers[NULL - 1 - number] for offset, number in pointers if number < NULL}
    to_host_data = [offset for offset, number in pointers if number > NULL]
    if to_host_data and not may_upload:
        path = _path_of_pointer(struct, to_host_data[0])
        raise ArgumentError(f"{path} points to host data; give it a Buffer or a Tree")
    memory = resource_of(_upload(context, encoding)) if to_host_data else None
    data = encoding.relocated(memory.address if memory else 0)[start : start + struct.nbytes].tobytes()
    for offset in to_host_data:
        assert memory
        address = int.from_bytes(data[offset : offset + 8], "little")
        targets[offset] = view_at(memory, address, None, True, _path_of_pointer(struct, offset))
    return data, targets


def _upload(context: Resource, encoding: Encoding) -> Tree:
    tree_layout, buffers = encoding.tree_layout, encoding.scan.buffers
    memory = allocate(context, Layout.packed(tree_layout.nbytes, np.uint8), pitched=False)
    tree = attach_tree(memory, tree_layout, buffers)
    with closed_on_error(tree), memory.activated():
        memory.add_targets(map(resource_of, buffers))
        write_region(memory, memory.region, encoding.relocated(memory.address))
    return tree


def _path_of_pointer(kind: Kind, offset: int) -> str:
    """Return the path of the pointer that lies at an offset in a struct."""
    path = "root"
    while isinstance(kind, StructLayout):
        field = next(field for field in kind.fields if offset < field.offset + field.nbytes)
        index, offset = divmod(offset - field.offset, field.kind.nbytes)
        path += f".{field.name}[{index}]" if field.length else f".{field.name}"
        kind = field.kind
    return path
