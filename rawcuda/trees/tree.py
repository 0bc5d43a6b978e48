"""A pointer structure on the device."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import (
    Allocation,
    Contents,
    Resource,
    allocate,
    buffer_over,
    closed_on_error,
    read_region,
    write_region,
)
from rawcuda.core.types.layout import Layout, Region
from rawcuda.errors import AddressError, ArgumentError, ClosedError, SymbolError
from rawcuda.trees.declare import Struct
from rawcuda.trees.decode import Broken, Decoding
from rawcuda.trees.encode import Encoding
from rawcuda.trees.kinds import Kind, Numbers, PointerTo, StructLayout, dtype_of
from rawcuda.trees.scan import NULL, TreeScan
from rawcuda.trees.tree_layout import Node, TreeLayout

_POINTER = Layout.packed((), np.uint64)


class Tree(Buffer):
    """A pointer structure in one block. As a buffer it is its root: a table of addresses, or one struct.

    `tree[3]` and `tree["field"]` follow the pointers that are on the device now. They give a `Buffer`
    for numbers, a `Tree` for a table or a struct, and None for null. All are views.
    """

    __slots__ = ("_node", "_path", "_tree_layout")

    def __init__(
        self, memory: Allocation, tree_layout: TreeLayout, node: Node, path: str | None = None
    ) -> None:
        """With no path, this is the root, which owns the block."""
        self._tree_layout, self._node, self._path = tree_layout, node, path or "root"
        super().__init__(memory, Region(memory.address + node.offset, node.layout), is_view=path is not None)

    def download(self, out: Any = None, *, stream: Any = None) -> Any:
        """The structure as it is now, in new lists, arrays and structs. A `Buffer` stays a `Buffer`."""
        if out is not None:
            raise ArgumentError("a tree comes back as new objects, so it takes no `out`")
        if stream is not None:
            raise ArgumentError(
                "a tree can point to any buffer, so its download waits for all streams; leave out `stream`"
            )
        decoding = self._contents.decode(self._resource)
        value = decoding.value_of(self._node)
        if error := decoding.first_broken(value):
            raise type(error)(self._path + str(error).removeprefix("root"))
        return value

    def __getitem__(self, key: object) -> Any:
        group = self._node.group
        if isinstance(group.element, Numbers):
            return super().__getitem__(key)
        if group.form != "record":
            return self._item("", group.element, self._region, key, self._path)
        assert isinstance(group.element, StructLayout)
        name, *index = key if isinstance(key, tuple) and key else [key]
        field = next((field for field in group.element._fields if field.name == name), None)
        if field is None:
            raise SymbolError(
                f"{group.element.name} has no field {name!r}; it has {', '.join(group.element.offsets)}"
            )
        layout = Layout.packed(field.length or (), dtype_of(field.kind))
        region, path = Region(self._address + field.offset, layout), f"{self._path}.{name}"
        if isinstance(field.kind, Numbers):
            return self._view(region.select(tuple(index)))
        if field.length or index:
            return self._item(
                field.name, field.kind, region, index[0] if len(index) == 1 else tuple(index), path
            )
        return self._child(field.name, field.kind, region.address, path)

    def _item(self, name: str, kind: Kind, items: Region, index: object, path: str) -> Any:
        if not isinstance(index, int | np.integer):
            example = f"tree[{name!r}, 0]" if name else "tree[0]"
            raise ArgumentError(f"{path} is taken one item at a time, as in {example}; got {index!r}")
        return self._child(name, kind, items.select(index).address, f"{path}[{index}]")

    def _child(self, name: str, kind: Kind, address: int, path: str) -> Any:
        """The struct that is embedded at an address, or what the pointer there leads to."""
        target: Kind | None = kind
        if isinstance(kind, PointerTo):
            self._acquire_lease()
            address = int(read_region(self._resource, Region(address, _POINTER)))
            target = kind.target
        return self._at(address, target, name in self._node.group.lead_to_rows, path) if address else None

    def _at(self, address: int, target: Kind | None, wants_row: bool, path: str) -> Any:
        memory, tree_layout = self._resource, self._contents.tree_layout
        node = tree_layout.node_at(address - memory.address, target, wants_row)
        if node is None:
            if isinstance(value := self._contents.stray(memory, address, target), Broken):
                raise value.error(path)
            return value
        if node.group.form == "leaf":
            return Buffer(memory, Region(address, node.layout))
        return Tree(memory, tree_layout, node, path)

    @property
    def _contents(self) -> _Contents:
        """Through the allocation, which forgets them at its close, and with them the buffers pointed to."""
        contents = self._resource.contents
        self._acquire_lease()
        assert isinstance(contents, _Contents)
        return contents

    @property
    def _label(self) -> str:
        return f"a tree ({self._layout})"

    def _leads_to(self) -> tuple[int, np.dtype[Any]] | None:
        return self._tree_layout.leads_to if self._node == self._tree_layout.root else None


class _Contents(Contents):
    """What an allocation knows about the tree in it."""

    def __init__(self, tree_layout: TreeLayout, buffers: list[Buffer]) -> None:
        self.tree_layout, self.label = tree_layout, f"a tree ({tree_layout.root.layout})"
        self._buffers = {buffer._address: buffer for buffer in buffers}

    def whole(self, memory: Allocation) -> Tree:
        return Tree(memory, self.tree_layout, self.tree_layout.root)

    def check_pointers(self, memory: Allocation) -> None:
        if any(target.closed_reason for target in memory.targets):
            decoding = self.decode(memory)
            if error := decoding.first_broken(decoding.value_of(self.tree_layout.root), ClosedError):
                raise error

    def decode(self, memory: Allocation) -> Decoding:
        block = read_region(memory, memory.region)
        return Decoding(self.tree_layout, memory.address, block, partial(self.stray, memory))

    def stray(self, memory: Allocation, address: int, target: Kind | None) -> Buffer | Broken:
        """The value of a pointer that leads to no node."""
        wanted = f" to {target.name}" if target else ""
        if memory.contains(address):
            place = self.tree_layout.describe(address - memory.address)
            return Broken(AddressError, f"is a pointer{wanted}, but {address:#x} is {place}")
        given = self._buffers.get(address)
        if given and not given.closed:
            return given
        # Closed targets come first, since the driver may have given their addresses out again.
        closed = next(
            (other for other in memory.targets if other.closed_reason and other.contains(address)), None
        )
        if closed:
            return Broken(ClosedError, f"points to {closed.label} that {closed.closed_reason}")
        if other := memory.state.addresses.find(address):
            return _rest_of(buffer_over(other), address)
        return Broken(
            AddressError, f"points to {address:#x}, which is neither in the tree nor in a live buffer"
        )


def tree_layout_of(tree: Tree) -> TreeLayout:
    """Return the layout of the whole block that a tree, or a view of one, lies in."""
    return tree._tree_layout


def node_of(tree: Tree) -> Node:
    """Return the node that a tree, or a view of one, starts at."""
    return tree._node


def upload_tree(context: Resource, value: object) -> Tree:
    context.acquire_lease()
    return _upload(context, Encoding(TreeScan(value, context)))


def pack_by_value(context: Resource, value: Struct, may_upload: bool) -> tuple[bytes, dict[int, Buffer]]:
    """A struct's bytes for a global or a kernel. What it points to on the host goes up as a tree."""
    encoding = Encoding(TreeScan(value, context))
    start, buffers = encoding.tree_layout.root.offset, encoding.scan.buffers
    own = (start <= encoding.slots) & (encoding.slots < start + value._nbytes())
    pointers = dict(zip((encoding.slots[own] - start).tolist(), encoding.targets[own].tolist(), strict=True))
    targets = {offset: buffers[NULL - 1 - number] for offset, number in pointers.items() if number < NULL}
    inward = [offset for offset, number in pointers.items() if number > NULL]
    if inward and not may_upload:
        path = _path_of_pointer(value._layout, inward[0])
        raise ArgumentError(f"{path} points to host data; give it a Buffer or a Tree")
    tree = _upload(context, encoding) if inward else None
    data = encoding.relocated(tree._resource.address if tree else 0)[
        start : start + value._nbytes()
    ].tobytes()
    for offset in inward:
        assert tree
        address = int.from_bytes(data[offset : offset + 8], "little")
        targets[offset] = tree._at(address, None, True, _path_of_pointer(value._layout, offset))
    return data, targets


