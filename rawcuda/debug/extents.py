"""Which ranges of memory a driver call names, told from its parameters' names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rawcuda import raw
from rawcuda.raw.declare import Declaration

_ADDRESSES = {"dptr", "devPtr", "ptr", "p", "dst", "src", "dstDevice", "srcDevice", "dstHost", "srcHost"}
_OF_INTEREST = re.compile(
    r"cuMem(cpy|set|Free|Prefetch|Advise|GetAddressRange|HostUnregister)|cuPointer|cuIpcGetMem"
)


class Extent(NamedTuple):
    parameter: str
    address: int
    nbytes: int

    @property
    def is_for_the_host(self) -> bool:
        return self.parameter.endswith("Host") or self.parameter == "p"


def names_memory(declaration: Declaration) -> bool:
    return bool(_OF_INTEREST.match(declaration.name))


def extents(declaration: Declaration, values: Sequence[Any]) -> Iterator[Extent]:
    """`values` are the arguments as `raw.arguments` reads them. A bare address is an extent of one byte."""
    given = dict(zip(declaration.parameters, values, strict=True))
    if description := given.get("pCopy"):
        yield from filter(None, (_box(description[0], end) for end in ("dst", "src")))
        return
    unit = int(bits[1]) // 8 if (bits := re.match(r"cuMemsetD(?:2D)?(\d+)", declaration.name)) else 1
    nbytes = unit * next((given[name] for name in ("ByteCount", "N", "Width", "count") if name in given), 1)
    if "Height" in given:
        nbytes = given["Height"] and nbytes and nbytes + (given["Height"] - 1) * given["dstPitch"]
    for name, argtype in zip(declaration.parameters, declaration.argtypes, strict=True):
        if name in _ADDRESSES and nbytes and argtype is not raw.CUdevice:
            yield Extent(name, given[name], nbytes)


def _box(description: Any, end: str) -> Extent | None:
    def field(name: str) -> int:
        return getattr(description, end + name, 0) or 0

    width, height, depth = description.WidthInBytes, description.Height, getattr(description, "Depth", 1)
    if field("MemoryType") == raw.CU_MEMORYTYPE_ARRAY or not width * height * depth:
        return None
    side = "Host" if field("MemoryType") == raw.CU_MEMORYTYPE_HOST else "Device"
    start = field(side) + (field("Z") * field("Height") + field("Y")) * field("Pitch") + field("XInBytes")
    return Extent(end + side, start, ((depth - 1) * field("Height") + height - 1) * field("Pitch") + width)
