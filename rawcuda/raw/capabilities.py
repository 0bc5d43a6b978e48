"""How a driver that is written in Python declares what it can do beyond NVIDIA's C API."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from rawcuda.raw.kernel_checks import KernelChecker

# A driver declares its capabilities through `resolve`, under this symbol. A wrapper that only forwards
# `resolve` therefore forwards the capabilities too.
CAPABILITIES_SYMBOL = "rawcudaGetCapabilities"


class DriverCapabilities(NamedTuple):
    """What rawcuda may assume about a driver. The defaults describe NVIDIA's.

    To declare others, return `capabilities.report` from `resolve` for `CAPABILITIES_SYMBOL`.
    """

    # The driver reports stale addresses, so `ctx.alloc` never takes over a block that waits to be freed.
    checks_addresses: bool = False
    # The driver must see every free when it happens, so pools do not cache blocks either.
    checks_use_after_free: bool = False
    # Returns the line of the user's program that is running. Error messages then say where things were made.
    caller_location: Callable[[], object] | None = None
    # Device memory is really host memory. This returns an address's host address, and the memory's owner.
    host_address: Callable[[int], tuple[int, object]] | None = None
    # Takes a pooled block's address, the bytes that its new buffer uses, and the pool's stream.
    set_usable_bytes: Callable[[int, int, int], None] | None = None
    # Waits for every stream of the current context without disturbing a capture, and returns a status.
    # Without it, rawcuda relies on cuMemFree to do that.
    wait_for_all_streams: Callable[[], int] | None = None
    # The driver interprets kernels, so debug mode need not rewrite them. This takes a module's handle, and
    # the checker that the driver must consult whenever it runs one of that module's kernels.
    check_module: Callable[[int, KernelChecker], None] | None = None
    # Makes the driver remember which bytes have been written, in all memory that is allocated from now on.
    track_initialization: Callable[[], None] | None = None
    # Returns a phrase for the message of a timeout, such as "kernel spin is running, at PTX line 20", or "".
    describe_running_kernel: Callable[[], str] | None = None
    # Is told when a context starts (True) or stops (False) using memory that rawcuda does not own. It takes
    # the `AddressRange`, and is called with a lock held, so it must not block.
    note_external_range: Callable[[Any, bool], None] | None = None
    # Takes a function that launches a kernel, and returns one that shows the driver its arguments too.
    wrap_launch_stub: Callable[[Callable[..., None]], Callable[..., None]] | None = None
    # Is told the same by the general path, which also packs for graphs. It takes the address of the
    # `kernelParams` table, the arguments, and the `Region` of each foreign array by its index.
    note_arguments: Callable[[int, Sequence[object], Mapping[int, Any]], None] | None = None
    # These replace cuStreamQuery and cuEventQuery where rawcuda asks for its own bookkeeping, and not because
    # the program waits. They take a `c_void_p.from_param` handle, and may call finished work unfinished.
    peek_stream: Callable[[Any], int] | None = None
    peek_event: Callable[[Any], int] | None = None
    # The driver runs or rewrites PTX, so `ctx.compile` gives it PTX and not a cubin.
    needs_ptx: bool = False
    # Debug mode's state, if debug mode is part of this driver.
    debugger: object = None

    def report(self, answers: list[DriverCapabilities]) -> int:
        """Append these capabilities to `answers`, and return CUDA_SUCCESS as a driver function would."""
        answers.append(self)
        return 0
