"""Ranges of device memory. A buffer and its views share one."""

from __future__ import annotations

import weakref
from typing import Any

from rawcuda.core.lifetime.address_map import AddressRange
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.source import MemorySource
from rawcuda.core.types.layout import Layout, Region, traits_of
from rawcuda.errors import AddressError
from rawcuda.raw.calls import explain_address

# No kernel parameter needs more alignment than this.
_MAX_ALIGNMENT = 256


class Contents:
    """What a higher layer knows about the data in an allocation, such as the layout of a tree."""

    label: str

    def whole(self, allocation: Allocation) -> Any:
        """Return the public object that stands for the whole allocation."""
        raise NotImplementedError

    def check_pointers(self, allocation: Allocation) -> None:
        """Raise ClosedError if the data on the device still points to a closed target."""
        raise NotImplementedError


class Allocation(Resource):
    """A range of device memory, laid out as `layout`, that comes from `source`."""

    __slots__ = ("address", "layout", "source", "type_key")

    noun = "buffer"
    read_only = False
    contents: Contents | None = None
    targets: dict[Allocation, int]  # type: ignore[assignment]

    def __init__(
        self, parent: Resource, address: int, layout: Layout, source: MemorySource, *, read_only: bool = False
    ) -> None:
        state, traits = parent.state, traits_of(layout)
        self.address, self.layout, self.source, self.read_only = address, layout, source, read_only
        self.type_key = type_key_for(state, address, layout.dtype, traits.is_addressable_by_pointer)
        entry = source.last_entry or AddressRange(
            address, traits.padded_nbytes, weakref.ref(self), source.is_owned
        )
        action = FreeAction(state, entry, source)
        super().__init__(
            parent,
            source.label or traits.label,
            action,
            order=source.order,
            needs=source.owner,
            nbytes=entry.nbytes,
        )
        if source.last_entry:
            entry.allocation = weakref.ref(self)
        else:
            state.addresses.add(entry)

    @property
    def label(self) -> str:
        return self.contents.label if self.contents else self.source.label or traits_of(self.layout).label

    @property
    def nbytes(self) -> int:
        """The size of the range, which includes the padding of pitched rows."""
        return traits_of(self.layout).padded_nbytes

    @property
    def region(self) -> Region:
        return Region(self.address, self.layout)

    def contains(self, address: int) -> bool:
        return self.address <= address < self.address + max(self.nbytes, 1)

    def detach(self) -> None:
        """Make the allocation outlive both the `Context` that made it and the last reference to it."""
        self.state.detached.add(self)
        if self.parent.children:
            self.parent.children.discard(weakref.ref(self))
        self.close_with(self.state)

    def review_targets(self) -> None:
        closed = [target for target in list(self.targets) if target.closed_reason]
        if closed and (contents := self.contents):
            contents.check_pointers(self)
        self.remove_targets(closed)

    def describe_pointers_to(self, target: Resource) -> list[str]:
        return [f"{self.label} at {self.address:#x}"]

    def on_close(self) -> None:
        if contents := self.contents:
            self.contents = _ClosedContents(contents.label)


class _ClosedContents(Contents):
    """Replaces the contents of a closed allocation, so that the buffers which they refer to can go."""

    def __init__(self, label: str) -> None:
        self.label = label


class FreeAction:
    """The release of an allocation.

    It must not refer to the allocation, which could then never be dropped.
    """

    __slots__ = ("entry", "source", "state")

    def __init__(self, state: ContextState, entry: AddressRange[Allocation], source: MemorySource) -> None:
        self.state, self.entry, self.source = state, entry, source

    def __call__(self) -> None:
        # The range leaves the map first, because the driver may give its address to another thread at once.
        self.state.addresses.discard(self.entry)
        self.source.release()


class _TypeKeys(dict[object, object]):
    """The type keys of one context. Each is a plain object, so that comparing two costs nothing."""

    def __init__(self, _state: ContextState) -> None:
        super().__init__()


def type_key_for(
    state: ContextState, address: int, dtype: object, is_addressable: bool, leads_to: object = None
) -> object:
    """Return an object that stands for everything that decides whether a live buffer fits a parameter.

    Buffers that agree in context, dtype, alignment and contiguity get the same one. Once a parameter has
    accepted a key, a launch needs only one test for each later buffer.
    """
    keys = state.part(_TypeKeys)
    facts = dtype, is_addressable, min(address & -address, _MAX_ALIGNMENT), leads_to
    return keys.get(facts) or keys.setdefault(facts, object())


def find_allocation(state: ContextState, address: int) -> Allocation:
    """Return the live allocation that contains an address. Raises AddressError if there is none."""
    found: Allocation | None = state.addresses.find(address)
    if found is None:
        raise AddressError(
            f"{address:#x} is in no live buffer of this context. Memory is freed with its last reference "
            f"or its Context, unless its address came from buffer.detach(). "
            f"{explain_address(state.cu, address)}"
        )
    return found
