"""Contexts, through which everything else is made."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_size_t
from functools import partial
from typing import TYPE_CHECKING, Self

from rawcuda import raw
from rawcuda.core import allocation, waiting
from rawcuda.core.attributes import Limits
from rawcuda.core.buffer import Buffer, buffer_over
from rawcuda.core.collector import collect
from rawcuda.core.device import Device, devices, primary_handle
from rawcuda.core.image import identify, read_source
from rawcuda.core.jit import JitOptions
from rawcuda.core.layout import Layout, Order, ShapeLike
from rawcuda.core.lifetime import Owner, Resource
from rawcuda.core.module import Module
from rawcuda.core.queues import StreamLike
from rawcuda.core.resident import Resident
from rawcuda.core.state import ContextState
from rawcuda.core.stream import Stream, create_stream, wrap_stream
from rawcuda.core.upload import upload
from rawcuda.core.values import kind_of
from rawcuda.errors import ArgumentError, CudaError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class _Claim(Resource):
    noun = "context"


class BaseContext(Owner[Resource]):
    """The part of `rawcuda.Context` that makes the core objects."""

    __slots__ = ()

    def __init__(self, device: int | Device = 0, *, driver: str | raw.Driver | None = None) -> None:
        device = as_device(device, driver)
        cu = device._cu
        cu.cuDevicePrimaryCtxRetain(handle := raw.CUcontext(), device.handle)
        self._claim(device, handle, partial(cu.cuDevicePrimaryCtxRelease, device.handle), is_primary=True)

    @classmethod
    def create(
        cls, device: int | Device = 0, *, flags: int = 0, driver: str | raw.Driver | None = None
    ) -> Self:
        """A private context. `flags` are the driver's `CU_CTX_*`."""
        device = as_device(device, driver)
        cu = device._cu
        collect()
        cu.cuCtxCreate_v3020(handle := raw.CUcontext(), flags, device.handle)
        cu.unchecked.cuCtxPopCurrent(raw.CUcontext())
        return cls.__new__(cls)._claim(device, handle, partial(cu.cuCtxDestroy, handle), is_primary=False)

    @classmethod
    def current(cls, *, driver: str | raw.Driver | None = None) -> Self:
        """A borrowed view of this thread's current context. Closing it leaves that context alone."""
        candidates, cu = devices(driver=driver), raw.load(driver)
        cu.cuCtxGetCurrent(handle := raw.CUcontext())
        if not handle:
            message = "this thread has no current context; rawcuda.Context() gives the primary one"
            raise CudaError(message, raw.CUDA_ERROR_INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT")
        cu.cuCtxGetDevice(found := raw.CUdevice())
        device = next(device for device in candidates if device.handle == found.value)
        is_primary = handle.value == primary_handle(cu, device.handle)
        return cls.__new__(cls)._claim(device, handle, None, is_primary=is_primary)

    @property
    def device(self) -> Device:
        return self._resource.state.device

    @property
    def handle(self) -> int:
        """The `CUcontext`."""
        with self._resource.use():
            return self._resource.state.handle

    @property
    def stream(self) -> Stream:
        """Where work goes when no stream is named. It is ordered with other libraries' default stream."""
        return Stream(self._resource)

    @property
    def limits(self) -> Limits:
        """The `CU_LIMIT_*`, to read and to assign: `ctx.limits["malloc_heap_size"] = 2**28`."""
        return Limits(self._resource)

    @property
    def resident(self) -> Resident:
        """Holds buffers and modules alive by name, for every `Context` on this driver context."""
        return Resident(self._resource)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the thread's current context for a `with` block of raw or foreign calls."""
        with self._resource.use():
            yield

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the context's work. `timeout`, in seconds, covers our streams and the default one."""
        state = self._resource.state
        with self._resource.use():
            waiting.for_streams(state, timeout, default_too=True)
            waiting.for_context(state)
        collect(state)
        waiting.raise_callback_error(state)

    def free_bytes(self) -> int:
        """How much device memory the driver says is free."""
        with self._resource.use() as cu:
            collect(self._resource.state)
            cu.cuMemGetInfo(free := c_size_t(), c_size_t())
        return free.value

    def alloc(
        self, shape: ShapeLike, dtype: DTypeLike, *, order: Order = "C", pitched: bool = False
    ) -> Buffer:
        """A buffer of undefined content. If `pitched`, each row starts where the device likes it to."""
        return Buffer(allocation.allocate(self._resource, Layout.packed(shape, dtype, order), pitched))

    def upload(
        self, array: object, dtype: DTypeLike | None = None, *, order: Order = "C", pitched: bool = False
    ) -> Buffer:
        """A buffer with a copy of an array. Python numbers and lists need a `dtype`."""
        return upload(self._resource, array, dtype, order, pitched)

    def lookup(self, address: int | float) -> Buffer:
        """The whole live buffer that contains an address, given as an int or an exact float."""
        with self._resource.use() as cu:
            try:
                exact = allocation.exact_address(address)
            except ArgumentError as error:
                raise ArgumentError(f"{error}. {cu._explain(address)}") from None
            return buffer_over(allocation.find(self._resource.state, exact))

    def adopt(self, address: int, shape: ShapeLike, dtype: DTypeLike, *, order: Order = "C") -> Buffer:
        """Take over memory from `cuMemAlloc` or `cudaMalloc`: the buffer will free it."""
        layout = Layout.packed(shape, dtype, order)
        return Buffer(allocation.adopt(self._resource, allocation.exact_address(address), layout))

    def wrap(
        self, address: int, shape: ShapeLike, dtype: DTypeLike, *, owner: object, order: Order = "C"
    ) -> Buffer:
        """Use memory that `owner` will free, and keep `owner` alive for as long as it is in use."""
        layout = Layout.packed(shape, dtype, order)
        return Buffer(allocation.wrap(self._resource, allocation.exact_address(address), layout, owner))

    def borrow(self, address: int, shape: ShapeLike, dtype: DTypeLike, *, order: Order = "C") -> Buffer:
        """Use memory that the caller keeps alive."""
        return self.wrap(address, shape, dtype, owner=None, order=order)

    def admit(self, buffer: Buffer) -> Buffer:
        """A view of another context's buffer that this one accepts. The two contexts' work is not ordered."""
        if not isinstance(buffer, Buffer):
            raise ArgumentError(f"admit takes a Buffer, got {kind_of(buffer)}")
        buffer._hold()
        return Buffer(allocation.admit(self._resource, buffer._resource), buffer._region)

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
        """A module from a PTX, cubin or fatbin file, or from such an image. The options go to the JIT."""
        options = JitOptions(optimization_level, max_registers, line_info, debug_info, verbose)
        return Module(self._resource, identify(*read_source(source)), options)

    def create_stream(self, *, non_blocking: bool = False, priority: int = 0) -> Stream:
        """A new stream. A non-blocking one ignores the default stream; a lower priority runs sooner."""
        return create_stream(self._resource, non_blocking, priority)

    def wrap_stream(self, stream: StreamLike | int) -> Stream:
        """Another library's stream, or a bare handle, as one of ours.

        It must not be destroyed before this is closed.
        """
        return wrap_stream(self._resource, stream)

    def _claim(
        self, device: Device, handle: raw.CUcontext, give_back: Callable[[], None] | None, *, is_primary: bool
    ) -> Self:
        state = ContextState.claim(device, handle.value or 0, give_back, is_primary)
        self._resource = _Claim(state, f"the context on device {device.ordinal}", state.unclaim, waits=False)
        collect()
        return self

    def _summary(self) -> str:
        return f"{self._resource.state.id} on device {self.device.ordinal}"


def as_device(device: int | Device, driver: str | raw.Driver | None) -> Device:
    if not isinstance(device, Device):
        return Device(device, driver=driver)
    if driver is not None and raw.load(driver) is not device._cu:
        raise ArgumentError(f"{device!r} belongs to another driver than {driver!r}")
    return device
