"""The cuMemcpy and cuMemset functions. Each is reduced to copying or filling a rectangle of bytes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.cpu.calls.allocations import find_region
from rawcuda.cpu.calls.devices import MAX_PITCH
from rawcuda.cpu.calls.table import IMPLEMENTED, Out, call
from rawcuda.cpu.calls.textures import Array
from rawcuda.cpu.calls.virtual import find_run_of_mappings
from rawcuda.cpu.memory import DEVICE_ADDRESSES, Lanes, Region, host_bytes
from rawcuda.cpu.status import require
from rawcuda.cpu.system import System

_HOST, _DEVICE, _EITHER = raw.CU_MEMORYTYPE_HOST, raw.CU_MEMORYTYPE_DEVICE, raw.CU_MEMORYTYPE_UNIFIED


class _Operand(NamedTuple):
    """The source or the destination of a copy, as the caller describes it."""

    memory_type: int
    address: int
    pitch: int = 0


class _Rectangle(NamedTuple):
    """The bytes of an operand, as a two-dimensional array."""

    rows: Lanes
    regions: list[Region]  # Pageable host memory has none, and only mapped memory can have several.

    def live_rows(self) -> Lanes:
        """Return the rows. Raises StatusError if their memory was freed after the work was queued."""
        is_live = all(region.store for region in self.regions)
        require(
            is_live, "memory was freed before a queued copy or fill used it", raw.CUDA_ERROR_ILLEGAL_ADDRESS
        )
        return self.rows

    def unwritten(self) -> Lanes | None:
        """Return a view of the flags that mark bits of the rows as never written, if those are tracked."""
        store = self.regions[0].store if self.regions else None
        return store and store.unwritten_in(self.rows)

    def copy_from(self, origin: _Rectangle) -> None:
        np.copyto(self.live_rows(), origin.live_rows())
        if (flags := self.unwritten()) is not None:
            copied = origin.unwritten()
            flags[:] = 0 if copied is None else copied

    def fill(self, size: int, value: int) -> None:
        self.live_rows().view(f"u{size}").fill(value)
        if (flags := self.unwritten()) is not None:
            flags[:] = 0


def _rectangle(system: System, operand: _Operand, width: int, height: int, *, writes: bool) -> _Rectangle:
    """Check that an operand is in memory that a copy may use, and return its bytes."""
    require(
        operand.memory_type in (_HOST, _DEVICE, _EITHER), f"there is no memory type {operand.memory_type}"
    )
    require(
        height == 1 or width <= operand.pitch <= MAX_PITCH,
        f"the pitch must be {width} to {MAX_PITCH} bytes, got {operand.pitch}",
    )
    nbytes = (height - 1) * operand.pitch + width
    regions, data = _find_bytes(system, operand, nbytes)
    for region in regions:
        if region.access is not None:
            why_forbidden = region.why_forbidden(region.device or 0, writes=writes)
            require(not why_forbidden, f"{operand.address:#x} is in a mapping {why_forbidden}")
    return _Rectangle(np.ndarray((height, width), np.uint8, data, 0, (operand.pitch, 1)), regions)


def _find_bytes(system: System, operand: _Operand, nbytes: int) -> tuple[list[Region], Lanes]:
    """Return the regions that an operand lies in, and its bytes."""
    memory_type, address, _ = operand
    if memory_type != _DEVICE and address not in DEVICE_ADDRESSES and not system.space.find(address):
        require(address, "the host pointer is NULL")
        return [], host_bytes(address, nbytes)
    require(memory_type != _HOST or address not in DEVICE_ADDRESSES, f"{address:#x} is not a host address")
    if run := find_run_of_mappings(system, address, nbytes):
        return run
    region = find_region(system, address, nbytes)
    return [region], region.bytes_at(address, nbytes)


def _copy(
    system: System, to: _Operand, source: _Operand, width: int, height: int, handle: int | None
) -> None:
    """Copy a rectangle on a stream. A `handle` of None means the synchronous form, on the default stream."""
    stream = system.stream(handle or 0)
    if not width or not height:
        return
    target, origin = (_rectangle(system, each, width, height, writes=each is to) for each in (to, source))
    is_on_device = to.address in DEVICE_ADDRESSES and source.address in DEVICE_ADDRESSES
    # Pageable memory may be gone once the call returns.
    waits = (handle is None and not is_on_device) or (not target.regions and not stream.capture)
    if not origin.regions and not waits and not stream.capture:
        origin = origin._replace(rows=origin.rows.copy())
    if waits:
        stream.require_not_capturing()
        system.worker.wait(stream.predecessors())
        target.copy_from(origin)
    else:
        stream.enqueue_action(lambda: target.copy_from(origin))


def _fill(system: System, size: int, to: _Operand, value: int, count: int, height: int, handle: int) -> None:
    stream = system.stream(handle)
    if not count or not height:
        return
    require(
        to.address % size == 0 and (height == 1 or to.pitch % size == 0),
        f"the address or the pitch is not aligned to {size} bytes",
    )
    target = _rectangle(system, to, count * size, height, writes=True)
    stream.enqueue_action(lambda: target.fill(size, value), raw.CU_GRAPH_NODE_TYPE_MEMSET)


@call()
def cuMemcpy2DAsync(system: System, description: Out, stream: int | None) -> None:
    """Copy what a CUDA_MEMCPY2D describes, or a CUDA_MEMCPY3D, one plane at a time."""
    require(description)
    box = description[0]
    depth = getattr(box, "Depth", 1)

    def operand(prefix: str, plane: int) -> _Operand:
        memory_type, x, y, z, pitch, height = (
            getattr(box, prefix + name, 0) for name in ("MemoryType", "XInBytes", "Y", "Z", "Pitch", "Height")
        )
        require(memory_type, f"{prefix}MemoryType is not set")
        if memory_type == raw.CU_MEMORYTYPE_ARRAY:
            texels = system.find(getattr(box, prefix + "Array").value or 0, Array).texels
            _, rows, planes = texels.extent
            fits = x + box.WidthInBytes <= texels.row_bytes and y + box.Height <= rows and z + depth <= planes
            require(fits, f"the copy does not fit in {prefix}Array")
            return _Operand(_DEVICE, texels.address_of(x, y, z + plane), texels.pitch)
        require(not plane or height >= box.Height, f"{prefix}Height is less than Height")
        start = getattr(box, prefix + ("Host" if memory_type == _HOST else "Device")) or 0
        return _Operand(memory_type, start + ((z + plane) * height + y) * pitch + x, pitch)

    for plane in range(depth):
        _copy(system, operand("dst", plane), operand("src", plane), box.WidthInBytes, box.Height, stream)


@call()
def cuMemcpy2D(system: System, description: Out) -> None:
    cuMemcpy2DAsync(system, description, None)


@call()
def cuMemcpyBatchAsync(
    system: System,
    targets: Out,
    sources: Out,
    sizes: Out,
    count: int,
    attributes: Out,
    first_copies: Out,
    attribute_count: int,
    stream: int,
) -> None:
    """Queue the copies last to first. Their order is not defined, and this exposes code that expects one."""
    require(not system.stream(stream).is_default, "a batch cannot go to the default stream")
    # On a GPU, this refusal leaves the capture valid.
    require(
        not system.stream(stream).capture,
        "a graph cannot record a batch",
        raw.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    )
    require(targets and sources and sizes and attributes and first_copies and 0 < attribute_count <= count)
    require(all(each.srcAccessOrder for each in attributes[:attribute_count]), "srcAccessOrder is not set")
    require(all(sizes[:count]), "a batch cannot have a copy of 0 bytes")
    for to, source, nbytes in reversed([*zip(targets[:count], sources[:count], sizes[:count], strict=True)]):
        _copy(system, _Operand(_EITHER, to), _Operand(_EITHER, source), nbytes, 1, stream)


@call()
def cuMemcpyBatchAsync_v12080(system: System, *arguments: Out) -> None:
    *batch, _failed_index, stream = arguments
    cuMemcpyBatchAsync(system, *batch, stream)


IMPLEMENTED["cuMemcpy2DUnaligned"] = IMPLEMENTED["cuMemcpy3D"] = IMPLEMENTED["cuMemcpy2D"]
IMPLEMENTED["cuMemcpy3DAsync"] = IMPLEMENTED["cuMemcpy2DAsync"]


def _register_sync_and_async(name: str, function: Any) -> None:
    """Register a function under `name` and its Async form, which has a stream as its last argument."""
    function.__name__ = name
    call()(function)
    IMPLEMENTED[f"{name}Async"] = IMPLEMENTED[name]


def _register_copy(direction: str, to_type: int, from_type: int) -> None:
    def copy(system: System, to: int, source: int, nbytes: int, stream: int | None = None) -> None:
        _copy(system, _Operand(to_type, to), _Operand(from_type, source), nbytes, 1, stream)

    _register_sync_and_async(f"cuMemcpy{direction}", copy)


def _register_fills(size: int) -> None:
    def fill(system: System, to: int, value: int, count: int, stream: int = 0) -> None:
        _fill(system, size, _Operand(_DEVICE, to), value, count, 1, stream)

    def fill_rows(
        system: System, to: int, pitch: int, value: int, count: int, height: int, stream: int = 0
    ) -> None:
        _fill(system, size, _Operand(_DEVICE, to, pitch), value, count, height, stream)

    _register_sync_and_async(f"cuMemsetD{8 * size}", fill)
    _register_sync_and_async(f"cuMemsetD2D{8 * size}", fill_rows)


_register_copy("", _EITHER, _EITHER)
_register_copy("HtoD", _DEVICE, _HOST)
_register_copy("DtoH", _HOST, _DEVICE)
_register_copy("DtoD", _DEVICE, _DEVICE)
_register_fills(1)
_register_fills(2)
_register_fills(4)
