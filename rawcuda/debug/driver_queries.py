"""What the driver and the operating system know of an address. Asking changes nothing."""

from __future__ import annotations

import contextlib
import ctypes
from dataclasses import dataclass
from pathlib import Path

from rawcuda import raw
from rawcuda.core.extension import memory_kind, pointer_attribute
from rawcuda.spans import Span

_LABELS = {"device": "device memory", "managed": "managed memory", "pinned": "pinned host memory"}


@dataclass(eq=False)
class Known(Span):
    kind: str
    device: int
    context: int | None  # its id; mapped and pooled memory has none


def known_to_driver(cu: raw.Api, address: int) -> Known | None:
    """It needs no current context."""
    if (kind := memory_kind(cu, address)) is None:
        return None
    start, nbytes, device, handle = (
        pointer_attribute(cu, getattr(raw, f"CU_POINTER_ATTRIBUTE_{name}"), address) or 0
        for name in ("RANGE_START_ADDR", "RANGE_SIZE", "DEVICE_ORDINAL", "CONTEXT")
    )
    context = ctypes.c_ulonglong()
    has_context = handle and not cu.unchecked.cuCtxGetId(handle, context)
    return Known(start, nbytes, _LABELS[kind], kind, device, context.value if has_context else None)


def host_mapping(address: int) -> Span | None:
    """The readable host memory around an address. Only Linux tells."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions = line.split()[:2]
            start, end = (int(part, 16) for part in span.split(b"-"))
            if start <= address < end and permissions.startswith(b"r"):
                return Span(start, end - start, "ordinary host memory")
    return None
