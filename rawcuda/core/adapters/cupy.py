"""The adapter for CuPy's arrays."""

from __future__ import annotations

from typing import Any

from rawcuda.core.adapters.adapter import Adapter, ArrayDescription, Probes


class CuPyAdapter(Adapter):
    """Reads `cupy.ndarray`."""

    name = "CuPy"
    module_name = "cupy"
    probes = Probes("data.ptr", "dtype", "data.device_id", "flags.c_contiguous")

    def bind(self) -> list[type]:
        get_current_stream = self.library.cuda.get_current_stream
        self.current_stream = lambda ordinal: get_current_stream(ordinal).ptr
        return [self.library.ndarray]

    def describe(self, array: Any, ordinal: int) -> ArrayDescription | None:
        if array.data.device_id != ordinal and array.size:
            return None
        return ArrayDescription(array.data.ptr, array.shape, array.strides, array.dtype)

    def owner_of_current_stream(self, ordinal: int) -> object | None:
        stream = self.library.cuda.get_current_stream(ordinal)
        # An ExternalStream does not own its handle, and is no subclass of Stream.
        return stream if isinstance(stream, self.library.cuda.Stream) else None
