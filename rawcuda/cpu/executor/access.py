"""Performs the memory accesses of kernels. Every access of every thread is checked, in `locate`.

Instructions reach memory only through `load`, `store` and `update`, so that debug mode's checks see it all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import clusters
from rawcuda.cpu.executor.batch import AsyncCopy
from rawcuda.cpu.executor.clusters import FIRST_REMOTE_ADDRESS
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.registers import FRAME_END
from rawcuda.cpu.executor.scope import Pointer
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes, Region, RegionTable, Store
from rawcuda.text import counted

# Shared and local memory appear at these generic addresses. Each window is 2**32 bytes long.
WINDOWS = {"shared": 0x2E00_0000_0000, "local": 0x2F00_0000_0000}

_MAX_CACHED_BASES = 4


class Access(NamedTuple):
    """Everything about a memory access but its addresses and values.

    The executor runs one instruction at a time, so `order` and `scope` never change what an access reads.
    """

    space: str  # It is "global", "shared", "local" or "generic".
    verb: str  # It is "read", "write" or "atomic update", and appears in reports.
    element_bytes: int
    vector_length: int = 1
    # The others are "volatile", "relaxed", "acquire", "release", "acq_rel" and "mbarrier". The access of a
    # copy to shared memory is "async" or "bulk", and is in flight until a thread waits for it.
    order: str = "weak"
    scope: str | None = None  # It is "cta", "cluster", "gpu" or "sys", unless the access is weak or volatile.
    pointer: Pointer | None = None  # The addresses are offsets from this.

    @property
    def nbytes(self) -> int:
        return self.element_bytes * self.vector_length

    @property
    def is_async(self) -> bool:
        return self.order in ("async", "bulk")


class Target(NamedTuple):
    """The host memory that some threads access. Their first elements are `view[index]`."""

    view: Lanes
    index: Lanes
    positions: Lanes | None  # These are the threads' positions in `ActiveThreads.lanes`, or None for all.
    word_stride: int  # This many elements of `view` lie between one 8-byte word of a thread and its next.
    store: Store
    start: int = 0  # `view` begins at this element of the store.

    def element(self, number: int) -> Lanes:
        """Return the view in which `index` finds element `number` of a vector."""
        if not number:
            return self.view
        word, rest = divmod(number, 8 // self.view.itemsize)
        return self.view[word * self.word_stride + rest :]

    def where(self, chosen: Lanes) -> Target:
        """Return the part that belongs to some threads. `chosen` has a flag for each active thread."""
        positions = np.arange(len(chosen)) if self.positions is None else self.positions
        is_kept = chosen[positions]
        index = np.broadcast_to(self.index, len(positions))[is_kept]
        return self._replace(index=index, positions=positions[is_kept])

    def in_store(self, other: Store) -> Target:
        """Return the same places in another store of the same size."""
        return self._replace(view=other.views[self.view.itemsize][self.start :], store=other)


class Update(NamedTuple):
    """What an atomic instruction did. For a vector, this describes the first element."""

    name: str  # This is the operation, such as "add" or "cas".
    operands: list[Lanes]
    old: Lanes
    swapped: Lanes | None = None  # For a `cas`, this says which threads have changed the value.


def load(threads: ActiveThreads, access: Access, base: Lanes, offset: int = 0) -> list[Lanes]:
    """Read from `base + offset`. Return an array of unsigned integers for each element of the vector."""
    if checker := threads.batch.checker:
        elements: list[Lanes] = checker.load(threads, access, base, offset)
        return elements
    return read(threads, access, locate(threads, access, base, offset))


def store(threads: ActiveThreads, access: Access, base: Lanes, offset: int, elements: list[Lanes]) -> None:
    """Write to `base + offset`. If several threads write to one address, the last thread's value stays."""
    if checker := threads.batch.checker:
        checker.store(threads, access, base, offset, elements)
    else:
        write(threads, access, locate(threads, access, base, offset), elements)


def update(
    threads: ActiveThreads,
    access: Access,
    base: Lanes,
    offset: int,
    apply: Callable[[ActiveThreads, list[Target]], Update],
) -> None:
    """Run an atomic instruction. `apply` changes the memory, and writes the old values to registers."""
    if checker := threads.batch.checker:
        checker.update(threads, access, base, offset, apply)
    else:
        apply(threads, locate(threads, access, base, offset))


