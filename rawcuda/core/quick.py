"""Small copies of plain arrays on an idle device, where Python's overhead would be most of the cost.

Each declines whatever is unusual, a failure included. The general path then does the work, or explains.
"""

from __future__ import annotations

from ctypes import byref, c_char, c_void_p
from typing import TYPE_CHECKING

import numpy as np

from rawcuda.core.state import ContextState
from rawcuda.core.transfer import LEAST_STAGED_BYTES
from rawcuda.core.values import Array
from rawcuda.core.waiting import is_idle

if TYPE_CHECKING:
    from rawcuda.core.buffer import Buffer

# To copy this much costs less than asking NumPy for an address.
_MOST_COPIED_BYTES = 8192
_ready = c_void_p.from_param


def write(buffer: Buffer, array: object) -> bool:
    memory, layout, nbytes = buffer._resource, buffer._layout, buffer._run
    state, held = memory.state, memory.lease
    if not (
        type(array) is np.ndarray
        and 0 < nbytes < LEAST_STAGED_BYTES
        and array.shape == layout.shape
        and array.dtype == layout.dtype
        and (nbytes <= _MOST_COPIED_BYTES or array.flags.c_contiguous)
        and held
        and not (buffer._own_fate or memory.read_only)
        and state.is_alive()
        and is_idle(state)
    ):
        return False
    return send(state, buffer._address, array, nbytes) and not state.calls.wait(state.ready_stream)


def send(state: ContextState, address: int, array: Array, nbytes: int) -> bool:
    """Start a copy on the context's own stream. The caller waits for it."""
    source = array.tobytes() if nbytes <= _MOST_COPIED_BYTES else _start_of(array)
    return not state.calls.to_device(_ready(address), source, _ready(nbytes), state.ready_stream)


def read(buffer: Buffer) -> Array | None:
    memory, layout, nbytes = buffer._resource, buffer._layout, buffer._run
    state, held = memory.state, memory.lease
    if not (
        0 < nbytes < LEAST_STAGED_BYTES
        and held
        and not buffer._own_fate
        and state.is_alive()
        and is_idle(state)
    ):
        return None
    calls, stream = state.calls, state.ready_stream
    array = np.empty(layout.shape, layout.dtype)
    target = _start_of(array)
    return (
        None
        if calls.to_host(target, _ready(buffer._address), _ready(nbytes), stream) or calls.wait(stream)
        else array
    )


def _start_of(array: Array) -> object:
    try:
        return byref(c_char.from_buffer(array))  # type: ignore[arg-type, unused-ignore]
    except (TypeError, ValueError):  # it is read-only, or its dtype has no buffer format
        return _ready(array.ctypes.data)
