"""One launch, cut into batches of whole thread blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np

from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.code import Routine
from rawcuda.cpu.executor.program import DYNAMIC_SHARED, RESERVED_SHARED, Program
from rawcuda.cpu.heap import Heap
from rawcuda.cpu.memory import AddressSpace, Region, RegionTable, Store

# Enough threads that NumPy's overhead is small, and few enough that their registers stay in the cache.
_MOST_THREADS = 1 << 15
# Threads that contend for a lock cost the square of their number. Deep calls cost memory without bound.
_MOST_THREADS_IF_COSTLY = 1 << 11
_BATCH_BYTES = 128 << 20


class Host(Protocol):
    """What a kernel needs of its context."""

    device: int
    space: AddressSpace
    reachable_devices: set[int | None]

    @property
    def heap(self) -> Heap: ...

    @property
    def stack_bytes(self) -> int: ...


class Kernel:
    """What is known of a kernel and of all that it may call."""

    def __init__(self, program: Program, routine: Routine) -> None:
        self.program = program
        self.routine = routine
        self.name = routine.declaration.source_name
        self.routines = program.reachable_from(routine, through_pointers=True)
        self.shared = sorted({variable for r in self.routines for variable in r.shared if variable.nbytes})
        self.static_shared_bytes = sum(
            variable.nbytes for variable in self.shared if variable != RESERVED_SHARED
        )
        self.services = {service for r in self.routines for service in r.services}
        called = program.reachable_from(routine, through_pointers=False)
        self.unsupported = min(
            (r.unsupported for r in called if r.unsupported), key=lambda i: i.line, default=None
        )
        self.may_recurse = any(r.calls_through_pointers or r in _called_by(program, r) for r in self.routines)


class Launch:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    number: int
    workspace: int
    dynamic_shared_bytes: int
    shared_bytes: int  # of each block, with padding

    _numbers = itertools.count(1)

    def __init__(
        self,
        kernel: Kernel,
        host: Host,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        dynamic_shared_bytes: int,
        arguments: bytes,
        is_cooperative: bool,
    ) -> None:
        self.kernel, self.host, self.grid, self.block = kernel, host, grid, block
        self.number = next(self._numbers)
        self.threads_per_block = math.prod(block)
        self.dynamic_shared_bytes = dynamic_shared_bytes
        self._arguments, self._is_cooperative = arguments, is_cooperative
        self.workspace = 0  # where a cooperative grid has its barrier
        self.arguments_address = np.zeros(1, np.uint64)

        self.shared_bytes, regions = 0, []
        for name, address, nbytes, _ in [
            *kernel.shared,
            DYNAMIC_SHARED._replace(nbytes=dynamic_shared_bytes),
        ]:
            regions.append(Region(address, nbytes, name, "shared", offset=self.shared_bytes))
            self.shared_bytes += nbytes + -nbytes % 32
        self.shared = RegionTable(regions)

    def run(self) -> Iterator[None]:
        """Yields often, so that whoever waits can give up."""
        with ExitStack() as regions:
            self.arguments_address[0] = self._place(
                regions, self._arguments, "the kernel's parameters", "arguments"
            )
            if self._is_cooperative:
                self.workspace = self._place(regions, bytes(8), "the grid's barrier", "global")
            total = math.prod(self.grid)
            step = total if self._is_cooperative else self._blocks_per_batch()
            for first in range(0, total, step):
                yield from Batch(self, range(first, min(first + step, total))).run()

    def _place(self, regions: ExitStack, data: bytes, label: str, kind: Any) -> int:
        space, store = self.host.space, Store(np.frombuffer(data, np.uint8).copy())
        region = space.add(Region(space.reserve(len(data), gap=512), len(data), label, kind, store))
        regions.callback(space.freed.pop)  # launches would crowd out the frees that are worth remembering
        regions.callback(space.remove, region)
        return region.start

    def _blocks_per_batch(self) -> int:
        kernel = self.kernel
        thread_bytes = sum(16 * routine.register_count + routine.frame_bytes for routine in kernel.routines)
        block_bytes = thread_bytes * self.threads_per_block + self.shared_bytes
        is_costly = kernel.may_recurse or "lock" in kernel.services
        most_threads = _MOST_THREADS_IF_COSTLY if is_costly else _MOST_THREADS
        return max(1, min(most_threads // self.threads_per_block, _BATCH_BYTES // block_bytes))


def _called_by(program: Program, routine: Routine) -> set[Routine]:
    return {r for callee in routine.callees for r in program.reachable_from(callee, through_pointers=False)}
