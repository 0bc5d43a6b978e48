"""What rawcuda needs to know about an array library."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple


class Probes(NamedTuple):
    """How to read an array at a launch. Each probe is a chain of attributes, of which `()` calls one.

    The Python launch stub pastes them into its source, and the accelerator follows them step by step.
    """

    address: str
    dtype: str
    device: str  # This gives the device's ordinal, or a negative number for host memory.
    is_contiguous: str
    is_lazy: str | None = None  # If this is true, the array's memory does not hold its values.


class ArrayDescription(NamedTuple):
    """Where the elements of a device array are. The strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any  # This is a NumPy dtype, or the name of one.


class Adapter:
    """The base of the adapters. There is one instance for each library."""

    name: str
    module_name: str
    probes: Probes
    library: Any
    # The accelerator requires this DLPack device type of an array that it reads through `exchange_table`.
    dlpack_device_type = 2
    # Returns the handle of the library's current stream on a device. Zero is the default stream.
    current_stream: Callable[[int], int]

    def __init__(self) -> None:
        # The launch stubs share this set. It is empty until the adapter is bound to its library.
        self.array_types: set[type] = set()

    def is_bound_by(self, value_type: type) -> bool:
        """Return whether the adapter is bound to its library, which the first type from that library does."""
        is_first = not self.array_types and value_type.__module__.startswith(self.module_name)
        if is_first and (library := sys.modules.get(self.module_name)):
            self.library = library
            self.array_types.update(self.bind())
        return bool(self.array_types)

    def bind(self) -> list[type]:
        """Set `current_stream` from `self.library`, and return the array types that can be read directly."""
        raise NotImplementedError

    def describe(self, array: Any, ordinal: int) -> ArrayDescription | None:
        """Describe an ordinary array on the given device. Return None for any other array."""
        raise NotImplementedError

    def owner_of_current_stream(self, ordinal: int) -> object | None:
        """Return an object that keeps the current stream alive, or None if the library does not own it."""
        raise NotImplementedError

    def permanent_handle(self, stream: object) -> int | None:
        """Return the handle of a stream object if this library made the stream and never destroys it."""
        return None

    def record_use(self, array: Any, ordinal: int, stream: object) -> bool:
        """Ask the library to wait for a stream's work before it reuses an array's memory.

        `stream` is the object that the user gave for the stream, or None for one that the default stream
        waits for. Return False if the library cannot promise that, so that the caller holds the array
        instead.
        """
        return False

    def exchange_table(self) -> object | None:
        """Return the capsule of DLPack's C exchange functions, if the library's arrays have one."""
        return None
