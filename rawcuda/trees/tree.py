"""A pointer structure on the device, and views of its nodes."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import Allocation, Contents, read_region
from rawcuda.core.types.dtypes import DType
from rawcuda.core.types.layout import Layout, Region
from rawcuda.errors import AddressError, ArgumentError, ClosedError, Error, SymbolError
from rawcuda.trees import paths
from rawcuda.trees.decode import Decoding
from rawcuda.trees.kinds import Kind, Numbers, PointerTo, StructLayout, dtype_of, holds_pointers
from rawcuda.trees.outside import BrokenPointer, OutsideTargets, refuse_broken_pointers
from rawcuda.trees.partial_decode import PartialDecoding, PartTooLargeError
from rawcuda.trees.tree_layout import Node, TreeLayout

_POINTER = Layout.packed((), np.uint64)


class Tree(Buffer):
    """A pointer structure in one allocation. As a buffer, it is its root: a table of addresses, or a struct.

    `tree[3]` and `tree["field"]` follow the pointers that are on the device now. They give a `Buffer`
    for numbers, a `Tree` for a table or a struct, and None for a null pointer. All of these are views.
    """

    __slots__ = ("_node", "_path", "_tree_layout")

    def __init__(
        self, memory: Allocation, tree_layout: TreeLayout, node: Node, path: str | None = None
    ) -> None:
        """Without a `path`, this is the root, and owns the allocation."""
        self._tree_layout, self._node, self._path = tree_layout, node, path or "root"
        super().__init__(memory, Region(memory.address + node.offset, node.layout), is_view=path is not None)

    def download(self, out: Any = None, *, stream: Any = None) -> Any:
        """Return the structure as it is now, in new lists, arrays and structs.

        A pointer to a `Buffer` comes back as that buffer. One that leads nowhere valid raises AddressError
        or ClosedError.
        """
        if out is not None:
            raise ArgumentError("a tree comes back as new objects, so its download takes no `out`")
        if stream is not None:
            raise ArgumentError(
                "a tree can point to any buffer, so its download waits for all streams; leave out `stream`"
            )
        return self._contents.download(self._resource, self._node, self._path)

    def copy(self, *, stream: Any = None) -> Buffer:
        """Copy a node that has no pointers into a new buffer. Raises ArgumentError for one that has any."""
        if holds_pointers(self._node.group.element):
            raise ArgumentError(
                f"cannot copy {self._label} on the device, because the copy would point into the original; "
                "use ctx.upload_tree(tree.download())"
            )
        return super().copy(stream=stream)

    def __getitem__(self, key: object) -> Any:
        group = self._node.group
        if isinstance(group.element, Numbers):
            return super().__getitem__(key)
        if group.form != "record":
            return self._item("", group.element, self._region, key, self._path)
        assert isinstance(group.element, StructLayout)
        name, *index = key if isinstance(key, tuple) and key else [key]
        field = next((field for field in group.element.fields if field.name == name), None)
        if field is None:
            raise SymbolError(
                f"{group.element.name} has no field {name!r}; it has {', '.join(group.element.field_names)}"
            )
        layout = Layout.packed(field.length or (), dtype_of(field.kind))
        region, path = Region(self._address + field.offset, layout), paths.extended(self._path, f".{name}")
        if isinstance(field.kind, Numbers):
            return self._view(region.select(tuple(index)))
        if field.length or index:
            return self._item(
                field.name, field.kind, region, index[0] if len(index) == 1 else tuple(index), path
            )
        return self._child(field.name, field.kind, region.address, path)

    def __setitem__(self, key: object, value: object) -> None:
        """Write the numbers that `tree[key]` leads to. This never changes a pointer."""
        target = self[key]
        if target is None or value is None or isinstance(target, Tree):
            if target is None:
                reason = "it is a null pointer"
            else:
                reason = "None would change a pointer" if value is None else "it is a table or a struct"
            raise ArgumentError(
                f"cannot assign to {key!r} of {self._label}: {reason}. Assignment only writes numbers; "
                "to change the structure, upload a new tree"
            )
        target[()] = value

    def _item(self, name: str, kind: Kind, items: Region, index: object, path: str) -> Any:
        """Return one item of an array of pointers or structs. `name` is its field's, if it is in one."""
        if not isinstance(index, int | np.integer):
            example = f"tree[{name!r}, 0]" if name else "tree[0]"
            raise ArgumentError(f"{path} is taken one item at a time, as in {example}; got {index!r}")
        return self._child(name, kind, items.select(index).address, paths.extended(path, f"[{index}]"))

    def _child(self, name: str, kind: Kind, address: int, path: str) -> Any:
        """Return the struct that is embedded at an address, or what the pointer at that address leads to."""
        self._acquire_lease()
        target: Kind | None = kind
        if isinstance(kind, PointerTo):
            address, target = int(read_region(self._resource, Region(address, _POINTER))), kind.target
        wants_row = name in self._node.group.lead_to_rows
        return view_at(self._resource, address, target, wants_row, path) if address else None

    @property
    def _contents(self) -> _TreeContents:
        self._acquire_lease()
        return _contents_of(self._resource)

    @property
    def _label(self) -> str:
        return f"a tree ({self._layout})"

    def _leads_to(self) -> tuple[int, DType] | None:
        return self._tree_layout.leads_to if self._node == self._tree_layout.root else None


