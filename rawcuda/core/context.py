"""Contexts, through which everything else is made."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from ctypes import c_size_t
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rawcuda import raw
from rawcuda.core.buffer import Buffer, as_buffer, buffer_over
from rawcuda.core.device import Device, api_of, as_device, devices, primary_handle
from rawcuda.core.event import Event, create_event
from rawcuda.core.lifetime import synchronize
from rawcuda.core.lifetime.closeable import Closeable, closed_on_error
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.lease import ReleaseOrder
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory import external
from rawcuda.core.memory.allocation import find_allocation
from rawcuda.core.memory.device_memory import allocate
from rawcuda.core.ordering.events import SpareEvents
from rawcuda.core.ordering.streams import StreamLike, resolve_stream
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.stream import Stream, create_stream, wrap_stream
from rawcuda.core.transfer import copy
from rawcuda.core.transfer.upload import upload
from rawcuda.core.types.dtypes import Array, warn_if_byte_order_is_lost
from rawcuda.core.types.layout import Layout, Order, ShapeLike
from rawcuda.core.types.location import exact_address
from rawcuda.core.types.numbers import error_prefix
from rawcuda.errors import ArgumentError
from rawcuda.raw.calls import explain_address, refusal
from rawcuda.text import describe

# Most features are imported by their methods, so that `import rawcuda` stays fast.
if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from rawcuda.core.graph import Graph
    from rawcuda.core.limits import Limits
    from rawcuda.core.module import Module
    from rawcuda.core.pool import Pool
    from rawcuda.core.reservation import Reservation
    from rawcuda.core.resident import Resident
    from rawcuda.core.texture import Surface, Texture


class _ContextRetain(Resource):
    """One `Context` object's share in a driver context."""

    noun = "context"
    close_waits = True

    def dependents(self) -> Iterable[Resource]:
        return [*super().dependents(), *self.state.part(SpareEvents).events_of(self)]


