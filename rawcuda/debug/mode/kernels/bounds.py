"""The memory that one pointer may reach."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rawcuda.core.types.layout import Region
from rawcuda.debug.mode.ledger import Block
from rawcuda.spans import Span

# This is also the size of an array in ptx/check.cu. The gaps of further axes are not checked.
MAX_LEVELS = 4


class Level(NamedTuple):
    """One axis of a view with gaps. Of every `pitch` bytes along it, the first `used` belong to the view."""

    pitch: int
    used: int


@dataclass(eq=False)
class Bounds(Span):
    """An object, or a view of one. `block` is the ledger's record of its memory, if there is one."""

    is_writable: bool = True
    block: Block | None = None
    levels: tuple[Level, ...] = ()  # The outermost axis comes first.
    # These are for an object that has no block.
    made: object = None
    was_freed: bool = False
    # A reservation may grow before a graph runs the kernel. This then gives the bounds of its present rows.
    after_growth: Callable[[], Bounds | None] | None = None

    @classmethod
    def of_block(cls, block: Block) -> Bounds:
        return cls(block.usable.start, block.usable.nbytes, block.usable.label, block=block)

    @classmethod
    def of_view(cls, region: Region, label: str) -> Bounds:
        """Return bounds that admit exactly the elements of a region."""
        extent, layout = region.extent, region.layout
        axes = sorted(
            (abs(stride), length) for stride, length in zip(layout.strides, layout.shape, strict=True)
        )
        used, levels = layout.dtype.itemsize, list[Level]()
        for stride, length in axes if extent else ():
            if length > 1 and stride:
                if stride < used:  # The rows overlap or interleave, so they may fill each other's gaps.
                    levels.clear()
                elif stride > used or levels:
                    levels.insert(0, Level(stride, used))
                used += (length - 1) * stride
        return cls(extent.start, len(extent), label, levels=tuple(levels[:MAX_LEVELS]))

    @property
    def is_freed(self) -> bool:
        return bool(self.block.freed) if self.block else self.was_freed

    def end_for(self, *, writes: bool) -> int:
        """Return the address at which legal accesses end, which is 0 if there are none."""
        is_read_only = not self.is_writable or bool(self.block and not self.block.is_writable)
        return 0 if self.is_freed or (writes and is_read_only) else self.end

    def is_in_gap(self, addresses: NDArray[np.uint64], nbytes: int) -> NDArray[np.bool_]:
        """Return which accesses touch a gap of the view. Only those between its start and its end count."""
        offsets, found = addresses - np.uint64(self.start), np.zeros(len(addresses), bool)
        for pitch, used in self.levels:
            offsets %= np.uint64(pitch)
            found |= offsets + np.uint64(nbytes) > used
        return found

    def history(self) -> list[str]:
        """Return phrases that say where the object was made and freed, as far as that is known."""
        return self.block.history() if self.block else [f"made at {self.made}"] if self.made else []
