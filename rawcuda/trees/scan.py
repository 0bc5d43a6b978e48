"""The first step of an upload: walks a host structure, checks it, and numbers its nodes."""

from __future__ import annotations

from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import Resource, as_buffer_if_foreign, label_of, region_of, require_as_pointer
from rawcuda.core.types.conversion import array_of, refuse_mask, typed_array
from rawcuda.core.types.dtypes import DType, dtype_name, is_native, is_same_type
from rawcuda.core.types.location import is_foreign_array, is_host_tensor
from rawcuda.core.types.numbers import ConversionError
from rawcuda.errors import ArgumentError, ClosedError
from rawcuda.text import describe
from rawcuda.trees.bulk import join_rows
from rawcuda.trees.kinds import Field, Kind, Numbers, PointerTo, StructBase, StructLayout
from rawcuda.trees.paths import path_to
from rawcuda.trees.tree_layout import Group

# A pointer's target is a number: a node's, or NULL, or `NULL - 1 - i` for item `i` of `TreeScan.buffers`.
NULL = -1
_MIN_BULK_ROWS = 16


class NodeGroupBuilder:
    """Collects the nodes of one group, in the order in which the scan finds them."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.values: list[Any] = []  # For leaves, these are flat arrays that hold them all, end to end.
        self.numbers = array("q")
        self.lengths = array("q")
        # These are the pointers' targets: a table's under "", and a record's under each field's name.
        self.targets: dict[str, array[int]] = defaultdict(partial(array, "q"))


class TreeScan:
    """The nodes of a host structure, found breadth first so that depth needs no recursion.

    Making one raises ArgumentError, with the path, for a value that cannot go to the device.
    """

    def __init__(self, root: object, context: Resource) -> None:
        self.root = root
        self.builders: dict[tuple[str, Kind], NodeGroupBuilder] = {}
        self.buffers: list[Buffer] = []
        self.owners: list[NodeGroupBuilder] = []  # This gives each node's builder, by the node's number.
        # For each record that lies inside another node, this has that node and the offset in it.
        self.containers: dict[int, tuple[int, int]] = {}
        self._context = context
        self._numbers: dict[int, int] = {}  # This gives each object's node, by the object's id.
        self._unindexed: tuple[Any, ...] = ()  # These ids and numbers are not in `_numbers` yet.
        self._unvisited: deque[tuple[NodeGroupBuilder, Any, int]] = deque()

        try:
            if root is None or isinstance(root, Buffer) or is_foreign_array(root):
                raise ConversionError(f"is a list, an array or a Struct, got {describe(root)}")
            self._point(root, None)
        except ConversionError as error:
            raise ArgumentError(f"root {error}") from None
        while self._unvisited:
            builder, value, number = self._unvisited.popleft()
            element = builder.group.element
            if builder.group.form == "record":
                assert isinstance(element, StructLayout)
                for field in element.links:
                    self._visit_field(builder, value, number, field)
            elif not self._add_leaves_in_bulk(builder, value):
                self._visit_items(builder, "", value, element, number, 0)

    def refuse(self, holder: object, step: str, error: Exception) -> NoReturn:
        """Raise an error again, with the path of the value that is one `step` from `holder`."""
        path = path_to(self.root, holder) + step
        if isinstance(error, ClosedError):
            raise ClosedError(f"{path} is unusable: {error}") from None
        raise ArgumentError(f"{path} {error}") from None

    def _visit_field(self, builder: NodeGroupBuilder, record: StructBase, number: int, field: Field) -> None:
        try:
            value = field_value(record, field)
            if field.length is None:
                self._link(builder, field.name, value, field.kind, number, field.offset)
                return
            if not isinstance(value, list | tuple) or len(value) != field.length:
                found = f"{len(value)} items" if isinstance(value, list | tuple) else describe(value)
                raise ConversionError(f"takes a list of {field.length}, got {found}")
        except (ConversionError, ClosedError) as error:
            self.refuse(record, f".{field.name}", error)
        self._visit_items(builder, field.name, value, field.kind, number, field.offset)

    def _visit_items(
        self, builder: NodeGroupBuilder, name: str, items: Sequence[Any], kind: Kind, number: int, offset: int
    ) -> None:
        for index, item in enumerate(items):
            try:
                self._link(builder, name, item, kind, number, offset + index * kind.nbytes)
            except (ConversionError, ClosedError) as error:
                self.refuse(items, f"[{index}]", error)

    def _link(
        self, builder: NodeGroupBuilder, name: str, value: Any, kind: Kind, number: int, offset: int
    ) -> None:
        """Record the pointer, or the embedded struct, that lies at an offset in node `number`."""
        if isinstance(kind, PointerTo):
            builder.targets[name].append(self._point(value, kind.target))
            if isinstance(kind.target, StructLayout) and isinstance(value, list | tuple):
                builder.group.lead_to_rows.add(name)
            return
        if not isinstance(value, StructBase) or value.__layout__ is not kind:
            raise ConversionError(f"takes a {kind.name}, got {describe(value)}")
        inner = self._node("record", kind, value, value)
        if inner in self.containers:  # An object that is embedded twice is copied, as in C.
            inner = self._new_node(self.owners[inner], value)
        self.containers[inner] = number, offset

    def _point(self, value: Any, target: Kind | None) -> int:
        """Return the number of what a pointer to `target` leads to when it is given this value."""
        if value is None:
            return NULL
        if isinstance(value, StructBase) and target in (None, value.__layout__):
            return self._node("record", value.__layout__, value, value)
        if isinstance(value, Buffer):
            return self._buffer(value, target)
        if isinstance(value, list | tuple) and not isinstance(target, Numbers):
            form = "row" if isinstance(target, StructLayout) else "table"
            return self._node(form, target or PointerTo(None), value, value)
        is_on_host = isinstance(value, np.ndarray | list | tuple) or is_host_tensor(value)
        if is_on_host and (target is None or isinstance(target, Numbers)):
            leaf = typed_array(value) if target is None else _array_for(value, target)
            self._index_bulk()
            return self._node("leaf", _element(leaf.dtype, target), value, leaf)
        refuse_mask(value)  # PyTorch's masked tensors do not say where they are, so they get this far.
        if isinstance(buffer := as_buffer_if_foreign(self._context, value), Buffer):
            return self._buffer(buffer, target)
        if target is None:
            advice = "; numbers go in an array, which has a dtype" if np.isscalar(value) else ""
            raise ConversionError(
                f"takes an array, a list, a Struct, a Buffer or None, got {describe(value)}{advice}"
            )
        raise ConversionError(f"is a {target.name}*, which cannot point to {describe(value)}")

    def _buffer(self, buffer: Buffer, target: Kind | None) -> int:
        """Check a buffer that a pointer to `target` was given, and return its number."""
        require_as_pointer(buffer, self._context.state)
        wanted = target.dtype if isinstance(target, Numbers) else np.dtype(np.uint64)
        if isinstance(target, Numbers | PointerTo) and not is_same_type(buffer.dtype, wanted):
            raise ConversionError(f"takes {dtype_name(wanted)}, got {label_of(buffer)}")
        if target and (address := region_of(buffer).address) % target.alignment:
            raise ConversionError(
                f"needs {target.alignment}-byte alignment, got {label_of(buffer)} at {address:#x}"
            )
        self.buffers.append(buffer)
        return NULL - len(self.buffers)

    def _node(self, form: Any, element: Kind, identity: object, value: object) -> int:
        """Return the number of an object's node, and make the node if the object is new."""
        builder = self._builder_for(form, element)
        number = self._numbers.get(id(identity))
        if number is not None and self.owners[number] is builder:
            return number
        # Python may use one object for equal tuples, so sharing a tuple is no mistake of the user's.
        if number is not None and not isinstance(identity, tuple):
            other = self.owners[number].group.element
            raise ConversionError(
                f"points to it as {element.name}, but another pointer has it as {other.name}"
            )
        self._numbers[id(identity)] = number = self._new_node(builder, value)
        return number

    def _new_node(self, builder: NodeGroupBuilder, value: Any) -> int:
        number, group = len(self.owners), builder.group
        if isinstance(group.element, Numbers):
            if value.ndim != 1:
                group.shapes[len(builder.numbers)] = value.shape
            builder.lengths.append(value.size)
            # An empty node has room for one element, so that no other node has its address.
            value = (value if value.size else np.zeros(group.element.shape, value.dtype)).reshape(-1)
        else:
            builder.lengths.append(1 if group.form == "record" else len(value))
            self._unvisited.append((builder, value, number))
        self.owners.append(builder)
        builder.values.append(value)
        builder.numbers.append(number)
        return number

    def _builder_for(self, form: Any, element: Kind) -> NodeGroupBuilder:
        found = self.builders.get((form, element))
        return found or self.builders.setdefault((form, element), NodeGroupBuilder(Group(form, element)))

    def _add_leaves_in_bulk(self, table: NodeGroupBuilder, items: Sequence[Any]) -> bool:
        """Add a table's rows all at once if they are plain arrays of one dtype. Return whether they were."""
        pointer = table.group.element
        if (
            len(items) < _MIN_BULK_ROWS
            or not isinstance(pointer, PointerTo)
            or type(items[0]) is not np.ndarray
        ):
            return False
        dtype, target = items[0].dtype, pointer.target
        is_plain = is_native(dtype) and dtype.itemsize and not dtype.hasobject
        fits = target is None or (isinstance(target, Numbers) and (target.dtype, target.shape) == (dtype, ()))
        rows = join_rows(items, dtype) if is_plain and fits else None
        self._index_bulk()
        has_leaves = any(form == "leaf" for form, _ in self.builders)
        if rows is None or (has_leaves and not self._numbers.keys().isdisjoint(rows.ids.tolist())):
            return False
        numbers = np.arange(len(self.owners), len(self.owners) + len(items))
        leaves = self._builder_for("leaf", _element(dtype, target))
        self._unindexed = rows.ids, numbers
        self.owners += [leaves] * len(items)
        leaves.values += rows.runs
        leaves.lengths.frombytes(rows.lengths.tobytes())
        leaves.numbers.frombytes(numbers.tobytes())
        table.targets[""].frombytes(numbers.tobytes())
        return True

    def _index_bulk(self) -> None:
        """Index the leaves that were last added in bulk. This is slow, so it waits for the next array."""
        if self._unindexed:
            self._numbers.update(zip(*(column.tolist() for column in self._unindexed), strict=True))
            self._unindexed = ()


def field_value(record: StructBase, field: Field) -> Any:
    """Return a field's value. Raises ConversionError if it was never given one."""
    try:
        return getattr(record, field.name)
    except AttributeError:
        raise ConversionError("has no value") from None


def _array_for(value: object, target: Numbers) -> Any:
    """Return the leaf for a value that was given to a pointer to numbers."""
    leaf = array_of(value, target.dtype)
    if leaf.size and leaf.shape[leaf.ndim - len(target.shape) :] != target.shape:
        raise ConversionError(
            f"is a {target.name}*, so its shape must end in {target.shape}, got {leaf.shape}"
        )
    return leaf


@lru_cache(maxsize=256)
def _element(dtype: DType, target: Kind | None) -> Numbers:
    """Return a leaf's element type: the declared one or, behind a `void*`, that of its dtype."""
    if isinstance(target, Numbers):
        return target
    return Numbers(dtype.name, dtype, (), min(dtype.itemsize & -dtype.itemsize, 16))
