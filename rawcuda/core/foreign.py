"""Other libraries' arrays as buffers: DLPack and the CUDA array interface."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.core import dlpack
from rawcuda.core.allocation import Allocation, driver_range, memory_kind, pointer_attribute
from rawcuda.core.buffer import Buffer
from rawcuda.core.collector import collect
from rawcuda.core.layout import Layout, traits_of
from rawcuda.core.lifetime import Lease, Resource
from rawcuda.core.queues import StreamLike, Submission, destination, queue_for
from rawcuda.core.state import ContextState
from rawcuda.core.transfer import Region
from rawcuda.core.values import DL_CPU, DL_CUDA, DL_MANAGED, DL_PINNED, MisfitError, kind_of
from rawcuda.core.waiting import is_capturing, order_after


class _Found(NamedTuple):
    region: Region
    read_only: bool
    owner: object
    is_on_the_host: bool = False


class _Visitor(Allocation):
    """Memory that is lent for one piece of work.

    No registry lists it, and the `Submission` holds its owner.
    """

    def __init__(self, state: ContextState, found: _Found) -> None:
        self.state, self.read_only, self.fate = state, found.read_only, ""
        self.address, self.layout = found.region
        self.traits = traits_of(self.layout)
        self.ticket = self.lease = Lease()


def as_buffer(context: Resource, array: object, stream: StreamLike = None) -> Buffer:
    """It holds the array for as long as it, or work that was queued on it, needs that."""
    state = context.state
    handle = destination(state, queue_for(context, stream))
    with context.use() as cu:
        collect(state)
        return _lasting(
            context, _find(state, array, dlpack.UNORDERED if is_capturing(cu, handle) else handle)
        )


def visit(job: Submission, array: object) -> Buffer:
    """For one piece of work. This is cheaper, and letting go of it waits for nothing."""
    found = _find(job.state, array, dlpack.UNORDERED if job.is_captured else job.stream)
    if job.recording:
        return _lasting(job.recording.context, found)
    job.held.append(found.owner)
    return Buffer(_Visitor(job.state, found))


def _lasting(context: Resource, found: _Found) -> Buffer:
    address, layout = found.region
    span = layout.extent(address)
    whole = layout if layout.is_contiguous else Layout.packed(len(span), np.uint8)
    host_address = span.start if found.is_on_the_host else None
    memory = Allocation(
        context, span.start, whole, needs=found.owner, read_only=found.read_only, host_address=host_address
    )
    return Buffer(memory, None if whole is layout else found.region)


def _find(state: ContextState, array: Any, stream: int) -> _Found:
    """The stream is made to wait for whatever the array's library is doing to it."""
    if isinstance(array, np.ndarray):
        return _pinned(state, array)
    if not hasattr(array, "__dlpack__"):
        return _from_interface(state, array, stream)
    kind, ordinal = array.__dlpack_device__()
    if kind in (DL_CPU, DL_PINNED):
        return _pinned(state, np.from_dlpack(array))
    if kind not in (DL_CUDA, DL_MANAGED):
        raise MisfitError(f"got {kind_of(array)} on a device that is not CUDA's")
    if kind == DL_CUDA:
        _check_device(state, array, ordinal)
    try:
        found = _from_capsule(array, _capsule_of(array, stream))
    except (BufferError, RuntimeError) as error:
        if isinstance(getattr(array, "dtype", None), np.dtype) and array.dtype.names:
            return _from_interface(state, array, stream)  # DLPack has no records
        raise MisfitError(f"got {kind_of(array)} that will not be shared: {error}") from None
    if found.region.layout.nbytes:
        _check_context(state, array, found.region.address, is_managed=kind == DL_MANAGED)
    return found


def _capsule_of(array: Any, stream: int) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=dlpack.VERSION)
    except TypeError:  # a producer from before DLPack 1
        return array.__dlpack__(stream=stream)


