"""Lays out a mapping's arrays in one block of memory, with the memory that they share stored once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import region_of
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Layout, Order, Region
from rawcuda.keeper.mapping_index import ALIGNMENT, Member, aligned, new_member


class Packing(NamedTuple):
    """Where each array goes, the arrays that have to be copied for that, and the size of the block."""

    members: dict[str, Member]
    copies: list[tuple[int, Layout, Buffer | Array]]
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
