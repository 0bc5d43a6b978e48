"""Records each allocation, gives it gaps or a guard page, and quarantines it when it is freed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from rawcuda import raw
from rawcuda.core.device import Device
from rawcuda.core.extension import virtual
from rawcuda.debug.driver_queries import made_current
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.ledger import Block
from rawcuda.debug.mode.monitor import Monitor
from rawcuda.debug.mode.places import freed_here, here
from rawcuda.errors import CudaError, OutOfMemoryError
from rawcuda.spans import Span

_MIN_GAP_BYTES, _MAX_GAP_BYTES = 4 << 10, 1 << 20
# A request for more than this goes to the driver unchanged, because adding gaps could overflow its size.
_MAX_PADDED_BYTES = 1 << 60
_LABELS = {"device": "an allocation", "managed": "a managed allocation", "pinned": "a pinned allocation"}


@intercepts("cuMemAlloc")
def _alloc(monitor: Monitor, real: Real, address: Any, nbytes: int) -> int:
    return _allocate_on_device(monitor, real, real, address, nbytes)


@intercepts("cuMemAllocPitch")
def _alloc_pitch(
    monitor: Monitor, real: Real, address: Any, pitch: Any, width: int, height: int, element_bytes: int
) -> int:
    # One row is enough to learn which pitch the driver chooses.
    if status := real(address, pitch, width, min(height, 1), element_bytes):
        return status
    monitor.cu.cuMemFree(address[0])
    nbytes = min(pitch[0] * height, _MAX_PADDED_BYTES)
    return _allocate_on_device(monitor, real, monitor.cu.unchecked.cuMemAlloc, address, nbytes)


@intercepts("cuMemAllocManaged")
def _alloc_managed(monitor: Monitor, real: Real, *arguments: Any) -> int:
    return _allocate_with_gaps(monitor, real, "managed", *arguments)


@intercepts("cuMemHostAlloc", "cuMemAllocHost")
def _alloc_pinned(monitor: Monitor, real: Real, *arguments: Any) -> int:
    return _allocate_with_gaps(monitor, real, "pinned", *arguments)


@intercepts("cuMemAllocAsync", "cuMemAllocFromPoolAsync")
def _alloc_from_pool(monitor: Monitor, real: Real, *arguments: Any) -> int:
    if monitor.calls.is_capturing(arguments[-1]):  # The graph will own this memory.
        return real(*arguments)
    return _allocate_with_gaps(monitor, real, "device", *arguments, has_context=False)


@intercepts("cuMemFree", "cuMemFreeHost", "cuMemFreeAsync")
def _free(monitor: Monitor, real: Real, address: int, *stream: int) -> int:
    cu, ledger = monitor.cu, monitor.ledger
    monitor.notice_lost_contexts()
    block = ledger.block_at(address)
    if block is None or not (block.release or block.freed):
        return real(address, *stream)
    is_for_host = real.name == "cuMemFreeHost"
    if block.freed or address != block.usable.start or is_for_host != (block.kind == "pinned"):
        return raw.CUDA_ERROR_INVALID_VALUE
    if status := real.refusal_in_capture():
        return status
    if stream and not monitor.calls.is_capturing(*stream):
        cu.cuStreamSynchronize(*stream)
    elif block.context:
        with made_current(cu, block.context.handle):
            if status := monitor.wait_for_all_streams():
                return status
    with ledger.lock:
        if block.freed:  # Another thread has freed it meanwhile.
            return raw.CUDA_ERROR_INVALID_VALUE
        if monitor.races:
            monitor.races.forget_memory(block.usable)
        if block.unmap:
            block.unmap()
        ledger.free(block, freed_here("freed"))
    return raw.CUDA_SUCCESS


@intercepts("cuMemGetAddressRange")
def _address_range(monitor: Monitor, real: Real, base: Any, nbytes: Any, address: int) -> int:
    status, block = real(base, nbytes, address), monitor.ledger.block_at(address)
    if status or block is None or not block.hides_bounds:
        return status
    if block.freed or not block.usable.holds(address):
        return raw.CUDA_ERROR_NOT_FOUND
    for output, value in [(base, block.usable.start), (nbytes, block.usable.nbytes)]:
        if output:
            output[0] = value
    return status


@intercepts("cuIpcGetMemHandle")
def _get_ipc_handle(monitor: Monitor, real: Real, handle: Any, address: int) -> int:
    """Refuse a padded allocation, whose handle would open at the gap before it."""
    block = monitor.ledger.block_at(address)
    if block and block.release and (block.freed or address != block.start):
        return raw.CUDA_ERROR_INVALID_VALUE if block.freed else raw.CUDA_ERROR_NOT_SUPPORTED
    return real(handle, address)


def _allocate_on_device(
    monitor: Monitor, real: Real, allocate: Callable[..., int], address: Any, nbytes: int
) -> int:
    if monitor.options.guard_pages and address and 0 < nbytes < _MAX_PADDED_BYTES:
        return real.refusal_in_capture() or _hand_out(
            monitor, address, partial(_guarded_block, monitor, nbytes)
        )
    return _allocate_with_gaps(monitor, allocate, "device", address, nbytes)


def _allocate_with_gaps(
    monitor: Monitor,
    allocate: Callable[..., int],
    kind: str,
    address: Any,
    nbytes: int,
    *rest: int,
    has_context: bool = True,
) -> int:
    if not address or not 0 < nbytes < _MAX_PADDED_BYTES:
        return allocate(address, nbytes, *rest)
    cu = monitor.cu.unchecked
    gap = min(max(nbytes, _MIN_GAP_BYTES), _MAX_GAP_BYTES) // _MIN_GAP_BYTES * _MIN_GAP_BYTES

    def new_block() -> Block:
        if status := allocate(address, nbytes + 2 * gap, *rest):
            raise (OutOfMemoryError if status == raw.CUDA_ERROR_OUT_OF_MEMORY else CudaError)("", status, "")
        start, context = address[0], monitor.context() if has_context else None
        free = partial(cu.cuMemFreeHost if kind == "pinned" else cu.cuMemFree, start)
        usable = Span(start + gap, nbytes, _LABELS[kind])
        return Block(start, nbytes + 2 * gap, "", usable, kind, context, here(), release=free)

    return _hand_out(monitor, address, new_block)


def _guarded_block(monitor: Monitor, nbytes: int) -> Block:
    """Map memory so that the allocation's last byte is followed by reserved addresses that are not mapped."""
    cu, context = monitor.cu, monitor.context()
    cu.cuCtxGetDevice(ordinal := raw.CUdevice())
    device = Device(ordinal.value, driver=cu.driver)
    granule = virtual.granularity(device)
    rounded = nbytes + -nbytes % monitor.options.guard_alignment
    mapped_bytes = rounded + -rounded % granule
    with virtual.released(device, virtual.create(device, mapped_bytes)) as handle:
        mapping = virtual.Mapping(device, handle, mapped_bytes, mapped_bytes + granule)
    usable = Span(mapping.address + mapped_bytes - rounded, nbytes, _LABELS["device"])
    block = Block(mapping.address, mapped_bytes + granule, "", usable, "device", context, here())
    block.release, block.unmap = mapping.close, mapping.unmap
    return block


def _hand_out(monitor: Monitor, address: Any, new_block: Callable[[], Block]) -> int:
    """Allocate a block, record it, and store its usable address. The quarantine yields if memory runs out."""
    ledger = monitor.ledger
    with ledger.lock:
        monitor.notice_lost_contexts()
        budget = ledger.quarantine_bytes
        while True:
            try:
                block = new_block()
            except OutOfMemoryError:
                ledger.shrink_quarantine(budget := 0)
                block = new_block()
            orphans = ledger.orphans.overlapping(block.start, block.nbytes)
            budget -= block.nbytes
            if not orphans or budget < 0:
                break
            ledger.park(block, orphans[0])
        for orphan in orphans:
            ledger.drop_orphan(orphan)
        address[0] = ledger.add(block).usable.start
    return raw.CUDA_SUCCESS
