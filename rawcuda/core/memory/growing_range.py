"""A range of addresses in which memory is mapped from the start, for as far as something needs it."""

from __future__ import annotations

import bisect
import threading
import weakref
from functools import partial

from rawcuda import raw
from rawcuda.core.device import Device
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.lease import Lease
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.memory import virtual
from rawcuda.raw.calls import succeeds

# The driver unmaps only whole mappings. So a large step is made of several, none larger than all before it
# together, and shrinking can always get within a factor of two. Up to this many granules are never split.
_MAX_UNSPLIT_GRANULES = 16


class _Claim:
    """Watches the lease of one mapping. Claiming the mapping after that lease has ended makes a new one."""

    __slots__ = ("lease",)
    lease: weakref.ref[Lease]


class GrowingRange:
    """Reserved addresses, and the mappings at their start.

    Each mapping has a lease, which holds that of the mapping before it. So one lease keeps all the memory up
    to some point, and growing releases nothing. A mapping whose lease has ended is unmapped after the queued
    work, as any memory is, unless it is claimed again first.
    """

    def __init__(self, state: ContextState, nbytes: int) -> None:
        self.lock = threading.RLock()
        self._state, self._cu, device = state, state.cu, state.device
        self._granule = virtual.granularity(device)
        self._properties = virtual.properties_for(device)
        self._grants = {device: virtual.grant_for(device)}
        self._ends = [0]  # The first n mappings have `_ends[n]` bytes.
        self._claims: list[_Claim] = []  # There is one for each mapping that was ever claimed.
        self._reserved_bytes = self._rounded(nbytes or 1)
        self.address = virtual.reserve_addresses(device, self._reserved_bytes, 0)

    @property
    def mapped_bytes(self) -> int:
        return self._ends[-1]

    def claim(self, nbytes: int, base: Lease) -> Lease:
        """Return a lease that keeps the first `nbytes` mapped. If mapping them fails, nothing changes.

        `base` is the lease of the addresses. The caller must hold `lock`.
        """
        if nbytes > self._ends[-1]:
            self._map_up_to(self._rounded(nbytes))
        count, claims = bisect.bisect_left(self._ends, nbytes), self._claims
        held = min(count, len(claims))
        while (last := claims[held - 1].lease() if held else base) is None:
            held -= 1
        for index in range(held, count):
            claim, size = _Claim(), self._ends[index + 1] - self._ends[index]
            unmap = partial(self._unmap_unclaimed, index, claim)
            lease = Resource(self._state, "a reservation's memory", unmap, nbytes=size).acquire_lease()
            lease.parent, claim.lease = last, weakref.ref(lease)
            claims[index : index + 1], last = [claim], lease
        return last

    def grant_access(self, device: Device) -> None:
        """Let another device use the memory that is mapped now, and all that is mapped later."""
        with self.lock:
            grant = virtual.grant_for(device)
            if self.mapped_bytes:
                self._cu.cuMemSetAccess(self.address, self.mapped_bytes, grant, 1)
            self._grants[device] = grant

    def close(self) -> None:
        """Unmap everything and free the addresses. Nothing may be using them."""
        with self.lock:
            self._unmap_after(0)
            self._cu.cuMemAddressFree(self.address, self._reserved_bytes)

    def _rounded(self, nbytes: int) -> int:
        return nbytes + -nbytes % self._granule

    def _unmap_unclaimed(self, index: int, claim: _Claim) -> None:
        with self.lock:
            # A later claim may have work that nothing has waited for, even if its lease has ended too.
            if self._claims[index : index + 1] == [claim]:
                self._unmap_after(index)

    def _map_up_to(self, end: int) -> None:
        cu, ends = self._cu, self._ends
        count, first = len(ends) - 1, ends[-1]
        try:
            while (start := ends[-1]) < end:
                nbytes = min(end - start, max(start, _MAX_UNSPLIT_GRANULES * self._granule))
                handle = raw.CUmemGenericAllocationHandle()
                try:
                    succeeds(cu, "cuMemCreate", handle, nbytes, self._properties, 0)
                    ends.append(start + nbytes)  # This comes first, so that Ctrl-C cannot hide a mapping.
                    succeeds(cu, "cuMemMap", self.address + start, nbytes, 0, handle, 0)
                finally:
                    if handle:
                        cu.unchecked.cuMemRelease(handle)
            for grant in self._grants.values():
                succeeds(cu, "cuMemSetAccess", self.address + first, end - first, grant, 1)
        except BaseException:
            while len(ends) - 1 > count:
                stop = ends.pop()
                cu.unchecked.cuMemUnmap(self.address + ends[-1], stop - ends[-1])
            raise

    def _unmap_after(self, count: int) -> None:
        if count < len(self._ends) - 1:
            start, stop = self._ends[count], self._ends[-1]
            try:
                self._cu.cuMemUnmap(self.address + start, stop - start)
            finally:
                del self._ends[count + 1 :], self._claims[count:]