class _TreeContents(Contents):
    """What an allocation knows about the tree in it.

    Only the allocation refers to this, so closing the tree lets go of the buffers that it points to.
    """

    def __init__(self, tree_layout: TreeLayout, buffers: list[Buffer]) -> None:
        self.tree_layout, self.label = tree_layout, f"a tree ({tree_layout.root.layout})"
        self._outside = OutsideTargets(buffers)

    def whole(self, memory: Allocation) -> Tree:
        return Tree(memory, self.tree_layout, self.tree_layout.root)

    def check_pointers(self, memory: Allocation) -> None:
        self.download(memory, self.tree_layout.root, "root", ClosedError)

    def download(self, memory: Allocation, node: Node, path: str, refused: type[Error] = Error) -> Any:
        """Return the host object for a node, and raise any `refused` error of a pointer that it leads to."""
        resolve = partial(self.resolve, memory)
        decoding: Decoding | PartialDecoding | None = None
        if node != self.tree_layout.root:
            try:
                value = (decoding := PartialDecoding(self.tree_layout, memory, resolve)).value_of(node)
            except PartTooLargeError:
                decoding = None
        if decoding is None:
            decoding = Decoding(self.tree_layout, memory.address, read_region(memory, memory.region), resolve)
            value = decoding.value_of(node)
        if decoding.has_broken_pointers:
            refuse_broken_pointers(value, path, refused)
        return value

    def resolve(self, memory: Allocation, address: int, target: Kind | None) -> Buffer | BrokenPointer:
        """Return the value of a pointer that leads to no node."""
        if not memory.contains(address):
            return self._outside.resolve(memory, address)
        wanted = f" to {target.name}" if target else ""
        place = self.tree_layout.describe(address - memory.address)
        return BrokenPointer(AddressError, f"is a pointer{wanted}, but {address:#x} is {place}")


def attach_tree(memory: Allocation, tree_layout: TreeLayout, buffers: list[Buffer]) -> Tree:
    """Record that an allocation holds a tree, which points to these other buffers, and return the tree."""
    memory.contents = contents = _TreeContents(tree_layout, buffers)
    return contents.whole(memory)


def view_at(memory: Allocation, address: int, target: Kind | None, wants_row: bool, path: str) -> Buffer:
    """Return what a tree's pointer to `target` leads to. Raises an error with `path` if that is not valid."""
    contents = _contents_of(memory)
    node = contents.tree_layout.node_at(address - memory.address, target, wants_row)
    if node is None:
        if isinstance(value := contents.resolve(memory, address, target), BrokenPointer):
            raise value.error(path)
        return value
    if node.group.form == "leaf":
        return Buffer(memory, Region(address, node.layout))
    return Tree(memory, contents.tree_layout, node, path)


# The keeper and the diagrams use the next three functions. As attributes, they would be public API.


def tree_layout_of(tree: Tree) -> TreeLayout:
    """Return the layout of the whole block that a tree, or a view of one, lies in."""
    return tree._tree_layout  # noqa: SLF001


def node_of(tree: Tree) -> Node:
    """Return the node that a tree, or a view of one, starts at."""
    return tree._node  # noqa: SLF001


def path_of(tree: Tree) -> str:
    """Return the path by which a view was reached, such as "root[3].next"."""
    return tree._path  # noqa: SLF001


def _contents_of(memory: Allocation) -> _TreeContents:
    # A close by another thread replaces the contents, so we read them before checking that it is open.
    contents = memory.contents
    memory.acquire_lease()
    assert isinstance(contents, _TreeContents)
    return contents
