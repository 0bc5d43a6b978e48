"""A module's global variables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rawcuda.core import transfer
from rawcuda.core.allocation import Allocation, exact_address, find
from rawcuda.core.buffer import Buffer, Compound, buffer_over, ours
from rawcuda.core.collector import collect
from rawcuda.core.layout import Layout, ShapeLike
from rawcuda.core.lifetime import ProcessBound
from rawcuda.core.pointers import may_hold_pointers
from rawcuda.core.program import Placed, Program
from rawcuda.core.transfer import Region
from rawcuda.core.values import (
    PTX_NUMBERS,
    MisfitError,
    array_of,
    blame,
    device_dtype,
    kind_of,
    plain_bytes,
    typed_array,
    unwrapped,
)
from rawcuda.errors import ArgumentError, BoundsError, counted
from rawcuda.ptx.names import source_name

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# `.bN` gives a size and no more. Such a global reads as unsigned integers of that size.
_READ_AS = PTX_NUMBERS | {f"b{bits}": PTX_NUMBERS[f"u{bits}"] for bits in (16, 32, 64)}


class Global(ProcessBound):
    """A `__device__`, `__constant__` or `__managed__` variable. It keeps its module alive.

    Reads and writes wait for the context's earlier work. Offsets are in bytes.
    """

    def __init__(self, program: Program, place: Placed) -> None:
        self.name = source_name(place.symbol).short
        self._program = program
        self._place = place
        declared = place.declaration
        self._number = PTX_NUMBERS.get(declared.type) if declared else None
        if declared and declared.shape and declared._holds_addresses:
            self._number = None  # it may be a struct, which nvcc then declares as .u64 words
        if declared and (dtype := _READ_AS.get(declared.type)) is not None:
            layout = Layout.packed(declared.shape, dtype)
        else:
            layout = Layout.packed(place.nbytes, np.uint8)
        with program.use():
            self._memory = Allocation(program, place.address, layout, global_name=self.name)

    @property
    def address(self) -> int:
        """Where the variable itself is. If it is a pointer, `target` gives what it points to."""
        self._memory.hold()
        return self._place.address

    @property
    def nbytes(self) -> int:
        return self._place.nbytes

    def read(
        self, dtype: DTypeLike | None = None, shape: ShapeLike | None = None, *, offset: int | None = None
    ) -> Any:
        """The value as a dtype, by default the PTX type: a NumPy scalar for one element, else an array.

        With no shape, this reads the whole global, or one element at `offset`.
        """
        layout = self._memory.layout
        if dtype is not None or shape is not None or offset is not None:
            element = layout.dtype if dtype is None else device_dtype(dtype)
            if shape is None:
                count = 1 if offset is not None else self.nbytes // element.itemsize
                shape = () if count <= 1 else count
            layout = Layout.packed(shape, element)
        address = self._locate(offset, layout.nbytes, f"reading {layout}")
        with self._memory.use():
            return transfer.read(self._program.state, Region(address, layout))[()]

    def write(self, value: object, *, offset: int | None = None) -> None:
        """Set the whole global or, with `offset`, a part of it."""
        targets: dict[int, Buffer] = {}
        if isinstance(value, Compound):
            address = self._locate(offset, value._nbytes(), kind_of(value))
            data, targets = value._pack(self._program.parent, may_upload=True)
            if targets:
                self._pointer_slot(address - self._place.address + min(targets))
        else:
            with blame(self._label):
                data = self._bytes_of(value)
            address = self._locate(offset, len(data), kind_of(value))
        self._program.pointers.write(address, data, targets)
        collect(self._program.state)

    def point_to(self, target: object, *, offset: int | None = None) -> None:
        """Store a device array's address, a bare address or null. An array lives for as long as it is stored.

        `offset` picks a member of a struct, or an element of an array of pointers.
        """
        slot = self._pointer_slot(offset)
        state = self._program.state
        with blame(self._label):
            target = ours(self._program.context, target)
            if isinstance(target, Buffer):
                target._check_as_pointer(state)
                address = target._address
            elif target is None or isinstance(unwrapped(target), int | np.integer):
                address = exact_address(target or 0)
                memory = state.registry.find(address)
                target = buffer_over(memory) if memory else None
            else:
                raise MisfitError(f"can point to a Buffer, an address or None, {pointer_advice(target)}")
        self._program.pointers.write(
            slot, address.to_bytes(8, "little"), {0: target} if isinstance(target, Buffer) else {}
        )
        collect(state)

    def target(self, *, offset: int | None = None) -> Buffer | None:
        """The buffer that the stored pointer leads to now, or None for null."""
        slot = self._pointer_slot(offset)
        address = int(self.read(np.uint64, offset=slot - self._place.address))
        if not address:
            return None
        known = self._program.pointers.known_target(slot, address)
        if known and known._resource.fate:
            raise self._program.pointers.dangling(slot, known)
        if known and not known.closed and known._address == address:
            return known
        return buffer_over(find(self._program.state, address))

    def __repr__(self) -> str:
        closed = "closed " if self._memory.fate else ""
        return f"<{closed}Global {self.name}: {self._type} at {self._place.address:#x}>"

    @property
    def _type(self) -> str:
        declared = self._place.declaration
        if declared is None or self._number is None:
            return counted(self.nbytes, "byte")
        return declared.type + "".join(f"[{length}]" for length in declared.shape)

    @property
    def _label(self) -> str:
        return f"global {self.name!r} ({self._type})"

    def _bytes_of(self, value: object) -> bytes:
        if isinstance(value, Buffer):
            raise MisfitError("is written with host data; to store a buffer's address, use point_to")
        number = self._number
        if number is not None and self._memory.layout.shape == ():
            value = unwrapped(value)
            if isinstance(value, np.ndarray) and value.nbytes > 8 == self.nbytes and number.kind != "f":
                raise MisfitError(
                    f"cannot hold {kind_of(value)}; if it is a pointer, upload that and use point_to"
                )
        if (data := plain_bytes(value)) is not None:
            return data
        if number is None or getattr(getattr(value, "dtype", None), "names", None):
            return typed_array(value).tobytes()
        return array_of(value, number, either_sign=number.kind != "f").tobytes()

    def _locate(self, offset: int | None, nbytes: int, what: str) -> int:
        """The address of an access. With no offset, it must cover the whole global."""
        size = f"{what} takes {counted(nbytes, 'byte')}"
        if offset is None:
            if nbytes != self.nbytes:
                hint = "; give an offset to reach a part of it" if nbytes < self.nbytes else ""
                raise ArgumentError(
                    f"global {self.name!r} has {counted(self.nbytes, 'byte')}, but {size}{hint}"
                )
            return self._place.address
        if not isinstance(offset, int | np.integer):
            raise ArgumentError(f"an offset is a whole number of bytes, got {kind_of(offset)}")
        if not 0 <= int(offset) <= self.nbytes - nbytes:
            raise BoundsError(
                f"global {self.name!r} has {counted(self.nbytes, 'byte')}, but {size} from offset {offset}"
            )
        return self._place.address + int(offset)

    def _pointer_slot(self, offset: int | None) -> int:
        if not may_hold_pointers(self._place):
            raise ArgumentError(f"{self._label} is no pointer and holds none; use read and write")
        slot = self._locate(offset, 8, "a pointer")
        if slot % 8:
            raise ArgumentError(
                f"a pointer lies at a multiple of 8 bytes, not at offset {offset} of {self._label}"
            )
        return slot


def pointer_advice(value: object) -> str:
    """What was given where a device pointer belongs, and what was probably meant."""
    advice = ""
    if isinstance(value, Global):
        advice = "; pass its .address for the variable itself, or its .target() for what it points to"
    elif isinstance(value, float):
        advice = "; ctx.lookup(number) gives the buffer at an address kept in a double"
    elif isinstance(value, list | Compound):
        advice = "; ctx.upload_tree() puts a structure on the device, and ctx.upload() an array"
    elif isinstance(value, np.ndarray | bytes):
        advice = "; ctx.upload() puts it on the device, and ctx.as_buffer() shares pinned memory"
    return f"got {kind_of(value)}{advice}"
