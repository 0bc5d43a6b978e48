"""Buffers for other libraries: DLPack and the CUDA array interface.

NumPy makes each capsule, from an array over the device address that it never reads. So the deleter is C code,
which is safe on any thread, during an exception and at exit. One written with ctypes is not.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rawcuda import raw
from rawcuda.core import dlpack, transfer, waiting
from rawcuda.core.allocation import allocate
from rawcuda.core.buffer import Buffer
from rawcuda.core.layout import Layout
from rawcuda.core.lifetime import Resource
from rawcuda.core.queues import destination
from rawcuda.core.state import ContextState
from rawcuda.core.values import DL_CPU, DL_CUDA, Array

_DEFAULT_STREAMS = raw.CU_STREAM_LEGACY, raw.CU_STREAM_PER_THREAD


class _Window:
    """What NumPy takes for an array's owner."""

    def __init__(self, address: int, layout: Layout, read_only: bool, held: object) -> None:
        self._held = held
        self.__array_interface__ = {
            "version": 3,
            "data": (address, read_only),
            "shape": layout.shape,
            "strides": layout.strides,
            "typestr": f"|V{layout.dtype.itemsize}",
        }


def array_over(address: int, layout: Layout, read_only: bool, held: object) -> Array:
    """An array that keeps `held` alive."""
    return np.asarray(_Window(address, layout, read_only, held)).view(layout.dtype)


def loan_of(buffer: Buffer) -> object:
    """Keeps the memory, what it points to, and its context, through any close.

    Once it is dropped they go only after a wait for the whole context: the borrower has its own streams.
    """
    memory = buffer._resource
    with buffer._use():
        return Resource(memory.state, "a loan", needs=memory.ticket_or_refusal()).hold()


def dlpack_device(buffer: Buffer) -> tuple[int, int]:
    state = buffer._resource.state
    return (DL_CPU, 0) if _is_on_the_host(state) else (DL_CUDA, state.device.ordinal)


def to_dlpack(
    buffer: Buffer,
    stream: int | None,
    max_version: tuple[int, int] | None,
    device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    state, own_device = buffer._resource.state, dlpack_device(buffer)
    device = own_device if device is None else (int(device[0]), int(device[1]))
    if device not in (own_device, (DL_CPU, 0)) or (device != own_device and copy is False):
        raise BufferError(
            f"{buffer._label} is on DLPack device {own_device}, and cannot be shared with {device}"
        )
    if stream is not None and (
        device[0] == DL_CPU or not isinstance(stream, int) or stream < dlpack.UNORDERED
    ):
        raise BufferError(f"stream is None or, for a CUDA device, -1 or a stream's handle; got {stream!r}")
    is_copied = bool(copy) or device != own_device
    if device[0] == DL_CPU and is_copied:
        array = Buffer.download(buffer)
    elif device[0] == DL_CPU:
        loan = loan_of(buffer)
        with buffer._use():
            waiting.for_streams(state)
        address, backing = state.cu.driver._host_address(buffer._address)  # type: ignore[attr-defined]
        array = array_over(address, buffer._layout, buffer.read_only, (loan, backing))
    else:
        shared = _copy_of(buffer) if is_copied else buffer
        array = array_over(shared._address, shared._layout, shared.read_only, loan_of(shared))
        if stream != dlpack.UNORDERED:
            _order_after_ours(shared._resource, stream or raw.CU_STREAM_LEGACY)
    return _capsule(array, device, max_version, is_copied)


def array_interface(buffer: Buffer) -> dict[str, Any]:
    """Its consumer keeps only the `Buffer` object, so from now on that keeps the memory, even when closed."""
    state, layout = buffer._resource.state, buffer._layout
    if _is_on_the_host(state):
        raise AttributeError("memory of the CPU driver has no CUDA array interface; use DLPack")
    buffer._hold()
    if not hasattr(buffer, "_exported"):
        buffer._exported = loan_of(buffer)
    if (stream := destination(state, state)) == state.stream:
        # PyTorch ignores the stream that is named, and works on this one. Nor is it ever destroyed.
        stream = raw.CU_STREAM_LEGACY
    _order_after_ours(buffer._resource, stream)
    return {
        "version": 3,
        "data": (buffer._address if layout.nbytes else 0, buffer.read_only),
        "shape": layout.shape,
        "strides": None if layout.order == "C" and layout.is_contiguous else layout.strides,
        "typestr": layout.dtype.str,
        "descr": layout.dtype.descr,
        "stream": stream,
    }


def _is_on_the_host(state: ContextState) -> bool:
    return hasattr(state.cu.driver, "_host_address")


def _copy_of(buffer: Buffer) -> Buffer:
    memory = buffer._resource
    with buffer._use():
        copy = Buffer(allocate(memory.context, Layout.packed(buffer.shape, buffer.dtype), pitched=False))
        _order_after_ours(memory, memory.state.stream)
        transfer.copy(memory.state, copy._region, buffer._region, memory.state.stream)
    return copy


def _order_after_ours(user: Resource, consumer: int) -> None:
    """Have a stream wait for all that we have queued, since any of it may be writing the buffer."""
    state = user.state
    with user.use() as cu:
        if waiting.is_capturing(cu, consumer) or waiting.is_idle(state):
            return
        if consumer in _DEFAULT_STREAMS and not state.is_primary:
            # Each context has its own, and the consumer's are out of our reach.
            waiting.for_streams(state)
            return
        with state.streams_lock:
            ours = [stream for stream, _ in state.streams if stream != consumer]
            running = [stream for stream in ours if not (state.captures and waiting.is_capturing(cu, stream))]
            waiting.order_after(cu, consumer, running)
        for earlier in state.in_flight.last_events():
            cu.cuStreamWaitEvent(consumer, earlier, 0)


def _capsule(
    array: Array, device: tuple[int, int], max_version: tuple[int, int] | None, is_copied: bool
) -> Any:
    code = dlpack.extra_code(array.dtype)
    carrier = array if code is None else array.view(f"u{array.itemsize}")
    capsule = carrier.__dlpack__(max_version=max_version)
    tensor, versioned = dlpack.inside(capsule)
    tensor.device_type, tensor.device_id = device
    if device[0] == DL_CUDA and not array.size:  # as dlpack.h asks
        tensor.data = None
    if code is not None:
        tensor.code = code
        if versioned:  # the 8-bit floats came with 1.1
            versioned.minor = max(versioned.minor, 1)
    if versioned and is_copied:
        versioned.flags |= dlpack.IS_COPIED
    return capsule
