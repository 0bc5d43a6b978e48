"""A range of addresses in which memory is mapped from the start, for as far as something needs it."""

from __future__ import annotations

import bisect
import threading
import weakref
from ctypes import byref, c_void_p
from functools import partial

from rawcuda.core.device import Device
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.fast_calls import as_param
from rawcuda.core.lifetime.lease import Lease
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory import virtual
from rawcuda.raw.calls import bare, error_for

# The driver unmaps only whole mappings. So a large step is made of several, none larger than all before it
# together, and shrinking can always get within a factor of two. Up to this many granules are never split.
_MAX_UNSPLIT_GRANULES = 16

_CALLS = "cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemRelease"
_ZERO, _ONE = as_param(0), as_param(1)  # These are 64 bits wide, which a bare int is not.


class _MappingLease(Lease):
    """Keeps one mapping, and through `parent` all those before it."""

    __slots__ = ("unmapping",)
    unmapping: Lease | None  # This is the lease of the resource that unmaps it, once it is no longer wanted.


class GrowingRange:
    """Reserved addresses, and the mappings at their start.

    The owner holds the lease of the last mapping that it wants, so growing has nothing to release. After it
    has shrunk, each mapping beyond is unmapped once its lease has ended and the queued work is done, unless
    it is wanted again first.

    These calls need no current context, and the driver allows them during any capture.
    """

    def __init__(self, state: ContextState, nbytes: int) -> None:
        self.lock = threading.RLock()
        self._state, self._cu, device = state, state.cu, state.device
        self._granule = virtual.granularity(device)
        self._ends = [0]  # The first n mappings have `_ends[n]` bytes.
        self._leases: list[weakref.ref[_MappingLease]] = []  # There is one for each mapping.
        self._wanted = 0  # This is the number of mappings that `resize` was last asked for.
        self._reserved_bytes = self._rounded(nbytes or 1)
        # A step takes the driver only about 40 microseconds, so its calls and arguments are made ready here.
        self._create, self._map, self._set_access, self._release = (bare(state.cu, name) for name in _CALLS)
        self._properties = byref(virtual.properties_for(device))
        self._grants = {device: byref(virtual.grant_for(device))}
        self.address = virtual.reserve_addresses(device, self._reserved_bytes, 0)

    @property
    def mapped_bytes(self) -> int:
        return self._ends[-1]

    def resize(self, nbytes: int, base: Lease) -> Lease:
        """Return a lease that keeps the first `nbytes` mapped. If mapping them fails, nothing changes.

        `base` is the lease of the addresses. The caller must hold `lock`, and the previous result.
        """
        if nbytes > self._ends[-1]:
            self._map_up_to(self._rounded(nbytes))
        count, leases = bisect.bisect_left(self._ends, nbytes), self._leases
        for index in range(count, self._wanted):
            self._unmap_when_unused(index)
        held = min(count, len(leases))
        while (last := leases[held - 1]() if held else base) is None:
            held -= 1
        for index in range(held, count):
            lease = _MappingLease()
            lease.parent, lease.unmapping, last = last, None, lease
            leases[index : index + 1] = [weakref.ref(lease)]
        self._wanted = count
        return last

    def grant_access(self, device: Device) -> None:
        """Let another device use the memory that is mapped now, and all that is mapped later."""
        with self.lock:
            grant = virtual.grant_for(device)
            if self.mapped_bytes:
                self._cu.cuMemSetAccess(self.address, self.mapped_bytes, grant, 1)
            self._grants[device] = byref(grant)

    def close(self) -> None:
        """Unmap everything and free the addresses. Nothing may be using them."""
        with self.lock:
            self._unmap_after(0)
            self._cu.cuMemAddressFree(self.address, self._reserved_bytes)

    def _rounded(self, nbytes: int) -> int:
        return nbytes + -nbytes % self._granule

    def _map_up_to(self, end: int) -> None:
        ends = self._ends
        count, first = len(ends) - 1, ends[-1]
        try:
            while (start := ends[-1]) < end:
                nbytes = min(end - start, max(start, _MAX_UNSPLIT_GRANULES * self._granule))
                ends.append(start + nbytes)  # This comes first, so that Ctrl-C cannot hide a mapping.
                self._map_new_memory(self.address + start, nbytes)
            for grant in self._grants.values():
                if status := self._set_access(
                    as_param(self.address + first), as_param(end - first), grant, _ONE
                ):
                    raise error_for(
                        self._cu, "cuMemSetAccess", (self.address + first, end - first, grant, 1), status
                    )
        except BaseException:
            self._abandon_after(count)
            raise

    def _map_new_memory(self, address: int, nbytes: int) -> None:
        handle, size = c_void_p(), as_param(nbytes)
        try:
            if status := self._create(byref(handle), size, self._properties, _ZERO):
                raise error_for(self._cu, "cuMemCreate", (handle, nbytes, self._properties, 0), status)
            if status := self._map(as_param(address), size, _ZERO, as_param(handle.value), _ZERO):
                raise error_for(self._cu, "cuMemMap", (address, nbytes, 0, handle.value, 0), status)
        finally:
            if handle:  # From here on, only the mapping keeps the memory.
                self._release(as_param(handle.value))

    def _unmap_when_unused(self, index: int) -> None:
        watch = self._leases[index]
        if (lease := watch()) and not lease.unmapping:
            unmap, nbytes = (
                partial(self._unmap_unused, index, watch),
                self._ends[index + 1] - self._ends[index],
            )
            lease.unmapping = Resource(
                self._state, "a reservation's memory", unmap, nbytes=nbytes
            ).acquire_lease()

    def _unmap_unused(self, index: int, watch: weakref.ref[_MappingLease]) -> None:
        with self.lock:
            # A newer lease of the mapping may have work that nothing has waited for, even if it has ended.
            if index < len(self._leases) and self._leases[index] is watch:
                self._unmap_after(index)

    def _unmap_after(self, count: int) -> None:
        if count < len(self._ends) - 1:
            start, stop = self._ends[count], self._ends[-1]
            try:
                self._cu.cuMemUnmap(self.address + start, stop - start)
            except BaseException:  # Ctrl-C may have come before the call or after it.
                self._abandon_after(count)
                raise
            finally:
                del self._ends[count + 1 :], self._leases[count:]

    def _abandon_after(self, count: int) -> None:
        """Unmap all but the first `count` mappings, when it is not known which of them exist."""
        ends = self._ends
        while len(ends) > count + 1:
            stop = ends.pop()
            self._cu.unchecked.cuMemUnmap(self.address + ends[-1], stop - ends[-1])
