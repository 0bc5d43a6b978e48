"""Copies and fills. All come down to rectangles of bytes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.cpu.calls.allocations import known_region
from rawcuda.cpu.calls.devices import MAX_PITCH
from rawcuda.cpu.calls.table import IMPLEMENTED, Out, call
from rawcuda.cpu.memory import DEVICE_ADDRESSES, Lanes, Region, host_bytes
from rawcuda.cpu.status import require
from rawcuda.cpu.system import System

_HOST, _DEVICE, _EITHER = raw.CU_MEMORYTYPE_HOST, raw.CU_MEMORYTYPE_DEVICE, raw.CU_MEMORYTYPE_UNIFIED


class _End(NamedTuple):
    side: int
    address: int
    pitch: int = 0


class _Rectangle(NamedTuple):
    rows: Lanes
    region: Region | None  # None for pageable host memory

    def live_rows(self) -> Lanes:
        is_live = self.region is None or self.region.store
        require(
            is_live, "memory was freed before a queued copy or fill used it", raw.CUDA_ERROR_ILLEGAL_ADDRESS
        )
        return self.rows


def _rectangle(system: System, end: _End, width: int, height: int, *, writes: bool) -> _Rectangle:
    require(
        end.side in (_HOST, _DEVICE, _EITHER),
        "the CPU driver has no CUDA arrays",
        raw.CUDA_ERROR_NOT_SUPPORTED,
    )
    require(
        height == 1 or width <= end.pitch <= MAX_PITCH,
        f"a pitch of {end.pitch} does not suit rows of {width}",
    )
    nbytes = (height - 1) * end.pitch + width
    region = None
    if end.side == _DEVICE or end.address in DEVICE_ADDRESSES or system.space.find(end.address):
        region = known_region(system, end.address, nbytes)
        require(
            end.side != _HOST or end.address not in DEVICE_ADDRESSES, f"{end.address:#x} is no host address"
        )
        if region.access is not None:
            objection = region.objection(region.device or 0, writes=writes)
            require(not objection, f"{end.address:#x} is in a mapping {objection}")
    require(end.address, "the host pointer is NULL")
    data = region.bytes_at(end.address, nbytes) if region else host_bytes(end.address, nbytes)
    return _Rectangle(np.ndarray((height, width), np.uint8, data, 0, (end.pitch, 1)), region)


def _copy(system: System, to: _End, source: _End, width: int, height: int, handle: int | None) -> None:
    """With no stream handle, this is the synchronous form."""
    stream = system.stream(handle or 0)
    if not width or not height:
        return
    target, origin = (_rectangle(system, end, width, height, writes=end is to) for end in (to, source))
    is_on_device = to.address in DEVICE_ADDRESSES and source.address in DEVICE_ADDRESSES
    # Pageable memory may be gone once the call returns.
    waits = (handle is None and not is_on_device) or (target.region is None and not stream.capture)
    if origin.region is None and not waits and not stream.capture:
        origin = origin._replace(rows=origin.rows.copy())
    if waits:
        stream.require_not_capturing()
        system.worker.wait(stream.predecessors())
        np.copyto(target.live_rows(), origin.live_rows())
    else:
        stream.enqueue_action(lambda: np.copyto(target.live_rows(), origin.live_rows()))


def _fill(system: System, size: int, to: _End, value: int, count: int, height: int, handle: int) -> None:
    stream = system.stream(handle)
    if not count or not height:
        return
    require(
        to.address % size == 0 and (height == 1 or to.pitch % size == 0), f"it is not aligned to {size} bytes"
    )
    target = _rectangle(system, to, count * size, height, writes=True)
    stream.enqueue_action(lambda: target.live_rows().view(f"u{size}").fill(value))


@call()
def cuMemcpy2DAsync(system: System, description: Out, stream: int | None) -> None:
    """It takes the description of a box, too."""
    require(description)
    box = description[0]

    def end(prefix: str, plane: int) -> _End:
        side, x, y, z, pitch, height = (
            getattr(box, prefix + name, 0) for name in ("MemoryType", "XInBytes", "Y", "Z", "Pitch", "Height")
        )
        require(side, f"{prefix}MemoryType is not set")
        require(not plane or height >= box.Height, f"{prefix}Height is less than Height")
        start = getattr(box, prefix + ("Host" if side == _HOST else "Device")) or 0
        return _End(side, start + ((z + plane) * height + y) * pitch + x, pitch)

    for plane in range(getattr(box, "Depth", 1)):
        _copy(system, end("dst", plane), end("src", plane), box.WidthInBytes, box.Height, stream)


@call()
def cuMemcpy2D(system: System, description: Out) -> None:
    cuMemcpy2DAsync(system, description, None)


IMPLEMENTED["cuMemcpy2DUnaligned"] = IMPLEMENTED["cuMemcpy3D"] = IMPLEMENTED["cuMemcpy2D"]
IMPLEMENTED["cuMemcpy3DAsync"] = IMPLEMENTED["cuMemcpy2DAsync"]


def _with_async_twin(name: str, function: Any) -> None:
    """The twin's only difference is a last argument, the stream."""
    function.__name__ = name
    call()(function)
    IMPLEMENTED[f"{name}Async"] = IMPLEMENTED[name]


def _declare_copy(direction: str, to_side: int, from_side: int) -> None:
    def copy(system: System, to: int, source: int, nbytes: int, stream: int | None = None) -> None:
        _copy(system, _End(to_side, to), _End(from_side, source), nbytes, 1, stream)

    _with_async_twin(f"cuMemcpy{direction}", copy)


def _declare_fills(size: int) -> None:
    def fill(system: System, to: int, value: int, count: int, stream: int = 0) -> None:
        _fill(system, size, _End(_DEVICE, to), value, count, 1, stream)

    def fill_rows(
        system: System, to: int, pitch: int, value: int, count: int, height: int, stream: int = 0
    ) -> None:
        _fill(system, size, _End(_DEVICE, to, pitch), value, count, height, stream)

    _with_async_twin(f"cuMemsetD{8 * size}", fill)
    _with_async_twin(f"cuMemsetD2D{8 * size}", fill_rows)


_declare_copy("", _EITHER, _EITHER)
_declare_copy("HtoD", _DEVICE, _HOST)
_declare_copy("DtoH", _HOST, _DEVICE)
_declare_copy("DtoD", _DEVICE, _DEVICE)
_declare_fills(1)
_declare_fills(2)
_declare_fills(4)
