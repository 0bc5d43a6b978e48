"""Memory that grows and shrinks in place."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.lifetime.address_map import AddressRange
from rawcuda.core.lifetime.closeable import Closeable
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.lease import Lease
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import Allocation, Contents
from rawcuda.core.memory.device_memory import retry_after_oom
from rawcuda.core.memory.growing_range import GrowingRange
from rawcuda.core.memory.source import MemorySource
from rawcuda.core.types.conversion import pointer_advice
from rawcuda.core.types.layout import Layout, checked_size
from rawcuda.core.types.numbers import as_integer
from rawcuda.errors import ArgumentError, CudaError, OutOfMemoryError, reworded
from rawcuda.text import counted, describe


class _ReservedMemory(MemorySource):
    """The addresses of a reservation, with whatever is mapped at them."""

    kind = "reserved"

    def __init__(
        self, state: ContextState, nbytes: int, find_longer: Callable[[], Allocation | None]
    ) -> None:
        self.memory = GrowingRange(state, nbytes)
        # One entry of the address map stands for all the buffers that reach beyond the present rows.
        self.entry = AddressRange(self.memory.address, nbytes, find_longer, is_owned=False)
        self._addresses = state.addresses

    def release(self) -> None:
        self._addresses.discard(self.entry)
        self.memory.close()

    def grant_access(self, home: ContextState, peer: ContextState) -> None:
        self.memory.grant_access(peer.device)


class _PresentRows(Contents):
    """Makes `ctx.lookup` give a buffer of the present rows, and not the reservation itself."""

    def __init__(self, largest: Layout) -> None:
        self.label = f"a reservation for {largest}"

    def whole(self, allocation: Allocation) -> Buffer:
        assert isinstance(allocation, _Reserved)
        with allocation.source.memory.lock:
            return Buffer(allocation.resize(allocation.layout))


class _Reserved(Allocation):
    """A reservation's resource. Its layout is that of the present rows."""

    noun = "reservation"
    source: _ReservedMemory
    # This keeps the present rows mapped, even if the user closes or drops every buffer.
    _claim: Lease | None = None
    # This is the last answer of `_longer_rows`, and the layout that it was found for.
    longest: tuple[Layout, weakref.ref[_Rows]] | None = None

    def __init__(self, context: Resource, largest: Layout) -> None:
        source = _ReservedMemory(context.state, largest.nbytes, partial(_longer_rows, weakref.ref(self)))
        super().__init__(context, source.memory.address, largest, source)
        self.layout, self.contents = largest._replace(shape=(0, *largest.shape[1:])), _PresentRows(largest)
        self.state.addresses.add(source.entry)  # It comes second, so a search prefers the present rows.

    def resize(self, layout: Layout) -> _Rows:
        memory = self.source.memory
        with memory.lock:
            claim = memory.resize(layout.shape[0] * layout.strides[0], self.acquire_lease())
            self._claim, self.layout = claim, layout
            if self.closed_reason:  # Another thread has closed it meanwhile.
                self._claim = None
            return _Rows(self, layout, claim)

    def on_close(self) -> None:
        super().on_close()
        self._claim = None


class _Rows(Allocation):
    """The first rows of a reservation. It needs no `Release`, because its lease is that of their mappings."""

    __slots__ = ()

    def __init__(self, whole: _Reserved, layout: Layout, claim: Lease) -> None:
        self.parent, self.state, self.source = whole, whole.state, whole.source
        self.address, self.layout, self.type_key = whole.address, layout, whole.type_key
        self.lease = self.keepalive = claim
        if locate := self.state.capabilities.caller_location:
            self.made_at = locate()
        self.close_with(whole)

    def detach(self) -> None:
        raise ArgumentError(
            f"{self.label} belongs to a reservation, so it cannot be detached; keep that instead"
        )


def _longer_rows(reference: weakref.ref[_Reserved]) -> _Rows | None:
    """Return the longest open buffer of a reservation, if the reservation has since shrunk below it."""
    if (whole := reference()) is None:
        return None
    layout, known = whole.layout, whole.longest
    # Only a resize can make a longer buffer, and each resize has a new layout object.
    if known and known[0] is layout and (longest := known[1]()) and not longest.closed_reason:
        return longest
    given = (rows for rows in whole.dependents() if isinstance(rows, _Rows) and not rows.closed_reason)
    longer = (rows for rows in given if rows.layout.shape > layout.shape)
    if longest := max(longer, key=lambda rows: rows.layout.shape, default=None):
        whole.longest = layout, weakref.ref(longest)
    return longest


class Reservation(Closeable[_Reserved]):
    """Addresses for an array that can grow and shrink along its first axis without moving.

    `ctx.reserve` makes one. Closing it closes all the buffers that it gave.
    """

    __slots__ = ("_largest",)

    def __init__(self, context: Resource, largest: Layout) -> None:
        if not largest.shape:
            raise ArgumentError("a reservation grows along its first axis, so its shape needs at least one")
        self._largest, size = largest, counted(checked_size(largest), "byte")
        with context.activated():
            context.state.refuse_in_capture("reserve addresses")
            collect(context.state, frees=False)
            try:
                self._resource = _Reserved(context, largest)
            except CudaError as error:
                raise reworded(error, f"cannot reserve addresses for {largest}, of {size}: {error}") from None

    @property
    def max_shape(self) -> tuple[int, ...]:
        """The shape of the largest buffer that `resize` can give."""
        return self._largest.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._largest.dtype

    @property
    def rows(self) -> int:
        """The number of rows that `resize` last gave, or 0 at first."""
        return self._resource.layout.shape[0]

    @property
    def mapped_bytes(self) -> int:
        """The device memory that this takes now, including what older buffers or queued work hold back."""
        return self._resource.source.memory.mapped_bytes

    def resize(self, rows: int) -> Buffer:
        """Return a buffer of the first `rows` rows, after mapping or unmapping memory to fit.

        Rows that are kept keep their content, and that of new rows is undefined. Earlier buffers stay valid.
        Growing does not wait for the device unless memory has run out. If it fails, nothing changes.
        """
        whole, layout = self._resource, self._layout_of(rows)
        state, is_shrinking = whole.state, layout.shape < whole.layout.shape
        state.refuse_in_capture("resize a reservation")
        state.require_alive(whole)
        try:
            allocation = whole.resize(layout)
        except OutOfMemoryError:
            missing = layout.shape[0] - self.mapped_bytes // layout.strides[0]
            with whole.activated():
                allocation = retry_after_oom(state, self._layout_of(missing), partial(whole.resize, layout))
        if is_shrinking and state.garbage:
            collect(state)
        return Buffer(allocation)

    def _layout_of(self, rows: int) -> Layout:
        shape, strides, dtype, order, _ = largest = self._largest
        if (count := as_integer(rows)) is None:
            raise ArgumentError(f"resize takes a number of rows, got {describe(rows)}")
        if not 0 <= count <= shape[0]:
            raise ArgumentError(
                f"a reservation for {largest} has 0 to {shape[0]:,} rows, got {describe(count)}"
            )
        return Layout((count, *shape[1:]), strides, dtype, order)

    def _summary(self) -> str:
        return f"of {counted(self.rows, 'row')} of {self._largest} at {self._resource.address:#x}"


@pointer_advice.register
def _advice_for_reservation(_value: Reservation) -> str:
    return "pass the buffer that its resize() gives"
