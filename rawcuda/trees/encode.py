"""The second step of an upload: lays a scanned structure out in one block of host memory."""

from __future__ import annotations

import itertools
import struct
from operator import attrgetter
from typing import Any

import numpy as np

from rawcuda.core.extension import region_of
from rawcuda.core.types.conversion import array_of
from rawcuda.core.types.dtypes import DType, canonical, narrow_float_name
from rawcuda.core.types.numbers import FLOAT_CODES, ConversionError
from rawcuda.trees.kinds import Field, Numbers, PointerTo, StructLayout
from rawcuda.trees.scan import NULL, NodeGroupBuilder, TreeScan, field_value
from rawcuda.trees.tree_layout import Integers, Node, TreeLayout, cells

_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}


class Encoding:
    """The bytes of a tree, apart from its pointers, which `relocated` fills in once it has an address.

    `slots` has the offset of each pointer, and `targets` has the number of what each one leads to.
    """

    def __init__(self, scan: TreeScan) -> None:
        self.scan = scan
        builders = list(scan.builders.values())
        self._offsets = np.zeros(len(scan.owners), np.int64)
        nbytes = 0
        for builder in builders:
            nbytes = self._place(builder, nbytes)
        self._place_embedded()
        self._block = np.zeros(max(nbytes, 8), np.uint8)

        pointers = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        for builder in builders:
            group = builder.group
            if isinstance(group.element, Numbers):
                room = self._block[group.offsets[0] :][: sum(part.nbytes for part in builder.values)]
                np.concatenate(builder.values, out=room.view(group.element.dtype))
            elif group.form == "table":
                pointers.append((group.element_offsets(), np.array(builder.targets[""], np.int64)))
            elif group.form == "record" and isinstance(group.element, StructLayout):
                pointers += self._write_records(builder, group.element)
        self.slots: Integers = np.concatenate([slots for slots, _ in pointers])
        self.targets: Integers = np.concatenate([targets for _, targets in pointers])

        root_group = scan.owners[0].group
        root = Node(root_group, int(root_group.locate(self._offsets[0])[0]))
        self.tree_layout = TreeLayout(
            [builder.group for builder in builders], root, len(self._block), self._leads_to()
        )

    def relocated(self, base: int) -> Any:
        """Return the block, with its pointers as they must be if it lies at the address `base`."""
        # Null and the buffers have negative numbers, so they are indexed from the end.
        outside = [*(region_of(buffer).address for buffer in reversed(self.scan.buffers)), 0]
        addresses = np.concatenate([(self._offsets + base).astype(np.uint64), np.array(outside, np.uint64)])
        self._block[: len(self._block) // 8 * 8].view(np.uint64)[self.slots // 8] = addresses[self.targets]
        return self._block

    def _place(self, builder: NodeGroupBuilder, start: int) -> int:
        """Give a group's nodes their offsets, one after another, and return the offset of their end."""
        group = builder.group
        group.lengths = np.array(builder.lengths)
        start += -start % group.element.alignment
        if group.form == "record":
            alone = [number for number in builder.numbers if number not in self.scan.containers]
            self._offsets[alone] = start + np.arange(len(alone)) * group.step
            return start + len(alone) * group.step
        sizes = np.maximum(group.lengths * group.step, group.element.nbytes)
        self._offsets[builder.numbers] = group.offsets = start + np.cumsum(sizes) - sizes
        return start + int(sizes.sum())

    def _place_embedded(self) -> None:
        """Give an offset to each record that lies inside another node."""
        if containers := self.scan.containers:
            inner, (outer, distances) = np.array([*containers]), np.array([*containers.values()]).T
            # Each pass settles one more level of embedding.
            while not np.array_equal(self._offsets[inner], settled := self._offsets[outer] + distances):
                self._offsets[inner] = settled

    def _write_records(
        self, builder: NodeGroupBuilder, layout: StructLayout
    ) -> list[tuple[Integers, Integers]]:
        """Write the number fields of some records, and return each pointer field's slots and targets."""
        offsets, pointers = self._offsets[builder.numbers], []
        builder.group.offsets = np.sort(offsets)
        for field in layout.fields:
            if isinstance(field.kind, Numbers):
                column = self._column(builder, field, field.kind)
                cells(self._block, field.nbytes)[offsets + field.offset] = column
            elif isinstance(field.kind, PointerTo):
                pointers.append(
                    (field.element_offsets(offsets), np.array(builder.targets[field.name], np.int64))
                )
        return pointers

    def _column(self, builder: NodeGroupBuilder, field: Field, kind: Numbers) -> Any:
        """Return the bytes of one number field, for every record of a group."""
        data = _packed_at_once(builder.values, field.name, kind)
        if data is None:
            data = b"".join(self._field_bytes(record, field, kind) for record in builder.values)
        return np.frombuffer(data, f"V{field.nbytes}")

    def _field_bytes(self, record: Any, field: Field, kind: Numbers) -> bytes:
        try:
            array = array_of(field_value(record, field), kind.dtype)
            if array.shape != kind.shape:
                raise ConversionError(f"takes shape {kind.shape}, got {array.shape}")
        except ConversionError as error:
            self.scan.refuse(record, f".{field.name}", error)
        return array.tobytes()

    def _leads_to(self) -> tuple[int, DType] | None:
        """Return `TreeLayout.leads_to`, which is None unless the root is a table of leaves of one type."""
        root, *others = self.scan.builders.values()
        elements = [builder.group.element for builder in others]
        dtypes = [element.dtype for element in elements if isinstance(element, Numbers)]
        if root.group.form != "table" or len(root.values) > 1 or len(dtypes) < len(elements):
            return None
        # A pointer to a buffer, or back to the root, leads to something of another type.
        if len(set(map(canonical, dtypes))) != 1 or self.targets.min() < NULL or 0 in self.targets:
            return None
        return 2, dtypes[0]


def _packed_at_once(records: list[Any], name: str, kind: Numbers) -> bytes | None:
    """Pack one field of all the records in one call. Return None if a value needs the full conversion."""
    dtype = kind.dtype
    values: list[Any] = [getattr(record, name, None) for record in records]
    types = set(map(type, values))
    if types == {np.ndarray}:
        fits = set(map(attrgetter("dtype", "shape"), values)) == {(dtype, kind.shape)}
        return np.array(values, dtype).tobytes() if fits else None
    if len(kind.shape) == 1 and types <= {tuple, list} and set(map(len, values)) == {*kind.shape}:
        values = list(itertools.chain.from_iterable(values))
        types = set(map(type, values))
    elif kind.shape:
        return None
    if dtype.kind == "b":
        return np.array(values).tobytes() if types <= {bool, np.bool_} else None
    if narrow_float_name(dtype):
        return np.array(values, dtype).tobytes() if types == {dtype.type} else None
    if dtype.kind == "c" or not types <= {int, float, np.int64, np.float64, dtype.type}:
        return None
    code = FLOAT_CODES[dtype.itemsize] if dtype.kind == "f" else _INTEGER_CODES[dtype.itemsize]
    try:
        return struct.pack(f"<{len(values)}{code.upper() if dtype.kind == 'u' else code}", *values)
    except (OverflowError, struct.error):
        return None
