"""Reads the arguments of a launch, and works out which object each pointer among them stands for."""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from rawcuda import raw
from rawcuda.core.buffer import Buffer
from rawcuda.core.extension import Allocation, label_of, region_of, resource_of
from rawcuda.core.types.layout import Region
from rawcuda.debug.foreign_arrays import label_of_array, region_of_array, storage_of, storage_owner
from rawcuda.debug.inventory import without_parentheses
from rawcuda.debug.mode.kernels.bounds import Bounds
from rawcuda.debug.mode.ledger import KernelRecord, Ledger
from rawcuda.debug.mode.ordering.stream_races import StreamRaces
from rawcuda.debug.mode.places import Place, here
from rawcuda.spans import Span


class KernelCall(NamedTuple):
    """A kernel and its arguments. `words` and `bounds` are keyed by the offset in the packed parameters."""

    kernel: KernelRecord
    words: dict[int, int]  # Any of these 8-byte words may be a pointer.
    bounds: dict[int, Bounds]  # The ledger gives the bounds of the other pointers, each time the kernel runs.
    place: Place

    def bounds_at(self, offset: int) -> Bounds | None:
        """Return the noted bounds of one pointer, as they are now."""
        noted = self.bounds.get(offset)
        return (noted.after_growth() or noted) if noted and noted.after_growth else noted


