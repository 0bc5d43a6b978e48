"""Streams that run on some of the device's multiprocessors. Each has a green context of its own."""

from __future__ import annotations

import threading
from ctypes import c_uint
from functools import partial
from typing import Any

from rawcuda import raw
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.ordering.streams import TrackedStream, destroy_stream
from rawcuda.core.types.numbers import as_integer
from rawcuda.errors import ArgumentError, DriverError
from rawcuda.text import counted, describe


class _Partition:
    """The smallest groups into which a device's multiprocessors divide, and how many streams use each."""

    def __init__(self, state: ContextState) -> None:
        self._state, self._whole = state, raw.CUdevResource()
        state.cu.cuDeviceGetDevResource(state.device.handle, self._whole, raw.CU_DEV_RESOURCE_TYPE_SM)
        self._groups = self._split(1)
        self._users = [0] * len(self._groups)
        self._lock = threading.RLock()

    def take(self, count: int) -> tuple[list[Any], list[int]]:
        """Return resources with exactly `count` multiprocessors, and what `give_back` takes for them.

        The groups that are least used come first, so streams share no multiprocessor until they must.
        """
        total, size = self._whole.sm.smCount, self._groups[0].sm.smCount
        if not count % size and count // size <= len(self._groups):
            with self._lock:
                chosen = sorted(range(len(self._groups)), key=self._users.__getitem__)[: count // size]
                for index in chosen:
                    self._users[index] += 1
            return [self._groups[index] for index in chosen], chosen
        smallest = self._split(count)[0]
        if smallest.sm.smCount != count:
            raise ArgumentError(
                f"{self._state.device.name} gives out its {total} multiprocessors in groups of {size}, so a "
                f"stream cannot have {count}; the next possible number is {smallest.sm.smCount}"
            )
        return [smallest], []

    def give_back(self, chosen: list[int]) -> None:
        with self._lock:
            for index in chosen:
                self._users[index] -= 1

    def _split(self, at_least: int) -> list[Any]:
        """Divide the device into equal groups. If it cannot be divided so, it is itself the only group."""
        total = self._whole.sm.smCount
        groups, count = (raw.CUdevResource * total)(), c_uint(total)
        status = self._state.cu.unchecked.cuDevSmResourceSplitByCount(
            groups, count, self._whole, None, 0, at_least
        )
        return [self._whole] if status or not count.value else groups[: count.value]


def create_green_stream(context: Resource, multiprocessors: Any, priority: int) -> TrackedStream:
    """Create a stream on exactly this many multiprocessors. The context must be current."""
    state, cu = context.state, context.state.cu
    count = _checked_count(state, multiprocessors)
    partition = state.part(_Partition)
    resources, chosen = partition.take(count)
    description, green, stream = raw.CUdevResourceDesc(), raw.CUgreenCtx(), raw.CUstream()
    destroy = partial(_destroy, state, stream, green, chosen)
    try:
        cu.cuDevResourceGenerateDesc(
            description, (raw.CUdevResource * len(resources))(*resources), len(resources)
        )
        cu.cuGreenCtxCreate(green, description, state.device.handle, raw.CU_GREEN_CTX_DEFAULT_STREAM)
        cu.cuGreenCtxStreamCreate(stream, green, raw.CU_STREAM_NON_BLOCKING, priority)
        cu.cuStreamGetCtx(stream, green_context := raw.CUcontext())
    except BaseException:
        destroy()
        raise
    tracked = TrackedStream(context, stream.value or 0, destroy)
    tracked.green_context = green_context.value or 0
    return tracked


def _checked_count(state: ContextState, multiprocessors: Any) -> int:
    total = state.device_attribute(raw.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    count = as_integer(multiprocessors)
    if count is None or count < 1 or isinstance(multiprocessors, bool):
        raise ArgumentError(f"multiprocessors takes a positive integer, got {describe(multiprocessors)}")
    if state.capabilities.host_address or not state.cu.supports("cuGreenCtxStreamCreate"):
        raise DriverError(
            "a stream on part of the device needs green contexts, which need a GPU with a driver for "
            f"CUDA 12.5 or later; this is {state.cu.driver.location}"
        )
    if not state.is_primary:
        raise ArgumentError(
            "a green context is a part of the device's primary context, so a context from Context.create() "
            "cannot have a stream on part of the device; use rawcuda.Context()"
        )
    if count > total:
        raise ArgumentError(
            f"{state.device.name} has {counted(total, 'multiprocessor')}, so a stream cannot have {count}"
        )
    return count


def _destroy(state: ContextState, stream: raw.CUstream, green: raw.CUgreenCtx, chosen: list[int]) -> None:
    state.part(_Partition).give_back(chosen)
    if stream:
        destroy_stream(state, stream.value or 0)
    if green:
        state.call(state.cu.cuGreenCtxDestroy, green)
