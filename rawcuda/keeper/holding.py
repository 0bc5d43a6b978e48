"""Holds an entry for the length of a call, and maps it for copying."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import cast

from rawcuda.core.extension import ContextState, virtual
from rawcuda.errors import ArgumentError
from rawcuda.keeper.connection import Connection, check_descriptors_arrived, descriptors
from rawcuda.keeper.entry import Entry, find_device
from rawcuda.keeper.files import read_whole
from rawcuda.keeper.mapping_index import MappingIndex


@dataclass
class HeldEntry:
    """An entry, this process's hold on it, and the descriptors of its memory and of its layout file."""

    hold: int
    entry: Entry
    descriptors: list[int]
    is_taken_over: bool = False  # Whoever sets this will release the hold.


@contextmanager
def hold_entry(
    state: ContextState,
    connection: Connection,
    name: str,
    generation: int | None,
    *,
    to_offload: bool = False,
) -> Iterator[HeldEntry]:
    """Hold an entry for the block. Raise ArgumentError if it belongs to another device.

    If `generation` is given, raise SymbolError when the name now belongs to another generation.
    """
    with descriptors() as received, connection.new_hold() as hold:
        reply = connection.ask(
            "get",
            id=hold,
            received=received,
            new_feature="offload an entry" if to_offload else "",
            name=name,
            generation=generation,
            to_offload=to_offload,
        )
        entry = cast(Entry, reply)
        check_descriptors_arrived(received, 2 if entry["is_tree"] or entry.get("is_mapping") else 1)
        if entry["device"] != state.device.uuid:
            ordinal = find_device(name, entry["device"], state.cu.driver).ordinal
            raise ArgumentError(
                f"kept entry {name!r} is on device {ordinal}, and this context is on device "
                f"{state.device.ordinal}; get it through Context({ordinal})"
            )
        yield (held := HeldEntry(hold, entry, received))
        if not held.is_taken_over:
            connection.release(hold)


def describe_with_index(connection: Connection, name: str) -> tuple[Entry, MappingIndex | None]:
    """Return an entry, and its index if it is a mapping. This neither holds nor maps it."""
    with descriptors() as received:
        entry = connection.describe(name, received)
        return entry, MappingIndex.from_bytes(read_whole(received[0])) if entry.get("is_mapping") else None


def mapped_for_reading(state: ContextState, held: HeldEntry) -> AbstractContextManager[int]:
    """Map an entry for a block as `mapped_anywhere` does, read-only."""
    handle = virtual.from_descriptor(state.device, held.descriptors[0])
    return mapped_anywhere(state, handle, held.entry["mapped_bytes"], read_only=True)


@contextmanager
def mapped_anywhere(state: ContextState, handle: int, nbytes: int, *, read_only: bool) -> Iterator[int]:
    """Map physical memory for a block, give it the address, and release the handle.

    This is not the entry's own address, so it does not matter whether or how the process has that mapped.
    The block must wait for the work that it queues.
    """
    with virtual.released(state.device, handle):
        mapping = virtual.Mapping(state.device, handle, nbytes, nbytes, read_only=read_only)
    with closing(mapping):
        yield mapping.address
