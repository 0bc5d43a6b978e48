"""Finds the driver's handle in another library's stream or event object."""

from __future__ import annotations

import operator
from typing import Any

from rawcuda.errors import ArgumentError
from rawcuda.text import describe


def stream_handle(value: Any) -> int | None:
    """Return the `CUstream` of another library's stream, or None if `value` is not a stream."""
    if protocol := getattr(value, "__cuda_stream__", None):
        version, handle = protocol() if callable(protocol) else protocol
        if version != 0:
            raise ArgumentError(
                f"{describe(value)} speaks version {version} of __cuda_stream__, and rawcuda supports only 0"
            )
        return operator.index(handle)
    if type(value).__name__ in ("CUstream", "cudaStream_t"):  # These are cuda-python's handles.
        return int(value)
    # PyTorch before 2.10 and CuPy before 14 have no __cuda_stream__, and neither has torch.Stream.
    if getattr(getattr(value, "device", None), "type", "cuda") != "cuda":
        return None
    return _first_handle(value, "Stream", ("cuda_stream", "ptr", "native_handle"))


def event_handle(value: Any) -> int | None:
    """Return the `CUevent` of another library's event, or None if `value` is not an event.

    PyTorch makes an event when it is first recorded. Until then its handle is 0.
    """
    if type(value).__name__ in ("CUevent", "cudaEvent_t"):
        return int(value)
    if getattr(getattr(value, "device", None), "type", "cuda") != "cuda":
        return None
    return _first_handle(value, "Event", ("cuda_event", "ptr", "event_id", "handle"))


def _first_handle(value: object, noun: str, attributes: tuple[str, ...]) -> int | None:
    """Read the first of `attributes` that exists. Other objects have a `ptr` too, so the class must fit."""
    is_named_so = any(noun in base.__name__ for base in type(value).__mro__)
    for attribute in attributes if is_named_so else attributes[:1]:
        if hasattr(handle := getattr(value, attribute, None), "__int__"):
            return int(handle)  # type: ignore[arg-type]
    return None
