"""Lays out a mapping's arrays in one block of memory, with the memory that they share stored once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import region_of
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Layout, Order, Region
from rawcuda.keeper.mapping_index import ALIGNMENT, Member, aligned, new_member

# Each copy to the device has a fixed cost, so host arrays up to this size are gathered and copied together.
_MAX_GATHERED_BYTES = 256 << 10
_MAX_BATCH_BYTES = 4 << 20

_Copy: TypeAlias = "tuple[int, Layout, Buffer | Array]"  # This is an offset, the layout there, and the array.


class Packing(NamedTuple):
    """Where each array goes, the arrays that have to be copied for that, and the size of the block."""

    members: dict[str, Member]
    copies: list[_Copy]
    nbytes: int


class _Place(NamedTuple):
    """Where an array is now. Arrays with equal places are the same array."""

    is_on_device: bool
    region: Region


@dataclass
class _Run:
    """Addresses that several arrays cover together, and the offset at which they are stored."""

    start: int
    stop: int
    offset: int | None = None


def pack(
    arrays: Mapping[str, Buffer | Array], order: Order | None, layout_for: Callable[[Buffer | Array], Layout]
) -> Packing:
    """Place the arrays in the mapping's order. `layout_for` gives the layout of one that is stored alone."""
    places = {name: _place_of(array) for name, array in arrays.items()}
    runs = _find_shared_runs(set(places.values()), order)
    stored: dict[_Place, tuple[int, Layout]] = {}
    members, copies, end = {}, [], 0
    for name, place in places.items():
        if place not in stored:
            if run := runs.get(place):
                if run.offset is None:
                    run.offset = aligned(end)
                    end = run.offset + run.stop - run.start
                offset, layout = run.offset + place.region.address - run.start, place.region.layout
            else:
                offset, layout = aligned(end), layout_for(arrays[name])
                end = offset + layout.nbytes
            stored[place] = offset, layout
            copies.append((offset, layout, arrays[name]))
        members[name] = new_member(name, *stored[place])
    return Packing(members, copies, end)


def gathered(copies: list[_Copy]) -> Iterator[_Copy]:
    """Yield copies with the same effect if they are made in turn, with small host arrays joined as bytes."""
    others, batch, stop = [], list[_Copy](), 0
    for offset, layout, array in sorted(copies, key=lambda copy: copy[0]):
        if isinstance(array, Buffer) or layout.nbytes > _MAX_GATHERED_BYTES:
            others.append((offset, layout, array))
            continue
        end = offset + layout.nbytes
        if batch and (offset - stop > _MAX_GATHERED_BYTES or end - batch[0][0] > _MAX_BATCH_BYTES):
            yield _joined(batch, stop)
            batch = []
        batch.append((offset, layout, array))
        stop = max(stop, end)
    if batch:
        yield _joined(batch, stop)
    yield from others  # These come last, because a batch has zeros where any of them lies in it.


def _joined(batch: list[_Copy], stop: int) -> _Copy:
    start = batch[0][0]
    block = np.zeros(stop - start, np.uint8)
    for offset, layout, array in batch:
        opaque = f"V{layout.dtype.itemsize}"  # NumPy would skip the padding of a record.
        np.ndarray(layout.shape, opaque, block, offset - start, order=layout.order)[...] = array.view(opaque)
    return start, Layout.packed(len(block), np.uint8), block


def _place_of(array: Buffer | Array) -> _Place:
    address = region_of(array).address if isinstance(array, Buffer) else array.ctypes.data
    layout = Layout.strided(array.shape, array.strides, array.dtype)
    return _Place(isinstance(array, Buffer), Region(address, layout))


def _find_shared_runs(places: set[_Place], order: Order | None) -> dict[_Place, _Run]:
    """Return the run of each array that overlaps another, and can be stored just as it lies.

    That needs an array without gaps, whose distance from the others keeps it aligned.
    """

    def can_share(layout: Layout) -> bool:
        return layout.is_contiguous and layout.nbytes > 0 and order in (None, layout.order)

    def key(place: _Place) -> tuple[bool, int, int]:
        return place.is_on_device, place.region.address % ALIGNMENT, place.region.address

    runs: dict[_Place, _Run] = {}
    first, run = None, _Run(0, 0)
    for place in sorted((place for place in places if can_share(place.region.layout)), key=key):
        extent = place.region.extent
        if first and key(first)[:2] == key(place)[:2] and extent.start < run.stop:
            run.stop = max(run.stop, extent.stop)
            runs[first] = runs[place] = run
        else:
            first, run = place, _Run(extent.start, extent.stop)
    return runs
