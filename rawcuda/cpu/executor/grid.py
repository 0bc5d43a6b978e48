"""Runs one launch of a kernel, by cutting its grid into batches of whole clusters of thread blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from rawcuda.cpu.executor.batch import Batch, KernelContext, LaunchState
from rawcuda.cpu.executor.clusters import remote_regions
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.module_symbols import DYNAMIC_SHARED
from rawcuda.cpu.executor.program import Kernel
from rawcuda.cpu.executor.registers import FRAME_END
from rawcuda.cpu.executor.scheduler import Scheduler
from rawcuda.cpu.memory import Region, RegionTable, Store
from rawcuda.cpu.status import StatusError
from rawcuda.spans import thread_of

# With this many threads NumPy's cost for each call is negligible, and their registers still fit in the cache.
_MAX_BATCH_THREADS = 1 << 15
# Some kernels get smaller batches. The time that threads spend on a lock grows with the square of their
# number, and recursion needs an amount of memory that is not known beforehand.
_MAX_SMALL_BATCH_THREADS = 1 << 11
_MAX_BATCH_BYTES = 128 << 20

_grid_ids = itertools.count(1)


@dataclass(eq=False)
class Launch:
    """One launch of a kernel, whose configuration the caller has checked."""

    kernel: Kernel
    context: KernelContext
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...] | None
    dynamic_shared_bytes: int
    arguments: bytes
    is_cooperative: bool
    is_resident: bool  # All its blocks fit on the device at once.
    _scheduler: Scheduler = field(init=False)

    def run(self) -> Iterator[None]:
        """Run the kernel. This yields after every basic block, so that the caller can time out or stop.

        Raises StatusError if a thread faults. In debug mode, the fault is reported and ends only this kernel.
        """
        with ExitStack() as cleanup:
            state = self._make_state(cleanup)
            block_count = math.prod(self.grid)
            may_wait_for_later_blocks = self.is_cooperative or (self.is_resident and self.kernel.may_poll)
            step = block_count if may_wait_for_later_blocks else self._blocks_per_batch(state)
            self.context.running_kernels.append(self.describe_progress)
            cleanup.callback(self.context.running_kernels.remove, self.describe_progress)
            checker = self.kernel.program.checker
            checks = None
            if checker:
                from rawcuda.cpu.executor.checks import LaunchChecks  # A plain run need not load them.

                checks = LaunchChecks(self.kernel, state, checker)
            try:
                for first in range(0, block_count, step):
                    batch = Batch(state, range(first, min(first + step, block_count)))
                    with checks.checking(batch) if checks else nullcontext():
                        yield from self._run_batch(batch)
            except FaultError as fault:
                report = self._describe_fault(fault, batch)
                if not checker:
                    raise StatusError(fault.status, report) from None
                checker.report(fault.kind, report)

    def describe_progress(self) -> str:
        """Say where one thread of this launch is, which must have started."""
        running = f"kernel {self.kernel.name} is running"
        if not (found := self._scheduler.find_next_thread()):
            return running
        (lane, depth, instruction), batch = found, self._scheduler.batch
        block, thread = batch.coordinates(lane)
        location = self.kernel.program.describe_location(instruction, self.kernel.callers(batch, depth, lane))
        return f"{running}, with block {block}, thread {thread} at {location}"

    def _run_batch(self, batch: Batch) -> Iterator[None]:
        routine = self.kernel.routine
        batch.grow_local_memory(routine.frame_bytes)
        batch.frame(0)[FRAME_END] = np.array([routine.frame_bytes], np.uint64)
        self._scheduler = Scheduler(batch, routine.entry)
        return self._scheduler.run()

    def _describe_fault(self, fault: FaultError, batch: Batch) -> str:
        assert fault.instruction
        program, callers = self.kernel.program, self.kernel.callers(batch, fault.call_depth, fault.lane)
        thread = thread_of(self.kernel.name, *batch.coordinates(fault.lane))
        headline = f"{thread}: {fault}, at {program.describe_location(fault.instruction, callers)}"
        return "\n  ".join([headline, *fault.notes])

    def _make_state(self, cleanup: ExitStack) -> LaunchState:
        kernel, regions, shared_bytes = self.kernel, [], 0
        dynamic_shared = DYNAMIC_SHARED._replace(nbytes=self.dynamic_shared_bytes)
        for label, address, nbytes, _ in [*kernel.static_shared, dynamic_shared]:
            regions.append(Region(address, nbytes, label, "shared", offset=shared_bytes))
            shared_bytes += nbytes + -nbytes % 32
        if self.cluster and (cluster_size := math.prod(self.cluster)) > 1:
            regions += remote_regions(regions, cluster_size)
        arguments = self._map(cleanup, self.arguments, "the kernel's parameters", "arguments")
        barrier = self._map(cleanup, bytes(8), "the grid's barrier", "global") if self.is_cooperative else 0
        return LaunchState(
            self.context,
            self.grid,
            self.block,
            self.cluster or (1, 1, 1),
            has_explicit_cluster=self.cluster is not None,
            grid_id=next(_grid_ids),
            arguments_address=np.array([arguments], np.uint64),
            grid_barrier_address=barrier,
            shared_variables=RegionTable(regions),
            shared_bytes=shared_bytes,
            dynamic_shared_bytes=self.dynamic_shared_bytes,
            routine_count=len(kernel.routines),
            max_register_count=max(routine.register_count for routine in kernel.routines),
        )

    def _map(self, cleanup: ExitStack, data: bytes, label: str, kind: Literal["arguments", "global"]) -> int:
        """Put a copy of `data` in device memory until the launch ends, and return its address."""
        space, store = self.context.space, Store(np.frombuffer(data, np.uint8).copy())
        region = space.add(Region(space.reserve(len(data), gap=512), len(data), label, kind, store))
        # The list of freed regions is short. If launches stayed on it, they would push out the user's own.
        cleanup.callback(space.freed.pop)
        cleanup.callback(space.remove, region)
        return region.start

    def _blocks_per_batch(self, state: LaunchState) -> int:
        kernel = self.kernel
        thread_bytes = sum(16 * routine.register_count + routine.frame_bytes for routine in kernel.routines)
        block_bytes = thread_bytes * state.threads_per_block + state.shared_bytes
        needs_small_batches = kernel.may_recurse or kernel.may_spin_on_lock
        max_threads = _MAX_SMALL_BATCH_THREADS if needs_small_batches else _MAX_BATCH_THREADS
        count = min(max_threads // state.threads_per_block, _MAX_BATCH_BYTES // block_bytes)
        return max(1, count // state.cluster_size) * state.cluster_size
