"""Checks each access against the one object that its pointer came from.

A pointer's shadow is the number of its *origin*. An origin starts at a kernel's parameter, at the address of
a variable or at `malloc`. It survives sums, selections, calls and spills to local memory. Any other pointer
has none, and is only required to point into some object.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import WINDOWS, Target
from rawcuda.cpu.executor.arguments import Slot
from rawcuda.cpu.executor.batch import Batch, LaunchState
from rawcuda.cpu.executor.checks.arrays import any_of
from rawcuda.cpu.executor.checks.operations import LOADS, CheckedOperation
from rawcuda.cpu.executor.checks.requests import Request, Site
from rawcuda.cpu.executor.checks.shadows import Shadows
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.program import Kernel
from rawcuda.cpu.executor.registers import FRAME_START, Register
from rawcuda.cpu.executor.scope import FrameVariable, Pointer, SharedVariable, StaticVariable
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes, Store
from rawcuda.raw.kernel_checks import AccessKind, BadAccess, KernelChecker
from rawcuda.spans import Span

# A value that was computed from pointers in an unusual way has this origin, and so has any sum with it. The
# difference of two objects' addresses is one: adding it to the first rightly gives a pointer to the second.
_DOUBT = np.ones(1, np.uint32)
_NONE = np.zeros(1, np.uint32)
_KINDS = {"read": AccessKind.READ, "write": AccessKind.WRITE, "atomic update": AccessKind.ATOMIC}
_GIVE_PLAIN_DATA = frozenset({*LOADS, "atom", "setp", "rem", "ldmatrix", "wmma", "mbarrier"})
_MAX_ALIGNMENT = 4096
_NEARBY_BYTES = 4096


class _Origin(NamedTuple):
    """An object that pointers come from."""

    span: Span | None  # It is None for an unknown origin.
    space: str
    is_internal: bool  # Debug mode does not know the object, so it is checked here.


class Origins:
    """The objects that the pointers of one launch have come from, by number."""

    def __init__(self, launch: LaunchState, checker: KernelChecker) -> None:
        self.checker = checker
        self.table = [_Origin(None, "global", False)] * 2
        self._launch = launch
        self._numbers: dict[object, Lanes] = {}
        arguments = launch.context.space.find(int(launch.arguments_address[0]), 0)
        assert arguments
        assert arguments.store
        self.arguments = arguments.store
        self.of_arguments = Store.filled(len(self.arguments.bytes), 0)
        for index, word in enumerate(self.arguments.views[8].tolist()):
            if span := checker.origin_of(word, 8 * index):
                self.of_arguments.views[8][index] = self.add(_Origin(span, "global", False))

    def add(self, origin: _Origin) -> int:
        self.table.append(origin)
        return len(self.table) - 1

    def of_variable(self, variable: StaticVariable | SharedVariable | FrameVariable, frame: int = 0) -> Lanes:
        """Return the origin of a variable's address. A local variable's depends on where its frame starts."""
        if (number := self._numbers.get((variable, frame))) is None:
            number = self._numbers[variable, frame] = np.array(
                [self.add(self._find(variable, frame))], np.uint32
            )
        return number

    def _find(self, variable: StaticVariable | SharedVariable | FrameVariable, frame: int) -> _Origin:
        if isinstance(variable, FrameVariable):
            label = (
                "a local variable"
                if "__local_depot" in variable.name
                else f"local variable {variable.name!r}"
            )
            return _Origin(Span(frame + variable.offset, variable.nbytes, label), "local", True)
        if isinstance(variable, SharedVariable):
            return _Origin(self._launch.shared_variables.find(variable.address, 0), "shared", True)
        region = self._launch.context.space.find(variable.address, 0)
        span = self.checker.origin_of(variable.address, None) if region and region.kind == "global" else None
        return _Origin(span or region, "global", span is None)


class Bounds:
    """Follows the origins of one batch's pointers, and checks its accesses."""

    def __init__(self, kernel: Kernel, batch: Batch, origins: Origins) -> None:
        self.shadows = Shadows(batch)
        self._kernel = kernel
        self._batch = batch
        self._origins = origins
        self._loaded: list[Lanes] = []

    def propagate(self, operation: CheckedOperation, threads: ActiveThreads) -> None:
        """Set the origins of the results of an instruction that has just run."""
        if self._loaded:
            for target, origin in zip(operation.targets, self._loaded, strict=True):
                if isinstance(target, Register):
                    self.shadows.write(threads, target, origin if any_of(origin) else None)
            self._loaded = []
        elif operation.outputs and (
            operation.names_variable or not self.shadows.keys().isdisjoint(operation.registers)
        ):
            is_data = operation.opcode in _GIVE_PLAIN_DATA
            origin = None if is_data else self._origin_of_result(operation, threads)
            for register in operation.outputs:
                self.shadows.write(threads, register, origin if register.dtype.itemsize >= 4 else None)

    def forget(self, threads: ActiveThreads, registers: list[Register]) -> None:
        """Note that the results of a sync point have no origin."""
        for register in registers:
            self.shadows.write(threads, register, None)
        threads.save(self.shadows.of(registers))

    def loaded(self, operation: CheckedOperation, request: Request, targets: list[Target]) -> None:
        """Fetch the origins of pointers that are loaded from the parameters or from local memory."""
        may_load_pointer = operation.opcode in LOADS and request.access.element_bytes >= 4
        if may_load_pointer and (shadows := self._shadow_targets(targets)):
            self._loaded = access.gather(request.threads, request.access, shadows)

    def stored(self, operation: CheckedOperation, request: Request, targets: list[Target]) -> None:
        """Keep the origins of pointers that are stored to local memory."""
        if shadows := self._shadow_targets(targets):
            size, length = request.access.element_bytes, request.access.vector_length
            sources = operation.sources if operation.opcode == "st" and size >= 4 else [None] * length
            origins = [self._origin_of(request.threads, source) for source in sources[:length]]
            access.scatter(shadows, [origin.astype(f"u{size}") for origin in origins])

    def allocated(self, threads: ActiveThreads, result: Slot, addresses: list[int]) -> None:
        """Make each block that `malloc` returned an origin."""
        blocks = (self._batch.launch.context.space.find(address, 0) for address in addresses)
        numbers = [self._origins.add(_Origin(block, "global", True)) if block else 0 for block in blocks]
        self.shadows.put(result, threads, [np.array(numbers, np.uint64)])

    def check(self, operation: CheckedOperation, request: Request) -> Lanes | None:
        """Return a mask of the threads whose access debug mode refuses, or None if it refuses none.

        Raises FaultError for an access outside an object that debug mode does not know.
        """
        threads, (space, *_), base, _ = request
        if base is self._batch.launch.arguments_address:
            return None
        numbers = self._origin_of(threads, request.access.pointer)
        if len(numbers) > 1 and any_of(numbers != numbers[0]):
            return self._check_each(operation, request, numbers)
        origin = self._origins.table[numbers[0]]
        if origin.is_internal and self._is_inside(request, origin):
            return None
        if not origin.is_internal and space in WINDOWS:
            return None
        return self._check_each(operation, request, numbers[:1])

    def report_if_wild(self, operation: CheckedOperation, request: Request, fault: FaultError) -> None:
        """Let debug mode describe an address far from all memory, since it knows the program's buffers."""
        is_faulting = request.threads.lanes == fault.lane
        place = request.place(int(is_faulting.argmax()))
        nearby = self._batch.launch.context.space.overlapping(
            place.address - _NEARBY_BYTES, 2 * _NEARBY_BYTES
        )
        if fault.kind == "out_of_bounds" and place.access.space == "global" and not nearby:
            self._report_refused(operation, request, is_faulting, _NONE)

    def _is_inside(self, request: Request, origin: _Origin) -> bool:
        """Handle the usual case quickly. If this returns False, the accesses may still be legal."""
        summary = access.summarise(request.threads, request.base)
        window = WINDOWS.get(origin.space, 0) if request.access.space == "generic" else 0
        nbytes = summary.highest - summary.lowest + request.access.nbytes
        return bool(origin.span and origin.span.holds(summary.lowest + request.offset - window, nbytes))

    def _check_each(self, operation: CheckedOperation, request: Request, numbers: Lanes) -> Lanes | None:
        addresses, space = request.addresses(), request.access.space
        if len(numbers) > 1:
            addresses = request.threads.broadcast(addresses)
        refused = None
        for origin, positions in self._group_by_origin(numbers):
            if origin.is_internal:
                self._require_inside(request, origin, addresses, positions)
                continue
            if space == "generic":
                is_windowed = np.logical_or(*access.in_windows(addresses[positions]).values())
                positions = np.arange(len(addresses))[positions][~is_windowed]
            if space in WINDOWS or not len(own := addresses[positions]):
                continue
            if (is_illegal := self._ask_debug_mode(request, origin, own)) is not None:
                refused = np.zeros(len(addresses), bool) if refused is None else refused
                refused[positions] = is_illegal
        if refused is None:
            return None
        refused = request.threads.broadcast(refused)
        self._report_refused(operation, request, refused, numbers)
        return refused

    def _group_by_origin(self, numbers: Lanes) -> Iterator[tuple[_Origin, Lanes]]:
        if len(numbers) == 1:
            yield self._origins.table[numbers[0]], slice(None)
            return
        order = np.argsort(numbers, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            yield self._origins.table[numbers[positions[0]]], positions

    def _require_inside(self, request: Request, origin: _Origin, addresses: Lanes, positions: Lanes) -> None:
        space, nbytes, span = request.access.space, request.access.nbytes, origin.span
        if span is None or space not in ("generic", origin.space):
            return
        start = span.start + (WINDOWS.get(origin.space, 0) if space == "generic" else 0)
        distances = addresses[positions] - np.uint64(start)
        if (is_outside := (distances > span.nbytes - nbytes)).any():
            first = int(is_outside.argmax())
            position = int(np.arange(len(addresses))[positions][first])
            # A negative distance has wrapped around, at the width of the address.
            distance = int(distances[first : first + 1].astype(f"i{request.base.itemsize}")[0])
            problem = f"{request.place(position)} {span.relation_to(span.start + distance, nbytes)}"
            raise FaultError(request.threads.lanes[position], problem, kind="out_of_bounds")

    def _ask_debug_mode(self, request: Request, origin: _Origin, addresses: Lanes) -> Lanes | None:
        nbytes = request.access.nbytes
        is_illegal = self._origins.checker.check(_KINDS[request.access.verb], addresses, nbytes, origin.span)
        set_bits = access.summarise(request.threads, request.base).set_bits | request.offset
        if set_bits % nbytes and any_of(is_misaligned := addresses % nbytes != 0):
            return is_misaligned if is_illegal is None else is_misaligned | is_illegal
        return is_illegal

    def _report_refused(
        self, operation: CheckedOperation, request: Request, refused: Lanes, numbers: Lanes
    ) -> None:
        position, threads = int(refused.argmax()), request.threads
        first = BadAccess(
            self._kernel.name,
            *self._batch.coordinates(int(threads.lanes[position])),
            _KINDS[request.access.verb],
            request.place(position).address,
            request.access.nbytes,
            self._origins.table[numbers[position % len(numbers)]].span,
            Site.of(self._kernel, operation.instruction, threads, position).describe(self._kernel),
        )
        self._origins.checker.report_access(first, int(refused.sum()))

    def _shadow_targets(self, targets: list[Target]) -> list[Target]:
        return [
            target.in_store(
                self.shadows.local if target.store is self._batch.local else self._origins.of_arguments
            )
            for target in targets
            if target.store is self._batch.local or target.store is self._origins.arguments
        ]

    def _origin_of(self, threads: ActiveThreads, operand: Pointer | None) -> Lanes:
        if isinstance(operand, Register | None):
            origin = self.shadows.read(threads, operand)
            return _NONE if origin is None else origin
        if not isinstance(operand, FrameVariable):
            return self._origins.of_variable(operand)
        if operand.space != "local":
            return _NONE
        frames, frame_of = np.unique(threads[FRAME_START], return_inverse=True)
        numbers = np.concatenate([self._origins.of_variable(operand, frame) for frame in frames.tolist()])
        return numbers if len(frames) == 1 else numbers[frame_of]

    def _origin_of_result(self, operation: CheckedOperation, threads: ActiveThreads) -> Lanes | None:
        opcode, last = operation.opcode, operation.instruction.operands[-1]
        origins = [self._origin_of(threads, source) for source in operation.sources]
        is_plain = [origin is _NONE or not any_of(origin) for origin in origins]
        if all(is_plain):
            return None
        first = origins[0]
        if opcode in ("mov", "cvta", "cvt") and len(origins) == len(operation.outputs) == 1:
            return first
        if opcode == "add":
            second = origins[1]
            if any(is_plain):
                return second if is_plain[0] else first
            return np.where(first == 0, second, np.where(second == 0, first, _DOUBT))
        if opcode == "sub":
            is_distance = (first == origins[1]) & (first != _DOUBT)
            return np.where(origins[1] == 0, first, np.where(is_distance, _NONE, _DOUBT))
        if opcode == "mad" and all(is_plain[:2]):
            return origins[2]
        if opcode == "selp" and isinstance(predicate := operation.sources[2], Register):
            return np.where(threads[predicate], first, origins[1])
        if opcode in ("and", "or", "xor") and isinstance(last, int) and abs(last) <= _MAX_ALIGNMENT:
            # These align or swizzle a pointer, unless they keep only its lowest bits.
            return first if (opcode == "and") == (last < 0) else None
        return _DOUBT
