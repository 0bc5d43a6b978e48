"""Gives each allocation gaps, or a guard page, and records it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from rawcuda import raw
from rawcuda.core.device import Device
from rawcuda.core.extension import virtual
from rawcuda.debug.mode.interceptors import contexts
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.ledger import Block, ContextRecord, freed_here
from rawcuda.debug.mode.places import here
from rawcuda.errors import CudaError, OutOfMemoryError
from rawcuda.spans import Span

if TYPE_CHECKING:
    from rawcuda.debug.mode.monitor import Monitor

_LEAST_GAP, _MOST_GAP = 4 << 10, 1 << 20
_LARGEST_PADDED = 1 << 60
_LABELS = {"device": "an allocation", "managed": "a managed allocation", "pinned": "a pinned allocation"}


@intercepts("cuMemAlloc")
def _alloc(monitor: Monitor, real: Real, address: Any, nbytes: int) -> int:
    if monitor.options.guard_pages and address and 0 < nbytes < _LARGEST_PADDED:
        return _hand_out(monitor, address, partial(_guarded, monitor, nbytes))
    return _padded(monitor, real, "device", address, nbytes)


@intercepts("cuMemAllocPitch")
def _alloc_pitch(
    monitor: Monitor, real: Real, address: Any, pitch: Any, width: int, height: int, element: int
) -> int:
    if status := real(address, pitch, width, min(height, 1), element):  # one row, to learn the pitch
        return status
    monitor.cu.cuMemFree(address[0])
    return _alloc(monitor, monitor.cu.unchecked.cuMemAlloc, address, min(pitch[0] * height, _LARGEST_PADDED))


@intercepts("cuMemAllocManaged")
def _alloc_managed(monitor: Monitor, real: Real, *arguments: Any) -> int:
    return _padded(monitor, real, "managed", *arguments)


@intercepts("cuMemHostAlloc", "cuMemAllocHost")
def _alloc_pinned(monitor: Monitor, real: Real, *arguments: Any) -> int:
    return _padded(monitor, real, "pinned", *arguments)


@intercepts("cuMemAllocAsync", "cuMemAllocFromPoolAsync")
def _alloc_from_pool(monitor: Monitor, real: Real, *arguments: Any) -> int:
    if monitor.calls.is_capturing(arguments[-1]):  # the graph will own it
        return real(*arguments)
    return _padded(monitor, real, "device", *arguments, has_context=False)


@intercepts("cuMemFree", "cuMemFreeHost", "cuMemFreeAsync")
def _free(monitor: Monitor, real: Real, address: int, *stream: int) -> int:
    cu, ledger = monitor.cu, monitor.ledger
    with ledger.lock:
        contexts.sweep(monitor)
        block = ledger.blocks.find(address)
    if block is None or not (block.release or block.freed):
        return real(address, *stream)
    is_for_host = real is cu.unchecked.cuMemFreeHost
    if block.freed or address != block.usable.start or is_for_host != (block.kind == "pinned"):
        return raw.CUDA_ERROR_INVALID_VALUE
    if stream and not monitor.calls.is_capturing(*stream):
        cu.cuStreamSynchronize(*stream)
    elif block.context:
        with contexts.current(cu, block.context):
            if status := monitor.wait_for_all_streams():
                return status
    with ledger.lock:
        if block.freed:  # by another thread, meanwhile
            return raw.CUDA_ERROR_INVALID_VALUE
        if block.unmap:
            block.unmap()
        ledger.free(block)
    return raw.CUDA_SUCCESS


@intercepts("cuMemGetAddressRange")
def _address_range(monitor: Monitor, real: Real, base: Any, nbytes: Any, address: int) -> int:
    status, block = real(base, nbytes, address), monitor.ledger.blocks.find(address)
    if status or block is None or not block.hides_bounds:
        return status
    if block.freed or not block.usable.holds(address):
        return raw.CUDA_ERROR_NOT_FOUND
    for output, value in [(base, block.usable.start), (nbytes, block.usable.nbytes)]:
        if output:
            output[0] = value
    return status


@intercepts("cuIpcGetMemHandle")
def _share(monitor: Monitor, real: Real, handle: Any, address: int) -> int:
    """The handle would open at the gap before the allocation, so only that gap's own address gets one."""
    block = monitor.ledger.blocks.find(address)
    if block and block.release and (block.freed or address != block.start):
        return raw.CUDA_ERROR_INVALID_VALUE if block.freed else raw.CUDA_ERROR_NOT_SUPPORTED
    return real(handle, address)


@intercepts("cuMemHostRegister")
def _register(monitor: Monitor, real: Real, address: int, nbytes: int, flags: int) -> int:
    if not (status := real(address, nbytes, flags)):
        with monitor.ledger.lock:
            _record(
                monitor,
                Span(address, nbytes, "registered host memory"),
                "pinned",
                contexts.record_of(monitor),
            )
    return status


