"""Reads other libraries' arrays through an adapter, DLPack or the CUDA array interface."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.core.adapters import Adapter, adapter_for
from rawcuda.core.interop import dlpack
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import order_after
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.memory.pointer_queries import driver_range, memory_kind, pointer_attribute
from rawcuda.core.memory.source import ExternalMemory
from rawcuda.core.ordering.streams import LibraryStream, StreamLike, resolve_stream
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.types.conversion import refuse_mask, view_on_host
from rawcuda.core.types.dtypes import canonical, dtype_named, is_native
from rawcuda.core.types.layout import Layout, Region
from rawcuda.core.types.location import (
    DL_CUDA,
    DL_MANAGED,
    DL_PINNED,
    dlpack_device_type,
    exact_address,
    is_host_tensor,
)
from rawcuda.core.types.numbers import ConversionError
from rawcuda.errors import ArgumentError
from rawcuda.raw.calls import explain_address
from rawcuda.text import describe


class ForeignArray(NamedTuple):
    """Another library's array.

    `owner` keeps its memory alive, and `adapter` is the one that read it, if any.
    """

    region: Region
    read_only: bool
    owner: object
    is_on_host: bool = False
    adapter: Adapter | None = None


def import_owned(context: Resource, array: object, stream: StreamLike = None) -> tuple[Allocation, Region]:
    """Return an allocation that keeps an array alive, and the array's region in it.

    `stream` is made to wait for what the array's library has queued.
    """
    with Submission(resolve_stream(context, stream, [array]), context) as job:
        job.resources.clear()
        collect(job.state, frees=False)
        found = read_array(job, array)
        if found.adapter and not job.is_captured:
            _order_after_library(job, found.adapter)
        address, layout = found.region.covering()
        source = ExternalMemory(found.owner, address if found.is_on_host else None)
        return Allocation(context, address, layout, source, read_only=found.read_only), found.region


def import_for_call(job: Submission, array: object) -> Region:
    """Return an array's region, and see to it that the array is ready and stays valid for the job's work."""
    found = read_array(job, array)
    if found.adapter:
        use_library_arrays(job, found.adapter, [array])
    else:
        job.held.append(found.owner)
    return found.region


def use_library_arrays(job: Submission, adapter: Adapter, arrays: Sequence[object]) -> None:
    """Order a job after a library's current stream, and keep its arrays' memory from early reuse."""
    if job.capture:
        job.held += arrays
    elif not (job.is_captured or isinstance(job.target, LibraryStream)):
        if not _order_after_library(job, adapter):
            raise ConversionError(
                f"got an array of {adapter.name}, whose current stream is being captured into a graph. "
                'This work would run at once and be missing from the graph; pass stream="current"'
            )
        # Asking the library lets its allocator reuse the memory in stream order. Holding the array would not.
        ordinal, stream = job.state.device.ordinal, job.target.owner
        if job.is_on_own_stream or job.stream == raw.CU_STREAM_LEGACY:
            stream = None
        elif stream is None:
            stream = job.target
        job.held += [array for array in arrays if not adapter.record_use(array, ordinal, stream)]


def read_array(job: Submission, array: Any) -> ForeignArray:
    """Find an array's memory, and check that this context can use it.

    Unless an adapter reads it, the job's stream is made to wait for whatever its library is doing to it.
    """
    state = job.state
    refuse_mask(array)
    refuse_lazy_view(array)
    if (adapter := adapter_for(array)) and (described := adapter.describe(array, state.device.ordinal)):
        address, shape, strides, dtype = described
        layout = Layout.strided(shape, strides, canonical(_checked_dtype(array, dtype)))
        is_managed = bool(layout.nbytes) and memory_kind(state.cu, address) == "managed"
        if layout.nbytes:
            _check_context(state, array, address, is_managed=is_managed)
        return ForeignArray(Region(address, layout), False, array, is_managed, adapter)
    if is_host_tensor(array):
        # PyTorch may have queued a copy into a tensor that it pinned, so its current stream matters too.
        is_theirs = dlpack_device_type(array) == DL_PINNED
        return _read_pinned(state, array)._replace(adapter=adapter if is_theirs else None)
    stream = dlpack.UNORDERED if job.is_captured else job.stream
    if not hasattr(array, "__dlpack__"):
        return _read_interface(state, array, stream)
    if job.is_captured and type(array).__module__.startswith("jax"):
        stream = state.streams.own  # JAX takes -1 for a stream's handle. Graphs are launched here by default.
    return _read_dlpack(state, array, stream)


def _order_after_library(job: Submission, adapter: Adapter) -> bool:
    """Make a job's stream wait for a library's current stream. Return False if that is being captured."""
    state = job.state
    theirs = adapter.current_stream(state.device.ordinal) or raw.CU_STREAM_LEGACY
    if theirs == job.stream or (theirs == raw.CU_STREAM_LEGACY and job.is_on_own_stream):
        return True
    if state.calls.is_capturing(theirs):
        # The default stream is never captured. It only counts as that while a blocking stream is.
        return bool(theirs == raw.CU_STREAM_LEGACY)
    order_after(state.cu, job.stream, [theirs])
    return True


def refuse_lazy_view(array: Any) -> None:
    """Refuse a tensor that is negated or conjugated only by a flag.

    PyTorch's exports can lose that flag, so the tensor itself is asked.
    """
    for flag, verb, remedy in [
        ("is_neg", "negated", "resolve_neg"),
        ("is_conj", "conjugated", "resolve_conj"),
    ]:
        if callable(is_set := getattr(array, flag, None)) and is_set():
            raise ConversionError(
                f"got {describe(array)} that is lazily {verb}, so its memory does not hold its values; "
                f"pass its .{remedy}()"
            )


def _checked_dtype(array: object, dtype: Any) -> Any:
    try:
        dtype = dtype_named(dtype) if isinstance(dtype, str) else dtype
    except ArgumentError as error:
        raise ConversionError(f"cannot take {describe(array)}: {error}") from None
    if not is_native(dtype):
        raise ConversionError(f"got {describe(array)} in the other byte order")
    return dtype


def _read_dlpack(state: ContextState, array: Any, stream: int) -> ForeignArray:
    device_type = dlpack_device_type(array)
    if device_type not in (DL_CUDA, DL_MANAGED):
        raise ConversionError(f"got {describe(array)} on a device that is not CUDA's")
    if device_type == DL_CUDA:
        _check_device(state, array, array.__dlpack_device__()[1])
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=dlpack.VERSION)
        except TypeError:  # The producer is older than DLPack 1.
            capsule = array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        if isinstance(getattr(array, "dtype", None), np.dtype) and array.dtype.names:
            return _read_interface(state, array, stream)  # DLPack has no records.
        raise ConversionError(f"got {describe(array)} that will not be shared: {error}") from None

    # The capsule is kept unused, so its own destructor will call the deleter.
    tensor, versioned = dlpack.inside(capsule)
    dtype, shape = dlpack.dtype_of(tensor), tensor.shape[: tensor.ndim] if tensor.ndim else []
    # CuPy 14 divides a negative stride as if it were unsigned. In 64 bits, as in C, that cancels out.
    steps = tensor.strides[: tensor.ndim] if tensor.strides else None
    strides = steps and [ctypes.c_int64(step * dtype.itemsize).value for step in steps]
    region = Region((tensor.data or 0) + tensor.byte_offset, Layout.strided(shape, strides, dtype))
    if region.layout.nbytes:
        _check_context(state, array, region.address, is_managed=device_type == DL_MANAGED)
    is_read_only = bool(versioned and versioned.flags & dlpack.READ_ONLY)
    return ForeignArray(region, is_read_only, (capsule, array), tensor.device_type == DL_MANAGED)


def _read_interface(state: ContextState, array: object, stream: int) -> ForeignArray:
    interface = getattr(array, "__cuda_array_interface__", None)
    if not isinstance(interface, dict):
        raise ConversionError(
            f"takes an array with DLPack or the CUDA array interface, got {describe(array)}"
        )
    try:
        (address, is_read_only), dtype = interface["data"], np.dtype(interface["typestr"])
        address = exact_address(0 if address is None else address)
        if dtype.kind == "V" and "descr" in interface and interface["descr"] != dtype.descr:
            dtype = np.lib.format.descr_to_dtype(interface["descr"])
        layout = Layout.strided(interface["shape"], interface.get("strides"), dtype)
    except (KeyError, TypeError, ValueError) as error:
        raise ConversionError(
            f"got {describe(array)} whose CUDA array interface is malformed: {error!r}"
        ) from None
    if interface.get("mask") is not None:
        raise ConversionError(f"got {describe(array)} with a mask, which the device would not see")
    if interface.get("stream") == 0:
        raise ConversionError(
            f"got {describe(array)} whose CUDA array interface names the ambiguous stream 0"
        )
    _checked_dtype(array, dtype)
    if layout.nbytes:
        _check_memory(state, array, address)
    theirs = interface.get("stream")
    if theirs and stream not in (theirs, dlpack.UNORDERED) and not state.calls.is_capturing(theirs):
        order_after(state.cu, stream, [theirs])
    return ForeignArray(Region(address, layout), bool(is_read_only), array)


def _read_pinned(state: ContextState, original: object) -> ForeignArray:
    array = view_on_host(original)
    region = Region(array.ctypes.data, Layout.strided(array.shape, array.strides, array.dtype))
    extent = region.extent
    if pointer_attribute(state.cu, raw.CU_POINTER_ATTRIBUTE_DEVICE_POINTER, extent.start) != extent.start:
        raise ConversionError(
            f"got {describe(original)} that is not pinned; ctx.upload copies it, and ctx.register pins it"
        )
    _checked_dtype(original, array.dtype)
    if driver_range(state.cu, extent.start).stop < extent.stop:
        raise ConversionError(
            f"got {describe(original)} that is not pinned in one piece; register all of it at once"
        )
    return ForeignArray(region, not array.flags.writeable, (array, original), is_on_host=True)


def _check_memory(state: ContextState, array: object, address: int) -> None:
    """Ask the driver where the memory is. Unlike DLPack, the CUDA array interface does not say."""
    if (kind := memory_kind(state.cu, address)) is None:
        explanation = explain_address(state.cu, address)
        raise ConversionError(f"got {describe(array)} whose memory the driver does not know: {explanation}")
    if kind == "device":
        _check_device(
            state, array, pointer_attribute(state.cu, raw.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        )
    if kind != "pinned":
        _check_context(state, array, address, is_managed=kind == "managed")


def _check_context(state: ContextState, array: object, address: int, *, is_managed: bool) -> None:
    """Refuse an array of another context.

    Its library orders work only there, so this one could read stale data.
    """
    home = pointer_attribute(state.cu, raw.CU_POINTER_ATTRIBUTE_CONTEXT, address)
    # Pooled and mapped memory is in no context. It counts as the primary one's, where the CUDA runtime works.
    if home != state.handle and not (state.is_primary and (is_managed or not home)):
        theirs = "Context.current() while that one is current" if state.is_primary else "rawcuda.Context()"
        raise ConversionError(
            f"got {describe(array)} of another context, whose work cannot be ordered with ours; use {theirs}"
        )


def _check_device(state: ContextState, array: object, ordinal: int | None) -> None:
    if ordinal != state.device.ordinal:
        raise ConversionError(
            f"got {describe(array)} on device {ordinal}, but this context is on {state.device!r}"
        )
