"""Which bytes each unfinished operation has used."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from rawcuda.debug.mode.ordering.footprint import PAGE_BYTES, Footprint, page_masks
from rawcuda.debug.mode.ordering.timelines import Clock, Timeline
from rawcuda.debug.mode.places import Place
from rawcuda.raw.kernel_checks import AccessKind
from rawcuda.spans import Span


class Operation(NamedTuple):
    """A launch, copy or fill. `what` names it, and `number` is its place in its stream."""

    what: str
    timeline: Timeline
    number: int
    place: Place


class Conflict(NamedTuple):
    """The first byte that a new operation and an earlier one both use, and how each uses it."""

    address: int
    kind: AccessKind
    earlier: Operation
    earlier_kind: AccessKind


@dataclass
class _Uses:
    """What one stream has done to one page in one way. `by_mask` has the newest operation last."""

    union: int = 0
    by_mask: dict[int, Operation] = field(default_factory=dict)


class History:
    """The uses of memory by page. Those of a stream are dropped when the host has waited for all of it."""

    def __init__(self) -> None:
        self._pages: dict[int, dict[tuple[Timeline, AccessKind], _Uses]] = {}
        self._pages_of = defaultdict[Timeline, set[int]](set)

    def add(self, operation: Operation, clock: Clock, footprint: Footprint) -> Conflict | None:
        """Record an operation that comes after `clock`, and return its first conflict with any other."""
        conflict = None
        for page, kind, mask in footprint:
            all_uses = self._pages.setdefault(page, {})
            for (timeline, other_kind), uses in all_uses.items():
                # Two reads do not conflict, and neither do two atomic updates.
                if (
                    not conflict
                    and (kind is AccessKind.WRITE or kind is not other_kind)
                    and uses.union & mask
                ):
                    ordered = max(clock.get(timeline, 0), timeline.finished)
                    if found := _newest_unordered(uses, mask, ordered):
                        conflict = Conflict(page * PAGE_BYTES + found[0], kind, found[1], other_kind)
            uses = all_uses.setdefault((operation.timeline, kind), _Uses())
            uses.union = uses.union | mask if uses.union else mask
            uses.by_mask.pop(mask, None)
            uses.by_mask[mask] = operation
            self._pages_of[operation.timeline].add(page)
        return conflict

    def forget_stream(self, timeline: Timeline) -> None:
        for page in self._pages_of.pop(timeline, ()):
            for kind in AccessKind:
                self._pages[page].pop((timeline, kind), None)
            if not self._pages[page]:
                del self._pages[page]

    def forget_memory(self, span: Span) -> None:
        """Drop the uses of some memory, whose addresses may next belong to another object."""
        for page, gone in page_masks(span.start, span.nbytes) if self._pages else ():
            for uses in self._pages.get(page, {}).values():
                if uses.union & gone:
                    uses.union &= ~gone
                    kept = [
                        (mask & ~gone, operation) for mask, operation in uses.by_mask.items() if mask & ~gone
                    ]
                    uses.by_mask = dict(sorted(dict(kept).items(), key=lambda pair: pair[1].number))


def _newest_unordered(uses: _Uses, mask: int, ordered: int) -> tuple[int, Operation] | None:
    """Return the first shared byte and the operation, among those whose number is above `ordered`."""
    for other_mask, operation in reversed(uses.by_mask.items()):
        if operation.number <= ordered:
            break
        if shared := mask & other_mask:
            return (shared & -shared).bit_length() - 1, operation
    return None
