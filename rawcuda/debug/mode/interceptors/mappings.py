"""Records virtual memory mappings and registered host memory, which cannot be given gaps.

Mappings that lie side by side in one reservation count as one block, because a program uses them as one
array.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from rawcuda import raw
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.ledger import Block, Ledger
from rawcuda.debug.mode.monitor import Monitor
from rawcuda.debug.mode.places import freed_here, here
from rawcuda.spans import Span

_MAPPING = "a mapping"


@intercepts("cuMemHostRegister")
def _register(monitor: Monitor, real: Real, address: int, nbytes: int, flags: int) -> int:
    with monitor.ledger.lock:
        if not (status := real(address, nbytes, flags)):
            usable = Span(address, nbytes, "registered host memory")
            monitor.ledger.add(Block.without_gaps(usable, "pinned", monitor.context(), here()))
    return status


@intercepts("cuMemMap")
def _map(monitor: Monitor, real: Real, address: int, nbytes: int, *rest: int) -> int:
    with monitor.ledger.lock:
        if not (status := real(address, nbytes, *rest)):
            _add_merged(
                monitor.ledger, Block.without_gaps(Span(address, nbytes, _MAPPING), "device", None, here())
            )
    return status


@intercepts("cuMemUnmap", "cuMemHostUnregister")
def _unmap(monitor: Monitor, real: Real, address: int, *nbytes: int) -> int:
    ledger = monitor.ledger
    with ledger.lock:
        if not (status := real(address, *nbytes)):
            for block in _cut_out(ledger, address, max(nbytes, default=1)):
                block.freed = freed_here("unmapped" if nbytes else "unregistered")
                ledger.remember_released(block)
                if monitor.races:
                    monitor.races.forget_memory(block.usable)
    return status


@intercepts("cuMemSetAccess")
def _set_access(monitor: Monitor, real: Real, address: int, nbytes: int, grants: Any, count: int) -> int:
    with monitor.ledger.lock:
        if not (status := real(address, nbytes, grants, count)):
            is_writable = any(
                grant.flags == raw.CU_MEM_ACCESS_FLAGS_PROT_READWRITE for grant in grants[:count]
            )
            for block in _cut_out(monitor.ledger, address, nbytes):
                block.is_writable = is_writable
                _add_merged(monitor.ledger, block)
    return status


@intercepts("cuMemAddressReserve")
def _reserve(monitor: Monitor, real: Real, address: Any, nbytes: int, *rest: int) -> int:
    with monitor.ledger.lock:
        if not (status := real(address, nbytes, *rest)):
            for stale in monitor.ledger.reservations.overlapping(address[0], nbytes):
                monitor.ledger.reservations.remove(stale)
            monitor.ledger.reservations.add(Span(address[0], nbytes, "a reservation"))
    return status


@intercepts("cuMemAddressFree")
def _free_addresses(monitor: Monitor, real: Real, address: int, nbytes: int) -> int:
    with monitor.ledger.lock:
        if not (status := real(address, nbytes)) and (reserved := monitor.ledger.reservations.find(address)):
            monitor.ledger.reservations.remove(reserved)
    return status


def _cut_out(ledger: Ledger, address: int, nbytes: int) -> list[Block]:
    """Take the blocks in a range out of the ledger, and return them. The rest of a longer mapping stays."""
    taken = []
    with ledger.index_lock:
        for block in ledger.blocks.overlapping(address, nbytes):
            ledger.remove(block)
            if block.usable.label != _MAPPING:
                taken.append(block)
                continue
            start, end = max(address, block.start), min(address + nbytes, block.end)
            taken.append(_resized(block, start, end))
            for rest in (_resized(block, block.start, start), _resized(block, end, block.end)):
                if rest.nbytes:
                    ledger.add(rest)
    return taken


def _add_merged(ledger: Ledger, block: Block) -> None:
    """Add a block to the ledger, joined with the mappings of its reservation that it touches."""
    for address in (block.start - 1, block.end) if block.usable.label == _MAPPING else ():
        other, reserved = ledger.block_at(address), ledger.reservations.find(block.start)
        is_alike = other and (other.usable.label, other.is_writable) == (_MAPPING, block.is_writable)
        if other and is_alike and reserved and reserved.holds(address):
            ledger.remove(other)
            block = _resized(other, min(block.start, other.start), max(block.end, other.end))
    ledger.add(block)


def _resized(mapping: Block, start: int, end: int) -> Block:
    return dataclasses.replace(
        mapping, start=start, nbytes=end - start, usable=Span(start, end - start, _MAPPING)
    )
