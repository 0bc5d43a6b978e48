"""A module's global variables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rawcuda.core.buffer import Buffer, as_buffer_if_foreign, buffer_over, require_as_pointer
from rawcuda.core.device_struct import DeviceStruct
from rawcuda.core.lifetime.closeable import ProcessBound
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.lease import ReleaseOrder
from rawcuda.core.loading.global_pointers import GlobalSymbol
from rawcuda.core.loading.loaded_module import LoadedModule
from rawcuda.core.memory.allocation import Allocation, find_allocation
from rawcuda.core.memory.source import MemorySource
from rawcuda.core.transfer import copy
from rawcuda.core.transfer.host_source import convert_in_order
from rawcuda.core.types.conversion import array_of, not_a_pointer, plain_bytes, pointer_advice, typed_array
from rawcuda.core.types.dtypes import (
    PTX_NUMBERS,
    Array,
    device_dtype,
    narrow_float_name,
    warn_if_byte_order_is_lost,
)
from rawcuda.core.types.layout import Layout, Region, ShapeLike
from rawcuda.core.types.location import exact_address
from rawcuda.core.types.numbers import ConversionError, error_prefix, unwrapped
from rawcuda.errors import ArgumentError, BoundsError
from rawcuda.ptx.names import source_name
from rawcuda.text import counted, describe

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# The PTX types `.bN` give only a size. Such a global reads as unsigned integers of that size.
_READ_AS = PTX_NUMBERS | {f"b{bits}": PTX_NUMBERS[f"u{bits}"] for bits in (16, 32, 64)}


class GlobalMemory(MemorySource):
    """A global's memory, which is freed only with its module."""

    kind = "a module's"
    order = ReleaseOrder.AT_ONCE
    is_part_of_parent = True

    def __init__(self, name: str) -> None:
        self.label = f"global {name!r}"


