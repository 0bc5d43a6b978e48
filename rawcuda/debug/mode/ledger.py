"""What was made and closed, and where. Freed memory waits here before the driver gets it back."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rawcuda.core.extension import ContextBarrier
from rawcuda.debug.mode.places import Place, here
from rawcuda.spans import Span, SpanTable

if TYPE_CHECKING:
    from rawcuda.debug.mode.rewrite import Rewritten
    from rawcuda.debug.mode.watch import Watch

_GHOSTS_REMEMBERED = 4096
# The outermost functions of ours under which a free is the caller's own wish.
_CLOSERS = {"close", "__exit__", "checked", "traced"}


@dataclass(eq=False)
class ContextRecord:
    handle: int
    id: int
    holds: list[Place] = field(default_factory=list)  # where it was created, or each retain not yet released
    watch: Watch | None = None
    barrier: ContextBarrier | None = None
    is_gone: bool = False


@dataclass(eq=False)
class Block(Span):
    """As a span it includes the gaps on either side of what is `usable`."""

    usable: Span
    kind: str
    context: ContextRecord | None
    made: Place
    freed: str = ""  # how and where
    is_writable: bool = True
    release: Callable[[], object] | None = None  # really frees it
    unmap: Callable[[], None] | None = None  # if it ends against a guard page

    @property
    def hides_bounds(self) -> bool:
        """Whether the driver takes its gaps, or its time in quarantine, for live memory."""
        return self.release is not None or self.kind == "global"

    def history(self) -> list[str]:
        return [
            f"{'loaded' if self.kind == 'global' else 'allocated'} at {self.made}",
            *filter(None, [self.freed]),
        ]


@dataclass(eq=False)
class ModuleRecord:
    handle: int
    context: ContextRecord
    nbytes: int
    made: Place
    rewritten: Rewritten | None = None
    unloaded: Place | None = None
    globals: list[Block] = field(default_factory=list)


class Ledger:
    """Callers hold `lock` while they change it."""

    def __init__(self, quarantine_bytes: int) -> None:
        self.lock = threading.RLock()
        self.version = 0  # counts the changes to `blocks`
        self.blocks = SpanTable[Block]()  # the live ones, and those in quarantine
        # Gone with their context, so the driver may give their addresses out.
        self.orphans = SpanTable[Block]()
        self.contexts: dict[int, ContextRecord] = {}
        self.modules: dict[int, ModuleRecord] = {}
        self.functions: dict[int, tuple[ModuleRecord, str]] = {}
        self.reservations: dict[int, int] = {}
        self.quarantine_bytes = quarantine_bytes
        self._ghosts: deque[Block] = deque()
        self._quarantine: deque[tuple[int, Callable[[], object]]] = deque()
        self._held_bytes = 0

    def add(self, block: Block) -> Block:
        for stale in self.blocks.overlapping(block.start, block.nbytes):
            self.forget(stale, "freed by other code")
        self.version += 1
        return self.blocks.add(block)

    def live_blocks(self) -> list[Block]:
        return [block for block in self.blocks.spans.copy() if not block.freed]

    def free(self, block: Block, how: str = "") -> None:
        """Mark it, and keep its addresses from the driver for as long as the budget allows."""
        block.freed = how or freed_here("freed")
        self.version += 1
        self.hold_back(block.nbytes, lambda: self.forget(block))

    def hold_back(self, nbytes: int, release: Callable[[], object]) -> None:
        if nbytes > self.quarantine_bytes:  # it would only push all the others out
            release()
            return
        self._quarantine.append((nbytes, release))
        self._held_bytes += nbytes
        self.shrink_to(self.quarantine_bytes)

    def shrink_to(self, nbytes: int) -> None:
        while self._held_bytes > nbytes:
            size, release = self._quarantine.popleft()
            self._held_bytes -= size
            release()

    def forget(self, block: Block, how: str = "") -> None:
        """Its addresses are the driver's again. With `how`, the driver has freed it already."""
        if self.blocks.find(block.start) is not block:
            return
        self.blocks.remove(block)
        self.version += 1
        release, block.release, block.freed = block.release, None, block.freed or how
        self._ghosts.append(block)
        if len(self._ghosts) > _GHOSTS_REMEMBERED:
            self.disown(self._ghosts.popleft())
        if release and (not how or block.unmap):
            release()

    def lose(self, context: ContextRecord, how: str) -> None:
        context.is_gone = True
        del self.contexts[context.id]
        for block in [block for block in self.blocks.spans if block.context is context]:
            was_live = not block.freed
            self.forget(block, how)
            if was_live and not self.orphans.overlapping(block.start, block.nbytes):
                self.orphans.add(block)
        self.modules = {handle: m for handle, m in self.modules.items() if m.context is not context}
        self.functions = {handle: f for handle, f in self.functions.items() if f[0].context is not context}

    def disown(self, orphan: Block) -> None:
        if self.orphans.find(orphan.start) is orphan:
            self.orphans.remove(orphan)

    def ghost_at(self, address: int) -> Block | None:
        """The last block that was there, if it is remembered. The address may have a new owner."""
        return next((block for block in reversed(self._ghosts.copy()) if block.holds(address)), None)


def freed_here(verb: str) -> str:
    place = here()
    if place.called in _CLOSERS:
        return f"{verb} at {place}"
    return f"let go of earlier, and {verb} during the call at {place}"
