"""Where memory comes from. Each kind of memory is one subclass of `MemorySource`."""

from __future__ import annotations

from typing import Any

from rawcuda import raw
from rawcuda.core.lifetime.address_map import AddressRange
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.lease import ReleaseOrder
from rawcuda.raw.calls import succeeds


class MemorySource:
    """Says what kind of memory an `Allocation` is in, and how to release and share it."""

    __slots__ = ()

    kind: str  # This is an adjective for messages, such as "pooled".
    label = ""  # If this is set, messages use it in place of "a buffer".
    description = ""  # This names memory that has an identity of its own, such as "kept entry 'weights'".
    order = ReleaseOrder.AFTER_ALL_WORK
    is_owned = False  # rawcuda frees it, and no other owned memory overlaps it.
    is_part_of_parent = False  # It is freed only with its parent, as a global is with its module.
    supports_ipc = False
    # If the memory was taken over from a dropped allocation of the same size, this is that one's entry in the
    # address map. The next allocation takes the entry over too.
    last_entry: AddressRange[Any] | None = None
    owner: object = None  # This is someone else's object, which must stay alive until the release.
    host_address: int | None = None  # This is where its first byte is on the host, if the host can use it.

    def release(self) -> None:
        """Give the memory back. This is called once, when nothing can be using the memory any more."""

    def expose(self) -> None:
        """Note that other code has learned the address, and may use it on streams that are not tracked."""

    def grant_access(self, home: ContextState, peer: ContextState) -> None:
        """Let a context on another device reach the memory. That context is current."""
        already = [raw.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED]
        succeeds(peer.cu, "cuCtxEnablePeerAccess", home.handle, 0, unless=already)

    def reduce(self, buffer: Any) -> tuple[Any, ...] | None:
        """Return how a buffer in this memory is pickled, or None if it cannot be."""
        return None


class ExternalMemory(MemorySource):
    """Memory that other code frees.

    Its owner, if it has one, stays alive until rawcuda's work on it is done.
    """

    kind = "borrowed"
    order = ReleaseOrder.IN_BACKGROUND

    def __init__(self, owner: object, host_address: int | None = None) -> None:
        self.owner, self.host_address = owner, host_address
        self.supports_ipc = host_address is None
        if host_address is not None:
            self.kind = "managed or pinned"

    def release(self) -> None:
        self.owner = None
