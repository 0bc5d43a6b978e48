"""The host's side of ptx/check.cu: the tables that rewritten kernels check against, and what they report."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.debug.mode.kernels.access_map import UNKNOWN, Zone
from rawcuda.debug.mode.kernels.arguments import KernelCall
from rawcuda.debug.mode.kernels.bounds import MAX_LEVELS, Bounds
from rawcuda.debug.mode.kernels.device_memory import DeviceAccess, DeviceArray
from rawcuda.debug.mode.kernels.heap_shadow import HeapShadow
from rawcuda.debug.mode.kernels.page_bitmaps import PageBitmaps
from rawcuda.debug.mode.kernels.run import Run, widest
from rawcuda.debug.mode.kernels.zone_tables import MAX_TABLES, ZoneTables, pack_zones
from rawcuda.debug.mode.ledger import ContextRecord, Ledger, ModuleRecord
from rawcuda.debug.mode.ordering.footprint import PAGE_BYTES
from rawcuda.debug.mode.rewrite.emitter import SHARED_OFFSET_MASK, is_dynamic_shared
from rawcuda.debug.mode.rewrite.module import WATCH
from rawcuda.debug.mode.rewrite.sites import (
    SLOT_BYTES,
    SLOTS,
    FromParameter,
    Site,
    origin_key,
    split_site_code,
)
from rawcuda.ptx import Variable
from rawcuda.raw.kernel_checks import AccessKind, BadAccess
from rawcuda.spans import BEYOND_ANY_MEMORY

# The struct `Watch` begins with the fields that the device changes. The host's fields follow.
_COUNTS_BYTES, _LOST_ACCESSES_OFFSET, _DEVICE_FIELDS_BYTES = 16, 32, 40
_HOST_FIELDS_BYTES = 8 * (9 + 2 * (MAX_TABLES + 1))
_WITNESS = struct.Struct("5Q6I")
_NO_WITNESSES = bytes(2 * _WITNESS.size)
_IN_THE_HEAP = UNKNOWN - 1
_NO_SLOT = (0, 0, 0)


class _Witness(NamedTuple):
    """What the device recorded about the first access that it refused, or let through unchecked."""

    site_code: int
    address: int
    nbytes: int
    origin: int  # This is a variable's address, or the value of the parameter that the pointer came from.
    origin_bytes: int
    block: tuple[int, ...]
    thread: tuple[int, ...]


class Watch:
    """The tables of one context, which must be current for every call except `witnessed`."""

    def __init__(self, cu: raw.Api, ledger: Ledger) -> None:
        self._device = device = DeviceAccess(cu)
        self._address = device.allocate(_DEVICE_FIELDS_BYTES + _HOST_FIELDS_BYTES)
        self._fields = DeviceArray(device, self._address + _DEVICE_FIELDS_BYTES, _HOST_FIELDS_BYTES)
        cu.cuMemHostAlloc(pinned := ctypes.c_void_p(), 2 * _WITNESS.size, raw.CU_MEMHOSTALLOC_DEVICEMAP)
        self._witnesses = (ctypes.c_char * (2 * _WITNESS.size)).from_address(pinned.value or 0)
        ctypes.memset(self._witnesses, 0, len(self._witnesses))
        self._zones, self._heap, self._pages = (
            ZoneTables(device, ledger),
            HeapShadow(device),
            PageBitmaps(device),
        )
        self._origins, self._argument_zones = DeviceArray(device), DeviceArray(device)
        self._last_inputs: object = None
        device.write(self._address, struct.pack("5Q", 0, 0, UNKNOWN, 0, 0))
        self.clear()

    def connect(self, module: int) -> int:
        """Point a rewritten module at this watch, and return the address of the module's slots."""
        cu, address = self._device.cu, raw.CUdeviceptr()
        cu.cuModuleGetGlobal(address, None, module, WATCH.encode())
        self._device.write(address.value, self._address.to_bytes(8, "little"))
        cu.cuModuleGetGlobal(address, None, module, SLOTS.encode())
        return address.value

    @property
    def has_findings(self) -> bool:
        """Whether `collect` has anything to fetch."""
        return bool(self._pages.capacity) or self._witnesses.raw != _NO_WITNESSES

    def prepare(self, run: Run, calls: Sequence[KernelCall], stream: int) -> None:
        """Queue the copies that give a launch its bounds. Those that would change nothing are left out."""
        calls = [call for call in calls if call.kernel.module.rewritten and not call.kernel.module.unloaded]
        if any(rewritten.uses_heap for call in calls if (rewritten := call.kernel.module.rewritten)):
            self._heap.make_room()
        if run.footprint is not None and run.launch_count == 1:
            self._pages.make_room(_reachable_bytes(run))
        tables, zones = self._zones.update(stream), run.access_map.argument_zones()
        # A loop often repeats one launch, and then the device has all that it needs.
        inputs = (
            [(call.kernel, call.words) for call in calls],
            [(key, b.start, b.nbytes, b.is_writable, b.levels) for key, b in run.origins.items()],
            (self._zones.version, zones, self._heap.address, self._pages.keys),
        )
        if inputs != self._last_inputs:
            self._last_inputs = None
            self._send(self._send_slots(run, calls, stream), tables, zones, stream)
            self._last_inputs = inputs

    def clear(self) -> None:
        """Leave the device with no tables, so that it lets through what it would have to look up."""
        self._last_inputs = None
        self._send({}, [], [], self._device.stream)
        self._device.wait()

    def collect(self, run: Run, context: ContextRecord) -> None:
        """Move what the device has recorded into a run that has ended."""
        device = self._device
        if any(self._read_witnesses()):
            run.mistake = self.witnessed(run, context, may_read_device=True)[0]
            run.skipped_count, run.unchecked_count = device.read(self._address, 2, np.uint64).tolist()
            device.write(self._address, bytes(_COUNTS_BYTES))
            ctypes.memset(self._witnesses, 0, len(self._witnesses))
        if self._pages.capacity:
            if has_overflowed := bool(device.read(self._address + _LOST_ACCESSES_OFFSET, 1, np.uint64)[0]):
                device.write(self._address + _LOST_ACCESSES_OFFSET, bytes(8))
            self._pages.move_to(run.footprint, has_overflowed)

    def witnessed(
        self, run: Run, context: ContextRecord, *, may_read_device: bool = False
    ) -> list[BadAccess | None]:
        """Return the first refused access and the first unchecked one. This works even after a fault."""
        return [w and self._bad_access(run, context, w, may_read_device) for w in self._read_witnesses()]

    def _read_witnesses(self) -> list[_Witness | None]:
        return [
            _Witness(code, address, nbytes, origin, size, (*at[:3],), (*at[3:],)) if code else None
            for code, address, nbytes, origin, size, *at in _WITNESS.iter_unpack(self._witnesses.raw)
        ]

    def _send_slots(self, run: Run, calls: Sequence[KernelCall], stream: int) -> dict[int, Bounds]:
        """Fill the slots of some launches, and return the objects of their parameters by `origin_key`."""
        origins: dict[int, Bounds] = {}
        slots: dict[ModuleRecord, dict[int, tuple[int, ...]]] = {}
        for call in calls:
            module = call.kernel.module
            assert module.rewritten
            for offset, slot in module.rewritten.slots.get(call.kernel.symbol, {}).items():
                pointer = call.words.get(offset, 0)
                if (bounds := run.origins.get((offset, pointer))) and pointer < BEYOND_ANY_MEMORY:
                    key = origin_key(pointer, offset)
                    origins[key] = widest(origins.get(key), bounds)
                # The launches of a graph may share a slot. If they disagree, all take the exact checks.
                limits, of_module = _slot_for(run, pointer, bounds), slots.setdefault(module, {})
                of_module[slot] = limits if of_module.get(slot, limits) == limits else _NO_SLOT
        for module, of_module in slots.items():
            first, last = min(of_module), max(of_module)
            data = _pack([n for slot in range(first, last + 1) for n in of_module.get(slot, _NO_SLOT)])
            self._device.cu.cuMemcpyHtoDAsync(
                module.slots_address + first * SLOT_BYTES, data, len(data), stream
            )
        return origins

    def _send(
        self, origins: dict[int, Bounds], tables: list[tuple[int, int]], zones: list[Zone], stream: int
    ) -> None:
        numbers: list[int] = []
        for key, bounds in sorted(origins.items()):
            numbers += key, bounds.start, bounds.end_for(writes=False), bounds.end_for(writes=True)
            numbers += (number for level in bounds.levels for number in level)
            numbers += [0, 0] * (MAX_LEVELS + 1 - len(bounds.levels))
        self._origins.replace_from(0, _pack(numbers), stream)
        zones = zones or [Zone(0, 0)]  # The device expects this table to come last, and no table to be empty.
        self._argument_zones.replace_from(0, pack_zones(zones), stream)
        heap, pages, tables = (
            self._heap,
            self._pages,
            [*tables, (self._argument_zones.address, len(zones))],
        )
        fields = [ctypes.addressof(self._witnesses), heap.address, max(heap.nbytes - 1, 0)]
        fields += pages.keys, pages.bitmaps, max(pages.capacity - 1, 0), self._origins.address, len(origins)
        fields += len(tables), *(number for table in tables for number in table)
        self._fields.replace_from(0, _pack(fields), stream)

    def _bad_access(
        self, run: Run, context: ContextRecord, witness: _Witness, may_read_device: bool
    ) -> BadAccess | None:
        number, index = split_site_code(witness.site_code)
        modules = (module.rewritten for module in list(context.modules))
        if (
            rewritten := next((found for found in modules if found and found.number == number), None)
        ) is None:
            return None
        site, address = rewritten.sites[index], witness.address
        if witness.origin_bytes == _IN_THE_HEAP:
            origin = self._heap.block_near(address) if may_read_device else None
        elif isinstance(site.bounds, FromParameter):
            origin = run.origins.get((site.bounds.word.offset, witness.origin))
        else:
            origin = _variable_bounds(run, site, witness)
            # An address of 32 bits was extended with its sign.
            address -= 2**64 * (address >> 63 and not (site.access and site.access.is_wide))
        names = {call.kernel.name for call in run.calls}
        kernel = names.pop() if len(names) == 1 and not site.function.is_kernel else site.function.source_name
        kind, location = (
            site.access.kind if site.access else AccessKind.WRITE,
            rewritten.describe_location(site),
        )
        return BadAccess(
            kernel, witness.block, witness.thread, kind, address, witness.nbytes, origin, location
        )


