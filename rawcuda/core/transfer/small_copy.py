"""Small copies of plain arrays on an idle device, where Python's overhead would be most of the cost.

Each function declines whatever is unusual, including a failure. The general path in `copy` then does the
work, or explains what is wrong.
"""

from __future__ import annotations

from ctypes import byref, c_char

import numpy as np

from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.fast_calls import as_param
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.transfer.staged_copy import MIN_STAGED_BYTES
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Layout

# Copying this many bytes on the host costs less than asking NumPy for the array's address.
_MAX_COPIED_BYTES = 8192


def is_small_and_plain(array: Array) -> bool:
    """Return whether an array is small, is in C order without gaps, and has no fields."""
    return 0 < array.nbytes < MIN_STAGED_BYTES and array.flags.c_contiguous and array.dtype.names is None


def try_write(allocation: Allocation, address: int, layout: Layout, array: object) -> bool:
    """Copy an array that has exactly this layout to the device."""
    state, lease = allocation.state, allocation.lease
    if not (
        lease
        and not allocation.read_only
        and type(array) is np.ndarray
        and array.shape == layout.shape
        and array.strides == layout.strides
        and array.dtype == layout.dtype
        and is_small_and_plain(array)
        and state.is_alive()
        and state.streams.is_own_stream_alone_and_idle()
    ):
        return False
    # An asynchronous copy disturbs no capture, so the mode is changed only while the bytes are on their way.
    source, calls = start_upload(state, address, array), state.calls
    return source is not None and not calls.relaxed(calls.synchronize_stream, state.streams.own_param)


def start_upload(state: ContextState, address: int, array: Array) -> object | None:
    """Queue a copy on the context's own stream, and return its source, or None if the driver refused it.

    The caller must keep the source until it has waited for the stream, because it may be a temporary copy.
    """
    nbytes = array.nbytes
    source = array.tobytes() if nbytes <= _MAX_COPIED_BYTES else _start_of(array)
    failed = state.calls.copy_to_device(as_param(address), source, as_param(nbytes), state.streams.own_param)
    return None if failed else source


def try_read(allocation: Allocation, address: int, layout: Layout) -> Array | None:
    """Return the content of contiguous memory in a new array."""
    state, lease, (shape, strides, dtype, _, _) = allocation.state, allocation.lease, layout
    # This is the size if the layout is contiguous. Testing it first avoids making a large array in vain.
    nbytes = shape[0] * strides[0] if shape else dtype.itemsize
    if not (
        lease
        and 0 < nbytes < MIN_STAGED_BYTES
        and 0 not in strides
        and dtype.names is None
        and state.is_alive()
        and state.streams.is_own_stream_alone_and_idle()
    ):
        return None
    array, calls, stream = np.empty(shape, dtype), state.calls, state.streams.own_param
    if array.strides != strides or calls.copy_to_host(
        _start_of(array), as_param(address), as_param(nbytes), stream
    ):
        return None
    return None if calls.relaxed(calls.synchronize_stream, stream) else array


def _start_of(array: Array) -> object:
    """Return the address of a contiguous array as an argument for a bare function."""
    try:
        return byref(c_char.from_buffer(array))  # type: ignore[arg-type, unused-ignore]
    except (TypeError, ValueError):
        # The array is read-only, or the buffer protocol has no format for its dtype.
        return as_param(array.ctypes.data)
