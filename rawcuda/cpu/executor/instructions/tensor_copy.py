"""The copies and reductions that go through a tensor map, and the instructions that change a map."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import access, rounding
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Address, Decoder, lowers
from rawcuda.cpu.executor.errors import FaultError, InvalidPtxError, UnsupportedError
from rawcuda.cpu.executor.instructions.atomic import REDUCTIONS
from rawcuda.cpu.executor.instructions.bulk_copy import (
    SIGNALS,
    Delivery,
    Destination,
    Pieces,
    operands_without_hint,
    start_of,
)
from rawcuda.cpu.executor.instructions.memory import decode_space
from rawcuda.cpu.executor.rounding import TF32
from rawcuda.cpu.executor.tensor_map import CHUNK_BYTES, COUNTS, FIELDS, MAX_RANK, TensorMap
from rawcuda.cpu.executor.threads import ActiveThreads, Reader
from rawcuda.cpu.executor.types import DTYPES
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Memory

_MAP_ALIGNMENT, _BOX_ALIGNMENT = 64, 128
# A map that fills with NaN repeats these 16 bits, which make a NaN in every float type.
_NAN_FILL = 0x7FF7


class _Boxes(NamedTuple):
    """The boxes that some threads copy with one tensor map."""

    threads: ActiveThreads
    tensor: TensorMap
    corners: Lanes
    in_shared: Pieces

    def in_global(self, piece_bytes: int) -> tuple[Pieces, Lanes]:
        """Return the pieces that start inside the tensor, and a mask of those among all pieces."""
        addresses, is_inside = self.tensor.global_addresses(self.corners, piece_bytes)
        owners = np.flatnonzero(is_inside) // (self.tensor.box_bytes // piece_bytes)
        operand = self.in_shared.operand._replace(space="global", pointer=None)
        return Pieces(self.threads.subset(owners), addresses[is_inside], operand), is_inside


def copy_boxes(decoder: Decoder) -> Step:
    """Return the step of a `cp.async.bulk.tensor` or a `cp.reduce.async.bulk.tensor`."""
    if any(modifier.startswith(("im2col", "tile::", "cta_group")) for modifier in decoder.unread):
        raise UnsupportedError
    rank = int(decoder.choice(*(f"{rank}d" for rank in range(1, MAX_RANK + 1)))[0])
    operation = decoder.choice(*REDUCTIONS) if decoder.flag("reduce") else None
    is_load = decoder.choice("bulk_group", SIGNALS) == SIGNALS
    decoder.ignore("tile", "global", "shared")
    operands = operands_without_hint(decoder, *((3, 4) if is_load else (2,)))
    shared_operand, map_operand = operands[:2] if is_load else operands[::-1]
    if not isinstance(map_operand, Memory) or len(map_operand.further) != 1:
        raise InvalidPtxError("a tensor copy needs an operand of the form [map, {coordinates}]")
    coordinates = [decoder.read(part, "s32") for part in decoder.elements(map_operand.further[0], rank)]
    sources = decoder.address(map_operand, None), coordinates, decoder.address(shared_operand, "shared")

    def store(threads: ActiveThreads) -> None:
        for boxes in _find_boxes(threads, *sources):
            _store(boxes, operation)

    if not is_load:
        decoder.block.writes_memory = True
        return store
    destination = Destination(decoder, operands[2:])

    def load(threads: ActiveThreads) -> list[Delivery]:
        return [
            delivery
            for boxes in _find_boxes(threads, *sources)
            for delivery in destination.send(
                boxes.threads, boxes.in_shared, _load(boxes), np.array([boxes.tensor.box_bytes])
            )
        ]

    return destination.step_of(load)


def _find_boxes(
    all_threads: ActiveThreads, map_operand: Address, coordinates: list[Reader], shared_operand: Address
) -> Iterator[_Boxes]:
    """Read each thread's tensor map, and yield the boxes of each distinct one."""
    maps, map_of = np.unique(_read_maps(all_threads, map_operand).view("V128").ravel(), return_inverse=True)
    for index, data in enumerate(maps):
        threads = all_threads.subset(np.flatnonzero(map_of == index))
        tensor, starts = TensorMap.from_bytes(bytes(data)), start_of(threads, shared_operand)
        corners = np.array([threads.broadcast(read(threads)) for read in coordinates], np.int64).T
        _check_boxes(threads.lanes, tensor, corners, starts)
        addresses = tensor.shared_addresses(starts)
        repeated = threads.subset(np.arange(len(starts)).repeat(addresses.shape[1]))
        yield _Boxes(threads, tensor, corners, Pieces(repeated, addresses.ravel(), shared_operand))