class Global(ProcessBound):
    """A `__device__`, `__constant__` or `__managed__` variable. It keeps its module alive.

    Reads and writes wait for the context's earlier work. Offsets are in bytes.
    """

    def __init__(self, module: LoadedModule, place: GlobalSymbol) -> None:
        self.name = source_name(place.symbol).short
        self._module = module
        self._place = place
        declared = place.declaration
        self._number = PTX_NUMBERS.get(declared.type) if declared else None
        if place.may_be_struct:
            self._number = None
        if declared and (dtype := _READ_AS.get(declared.type)) is not None:
            layout = Layout.packed(declared.shape, dtype)
        else:
            layout = Layout.packed(place.nbytes, np.uint8)
        with module.activated():
            self._allocation = Allocation(module, place.address, layout, GlobalMemory(self.name))

    @property
    def address(self) -> int:
        """The address of the variable itself.

        If the variable is a pointer, `target()` gives what it points to.
        """
        self._allocation.acquire_lease()
        return self._place.address

    @property
    def nbytes(self) -> int:
        """The size of the variable in bytes."""
        return self._place.nbytes

    def read(
        self, dtype: DTypeLike | None = None, shape: ShapeLike | None = None, *, offset: int | None = None
    ) -> Any:
        """Return the value as a NumPy scalar, or as an array if it has several elements.

        The default dtype is the PTX type. With no shape, this reads the whole global, or one element at
        `offset`.
        """
        layout = self._allocation.layout
        if dtype is not None or shape is not None or offset is not None:
            element = layout.dtype if dtype is None else device_dtype(dtype)
            if dtype is not None:
                warn_if_byte_order_is_lost(dtype, layout.dtype)
            if shape is None:
                count = 1 if offset is not None else self.nbytes // element.itemsize
                shape = () if count <= 1 else count
            layout = Layout.packed(shape, element)
        address = self._locate(offset, layout.nbytes, f"reading {layout}")
        with self._allocation.activated():
            return copy.read(self._module.state, Region(address, layout))[()]

    def write(self, value: object, *, offset: int | None = None) -> None:
        """Set the whole global or, with `offset`, a part of it."""
        targets: dict[int, Buffer] = {}
        if isinstance(value, DeviceStruct):
            address = self._locate(offset, value._nbytes(), describe(value))
            data, targets = value._pack(self._module.context, may_upload=True)
            if targets:
                self._pointer_slot(address - self._place.address + min(targets))
        else:
            data = convert_in_order(self._allocation, value, self._content).tobytes()
            address = self._locate(offset, len(data), describe(value))
        self._module.write(self._place, address, data, targets)
        collect(self._module.state)

    def point_to(self, target: object, *, offset: int | None = None) -> None:
        """Store the address of a device array, a bare address, or null.

        The array stays alive while its address is stored. `offset` picks a member of a struct, or an element
        of an array of pointers.
        """
        slot = self._pointer_slot(offset)
        state = self._module.state
        with error_prefix(self._label):
            target = as_buffer_if_foreign(self._module.context, target)
            if isinstance(target, Buffer):
                require_as_pointer(target, state)
                address = target._address
            elif target is None or isinstance(unwrapped(target), int | np.integer):
                address = exact_address(target or 0)
                allocation = state.addresses.find(address)
                target = buffer_over(allocation) if allocation else None
            else:
                raise not_a_pointer("can point to a Buffer, an address or None", target)
        targets = {0: target} if isinstance(target, Buffer) else {}
        self._module.write(self._place, slot, address.to_bytes(8, "little"), targets)
        collect(state)

    def target(self, *, offset: int | None = None) -> Buffer | None:
        """Return the buffer that the stored pointer leads to now, or None if it is null."""
        slot = self._pointer_slot(offset)
        address = int(self.read(np.uint64, offset=slot - self._place.address))
        if not address:
            return None
        known = self._module.known_target(slot, address)
        if known and known._resource.closed_reason:
            raise self._module.dangling_error(slot, known)
        if known and not known.closed and known._address == address:
            return known
        return buffer_over(find_allocation(self._module.state, address))

    def __repr__(self) -> str:
        closed = "closed " if self._allocation.closed_reason else ""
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

    def _content(self, value: object) -> Array:
        with error_prefix(self._label):
            return np.frombuffer(self._bytes_of(value), np.uint8)

    def _bytes_of(self, value: object) -> bytes:
        if isinstance(value, Buffer):
            raise ConversionError("is written with host data; to store a buffer's address, use point_to")
        number = self._number
        if number is not None and self._allocation.layout.shape == ():
            value = unwrapped(value)
            if isinstance(value, np.ndarray) and value.nbytes > 8 == self.nbytes and number.kind != "f":
                raise ConversionError(
                    f"cannot hold {describe(value)}; if it is a pointer, upload that and use point_to"
                )
        if (data := plain_bytes(value)) is not None:
            return data
        if number is None:
            return typed_array(value).tobytes()
        if hasattr(value, "dtype"):
            # PTX has no type for a struct or a narrow float, so an integer global may really be one.
            array = typed_array(value)
            is_narrow = narrow_float_name(array.dtype) is not None
            if number.kind != "f" if is_narrow else array.dtype.names:
                return array.tobytes()
        return array_of(value, number, either_sign=number.kind != "f").tobytes()

    def _locate(self, offset: int | None, nbytes: int, what: str) -> int:
        """Check an access, and return its address. With no offset, it must cover the whole global."""
        size = f"{what} takes {counted(nbytes, 'byte')}"
        if offset is None:
            if nbytes != self.nbytes:
                hint = "; give an offset to reach a part of it" if nbytes < self.nbytes else ""
                raise ArgumentError(
                    f"global {self.name!r} has {counted(self.nbytes, 'byte')}, but {size}{hint}"
                )
            return self._place.address
        if not isinstance(offset, int | np.integer):
            raise ArgumentError(f"an offset is a whole number of bytes, got {describe(offset)}")
        if not 0 <= int(offset) <= self.nbytes - nbytes:
            raise BoundsError(
                f"global {self.name!r} has {counted(self.nbytes, 'byte')}, but {size} from offset {offset}"
            )
        return self._place.address + int(offset)

    def _pointer_slot(self, offset: int | None) -> int:
        """Check that a pointer can be stored at an offset, and return the address there."""
        if not self._place.may_hold_pointers:
            raise ArgumentError(f"{self._label} is no pointer and holds none; use read and write")
        slot = self._locate(offset, 8, "a pointer")
        if slot % 8:
            raise ArgumentError(
                f"a pointer lies at a multiple of 8 bytes, not at offset {offset} of {self._label}"
            )
        return slot


@pointer_advice.register
def _advice_for_global(_value: Global) -> str:
    return "pass its .address for the variable itself, or its .target() for what it points to"
