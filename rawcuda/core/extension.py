"""What rawcuda's other layers may use of the core, besides its public classes and `core.types`.

This is not public API. It exists so that `trees`, `keeper` and `debug` depend on one small surface, and never
on the private attributes of the core's objects. It offers:

- accessors that lead from a public object to its resource, and back;
- the base classes for a new kind of memory (`MemorySource`), of contents (`Contents`) and of struct
  (`DeviceStruct`);
- allocation, synchronous reads and writes, waits, and the release queue;
- what is live in the process, for debugging.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from rawcuda.core.buffer import Buffer, as_buffer_if_foreign, buffer_over, require_as_pointer
from rawcuda.core.device import api_of, primary_handle
from rawcuda.core.device_struct import DeviceStruct
from rawcuda.core.global_variable import Global
from rawcuda.core.launch.config import LaunchConfig, LaunchOptions
from rawcuda.core.lifetime.barrier import ContextBarrier
from rawcuda.core.lifetime.closeable import Closeable, ProcessBound, closed_on_error
from rawcuda.core.lifetime.context_state import STATES, ContextState, alive
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.fast_calls import FastCalls
from rawcuda.core.lifetime.lease import Lease
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.lifetime.synchronize import poll_until_done, raise_callback_error, wait_for_our_work
from rawcuda.core.loading.global_pointers import MAX_SEARCHED_BYTES, GlobalSymbol
from rawcuda.core.loading.loaded_module import LoadedModule, loaded_modules
from rawcuda.core.memory import virtual
from rawcuda.core.memory.allocation import Allocation, Contents
from rawcuda.core.memory.device_memory import allocate, out_of_memory_error, retry_after_oom
from rawcuda.core.memory.pointer_queries import memory_kind, pointer_attribute
from rawcuda.core.memory.source import MemorySource
from rawcuda.core.transfer import copy
from rawcuda.core.transfer.staged_copy import CHUNK_BYTES, Staging, copy_pieces
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Region

if TYPE_CHECKING:
    from rawcuda.core.graphs.outline import Step

__all__ = [
    "CHUNK_BYTES",
    "MAX_SEARCHED_BYTES",
    "STATES",
    "Allocation",
    "Closeable",
    "Contents",
    "ContextBarrier",
    "ContextState",
    "DeviceStruct",
    "FastCalls",
    "GlobalSymbol",
    "LaunchConfig",
    "LaunchOptions",
    "LoadedModule",
    "MemorySource",
    "ProcessBound",
    "Resource",
    "acquire_lease",
    "alive",
    "allocate",
    "api_of",
    "as_buffer_if_foreign",
    "buffer_over",
    "closed_on_error",
    "closed_reason",
    "collect",
    "copy_pieces",
    "is_view",
    "label_of",
    "loaded_modules",
    "memory_kind",
    "out_of_memory_error",
    "outline_if_graph",
    "parts_of_global",
    "pointer_attribute",
    "poll_until_done",
    "primary_handle",
    "raise_callback_error",
    "read_region",
    "region_of",
    "require_as_pointer",
    "require_in_context",
    "resource_of",
    "retry_after_oom",
    "staging_addresses",
    "virtual",
    "wait_for_earlier_work",
    "wait_for_our_work",
    "write_region",
]

_Resource = TypeVar("_Resource", bound=Resource)


def resource_of(closeable: Closeable[_Resource]) -> _Resource:
    """Return the resource of a context, buffer, module or the like. A buffer's is its `Allocation`."""
    return closeable._resource


def acquire_lease(closeable: Closeable[Resource]) -> Lease:
    """Return a reference that keeps the driver object alive through a `close()`. Raises ClosedError."""
    return closeable._acquire_lease()


def closed_reason(closeable: Closeable[Resource]) -> str:
    """Return how an object was closed, such as "was closed with its context", or "" if it is open."""
    return closeable._closed_reason


def region_of(buffer: Buffer) -> Region:
    """Return a buffer's address and layout, even if it is closed."""
    return buffer._region


def label_of(buffer: Buffer) -> str:
    """Return the name that messages give a buffer, such as "a view (float32[4])"."""
    return buffer._label


def is_view(buffer: Buffer) -> bool:
    return buffer._is_view


def require_in_context(buffer: Buffer, state: ContextState) -> None:
    """Raise ConversionError if a buffer belongs to another context, and ClosedError if it is closed."""
    buffer._check_context(state)


def outline_if_graph(thing: object, max_steps: int) -> tuple[list[Step], bool] | None:
    """Return a graph's first steps and whether it has more, or None for anything but a graph."""
    from rawcuda.core.graph import Graph
    from rawcuda.core.graphs.outline import outline

    return outline(thing._resource, max_steps) if isinstance(thing, Graph) else None


def parts_of_global(variable: Global) -> tuple[LoadedModule, GlobalSymbol, Allocation]:
    """Return a global's module, its symbol, and the allocation that stands for its memory."""
    return variable._module, variable._place, variable._allocation


def wait_for_earlier_work(owner: Resource) -> None:
    """Wait for rawcuda's work in a resource's context. Do this before reading arrays that it may write."""
    with owner.activated():
        wait_for_our_work(owner.state)


def read_region(owner: Resource, region: Region) -> Array:
    """Wait for rawcuda's work, and return what a region of an allocation or a module holds."""
    with owner.activated():
        return copy.read(owner.state, region)


def write_region(owner: Resource, region: Region, array: Array) -> None:
    """Wait for rawcuda's work, and copy an array to a region of an allocation or a module."""
    with owner.activated():
        copy.write(owner.state, region, array)


def staging_addresses(state: ContextState) -> list[int]:
    """Return the pinned memory that a context keeps for large copies."""
    return [pair[0].address for pair in state.part(Staging).pairs]
