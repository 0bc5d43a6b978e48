"""Loads, stores, address spaces and asynchronous copies."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import WINDOWS, Access
from rawcuda.cpu.executor.code import InvalidError, UnsupportedError
from rawcuda.cpu.executor.site import Site, lowers
from rawcuda.cpu.executor.types import BITS, DTYPES, FLOATS, HALVES, INTEGERS
from rawcuda.cpu.executor.wave import Register, Step, Wave
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Name

_SPACES = ("global", "shared", "local", "const", "param", "shared::cta", "param::entry", "param::func")
_STORED = (*BITS, *INTEGERS, *FLOATS, *HALVES, "b8", "u8", "s8", "b128")
_CACHE_HINTS = ("L1::", "L2::")
ORDERS = ("relaxed", "acquire", "release", "acq_rel")
SCOPES = ("cta", "cluster", "gpu", "sys")


def space_of(site: Site) -> str | None:
    space = site.option(*_SPACES)
    return space and space.partition("::")[0]


def _shape(site: Site) -> tuple[str, int]:
    """The type and the number of the elements."""
    kind, vector = site.choice(*_STORED), site.option("v2", "v4", "v8")
    return ("b64", 2) if kind == "b128" else (kind, int(vector[1]) if vector else 1)


def _skip_hints(site: Site) -> None:
    """All memory is coherent here, so these change nothing."""
    site.option(*SCOPES)
    site.option("ca", "cg", "cs", "lu", "cv", "wb", "wt")
    site.ignore(*_CACHE_HINTS, "nc", "weak", "mmio", "unified")


@lowers("ld ldu")
def _load(site: Site) -> Step:
    target, source, *_policy = site.operands(2, 3)
    polls = bool(site.option("volatile", *ORDERS)) or "cv" in site.unread
    kind, count = _shape(site)
    space, base, offset = site.address(source, space_of(site))
    _skip_hints(site)
    writers = [site.write(element, kind, wider=True) for element in site.elements(target, count)]
    reading = Access(space, "read", DTYPES[kind].itemsize, count)

    def step(wave: Wave) -> None:
        for write, values in zip(writers, access.load(wave, reading, base(wave), offset), strict=True):
            write(wave, values)
        wave.batch.has_polled |= polls

    return step


@lowers("st")
def _store(site: Site) -> Step:
    if "async" in site.unread:
        raise UnsupportedError
    target, source, *_policy = site.operands(2, 3)
    site.option("volatile", *ORDERS)
    kind, count = _shape(site)
    if "const" in site.unread:
        raise InvalidError("'st' cannot write to the .const state space")
    space, base, offset = site.address(target, space_of(site))
    _skip_hints(site)
    readers = [site.read(element, kind, wider=True) for element in site.elements(source, count)]
    writing = Access(space, "write", DTYPES[kind].itemsize, count)
    site.block.writes_memory |= space != "local"
    return lambda wave: access.store(wave, writing, base(wave), offset, [read(wave) for read in readers])


@lowers("cvta")
def _convert_address(site: Site) -> Step:
    inwards, space, kind = site.flag("to"), space_of(site), site.choice("u64", "u32")
    if space is None:
        raise InvalidError("'cvta' needs a state space")
    if space == "param" and not site.routine.declaration.is_kernel:
        space = "local"
    shift = np.array([WINDOWS.get(space, 0)], np.uint64).astype(DTYPES[kind])
    if not shift:
        return site.compute(lambda address: address, kind, kind)
    return site.compute(lambda address: address - shift if inwards else address + shift, kind, kind)


@lowers("isspacep")
def _is_in_space(site: Site) -> Step:
    space = space_of(site)

    def test(wave: Wave, addresses: Lanes) -> Lanes:
        inside = {name: addresses >> 32 == start >> 32 for name, start in WINDOWS.items()}
        if space in inside:
            return inside[space]
        table = wave.batch.launch.host.space
        places, which = np.unique(table.places(addresses), return_inverse=True)
        spaces = [
            {"constant": "const", "arguments": "param"}.get(table.spans[p].kind, "global") for p in places
        ]
        return (np.array(spaces) == space)[which] & ~(inside["shared"] | inside["local"])

    target, source = site.operands(2)
    read, write = site.read(source, "u64"), site.write(target, "pred")
    return lambda wave: write(wave, test(wave, read(wave)))


@lowers("membar fence prefetch prefetchu applypriority discard griddepcontrol setmaxnreg pmevent")
def _nothing(site: Site) -> Step:
    site.unread.clear()
    return lambda _wave: None


@lowers("createpolicy")
def _cache_policy(site: Site) -> Step:
    site.unread.clear()
    write, nothing = site.write(site.operands(1, 2, 3, 4)[0], "b64"), site.read(0, "b64")
    return lambda wave: write(wave, nothing(wave))


class _Copy(NamedTuple):
    """Started by `cp.async`. It arrives only when it is waited for, so a missing wait shows."""

    lanes: Lanes
    group: Lanes
    addresses: Lanes
    words: Lanes


@lowers("cp")
def _copy_async(site: Site) -> Step:
    site.choice("async")
    if site.flag("commit_group"):
        return _commit
    if wait := site.option("wait_group", "wait_all"):
        # For all, even the group that is still open.
        newest_kept = site.read(site.operands(1)[0] if wait == "wait_group" else -1, "s64")
        return lambda wave: _deliver(wave, int(newest_kept(wave)[0]))

    site.choice("ca", "cg")
    has_policy = "L2::cache_hint" in site.unread
    site.ignore(*_CACHE_HINTS)
    target, source, size, *rest = site.operands(3 + has_policy, 4 + has_policy)
    to, start = site.address(target, space_of(site)), site.address(source, space_of(site))
    if size not in (4, 8, 16) or not isinstance(size, int):
        raise InvalidError("cp.async copies 4, 8 or 16 bytes")
    limit = rest[0] if len(rest) > has_policy else size
    is_switch = (
        isinstance(limit, Name) and isinstance(flag := site.meaning(limit), Register) and flag.dtype == bool
    )
    read_limit = site.read(limit, "pred" if is_switch else "u32")

    def step(wave: Wave) -> None:
        limits = wave.each(~read_limit(wave) * size if is_switch else read_limit(wave))
        data, base = np.zeros((len(wave.lanes), size), np.uint8), wave.each(start.base(wave))
        if len(whole := np.flatnonzero(limits >= size)):
            words = access.load(
                wave.subset(whole), Access("global", "read", 4, size // 4), base[whole], start.offset
            )
            data.view(np.uint32)[whole] = np.transpose(words)
        for place in range(int(limits[limits < size].max(initial=0))):
            short = np.flatnonzero((limits < size) & (limits > place))
            (data[short, place],) = access.load(
                wave.subset(short), Access("global", "read", 1), base[short], start.offset + place
            )
        addresses = wave.each(to.base(wave))
        access.locate(wave, Access("shared", "write", 4, size // 4), addresses, to.offset)
        addresses = addresses + np.array(to.offset % 2**64, np.uint64).astype(addresses.dtype)
        group = wave.batch.groups_committed[wave.lanes]
        wave.batch.copies.append(_Copy(wave.lanes, group, addresses, data.view(np.uint32)))

    return step


def _commit(wave: Wave) -> None:
    wave.batch.groups_committed[wave.lanes] += 1


def _deliver(wave: Wave, newest_kept: int) -> None:
    batch, remaining = wave.batch, []
    for copy in batch.copies:
        due = np.isin(copy.lanes, wave.lanes) & (
            copy.group < batch.groups_committed[copy.lanes] - newest_kept
        )
        if due.any():
            writing = Access("shared", "write", 4, copy.words.shape[1])
            words = list(np.ascontiguousarray(copy.words[due].T))
            access.store(Wave(batch, wave.depth, copy.lanes[due]), writing, copy.addresses[due], 0, words)
        if not due.all():
            remaining.append(_Copy(*(column[~due] for column in copy)))
    batch.copies = remaining
