"""How debug mode and a driver that interprets kernels share the work of checking them.

The driver knows what a kernel does: where each pointer came from, and which threads are ordered. Debug mode
knows the program around it: which object an address belongs to, where that was made, and what other streams
use. They meet in `KernelChecker`, which the driver gets through `DriverCapabilities.check_module`.
"""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from rawcuda.errors import KernelErrorKind
    from rawcuda.spans import Span


class AccessKind(enum.IntEnum):
    """How an instruction uses memory."""

    READ = 0
    WRITE = 1
    ATOMIC = 2  # This is an `atom` or a `red`.


class BadAccess(NamedTuple):
    """An access to global memory that was refused and skipped."""

    kernel: str  # This is the name in the source code.
    block: tuple[int, ...]
    thread: tuple[int, ...]
    kind: AccessKind
    address: int
    nbytes: int
    origin: Span | None  # This is the object that the pointer came from, if that is known.
    location: str  # This is what `rawcuda.ptx.locations.describe_location` returns.


class KernelChecker(Protocol):
    """Debug mode's side of the checks. The driver may call it on any thread, and with its own lock held.

    Nothing that is reported here is a fault: the launch succeeds, and the context stays usable. Debug mode
    raises `KernelError` for the first report when the launch has ended.
    """

    races: bool  # The driver should look for races between the threads of a kernel.
    uninitialized: bool  # The driver should look for uses of values that were never written.

    def origin_of(self, pointer: int, offset: int | None) -> Span | None:
        """Return the object that an access through `pointer` must stay inside, or None if there is none.

        `pointer` is the 8-byte word at `offset` in the kernel's packed parameters. If `offset` is None, it is
        the address of a module's global. The answer holds until the end of one run of the kernel.
        """

    def check(
        self, kind: AccessKind, addresses: NDArray[np.uint64], nbytes: int, origin: Span | None
    ) -> NDArray[np.bool_] | None:
        """Check and record accesses to global memory. Return a mask of the illegal ones, or None if none is.

        `origin` is a result of `origin_of`, or None for pointers that were loaded from memory or whose origin
        is in doubt. The driver skips the illegal accesses, so that a load gives zero, and reports them.
        Alignment is the driver's to check, and so is any address that debug mode does not know.
        """

    def report_access(self, first: BadAccess, count: int) -> None:
        """Note that `count` accesses were skipped, because `check` refused them or they were misaligned."""

    def report(self, kind: KernelErrorKind, message: str) -> None:
        """Note any other mistake, such as a race. The driver may then go on or end the kernel.

        `message` names the kernel, the threads and the source lines. Debug mode adds the line of the launch.
        """

    def describe(self, address: int) -> str | None:
        """Return a phrase such as "8 bytes into an allocation (64 bytes at 0x1000), allocated at a.py:3"."""
