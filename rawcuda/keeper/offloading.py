"""Moves an entry from the device to a file in host memory, and back. The daemon holds either descriptor."""

from __future__ import annotations

import contextlib
import gc
import os
import re
from collections.abc import Iterator
from pathlib import Path

from rawcuda.core.extension import ContextState, collect
from rawcuda.core.types.layout import Layout
from rawcuda.errors import KeeperError, SymbolError
from rawcuda.keeper import files
from rawcuda.keeper.connection import Connection, descriptors
from rawcuda.keeper.file_copy import Segment, read_files, write_files
from rawcuda.keeper.holding import HeldEntry, hold_entry, mapped_anywhere, mapped_for_reading
from rawcuda.keeper.publishing import create_shareable
from rawcuda.keeper.startup import os_errors


def offload(state: ContextState, connection: Connection, name: str) -> None:
    """Move an entry that nobody holds to host memory. The context must be current."""
    state.refuse_in_capture("offload an entry")
    if os.getpid() in connection.describe(name)["holders"]:
        gc.collect()  # This process's buffers over it may be garbage that has not been released yet.
        collect(state, wait=True)
    with (
        files.name_lock(connection.path, name),
        hold_entry(state, connection, name, None, to_offload=True) as held,
        descriptors() as to_send,
    ):
        if held.entry["offloaded"]:
            return
        nbytes = held.entry["nbytes"]
        if nbytes > (available := _available_host_bytes()):
            raise KeeperError(
                f"cannot offload {name!r}: it has {nbytes:,} bytes, and the host has {available:,} available"
            )
        to_send.append(files.memory_file())
        with mapped_for_reading(state, held) as address, os_errors(f"offload {name!r} to host memory"):
            write_files(state, [Segment(address, to_send[0], 0, nbytes)])
        connection.ask("move", hold=held.hold, offloaded=True, sent=to_send)


@contextlib.contextmanager
def hold_on_device(
    state: ContextState, connection: Connection, name: str, generation: int | None
) -> Iterator[HeldEntry]:
    """Do as `hold_entry` does, after bringing the entry back if it is offloaded."""
    while True:
        with hold_entry(state, connection, name, generation) as held:
            if not held.entry.get("offloaded"):
                yield held
                return
        # If the entry has gone meanwhile, the next round finds its replacement or reports that.
        with contextlib.suppress(SymbolError):
            _bring_back(state, connection, name, held.entry["generation"])


def _bring_back(state: ContextState, connection: Connection, name: str, generation: int) -> None:
    # Without the lock, every process that gets the entry now would allocate device memory for it.
    with (
        files.name_lock(connection.path, name),
        hold_entry(state, connection, name, generation) as held,
        descriptors() as to_send,
    ):
        if held.entry["offloaded"]:
            nbytes, mapped_bytes = held.entry["nbytes"], held.entry["mapped_bytes"]
            handle = create_shareable(state, Layout.packed(nbytes, "uint8"), mapped_bytes, to_send)
            with mapped_anywhere(state, handle, mapped_bytes, read_only=False) as address:
                read_files(state, [Segment(address, held.descriptors[0], 0, nbytes)])
            connection.ask("move", hold=held.hold, offloaded=False, sent=to_send)


def _available_host_bytes() -> int:
    """Return what Linux can give without swapping. Writing more would have it kill some process."""
    return 1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])
