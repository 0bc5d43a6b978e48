"""The pointers stored in a module's globals, which keep their targets alive."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from rawcuda.core import transfer
from rawcuda.core.allocation import Allocation, ticket_of
from rawcuda.core.buffer import Buffer
from rawcuda.core.layout import Layout
from rawcuda.core.transfer import Region
from rawcuda.core.values import Array
from rawcuda.errors import ClosedError
from rawcuda.ptx.names import source_name

if TYPE_CHECKING:
    from rawcuda.core.program import Placed, Program

# A larger global is searched for moved pointers only if `point_to` has put one in it.
LARGEST_SEARCHED = 1 << 20


class Pointers:
    """Which 8-byte slot of the globals points into which buffer, as of the last look.

    A launch holds the `ticket`: the module's lease and every target's ticket. It is None while any of
    them is closed.
    """

    def __init__(self) -> None:
        self.ticket: object = None
        self._targets: dict[int, Buffer] = {}
        self._lock = threading.RLock()

    def attach(self, program: Program) -> None:
        self._owner = weakref.ref(program)  # no cycle, so that dropping a module frees it at once
        self.reissue_ticket()

    def write(self, address: int, data: bytes, targets: Mapping[int, Buffer]) -> None:
        """Write to a global. `targets` has the buffers that the bytes point into, by the pointer's offset."""
        program = self._program
        content = np.frombuffer(data, np.uint8)
        with program.use(*(target._resource for target in targets.values())), self._lock:
            transfer.write(program.state, Region(address, Layout.packed(len(data), np.uint8)), content)
            written = range(address - 7, address + len(data))
            displaced = [self._targets.pop(slot) for slot in list(self._targets) if slot in written]
            for offset, target in targets.items():
                self._targets[address + offset] = target
                target._resource.add_holder(self)
            try:
                held = {buffer._resource for buffer in self._targets.values()}
                self._search([buffer for buffer in displaced if buffer._resource not in held], written)
            except BaseException:
                program.state.detached.update(buffer._resource for buffer in displaced)  # in doubt, leak
                raise
            finally:
                self.reissue_ticket()

    def known_target(self, slot: int, address: int) -> Buffer | None:
        """The buffer or view that `point_to` was given, for a slot that now holds `address`."""
        first = [self._targets[slot]] if slot in self._targets else []
        candidates = first + sorted(self._targets.copy().values(), key=lambda buffer: buffer.closed)
        return next((buffer for buffer in candidates if _reaches(buffer._resource, address)), None)

    def ticket_or_refusal(self) -> object:
        """For a launch that found no ticket. Kernels may have cleared the pointers in question since."""
        program = self._program
        with program.use(), self._lock:
            self._search([buffer for buffer in self._targets.values() if buffer._resource.ticket is None])
            for slot, buffer in self._targets.items():
                if buffer._resource.fate:
                    raise self.dangling(slot, buffer)
                buffer._resource.ticket_or_refusal()
            self.reissue_ticket()
            ticket = self.ticket
        return ticket or self.ticket_or_refusal()

    def dangling(self, slot: int, target: Buffer) -> ClosedError:
        return ClosedError(
            f"{self._name_of(slot)} points to {target._resource.label} "
            f"that {target._resource.fate}; point it at a live one"
        )

    def targets(self) -> list[Allocation]:
        return [buffer._resource for buffer in self._targets.copy().values()]

    def names_for(self, target: Allocation) -> list[str]:
        slots = [slot for slot, buffer in self._targets.copy().items() if buffer._resource is target]
        return [f"{self._name_of(slot)} of {self._program.name}" for slot in sorted(slots)]

    def reissue_ticket(self) -> None:
        while (ticket := self._current_ticket()) != self.ticket:
            self.ticket = ticket

    def let_all_go(self) -> None:
        self._targets = {}
        self.ticket = None

    @property
    def _program(self) -> Program:
        program = self._owner()
        assert program, "callers hold the program"
        return program

    def _name_of(self, slot: int) -> str:
        place = next(p for p in self._program.placed.values() if p.address <= slot < p.address + p.nbytes)
        where = f" at offset {slot - place.address}" if place.nbytes > 8 else ""
        return f"global {source_name(place.symbol).short!r}{where}"

    def _current_ticket(self) -> object:
        program = self._owner()
        return ticket_of(program and program.lease, self.targets())

    def _search(self, doubtful: list[Buffer], just_written: range = range(0)) -> None:
        """Find where some targets are pointed to now, since kernels move pointers about."""
        contents = list(self._read_globals()) if doubtful else []
        while doubtful:
            target = doubtful.pop()
            memory = target._resource
            self._targets = {slot: b for slot, b in self._targets.items() if b._resource is not memory}
            for start, words in contents:
                for index in np.flatnonzero(_reaches(memory, words)).tolist():
                    slot = start + 8 * index
                    recorded = self._targets.get(slot)
                    if recorded and _reaches(recorded._resource, int(words[index])):
                        continue
                    if memory.fate and slot in just_written:
                        continue  # the address has a new life
                    doubtful += [recorded] if recorded else []
                    self._targets[slot] = target

    def _read_globals(self) -> Iterable[tuple[int, Array]]:
        program = self._program
        for place in list(program.placed.values()):
            has_slot = any(place.address <= slot < place.address + place.nbytes for slot in self._targets)
            if has_slot or (place.nbytes <= LARGEST_SEARCHED and may_hold_pointers(place)):
                layout = Layout.packed(place.nbytes // 8, np.uint64)
                yield place.address, transfer.read(program.state, Region(place.address, layout))


def may_hold_pointers(place: Placed) -> bool:
    declared = place.declaration
    fits = declared is None or (
        declared.alignment >= 8 and declared.type in ("u64", "s64", "b64", "b8", "u8")
    )
    return fits and place.nbytes >= 8 and place.address % 8 == 0


def _reaches(memory: Allocation, address: int | Array) -> Array | bool:
    """One past the end counts, as it does in C."""
    return (memory.address <= address) & (address <= memory.address + memory.nbytes)
