"""Makes new allocations that start with a copy of a host array."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.memory.device_memory import allocate, allocate_device_memory, reuse_freed_block
from rawcuda.core.transfer import copy, small_copy
from rawcuda.core.transfer.host_source import convert_in_order
from rawcuda.core.types.conversion import array_of, typed_array
from rawcuda.core.types.dtypes import Array, DType, device_dtype
from rawcuda.core.types.layout import Layout, Order
from rawcuda.core.types.numbers import error_prefix
from rawcuda.errors import CudaError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def upload(
    context: Resource, array: object, dtype: DTypeLike | None, order: Order, pitched: bool
) -> Allocation:
    """Return new device memory that holds a copy of a host array."""
    if (
        type(array) is np.ndarray
        and dtype is None
        and type(order) is str
        and order == "C"
        and not pitched
        and small_copy.is_small_and_plain(array)
        and (layout := _plain_layout(array.shape, array.dtype))
    ):
        return _upload_small(context, array, layout)
    content = convert_in_order(context, array, partial(host_content, dtype=dtype))
    return filled(allocate(context, Layout.packed(content.shape, content.dtype, order), pitched), content)


def host_content(array: object, dtype: DTypeLike | None) -> Array:
    """Return what a user gave to `upload` as an array in native byte order."""
    with error_prefix("upload"):
        return typed_array(array) if dtype is None else array_of(array, device_dtype(dtype))


def filled(allocation: Allocation, content: Array) -> Allocation:
    """Write an array to a new allocation, and return the allocation. If the write fails, close it."""
    try:
        with allocation.activated():
            copy.write(allocation.state, allocation.region, content)
    except BaseException:
        allocation.close()
        collect(allocation.state)
        raise
    return allocation


def _upload_small(context: Resource, array: Array, layout: Layout) -> Allocation:
    """A small copy takes about as long to arrive as its `Allocation` takes to make, so the two overlap."""
    state, in_transit, own_stream = context.state, None, context.state.streams.own_param
    with context.activated():
        reused = reuse_freed_block(state, array.nbytes)  # This succeeds only if the device is idle.
        source = reused or allocate_device_memory(state, layout)
        try:
            if (reused and not state.streams.shared) or state.streams.is_own_stream_alone_and_idle():
                in_transit = small_copy.start_upload(state, source.address, array)
            allocation = Allocation(context, source.address, layout, source)
        except CudaError:
            Allocation(context, source.address, layout, source).close()
            raise
        finally:
            has_arrived = in_transit is not None and not state.calls.synchronize_stream(own_stream)
    return allocation if has_arrived else filled(allocation, array)


@lru_cache(maxsize=1024)
def _plain_layout(shape: tuple[int, ...], dtype: DType) -> Layout | None:
    """Return the layout of an array whose bytes can go to a device as they are, or else None."""
    return Layout.packed(shape, dtype) if dtype.isnative and not dtype.hasobject else None
