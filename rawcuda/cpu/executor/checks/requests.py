"""One memory access of many threads, as the checks see it, and the words in which reports describe it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rawcuda.cpu.executor.access import WINDOWS, Access, add_offset, describe
from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.program import Kernel
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx.syntax import Instruction


class Request(NamedTuple):
    """An access by some threads, each at its `base + offset`."""

    threads: ActiveThreads
    access: Access
    base: Lanes
    offset: int

    def addresses(self) -> Lanes:
        """Return each thread's address, or a single one for all."""
        return add_offset(self.base, self.offset).astype(np.uint64, copy=False)

    def place(self, position: int) -> Place:
        """Return what the thread at a position of `threads.lanes` accesses."""
        address, space = int(self.addresses()[position % len(self.base)]), self.access.space
        if space == "generic":
            space = next((name for name, start in WINDOWS.items() if address >> 32 == start >> 32), "global")
            address -= WINDOWS.get(space, 0)
        return Place(self.access._replace(space=space), address)


class Place(NamedTuple):
    """One thread's access, whose state space is not generic."""

    access: Access
    address: int

    def __str__(self) -> str:
        return describe(self.access, self.address)

    def position(self, kernel: Kernel, batch: Batch) -> str:
        """Return a phrase such as "8 bytes into shared variable 'tile' (64 bytes at 0x180000)"."""
        launch, checker = batch.launch, kernel.program.checker
        if self.access.space == "local":
            return "in the thread's local memory"
        if self.access.space == "shared":
            return launch.shared_variables.describe_address(self.address).removeprefix("is ")
        assert checker
        return checker.describe(self.address) or (
            launch.context.space.describe_address(self.address).removeprefix("is ")
        )


class Site(NamedTuple):
    """An instruction, and the calls through which a thread reached it, the innermost first."""

    instruction: Instruction
    callers: list[Instruction]

    @classmethod
    def of(cls, kernel: Kernel, instruction: Instruction, threads: ActiveThreads, position: int = 0) -> Site:
        return cls(instruction, kernel.callers(threads.batch, threads.depth, threads.lanes[position]))

    def describe(self, kernel: Kernel) -> str:
        return kernel.program.describe_location(self.instruction, self.callers)
