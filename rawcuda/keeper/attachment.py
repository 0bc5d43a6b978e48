"""An entry, mapped into this process."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rawcuda import raw
from rawcuda.core import virtual
from rawcuda.core.buffer import Buffer
from rawcuda.core.collector import collect
from rawcuda.core.device import Device
from rawcuda.core.state import ContextState
from rawcuda.errors import AddressError, ArgumentError
from rawcuda.keeper.connection import Connection
from rawcuda.keeper.keeperd.wire import Message


@dataclass
class _Shared:
    mapping: virtual.Mapping
    users: int = 0


# An address can be mapped once in a process, so all attachments of a generation share that mapping.
_mapped: dict[tuple[raw.Api, int], _Shared] = {}
_lock = threading.RLock()


class Attachment:
    """One hold on an entry. It is the `Origin` of one allocation."""

    def __init__(
        self,
        connection: Connection,
        hold: int,
        entry: Message,
        state: ContextState,
        get_handle: Callable[[], int],
        read_only: bool,
    ) -> None:
        """`get_handle` gives the physical memory, and is called only if that is not mapped yet."""
        self.connection, self.entry = connection, entry
        self.description = f"kept entry {entry['name']!r}"
        self._hold, self._key = hold, (state.cu, entry["generation"])
        if self._is_mapped_otherwise(read_only):
            gc.collect()
            collect(state, wait=True)
        with _lock:
            if self._is_mapped_otherwise(read_only):
                raise ArgumentError(
                    f"{self.description} is {'writable' if read_only else 'read-only'} in this process, and "
                    "its one address cannot be both; close what was got before"
                )
            if self._key not in _mapped:
                _mapped[self._key] = _Shared(self._map(state.device, get_handle(), read_only))
            self._shared = _mapped[self._key]
            self._shared.users += 1

    def release(self) -> None:
        with _lock:
            self._shared.users -= 1
            if not self._shared.users:
                del _mapped[self._key]
                self._shared.mapping.close()
        self.connection.release(self._hold)

    def open_to(self, device: Device) -> None:
        self._shared.mapping.open_to(device)

    def reduce(self, buffer: Buffer) -> tuple[Any, ...]:
        from rawcuda.keeper.pickling import reduce

        return reduce(self, buffer)

    def _is_mapped_otherwise(self, read_only: bool) -> bool:
        shared = _mapped.get(self._key)
        return shared is not None and shared.mapping.read_only != read_only

    def _map(self, device: Device, handle: int, read_only: bool) -> virtual.Mapping:
        with virtual.released(device, handle):
            try:
                sizes = self.entry["mapped_bytes"], self.entry["reserved_bytes"]
                return virtual.Mapping(device, handle, *sizes, at=self.entry["address"], read_only=read_only)
            except AddressError as error:
                raise AddressError(
                    f"{self.description} must have the same address in every process, but {error}"
                ) from None
