"""Device arrays and their views."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from rawcuda.core import transfer
from rawcuda.core.allocation import Allocation
from rawcuda.core.collector import collect
from rawcuda.core.layout import ShapeLike
from rawcuda.core.lifetime import Lease, Owner, Resource
from rawcuda.core.state import Activation, ContextState
from rawcuda.core.stream import Stream, queue_for
from rawcuda.core.transfer import Region
from rawcuda.core.values import Array, MisfitError, array_of, blame, kind_of
from rawcuda.errors import ArgumentError, ClosedError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class _Kind(NamedTuple):
    """All that decides whether a live buffer fits a parameter."""

    dtype: np.dtype[Any]
    is_whole: bool
    alignment: int
    leads_to: object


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

    __slots__ = ("_address", "_is_view", "_kind", "_layout", "_own_fate")

    def __init__(self, memory: Allocation, part: Region | None = None) -> None:
        self._resource = memory
        self._address, self._layout = part or (memory.address, memory.layout)
        self._is_view = part is not None
        self._own_fate = ""
        # One token for each kind in each context, so that a launch checks them all in one set lookup.
        kind = _Kind(
            self.dtype, self._layout.is_whole, min(self._address & -self._address, 256), self._leads_to()
        )
        self._kind: object = memory.state.buffer_kinds.setdefault(kind, object())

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
        elements, rest = divmod(self.pitch_bytes, self.dtype.itemsize)
        if rest:
            raise ArgumentError(
                f"the pitch of {self._layout}, {self.pitch_bytes} bytes, is no whole number of its "
                f"{self.dtype.itemsize}-byte elements; step by pitch_bytes"
            )
        return elements

    def write(self, array: object) -> None:
        """Copy in an array of this shape and dtype, or nested lists, after all earlier work."""
        if isinstance(array, Buffer):
            raise ArgumentError("write takes host data; to copy between buffers, use copy_from")
        with blame(self._label):
            content = array_of(array, self.dtype)
            if content.shape != self.shape:
                hint = "; to set every element, use fill" if not content.shape else ""
                raise MisfitError(f"takes shape {self.shape}, got {content.shape}{hint}")
        with self._use_to_write():
            transfer.write(self._resource.state, self._region, content)

    def download(self) -> Array:
        """A new NumPy array of the content, after all earlier work."""
        with self._use():
            array = transfer.read(self._resource.state, self._region)
        collect(self._resource.state)
        return array

    def fill(self, value: object, *, stream: Stream | None = None) -> None:
        """Queue the setting of every element to one value."""
        with blame(self._label):
            element = array_of(value, self.dtype)
            if element.shape:
                raise MisfitError(f"is filled with one value, got shape {element.shape}")
        queue, handle = queue_for(self._resource, stream)
        with self._use_to_write(queue):
            transfer.fill(self._resource.state, self._region, element.tobytes(), handle)

    def copy_from(self, source: Buffer, *, stream: Stream | None = None) -> None:
        """Queue a copy from a buffer of the same shape and dtype, whatever its pitch or strides.

        A copy that overlaps itself or reverses an axis goes through the host, and so waits.
        """
        if not isinstance(source, Buffer):
            raise ArgumentError(f"copy_from takes a Buffer, got {kind_of(source)}; for host data, use write")
        with blame("copy_from"):
            source._check_context(self._resource.state)
        if (source.shape, source.dtype) != (self.shape, self.dtype):
            raise ArgumentError(f"cannot copy {source._layout} to {self._layout}: shape and dtype must match")
        queue, handle = queue_for(self._resource, stream)
        with self._use_to_write(source._resource, queue):
            transfer.copy(self._resource.state, self._region, source._region, handle)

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

    def _use(self, *others: Any) -> Activation:
        self._hold()
        return self._resource.use(*others)

    def _use_to_write(self, *others: Any) -> Activation:
        if self.read_only:
            raise ArgumentError(f"{self._label} is read-only")
        return self._use(*others)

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


def buffer_over(memory: Allocation) -> Buffer:
    """All of an allocation. A global's memory goes only with its module, so that is given as a view."""
    if contents := memory.contents:
        return contents.whole(memory)
    return Buffer(memory, Region(memory.address, memory.layout) if memory.is_global else None)
