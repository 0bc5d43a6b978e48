"""One checked launch of a kernel or a graph, from its arguments to what it did."""

from __future__ import annotations

from collections.abc import Sequence

from rawcuda import raw
from rawcuda.debug.mode.kernels.access_map import AccessMap
from rawcuda.debug.mode.kernels.arguments import KernelCall
from rawcuda.debug.mode.kernels.bounds import Bounds
from rawcuda.debug.mode.ledger import Ledger
from rawcuda.debug.mode.ordering.footprint import Footprint
from rawcuda.debug.mode.places import Place
from rawcuda.errors import KernelErrorKind
from rawcuda.raw.kernel_checks import BadAccess


class Run:
    """The launches that a `Runner` waits for together. `what` names the first, as in "kernel scale".

    There is usually just one. More join it only while it is overdue.
    """

    def __init__(self, ledger: Ledger, what: str, stream: int, place: Place, records_footprint: bool) -> None:
        self.what, self.stream, self.place = what, stream, place
        self.access_map = AccessMap(ledger)
        self.calls: list[KernelCall] = []
        self.origins: dict[tuple[int, int], Bounds] = {}  # The key is a word's offset, and its value.
        self.footprint = Footprint() if records_footprint else None
        self.launch_count = 0
        # This is the first mistake: an access that was skipped, or a kind and a message from the driver.
        self.mistake: BadAccess | tuple[KernelErrorKind, str] | None = None
        self.skipped_count = self.unchecked_count = 0

    def add_launch(self, cu: raw.Api, calls: Sequence[KernelCall]) -> None:
        """Find the object of each pointer of a launch. The launch's context must be current."""
        self.launch_count += 1
        self.calls += calls
        for call in calls:
            module = call.kernel.module
            slots = module.rewritten.slots.get(call.kernel.symbol, ()) if module.rewritten else call.words
            may_search = not module.rewritten or module.rewritten.reaches_beyond_arguments
            for offset, word in call.words.items() if module.is_checked else ():
                bounds = call.bounds_at(offset)
                if may_search or not bounds:  # A search needs the whole allocation around an array too.
                    found = self.access_map.follow(cu, word, offset in slots)
                    bounds = bounds or found
                if bounds:
                    self.origins[offset, word] = widest(self.origins.get((offset, word)), bounds)

    def describe(self, address: int) -> str:
        """Say which object an address is in, as `AccessMap.describe` does."""
        return self.access_map.describe(address, self.origins.values())


def widest(first: Bounds | None, second: Bounds) -> Bounds:
    """Return bounds that admit all that two others do, for two launches that a check cannot tell apart."""
    if first is None or vars(first) == vars(second):
        return second
    start, end, larger = (
        min(first.start, second.start),
        max(first.end, second.end),
        max(first, second, key=_size),
    )
    levels = first.levels if (first.start, first.levels) == (second.start, second.levels) else ()
    is_writable = first.is_writable or second.is_writable
    return Bounds(start, end - start, larger.label, is_writable, larger.block, levels, larger.made)


def _size(bounds: Bounds) -> int:
    return bounds.nbytes
