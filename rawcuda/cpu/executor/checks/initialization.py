"""Follows each bit that was never written, until it reaches global memory, a branch or an address.

A value's shadow has a set bit for each such bit. Loading, moving and masking them is no mistake, so padding
and unused lanes pass. To see where an instruction moves the bits, it is run a second time with those bits
inverted, and the results are compared. Arithmetic makes its whole result unknown.

A second shadow holds the number of the *cause*, which is the read or the shuffle that the bits came from.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import numpy as np

from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import Access, Target, Update
from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.checks.arrays import any_of
from rawcuda.cpu.executor.checks.operations import LOADS, CheckedOperation
from rawcuda.cpu.executor.checks.requests import Request, Site
from rawcuda.cpu.executor.checks.shadows import Shadows
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.program import Kernel
from rawcuda.cpu.executor.registers import Register
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.executor.types import INTEGERS, unsigned
from rawcuda.cpu.memory import POISON, Lanes, Store

_MEMORY_MOVES = frozenset({*LOADS, "st", "ldmatrix", "stmatrix", "wmma", "cp"})
_BITWISE = frozenset({"and", "or", "xor", "lop3"})
_MOVES = (
    _MEMORY_MOVES
    | _BITWISE
    | {"mov", "movmatrix", "not", "shl", "shr", "shf", "prmt", "bfe", "bfi", "selp", "cvt"}
)
# In these, a bit of an integer operand affects no lower bit of the result.
_CARRIES_UPWARDS = frozenset({"add", "sub", "neg", "mul", "mad"})

# A cause is one byte, and is repeated in each byte of its shadow. This bit of it says that the value has been
# through arithmetic, so that it cannot be the padding of a structure.
_COMPUTED = 0x80
_UNKNOWN_CAUSE = 0x7F


class Unknown(NamedTuple):
    """The bits of a value that were never written, and their cause. Both are zero for some threads."""

    bits: Lanes
    cause: Lanes


class _Cause(NamedTuple):
    """The latest time that an instruction produced bits that were never written."""

    lanes: Lanes
    site: Site
    describe: Callable[[int], list[str]]  # For an index of `lanes`, it says what ran and what was wrong.


class Initialization:
    """Tracks the unwritten bits of one batch. Unless `checks_memory`, only a shuffle can produce any."""

    def __init__(self, kernel: Kernel, batch: Batch, checks_memory: bool) -> None:
        self.bits = Shadows(batch, 0xFF * checks_memory)
        self.causes = Shadows(batch)
        self._kernel = kernel
        self._batch = batch
        self._checks_memory = checks_memory
        self._shared = Store.filled(len(batch.shared.bytes), 0xFF * checks_memory)
        self._causes_in_memory: dict[Store, Store] = {}
        self._cause_numbers: dict[CheckedOperation, int] = {}
        self._latest: dict[int, _Cause] = {}
        # These describe the instruction that is running.
        self._inputs: dict[Register, Unknown] = {}
        self._values: dict[Register, Lanes] = {}
        self._loads: list[list[Lanes]] = []
        self._stores: list[tuple[Request, list[Target], list[Lanes]]] = []
        self._loaded_cause: Lanes | None = None

    def read(self, threads: ActiveThreads, register: object) -> Unknown | None:
        """Return what is unknown about an operand, or None if all its bits were written."""
        bits = self.bits.read(threads, register)
        if bits is None or not any_of(bits):
            return None
        causes = self.causes.read(threads, register)
        cause = np.array([_UNKNOWN_CAUSE], np.uint8) if causes is None else _greatest_byte(causes)
        return Unknown(bits, cause * (bits != 0))

    def write(self, threads: ActiveThreads, register: Register, unknown: Unknown | None) -> None:
        if unknown is None or not unknown.bits.any():
            self.bits.write(threads, register, None)
        else:
            self.bits.write(threads, register, unknown.bits)
            self.causes.write(threads, register, _in_each_byte(unknown.cause, register.dtype.itemsize))

    def make_unknown(self, threads: ActiveThreads, registers: list[Register], guard: Unknown) -> None:
        """Mark registers as wholly unknown in the threads in which an unknown guard chose their values."""
        for register in registers:
            bits, cause = _all_bits(guard.bits != 0, register.dtype), guard.cause
            if old := self.read(threads, register):
                bits, cause = bits | old.bits, np.maximum(cause, old.cause)
            self.write(threads, register, Unknown(bits, cause))

    def require_known(self, threads: ActiveThreads, register: object, use: str) -> None:
        """Raise FaultError if a register has unwritten bits. `use` says what they would decide."""
        if unknown := self.read(threads, register):
            position = int((unknown.bits != 0).argmax())
            self._report(threads, position, f"{use} depends on an uninitialised value", unknown.cause)

    def add_cause(
        self,
        operation: CheckedOperation,
        threads: ActiveThreads,
        positions: Lanes,
        describe: Callable[[int], list[str]],
    ) -> int:
        """Return the number of a cause. For a report, `describe` is given an index of `positions`."""
        number = self._cause_numbers.setdefault(operation, min(len(self._cause_numbers) + 1, _UNKNOWN_CAUSE))
        if number != _UNKNOWN_CAUSE:
            site = Site.of(self._kernel, operation.instruction, threads, positions[0])
            self._latest[number] = _Cause(threads.lanes[positions], site, describe)
        return number

    def before(self, operation: CheckedOperation, threads: ActiveThreads) -> None:
        """Note the operands of an instruction that is about to run, since it may overwrite them."""
        if self.bits and not self.bits.keys().isdisjoint(operation.inputs):
            self._inputs = {r: unknown for r in operation.inputs if (unknown := self.read(threads, r))}
            self._values = {r: threads[r] for r in operation.inputs} if self._inputs else {}
            for register in (
                operation.inputs if operation.opcode == "mbarrier" or "bulk" in operation.modifiers else ()
            ):
                self.require_known(threads, register, "what this does")

    def after(self, operation: CheckedOperation, threads: ActiveThreads) -> None:
        """Set the shadows of the results of an instruction that has run."""
        if self._inputs or self._loaded_cause is not None:
            self._propagate(operation, threads)
            self._inputs, self._values, self._loaded_cause = {}, {}, None
        elif self.bits:
            for register in operation.outputs:
                self.bits.write(threads, register, None)
        if self._loads or self._stores:
            self._loads, self._stores = [], []

    def loaded(
        self, operation: CheckedOperation, request: Request, targets: list[Target], elements: list[Lanes]
    ) -> None:
        """Look up the shadows of values that have been loaded."""
        bits = self._unwritten_at(request, targets, elements)
        self._loads.append(elements if bits is None else list(map(np.bitwise_xor, elements, bits)))
        if bits is not None and operation.opcode in _MEMORY_MOVES:
            self._loaded_cause = self._cause_of_load(operation, request, targets, bits)

    def stored(self, request: Request, targets: list[Target], elements: list[Lanes]) -> None:
        """Mark bytes as written. If the values had unwritten bits, `after` corrects that."""
        self._mark_written(request, targets)
        self._stores.append((request, targets, elements))

    def _mark_written(self, request: Request, targets: list[Target]) -> None:
        if shadows := self._shadow_targets(targets):
            zero = np.zeros(1, f"u{request.access.element_bytes}")
            access.scatter(shadows, [zero] * request.access.vector_length)

    def updated(
        self, operation: CheckedOperation, request: Request, targets: list[Target], update: Update
    ) -> None:
        """Follow an atomic instruction. It stores a value that depends on both its operand and the memory."""
        size = request.access.element_bytes
        causes = [unknown.cause for unknown in self._inputs.values()]
        if self._loaded_cause is not None:  # A bulk reduction has loaded its operands from memory.
            causes.append(self._loaded_cause.max(keepdims=True))
        # Setting or clearing single bits of a word that was never written is a way to initialise them.
        overwrites = update.name in ("exch", "and", "or")
        if not overwrites and (bits := self._unwritten_at(request, targets, [unsigned(update.old)])):
            self._loaded_cause = self._cause_of_load(operation, request, targets, bits)
            causes.append(self._loaded_cause)
        if not causes:
            self._mark_written(request, targets)
            return
        cause = functools.reduce(np.maximum, causes)
        bits = [_all_bits(cause != 0, np.dtype(f"u{size}"))] * request.access.vector_length
        self._store_unknown(request, targets, bits, cause | _COMPUTED)

    def _unwritten_at(
        self, request: Request, targets: list[Target], elements: list[Lanes]
    ) -> list[Lanes] | None:
        """Return the unwritten bits of each element that was loaded, or None if there are none."""
        if not (shadows := self._shadow_targets(targets)):
            return None
        bits = access.gather(request.threads, request.access._replace(vector_length=len(elements)), shadows)
        if any(map(any_of, bits)) and all(target.store.unwritten for target in targets):
            # A kernel that ran unchecked leaves no record of its stores, but it does replace the poison.
            bits = [mask & _poisoned_bytes(values) for mask, values in zip(bits, elements, strict=True)]
        return bits if any(map(any_of, bits)) else None

    def _cause_of_load(
        self, operation: CheckedOperation, request: Request, targets: list[Target], bits: list[Lanes]
    ) -> Lanes:
        """Return each thread's cause: the one that was stored with the bits, or else this load."""
        threads = request.threads
        is_unknown = threads.broadcast(functools.reduce(np.bitwise_or, bits) != 0)
        stored = access.gather(threads, request.access, [self._cause_target(target) for target in targets])
        cause = functools.reduce(np.maximum, map(_greatest_byte, stored)) * is_unknown
        if len(positions := np.flatnonzero(is_unknown & (cause == 0))):

            def describe(index: int) -> list[str]:
                place = request.place(positions[index])
                return [
                    str(place),
                    f"that place was never written; it is {place.position(self._kernel, self._batch)}",
                ]

            cause[positions] = self.add_cause(operation, threads, positions, describe)
        return cause

    def _propagate(self, operation: CheckedOperation, threads: ActiveThreads) -> None:
        opcode = operation.opcode
        causes = [unknown.cause for unknown in self._inputs.values()]
        if (loaded := self._loaded_cause) is not None:
            causes.append(loaded if len(loaded) == len(threads.lanes) else loaded.max(keepdims=True))
        cause = functools.reduce(np.maximum, causes)
        if operation.spread_unknown or opcode in _MOVES:
            # An instruction such as `ldmatrix` moves bits to threads that had none.
            cause = np.where(cause == 0, cause.max(), cause)
        if operation.spread_unknown:
            results = operation.spread_unknown(
                self._operands(operation, threads, {}), self._operands(operation, threads, self._inputs)
            )
        elif opcode in _MOVES:
            results = list(self._rerun_inverted(operation, threads, cause))
        else:
            is_affected = ~self._is_product_with_zero(operation)
            results = [self._after_arithmetic(operation, r, cause) * is_affected for r in operation.outputs]
        if _computes(operation):
            cause = cause | _COMPUTED
        for register, bits in zip(operation.outputs, results, strict=True):
            self.write(threads, register, Unknown(bits, cause))

    def _after_arithmetic(self, operation: CheckedOperation, result: Register, cause: Lanes) -> Lanes:
        modifiers, inputs = operation.modifiers, [unknown.bits for unknown in self._inputs.values()]
        if inputs and all(bits.dtype == result.dtype for bits in inputs):
            bits = functools.reduce(np.bitwise_or, inputs)
            if modifiers[-1:] and modifiers[-1].endswith("16x2"):
                return _all_bits(np.ascontiguousarray(bits).view(np.uint16) != 0, np.dtype("u2")).view(
                    bits.dtype
                )
            if operation.opcode in _CARRIES_UPWARDS and modifiers[-1] in INTEGERS and "hi" not in modifiers:
                return bits | -bits
        return _all_bits(cause != 0, result.dtype)

    def _is_product_with_zero(self, operation: CheckedOperation) -> Lanes:
        """Return which threads multiply an integer by a known zero. With floats, the result could be NaN."""
        is_zero = np.zeros(1, bool)
        if operation.opcode == "mul" and operation.modifiers[-1] in INTEGERS:
            for factor in operation.inputs:
                bits = self._inputs[factor].bits if factor in self._inputs else 0
                is_zero = is_zero | (self._values[factor] | bits == 0)
        return is_zero

    def _operands(
        self, operation: CheckedOperation, threads: ActiveThreads, inverted: dict[Register, Unknown]
    ) -> ActiveThreads:
        """Return the threads as they were before an instruction, but with some unwritten bits inverted."""
        before = ActiveThreads(self._batch, threads.depth, threads.lanes)
        before.update(self._values or {register: threads[register] for register in operation.inputs})
        for register, (bits, _) in inverted.items():
            before[register] = before[register] ^ bits.astype(register.dtype)
        return before

    def _rerun_inverted(
        self, operation: CheckedOperation, threads: ActiveThreads, cause: Lanes
    ) -> Iterator[Lanes]:
        """Run an instruction again with each unwritten bit inverted, and yield what changes in a result."""
        inputs = self._inputs if operation.opcode != "cp" else {}
        again, rerun = self._operands(operation, threads, inputs), _Rerun(self._loads)
        twice, once = np.zeros(1, np.uint8), np.zeros(1, np.uint8)
        for bits, _ in inputs.values():
            twice, once = twice | once & bits, once | bits
        checker, self._batch.checker = self._batch.checker, rerun
        try:
            operation.move_data(again)
        finally:
            self._batch.checker = checker
        for (request, targets, elements), inverted in zip(self._stores, rerun.stored, strict=True):
            bits = [
                unsigned(first) ^ unsigned(second) for first, second in zip(elements, inverted, strict=True)
            ]
            own_cause = cause if len(cause) == len(request.threads.lanes) else cause.max(keepdims=True)
            self._store_unknown(request, targets, bits, own_cause)
        for register in operation.outputs:
            changed = unsigned(again[register] ^ threads[register])
            # Two inverted bits can cancel each other.
            yield changed | twice if operation.opcode in _BITWISE else changed

    def _store_unknown(
        self, request: Request, targets: list[Target], bits: list[Lanes], cause: Lanes
    ) -> None:
        """Put unwritten bits in memory. In global memory, only what may be padding is allowed."""
        threads, size = request.threads, request.access.element_bytes
        is_unknown = functools.reduce(np.bitwise_or, bits) != 0
        is_whole = functools.reduce(np.bitwise_and, bits) == 256**size - 1
        is_mistake = threads.broadcast(is_whole | is_unknown & (cause >= _COMPUTED))
        for target in targets:
            if target.store is not self._batch.shared and target.store is not self._batch.local:
                own = np.arange(len(threads.lanes)) if target.positions is None else target.positions
                if len(wrong := own[is_mistake[own]]):
                    place = request.place(wrong[0])
                    note = f"the destination is {place.position(self._kernel, self._batch)}"
                    self._report(threads, wrong[0], f"{place} stores an uninitialised value", cause, note)
        if is_unknown.any():
            self._checks_memory = True  # From now on, memory can hold what a shuffle produced.
            causes = [_in_each_byte(cause * is_unknown, size)] * len(bits)
            access.scatter([self._cause_target(target) for target in targets], causes)
        access.scatter(self._shadow_targets(targets), bits)

    def _shadow_targets(self, targets: list[Target]) -> list[Target]:
        if not self._checks_memory:
            return []
        own = {self._batch.shared: self._shared, self._batch.local: self.bits.local}
        shadows = (own.get(target.store, target.store.unwritten) for target in targets)
        return [target.in_store(shadow) for target, shadow in zip(targets, shadows, strict=True) if shadow]

    def _cause_target(self, target: Target) -> Target:
        if target.store is self._batch.local:
            return target.in_store(self.causes.local)
        if target.store not in self._causes_in_memory:
            self._causes_in_memory[target.store] = Store.filled(len(target.store.bytes), 0)
        return target.in_store(self._causes_in_memory[target.store])

    def _report(
        self, threads: ActiveThreads, position: int, problem: str, causes: Lanes, *notes: str
    ) -> NoReturn:
        lane = threads.lanes[position]
        if cause := self._latest.get(int(causes[position % len(causes)]) & ~_COMPUTED):
            # The bits may have come through another thread. That is most likely the nearest one.
            index = int(np.abs(cause.lanes - lane).argmin())
            block, thread = self._batch.coordinates(int(cause.lanes[index]))
            source, why = cause.describe(index)
            where = f"in block {block}, thread {thread}, at {cause.site.describe(self._kernel)}"
            notes = f"the value comes from {source} {where}", why, *notes
        raise FaultError(lane, problem, kind="uninitialized", notes=notes)