class BaseContext(Closeable[Resource]):
    """The part of `rawcuda.Context` that makes the core's objects."""

    __slots__ = ()

    def __init__(self, device: int | Device = 0, *, driver: str | raw.Driver | None = None) -> None:
        device = as_device(device, driver)
        cu = api_of(device)
        cu.cuDevicePrimaryCtxRetain(handle := raw.CUcontext(), device.handle)
        self._retain(device, handle, partial(cu.cuDevicePrimaryCtxRelease, device.handle), is_primary=True)

    @classmethod
    def create(
        cls, device: int | Device = 0, *, flags: int = 0, driver: str | raw.Driver | None = None
    ) -> Self:
        """Create a private context. `flags` are the driver's `CU_CTX_*`."""
        device = as_device(device, driver)
        cu = api_of(device)
        collect()
        cu.cuCtxCreate_v3020(handle := raw.CUcontext(), flags, device.handle)
        cu.unchecked.cuCtxPopCurrent(raw.CUcontext())
        return cls.__new__(cls)._retain(device, handle, partial(cu.cuCtxDestroy, handle), is_primary=False)

    @classmethod
    def current(cls, *, driver: str | raw.Driver | None = None) -> Self:
        """Borrow the context that is current in this thread. Closing the result leaves that context alone."""
        candidates, cu = devices(driver=driver), raw.load(driver)
        cu.cuCtxGetCurrent(handle := raw.CUcontext())
        if not handle:
            message = "this thread has no current context; rawcuda.Context() gives the primary one"
            raise refusal(message, raw.CUDA_ERROR_INVALID_CONTEXT)
        cu.cuCtxGetDevice(found := raw.CUdevice())
        device = next(device for device in candidates if device.handle == found.value)
        is_primary = handle.value == primary_handle(cu, device.handle)
        return cls.__new__(cls)._retain(device, handle, None, is_primary=is_primary)

    @property
    def device(self) -> Device:
        """The device that the context is on."""
        return self._resource.state.device

    @property
    def handle(self) -> int:
        """The `CUcontext`."""
        with self._resource.activated():
            return self._resource.state.handle

    @property
    def stream(self) -> Stream:
        """The stream that gets work when no other is named.

        It is ordered with other libraries' default stream.
        """
        return Stream(self._resource)

    @property
    def limits(self) -> Limits:
        """The `CU_LIMIT_*`, to read or assign, as in `ctx.limits["malloc_heap_size"] = 2**28`."""
        from rawcuda.core.limits import Limits

        return Limits(self._resource)

    @property
    def resident(self) -> Resident:
        """Keeps buffers and modules alive by name, for every `Context` on this driver context."""
        from rawcuda.core.resident import Resident

        return Resident(self._resource)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the thread's current context for a `with` block of raw or other libraries' calls."""
        with self._resource.state.activated(self._resource, relaxed=False):
            yield

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for all the work in the context, including other libraries'.

        `timeout`, in seconds, limits the wait for rawcuda's streams and the default stream.
        """
        state = self._resource.state
        with self._resource.activated():
            synchronize.wait_for_our_work(state, timeout, default_too=True)
            collect(state)
            for hoarder in list(state.hoarders):
                hoarder.release_excess()
            synchronize.wait_for_context(state)
        collect(state)
        synchronize.raise_callback_error(state)

    def free_bytes(self) -> int:
        """Return how much device memory the driver says is free."""
        with self._resource.activated() as cu:
            collect(self._resource.state)
            cu.cuMemGetInfo(free := c_size_t(), c_size_t())
        return free.value

    def alloc(
        self, shape: ShapeLike, dtype: DTypeLike, *, order: Order = "C", pitched: bool = False
    ) -> Buffer:
        """Return a buffer of undefined content.

        If `pitched`, each row is padded to start at a fast address.
        """
        return Buffer(allocate(self._resource, Layout.packed(shape, dtype, order), pitched))

    def zeros(
        self,
        shape: ShapeLike,
        dtype: DTypeLike,
        *,
        order: Order = "C",
        pitched: bool = False,
        stream: StreamLike = None,
    ) -> Buffer:
        """Return a buffer whose bytes are all set to zero, asynchronously."""
        target = resolve_stream(self._resource, stream)
        buffer = self.alloc(shape, dtype, order=order, pitched=pitched)
        with closed_on_error(buffer), Submission(target, buffer._resource) as job:
            copy.fill(job.state, buffer._region, bytes(buffer.dtype.itemsize), job.stream)
        return buffer

    def upload(
        self, array: object, dtype: DTypeLike | None = None, *, order: Order = "C", pitched: bool = False
    ) -> Buffer:
        """Return a buffer with a copy of a host array of any library.

        Python numbers and lists need a `dtype`.
        """
        return Buffer(upload(self._resource, array, dtype, order, pitched))

    def as_buffer(self, array: object, *, stream: StreamLike = None) -> Buffer:
        """Return another library's device array, or a pinned one, as a buffer that keeps it alive.

        Nothing is copied. `stream` is made to wait for what that library has queued on the array.
        """
        with error_prefix("as_buffer"):
            if isinstance(array, Buffer):
                array._check_context(self._resource.state)
                return array
            return as_buffer(self._resource, array, stream)

    def pinned(self, shape: ShapeLike, dtype: DTypeLike, *, order: Order = "C") -> Array:
        """Return a NumPy array of undefined content in pinned host memory. It stays valid after `close()`."""
        from rawcuda.core.memory.host_memory import allocate_pinned

        return allocate_pinned(self._resource, Layout.packed(shape, dtype, order))

    def register(self, array: Array) -> Buffer:
        """Pin an existing array, and return a buffer through which kernels use it.

        Closing the buffer unpins it.
        """
        from rawcuda.core.memory.host_memory import register

        return Buffer(register(self._resource, array))

    def alloc_managed(self, shape: ShapeLike, dtype: DTypeLike, *, order: Order = "C") -> Buffer:
        """Return a buffer whose pages move to whichever side uses them. See its `as_array` and `prefetch`."""
        from rawcuda.core.memory.host_memory import allocate_managed

        return Buffer(allocate_managed(self._resource, Layout.packed(shape, dtype, order)))

    def create_pool(self, *, stream: StreamLike = None, keep_bytes: int = 1 << 30) -> Pool:
        """Return a pool that works in a stream's order, and keeps about `keep_bytes` of unused memory."""
        from rawcuda.core.pool import Pool

        return Pool(self._resource, stream, keep_bytes)

    def reserve(self, max_shape: ShapeLike, dtype: DTypeLike) -> Reservation:
        """Reserve addresses for an array that grows in place. It takes no memory until it is resized."""
        from rawcuda.core.reservation import Reservation

        return Reservation(self._resource, Layout.packed(max_shape, dtype))

    def texture(
        self,
        data: object,
        *,
        filter: str = "nearest",
        address: str | Sequence[str] = "clamp",
        normalized: bool = False,
        channels: int | None = None,
        as_float: bool = False,
    ) -> Texture:
        """Return a texture with a copy of a host array, or one over a device array or a surface.

        `filter` is "nearest" or "linear". `address` says what lies outside: "clamp", "border", "wrap" or
        "mirror", for all dimensions or for each. If `normalized`, coordinates run from 0 to 1. With 2 or 4
        `channels`, the last axis holds them. `as_float` scales 8-bit and 16-bit integers to at most 1.
        """
        from rawcuda.core.texture import Texture
        from rawcuda.core.types.sampling import Sampling

        return Texture(self._resource, data, channels, Sampling(filter, address, normalized, as_float))

    def surface(self, shape: ShapeLike, dtype: DTypeLike, *, channels: int = 1) -> Surface:
        """Return a surface of undefined content. With 2 or 4 `channels`, the last axis holds them."""
        from rawcuda.core.texture import Surface

        return Surface(self._resource, Layout.packed(shape, dtype), channels)

    def copy_batch(
        self, targets: Iterable[object], sources: Iterable[object], *, stream: StreamLike = None
    ) -> None:
        """Copy each source to its target, asynchronously. They are device arrays or pinned arrays.

        The result is that of a loop of `copy_from`, but where the driver can, it gets them in one call.
        """
        from rawcuda.core.batch_copy import copy_batch

        copy_batch(self._resource, targets, sources, stream)

    def lookup(self, address: int | float) -> Buffer:
        """Return the whole live buffer that contains an address, which is an int or an exact float."""
        with self._resource.activated() as cu:
            try:
                exact = exact_address(address)
            except ArgumentError as error:
                raise ArgumentError(f"{error}. {explain_address(cu, address)}") from None
            return buffer_over(find_allocation(self._resource.state, exact))

    def adopt(self, address: int, shape: ShapeLike, dtype: DTypeLike, *, order: Order = "C") -> Buffer:
        """Take over memory from `cuMemAlloc` or `cudaMalloc`. The buffer will free it."""
        layout = _layout_of_existing(shape, dtype, order)
        return Buffer(external.adopt(self._resource, exact_address(address), layout))

    def wrap(
        self, address: int, shape: ShapeLike, dtype: DTypeLike, *, owner: object, order: Order = "C"
    ) -> Buffer:
        """Use memory that `owner` will free, and keep `owner` alive for as long as the memory is in use."""
        layout = _layout_of_existing(shape, dtype, order)
        return Buffer(external.wrap(self._resource, exact_address(address), layout, owner))

    def borrow(self, address: int, shape: ShapeLike, dtype: DTypeLike, *, order: Order = "C") -> Buffer:
        """Use memory that the caller keeps alive until the work on it is done."""
        return self.wrap(address, shape, dtype, owner=None, order=order)

    def admit(self, buffer: Buffer) -> Buffer:
        """Return a view of another context's buffer that this context accepts. Their work is not ordered."""
        if not isinstance(buffer, Buffer):
            raise ArgumentError(f"admit takes a Buffer, got {describe(buffer)}")
        buffer._acquire_lease()
        return Buffer(external.admit(self._resource, buffer._resource), buffer._region)

    def open_ipc(self, handle: bytes) -> Buffer:
        """Return the buffer that another process's `buffer.ipc_handle()` stands for."""
        from rawcuda.core.interop.ipc import open_handle

        return Buffer(*open_handle(self._resource, handle), is_view=False)

    def load(
        self,
        source: str | os.PathLike[str] | bytes,
        *,
        optimization_level: int | None = None,
        max_registers: int | None = None,
        line_info: bool = False,
        debug_info: bool = False,
        verbose: bool = False,
    ) -> Module:
        """Load a module from a PTX, cubin or fatbin file, or from such bytes. The options go to the JIT."""
        from rawcuda.core.loading.image import identify, read_source
        from rawcuda.core.loading.jit import JitOptions
        from rawcuda.core.module import Module

        options = JitOptions(optimization_level, max_registers, line_info, debug_info, verbose)
        return Module(self._resource, identify(*read_source(source)), options)

    def link(self, *sources: str | os.PathLike[str] | bytes, **options: Any) -> Module:
        """Link relocatable PTX, cubins, fatbins, object files and libraries.

        The options are those of `load`.
        """
        from rawcuda.core.loading.jit import JitOptions
        from rawcuda.core.loading.linker import link
        from rawcuda.core.module import Module

        if unknown := options.keys() - JitOptions._fields:
            raise ArgumentError(
                f"link has no option {unknown.pop()!r}; it has {', '.join(JitOptions._fields)}"
            )
        with self._resource.activated():
            image, cubin, log = link(self.device, sources, JitOptions(**options))
            module = Module(self._resource, image, JitOptions(), cubin)
        module._resource.log = log
        return module

    def create_stream(
        self, *, non_blocking: bool = False, priority: int = 0, multiprocessors: int | None = None
    ) -> Stream:
        """Create a stream.

        A non-blocking one ignores the default stream, and a lower priority runs sooner. With
        `multiprocessors`, its kernels run on only that many (a green context), and it is always non-blocking.
        """
        return create_stream(self._resource, non_blocking, priority, multiprocessors)

    def create_event(self, timing: bool | None = None, interprocess: bool = False) -> Event:
        """Create an event for `stream.record(event)`, which can record it any number of times.

        An event has timing by default. An interprocess one never has, and is shared with `ipc_handle`.
        """
        return create_event(self._resource, timing, interprocess)

    def open_ipc_event(self, handle: bytes) -> Event:
        """Return the event that another process's `event.ipc_handle()` stands for."""
        from rawcuda.core.ordering import event_ipc

        return Event(event_ipc.open_handle(self._resource, handle))

    def wrap_stream(self, stream: StreamLike | int) -> Stream:
        """Return another library's stream, or a bare handle, as a `Stream`.

        The stream must not be destroyed before the result is closed.
        """
        return wrap_stream(self._resource, stream)

    def capture(self) -> AbstractContextManager[Graph]:
        """In a `with` block, record this thread's work on the context's own stream instead of running it."""
        from rawcuda.core.graph import capture

        return capture(self._resource)

    def _retain(
        self, device: Device, handle: raw.CUcontext, release: Callable[[], None] | None, *, is_primary: bool
    ) -> Self:
        state = ContextState.retain(device, handle.value or 0, release, is_primary)
        label = f"the context on device {device.ordinal}"
        self._resource = _ContextRetain(state, label, state.release, order=ReleaseOrder.AT_ONCE)
        collect()
        return self

    def _summary(self) -> str:
        return f"{self._resource.state.id} on device {self.device.ordinal}"


def _layout_of_existing(shape: ShapeLike, dtype: DTypeLike, order: Order) -> Layout:
    """Return the layout of memory that already holds data, whose bytes rawcuda cannot swap."""
    layout = Layout.packed(shape, dtype, order)
    warn_if_byte_order_is_lost(dtype, np.dtype(np.uint8))
    return layout
