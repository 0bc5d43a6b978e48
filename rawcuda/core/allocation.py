"""Ranges of device memory, and the ways to come by one: allocate, adopt, wrap, borrow and admit."""

from __future__ import annotations

import gc
import operator
import weakref
from collections.abc import Callable, Iterable
from ctypes import byref, c_size_t, c_uint64
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from rawcuda import raw
from rawcuda.core.collector import collect, reclaim
from rawcuda.core.layout import Layout, traits_of
from rawcuda.core.lifetime import Resource
from rawcuda.core.state import ContextState
from rawcuda.core.values import kind_of, unwrapped
from rawcuda.errors import AddressError, ArgumentError, OutOfMemoryError, counted

if TYPE_CHECKING:
    from rawcuda.core.buffer import Buffer
    from rawcuda.core.device import Device

_Made = TypeVar("_Made")


class Holder(Protocol):
    """Something on the device that stores pointers to allocations."""

    ticket: object

    def reissue_ticket(self) -> None: ...

    def names_for(self, target: Allocation) -> list[str]:
        """Its parts that pointed to the target at the last look."""


class Contents(Protocol):
    """A higher layer's knowledge of what an allocation holds."""

    def whole(self, memory: Allocation) -> Buffer:
        """The object that stands for all of it."""

    def check_pointers(self, memory: Allocation) -> None:
        """Raise ClosedError if it still points to a closed target."""


class Origin(Protocol):
    """Memory that was mapped, not allocated, and that may be some other process's too."""

    @property
    def description(self) -> str:
        """Such as "kept entry 'weights'"."""

    def release(self) -> None: ...

    def open_to(self, device: Device) -> None:
        """Peer access does not extend to it."""

    def reduce(self, buffer: Buffer) -> tuple[Any, ...]:
        """How a buffer in it is pickled."""


class Allocation(Resource):
    """A range of device memory. A buffer and its views share one.

    A launch holds its `ticket`: its lease, and the tickets of all that it points to. That is None while
    any of them is closed.
    """

    noun = "buffer"

    def __init__(
        self,
        parent: Resource,
        address: int,
        layout: Layout,
        *,
        owned: bool = False,
        needs: object = None,
        global_name: str = "",
        origin: Origin | None = None,
        read_only: bool = False,
        release: Callable[[], None] | None = None,
        host_address: int | None = None,
    ) -> None:
        self.address = address
        self.layout = layout
        self.is_global = bool(global_name)
        self.origin = origin
        self.read_only = read_only
        self.host_address = host_address  # if the host can use it too
        self.traits = traits_of(layout)
        self.nbytes = self.traits.span
        self.holders: set[weakref.ref[Holder]] = set()
        self.contents: Contents | None = None
        self.targets: tuple[Allocation, ...] = ()
        self.ticket: object = None
        state = parent.state
        super().__init__(
            parent,
            f"global {global_name!r}" if global_name else self.traits.label,
            partial(_free, state, address) if owned else origin.release if origin else release,
            needs=needs,
            waits=bool(owned or origin or release) or needs is not None,
            nbytes=self.nbytes,
        )
        if owned:
            state.registry.add_owned(address, self.nbytes, weakref.ref(self))
        else:
            state.registry.add_other(self)
        self.ticket = (self.lease,)
        if self.lease is None:  # its context was closed meanwhile
            self.ticket = None

    def add_holder(self, holder: Holder) -> None:
        self.holders.add(weakref.ref(holder, self.holders.discard))

    def point_to(self, targets: Iterable[Allocation]) -> None:
        """Keep some allocations alive, and none but those."""
        self.targets = tuple(set(targets))
        for target in self.targets:
            target.add_holder(self)
        self.reissue_ticket()

    def reissue_ticket(self) -> None:
        # Without a lock, which a close must not wait for. If one slips in, the loop goes round again.
        while (ticket := ticket_of(self.lease, self.targets)) != self.ticket:
            self.ticket = ticket
            for reference in self.holders.copy():
                # One that has lost its ticket already asks again at its next launch.
                if (holder := reference()) and holder.ticket:
                    holder.reissue_ticket()

    def names_for(self, target: Allocation) -> list[str]:
        return [f"{self.label} at {self.address:#x}"] if target in self.targets else []

    def ticket_or_refusal(self) -> object:
        """For a launch that found no ticket. Kernels may have cleared the pointers in question since."""
        while (ticket := self.ticket) is None:
            self.hold()
            if contents := self.contents:
                contents.check_pointers(self)
            living = [target for target in self.targets if not target.fate]
            for target in living:
                target.ticket_or_refusal()
            self.point_to(living)
        return ticket

    def open_to(self, peer: ContextState) -> None:
        """Let a context on another device reach it. That context is current."""
        if self.origin:
            self.origin.open_to(peer.device)
        else:
            already = [raw.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED]
            peer.cu._succeeds("cuCtxEnablePeerAccess", self.state.handle, 0, unless=already)

    def contains(self, address: int) -> bool:
        return self.address <= address < self.address + max(self.nbytes, 1)

    def detach(self) -> None:
        """Outlive both the `Context` that made this and the last reference to it."""
        self.state.detached.add(self)
        self.parent.children.discard(weakref.ref(self))
        self.close_with(self.state)

    def invalidate(self, fate: str = "") -> None:
        super().invalidate(fate)
        self.state.detached.discard(self)
        self.contents = None
        self.point_to(())


