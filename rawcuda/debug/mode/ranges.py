"""Which addresses one launch may use, and which it may not."""

from __future__ import annotations

from collections.abc import Iterable
from ctypes import c_int
from typing import TYPE_CHECKING

from rawcuda import raw
from rawcuda.core.extension import STATES, Allocation
from rawcuda.debug.driver_queries import host_mapping, known_to_driver
from rawcuda.debug.mode.ledger import Block, ContextRecord
from rawcuda.debug.mode.watch import Range, Watch
from rawcuda.spans import BEYOND_ANY_MEMORY, NEAR_NULL, Span

if TYPE_CHECKING:
    from rawcuda.debug.mode.monitor import Monitor


class Territory:
    """The ledger has the last word. Then comes what is `allowed`, and then what is `forbidden`."""

    def __init__(self, monitor: Monitor, context: ContextRecord, words: Iterable[int]) -> None:
        """`words` are the arguments' 8-byte words, any of which may be a pointer. The context is current."""
        self._ledger = monitor.ledger
        self._passed: list[Span] = []
        self.allowed = monitor.declared.copy()
        self.forbidden: list[Span] = []
        state = STATES.get((raw.load(monitor.front), context.id))
        for memory in state.addresses.all() if state else ():
            if not memory.source.is_owned:
                self._take_in(memory)
        for word in dict.fromkeys(words):
            if NEAR_NULL <= word < BEYOND_ANY_MEMORY:
                self._follow(monitor.cu, word)

    def send_to(self, watch: Watch) -> None:
        ledger = self._ledger
        with ledger.lock:
            version = ledger.version
            blocks = None if watch.version == version else [*map(_range_of, ledger.blocks.spans)]
        tables = [blocks, _merged(self.allowed), _merged((span, None) for span in self.forbidden)]
        watch.arm([range(span.start, span.end) for span in self._passed], tables)
        watch.version = version

    def _take_in(self, memory: Allocation) -> None:
        """What the owning layer knows better than the driver does."""
        with self._ledger.lock:
            block = self._ledger.blocks.find(memory.address)
            if block is None:
                self.allowed.append((Span(memory.address, memory.nbytes, memory.label), not memory.read_only))
            elif memory.source.description and block.usable.label != memory.source.description:
                block.usable = Span(memory.address, memory.nbytes, memory.source.description)
                block.nbytes = self._ledger.reservations.get(block.start, block.nbytes)
                self._ledger.version += 1

    def _follow(self, cu: raw.Api, word: int) -> None:
        if block := self._ledger.blocks.find(word):
            if block.is_writable and not block.freed:
                self._passed.append(block.usable)
        elif known := known_to_driver(cu, word):
            known.label = f"another library's {known.label}"
            self.allowed.append((known, True))
            if not self._ledger.blocks.overlapping(known.start, known.nbytes):
                self._passed.append(known)
        elif ghost := self._ledger.ghost_at(word):
            self.forbidden.append(ghost.usable)
        elif (mapping := host_mapping(word)) and not _reaches_pageable_memory(cu):
            self.forbidden.append(mapping)


def _range_of(block: Block) -> Range:
    start, end = block.usable.start, 0 if block.freed else block.usable.end
    return Range(block.start, block.end, start, end, end if block.is_writable else 0)


def _merged(spans: Iterable[tuple[Span, bool | None]]) -> list[Range]:
    """Each comes with whether it is writable, or None if it is not even readable."""
    ranges: list[Range] = []
    for span, is_writable in sorted(spans, key=lambda pair: pair[0].start):
        low, high = span.start, span.end
        if ranges and low < ranges[-1].high:
            last = ranges.pop()
            low, high, is_writable = last.low, max(high, last.high), last.write_end > 0 or is_writable
        ranges.append(Range(low, high, low, 0 if is_writable is None else high, high if is_writable else 0))
    return ranges


def _reaches_pageable_memory(cu: raw.Api) -> bool:
    cu.cuCtxGetDevice(device := raw.CUdevice())
    cu.cuDeviceGetAttribute(answer := c_int(), raw.CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, device)
    return bool(answer.value)
