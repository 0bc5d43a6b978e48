"""The CPU driver's form of a `CUtensorMap`, and the places that the copy of one box reaches."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from rawcuda.cpu.memory import Lanes

MAX_RANK = 5
# The fields have the names that `tensormap.replace` uses. The innermost axis comes first.
FIELDS: Any = np.dtype(
    {
        "names": [
            *("global_address", "global_stride", "global_dim", "box_dim", "element_stride"),
            *("rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode"),
        ],
        "formats": ["u8", ("u8", MAX_RANK - 1), *[("u4", MAX_RANK)] * 3, *["u4"] * 5],
        "itemsize": 128,
    }
)
# These fields hold their values minus 1, so that 2**32 fits. So does `rank`, in PTX too.
COUNTS = ("global_dim", "box_dim", "element_stride")
# These are the element types, in the order of their numbers in PTX.
ELEMENT_TYPES = (
    *("u8", "u16", "u32", "s32", "u64", "s64"),
    *("f16", "f32", "f32.ftz", "f64", "bf16", "tf32", "tf32.ftz"),
)
CHUNK_BYTES = 16
_MAX_BOX_LENGTH, _MAX_STEP, _MAX_LENGTH, _STRIDE_LIMIT = 256, 8, 1 << 32, 1 << 40
_MAX_BOX_BYTES = 228 << 10


class TensorMap(NamedTuple):
    """A tensor in global memory, and the shape of the boxes that are copied from it or to it."""

    address: int
    strides: list[int]  # The innermost axis has none.
    lengths: list[int]
    box: list[int]
    steps: list[int]
    element_number: int
    interleave: int
    swizzle: int
    fill: int

    @classmethod
    def from_bytes(cls, data: bytes) -> TensorMap:
        address, strides, *counts, last_axis, element, interleave, swizzle, fill = np.frombuffer(
            data, FIELDS
        )[0].item()
        lengths, box, steps = ([count + 1 for count in field.tolist()[: last_axis + 1]] for field in counts)
        return cls(
            address, strides.tolist()[:last_axis], lengths, box, steps, element, interleave, swizzle, fill
        )

    def to_bytes(self) -> bytes:
        record = np.zeros((), FIELDS)
        record["global_address"], record["rank"] = self.address, len(self.box) - 1
        record["global_stride"][: len(self.strides)] = self.strides
        for name, counts in zip(COUNTS, (self.lengths, self.box, self.steps), strict=True):
            record[name][: len(counts)] = np.subtract(counts, 1)
        record["elemtype"], record["interleave_layout"], record["swizzle_mode"], record["fill_mode"] = self[
            -4:
        ]
        return record.tobytes()

    @property
    def element_type(self) -> str:
        return ELEMENT_TYPES[self.element_number]

    @property
    def element_bytes(self) -> int:
        return int(self.element_type.removesuffix(".ftz").lstrip("bsuft")) // 8

    @property
    def row_bytes(self) -> int:
        """The size of the innermost axis of a box."""
        return self.box[0] * self.element_bytes

    @property
    def row_pitch(self) -> int:
        """How far apart those rows are in shared memory. A swizzle pads each to its own size."""
        return CHUNK_BYTES << self.swizzle if self.swizzle else self.row_bytes

    @property
    def outer_counts(self) -> list[int]:
        """How many elements a box has along each of the other axes."""
        return [-(-length // step) for length, step in zip(self.box[1:], self.steps[1:], strict=True)]

    @property
    def box_bytes(self) -> int:
        return self.row_bytes * math.prod(self.outer_counts)

    def find_violation(self) -> str | None:
        """Say which of the rules of `cuTensorMapEncodeTiled` this breaks, or return None."""
        if (
            self.element_number >= len(ELEMENT_TYPES)
            or self.interleave > 2
            or self.swizzle > 3
            or self.fill > 1
        ):
            return "its element type, interleave, swizzle or fill is not one that sm_90 has"
        for name, values, limit in (
            ("lengths", self.lengths, _MAX_LENGTH),
            ("box lengths", self.box, _MAX_BOX_LENGTH),
            ("element strides", self.steps, _MAX_STEP),
        ):
            if not all(1 <= value <= limit for value in values):
                return f"its {name} must be 1 to {limit:,}, got {values}"
        alignment = 32 if self.interleave == 2 else CHUNK_BYTES
        if self.address % alignment:
            return f"its address must be a multiple of {alignment}, got {self.address:#x}"
        if any(stride % alignment or stride >= _STRIDE_LIMIT for stride in self.strides):
            return f"its strides must be multiples of {alignment} below 2**40, got {self.strides}"
        if self.interleave and len(self.box) < 3:
            return "it is interleaved, and so needs at least three axes"
        if self.row_bytes % CHUNK_BYTES:
            return f"a row of its box must be a multiple of 16 bytes, got {self.row_bytes}"
        if self.row_bytes > self.row_pitch and not self.interleave:
            return f"a row of its box has {self.row_bytes} bytes, and its swizzle only {self.row_pitch}"
        if self.box_bytes > _MAX_BOX_BYTES:
            return f"its box has {self.box_bytes:,} bytes, which is more than shared memory"
        if self.fill and "f" not in self.element_type:
            return f"it fills with NaN, but its elements are {self.element_type}"
        return None

    def shared_addresses(self, starts: Lanes) -> Lanes:
        """Return a row for each box that starts at one of `starts`, with the addresses of its chunks."""
        offsets = np.arange(math.prod(self.outer_counts))[:, None] * self.row_pitch + np.arange(
            0, self.row_bytes, CHUNK_BYTES
        )
        addresses = starts[:, None] + offsets.ravel().astype(starts.dtype)
        # A swizzle permutes the chunks of each 128 bytes, in a way that depends on their address.
        return addresses ^ (addresses >> 7 & (1 << self.swizzle) - 1) << 4

    def global_addresses(self, corners: Lanes, piece_bytes: int) -> tuple[Lanes, Lanes]:
        """Cut boxes into pieces. Return the address of each, and whether it is inside the tensor.

        `corners` has a row of coordinates for each box.
        """
        offsets = corners[:, :1] * self.element_bytes + np.arange(0, self.row_bytes, piece_bytes)
        is_inside = (offsets >= 0) & (offsets < self.lengths[0] * self.element_bytes)
        for axis, stride in enumerate(self.strides, 1):
            indices = (corners[:, axis, None] + np.arange(0, self.box[axis], self.steps[axis]))[:, :, None]
            offsets = (indices * stride + offsets[:, None]).reshape(len(corners), -1)
            is_inside = (indices >= 0) & (indices < self.lengths[axis]) & is_inside[:, None]
            is_inside = is_inside.reshape(len(corners), -1)
        return offsets.ravel().view(np.uint64) + np.uint64(self.address), is_inside.ravel()
