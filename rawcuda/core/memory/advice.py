"""Tells the driver how managed memory will be used, so that it moves fewer pages."""

from __future__ import annotations

from rawcuda import raw
from rawcuda.core.device import Device, api_of, attribute_of, devices
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.errors import ArgumentError, DriverError
from rawcuda.text import describe


def advise(
    state: ContextState, extent: range, read_mostly: object, preferred_location: object, accessed_by: object
) -> None:
    """Apply the arguments of `Buffer.advise` to managed memory. The context must be current."""
    calls: list[tuple[int, int]] = []  # Each has a `CU_MEM_ADVISE_*`, and the processor that it is about.
    if read_mostly is not None:
        if not isinstance(read_mostly, bool):
            raise ArgumentError(f"read_mostly is True, False or None, got {describe(read_mostly)}")
        advice = raw.CU_MEM_ADVISE_SET_READ_MOSTLY if read_mostly else raw.CU_MEM_ADVISE_UNSET_READ_MOSTLY
        calls.append((advice, raw.CU_DEVICE_CPU))
    if preferred_location is False:
        calls.append((raw.CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, raw.CU_DEVICE_CPU))
    elif preferred_location is not None:
        processor = _processor(state, "preferred_location", preferred_location)
        calls.append((raw.CU_MEM_ADVISE_SET_PREFERRED_LOCATION, processor))
    if accessed_by is not None:
        places = accessed_by if isinstance(accessed_by, list | tuple | set) else [accessed_by]
        chosen = {_processor(state, "accessed_by", place) for place in places}
        capable = (device.handle for device in devices(driver=state.cu.driver) if _takes_advice(device))
        calls += (
            (
                raw.CU_MEM_ADVISE_SET_ACCESSED_BY if each in chosen else raw.CU_MEM_ADVISE_UNSET_ACCESSED_BY,
                each,
            )
            for each in (raw.CU_DEVICE_CPU, *capable)
        )
    for advice, processor in calls if extent else ():
        state.cu.cuMemAdvise_v8000(extent.start, len(extent), advice, processor)


def _processor(state: ContextState, option: str, place: object) -> int:
    """Return the driver's number for "host", "device" or a `Device`."""
    if isinstance(place, str) and place in ("host", "device"):
        return raw.CU_DEVICE_CPU if place == "host" else _processor(state, option, state.device)
    if not isinstance(place, Device) or api_of(place) is not state.cu:
        raise ArgumentError(f"{option} takes 'host', 'device' or a Device of this driver, got {place!r:.60}")
    if not _takes_advice(place):
        raise DriverError(f"{option} needs a device with concurrent managed access, which {place.name} lacks")
    return place.handle


def _takes_advice(device: Device) -> bool:
    return bool(attribute_of(device, raw.CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS))
