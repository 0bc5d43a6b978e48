"""A launch's grid, block and shared memory: packed for the driver, and checked against the limits."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from rawcuda import raw
from rawcuda.core.device import Device
from rawcuda.errors import ArgumentError

Dimensions: TypeAlias = int | Sequence[int]

# A CUlaunchConfig with no attributes. As bytes it is quick to make, and safe to share between threads.
CONFIG = struct.Struct("7IN16x")


def pack_config(grid: Any, block: Any, shared_bytes: int, stream: int) -> bytes:
    try:
        return CONFIG.pack(*_three(grid), *_three(block), shared_bytes, stream)
    except (struct.error, OverflowError, TypeError, ValueError):
        raise ArgumentError(
            "grid and block each take one to three positive integers, and shared_bytes a count of bytes; "
            f"got grid={grid!r}, block={block!r}, shared_bytes={shared_bytes!r}"
        ) from None


class _WithAttributes(bytes):
    attributes: Any  # what its last fields point to
    cluster: tuple[int, ...]


def with_attributes(config: bytes, cooperative: bool, cluster: Dimensions | None) -> bytes:
    chosen = []
    if cooperative:
        chosen.append(raw.CUlaunchAttribute(raw.CU_LAUNCH_ATTRIBUTE_COOPERATIVE))
        chosen[-1].value.cooperative = 1
    lengths: tuple[int, ...] = ()
    if cluster is not None:
        try:
            lengths = struct.unpack("3I", struct.pack("3I", *_three(cluster)))
        except (struct.error, TypeError, ValueError):
            raise ArgumentError(f"cluster takes one to three positive integers, got {cluster!r}") from None
        chosen.append(raw.CUlaunchAttribute(raw.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION))
        size = chosen[-1].value.clusterDim
        size.x, size.y, size.z = lengths
    if not chosen:
        return config
    attributes = (raw.CUlaunchAttribute * len(chosen))(*chosen)
    made = _WithAttributes(config[:-16] + struct.pack("NI4x", ctypes.addressof(attributes), len(chosen)))
    made.attributes, made.cluster = attributes, lengths
    return made


def on_stream(config: bytes, stream: int) -> bytes:
    """The caller keeps the original, and with it any attributes."""
    return config[:-24] + struct.pack("N", stream) + config[-16:]


def threads_in(block: Any) -> int:
    return math.prod(CONFIG.unpack(pack_config(1, block, 0, 0))[3:6])


def show_config(config: bytes) -> str:
    values = CONFIG.unpack(config)
    return f"grid={values[:3]}, block={values[3:6]}, shared_bytes={values[6]}"


def excess(
    config: bytes, device: Device, attribute: Callable[[int], int], required_block: Sequence[int] | None
) -> str | None:
    """What a configuration asks that the kernel or the device cannot give. `attribute` is the kernel's."""
    values = CONFIG.unpack(config)
    grid, block, shared_bytes = values[:3], values[3:6], values[6]
    for name, lengths, first_code in [
        ("grid", grid, raw.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X),
        ("block", block, raw.CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X),
    ]:
        for axis, length in enumerate(lengths):
            most = device._attribute(first_code + axis)
            if not 1 <= length <= most:
                return f"{name}.{'xyz'[axis]} takes 1 to {most}, got {length}"
    cluster = getattr(config, "cluster", ())
    if cluster and (0 in cluster or any(length % size for length, size in zip(grid, cluster, strict=True))):
        return f"the grid {grid} is no whole number of clusters of {cluster}"
    if required_block and block != _three(required_block):
        return f"it was compiled for block={_three(required_block)}, got {block}"
    if math.prod(block) > (most := attribute(raw.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)):
        return f"a block of it holds at most {most} threads, got {math.prod(block)}; {resources(attribute)}"
    if shared_bytes > (most := most_shared_bytes(device, attribute)):
        return f"shared_bytes takes at most {most:,}, got {shared_bytes:,}; {resources(attribute)}"
    return None


def most_shared_bytes(device: Device, attribute: Callable[[int], int]) -> int:
    """The dynamic shared memory that a kernel can have, once it has asked for more than the default."""
    total = device._attribute(raw.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    return total - attribute(raw.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)


def resources(attribute: Callable[[int], int]) -> str:
    return (
        f"each thread takes {attribute(raw.CU_FUNC_ATTRIBUTE_NUM_REGS)} registers and "
        f"{attribute(raw.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES):,} bytes of local memory, and each block "
        f"{attribute(raw.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES):,} bytes of static shared memory"
    )


def _three(lengths: Any) -> tuple[int, ...]:
    if not hasattr(lengths, "__len__"):
        return lengths, 1, 1
    if not 1 <= len(lengths) <= 3:
        raise ValueError
    return (*lengths, 1, 1)[:3]
