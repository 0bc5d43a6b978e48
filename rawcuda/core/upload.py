"""New buffers that start with a copy of a host array."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rawcuda.core import quick
from rawcuda.core.allocation import allocate, new_block, own_block
from rawcuda.core.buffer import Buffer
from rawcuda.core.collector import reclaim
from rawcuda.core.layout import Layout, Order, layout_of_array
from rawcuda.core.lifetime import Resource
from rawcuda.core.transfer import LEAST_STAGED_BYTES
from rawcuda.core.values import Array, array_of, blame, device_dtype, typed_array
from rawcuda.core.waiting import is_idle

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def upload(context: Resource, array: object, dtype: DTypeLike | None, order: Order, pitched: bool) -> Buffer:
    if (
        type(array) is np.ndarray
        and dtype is None
        and order == "C"
        and not pitched
        and 0 < array.nbytes < LEAST_STAGED_BYTES
        and array.flags.c_contiguous
        and (layout := layout_of_array(array.shape, array.dtype))
    ):
        return _overlapped(context, array, layout)
    content = content_of(array, dtype)
    layout = Layout.packed(content.shape, content.dtype, order)
    return filled(Buffer(allocate(context, layout, pitched)), content)


def content_of(array: object, dtype: DTypeLike | None) -> Array:
    with blame("upload"):
        return typed_array(array) if dtype is None else array_of(array, device_dtype(dtype))


def filled(buffer: Buffer, content: Array) -> Buffer:
    with buffer._closed_on_error():
        buffer.write(content)
    return buffer


def _overlapped(context: Resource, array: Array, layout: Layout) -> Buffer:
    """A small copy takes about as long to arrive as its `Buffer` does to make, so the two go on at once."""
    state, nbytes = context.state, array.nbytes
    with context.use():
        reused = reclaim(state, nbytes)  # only ever on an idle device
        address = reused or new_block(state, layout)
        try:
            is_sent = (reused or is_idle(state)) and quick.send(state, address, array, nbytes)
        finally:
            buffer = Buffer(own_block(context, address, layout))
        if is_sent and not state.calls.wait(state.ready_stream):
            return buffer
    return filled(buffer, array)
