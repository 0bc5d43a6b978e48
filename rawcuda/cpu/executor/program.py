"""Links a module: gives its variables memory, and lowers its functions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from rawcuda.cpu.executor.code import InvalidError, Routine, SharedVariable
from rawcuda.cpu.executor.lowering import Lowering
from rawcuda.cpu.executor.scope import Fixed, Opaque, Scope, element_bytes
from rawcuda.cpu.executor.site import constant_bytes
from rawcuda.cpu.executor.validation import check_variable
from rawcuda.cpu.memory import Region
from rawcuda.ptx import Variable
from rawcuda.ptx.constants import apply_mask
from rawcuda.ptx.locations import describe_location
from rawcuda.ptx.parser import describe
from rawcuda.ptx.source import Source
from rawcuda.ptx.syntax import Instruction, Name

if TYPE_CHECKING:
    from rawcuda.cpu.executor.instructions.calls import CallSite

# Each shared variable has a slot of addresses to itself, so that running off one reaches no other.
SHARED_SLOT = 1 << 19
DYNAMIC_SHARED = SharedVariable("the dynamic shared memory", SHARED_SLOT, 0)
RESERVED_SHARED = SharedVariable("the shared memory reserved for cooperative groups", 2 * SHARED_SLOT, 1024)

_FIRST_FUNCTION_ADDRESS = 0x1000


class Program:
    def __init__(self, source: Source, allocate: Callable[[Variable], Region]) -> None:
        self.source = source
        self.description = description = describe(source)
        self.globals: dict[str, Region] = {}
        self.scope = Scope()
        self.scope.names["%reserved_smem_offset_1"] = RESERVED_SHARED
        self.ranks = itertools.count()
        self.call_sites: list[CallSite] = []
        self._allocate = allocate
        self._shared_slots = 3
        self._uninitialised: list[tuple[Variable, Region, Scope]] = []

        functions = {**description.functions.by_symbol, **description.kernels.by_symbol}
        addresses = itertools.count(_FIRST_FUNCTION_ADDRESS, 16)
        routines = {function: Routine(function, next(addresses)) for function in functions.values()}
        self.scope.names.update({name: routines[function] for name, function in functions.items()})
        defined = [routine for routine in routines.values() if routine.declaration.has_body]
        self.kernels = {r.declaration.name: r for r in defined if r.declaration.is_kernel}
        self.functions = {r.address: r for r in defined if not r.declaration.is_kernel}

        for variable in description.globals.by_symbol.values():
            check_variable(variable)
            if variable.name in functions:
                raise InvalidError(f"'{variable.name}' is the name of both a variable and a function")
            if region := self.declare(variable, self.scope):
                self.globals[variable.name] = region
        for routine in self.functions.values():
            Lowering(routine, self).run()
        common_slots = self._shared_slots
        for routine in self.kernels.values():
            self._shared_slots = common_slots
            Lowering(routine, self).run()
        for pending in self._uninitialised:
            self._initialise(*pending)

    def declare(self, variable: Variable, scope: Scope) -> Region | None:
        """Declare a variable that outlives a thread."""
        if variable.type.endswith("ref") or variable.space == "tex":
            scope.names[variable.name] = Opaque()
        elif variable.space == "shared" and not variable.nbytes:
            scope.names[variable.name] = DYNAMIC_SHARED._replace(element_bytes=element_bytes(variable))
        elif variable.space == "shared" and variable.nbytes:
            label = f"shared variable {variable.source_name!r}"
            scope.names[variable.name] = SharedVariable(
                label, self._shared_slots * SHARED_SLOT, variable.nbytes, element_bytes(variable)
            )
            self._shared_slots += 1
        elif variable.space in ("global", "const") and variable.nbytes and variable.linkage != "extern":
            region = self._allocate(variable)
            scope.names[variable.name] = Fixed(variable.space, region.start, element_bytes(variable))
            self._uninitialised.append((variable, region, scope))
            return region
        return None

    def reachable_from(self, kernel: Routine, *, through_pointers: bool) -> set[Routine]:
        found: set[Routine] = set()
        frontier = [kernel]
        while frontier:
            if (routine := frontier.pop()) not in found:
                found.add(routine)
                takes_any = through_pointers and routine.calls_through_pointers
                frontier += self.functions.values() if takes_any else routine.callees
        return found

    def place_of(self, instruction: Instruction, callers: Iterable[Instruction] = ()) -> str:
        return describe_location(self.source, self.description.files, instruction, callers)

    def _initialise(self, variable: Variable, region: Region, scope: Scope) -> None:
        def number(value: int | float | Name) -> int | float:
            if not isinstance(value, Name):
                return value
            target = scope.find(value.name)
            if not isinstance(target, Fixed | Routine):
                raise InvalidError(f"Unknown symbol '{value.name}' in the initialiser of {variable.name}")
            address = target.address + value.offset
            return address if value.mask is None else apply_mask(address, value.mask)

        values = [number(value) for value in variable.initializer or ()]
        if variable.type in ("b8", "u8", "s8"):  # how all large tables come
            data = bytes(int(value) % 256 for value in values)
        elif variable.type == "b128":
            data = b"".join((int(value) % 2**64).to_bytes(16, "little") for value in values)
        else:
            data = b"".join(constant_bytes(value, variable.type) for value in values)
        content = region.bytes_at(region.start, region.nbytes)
        content[:] = 0
        content[: len(data)] = np.frombuffer(data[: region.nbytes], np.uint8)