@intercepts("cuMemMap")
def _map(monitor: Monitor, real: Real, address: int, nbytes: int, *rest: int) -> int:
    if not (status := real(address, nbytes, *rest)):
        with monitor.ledger.lock:
            _record(monitor, Span(address, nbytes, "a mapping"), "device", None)
    return status


@intercepts("cuMemUnmap", "cuMemHostUnregister")
def _unmap(monitor: Monitor, real: Real, address: int, *nbytes: int) -> int:
    with monitor.ledger.lock:
        if not (status := real(address, *nbytes)):
            for block in monitor.ledger.blocks.overlapping(address, max(nbytes, default=1)):
                monitor.ledger.forget(block, freed_here("unmapped" if nbytes else "unregistered"))
    return status


@intercepts("cuMemSetAccess")
def _set_access(monitor: Monitor, real: Real, address: int, nbytes: int, grants: Any, count: int) -> int:
    with monitor.ledger.lock:
        if not (status := real(address, nbytes, grants, count)):
            for block in monitor.ledger.blocks.overlapping(address, nbytes):
                block.is_writable = any(
                    g.flags == raw.CU_MEM_ACCESS_FLAGS_PROT_READWRITE for g in grants[:count]
                )
            monitor.ledger.version += 1
    return status


@intercepts("cuMemAddressReserve")
def _reserve(monitor: Monitor, real: Real, address: Any, nbytes: int, *rest: int) -> int:
    if not (status := real(address, nbytes, *rest)):
        monitor.ledger.reservations[address[0]] = nbytes
    return status


@intercepts("cuMemAddressFree")
def _unreserve(monitor: Monitor, real: Real, address: int, nbytes: int) -> int:
    with monitor.ledger.lock:
        if not (status := real(address, nbytes)):
            monitor.ledger.reservations.pop(address, None)
    return status


def _record(monitor: Monitor, usable: Span, kind: str, context: ContextRecord | None) -> None:
    monitor.ledger.add(Block(usable.start, usable.nbytes, "", usable, kind, context, here()))


def _padded(
    monitor: Monitor, real: Real, kind: str, address: Any, nbytes: int, *rest: int, has_context: bool = True
) -> int:
    if not address or not 0 < nbytes < _LARGEST_PADDED:
        return real(address, nbytes, *rest)
    cu = monitor.cu
    gap = min(max(nbytes, _LEAST_GAP), _MOST_GAP) // _LEAST_GAP * _LEAST_GAP

    def allocate() -> Block:
        if status := real(address, nbytes + 2 * gap, *rest):
            raise (OutOfMemoryError if status == raw.CUDA_ERROR_OUT_OF_MEMORY else CudaError)("", status, "")
        start, context = address[0], contexts.record_of(monitor) if has_context else None
        free = partial(cu.unchecked.cuMemFreeHost if kind == "pinned" else cu.unchecked.cuMemFree, start)
        return Block(
            start,
            nbytes + 2 * gap,
            "",
            Span(start + gap, nbytes, _LABELS[kind]),
            kind,
            context,
            here(),
            release=free,
        )

    return _hand_out(monitor, address, allocate)


def _guarded(monitor: Monitor, nbytes: int) -> Block:
    cu, context = monitor.cu, contexts.record_of(monitor)
    cu.cuCtxGetDevice(ordinal := raw.CUdevice())
    device = Device(ordinal.value, driver=cu.driver)
    granule = virtual.granularity(device)
    rounded = nbytes + -nbytes % monitor.options.guard_alignment
    mapped_bytes = rounded + -rounded % granule
    with virtual.released(device, virtual.create(device, mapped_bytes)) as handle:
        mapping = virtual.Mapping(device, handle, mapped_bytes, mapped_bytes + granule)
    usable = Span(mapping.address + mapped_bytes - rounded, nbytes, _LABELS["device"])
    return Block(
        mapping.address,
        mapped_bytes + granule,
        "",
        usable,
        "device",
        context,
        here(),
        release=mapping.close,
        unmap=mapping.unmap,
    )


def _hand_out(monitor: Monitor, address: Any, allocate: Callable[[], Block]) -> int:
    ledger = monitor.ledger
    with ledger.lock:
        contexts.sweep(monitor)
        budget = ledger.quarantine_bytes
        while True:
            try:
                block = allocate()
            except OutOfMemoryError:
                ledger.shrink_to(budget := 0)
                block = allocate()
            orphans = ledger.orphans.overlapping(block.start, block.nbytes)
            budget -= block.nbytes
            if not orphans or budget < 0:
                break
            # These addresses were a destroyed context's. Keep them, so that a stale pointer is caught.
            parked = dataclasses.replace(block, usable=orphans[0].usable, made=orphans[0].made)
            ledger.free(ledger.add(parked), orphans[0].freed)
        for orphan in orphans:
            ledger.disown(orphan)
        address[0] = ledger.add(block).usable.start
    return raw.CUDA_SUCCESS
