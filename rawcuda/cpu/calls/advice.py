"""The functions that record and report advice about managed memory. Here, advice changes nothing else."""

from __future__ import annotations

import mmap
import weakref
from collections import defaultdict

import numpy as np

from rawcuda import raw
from rawcuda.cpu.calls.allocations import find_region
from rawcuda.cpu.calls.table import call
from rawcuda.cpu.memory import Lanes, Region, host_bytes
from rawcuda.cpu.status import require
from rawcuda.cpu.system import System

_READ_MOSTLY, _PREFERRED, _ACCESSED_BY = (
    raw.CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY,
    raw.CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION,
    raw.CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY,
)
# Each piece of advice sets or clears one attribute.
_EFFECTS = {
    raw.CU_MEM_ADVISE_SET_READ_MOSTLY: (_READ_MOSTLY, True),
    raw.CU_MEM_ADVISE_UNSET_READ_MOSTLY: (_READ_MOSTLY, False),
    raw.CU_MEM_ADVISE_SET_PREFERRED_LOCATION: (_PREFERRED, True),
    raw.CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION: (_PREFERRED, False),
    raw.CU_MEM_ADVISE_SET_ACCESSED_BY: (_ACCESSED_BY, True),
    raw.CU_MEM_ADVISE_UNSET_ACCESSED_BY: (_ACCESSED_BY, False),
}
# For each region and attribute, this has a row for each processor, which says on which pages it is set.
_flags = weakref.WeakKeyDictionary[Region, dict[int, Lanes]]()


@call()
def cuMemAdvise_v8000(system: System, address: int, nbytes: int, advice: int, processor: int) -> None:
    require(advice in _EFFECTS, f"there is no advice {advice}")
    attribute, is_set = _EFFECTS[raw.CUmem_advise(advice)]
    flags = _flags_of(system, address, nbytes, attribute)
    if attribute == _READ_MOSTLY or (attribute == _PREFERRED and not is_set):
        flags[:] = is_set
        return
    row = 0 if processor == raw.CU_DEVICE_CPU else 1 + system.device(processor)
    if attribute == _PREFERRED:
        flags[:] = False
    flags[row] = is_set


@call()
def cuMemRangeGetAttribute(
    system: System, data: int, data_bytes: int, attribute: int, address: int, nbytes: int
) -> None:
    require(
        attribute in (_READ_MOSTLY, _PREFERRED, _ACCESSED_BY),
        f"the CPU driver does not support range attribute {attribute}",
        raw.CUDA_ERROR_NOT_SUPPORTED,
    )
    count, rest = divmod(data_bytes, 4)
    require(data and count and not rest and (count == 1 or attribute == _ACCESSED_BY))
    rows = np.flatnonzero(_flags_of(system, address, nbytes, attribute).all(axis=1))
    answer = [int(len(rows) > 0)] if attribute == _READ_MOSTLY else (rows + raw.CU_DEVICE_CPU).tolist()
    host_bytes(data, data_bytes).view(np.int32)[:] = (answer + [raw.CU_DEVICE_INVALID] * count)[:count]


def _flags_of(system: System, address: int, nbytes: int, attribute: int) -> Lanes:
    """Return a view of an attribute's flags for the pages of a range. The host's row comes first."""
    region = find_region(system, address, nbytes)
    require(nbytes and region.kind == "managed", f"the range at {address:#x} is not managed memory")
    shape = 1 + system.device_count, -(-region.nbytes // mmap.PAGESIZE)
    flags = _flags.setdefault(region, defaultdict(lambda: np.zeros(shape, bool)))[attribute]
    first, last = ((each - region.start) // mmap.PAGESIZE for each in (address, address + nbytes - 1))
    return flags[:, first : last + 1]
