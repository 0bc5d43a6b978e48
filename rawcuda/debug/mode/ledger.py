"""The record of what was made and closed and where, with the quarantine in which freed memory waits."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rawcuda.debug.mode.places import Place
from rawcuda.spans import BEYOND_ANY_MEMORY, OverlappingSpans, Span, SpanTable

if TYPE_CHECKING:
    from rawcuda.debug.mode.rewrite.module import RewrittenModule

_MAX_RELEASED_BLOCKS = 4096
_MIN_TRACKED_CHANGES = 64


@dataclass(eq=False)
class ContextRecord:
    """A driver context, and what is lost when it is destroyed."""

    handle: int
    id: int
    retains: list[Place] = field(default_factory=list)  # This has its creation, or each retain that is left.
    blocks: set[Block] = field(default_factory=set)
    modules: set[ModuleRecord] = field(default_factory=set)
    is_gone: bool = False


@dataclass(eq=False)
class Block(Span):
    """An allocation, a mapping or a global. As a span, it includes the gaps on either side of `usable`."""

    usable: Span
    kind: str  # This is "device", "managed", "pinned" or "global".
    context: ContextRecord | None
    made: Place
    freed: str = ""  # Once it is freed, this says how and where.
    is_writable: bool = True
    release: Callable[[], object] | None = None  # This gives the memory back to the driver.
    unmap: Callable[[], None] | None = None  # Only a block that ends at a guard page has this.

    @classmethod
    def without_gaps(cls, usable: Span, kind: str, context: ContextRecord | None, made: Place) -> Block:
        return cls(usable.start, usable.nbytes, "", usable, kind, context, made)

    @property
    def hides_bounds(self) -> bool:
        """Whether the driver takes the block's gaps, or its time in quarantine, for live memory."""
        return self.release is not None or self.kind == "global"

    def history(self) -> list[str]:
        """Return a phrase for where the block was made, and one for where it was freed if it was."""
        made = f"{'loaded' if self.kind == 'global' else 'allocated'} at {self.made}"
        return [made, self.freed] if self.freed else [made]


@dataclass(eq=False)
class Grant(Span):
    """Memory that was allocated out of debug mode's sight, and that the program has said it uses."""

    is_writable: bool


@dataclass(eq=False)
class ModuleRecord:
    """A loaded module. If it `is_checked` but not `rewritten`, the driver checks its kernels."""

    handle: int
    context: ContextRecord
    nbytes: int
    made: Place
    is_checked: bool = False
    rewritten: RewrittenModule | None = None
    slots_address: int = 0
    unloaded: Place | None = None
    is_meant_to_stay: bool = False  # It stands in for another library's module, and so is no leak.
    globals: dict[int, Block] = field(default_factory=dict)
    functions: set[int] = field(default_factory=set)


@dataclass(eq=False)
class KernelRecord:
    """A kernel, and the offset and size of each of its parameters."""

    module: ModuleRecord
    symbol: str
    name: str
    parameters: list[tuple[int, int]] | None = None  # This is None until its first launch.


class Changes:
    """The ranges of addresses whose meaning has changed since one reader of the ledger last looked."""

    def __init__(self) -> None:
        self.ranges = {(0, BEYOND_ANY_MEMORY)}


