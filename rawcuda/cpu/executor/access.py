"""Memory accesses. Every one is checked, for every thread."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor.wave import FRAME_END, FaultError, Wave
from rawcuda.cpu.memory import Lanes, Region, RegionTable, Store
from rawcuda.errors import counted

# Where shared and local memory appear among generic addresses. Each window is 2**32 bytes.
WINDOWS = {"shared": 0x2E00_0000_0000, "local": 0x2F00_0000_0000}

_SPANS_KEPT = 4


class Access(NamedTuple):
    space: str
    verb: str  # "read", "write" or "atomic update"
    size: int  # of one element
    count: int = 1  # type: ignore[assignment]

    @property
    def nbytes(self) -> int:
        return self.size * self.count


class Target(NamedTuple):
    """Where some of a wave's threads have their first element: `view[index]`."""

    view: Lanes
    index: Lanes
    pick: Lanes | None  # which threads, or None for all
    word_step: int  # in elements, from one 8-byte word to the next

    def element(self, number: int) -> Lanes:
        """The view in which `index` finds another element of a vector."""
        word, rest = divmod(number, 8 // self.view.itemsize)
        return self.view[word * self.word_step + rest :]


def load(wave: Wave, access: Access, base: Lanes, offset: int = 0) -> list[Lanes]:
    targets = locate(wave, access, base, offset)
    if targets[0].pick is None:
        return [targets[0].element(number).take(targets[0].index) for number in range(access.count)]
    elements = [np.empty(len(wave.lanes), f"u{access.size}") for _ in range(access.count)]
    for target in targets:
        for number, values in enumerate(elements):
            values[target.pick] = target.element(number).take(target.index)
    return elements


def store(wave: Wave, access: Access, base: Lanes, offset: int, elements: list[Lanes]) -> None:
    for target in locate(wave, access, base, offset):
        for number, values in enumerate(elements):
            values = values.view(target.view.dtype)
            if target.pick is not None and len(values) > 1:
                values = values.take(target.pick)
            # Of several threads that write to one place, the last wins.
            target.element(number)[target.index] = values[-len(target.index) :]


def locate(wave: Wave, access: Access, base: Lanes, offset: int) -> list[Target]:
    """Check each thread's access at `base + offset`, and find it."""
    if target := _in_one_region(wave, access, base, offset):
        return [target]
    addresses = wave.each((base + np.array(offset % 2**64, np.uint64).astype(base.dtype)).astype(np.uint64))
    spaces = {access.space: np.arange(len(addresses))}
    if access.space == "generic":
        inside = {name: addresses >> 32 == start >> 32 for name, start in WINDOWS.items()}
        inside["global"] = ~(inside["shared"] | inside["local"])
        spaces = {name: np.flatnonzero(chosen) for name, chosen in inside.items() if chosen.any()}
    targets: list[Target] = []
    for name, pick in spaces.items():
        window = WINDOWS.get(name, 0) if access.space == "generic" else 0
        find = _in_local if name == "local" else _in_any_regions
        targets += find(wave, access._replace(space=name), addresses[pick] - np.uint64(window), pick)
    return targets


class _Span(NamedTuple):
    base: Lanes  # held, so that its id stays its own
    low: int
    high: int
    low_bits: int
    indices: dict[object, Lanes]


def _in_one_region(wave: Wave, access: Access, base: Lanes, offset: int) -> Target | None:
    """The usual case. Unrolled code uses one base at many offsets, so what depends on it alone is kept."""
    span = wave.spans.get(id(base))
    if span is None:
        if len(wave.spans) == _SPANS_KEPT:
            del wave.spans[next(iter(wave.spans))]
        extremes = [base[0]] * 3 if len(base) == 1 else (base.min(), base.max(), np.bitwise_or.reduce(base))
        span = wave.spans[id(base)] = _Span(base, *map(int, extremes), {})  # type: ignore[call-arg, arg-type]
    space, size, nbytes = access.space, access.size, access.nbytes
    if (span.low_bits | offset) & (nbytes - 1):
        return None
    low, reach = span.low + offset, span.high - span.low + nbytes
    if space == "generic":
        space = next((name for name, start in WINDOWS.items() if low >> 32 == start >> 32), "global")
        low -= WINDOWS.get(space, 0)

    batch = wave.batch
    if space == "local":
        if low < 0 or low + reach > int(wave[FRAME_END].min()):
            return None
        return _local_target(wave, size, (base - base.dtype.type(span.low)).astype(np.int64) + low, None)
    region = (batch.launch.shared if space == "shared" else batch.launch.host.space).find(low, reach)
    if region is None or _objection(wave, access, region):
        return None
    index = span.indices.get((space, size))
    if index is None:
        distances = (base - base.dtype.type(span.low)).astype(np.int64)
        if space == "shared":
            distances = distances + wave.own(batch.shared_start)
        index = span.indices[space, size] = distances >> (size.bit_length() - 1)
    view = (region.store or batch.shared).views[size]
    return Target(view[(region.offset + low - region.start) // size :], index, None, 8 // size)


def _in_any_regions(wave: Wave, access: Access, addresses: Lanes, pick: Lanes) -> Iterator[Target]:
    batch = wave.batch
    table = batch.launch.shared if access.space == "shared" else batch.launch.host.space
    places, which = np.unique(table.places(addresses), return_inverse=True)
    regions = [table.spans[place] for place in places.tolist()]
    starts, sizes = (
        np.array(column, np.uint64)[which]
        for column in zip(*((r.start, r.nbytes) for r in regions), strict=True)
    )
    distances = addresses - starts
    wrong = (distances >= sizes) | (distances + access.nbytes > sizes) | (addresses % access.nbytes != 0)
    wrong |= np.array([bool(_objection(wave, access, region)) for region in regions])[which]
    if wrong.any():
        first = int(wrong.argmax())
        _refuse(wave, access, table, int(addresses[first]), int(pick[first]))

    bytes_in = distances.astype(np.int64) + np.array([region.offset for region in regions])[which]
    if access.space == "shared":
        bytes_in += batch.shared_start[wave.lanes[pick]]
    stores: dict[Store, int] = {}
    numbers = np.array([stores.setdefault(region.store or batch.shared, len(stores)) for region in regions])[
        which
    ]
    shares = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
    for backing, share in zip(stores, shares, strict=True):
        yield Target(
            backing.views[access.size], bytes_in[share] // access.size, pick[share], 8 // access.size
        )


def _in_local(wave: Wave, access: Access, addresses: Lanes, pick: Lanes) -> Iterator[Target]:
    ends = wave.each(wave[FRAME_END])[pick]
    outside = (addresses >= ends) | (addresses + access.nbytes > ends)
    if (wrong := outside | (addresses % access.nbytes != 0)).any():
        first = int(wrong.argmax())
        address, end = int(addresses[first]), int(ends[first])
        lane, memory = wave.lanes[pick[first]], f"the thread's local memory ({counted(end, 'byte')})"
        if not outside[first]:
            raise _misaligned(lane, access, address, f"is in {memory}")
        below = 2**64 - address if address >> 63 else 2**32 - address if address >> 31 == 1 else 0
        relation = (
            f"{counted(below, 'byte')} before the start"
            if below
            else f"{counted(max(address - end, 0), 'byte')} past the end"
        )
        raise FaultError(lane, f"{_subject(access, address)} is {relation} of {memory}")
    yield _local_target(wave, access.size, addresses.astype(np.int64), pick)


def _local_target(wave: Wave, size: int, addresses: Lanes, pick: Lanes | None) -> Target:
    lanes, per_word = wave.lanes if pick is None else wave.lanes[pick], 8 // size
    word_step = wave.batch.count * per_word
    index = (addresses >> 3) * word_step + (addresses & 7) // size + lanes * per_word
    return Target(wave.batch.local_store.views[size], index, pick, word_step)


def _objection(wave: Wave, access: Access, region: Region) -> str | None:
    host = wave.batch.launch.host
    if region.access is None and region.device not in host.reachable_devices:
        return f"which is on device {region.device}, and peer access is not enabled"
    return region.objection(host.device, writes=access.verb != "read")


def _refuse(wave: Wave, access: Access, table: RegionTable, address: int, place: int) -> NoReturn:
    lane, region = wave.lanes[place], table.find(address, access.nbytes)
    if region is None:
        raise FaultError(lane, f"{_subject(access, address)} {table.whereabouts(address, access.nbytes)}")
    if objection := _objection(wave, access, region):
        raise FaultError(lane, f"{_subject(access, address)} {table.position(address)}, {objection}")
    raise _misaligned(lane, access, address, table.position(address))


def _misaligned(lane: int, access: Access, address: int, position: str) -> FaultError:
    problem = f"{_subject(access, address)} is misaligned; it {position}"
    return FaultError(lane, problem, raw.CUDA_ERROR_MISALIGNED_ADDRESS)


def _subject(access: Access, address: int) -> str:
    space = "" if access.space == "global" else f"{access.space} address "
    return f"the {access.nbytes}-byte {access.verb} at {space}{address:#x}"
