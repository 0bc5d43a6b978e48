"""Maps a kept entry into this process, and unmaps it when its last buffer is released."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rawcuda import raw
from rawcuda.core.device import Device
from rawcuda.core.extension import ContextState, MemorySource, collect, virtual
from rawcuda.errors import AddressError, ArgumentError
from rawcuda.keeper.connection import Connection
from rawcuda.keeper.entry import Entry


@dataclass
class _SharedMapping:
    """An entry's mapping, and the attachments that use it."""

    mapping: virtual.Mapping
    users: set[Attachment] = field(default_factory=set)


# A process can map an address only once, so all attachments of an entry share one mapping. The key is the
# driver and the entry's generation.
_mappings: dict[tuple[raw.Api, int], _SharedMapping] = {}
_lock = threading.RLock()


class Attachment(MemorySource):
    """One hold on an entry, together with its mapping. It is the source of one allocation."""

    kind = "kept"

    def __init__(
        self,
        connection: Connection,
        hold: int,
        entry: Entry,
        state: ContextState,
        get_handle: Callable[[], int],
        read_only: bool,
    ) -> None:
        """Map the entry at its address, unless this process has done so already.

        `get_handle` returns the handle of the physical memory, and is called only for a new mapping. Raise
        AddressError if the address is taken, and ArgumentError if the entry is mapped with the other access.
        """
        self.connection, self.entry = connection, entry
        self.description = f"kept entry {entry['name']!r}"
        self._hold, self._key = hold, (state.cu, entry["generation"])
        if self._is_mapped_with_other_access(read_only):
            # The buffers that use the other mapping may be garbage that has not been released yet.
            gc.collect()
            collect(state, wait=True)
        # Without its hold, a mapping could outlive an offload, and no longer be the entry's memory.
        connection.call_before_release(hold, self._unmap)
        with _lock:
            if self._is_mapped_with_other_access(read_only):
                raise ArgumentError(
                    f"{self.description} is {'writable' if read_only else 'read-only'} in this process, "
                    f"so it cannot be mapped {'read-only' if read_only else 'writable'} as well; "
                    "close the buffers from earlier calls of get first"
                )
            if self._key not in _mappings:
                with virtual.released(state.device, handle := get_handle()):
                    _mappings[self._key] = _SharedMapping(self._map(state.device, handle, read_only))
            self._shared = _mappings[self._key]
            self._shared.users.add(self)

    def release(self) -> None:
        """Release the hold, which first unmaps the entry if no other attachment uses it."""
        self.connection.release(self._hold)

    def grant_access(self, home: ContextState, peer: ContextState) -> None:
        """Give a peer device access to the mapping."""
        self._shared.mapping.grant_access(peer.device)

    def reduce(self, buffer: Any) -> tuple[Any, ...]:
        """Return what `__reduce__` should for a buffer, a view or a mapping over this entry."""
        from rawcuda.keeper.pickling import reduce

        return reduce(self, buffer)

    def _unmap(self) -> None:
        with _lock:
            if shared := _mappings.get(self._key):
                shared.users.discard(self)
                if not shared.users:
                    del _mappings[self._key]
                    shared.mapping.close()

    def _is_mapped_with_other_access(self, read_only: bool) -> bool:
        shared = _mappings.get(self._key)
        return shared is not None and shared.mapping.read_only != read_only

    def _map(self, device: Device, handle: int, read_only: bool) -> virtual.Mapping:
        sizes = self.entry["mapped_bytes"], self.entry["reserved_bytes"]
        try:
            return virtual.Mapping(device, handle, *sizes, at=self.entry["address"], read_only=read_only)
        except AddressError as error:
            raise AddressError(
                f"{self.description} must have the same address in every process, but {error}"
            ) from None