def gather(threads: ActiveThreads, access: Access, targets: list[Target]) -> list[Lanes]:
    """Return the values that are at some targets now. A thread that is in none of them gets zero."""
    if targets and targets[0].positions is None:
        return [targets[0].element(number).take(targets[0].index) for number in range(access.vector_length)]
    elements = [np.zeros(len(threads.lanes), f"u{access.element_bytes}") for _ in range(access.vector_length)]
    for target in targets:
        for number, values in enumerate(elements):
            values[target.positions] = target.element(number).take(target.index)
    return elements


def read(threads: ActiveThreads, access: Access, targets: list[Target]) -> list[Lanes]:
    """Do what `gather` does. An asynchronous read gets its values at once too, but counts as in flight."""
    elements = gather(threads, access, targets)
    if access.is_async:
        _start_copy(threads, access, targets, elements)
    return elements


def write(threads: ActiveThreads, access: Access, targets: list[Target], elements: list[Lanes]) -> None:
    """Put values at some targets: at once or, if the access is asynchronous, when it is waited for."""
    if access.is_async:
        _start_copy(threads, access, targets, elements)
    else:
        scatter(targets, elements)


def _start_copy(threads: ActiveThreads, access: Access, targets: list[Target], elements: list[Lanes]) -> None:
    batch, words, is_bulk = threads.batch, np.transpose(elements), access.order == "bulk"
    for target in targets:
        positions = slice(None) if target.positions is None else target.positions
        lanes = threads.lanes[positions]
        _require_shared(threads, access, target)
        group, is_in_flight = batch.groups_committed[int(is_bulk), lanes], np.ones(len(lanes), bool)
        piece = lanes, group, target.index + target.start, words[positions], is_in_flight
        batch.async_copies.append(AsyncCopy(access.verb, is_bulk, *piece))


def index_in_shared(threads: ActiveThreads, access: Access, base: Lanes, offset: int) -> Lanes:
    """Return where each thread's address is, as an index of elements in `Batch.shared`."""
    indices = np.empty(len(threads.lanes), np.int64)
    for target in locate(threads, access, base, offset):
        _require_shared(threads, access, target)
        indices[slice(None) if target.positions is None else target.positions] = target.index + target.start
    return indices


def _require_shared(threads: ActiveThreads, access: Access, target: Target) -> None:
    if target.store is not threads.batch.shared:
        lane = threads.lanes[0 if target.positions is None else target.positions[0]]
        raise FaultError(
            lane, f"the address of its {access.nbytes}-byte {access.verb} must be in shared memory"
        )


def scatter(targets: list[Target], elements: list[Lanes]) -> None:
    """Put values at some targets now."""
    for target in targets:
        for number, values in enumerate(elements):
            values = values.view(target.view.dtype)
            if target.positions is not None and len(values) > 1:
                values = values.take(target.positions)
            target.element(number)[target.index] = values[-len(target.index) :]


def locate(threads: ActiveThreads, access: Access, base: Lanes, offset: int) -> list[Target]:
    """Find the host memory at each thread's `base + offset`. Raises FaultError for an illegal access."""
    if target := _locate_in_one_region(threads, access, base, offset):
        return [target]
    addresses = threads.broadcast(add_offset(base, offset).astype(np.uint64))
    spaces = {access.space: np.arange(len(addresses))}
    if access.space == "generic":
        inside = in_windows(addresses)
        inside["global"] = ~(inside["shared"] | inside["local"])
        spaces = {space: np.flatnonzero(chosen) for space, chosen in inside.items() if chosen.any()}
    targets: list[Target] = []
    for space, positions in spaces.items():
        window = np.uint64(WINDOWS.get(space, 0) if access.space == "generic" else 0)
        find = _locate_in_local_memory if space == "local" else _locate_in_regions
        targets += find(threads, access._replace(space=space), addresses[positions] - window, positions)
    return targets


def add_offset(base: Lanes, offset: int) -> Lanes:
    """Add an offset to addresses, wrapping around at the width of their register."""
    return base + np.array(offset % 2**64, np.uint64).astype(base.dtype) if offset else base


def in_windows(addresses: Lanes) -> dict[str, Lanes]:
    """Return, for "shared" and for "local", which generic addresses lie in that state space."""
    return {space: addresses >> 32 == start >> 32 for space, start in WINDOWS.items()}


class BaseSummary(NamedTuple):
    """What is known about an array of base addresses, whatever offset is added to it."""

    base: Lanes  # The cache's key is this array's id, so the array must stay alive.
    lowest: int
    highest: int
    set_bits: int  # This is the bitwise OR of all the addresses, which shows if any is misaligned.
    indices: dict[tuple[str, int], Lanes]  # This caches `Target.index`, by state space and element size.