class Ledger:
    """All the memory, modules and contexts that one debugger has seen. Hold `lock` to change it.

    Holders of `lock` call the driver, and a driver may look addresses up while it holds a lock of its own. So
    the indexes have a separate `index_lock`, under which nothing else is ever locked.
    """

    def __init__(self, quarantine_bytes: int) -> None:
        self.lock, self.index_lock = threading.RLock(), threading.RLock()
        self.blocks = SpanTable[Block]()  # These are the live blocks, and those in quarantine.
        self.grants = OverlappingSpans[Grant]()
        # These blocks were live when their context was destroyed, so the driver may give their addresses out.
        self.orphans = SpanTable[Block]()
        self.reservations = SpanTable[Span]()
        self.contexts: dict[int, ContextRecord] = {}
        self.modules: dict[int, ModuleRecord] = {}
        self.kernels: dict[int, KernelRecord] = {}
        self.quarantine_bytes = quarantine_bytes
        self.total_bytes = 0  # This is the size of all of `blocks`.
        self._readers = weakref.WeakSet[Changes]()
        self._grant_count = 0
        self._released = SpanTable[Block]()
        self._release_order: deque[Block] = deque()
        self._quarantine: deque[tuple[int, Callable[[], object]]] = deque()
        self._quarantined_bytes = 0

    def block_at(self, address: int) -> Block | None:
        """Return the live or quarantined block that has an address in it or in its gaps, or None."""
        with self.index_lock:
            return self.blocks.find(address)

    def released_block_at(self, address: int) -> Block | None:
        """Return the last block that was at an address, or None. The address may be in use again."""
        with self.index_lock:
            return self._released.find(address)

    def live_blocks(self) -> list[Block]:
        return [block for block in self.blocks.spans.copy() if not block.freed]

    def live_near(self, address: int, margin: int) -> list[Span]:
        """Return the usable parts of the live blocks that come within `margin` bytes of an address."""
        with self.index_lock:
            usable = (
                b.usable for b in self.blocks.overlapping(address - margin, 2 * margin + 1) if not b.freed
            )
            return [span for span in usable if span.distance_to(address) <= margin]

    def watch_changes(self) -> Changes:
        """Return an object that collects the changes from now on. Empty it under `index_lock`."""
        with self.index_lock:
            self._readers.add(changes := Changes())
        return changes

    def note_change(self, span: Span) -> None:
        """Tell the readers that some addresses have a new meaning. Call this after the change."""
        with self.index_lock:
            for changes in self._readers:
                changes.ranges.add((span.start, span.end))
                if len(changes.ranges) > _MIN_TRACKED_CHANGES + len(self.blocks.spans) + self._grant_count:
                    changes.ranges = Changes().ranges

    def add(self, block: Block) -> Block:
        for stale in self.blocks.overlapping(block.start, block.nbytes):
            self.forget(stale, "freed by other code")
        if block.context:
            block.context.blocks.add(block)
        with self.index_lock:
            self.note_change(self.blocks.add(block))
            self.total_bytes += block.nbytes
        return block

    def remove(self, block: Block) -> None:
        """Take a block out of the ledger, and leave no trace of it."""
        if block.context:
            block.context.blocks.discard(block)
        with self.index_lock:
            self.blocks.remove(block)
            self.total_bytes -= block.nbytes
            self.note_change(block)

    def grant(self, grant: Grant) -> None:
        with self.index_lock:
            self.grants.add(grant)
            self._grant_count += 1
            self.note_change(grant)

    def revoke(self, grant: Grant) -> None:
        with self.index_lock:
            self.grants.discard(grant)
            self._grant_count -= 1
            self.note_change(grant)

    def mark_freed(self, blocks: Iterable[Block], how: str) -> None:
        for block in blocks:
            block.freed = how
            self.note_change(block)

    def free(self, block: Block, how: str) -> None:
        """Mark a block as freed, and keep its addresses from the driver for as long as the budget allows."""
        self.mark_freed([block], how)
        self.quarantine(block.nbytes, lambda: self.forget(block))

    def quarantine(self, nbytes: int, release: Callable[[], object]) -> None:
        """Call `release` once newer entries need the `nbytes` that it takes of the budget."""
        if nbytes > self.quarantine_bytes:  # It would only push all the others out.
            release()
            return
        self._quarantine.append((nbytes, release))
        self._quarantined_bytes += nbytes
        self.shrink_quarantine(self.quarantine_bytes)

    def shrink_quarantine(self, nbytes: int) -> None:
        while self._quarantined_bytes > nbytes and self._quarantine:
            size, release = self._quarantine.popleft()
            self._quarantined_bytes -= size
            release()

    def forget(self, block: Block, how: str = "") -> None:
        """Give a block's addresses back to the driver. `how` says that the driver has freed it already."""
        if self.blocks.find(block.start) is not block:
            return
        self.remove(block)
        release, block.release, block.freed = block.release, None, block.freed or how
        self.remember_released(block)
        if release and (not how or block.unmap):
            release()

    def remember_released(self, block: Block) -> None:
        """Keep a block that is gone, so that a stale pointer into it can still be explained."""
        with self.index_lock:
            for older in self._released.overlapping(block.start, block.nbytes):
                self._released.remove(older)
            self._release_order.append(self._released.add(block))
            if len(self._release_order) > _MAX_RELEASED_BLOCKS:
                oldest = self._release_order.popleft()
                self.drop_orphan(oldest)
                if self._released.find(oldest.start) is oldest:
                    self._released.remove(oldest)

    def forget_module(self, module: ModuleRecord) -> None:
        module.context.modules.discard(module)
        self.modules.pop(module.handle, None)
        for function in module.functions:
            self.kernels.pop(function, None)

    def lose_context(self, context: ContextRecord, how: str) -> None:
        """Note that a context was destroyed, and its memory and modules with it."""
        context.is_gone = True
        del self.contexts[context.id]
        for block in sorted(context.blocks, key=lambda block: -block.start):
            was_live = not block.freed
            self.forget(block, how)
            if was_live and not self.orphans.overlapping(block.start, block.nbytes):
                self.orphans.add(block)
        for module in list(context.modules):
            self.forget_module(module)

    def park(self, block: Block, orphan: Block) -> None:
        """Quarantine a new block that has the addresses of an orphan, to keep catching stale pointers."""
        self.free(self.add(dataclasses.replace(block, usable=orphan.usable, made=orphan.made)), orphan.freed)

    def drop_orphan(self, orphan: Block) -> None:
        if self.orphans.find(orphan.start) is orphan:
            self.orphans.remove(orphan)
