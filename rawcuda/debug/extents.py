"""Works out which memory a driver call names, from the names of its parameters."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rawcuda import raw
from rawcuda.raw.declare import Declaration

_ADDRESS_PARAMETERS = {
    "dptr",
    "devPtr",
    "ptr",
    "p",
    "dst",
    "src",
    "dstDevice",
    "srcDevice",
    "dstHost",
    "srcHost",
}
_CALLS_THAT_NAME_MEMORY = re.compile(
    r"cuMem(cpy|set|Free|Prefetch|Advise|GetAddressRange|HostUnregister)|cuPointer|cuIpcGetMem"
)


class Extent(NamedTuple):
    """The memory that one parameter names: a run of `width` bytes, repeated along each of `axes`."""

    parameter: str
    address: int
    width: int
    axes: tuple[tuple[int, int], ...] = ()  # Each is a length, and a stride in bytes.

    @property
    def nbytes(self) -> int:
        """The distance from the first byte to the end of the last row."""
        return self.width + sum((length - 1) * stride for length, stride in self.axes)

    @property
    def is_for_the_host(self) -> bool:
        return self.parameter.endswith("Host") or self.parameter == "p"

    @property
    def is_destination(self) -> bool:
        return self.parameter.startswith("dst")


def names_memory(declaration: Declaration) -> bool:
    """Return whether `extents` understands a driver function."""
    return bool(_CALLS_THAT_NAME_MEMORY.match(declaration.name))


def extents(declaration: Declaration, values: Sequence[Any]) -> list[Extent]:
    """Return the memory that a call names. An address that comes without a size counts as one byte.

    `values` are the call's arguments, as `raw.arguments.reader` returns them.
    """
    found = _extents(declaration, dict(zip(declaration.parameters, values, strict=True)))
    return [extent for extent in found if extent.width and all(length for length, _ in extent.axes)]


def _extents(declaration: Declaration, given: dict[str, Any]) -> Iterator[Extent]:
    if description := given.get("pCopy"):
        yield from filter(None, (_box(description[0], end) for end in ("dst", "src")))
    elif all(given.get(name) for name in ("dsts", "srcs", "sizes")):
        for index in range(given["count"]):
            for name in ("dsts", "srcs"):
                yield Extent(f"{name}[{index}]", given[name][index], given["sizes"][index])
    else:
        unit = int(bits[1]) // 8 if (bits := re.match(r"cuMemsetD(?:2D)?(\d+)", declaration.name)) else 1
        count = next((given[name] for name in ("ByteCount", "N", "Width", "count") if name in given), 1)
        axes = ((given["Height"], given["dstPitch"]),) if "Height" in given else ()
        for name, argtype in zip(declaration.parameters, declaration.argtypes, strict=True):
            if name in _ADDRESS_PARAMETERS and argtype is not raw.CUdevice:
                yield Extent(name, given[name], unit * count, axes)


def _box(description: Any, end: str) -> Extent | None:
    """Return one end of a 2D or 3D copy, or None if that end is a CUDA array. `end` is "dst" or "src"."""

    def field(name: str) -> int:
        return getattr(description, end + name, 0) or 0

    if field("MemoryType") == raw.CU_MEMORYTYPE_ARRAY:
        return None
    side = "Host" if field("MemoryType") == raw.CU_MEMORYTYPE_HOST else "Device"
    pitch, slice_pitch = field("Pitch"), field("Pitch") * field("Height")
    start = field(side) + field("Z") * slice_pitch + field("Y") * pitch + field("XInBytes")
    axes = (getattr(description, "Depth", 1), slice_pitch), (description.Height, pitch)
    return Extent(end + side, start, description.WidthInBytes, axes)