def summarise(threads: ActiveThreads, base: Lanes) -> BaseSummary:
    """Summarise base addresses and cache the result, since unrolled code uses one base at many offsets."""
    cache: dict[int, BaseSummary] = threads.address_cache
    if summary := cache.get(id(base)):
        return summary
    if len(cache) == _MAX_CACHED_BASES:
        del cache[next(iter(cache))]
    if len(base) == 1:
        lowest = highest = set_bits = int(base[0])
    else:
        lowest, highest, set_bits = int(base.min()), int(base.max()), int(np.bitwise_or.reduce(base))
    summary = cache[id(base)] = BaseSummary(base, lowest, highest, set_bits, {})
    return summary


def _locate_in_one_region(threads: ActiveThreads, access: Access, base: Lanes, offset: int) -> Target | None:
    """Handle the usual case quickly, in which all accesses are legal and in one region. Else return None."""
    summary = threads.address_cache.get(id(base)) or summarise(threads, base)
    space, size, nbytes = access.space, access.element_bytes, access.nbytes
    if (summary.set_bits | offset) & (nbytes - 1):
        return None
    start, length = summary.lowest + offset, summary.highest - summary.lowest + nbytes
    if space == "generic":
        space = next((name for name, window in WINDOWS.items() if start >> 32 == window >> 32), "global")
        start -= WINDOWS.get(space, 0)

    batch = threads.batch
    if space == "local":
        if start < 0 or start + length > int(threads[FRAME_END].min()):
            return None
        addresses = (base - base.dtype.type(summary.lowest)).astype(np.int64) + start
        return _local_target(threads, size, addresses, None)
    if space == "shared" and batch.launch.cluster_size > 1 and start >= FIRST_REMOTE_ADDRESS:
        return None
    region = _regions_of(threads, space).find(start, length)
    if region is None or _why_forbidden(threads, access, region):
        return None
    index = summary.indices.get((space, size))
    if index is None:
        distances = (base - base.dtype.type(summary.lowest)).astype(np.int64)
        if space == "shared":
            distances = distances + threads.select(batch.shared_start)
        index = summary.indices[space, size] = distances >> (size.bit_length() - 1)
    backing, first = region.store or batch.shared, (region.offset + start - region.start) // size
    return Target(backing.views[size][first:], index, None, 8 // size, backing, first)


def _locate_in_regions(
    threads: ActiveThreads, access: Access, addresses: Lanes, positions: Lanes
) -> Iterator[Target]:
    """Check global or shared addresses one by one, and yield a target for each store that they fall in."""
    batch, table, size = threads.batch, _regions_of(threads, access.space), access.element_bytes
    table_indices, region_of = np.unique(table.indices_of(addresses), return_inverse=True)
    regions = [table.spans[index] for index in table_indices.tolist()]
    starts = np.array([region.start for region in regions], np.uint64)[region_of]
    sizes = np.array([region.nbytes for region in regions], np.uint64)[region_of]
    distances = addresses - starts
    is_illegal = (distances >= sizes) | (distances + access.nbytes > sizes) | (addresses % access.nbytes != 0)
    is_illegal |= np.array([bool(_why_forbidden(threads, access, region)) for region in regions])[region_of]
    if is_illegal.any():
        first = int(is_illegal.argmax())
        _raise_fault(threads, access, int(addresses[first]), threads.lanes[positions[first]])

    store_offsets = distances.astype(np.int64) + np.array([region.offset for region in regions])[region_of]
    if access.space == "shared":
        store_offsets += _shared_starts(threads, access, addresses, threads.lanes[positions])
    stores: dict[Store, int] = {}
    store_numbers = [stores.setdefault(region.store or batch.shared, len(stores)) for region in regions]
    store_of = np.array(store_numbers)[region_of]
    groups = np.split(np.argsort(store_of, kind="stable"), np.cumsum(np.bincount(store_of))[:-1])
    for backing, group in zip(stores, groups, strict=True):
        yield Target(backing.views[size], store_offsets[group] // size, positions[group], 8 // size, backing)


def _shared_starts(threads: ActiveThreads, access: Access, addresses: Lanes, lanes: Lanes) -> Lanes:
    """Return the offset in `Batch.shared` of the memory of the block that each legal address belongs to."""
    batch = threads.batch
    if batch.launch.cluster_size == 1:
        return batch.shared_start[lanes]
    owners = clusters.owner_of(batch, lanes, addresses)
    has_exited = np.bincount(batch.block_of, batch.alive)[owners] == 0
    if has_exited.any():
        first = int(has_exited.argmax())
        address = int(addresses[first])
        position = batch.launch.shared_variables.describe_address(address)
        problem = f"{describe(access, address)} {position}, and that block has exited"
        raise FaultError(lanes[first], problem, raw.CUDA_ERROR_LAUNCH_FAILED, "freed")
    return owners * batch.launch.shared_bytes


def _locate_in_local_memory(
    threads: ActiveThreads, access: Access, addresses: Lanes, positions: Lanes
) -> Iterator[Target]:
    ends = threads.broadcast(threads[FRAME_END])[positions]
    is_outside = (addresses >= ends) | (addresses + access.nbytes > ends)
    if (is_illegal := is_outside | (addresses % access.nbytes != 0)).any():
        first = int(is_illegal.argmax())
        address, end = int(addresses[first]), int(ends[first])
        lane, memory = threads.lanes[positions[first]], f"the thread's local memory ({counted(end, 'byte')})"
        if not is_outside[first]:
            raise _misaligned_error(lane, access, address, f"is in {memory}")
        # A negative address has wrapped around, at either 64 or 32 bits.
        if below := 2**64 - address if address >> 63 else 2**32 - address if address >> 31 == 1 else 0:
            relation = f"{counted(below, 'byte')} before the start"
        else:
            relation = f"{counted(max(address - end, 0), 'byte')} past the end"
        raise FaultError(lane, f"{describe(access, address)} is {relation} of {memory}", kind="out_of_bounds")
    yield _local_target(threads, access.element_bytes, addresses.astype(np.int64), positions)


def _local_target(threads: ActiveThreads, size: int, addresses: Lanes, positions: Lanes | None) -> Target:
    """Map local addresses onto the interleaved layout that `Batch.grow_local_memory` describes."""
    lanes, per_word = threads.lanes if positions is None else threads.lanes[positions], 8 // size
    word_stride = threads.batch.thread_count * per_word
    index = (addresses >> 3) * word_stride + (addresses & 7) // size + lanes * per_word
    return Target(threads.batch.local.views[size], index, positions, word_stride, threads.batch.local)


def _regions_of(threads: ActiveThreads, space: str) -> RegionTable:
    launch = threads.batch.launch
    return launch.shared_variables if space == "shared" else launch.context.space


def _why_forbidden(threads: ActiveThreads, access: Access, region: Region) -> str | None:
    """Return a clause that says why the kernel may not access a region, or None if it may."""
    context = threads.batch.launch.context
    if region.access is None and region.device not in context.reachable_devices:
        return f"which is on device {region.device}, and peer access is not enabled"
    return region.why_forbidden(context.device, writes=access.verb != "read")


def _raise_fault(threads: ActiveThreads, access: Access, address: int, lane: int) -> NoReturn:
    table = _regions_of(threads, access.space)
    region = table.find(address, access.nbytes)
    rank, plain = divmod(address - FIRST_REMOTE_ADDRESS, FIRST_REMOTE_ADDRESS)
    if access.space == "shared" and threads.batch.launch.cluster_size <= rank < 32 and table.find(plain):
        size = counted(threads.batch.launch.cluster_size, "block")
        problem = (
            f"{describe(access, address)} is in the block of rank {rank}, and its cluster has only {size}"
        )
        raise FaultError(lane, problem, kind="out_of_bounds")
    if region is None:
        problem = f"{describe(access, address)} {table.describe_miss(address, access.nbytes)}"
        raise FaultError(lane, problem, kind="freed" if table.find_freed(address) else "out_of_bounds")
    if reason := _why_forbidden(threads, access, region):
        problem = f"{describe(access, address)} {table.describe_address(address)}, {reason}"
        may_read = not _why_forbidden(threads, access._replace(verb="read"), region)
        raise FaultError(lane, problem, kind="read_only" if may_read else "other")
    raise _misaligned_error(lane, access, address, table.describe_address(address))


def _misaligned_error(lane: int, access: Access, address: int, position: str) -> FaultError:
    problem = f"{describe(access, address)} is misaligned; it {position}"
    return FaultError(lane, problem, raw.CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned")


def describe(access: Access, address: int) -> str:
    """Return a phrase such as "the 4-byte read at shared address 0x180000"."""
    space = "" if access.space == "global" else f"{access.space} address "
    return f"the {access.nbytes}-byte {access.verb} at {space}{address:#x}"
