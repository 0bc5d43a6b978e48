"""Debug mode's side of the checks on a driver that interprets kernels, such as the CPU driver."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from rawcuda.debug.mode.kernels.access_map import NOT_KNOWN, UNKNOWN
from rawcuda.debug.mode.kernels.bounds import Bounds
from rawcuda.debug.mode.kernels.run import Run
from rawcuda.debug.mode.ledger import Ledger
from rawcuda.debug.mode.options import Options
from rawcuda.errors import KernelErrorKind
from rawcuda.raw.kernel_checks import AccessKind, BadAccess
from rawcuda.spans import Span

# A search outside the ledger's blocks settles this many bytes at a time.
_LOOKAHEAD_BYTES = 4096


class Checker:
    """The `KernelChecker` of one context. It answers for `run`, which the context's `Runner` sets.

    A kernel that runs at any other time was launched out of debug mode's sight, so nobody could be told of a
    skipped access. All its accesses are let through.
    """

    def __init__(self, ledger: Ledger, options: Options) -> None:
        self.races, self.uninitialized = bool(options.races), bool(options.uninitialized)
        self.run: Run | None = None
        self._ledger = ledger

    def origin_of(self, pointer: int, offset: int | None) -> Span | None:
        if offset is not None:
            return self.run.origins.get((offset, pointer)) if self.run else None
        block = self._ledger.block_at(pointer)
        return Bounds.of_block(block) if block else None

    def check(
        self, kind: AccessKind, addresses: NDArray[np.uint64], nbytes: int, origin: Span | None
    ) -> NDArray[np.bool_] | None:
        if (run := self.run) is None or not len(addresses):
            return None
        writes = kind is not AccessKind.READ
        if isinstance(origin, Bounds):
            is_illegal = _is_outside(addresses, nbytes, origin.start, origin.end_for(writes=writes))
            if origin.levels:
                is_illegal |= origin.is_in_gap(addresses, nbytes)
        else:
            is_illegal = _search(run, addresses, nbytes, writes)
        has_illegal = is_illegal.any()
        if run.footprint is not None:
            run.footprint.add_accesses(kind, addresses[~is_illegal] if has_illegal else addresses, nbytes)
        return is_illegal if has_illegal else None

    def report_access(self, first: BadAccess, count: int) -> None:
        if run := self.run:
            run.mistake, run.skipped_count = run.mistake or first, run.skipped_count + count

    def report(self, kind: KernelErrorKind, message: str) -> None:
        if run := self.run:
            run.mistake = run.mistake or (kind, message)

    def describe(self, address: int) -> str | None:
        text = self.run.describe(address) if self.run else NOT_KNOWN
        return None if text == NOT_KNOWN else text.removeprefix("is ")


def _search(run: Run, addresses: NDArray[np.uint64], nbytes: int, writes: bool) -> NDArray[np.bool_]:
    """Return which accesses are illegal. Each zone that they touch is looked up once."""
    order = np.argsort(addresses, kind="stable")
    ascending, is_illegal, first = addresses[order], np.zeros(len(addresses), bool), 0
    while first < len(ascending):
        zone = run.access_map.zone_at(int(ascending[first]), _LOOKAHEAD_BYTES)
        last = int(np.searchsorted(ascending, np.uint64(zone.high - 1), "right"))
        if zone.start == UNKNOWN:
            run.unchecked_count += last - first
        else:
            end = zone.write_end if writes else zone.read_end
            is_illegal[order[first:last]] = _is_outside(ascending[first:last], nbytes, zone.start, end)
        first = last
    return is_illegal


def _is_outside(addresses: NDArray[np.uint64], nbytes: int, start: int, end: int) -> NDArray[np.bool_]:
    return addresses - np.uint64(start) >= np.uint64(max(end - start - nbytes + 1, 0))
