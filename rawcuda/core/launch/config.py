"""A launch's grid, block, shared memory and attributes."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from rawcuda import raw
from rawcuda.errors import ArgumentError

# This is one integer, or a sequence of one to three.
Dimensions: TypeAlias = int | Sequence[int]

_SIZES = struct.Struct("7I")
_CONFIG = struct.Struct("7INNI4x")  # This is a CUlaunchConfig.
_MAX_CACHED_STREAMS = 64


class LaunchOptions(NamedTuple):
    """What a user asked for in `launch` or `prepare`, before it is checked."""

    grid: Dimensions | None = None
    block: Dimensions | None = None
    shared_bytes: int = 0
    elements: int | None = None
    cooperative: bool = False
    cluster: Dimensions | None = None


class LaunchConfig:
    """Everything that the driver needs for a launch, apart from the kernel, its arguments and the stream.

    The constructor raises ArgumentError for values of the wrong type. `KernelLimits` checks their ranges.
    """

    __slots__ = (
        "_attributes",
        "block",
        "by_stream",
        "cluster",
        "cooperative",
        "grid",
        "packed",
        "shared_bytes",
    )

    def __init__(
        self, grid: Any, block: Any, shared_bytes: int = 0, cooperative: bool = False, cluster: Any = None
    ) -> None:
        try:
            sizes = _SIZES.unpack(_SIZES.pack(*three_lengths(grid), *three_lengths(block), shared_bytes))
        except (struct.error, OverflowError, TypeError, ValueError):
            raise ArgumentError(
                "grid and block each take one to three positive integers, and shared_bytes a count of bytes; "
                f"got grid={grid!r}, block={block!r}, shared_bytes={shared_bytes!r}"
            ) from None
        self.grid: tuple[int, ...] = sizes[:3]
        self.block: tuple[int, ...] = sizes[3:6]
        self.shared_bytes: int = sizes[6]
        self.cooperative = bool(cooperative)
        self.cluster = None if cluster is None else _cluster_lengths(cluster)
        self._attributes = self._make_attributes()
        self.by_stream: dict[int, bytes] = {}  # This caches `packed_for`, and the Python stub reads it.
        self.packed = self._pack(0)  # The accelerator copies this, and fills in the stream.

    @property
    def threads_per_block(self) -> int:
        return math.prod(self.block)

    def packed_for(self, stream: int) -> bytes:
        """Return a CUlaunchConfig for a stream. It points to attributes that live as long as this object."""
        if len(self.by_stream) >= _MAX_CACHED_STREAMS:
            self.by_stream.clear()
        return self.by_stream.setdefault(stream, self._pack(stream))

    def __str__(self) -> str:
        return f"grid={self.grid}, block={self.block}, shared_bytes={self.shared_bytes}"

    def _pack(self, stream: int) -> bytes:
        attributes = self._attributes
        where = (ctypes.addressof(attributes), len(attributes)) if attributes else (0, 0)
        return _CONFIG.pack(*self.grid, *self.block, self.shared_bytes, stream, *where)

    def _make_attributes(self) -> Any:
        chosen = []
        if self.cooperative:
            chosen.append(raw.CUlaunchAttribute(raw.CU_LAUNCH_ATTRIBUTE_COOPERATIVE))
            chosen[-1].value.cooperative = 1
        if self.cluster:
            chosen.append(raw.CUlaunchAttribute(raw.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION))
            size = chosen[-1].value.clusterDim
            size.x, size.y, size.z = self.cluster
        return (raw.CUlaunchAttribute * len(chosen))(*chosen) if chosen else None


def three_lengths(lengths: Any) -> tuple[int, ...]:
    """Return one to three lengths as exactly three. Raises ValueError for a sequence of another length."""
    if not hasattr(lengths, "__len__"):
        return lengths, 1, 1
    if not 1 <= len(lengths) <= 3:
        raise ValueError
    return (*lengths, 1, 1)[:3]


def _cluster_lengths(cluster: Any) -> tuple[int, ...]:
    try:
        return struct.unpack("3I", struct.pack("3I", *three_lengths(cluster)))
    except (struct.error, TypeError, ValueError):
        raise ArgumentError(f"cluster takes one to three positive integers, got {cluster!r}") from None