def attach_tree(memory: Allocation, tree_layout: TreeLayout, buffers: list[Buffer]) -> Tree:
    """Have an allocation know that it holds a tree, which points to these buffers outside it."""
    memory.contents = contents = _Contents(tree_layout, buffers)
    return contents.whole(memory)


def _upload(context: Resource, encoding: Encoding) -> Tree:
    tree_layout, buffers = encoding.tree_layout, encoding.scan.buffers
    memory = allocate(context, Layout.packed(tree_layout.nbytes, np.uint8), pitched=False)
    tree = attach_tree(memory, tree_layout, buffers)
    with closed_on_error(tree), memory.activated():
        memory.add_targets(buffer._resource for buffer in buffers)
        write_region(memory, memory.region, encoding.relocated(memory.address))
    return tree


def _path_of_pointer(layout: StructLayout, offset: int, path: str = "root") -> str:
    field = next(field for field in layout._fields if field.offset <= offset < field.offset + field.nbytes)
    index, rest = divmod(offset - field.offset, field.kind.nbytes)
    path += f".{field.name}{f'[{index}]' if field.length else ''}"
    return _path_of_pointer(field.kind, rest, path) if isinstance(field.kind, StructLayout) else path


def _rest_of(buffer: Buffer, address: int) -> Buffer:
    """A buffer from some address on, so that uploading it again would store the same pointer."""
    if address == buffer._address:
        return buffer
    memory = buffer._resource
    nbytes, dtype = memory.address + memory.nbytes - address, memory.layout.dtype
    dtype = np.dtype(np.uint8) if nbytes % dtype.itemsize else dtype
    return Buffer(memory, Region(address, Layout.packed(nbytes // dtype.itemsize, dtype)))