class _Rerun:
    """Stands in for a batch's checker while an instruction runs again, so that memory is untouched."""

    def __init__(self, loads: list[list[Lanes]]) -> None:
        self.stored: list[list[Lanes]] = []
        self._loads = iter(loads)

    def load(self, _threads: ActiveThreads, _access: Access, _base: Lanes, _offset: int) -> list[Lanes]:
        return next(self._loads)

    def store(
        self, _threads: ActiveThreads, _access: Access, _base: Lanes, _offset: int, elements: list[Lanes]
    ) -> None:
        self.stored.append(elements)

    def update(self, *_arguments: object) -> None:
        """Do nothing, since an atomic update was followed in full the first time."""


def _computes(operation: CheckedOperation) -> bool:
    """Return whether an instruction does more than is needed to copy a structure or set a bit field."""
    if operation.opcode in ("shl", "shr"):
        distance = operation.instruction.operands[-1]
        return not isinstance(distance, int) or distance % 8 != 0
    if operation.opcode == "cvt":
        return not all(modifier[0] == "u" for modifier in operation.modifiers)
    return operation.opcode not in _MOVES or operation.spread_unknown is not None


def _all_bits(chosen: Lanes, dtype: np.dtype[np.generic]) -> Lanes:
    """Return the shadow of a register in which every bit is unknown for the chosen threads."""
    return chosen if dtype.kind == "b" else -chosen.astype(dtype)


def _poisoned_bytes(values: Lanes) -> Lanes:
    return _all_bits(np.ascontiguousarray(values).view(np.uint8) == POISON, np.dtype("u1")).view(values.dtype)


def _in_each_byte(cause: Lanes, size: int) -> Lanes:
    return cause.astype(f"u{size}") * (256**size // 255)


def _greatest_byte(values: Lanes) -> Lanes:
    return functools.reduce(np.maximum, ((values >> 8 * i).astype(np.uint8) for i in range(values.itemsize)))