def ticket_of(lease: object, targets: Iterable[Allocation]) -> object:
    tickets = (lease, *(target.ticket for target in targets))
    return None if None in tickets else tickets


def allocate(context: Resource, layout: Layout, pitched: bool) -> Allocation:
    if pitched and len(layout.shape) < 2:
        raise ArgumentError(f"only a buffer with rows can be pitched, and {layout} has none")
    state, nbytes = context.state, checked_size(layout)
    with context.use() as cu:
        if pitched and nbytes:
            address, pitch, width = raw.CUdeviceptr(), c_size_t(), layout.row_bytes
            with_room(state, layout, partial(cu.cuMemAllocPitch, address, pitch, width, nbytes // width, 16))
            return Allocation(context, address.value, layout.with_pitch(pitch.value), owned=True)
        return own_block(context, reclaim(state, nbytes) or new_block(state, layout), layout)


def new_block(state: ContextState, layout: Layout) -> int:
    """The context is current."""
    # The driver refuses 0 bytes. With one, an empty buffer has an address like any other.
    with_room(state, layout, partial(state.cu.cuMemAlloc, address := raw.CUdeviceptr(), layout.nbytes or 1))
    return address.value


def own_block(context: Resource, address: int, layout: Layout) -> Allocation:
    memory = Allocation(context, address, layout, owned=True)
    memory._release.block = address
    return memory


def checked_size(layout: Layout) -> int:
    if (nbytes := layout.nbytes) >> 63:
        raise ArgumentError(f"{layout} needs more bytes than an address can count")
    return nbytes


def adopt(context: Resource, address: int, layout: Layout) -> Allocation:
    with context.use() as cu:
        whole = driver_range(cu, address)
        if whole.start != address:
            raise ArgumentError(
                f"{address:#x} is {counted(address - whole.start, 'byte')} into an allocation. "
                "Only a whole one can be adopted; wrap or borrow a part"
            )
        if context.state.registry.owns(address) or getattr(
            context.state.registry.find(address), "origin", None
        ):
            raise ArgumentError(f"rawcuda owns {address:#x} already; ctx.lookup gives its buffer")
        if layout.nbytes > len(whole):
            raise _overrun(address, layout, whole.stop)
        return Allocation(context, address, layout, owned=True)


def wrap(context: Resource, address: int, layout: Layout, owner: object) -> Allocation:
    """Memory that `owner` frees. With no owner, it is merely borrowed."""
    with context.use() as cu:
        # Memory that was mapped piece by piece is several ranges to the driver.
        end = driver_range(cu, address).stop if layout.nbytes else address
        while end < address + layout.nbytes:
            try:
                end = driver_range(cu, end).stop
            except AddressError:
                raise _overrun(address, layout, end) from None
        return Allocation(context, address, layout, needs=owner)


def admit(context: Resource, source: Allocation) -> Allocation:
    """Another context's memory, kept alive until this context's work on it is done."""
    theirs, ours = source.state, context.state
    if theirs.cu is not ours.cu:
        raise ArgumentError(f"{source.label} belongs to another driver")
    with context.use(source):
        theirs.verify(source)
        if theirs.device != ours.device:
            if not ours.device.can_access(theirs.device):
                raise ArgumentError(
                    f"{ours.device!r} has no peer access to {theirs.device!r}; copy through the host"
                )
            source.open_to(ours)
        alias = Allocation(
            context, source.address, source.layout, needs=(source, source.hold()), read_only=source.read_only
        )
    alias.point_to([source])
    alias.close_with(source)
    return alias


def exact_address(value: Any) -> int:
    """An address from an integer, or from a double that holds one exactly."""
    value = unwrapped(value)
    if isinstance(value, float):
        if not value.is_integer() or value > 2**53:
            raise ArgumentError(f"{value!r} is no address: a double holds only whole ones, up to 2**53")
        value = int(value)
    if isinstance(value, np.floating):
        raise ArgumentError(f"a {value.dtype} is too narrow for an address; keep it in an int or a double")
    if not isinstance(value, int | np.integer) or not 0 <= int(value) < 2**64:
        raise ArgumentError(f"an address is an integer from 0 to 2**64 - 1, got {kind_of(value)}")
    return operator.index(value)


def find(state: ContextState, address: int) -> Allocation:
    if found := state.registry.find(address):
        return found
    raise AddressError(
        f"{address:#x} is in no live buffer of this context. Memory goes with its last reference or its "
        f"Context, unless its address came from buffer.detach(). {state.cu._explain(address)}"
    )


def with_room(state: ContextState, layout: Layout, attempt: Callable[[], _Made]) -> _Made:
    """Try to allocate, and again once all garbage is freed."""
    state.refuse_in_capture("allocate")
    collect(state)
    try:
        return attempt()
    except OutOfMemoryError:
        gc.collect()
        collect(state, wait=True)
        for pool in list(state.pools):
            pool.trim()
        try:
            return attempt()
        except OutOfMemoryError:
            raise no_room(state, layout) from None


def no_room(state: ContextState, layout: Layout) -> OutOfMemoryError:
    state.cu.cuMemGetInfo(free := c_size_t(), total := c_size_t())
    return OutOfMemoryError(
        f"no room for {layout}: {counted(layout.nbytes, 'byte')} asked, {free.value:,} of "
        f"{total.value:,} free, {state.registry.owned_bytes:,} held by this context's buffers",
        raw.CUDA_ERROR_OUT_OF_MEMORY,
        "CUDA_ERROR_OUT_OF_MEMORY",
    )


def _free(state: ContextState, address: int) -> None:
    # In this order, since the driver may hand the address to another thread at once.
    state.registry.remove_owned(address)
    state.call(state.cu.cuMemFree, address)


def pointer_attribute(cu: raw.Api, code: int, address: int) -> int | None:
    """None if the driver does not know the address. It needs no current context."""
    failed = cu.unchecked.cuPointerGetAttribute(byref(value := c_uint64()), code, address)
    return None if failed else value.value


def memory_kind(cu: raw.Api, address: int) -> str | None:
    """Whether it is "device", "managed" or "pinned" memory. None if the driver does not know it."""
    if not (memory_type := pointer_attribute(cu, raw.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)):
        return None
    if pointer_attribute(cu, raw.CU_POINTER_ATTRIBUTE_IS_MANAGED, address):
        return "managed"
    return "pinned" if memory_type == raw.CU_MEMORYTYPE_HOST else "device"


def driver_range(cu: raw.Api, address: int) -> range:
    base, size = raw.CUdeviceptr(), c_size_t()
    unknown = raw.CUDA_ERROR_NOT_FOUND, raw.CUDA_ERROR_INVALID_VALUE
    if not cu._succeeds("cuMemGetAddressRange", base, size, address, unless=unknown):
        raise AddressError(f"the driver knows no device memory at {address:#x}. {cu._explain(address)}")
    return range(base.value, base.value + size.value)


def _overrun(address: int, layout: Layout, end: int) -> ArgumentError:
    return ArgumentError(
        f"{layout} is {counted(layout.nbytes, 'byte')}, "
        f"but the memory at {address:#x} ends after {end - address:,}"
    )