def _from_capsule(array: object, capsule: object) -> _Found:
    """The capsule is kept unused, so its own destructor will call the deleter."""
    tensor, versioned = dlpack.inside(capsule)
    dtype, shape = dlpack.dtype_of(tensor), tensor.shape[: tensor.ndim] if tensor.ndim else []
    # CuPy 14 divides a negative stride as if it were unsigned. In 64 bits, as in C, that cancels out.
    steps = tensor.strides[: tensor.ndim] if tensor.strides else None
    strides = steps and [ctypes.c_int64(step * dtype.itemsize).value for step in steps]
    region = Region((tensor.data or 0) + tensor.byte_offset, Layout.strided(shape, strides, dtype))
    is_read_only = bool(versioned and versioned.flags & dlpack.READ_ONLY)
    return _Found(region, is_read_only, (capsule, array), tensor.device_type == DL_MANAGED)


def _from_interface(state: ContextState, array: object, stream: int) -> _Found:
    interface = getattr(array, "__cuda_array_interface__", None)
    if not isinstance(interface, dict):
        raise MisfitError(f"takes an array with DLPack or the CUDA array interface, got {kind_of(array)}")
    try:
        (address, is_read_only), dtype = interface["data"], np.dtype(interface["typestr"])
        if dtype.kind == "V" and "descr" in interface and interface["descr"] != dtype.descr:
            dtype = np.lib.format.descr_to_dtype(interface["descr"])
        layout = Layout.strided(interface["shape"], interface.get("strides"), dtype)
    except (KeyError, TypeError, ValueError) as error:
        raise MisfitError(
            f"got {kind_of(array)} whose CUDA array interface is malformed: {error!r}"
        ) from None
    if interface.get("mask") is not None or not dtype.isnative or interface.get("stream") == 0:
        raise MisfitError(
            f"got {kind_of(array)} with a mask, the other byte order, or the ambiguous stream 0"
        )
    if layout.nbytes:
        _check_memory(state, array, address)
    if (theirs := interface.get("stream")) and stream not in (theirs, dlpack.UNORDERED):
        order_after(state.cu, stream, [theirs])
    return _Found(Region(address or 0, layout), bool(is_read_only), array)


def _pinned(state: ContextState, array: Any) -> _Found:
    address, layout = array.ctypes.data, Layout.strided(array.shape, array.strides, array.dtype)
    span = layout.extent(address)
    seen_at = pointer_attribute(state.cu, raw.CU_POINTER_ATTRIBUTE_DEVICE_POINTER, span.start)
    if seen_at != span.start or not array.dtype.isnative:
        raise MisfitError(
            f"got {kind_of(array)} that is not pinned; ctx.upload copies it, and ctx.register pins it"
        )
    if driver_range(state.cu, span.start).stop < span.stop:
        raise MisfitError(f"got {kind_of(array)} that is not pinned in one piece; register all of it at once")
    return _Found(Region(address, layout), not array.flags.writeable, array, is_on_the_host=True)


def _check_memory(state: ContextState, array: object, address: int) -> None:
    """An interface, unlike DLPack, does not say where its memory is."""
    if (kind := memory_kind(state.cu, address)) is None:
        raise MisfitError(
            f"got {kind_of(array)} whose memory the driver does not know: {state.cu._explain(address)}"
        )
    if kind == "device":
        ordinal = pointer_attribute(state.cu, raw.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        _check_device(state, array, ordinal)
    if kind != "pinned":
        _check_context(state, array, address, is_managed=kind == "managed")


def _check_context(state: ContextState, array: object, address: int, *, is_managed: bool) -> None:
    """A library orders its work only within its own context, so from another we would read stale data."""
    home = pointer_attribute(state.cu, raw.CU_POINTER_ATTRIBUTE_CONTEXT, address)
    # Pooled and mapped memory is in no context. It counts as the primary's, where the CUDA runtime works.
    if home != state.handle and not (state.is_primary and (is_managed or not home)):
        theirs = "Context.current() while that one is current" if state.is_primary else "rawcuda.Context()"
        raise MisfitError(
            f"got {kind_of(array)} of another context, whose work cannot be ordered with ours; use {theirs}"
        )


def _check_device(state: ContextState, array: object, ordinal: int | None) -> None:
    if ordinal != state.device.ordinal:
        raise MisfitError(
            f"got {kind_of(array)} on device {ordinal}, but this context is on {state.device!r}"
        )