def _check_boxes(lanes: Lanes, tensor: TensorMap, corners: Lanes, starts: Lanes) -> None:
    if violation := tensor.find_violation():
        _refuse(lanes[0], f"the tensor map is not valid: {violation}")
    if len(tensor.box) != corners.shape[1]:
        _refuse(lanes[0], f"the tensor map has {len(tensor.box)} axes, and the copy {corners.shape[1]}")
    if tensor.interleave:
        _refuse(lanes[0], "the CPU driver does not run copies with an interleaved tensor map")
    if (is_wrong := corners[:, 0] * tensor.element_bytes % CHUNK_BYTES != 0).any():
        column = corners[is_wrong][0, 0]
        problem = f"a box must start at a multiple of 16 bytes in its row, and not at element {column}"
        _refuse(lanes[is_wrong][0], problem)
    if (is_wrong := starts % _BOX_ALIGNMENT != 0).any():
        start = starts[is_wrong][0]
        problem = f"the box at shared address {start:#x} is misaligned; it needs a multiple of 128"
        raise FaultError(lanes[is_wrong][0], problem, raw.CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned")


def _read_maps(threads: ActiveThreads, operand: Address) -> Lanes:
    """Return a row with the bytes of each thread's map."""
    starts = start_of(threads, operand)
    halves = [Pieces(threads, starts + half, operand).read(_MAP_ALIGNMENT) for half in (0, _MAP_ALIGNMENT)]
    return np.concatenate(halves, axis=1)


def _load(boxes: _Boxes) -> Lanes:
    """Return a row of bytes for each chunk of some boxes."""
    tensor = boxes.tensor
    # This is the largest size with which no piece lies across the tensor's edge.
    piece_bytes = math.gcd(CHUNK_BYTES, tensor.lengths[0] * tensor.element_bytes)
    inside, is_inside = boxes.in_global(piece_bytes)
    data = np.full(len(is_inside) * piece_bytes // 2, _NAN_FILL * tensor.fill, np.uint16).view(np.uint8)
    if is_inside.any():
        rows = inside.read(piece_bytes)
        if tensor.element_type.startswith("tf32"):
            rows = (rounding.encode(rows.view(np.float32), TF32) >> 13 << 13).view(np.uint8)
        data.reshape(-1, piece_bytes)[is_inside] = rows
    return data.reshape(-1, CHUNK_BYTES)


def _store(boxes: _Boxes, operation: str | None) -> None:
    """A GPU stores whole chunks, even where a row of the tensor ends in the middle of one."""
    if (is_negative := (boxes.corners < 0).any(axis=1)).any():
        corner = boxes.corners[is_negative][0].tolist()
        problem = f"a box that is stored cannot have a negative coordinate, got {corner}"
        _refuse(boxes.threads.lanes[is_negative.argmax()], problem)
    inside, is_inside = boxes.in_global(CHUNK_BYTES)
    if not is_inside.any():
        return
    rows = boxes.in_shared.where(is_inside).read(order="bulk")
    if operation:
        ptx_type, _, flushes = boxes.tensor.element_type.replace("tf32", "f32").partition(".")
        inside.reduce(rows, operation, ptx_type, bool(flushes))
    else:
        inside.write(rows)


def _refuse(lane: int, problem: str) -> NoReturn:
    raise FaultError(lane, problem, raw.CUDA_ERROR_ILLEGAL_INSTRUCTION)


@lowers("tensormap")
def _change_map(decoder: Decoder) -> Step:
    return (
        _replace_field(decoder)
        if decoder.choice("replace", "cp_fenceproxy") == "replace"
        else _copy_map(decoder)
    )


def _replace_field(decoder: Decoder) -> Step:
    if "swizzle_atomicity" in decoder.unread:
        raise UnsupportedError
    decoder.ignore("tile", "b1024")
    name, ptx_type = decoder.choice(*FIELDS.names), decoder.choice("b32", "b64")
    field, start = FIELDS[name], FIELDS.fields[name][1]
    address, *axis, value = decoder.operands(2 + len(field.shape))
    if field.base != DTYPES[ptx_type] or (axis and axis[0] not in range(MAX_RANK)):
        raise InvalidPtxError(f"the type or the axis is wrong for the field .{name}")
    if axis and isinstance(axis[0], int):
        if axis[0] == field.shape[0]:
            return lambda _threads: None  # No axis follows the last, so its stride has no use.
        start += axis[0] * field.base.itemsize
    space, base, offset, pointer = decoder.address(address, decode_space(decoder))
    read, bias = decoder.read(value, ptx_type), int(name in COUNTS)
    writing = Access(space, "write", field.base.itemsize, pointer=pointer)
    decoder.block.writes_memory = True
    return lambda threads: access.store(
        threads, writing, base(threads), offset + start, [read(threads) - bias]
    )


def _copy_map(decoder: Decoder) -> Step:
    """A whole warp copies one map from shared to global memory, and each of its threads may then use that."""
    decoder.unread.clear()
    target, source = map(decoder.address, decoder.operands(3)[:2], ("global", "shared"))
    decoder.block.writes_memory = True

    def step(threads: ActiveThreads) -> None:
        batch = threads.batch
        leaders = threads.subset(np.unique(batch.warp_of[threads.lanes], return_index=True)[1])
        halves = np.split(_read_maps(leaders, source), 2, axis=1)
        for start, half in zip((0, _MAP_ALIGNMENT), halves, strict=True):
            Pieces(leaders, start_of(leaders, target) + start, target).write(half.copy())
        if batch.checker:
            batch.checker.synchronize_warps(threads.lanes)

    return step