def _reachable_bytes(run: Run) -> int:
    """Estimate how much memory a run may use, with each object rounded out to whole pages."""
    sizes = {bounds.start: bounds.nbytes + 2 * PAGE_BYTES for bounds in run.origins.values()}
    modules = (call.kernel.module.rewritten for call in run.calls)
    goes_further = any(module and module.reaches_beyond_arguments for module in modules)
    return sum(sizes.values()) + (run.access_map.ledger.total_bytes if goes_further else 0)


def _slot_for(run: Run, pointer: int, bounds: Bounds | None) -> tuple[int, ...]:
    """Return the start and the two ends between which a parameter's accesses need no exact check."""
    if bounds is None:
        zone = run.access_map.zone_at(pointer)
        return _NO_SLOT if zone.start == UNKNOWN else (zone.start, zone.read_end, zone.write_end)
    return (
        _NO_SLOT
        if bounds.levels
        else (bounds.start, bounds.end_for(writes=False), bounds.end_for(writes=True))
    )


def _variable_bounds(run: Run, site: Site, witness: _Witness) -> Bounds | None:
    """Return the variable or the shared memory that an access was checked against, or None after a search."""
    variable, start, nbytes = site.bounds, witness.origin, witness.origin_bytes
    if nbytes == UNKNOWN:
        return None
    if not isinstance(variable, Variable):
        if site.access and site.access.is_wide:  # A generic check is given only the end.
            start, nbytes = start & ~SHARED_OFFSET_MASK, start & SHARED_OFFSET_MASK
        return Bounds(start, nbytes, "the block's shared memory")
    name = repr(variable.source_name)
    label = {
        "shared": "the dynamic shared memory" if is_dynamic_shared(variable) else f"shared variable {name}",
        "local": "a local variable" if "local_depot" in name else f"local variable {name}",
    }.get(variable.space, f"global {name}")
    block = run.access_map.ledger.block_at(start) if variable.space == "global" else None
    is_constant = variable.space == "const"  # A write to one is checked against a size of zero.
    return Bounds(start, (variable.nbytes or 0) if is_constant else nbytes, label, not is_constant, block)


def _pack(numbers: list[int]) -> bytes:
    return struct.pack(f"{len(numbers)}Q", *numbers)
