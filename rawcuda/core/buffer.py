"""Device arrays and their views."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np

from rawcuda.core.device import Device
from rawcuda.core.interop.kernel_argument import KernelArgument, PackedArgument, ParameterSlot, Pointee
from rawcuda.core.lifetime.closeable import Closeable, closed_on_error
from rawcuda.core.lifetime.context_state import Activation, ContextState
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.lease import Lease
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import Allocation, type_key_for
from rawcuda.core.memory.device_memory import allocate
from rawcuda.core.ordering.streams import StreamLike, resolve_stream
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.transfer import copy, host_source, small_copy
from rawcuda.core.types.conversion import array_for_layout, array_of, output_for_layout
from rawcuda.core.types.dtypes import Array, DType, is_same_type, warn_if_byte_order_is_lost
from rawcuda.core.types.layout import Layout, Region, ShapeLike, traits_of
from rawcuda.core.types.location import is_foreign_array
from rawcuda.core.types.numbers import ConversionError, error_prefix
from rawcuda.core.types.own_array import OwnArray
from rawcuda.errors import ArgumentError, ClosedError
from rawcuda.text import describe

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from rawcuda.core.tensor_map import TensorMap


# These are `Buffer` and its subclasses. A launch stub tests this set, which is faster than `isinstance`.
BUFFER_TYPES: set[type] = set()


class Buffer(Closeable[Allocation], KernelArgument, OwnArray):
    """An array in device memory. Indexing it gives a view, which keeps the memory alive.

    Closing a buffer frees its memory and closes its views. Closing a view closes only the view.
    """

    # The launch stubs read `_resource`, `_address` and `_type_key`. A retired buffer has no key.
    __slots__ = ("__dict__", "_address", "_layout", "_type_key")

    _is_view = False
    _retired_reason = ""  # This is set when this object is closed or detached but its allocation lives on.
    _export: object = None

    def __init__(self, allocation: Allocation, region: Region | None = None, *, is_view: bool = True) -> None:
        """Without a `region`, this stands for the whole allocation and owns it."""
        self._resource = allocation
        if region is None:
            self._address, self._layout = allocation.address, allocation.layout
            self._type_key = allocation.type_key
        else:
            self._address, self._layout = region
            is_addressable = traits_of(region.layout).is_addressable_by_pointer
            self._is_view = is_view
            self._type_key = type_key_for(
                allocation.state, self._address, self.dtype, is_addressable, self._leads_to()
            )

    def __init_subclass__(cls) -> None:
        BUFFER_TYPES.add(cls)

    @property
    def address(self) -> int:
        """The device address of the first element. The number alone keeps nothing alive; see `detach`."""
        self._acquire_lease()
        self._resource.source.expose()
        return self._address

    @property
    def device(self) -> Device:
        """The device of the buffer's context."""
        return self._resource.state.device

    @property
    def read_only(self) -> bool:
        """Whether `write`, `fill` and `copy_from` are refused. This does not stop a kernel."""
        return self._resource.read_only

    @property
    def T(self) -> Buffer:
        """A view with the axes reversed. A kernel takes a transposed matrix only with `strided=True`."""
        return self._view(Region(self._address, self._layout.transposed()))

    def write(self, array: object, *, stream: StreamLike = None) -> None:
        """Copy an array of this shape and dtype, or nested lists, into the buffer, and wait for the copy.

        The copy comes after all of rawcuda's earlier work. With `stream`, it comes after that stream's alone.
        """
        is_usual = stream is None and not self._retired_reason
        if is_usual and small_copy.try_write(self._resource, self._address, self._layout, array):
            return
        with self._submission(stream, writes=True) as job:
            after = None if stream is None else job.stream
            content = host_source.convert_in_order(self._resource, array, self._content, after)
            copy.write(job.state, self._region, content, after)

    def download(self, out: Array | None = None, *, stream: StreamLike = None) -> Array:
        """Return the buffer's content in a new NumPy array, or in `out`.

        This waits for all of rawcuda's earlier work. With `stream`, it waits for that stream alone.
        """
        state = self._resource.state
        is_usual = out is None and stream is None and not self._retired_reason
        array = small_copy.try_read(self._resource, self._address, self._layout) if is_usual else None
        if array is None:
            with error_prefix(self._label):
                target = None if out is None else output_for_layout(out, self._layout)
            with self._submission(stream, writes=False) as job:
                array = copy.read(state, self._region, target, None if stream is None else job.stream)
        if state.garbage or state.postponed:
            collect(state, frees=stream is None)
        return array if out is None else out

    def write_async(self, array: object, *, stream: StreamLike = None) -> None:
        """Copy `array` into this buffer asynchronously, on `stream` (by default, `ctx.stream`).

        rawcuda keeps the array alive until the copy has finished. Do not modify it before then. The call may
        block unless the array is from `ctx.pinned` and is laid out as the buffer is.
        """
        with self._submission(stream, writes=True) as job:
            host_source.queue_write(job, self._region, array, self._content)

    def download_async(self, out: Array, *, stream: StreamLike = None) -> None:
        """Copy this buffer into `out` asynchronously, on `stream` (by default, `ctx.stream`).

        `out` must have the buffer's order and no gaps. rawcuda keeps it alive until the copy has finished.
        The call may block unless the array is from `ctx.pinned`.
        """
        with error_prefix(self._label):
            target = output_for_layout(out, self._layout)
        with self._submission(stream, writes=False) as job:
            copy.queue_read(job, self._region, target)

    def fill(self, value: object, *, stream: StreamLike = None) -> None:
        """Set every element to one value, asynchronously."""
        with error_prefix(self._label):
            element = array_of(value, self.dtype)
            if element.shape:
                raise ConversionError(f"is filled with one value, got shape {element.shape}")
        with self._submission(stream, writes=True) as job:
            copy.fill(job.state, self._region, element.tobytes(), job.stream)

    def copy_from(self, source: object, *, stream: StreamLike = None) -> None:
        """Copy from a device array of the same shape and dtype, whatever its strides, asynchronously.

        A copy that overlaps itself or reverses an axis goes through the host, and so it waits.
        """
        from rawcuda.core.interop.array_import import import_for_call

        with self._submission(stream, writes=True, arrays=[source]) as job, error_prefix("copy_from"):
            if isinstance(source, Buffer):
                source._check_context(job.state)
                region = source._region
                job.use(source._resource)
            elif is_foreign_array(source):
                region = import_for_call(job, source)
            else:
                raise ConversionError(f"takes a Buffer, got {describe(source)}; for host data, use write")
            if region.layout.shape != self.shape or not is_same_type(region.layout.dtype, self.dtype):
                raise ArgumentError(
                    f"cannot copy {region.layout} to {self._layout}: shape and dtype must match"
                )
            copy.copy(job.state, self._region, region, job.stream)

    def copy(self, *, stream: StreamLike = None) -> Buffer:
        """Return a new buffer without gaps that gets a copy of this one, asynchronously."""
        self._acquire_lease()
        resolve_stream(self._resource, stream)  # A bad stream is refused before anything is allocated.
        layout = Layout.packed(self.shape, self.dtype, self._layout.order)
        duplicate = Buffer(allocate(self._resource.context, layout))
        with closed_on_error(duplicate):
            duplicate.copy_from(self, stream=stream)
        return duplicate

    def as_array(self) -> Array:
        """Wait for all earlier work, and return managed, pinned or registered memory as a NumPy array."""
        from rawcuda.core.interop.array_export import host_array

        allocation = self._resource
        if (start := allocation.source.host_address) is None:
            raise ArgumentError(f"{self._label} is in memory that the host cannot use; download() copies it")
        self._acquire_lease()
        return host_array(allocation, self._region, start + self._address - allocation.address)

    def prefetch(self, *, to_host: bool = False, stream: StreamLike = None) -> None:
        """Move managed memory to the device, or to the host, asynchronously."""
        from rawcuda.core.memory.host_memory import prefetch, require_managed

        with self._submission(stream, writes=False) as job:
            require_managed(self._resource, self._label)
            prefetch(job, self._region.extent, to_host)

    def advise(
        self,
        *,
        read_mostly: bool | None = None,
        preferred_location: str | Device | Literal[False] | None = None,
        accessed_by: str | Device | list[str | Device] | None = None,
    ) -> None:
        """Tell the driver how managed memory will be used. An option that is None stays as it is.

        With `read_mostly`, each reader gets a copy of a page. Pages stay at `preferred_location` if they can,
        and False clears that. Those in `accessed_by` keep the pages mapped, wherever they are. A location is
        "host", "device" or a `Device`.
        """
        from rawcuda.core.memory.advice import advise
        from rawcuda.core.memory.host_memory import require_managed

        with self._activated():
            require_managed(self._resource, self._label)
            advise(self._resource.state, self._region.extent, read_mostly, preferred_location, accessed_by)

    def tensor_map(
        self,
        box: ShapeLike,
        *,
        swizzle: int | None = None,
        steps: ShapeLike | None = None,
        interleave: int | None = None,
        l2_promotion: int | None = None,
        fill: str = "zero",
    ) -> TensorMap:
        """Return the kernel argument with which the tensor memory accelerator copies boxes of this buffer.

        `box` and `steps` count elements, in NumPy's axis order. `swizzle`, `interleave` and `l2_promotion`
        are in bytes. `fill` is what a box gets outside the buffer, "zero" or "nan".
        """
        from rawcuda.core.tensor_map import TensorMap, read_tiling

        self._acquire_lease()
        tiling = read_tiling(
            box, steps, interleave=interleave, swizzle=swizzle, l2_promotion=l2_promotion, fill=fill
        )
        return TensorMap(self._resource, self._region, tiling)

    def ipc_handle(self) -> bytes:
        """Return bytes that another process can give to `ctx.open_ipc`.

        The handle is valid only while this buffer lives. `Keeper` has no such limit.
        """
        from rawcuda.core.interop.ipc import make_handle

        self._acquire_lease()
        return make_handle(self._resource, self._region)

    def view(self, dtype: DTypeLike, shape: ShapeLike | None = None) -> Buffer:
        """Return the same bytes as another dtype and, if they have no gaps, in another shape."""
        layout = self._layout.reinterpret(dtype, shape)
        warn_if_byte_order_is_lost(dtype, self.dtype)
        return self._view(Region(self._address, layout))

    def reshape(self, *shape: ShapeLike) -> Buffer:
        """Return a view of the same elements in another shape, as NumPy does. One length may be -1.

        This never copies. It raises ArgumentError if the strides do not allow a view.
        """
        layout = self._layout.reshaped(shape[0] if len(shape) == 1 else shape)
        return self._view(Region(self._address, layout))

    def detach(self) -> int:
        """Give this object up, and return its address.

        The memory stays until `ctx.lookup(address).close()`.
        """
        if self._is_view:
            raise ArgumentError(f"{self._label} owns no memory to give up; detach the whole buffer")
        with self._activated():
            address = self.address
            self._resource.detach()
        self._retire(f"was detached; ctx.lookup({address:#x}) gives it back")
        return address

    def __getitem__(self, key: object) -> Buffer:
        return self._view(self._region.select(key))

    def __setitem__(self, key: object, value: object) -> None:
        """Assign to a view: `fill` for a number, `copy_from` for a device array, and `write` for the rest."""
        target = self[key]
        if not isinstance(target, Buffer):
            raise ArgumentError(f"cannot assign to {key!r} of {self._label}, which is a null pointer")
        if isinstance(value, Buffer) or is_foreign_array(value):
            target.copy_from(value)
        elif np.isscalar(value) or (isinstance(value, tuple) and target.dtype.names):
            target.fill(value)
        else:
            convert = partial(target._content, may_broadcast=True)
            target.write(host_source.convert_in_order(self._resource, value, convert))

    def __array__(self, *_args: object, **_options: object) -> NoReturn:
        raise ArgumentError(f"{self._label} is on the device; download() gives a NumPy array")

    def __dlpack_device__(self) -> tuple[int, int]:
        from rawcuda.core.interop.array_export import dlpack_device

        return dlpack_device(self._resource.state)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        from rawcuda.core.interop.array_export import to_dlpack

        self._acquire_lease()
        return to_dlpack(self._resource, self._region, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        from rawcuda.core.interop.array_export import array_interface, export_keepalive

        if self._resource.state.capabilities.host_address:
            raise AttributeError("memory of the CPU driver has no CUDA array interface; use DLPack")
        self._acquire_lease()
        # The consumer keeps only this object. So from now on this keeps the memory, even after it is closed.
        self._export = self._export or export_keepalive(self._resource)
        return array_interface(self._resource, self._region)

    def __reduce__(self) -> tuple[Any, ...]:
        if (reduced := self._resource.source.reduce(self)) is None:
            raise ArgumentError(
                f"{self!r} stands for a driver object, so it cannot be pickled or copied. "
                "Its copy() method copies it on the device, and one from Keeper.get can be pickled"
            )
        self._acquire_lease()
        return reduced

    @property
    def _region(self) -> Region:
        return Region(self._address, self._layout)

    @property
    def _label(self) -> str:
        return f"a {'view' if self._is_view else 'buffer'} ({self._layout})"

    @property
    def _closed_reason(self) -> str:
        return self._retired_reason or self._resource.closed_reason

    def _leads_to(self) -> tuple[int, DType] | None:
        """Return `Pointee.leads_to`. Only a tree knows what its pointers lead to."""
        return None

    def _as_argument(self, slot: ParameterSlot, user: Resource, is_strided: bool) -> PackedArgument:
        self._check_context(user.state)
        slot.check_pointee(pointee := Pointee(self._region, self._label, self._leads_to()))
        if not is_strided:
            pointee.require_addressable()
        return PackedArgument(self._address.to_bytes(8, "little"), [self._resource])

    def _view(self, region: Region) -> Buffer:
        self._acquire_lease()
        return Buffer(self._resource, region)

    def _acquire_lease(self) -> Lease:
        if self._retired_reason:
            raise ClosedError(f"{self._label} {self._retired_reason}")
        return self._resource.acquire_lease()

    def _activated(self) -> Activation:
        self._acquire_lease()
        return self._resource.activated()

    def _submission(
        self, stream: StreamLike, *, writes: bool, arrays: list[object] | None = None
    ) -> Submission:
        self._acquire_lease()
        if writes and self.read_only:
            raise ArgumentError(f"{self._label} is read-only")
        return Submission(resolve_stream(self._resource, stream, arrays or ()), self._resource)

    def _content(self, array: object, *, may_broadcast: bool = False) -> Array:
        if isinstance(array, Buffer):
            raise ArgumentError("write takes host data; to copy between buffers, use copy_from")
        with error_prefix(self._label):
            return array_for_layout(array, self._layout, may_broadcast=may_broadcast)

    def _check_context(self, state: ContextState) -> None:
        """Raise ConversionError if the buffer belongs to another context, and ClosedError if it is closed."""
        self._acquire_lease()
        if self._resource.state is not state:
            raise ConversionError(f"got {self._label} of another context; ctx.admit(buffer) lets it through")

    def _close(self) -> bool:
        if self._is_view:
            self._retire("was closed")
        return not self._retired_reason and self._resource.close()

    def _retire(self, reason: str) -> None:
        self._retired_reason = self._retired_reason or reason
        self._type_key = None

    def _summary(self) -> str:
        return f"{self._layout} at {self._address:#x}"


BUFFER_TYPES.add(Buffer)


def buffer_over(allocation: Allocation) -> Buffer:
    """Return the object that stands for a whole allocation.

    Memory that its parent frees, as a module does with its globals, is given as a view.
    """
    if contents := allocation.contents:
        whole: Buffer = contents.whole(allocation)
        return whole
    return Buffer(allocation, allocation.region if allocation.source.is_part_of_parent else None)


def as_buffer(context: Resource, array: object, stream: StreamLike = None) -> Buffer:
    """Return another library's device array, or a pinned one, as a buffer that keeps the array alive."""
    from rawcuda.core.interop.array_import import import_owned

    allocation, region = import_owned(context, array, stream)
    return Buffer(allocation, None if region == allocation.region else region)


def as_buffer_if_foreign(context: Resource, value: object) -> object:
    """Return another library's device array as a buffer, and any other value as it is."""
    return as_buffer(context, value) if is_foreign_array(value) else value


def require_as_pointer(buffer: Buffer, state: ContextState) -> None:
    """Raise ConversionError unless a buffer's address may be stored for a context's kernels to use."""
    buffer._check_context(state)
    Pointee(buffer._region, buffer._label).require_addressable()
    buffer._resource.source.expose()
