"""Reads the arrays that a copy is given, whether they are buffers or another library's."""

from __future__ import annotations

from collections import defaultdict

from rawcuda.core.adapters import Adapter, adapter_for
from rawcuda.core.buffer import Buffer
from rawcuda.core.interop.array_import import read_array, refuse_lazy_view, use_library_arrays
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.types.layout import Layout, Region
from rawcuda.core.types.location import is_foreign_array, is_host_tensor
from rawcuda.core.types.numbers import ConversionError
from rawcuda.text import describe


class Operands:
    """The arrays of one job. Call `add` for each, and then `secure` before any work is queued."""

    def __init__(self, job: Submission) -> None:
        self._job = job
        self._by_library = defaultdict[Adapter, list[object]](list)
        # This has the layout for each shape, strides and dtype that has passed the full check.
        self._layouts: dict[tuple[object, ...], Layout] = {}

    def add(self, array: object, *, writes: bool) -> Region:
        """Return an array's region. Raises ConversionError if the job cannot use it."""
        if isinstance(array, Buffer):
            array._check_context(self._job.state)
            self._job.use(array._resource)
            region, is_read_only = array._region, array._resource.read_only
        else:
            region, is_read_only = self._add_foreign(array)
        if writes and is_read_only:
            raise ConversionError(f"got a read-only array ({region.layout})")
        return region

    def secure(self) -> None:
        """Order the job after the libraries' current streams, and keep their memory from early reuse."""
        for adapter, arrays in self._by_library.items():
            use_library_arrays(self._job, adapter, arrays)

    def _add_foreign(self, array: object) -> tuple[Region, bool]:
        state, adapter = self._job.state, adapter_for(array)
        # As in a launch, a library's arrays on this device count as the primary context's after the first.
        described = adapter.describe(array, state.device.ordinal) if adapter and state.is_primary else None
        if adapter and described and (layout := self._layouts.get(described[1:])):
            refuse_lazy_view(array)
            self._by_library[adapter].append(array)
            return Region(described.address, layout), False
        if not (is_foreign_array(array) or is_host_tensor(array)):
            raise ConversionError(f"takes a device array or a pinned one, got {describe(array)}")
        found = read_array(self._job, array)
        if found.adapter:
            self._by_library[found.adapter].append(array)
        else:
            self._job.held.append(found.owner)
        if described:
            self._layouts[described[1:]] = found.region.layout
        return found.region, found.read_only
