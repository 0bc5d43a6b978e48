"""Device arrays and their views."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from rawcuda.core import quick, transfer
from rawcuda.core.allocation import Allocation
from rawcuda.core.collector import collect
from rawcuda.core.layout import ShapeLike, traits_of
from rawcuda.core.lifetime import Lease, Owner, Resource
from rawcuda.core.queues import StreamLike, Submission, queue_for
from rawcuda.core.state import Activation, ContextState
from rawcuda.core.transfer import Region
from rawcuda.core.values import Array, MisfitError, array_of, blame, is_foreign, kind_of
from rawcuda.errors import ArgumentError, ClosedError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Compound:
    """A host value whose bytes hold device pointers. Kernels take it by value, and globals take it whole."""

    def _nbytes(self) -> int:
        raise NotImplementedError

    def _pack(self, context: Resource, *, may_upload: bool) -> tuple[bytes, dict[int, Buffer]]:
        """Its bytes, and the buffers that they point into, by the pointer's offset."""
        raise NotImplementedError


class Buffer(Owner[Allocation]):
    """An array in device memory. Slicing gives a view, which keeps the memory alive.

    Closing a buffer frees its memory and closes its views. Closing a view closes only the view.
    """

    __slots__ = ("_address", "_exported", "_is_view", "_kind", "_layout", "_own_fate", "_run")
    _is_ours = True
    _exported: object

    def __init__(self, memory: Allocation, part: Region | None = None) -> None:
        self._resource = memory
        self._address, self._layout = address, layout = part or (memory.address, memory.layout)
        self._is_view = part is not None
        self._own_fate = ""
        _, _, is_whole, self._run = traits_of(layout) if part else memory.traits
        self._kind = kind_token(memory.state, address, layout.dtype, is_whole, self._leads_to())

    @property
    def address(self) -> int:
        """The device address of the first element. The number alone keeps nothing alive; see `detach`."""
        self._hold()
        return self._address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def nbytes(self) -> int:
        """The bytes of the elements, without any padding or gaps."""
        return self._layout.nbytes

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in NumPy."""
        return self._layout.strides

    @property
    def read_only(self) -> bool:
        """If so, `write`, `fill` and `copy_from` are refused."""
        return self._resource.read_only

    @property
    def pitch_bytes(self) -> int:
        """The distance from one row to the next; in Fortran order, from one column."""
        return self._layout.pitch

    @property
    def pitch_elements(self) -> int:
        """`pitch_bytes` in elements, as kernels take it."""
        elements, rest = divmod(self.pitch_bytes, self.dtype.itemsize)
        if rest:
            raise ArgumentError(
                f"the pitch of {self._layout}, {self.pitch_bytes} bytes, is no whole number of its "
                f"{self.dtype.itemsize}-byte elements; step by pitch_bytes"
            )
        return elements

    def write(self, array: object) -> None:
        """Copy in an array of this shape and dtype, or nested lists, after all earlier work."""
        if not quick.write(self, array):
            content = self._content(array)
            with self._use_to_write():
                transfer.write(self._resource.state, self._region, content)

    def download(self, out: Array | None = None) -> Array:
        """The content after all earlier work, in a new NumPy array or in `out`."""
        state = self._resource.state
        if out is not None or (array := quick.read(self)) is None:
            with self._use():
                array = transfer.read(state, self._region, None if out is None else self._room(out))
        if state.garbage:
            collect(state)
        return array

    def write_async(self, array: object, *, stream: StreamLike = None) -> None:
        """Queue a `write`. The array is held until that is done, and must not be changed before then.

        Only for a pinned array is it sure not to wait.
        """
        content = self._content(array)
        with self._submit(stream, writes=True) as job:
            if job.is_captured and not (
                isinstance(array, np.ndarray) and np.may_share_memory(content, array)
            ):
                job.refuse_in_their_graph(
                    "a converted copy; pass an array of the buffer's dtype, and keep it"
                )
            transfer.queue_write(job, self._region, content)

    def download_async(self, out: Array, *, stream: StreamLike = None) -> None:
        """Queue a `download`.

        `out` is held until that is done, and must have this buffer's order and no gaps.

        Only for a pinned array is it sure not to wait.
        """
        room = self._room(out)
        with self._submit(stream, writes=False) as job:
            transfer.queue_read(job, self._region, room)

    def fill(self, value: object, *, stream: StreamLike = None) -> None:
        """Queue the setting of every element to one value."""
        with blame(self._label):
            element = array_of(value, self.dtype)
            if element.shape:
                raise MisfitError(f"is filled with one value, got shape {element.shape}")
        with self._submit(stream, writes=True) as job:
            transfer.fill(job.state, self._region, element.tobytes(), job.stream)

    def copy_from(self, source: object, *, stream: StreamLike = None) -> None:
        """Queue a copy from a device array of the same shape and dtype, whatever its pitch or strides.

        A copy that overlaps itself or reverses an axis goes through the host, and so waits.
        """
        with self._submit(stream, writes=True) as job, blame("copy_from"):
            if is_foreign(source):
                from rawcuda.core.foreign import visit

                source = visit(job, source)
            if not isinstance(source, Buffer):
                raise MisfitError(f"takes a Buffer, got {kind_of(source)}; for host data, use write")
            source._check_context(job.state)
            if (source.shape, source.dtype) != (self.shape, self.dtype):
                raise ArgumentError(
                    f"cannot copy {source._layout} to {self._layout}: shape and dtype must match"
                )
            job.resources.append(source._resource)
            with source._use():
                transfer.copy(job.state, self._region, source._region, job.stream)

    def as_array(self) -> Array:
        """Managed, pinned or registered memory as a NumPy array, with no copy, after all earlier work."""
        from rawcuda.core.host import as_array

        return as_array(self)

    def prefetch(self, *, to_host: bool = False, stream: StreamLike = None) -> None:
        """Queue the move of managed memory to the device, or to the host."""
        from rawcuda.core.host import prefetch

        prefetch(self, to_host, stream)

    def ipc_handle(self) -> bytes:
        """For `ctx.open_ipc` in another process.

        It is good only while this buffer lives; see also `Keeper`.
        """
        from rawcuda.core.ipc import handle_for

        return handle_for(self)

    def view(self, dtype: DTypeLike, shape: ShapeLike | None = None) -> Buffer:
        """The same bytes as another dtype and, if they have no gaps, in another shape."""
        return self._part(Region(self._address, self._layout.reinterpret(dtype, shape)))

    def detach(self) -> int:
        """Give this object up for its address. The memory stays until `ctx.lookup(address).close()`."""
        if self._is_view:
            raise ArgumentError(f"{self._label} owns no memory to give up; detach the whole buffer")
        with self._use():
            self._resource.detach()
        self._retire(f"was detached; ctx.lookup({self._address:#x}) gives it back")
        return self._address

    def __getitem__(self, key: object) -> Buffer:
        return self._part(self._region.select(key))

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("a 0-d buffer has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __array__(self, *_args: object, **_options: object) -> NoReturn:
        raise ArgumentError(f"{self._label} is on the device; download() gives a NumPy array")

    def __dlpack_device__(self) -> tuple[int, int]:
        from rawcuda.core.export import dlpack_device

        return dlpack_device(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        from rawcuda.core.export import to_dlpack

        return to_dlpack(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        from rawcuda.core.export import array_interface

        return array_interface(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if origin := self._resource.origin:
            self._hold()
            return origin.reduce(self)
        raise ArgumentError(
            f"{self!r} stands for a driver object, so it cannot be pickled or copied; one from Keeper.get "
            "can be pickled"
        )

    @property
    def _region(self) -> Region:
        return Region(self._address, self._layout)

    @property
    def _label(self) -> str:
        return f"a {'view' if self._is_view else 'buffer'} ({self._layout})"

    @property
    def _fate(self) -> str:
        return self._own_fate or self._resource.fate

    def _leads_to(self) -> tuple[int, np.dtype[Any]] | None:
        """For a table of pointers, if known: how many pointers deep its numbers lie, and their dtype."""
        return None

    def _part(self, region: Region) -> Buffer:
        self._hold()
        return Buffer(self._resource, region)

    def _hold(self) -> Lease:
        if self._own_fate:
            raise ClosedError(f"{self._label} {self._own_fate}")
        return self._resource.hold()

    def _use(self) -> Activation:
        self._hold()
        return self._resource.use()

    def _use_to_write(self) -> Activation:
        self._check_writable()
        return self._use()

    def _submit(self, stream: StreamLike, *, writes: bool) -> Submission:
        self._hold()
        if writes:
            self._check_writable()
        return Submission(queue_for(self._resource, stream), self._resource)

    def _check_writable(self) -> None:
        if self.read_only:
            raise ArgumentError(f"{self._label} is read-only")

    def _content(self, array: object) -> Array:
        if isinstance(array, Buffer):
            raise ArgumentError("write takes host data; to copy between buffers, use copy_from")
        with blame(self._label):
            content = array_of(array, self.dtype)
            if content.shape != self.shape:
                hint = "; to set every element, use fill" if not content.shape else ""
                raise MisfitError(f"takes shape {self.shape}, got {content.shape}{hint}")
        return content

    def _room(self, out: object) -> Array:
        if not isinstance(out, np.ndarray) or (out.shape, out.dtype) != (self.shape, self.dtype):
            raise ArgumentError(
                f"{self._label} is downloaded into an array of that shape and dtype, got {kind_of(out)}"
            )
        if not out.flags.writeable:
            raise ArgumentError(f"{self._label} cannot be downloaded into a read-only array")
        return np.asarray(out)

    def _check_context(self, state: ContextState) -> None:
        self._hold()
        if self._resource.state is not state:
            raise MisfitError(f"got {self._label} of another context; ctx.admit(buffer) lets it through")

    def _check_as_pointer(self, state: ContextState) -> None:
        """Refuse this buffer if its address alone would mislead a kernel of that context."""
        self._check_context(state)
        if not self._layout.is_whole:
            raise MisfitError(
                f"got {self._label} with gaps or a reversed axis, which a pointer cannot describe; "
                "copy it, or pass its .address and .strides"
            )

    def _invalidate(self) -> None:
        if self._is_view:
            self._retire("was closed")
        elif not self._own_fate:
            self._resource.invalidate()

    def _retire(self, fate: str) -> None:
        self._own_fate = self._own_fate or fate
        self._kind = None

    def _summary(self) -> str:
        return f"{self._layout} at {self._address:#x}"


def ours(context: Resource, value: object) -> object:
    """Another library's device array as a buffer, and anything else as it is."""
    if not is_foreign(value):
        return value
    from rawcuda.core.foreign import as_buffer

    return as_buffer(context, value)


def kind_token(state: ContextState, address: int, dtype: object, is_whole: bool, leads_to: object) -> object:
    """Stands for all that decides whether a live buffer fits a parameter, so a launch has one test."""
    kind = dtype, is_whole, min(address & -address, 256), leads_to
    return state.buffer_kinds.get(kind) or state.buffer_kinds.setdefault(kind, object())


def buffer_over(memory: Allocation) -> Buffer:
    """All of an allocation. A global's memory goes only with its module, so that is given as a view."""
    if contents := memory.contents:
        return contents.whole(memory)
    return Buffer(memory, Region(memory.address, memory.layout) if memory.is_global else None)
