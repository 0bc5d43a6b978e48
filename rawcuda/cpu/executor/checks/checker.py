"""Runs the instructions of a kernel one by one, and tells the analyses what each of them does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import Access, Target, Update
from rawcuda.cpu.executor.arguments import Slot
from rawcuda.cpu.executor.batch import AsyncCopy, Batch, LaunchState
from rawcuda.cpu.executor.checks.bounds import Bounds, Origins
from rawcuda.cpu.executor.checks.exchanges import Exchanges
from rawcuda.cpu.executor.checks.initialization import Initialization
from rawcuda.cpu.executor.checks.operations import CheckedOperation, operations_of
from rawcuda.cpu.executor.checks.races.detector import LaunchHistory, RaceDetector
from rawcuda.cpu.executor.checks.requests import Request
from rawcuda.cpu.executor.code import BasicBlock, Jump, Transfers, WaitingThreads
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.lowering import guard_terminator
from rawcuda.cpu.executor.program import Kernel
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes
from rawcuda.raw.kernel_checks import KernelChecker


class LaunchChecks:
    """What the checks keep from one batch of a launch to the next."""

    def __init__(self, kernel: Kernel, launch: LaunchState, debug_mode: KernelChecker) -> None:
        self.kernel = kernel
        self.operations = operations_of(kernel)
        self.origins = Origins(launch, debug_mode)
        self.history = LaunchHistory(kernel, launch) if debug_mode.races else None
        self.checks_initialization = debug_mode.uninitialized

    @contextmanager
    def checking(self, batch: Batch) -> Iterator[None]:
        """Check a batch while it runs."""
        batch.checker = BatchChecker(self, batch)
        try:
            yield
            batch.checker.finish()
        finally:
            batch.checker = None  # This breaks a cycle, so that the batch's memory is freed at once.


class BatchChecker:
    """The checks of one batch. The executor calls its methods, and they raise FaultError for a mistake."""

    def __init__(self, launch: LaunchChecks, batch: Batch) -> None:
        self._batch = batch
        self._operations = launch.operations
        self._bounds = Bounds(launch.kernel, batch, launch.origins)
        self._initialization = Initialization(launch.kernel, batch, launch.checks_initialization)
        self._exchanges = Exchanges(batch, self._initialization)
        self._races = launch.history and RaceDetector(launch.history, batch)
        self._shadows = self._bounds.shadows, self._initialization.bits, self._initialization.causes
        self._operation: CheckedOperation
        # The search for races knows only two scopes. Taking the wider one can never cause a false alarm.
        self._cluster_scope = "gpu" if batch.launch.cluster_size > 1 else "cta"

    def finish(self) -> None:
        """Note that all the threads have exited."""
        if self._races:
            self._races.finish()

    def run_block(self, block: BasicBlock, threads: ActiveThreads) -> Transfers:
        """Do what the scheduler does for a basic block, with the checks around each instruction."""
        operations = self._operations[block]
        try:
            for self._operation in operations[: len(block.operations)]:
                operation = self._operation
                (self._run_guarded if operation.guard else self._run)(operation, threads)
                for register in operation.last_uses:
                    threads.pop(register, None)
                    for shadows in self._shadows:
                        if register in shadows:
                            threads.pop(shadows[register], None)
            threads.save(block.live_out)
            for shadows in filter(None, self._shadows):
                threads.save(shadows.of(block.live_out))
            if block.terminator is None:
                return [Jump(block.successors[0], threads.depth, threads.lanes)]
            self._operation = operation = operations[-1]
            if operation.guard:
                self._initialization.require_known(threads, operation.guard_register, "a branch")
                return guard_terminator(self._terminate, operation.guard, block.successors[-1])(threads) or ()
            return self._terminate(threads)
        except FaultError as fault:
            fault.locate(self._operation.instruction, threads.depth)
            raise

    def _run(self, operation: CheckedOperation, threads: ActiveThreads) -> None:
        self._initialization.before(operation, threads)
        if operation.moves_matrix:
            # A warp makes these accesses as one, after all its lanes have arrived and before any goes on.
            self.synchronize_warps(threads.lanes)
        operation.step(threads)
        if operation.moves_matrix:
            self.synchronize_warps(threads.lanes)
        self._initialization.after(operation, threads)
        self._bounds.propagate(operation, threads)

    def _run_guarded(self, operation: CheckedOperation, threads: ActiveThreads) -> None:
        """A guard that was never written is like a branch, unless it only chooses the value of a register."""
        assert operation.guard
        unknown = self._initialization.read(threads, operation.guard_register)
        if unknown and (not operation.outputs or operation.opcode == "atom"):
            self._initialization.require_known(threads, operation.guard_register, "whether this runs")
        is_enabled = operation.guard(threads)
        enabled_count = np.count_nonzero(is_enabled)
        if enabled_count == len(is_enabled):
            self._run(operation, threads)
        elif enabled_count:
            positions = is_enabled.nonzero()[0]
            self._run(operation, enabled := threads.subset(positions))
            results = [shadow for shadows in self._shadows for shadow in shadows.of(operation.outputs)]
            threads.merge(enabled, positions, operation.outputs + results)
        if unknown:
            self._initialization.make_unknown(threads, operation.outputs, unknown)

    def _terminate(self, threads: ActiveThreads) -> Transfers:
        operation = self._operation
        self._initialization.require_known(threads, operation.destination, "a branch")
        transfers = operation.step(threads) or ()
        for transfer in transfers:
            if isinstance(transfer, WaitingThreads):
                self._exchanges.arrive(operation, threads, transfer)
        return transfers

    def load(self, threads: ActiveThreads, reading: Access, base: Lanes, offset: int) -> list[Lanes]:
        request, operation = Request(threads, self._with_wide_scope(reading), base, offset), self._operation
        targets = self._locate(request)
        elements = access.read(threads, reading, targets)
        self._bounds.loaded(operation, request, targets)
        self._initialization.loaded(operation, request, targets, elements)
        if self._races:
            self._races.load(operation, request, targets)
        return elements

    def store(
        self, threads: ActiveThreads, writing: Access, base: Lanes, offset: int, elements: list[Lanes]
    ) -> None:
        request, operation = Request(threads, self._with_wide_scope(writing), base, offset), self._operation
        targets = self._locate(request)
        if self._races:
            self._races.store(operation, request, targets, elements)
        access.write(threads, writing, targets, elements)
        self._bounds.stored(operation, request, targets)
        self._initialization.stored(request, targets, elements)

    def update(
        self,
        threads: ActiveThreads,
        updating: Access,
        base: Lanes,
        offset: int,
        apply: Callable[[ActiveThreads, list[Target]], Update],
    ) -> None:
        request, operation = Request(threads, self._with_wide_scope(updating), base, offset), self._operation
        targets = self._locate(request)
        update = apply(threads, targets)
        if self._races:
            self._races.update(operation, request, targets, update)
        self._initialization.updated(operation, request, targets, update)

    def _with_wide_scope(self, what: Access) -> Access:
        return what._replace(scope=self._cluster_scope) if what.scope == "cluster" else what

    def _locate(self, request: Request) -> list[Target]:
        """Find the memory of an access. The targets leave out the threads whose access debug mode refuses."""
        threads, what, base, offset = request
        self._initialization.require_known(threads, what.pointer, f"the address of its {what.verb}")
        refused = self._bounds.check(self._operation, request)
        if refused is None:
            try:
                return access.locate(*request)
            except FaultError as fault:
                self._bounds.report_if_wild(self._operation, request, fault)
                raise
        if not len(allowed := np.flatnonzero(~refused)):
            return []
        targets = access.locate(threads.subset(allowed), what, threads.broadcast(base)[allowed], offset)
        return [
            t._replace(positions=allowed if t.positions is None else allowed[t.positions]) for t in targets
        ]

    def fence(self, lanes: Lanes, order: str, scope: str) -> None:
        if self._races:
            self._races.ordering.fence(lanes, order, self._cluster_scope if scope == "cluster" else scope)

    def finish_copy(self, copy: AsyncCopy) -> None:
        """Note that an asynchronous copy is complete."""
        if self._races:
            self._races.finish_copy(copy)

    def arrive(self, lanes: Lanes, barriers: Lanes) -> None:
        """Note a `bar.arrive`. `barriers` has the index of each thread's barrier among all of the batch."""
        if self._races:
            self._races.ordering.arrive(lanes, barriers)

    def arrive_at_phase(self, lanes: Lanes, barriers: Lanes) -> None:
        """Note an arrival at an mbarrier or at a cluster's barrier."""
        if self._races:
            self._races.ordering.arrive_at_phase(lanes, barriers)

    def complete_phase(self, barriers: Lanes) -> None:
        if self._races:
            self._races.ordering.phases.complete(barriers)

    def pass_phase(self, lanes: Lanes, barriers: Lanes) -> None:
        """Note that threads have found the phases of their barriers complete."""
        if self._races:
            self._races.ordering.phases.wait(lanes, barriers)

    def synchronize_warps(self, lanes: Lanes) -> None:
        """Note an instruction that orders whole warps as `__syncwarp` does."""
        if self._races:
            self._races.ordering.synchronize_warps(lanes, np.full(len(lanes), 0xFFFF_FFFF, np.uint32))

    def synchronize(self, groups: list[WaitingThreads], lanes: Lanes, values: list[Lanes]) -> None:
        """Note that threads go on from a sync point. `lanes` and `values` are those of all the groups."""
        operations = [self._operations[group.point.block][-1] for group in groups]
        if any(operation.outputs for operation in operations):
            self._exchanges.complete(operations, groups, lanes, values)
            for operation, group in zip(operations, groups, strict=True):
                self._bounds.forget(ActiveThreads(self._batch, group.depth, group.lanes), operation.outputs)
        if "cluster" in operations[0].modifiers:
            return  # Its rule has called `pass_phase`.
        if self._races and groups[0].point.rule.is_barrier:
            self._races.pass_barrier(lanes, *values[:2])
        elif self._races and "warp" in operations[0].modifiers:
            self._races.ordering.synchronize_warps(lanes, values[0])
        elif self._races:
            self._races.ordering.exchange(lanes, values[0])

    def enter_frame(self, threads: ActiveThreads) -> None:
        for shadows in self._shadows:
            shadows.enter_frame(threads)

    def pass_value(self, source: Slot, sender: ActiveThreads, target: Slot, receiver: ActiveThreads) -> None:
        for shadows in self._shadows:
            shadows.pass_value(source, sender, target, receiver)

    def return_from_system(self, name: str, threads: ActiveThreads, result: Slot, values: list[int]) -> None:
        """Note the result of a function that the driver supplies."""
        for shadows in self._shadows:
            shadows.put(result, threads, [np.zeros(1, np.uint64)])
        if name == "malloc":
            self._bounds.allocated(threads, result, values)
            if self._races:
                self._races.allocated(values)
