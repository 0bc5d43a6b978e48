"""Asks the driver and the operating system about addresses and devices. These queries change nothing."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rawcuda import raw
from rawcuda.core.extension import memory_kind, pointer_attribute
from rawcuda.raw.calls import succeeds
from rawcuda.spans import Span

_LABELS = {"device": "device memory", "managed": "managed memory", "pinned": "pinned host memory"}


@dataclass(eq=False)
class DriverAllocation(Span):
    """An allocation as the driver knows it. `kind` is "device", "managed" or "pinned"."""

    kind: str
    device: int
    context: int | None  # This is the context's id. Mapped and pooled memory belongs to no context.


def driver_allocation_at(cu: raw.Api, address: int) -> DriverAllocation | None:
    """Return the allocation that contains an address, or None. No context needs to be current."""
    if (kind := memory_kind(cu, address)) is None:
        return None
    start, nbytes, device, handle = (
        pointer_attribute(cu, getattr(raw, f"CU_POINTER_ATTRIBUTE_{name}"), address) or 0
        for name in ("RANGE_START_ADDR", "RANGE_SIZE", "DEVICE_ORDINAL", "CONTEXT")
    )
    context = ctypes.c_ulonglong()
    has_context = handle and not cu.unchecked.cuCtxGetId(handle, context)
    return DriverAllocation(
        start, nbytes, _LABELS[kind], kind, device, context.value if has_context else None
    )


def host_mapping(address: int) -> Span | None:
    """Return the readable host memory around an address. On systems other than Linux, return None."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions = line.split()[:2]
            start, end = (int(part, 16) for part in span.split(b"-"))
            if start <= address < end and permissions.startswith(b"r"):
                return Span(start, end - start, "ordinary host memory")
    return None


def device_attribute(cu: raw.Api, attribute: int) -> int:
    """Return an attribute of the current context's device."""
    cu.cuCtxGetDevice(device := raw.CUdevice())
    cu.cuDeviceGetAttribute(answer := ctypes.c_int(), attribute, device)
    return answer.value


@contextlib.contextmanager
def made_current(cu: raw.Api, context: int) -> Iterator[None]:
    """Make a context current for the `with` block."""
    succeeds(cu, "cuCtxPushCurrent", context)
    try:
        yield
    finally:
        cu.unchecked.cuCtxPopCurrent(None)
