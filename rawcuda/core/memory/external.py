"""Takes in memory that was allocated elsewhere: by raw calls, by another library, or in another context."""

from __future__ import annotations

from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.memory.device_memory import DeviceMemory
from rawcuda.core.memory.pointer_queries import driver_range
from rawcuda.core.memory.source import ExternalMemory
from rawcuda.core.types.layout import Layout
from rawcuda.errors import AddressError, ArgumentError
from rawcuda.text import counted


def adopt(context: Resource, address: int, layout: Layout) -> Allocation:
    """Take ownership of a whole allocation from cuMemAlloc or cudaMalloc."""
    state = context.state
    with context.activated() as cu:
        whole = driver_range(cu, address)
        if whole.start != address:
            raise ArgumentError(
                f"{address:#x} is {counted(address - whole.start, 'byte')} into an allocation. "
                "Only a whole one can be adopted; wrap or borrow a part"
            )
        known = state.addresses.find(address)
        if state.addresses.owns(address) or (known and not isinstance(known.source, ExternalMemory)):
            raise ArgumentError(f"rawcuda owns {address:#x} already; ctx.lookup gives its buffer")
        if layout.nbytes > len(whole):
            raise _overrun_error(address, layout, whole.stop)
        return Allocation(context, address, layout, DeviceMemory(state, address))


def wrap(context: Resource, address: int, layout: Layout, owner: object) -> Allocation:
    """Use memory that `owner` frees. If `owner` is None, the caller keeps the memory alive."""
    with context.activated() as cu:
        # To the driver, memory that was mapped piece by piece is several allocations.
        end = driver_range(cu, address).stop if layout.nbytes else address
        while end < address + layout.nbytes:
            try:
                end = driver_range(cu, end).stop
            except AddressError:
                raise _overrun_error(address, layout, end) from None
        return Allocation(context, address, layout, ExternalMemory(owner))


def admit(context: Resource, original: Allocation) -> Allocation:
    """Use another context's memory, and keep it alive until this context's work on it is done."""
    theirs, ours = original.state, context.state
    if theirs.cu is not ours.cu:
        raise ArgumentError(f"{original.label} belongs to another driver")
    with context.activated(original):
        theirs.require_alive(original)
        if theirs.device != ours.device:
            if not ours.device.can_access(theirs.device):
                raise ArgumentError(
                    f"{ours.device!r} has no peer access to {theirs.device!r}; copy through the host"
                )
            original.source.grant_access(theirs, ours)
        original.source.expose()
        source = ExternalMemory((original, original.acquire_lease()))
        alias = Allocation(context, original.address, original.layout, source, read_only=original.read_only)
    alias.add_targets([original])
    alias.close_with(original)
    return alias


def _overrun_error(address: int, layout: Layout, end: int) -> ArgumentError:
    return ArgumentError(
        f"{layout} is {counted(layout.nbytes, 'byte')}, but the memory at {address:#x} "
        f"ends after {end - address:,}"
    )
