"""Lays a scanned structure out in one block of host memory."""

from __future__ import annotations

import itertools
import struct
from operator import attrgetter
from typing import Any

import numpy as np

from rawcuda.core.types.conversion import array_of
from rawcuda.core.types.numbers import FLOAT_CODES, ConversionError
from rawcuda.trees.kinds import Field, Numbers, PointerTo, StructLayout
from rawcuda.trees.scan import NULL, NodeGroupBuilder, TreeScan, field_value
from rawcuda.trees.tree_layout import Integers, Node, TreeLayout, cells

_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}


class Encoding:
    """The block, complete but for its pointers, which wait for `relocated` to give it an address."""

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
        root = Node(root_group, int(root_group.places(self._offsets[0])[0]))
        self.tree_layout = TreeLayout(
            [builder.group for builder in builders], root, len(self._block), self._leads_to()
        )

    def relocated(self, base: int) -> Any:
        # A target's number counts up through the nodes, and down from the end through null and the buffers.
        outside = [*(buffer._address for buffer in reversed(self.scan.buffers)), 0]
        addresses = np.concatenate([(self._offsets + base).astype(np.uint64), np.array(outside, np.uint64)])
        self._block[: len(self._block) // 8 * 8].view(np.uint64)[self.slots // 8] = addresses[self.targets]
        return self._block

    def _place(self, builder: NodeGroupBuilder, start: int) -> int:
        """Give a group's nodes their offsets, one after another, and say where they end."""
        group = builder.group
        group.lengths = np.array(builder.lengths)
        start += -start % group.element.alignment
        if group.form == "record":
            alone = [number for number in builder.numbers if number not in self.scan.homes]
            self._offsets[alone] = start + np.arange(len(alone)) * group.step
            return start + len(alone) * group.step
        sizes = np.maximum(group.lengths * group.step, group.element.nbytes)
        self._offsets[builder.numbers] = group.offsets = start + np.cumsum(sizes) - sizes
        return start + int(sizes.sum())

    def _place_embedded(self) -> None:
        if homes := self.scan.homes:
            inner, (outer, distances) = np.array([*homes]), np.array([*homes.values()]).T
            # Each pass settles one more level of embedding.
            while not np.array_equal(self._offsets[inner], settled := self._offsets[outer] + distances):
                self._offsets[inner] = settled

    def _write_records(
        self, builder: NodeGroupBuilder, layout: StructLayout
    ) -> list[tuple[Integers, Integers]]:
        """Write their numbers, and give each pointer field's slots and targets."""
        offsets, pointers = self._offsets[builder.numbers], []
        builder.group.offsets = np.sort(offsets)
        for field in layout._fields:
            if isinstance(field.kind, Numbers):
                column = self._column(builder, field, field.kind)
                cells(self._block, field.nbytes)[offsets + field.offset] = column
            elif isinstance(field.kind, PointerTo):
                pointers.append((field.places_in(offsets), np.array(builder.targets[field.name], np.int64)))
        return pointers

    def _column(self, builder: NodeGroupBuilder, field: Field, kind: Numbers) -> Any:
        """One field of every record."""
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

    def _leads_to(self) -> tuple[int, np.dtype[Any]] | None:
        """Only for the plain case of a root table whose pointers all lead to leaves of one dtype."""
        match list(self.scan.builders.values()):
            case [tables, leaves] if tables.group.form == "table" and isinstance(
                leaves.group.element, Numbers
            ):
                if len(tables.values) == 1 and self.targets.min() >= NULL and 0 not in self.targets:
                    return 2, leaves.group.element.dtype
        return None


def _packed_at_once(records: list[Any], name: str, kind: Numbers) -> bytes | None:
    """None if any value needs a closer look."""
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
    if dtype.kind == "c" or not types <= {int, float, np.int64, np.float64, dtype.type}:
        return None
    code = FLOAT_CODES[dtype.itemsize] if dtype.kind == "f" else _INTEGER_CODES[dtype.itemsize]
    try:
        return struct.pack(f"<{len(values)}{code.upper() if dtype.kind == 'u' else code}", *values)
    except (OverflowError, struct.error):
        return None
