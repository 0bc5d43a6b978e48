"""Gives memory to other libraries, through DLPack, the CUDA array interface or a NumPy array.

NumPy makes each DLPack capsule, from an array over the device address that it never reads. The deleter is
therefore C code, which is safe on any thread, during an exception and at exit. One written with ctypes is
not.
"""

from __future__ import annotations

from typing import Any

from rawcuda import raw
from rawcuda.core.interop import dlpack
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import order_after_our_work, wait_for_our_work
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.memory.device_memory import allocate
from rawcuda.core.ordering.streams import OwnStream
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.transfer import copy
from rawcuda.core.types.array_view import array_over
from rawcuda.core.types.dtypes import Array, canonical
from rawcuda.core.types.layout import Layout, Region
from rawcuda.core.types.location import DL_CPU, DL_CUDA
from rawcuda.user_code import our_frames

_DEFAULT_STREAMS = raw.CU_STREAM_LEGACY, raw.CU_STREAM_PER_THREAD
_HOST = DL_CPU, 0


def export_keepalive(allocation: Allocation) -> object:
    """Return an object that keeps the memory, what it points to and its context alive.

    That holds even if they are closed. Once the object is dropped, they are released only after all work in
    the context, because the borrower has streams of its own.
    """
    keepalive = allocation.require_keepalive()
    allocation.state.require_alive(allocation)
    allocation.source.expose()
    return Resource(allocation.state, "an export", needs=keepalive).acquire_lease()


def host_array(allocation: Allocation, region: Region, host_address: int, backing: object = None) -> Array:
    """Wait for rawcuda's work, and return memory that the host can use as a NumPy array."""
    held = export_keepalive(allocation), backing
    with allocation.activated():
        wait_for_our_work(allocation.state)
    return array_over(host_address, region.layout, allocation.read_only, held)


def dlpack_device(state: ContextState) -> tuple[int, int]:
    return _HOST if state.capabilities.host_address else (DL_CUDA, state.device.ordinal)


def to_dlpack(
    allocation: Allocation,
    region: Region,
    stream: int | None,
    max_version: tuple[int, int] | None,
    device: tuple[int, int] | None,
    must_copy: bool | None,
) -> Any:
    """Return a DLPack capsule. The arguments after `region` are those of `__dlpack__`."""
    state, own_device = allocation.state, dlpack_device(allocation.state)
    device = own_device if device is None else (int(device[0]), int(device[1]))
    if device not in (own_device, _HOST) or (device != own_device and must_copy is False):
        raise BufferError(
            f"{allocation.label} is on DLPack device {own_device}, and cannot be shared with {device}"
        )
    if stream is not None and (device == _HOST or not isinstance(stream, int) or stream < dlpack.UNORDERED):
        raise BufferError(f"stream is None or, for a CUDA device, -1 or a stream's handle; got {stream!r}")
    is_copied = bool(must_copy) or device != own_device
    if not is_copied:
        _refuse_reversed_for_pytorch(region.layout)

    if device == _HOST and is_copied:
        with allocation.activated():
            array = copy.read(state, region)
    elif find_on_host := state.capabilities.host_address:
        host_address, backing = find_on_host(region.address) if region.layout.nbytes else (0, None)
        array = host_array(allocation, region, host_address, backing)
    else:
        if is_copied:
            allocation = _copy_of(allocation, region)
            region = allocation.region
        array = array_over(*region, allocation.read_only, export_keepalive(allocation))
        if stream != dlpack.UNORDERED:
            _order_after_ours(allocation, stream or raw.CU_STREAM_LEGACY)
    return make_capsule(array, device, max_version, is_copied)


def array_interface(allocation: Allocation, region: Region) -> dict[str, Any]:
    """Return version 3 of the CUDA array interface. The caller keeps the memory alive for the consumer."""
    state, layout = allocation.state, region.layout
    if (stream := state.part(OwnStream).destination(state)) == state.streams.own:
        # PyTorch ignores the stream that is named, and works on this one. It is also never destroyed.
        stream = raw.CU_STREAM_LEGACY
    _order_after_ours(allocation, stream)
    dtype = canonical(layout.dtype)
    return {
        "version": 3,
        "data": (region.address if layout.nbytes else 0, allocation.read_only),
        "shape": layout.shape,
        "strides": None if layout.order == "C" and layout.is_contiguous else layout.strides,
        "typestr": dtype.str,
        "descr": dtype.descr,
        "stream": stream,
    }


def make_capsule(
    array: Array, device: tuple[int, int], max_version: tuple[int, int] | None, is_copied: bool
) -> Any:
    """Have NumPy make a capsule for an array, and then correct its device and its dtype."""
    code = dlpack.narrow_float_code(array.dtype)
    carrier = array if code is None else array.view(f"u{array.itemsize}")
    capsule = carrier.__dlpack__(max_version=max_version)
    tensor, versioned = dlpack.inside(capsule)
    tensor.device_type, tensor.device_id = device
    if device[0] == DL_CUDA and not array.size:  # dlpack.h asks for this.
        tensor.data = None
    if code is not None:
        tensor.code = code
        if versioned:  # The 8-bit floats came with DLPack 1.1.
            versioned.minor = max(versioned.minor, 1)
    if versioned and is_copied:
        versioned.flags |= dlpack.IS_COPIED
    return capsule


def _refuse_reversed_for_pytorch(layout: Layout) -> None:
    """PyTorch aborts the process when it is given a negative stride. Other consumers take one."""
    if min(layout.strides, default=0) >= 0:
        return
    if any(stride < 0 and length > 1 for length, stride in zip(layout.shape, layout.strides, strict=True)):
        *_, outermost = our_frames()
        consumer = outermost.f_back.f_globals.get("__name__", "") if outermost.f_back else ""
        if consumer.partition(".")[0] == "torch":
            raise BufferError(f"PyTorch cannot take {layout} with a reversed axis; pass the view's .copy()")


def _copy_of(allocation: Allocation, region: Region) -> Allocation:
    duplicate = allocate(allocation.context, Layout.packed(region.layout.shape, region.layout.dtype))
    with Submission(allocation.state.part(OwnStream), allocation, duplicate) as job:
        order_after_our_work(job.state, job.stream)
        copy.copy(job.state, duplicate.region, region, job.stream)
    return duplicate


def _order_after_ours(user: Resource, consumer: int) -> None:
    """Make a consumer's stream wait for all of rawcuda's work, any of which may be writing the memory."""
    state = user.state
    with user.activated():
        is_captured = state.calls.is_capturing(consumer)
        if is_captured and consumer == raw.CU_STREAM_LEGACY and not state.streams.captures:
            # A blocking stream is being captured, so the default stream cannot be used.
            wait_for_our_work(state)
        elif is_captured or state.streams.is_idle():
            return
        elif consumer in _DEFAULT_STREAMS and not state.is_primary:
            # Each context has its own default streams, and the consumer's are out of reach.
            wait_for_our_work(state)
        else:
            order_after_our_work(state, consumer)
