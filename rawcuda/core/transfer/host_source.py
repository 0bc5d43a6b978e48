"""Reads a host array no sooner than the copy that it is for.

Queued work can still be writing an array in pinned or managed memory. That is harmless if the driver copies
the array, because its copy comes after that work. But if the host has to convert or rearrange the array
first, it must wait for that work itself.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import wait_for_our_work, wait_for_stream
from rawcuda.core.memory.pointer_queries import memory_kind
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.transfer import copy
from rawcuda.core.types.conversion import view_on_host
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Region
from rawcuda.core.types.location import is_host_tensor


def convert_in_order(
    user: Resource, value: object, convert: Callable[[object], Array], stream: int | None = None
) -> Array:
    """Return `convert(value)`, for a synchronous copy that comes after `stream` or all of rawcuda's work."""
    content, state = convert(value), user.state
    if content is value or _is_view_of(content, value) or not device_can_write(state, value):
        return content
    with user.activated():
        if stream is None:
            wait_for_our_work(state)
        else:
            wait_for_stream(state, stream)
    return convert(value)


def queue_write(job: Submission, target: Region, value: object, convert: Callable[[object], Array]) -> None:
    """Queue a copy of `convert(value)` to the device."""
    content = convert(value)
    is_converted = not _is_view_of(content, value)
    if is_converted and content.size:
        job.refuse_in_foreign_capture("a converted copy; pass an array of the buffer's dtype, and keep it")
    is_read_now = is_converted or not copy.is_arranged_like(target.layout, content)
    if is_read_now and not job.is_captured and device_can_write(job.state, value):
        wait_for_stream(job.state, job.stream)
        content = convert(value)
    copy.queue_write(job, target, content)


def device_can_write(state: ContextState, value: object) -> bool:
    """Return whether a host array, or any array in nested lists, is in pinned or managed memory."""
    return any(memory_kind(state.cu, array.ctypes.data) for array in _arrays_in(value))


def _arrays_in(value: object) -> Iterator[Array]:
    """Yield the arrays in a value. It has been converted already, so its lists are known to end."""
    if isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int | float):
                yield from _arrays_in(item)
    elif (array := _memory_of(value)) is not None:
        yield array


def _is_view_of(content: Array, value: object) -> bool:
    return (original := _memory_of(value)) is not None and np.may_share_memory(content, original)


def _memory_of(value: object) -> Array | None:
    """Return a view of the memory that holds a value, or None if it is a number, a list or the like."""
    if isinstance(value, ctypes.Array) or (isinstance(value, memoryview) and value.c_contiguous):
        # NumPy cannot read every format that these can have.
        return np.frombuffer(cast(memoryview, value), np.uint8)
    has_memory = isinstance(value, np.ndarray | memoryview) or is_host_tensor(value)
    return view_on_host(value) if has_memory else None