class ArgumentNotes:
    """Carries what is known about a launch's arguments from the code that packs them to the driver call.

    The driver call has only addresses, which cannot tell a tensor from its neighbour in the same allocation.
    """

    def __init__(self, ledger: Ledger, exact_views: bool, races: StreamRaces | None) -> None:
        self._ledger, self._exact_views, self._races = ledger, exact_views, races
        self._local = threading.local()

    def wrap_stub(self, stub: Callable[..., None]) -> Callable[..., None]:
        """Implement `DriverCapabilities.wrap_launch_stub`. `read` looks at the arguments later."""
        local = self._local

        def launch(*arguments: object, **options: object) -> None:
            try:
                local.arguments = arguments
                stub(*arguments, **options)
            finally:
                local.arguments, local.expected = (), (0, {})

        return launch

    def note(self, table: int, arguments: Sequence[object], regions: Mapping[int, Region]) -> None:
        """Implement `DriverCapabilities.note_arguments`."""
        found = {}
        for index, value in enumerate(arguments):
            if index in regions:
                found[index] = self.bounds_of_array(f"argument {index + 1}", value, regions[index])
            elif isinstance(value, Buffer):
                found[index] = self._of_buffer(index, value)
        self.expect(table, {index: bounds for index, bounds in found.items() if bounds})

    def expect(self, table: int, bounds: Mapping[int, Bounds]) -> None:
        """Give the bounds of some arguments, by index, for this thread's next launch with `table`."""
        self._local.expected = table, bounds

    def read(self, cu: raw.Api, kernel: KernelRecord, function: int, table: Any, extra: Any) -> KernelCall:
        """Copy the arguments of a launch from its `kernelParams` or `extra`."""
        if kernel.parameters is None:
            kernel.parameters = list(_parameters_of(cu, kernel, function))
        state, table_address = vars(self._local), ctypes.addressof(table.contents) if table else 0
        if state.get("expected", (0,))[0] != table_address and (arguments := state.get("arguments")):
            regions = (
                (i, region_of_array(v))
                for i, v in enumerate(arguments)
                if not isinstance(v, Buffer | int | float)
            )
            self.note(table_address, arguments, {index: region for index, region in regions if region})
        noted_table, noted = state.pop("expected", (0, {}))
        if table:
            pieces = [
                (table[index], *place) for index, place in enumerate(kernel.parameters) if place[1] >= 8
            ]
        else:
            pieces = list(_packed_buffer(extra))
        words = {
            offset + 8 * number: word
            for address, offset, nbytes in pieces
            if address and offset % 8 == 0
            for number, word in enumerate((ctypes.c_uint64 * (nbytes // 8)).from_address(address))
        }
        places = enumerate(kernel.parameters) if noted and noted_table == table_address else ()
        return KernelCall(kernel, words, {at: noted[i] for i, (at, _) in places if i in noted}, here())

    def bounds_of_array(self, name: str, array: object, region: Region) -> Bounds | None:
        """Return the bounds of another library's array, or None if it has none. `name` is the argument's."""
        name, storage = f"{name}, {label_of_array(array)}", self._storage(array, region)
        if self._exact_views:
            return self._located(Bounds.of_view(region, name))
        return (
            self._located(Bounds(storage.start, storage.nbytes, f"the storage of {name}"))
            if storage
            else None
        )

    def _of_buffer(self, index: int, buffer: Buffer) -> Bounds | None:
        memory, region = resource_of(buffer), region_of(buffer)
        block, owner = self._ledger.block_at(memory.address), memory.source.owner
        is_plain = memory.source.is_owned and not (self._exact_views or memory.read_only)
        if is_plain and block and block.usable.holds(region.address):
            return None
        # A buffer that was made from another library's array has that array as its owner, or as part of it.
        storage = self._storage(owner[-1] if isinstance(owner, tuple) and owner else owner, region)
        if self._exact_views:
            bounds = Bounds.of_view(region, f"argument {index + 1}, {without_parentheses(label_of(buffer))}")
            if memory.source.kind == "reserved" and region.layout.nbytes == memory.nbytes:
                whole = cast(Allocation, memory.parent)
                bounds.after_growth = partial(self._grown, index, weakref.ref(whole), whole.nbytes)
        elif memory.source.kind == "reserved":  # It may grow before a graph runs the kernel.
            return None
        elif storage:
            bounds = Bounds(storage.start, storage.nbytes, storage.label)
        elif block is None or memory.source.kind == "borrowed":
            bounds = Bounds(memory.address, memory.nbytes, without_parentheses(memory.label))
        elif memory.read_only or not region.layout.nbytes:  # An empty view may point just past its block.
            bounds = Bounds(memory.address, memory.nbytes, memory.source.description or block.usable.label)
        else:
            return None
        bounds.is_writable, bounds.made, bounds.block = not memory.read_only, memory.made_at, block
        return bounds

    def _grown(self, index: int, reservation: weakref.ref[Allocation], earlier_bytes: int) -> Bounds | None:
        """Return the bounds of a reservation's present rows, if it has grown past an earlier size."""
        if (rows := reservation()) is None or rows.closed_reason or rows.nbytes <= earlier_bytes:
            return None
        label = f"argument {index + 1}, a reservation that has grown to {rows.layout}"
        return self._located(Bounds(rows.address, rows.nbytes, label, made=rows.made_at))

    def _storage(self, array: object, region: Region) -> Span | None:
        storage = None if array is None else storage_of(array)
        if not (storage and region.address and storage.holds(region.extent.start, len(region.extent))):
            return None
        if self._races and (owner := storage_owner(array)) is not None:
            self._races.forget_memory_with(owner, storage)
        return storage

    def _located(self, bounds: Bounds) -> Bounds:
        bounds.block = self._ledger.block_at(bounds.start)
        return bounds


def _parameters_of(cu: raw.Api, kernel: KernelRecord, function: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and size of each parameter, or nothing if neither the PTX nor the driver says."""
    if rewritten := kernel.module.rewritten:
        yield from (
            (p.offset, p.nbytes) for p in rewritten.description.kernels.by_symbol[kernel.symbol].parameters
        )
        return
    offset, nbytes = ctypes.c_size_t(), ctypes.c_size_t()
    for index in itertools.count() if cu.supports("cuFuncGetParamInfo") else ():
        if cu.unchecked.cuFuncGetParamInfo(function, index, offset, nbytes):
            return
        yield offset.value, nbytes.value


def _packed_buffer(extra: Any) -> Iterator[tuple[int, int, int]]:
    """Yield the address, the offset 0 and the size of the buffer in a launch's `extra`, if it has one."""
    keys = itertools.takewhile(lambda at: extra[at], range(0, 6, 2)) if extra else ()
    given = {extra[at]: extra[at + 1] for at in keys}
    if size := given.get(raw.CU_LAUNCH_PARAM_BUFFER_SIZE):
        yield given.get(raw.CU_LAUNCH_PARAM_BUFFER_POINTER, 0), 0, ctypes.c_size_t.from_address(size).value
