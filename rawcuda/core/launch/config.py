"""A launch's grid, block, shared memory and attributes."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from rawcuda import raw
from rawcuda.core.types.numbers import as_integer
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
    programmatic: bool = False
    priority: int | None = None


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
        "priority",
        "programmatic",
        "shared_bytes",
    )

    def __init__(self, options: LaunchOptions) -> None:
        """The options have a grid and a block, and `elements` is ignored."""
        grid, block, shared_bytes = options[:3]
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
        self.cooperative, self.programmatic = bool(options.cooperative), bool(options.programmatic)
        self.cluster = None if options.cluster is None else cluster_lengths(options.cluster)
        self.priority = None if options.priority is None else _checked_priority(options.priority)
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
        if self.programmatic:
            chosen.append(raw.CUlaunchAttribute(raw.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION))
            chosen[-1].value.programmaticStreamSerializationAllowed = 1
        if self.priority is not None:
            chosen.append(raw.CUlaunchAttribute(raw.CU_LAUNCH_ATTRIBUTE_PRIORITY))
            chosen[-1].value.priority = self.priority
        return (raw.CUlaunchAttribute * len(chosen))(*chosen) if chosen else None


def three_lengths(lengths: Any) -> tuple[int, ...]:
    """Return one to three lengths as exactly three. Raises ValueError for a sequence of another length."""
    if not hasattr(lengths, "__len__"):
        return lengths, 1, 1
    if not 1 <= len(lengths) <= 3:
        raise ValueError
    return (*lengths, 1, 1)[:3]


def cluster_lengths(cluster: Any) -> tuple[int, ...]:
    """Return a `cluster=` option as three lengths. Raises ArgumentError for a value of the wrong type."""
    try:
        return struct.unpack("3I", struct.pack("3I", *three_lengths(cluster)))
    except (struct.error, TypeError, ValueError):
        raise ArgumentError(f"cluster takes one to three positive integers, got {cluster!r}") from None


def _checked_priority(priority: Any) -> int:
    if (number := as_integer(priority)) is None or not -(2**31) <= number < 2**31:
        raise ArgumentError(f"priority takes an integer, of which a lower one runs sooner; got {priority!r}")
    return number
