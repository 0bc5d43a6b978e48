"""Tracks the pointers that are stored in a module's globals, so that they keep their targets alive."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory.allocation import Allocation
from rawcuda.core.transfer import copy
from rawcuda.core.types.dtypes import Array
from rawcuda.core.types.layout import Layout, Region
from rawcuda.errors import ClosedError
from rawcuda.ptx import Variable, variables
from rawcuda.ptx.names import source_name

# A larger global is searched for moved pointers only if a pointer has been stored in it from the host.
MAX_SEARCHED_BYTES = 1 << 20
# A search reads every global. It is put off until it can settle one displaced target for every few reads, or
# until those targets are large. In a module with few globals, it therefore happens at once.
_READS_PER_TARGET, _FREE_READS, _MAX_DISPLACED_BYTES = 4, 16, 64 << 20
_SLOTS_PER_READ = 64  # Searching a table of this many pointers counts as one more read.


class GlobalSymbol(NamedTuple):
    """Where the driver put a global, and its declaration if the image is PTX."""

    symbol: str
    address: int
    nbytes: int
    declaration: Variable | None

    @property
    def may_hold_pointers(self) -> bool:
        declared = self.declaration
        fits = declared is None or (
            declared.alignment >= 8 and declared.type in ("u64", "s64", "b64", "b8", "u8")
        )
        return fits and self.nbytes >= 8 and self.address % 8 == 0

    @property
    def may_be_struct(self) -> bool:
        """Whether it is declared as an array of addresses, as nvcc does for a struct that holds some."""
        return bool(
            self.declaration and self.declaration.shape and variables.holds_addresses(self.declaration)
        )


class _Displaced(NamedTuple):
    """A target whose pointer was overwritten by a write to `written`.

    A kernel may have copied it elsewhere.
    """

    buffer: Buffer
    written: range


class ModuleWithPointers(Resource):
    """The part of a loaded module that knows which 8-byte slot of its globals points into which buffer.

    Kernels can copy and overwrite pointers, so this is only what rawcuda last saw. Before a target is
    dropped, or a closed one is reported, the globals are searched for it.
    """

    noun = "module"

    def __init__(self, context: Resource, name: str, unload: Callable[[], None]) -> None:
        self.name = name
        self._slots: dict[int, Buffer] = {}
        self._displaced: list[_Displaced] = []
        self._displaced_bytes = 0
        self._symbols_with_slots: set[str] = set()
        self._lock = threading.RLock()
        super().__init__(context, f"module {name}", unload)

    @property
    def symbols(self) -> dict[str, GlobalSymbol]:
        """The globals that the driver has, by symbol."""
        raise NotImplementedError

    def write(self, place: GlobalSymbol, address: int, data: bytes, targets: Mapping[int, Buffer]) -> None:
        """Write to a global.

        `targets` has the buffers that the bytes point into, by the offset of each pointer.
        """
        allocations = [target._resource for target in targets.values()]
        written = range(address - address % 8, address + len(data), 8)
        with self.activated(*allocations), self._lock:
            region = Region(address, Layout.packed(len(data), np.uint8))
            self.state.refuse_in_capture("wait for the device")
            if targets:
                self._symbols_with_slots.add(place.symbol)
                self.state.hoarders.add(self)
            # Ctrl-C can end the write before or after its bytes arrive. The new targets count as displaced
            # until it is over, so that they stay alive in either case and a later search settles it.
            first_new = len(self._displaced)
            self.add_targets(allocations)
            self._displaced += [_Displaced(target, range(0)) for target in targets.values()]
            copy.write(self.state, region, np.frombuffer(data, np.uint8))
            stored = {address + offset: target for offset, target in targets.items()}
            slots = min(written, self._slots, key=len)
            overwritten = [
                self._slots.pop(slot) for slot in list(slots) if slot in written and slot in self._slots
            ]
            del self._displaced[first_new:]
            self._slots |= stored
            for buffer in overwritten:
                self._displace(buffer, written)
            reads = len(self.symbols) + len(self._slots) // _SLOTS_PER_READ
            affordable_reads = _FREE_READS + _READS_PER_TARGET * len(self._displaced)
            if reads <= affordable_reads or self._displaced_bytes > _MAX_DISPLACED_BYTES:
                self.release_excess()

    def known_target(self, slot: int, address: int) -> Buffer | None:
        """Return the buffer or view that was given to `point_to`, for a slot that now holds `address`."""
        if (recorded := self._slots.get(slot)) and _reaches(recorded._resource, address):
            return recorded
        known = [*self._slots.copy().values(), *(displaced.buffer for displaced in self._displaced.copy())]
        reached = [buffer for buffer in known if _reaches(buffer._resource, address)]
        return min(reached, key=lambda buffer: buffer.closed, default=None)

    def dangling_error(self, slot: int, target: Buffer) -> ClosedError:
        return ClosedError(
            f"{self._name_of(slot)} points to {target._resource.label} "
            f"that {target._resource.closed_reason}; point it at a live one"
        )

    def review_targets(self) -> None:
        with self.activated(), self._lock:
            self.state.refuse_in_capture(
                "wait for the device to see where a closed buffer's address is stored"
            )
            for slot, buffer in list(self._slots.items()):
                if buffer._resource.keepalive is None:
                    self._displace(self._slots.pop(slot), range(0))
            self.release_excess()
            for slot, buffer in self._slots.items():
                if buffer._resource.closed_reason:
                    raise self.dangling_error(slot, buffer)
            # After Ctrl-C, a target can still be counted although no slot points to it.
            stored = {buffer._resource for buffer in self._slots.values()}
            for target, count in list(self.targets.items()):
                if target.closed_reason and target not in stored:
                    self.remove_targets([target] * count)

    def release_excess(self) -> None:
        """Search the globals for the displaced targets, and drop those that nothing points to any more."""
        if not (self._displaced and self.lease):
            return
        with self.activated(), self._lock:
            slots, words = self._read_sorted_words()
            while self._displaced:
                buffer, written = self._displaced.pop()
                allocation = buffer._resource
                bounds = np.array([allocation.address, allocation.address + allocation.nbytes + 1], np.uint64)
                for index in range(*np.searchsorted(words, bounds)):
                    slot = int(slots[index])
                    recorded = self._slots.get(slot)
                    if recorded and _reaches(recorded._resource, int(words[index])):
                        continue
                    # The old target is closed and the driver has reused its address. The pointer that was
                    # just written belongs to the new allocation.
                    if allocation.closed_reason and slot in written:
                        continue
                    self._slots[slot] = buffer
                    self.add_targets([allocation])
                    if recorded:
                        self._displace(recorded, range(0))
                self.remove_targets([allocation])
            self._displaced_bytes = 0

    release_unused = release_excess

    def describe_pointers_to(self, target: Resource) -> list[str]:
        slots = sorted(slot for slot, buffer in self._slots.copy().items() if buffer._resource is target)
        names = [self._name_of(slot) for slot in slots] or ["a global that a kernel may have copied it to"]
        return [f"{name} of {self.name}" for name in names]

    def on_close(self) -> None:
        self._slots, self._displaced = {}, []

    def _displace(self, buffer: Buffer, written: range) -> None:
        """Note that one pointer to a buffer is gone. If it was the last, the buffer waits for a search."""
        if self.targets.get(buffer._resource, 0) > 1:
            self.remove_targets([buffer._resource])
        else:
            self._displaced.append(_Displaced(buffer, written))
            self._displaced_bytes += buffer._resource.nbytes
            self.state.hoarders.add(self)

    def _read_sorted_words(self) -> tuple[Array, Array]:
        """Return the address and the value of each slot that may hold a pointer, in order of value."""
        slots, words = [np.zeros(0, np.uint64)], [np.zeros(0, np.uint64)]
        for place in list(self.symbols.values()):
            is_small = place.nbytes <= MAX_SEARCHED_BYTES and place.may_hold_pointers
            if not (is_small or place.symbol in self._symbols_with_slots):
                continue
            values = copy.read(self.state, Region(place.address, Layout.packed(place.nbytes // 8, np.uint64)))
            [indices] = np.nonzero(values)
            slots.append((place.address + 8 * indices).astype(np.uint64))
            words.append(values[indices])
        order = np.argsort(np.concatenate(words), kind="stable")
        return np.concatenate(slots)[order], np.concatenate(words)[order]

    def _name_of(self, slot: int) -> str:
        place = next(s for s in self.symbols.values() if s.address <= slot < s.address + s.nbytes)
        where = f" at offset {slot - place.address}" if place.nbytes > 8 else ""
        return f"global {source_name(place.symbol).short!r}{where}"


def _reaches(allocation: Allocation, address: int) -> bool:
    """Return whether an address points into an allocation. As in C, one past the end counts."""
    return allocation.address <= address <= allocation.address + allocation.nbytes
