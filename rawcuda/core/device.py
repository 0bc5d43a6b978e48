"""Devices and their attributes."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from functools import cached_property, partial

from rawcuda import raw
from rawcuda.core.attributes import Attributes
from rawcuda.core.types.numbers import as_integer
from rawcuda.errors import ArgumentError
from rawcuda.text import counted


class Device:
    """One GPU. Reading its properties does not create a context."""

    def __init__(self, ordinal: int = 0, *, driver: str | raw.Driver | None = None) -> None:
        self._cu = raw.load(driver)
        count = _device_count(self._cu)
        if (number := as_integer(ordinal)) is None or not 0 <= number < count:
            raise ArgumentError(
                f"there is no device {ordinal!r}: the driver has {counted(count, 'device')}, from 0"
            )
        self.ordinal = number
        self._cu.cuDeviceGet(handle := raw.CUdevice(), self.ordinal)
        self.handle = handle.value

    @cached_property
    def name(self) -> str:
        """The product's name, such as "NVIDIA H100 80GB HBM3"."""
        name = ctypes.create_string_buffer(256)
        self._cu.cuDeviceGetName(name, len(name), self.handle)
        return name.value.decode()

    @cached_property
    def uuid(self) -> str:
        """The UUID as nvidia-smi prints it, without the `GPU-` prefix."""
        import uuid

        self._cu.cuDeviceGetUuid(found := raw.CUuuid(), self.handle)
        return str(uuid.UUID(bytes=bytes(found)))

    @cached_property
    def total_bytes(self) -> int:
        """The size of the device's memory. A context's `free_bytes()` says how much of it is free."""
        self._cu.cuDeviceTotalMem(total := ctypes.c_size_t(), self.handle)
        return total.value

    @cached_property
    def compute_capability(self) -> tuple[int, int]:
        """The major and minor compute capability, such as (9, 0)."""
        return (
            attribute_of(self, raw.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
            attribute_of(self, raw.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        )

    @property
    def attributes(self) -> Mapping[str, int]:
        """Every `CU_DEVICE_ATTRIBUTE_*` that the driver knows, such as `attributes["warp_size"]`."""
        return Attributes("CUdevice_attribute", "CU_DEVICE_ATTRIBUTE_", partial(attribute_of, self))

    def can_access(self, peer: Device) -> bool:
        """Return whether this device's kernels can use the peer's memory after `ctx.admit`."""
        if not isinstance(peer, Device) or peer._cu is not self._cu:
            raise ArgumentError(f"a peer is a Device of the same driver, got {peer!r}")
        self._cu.cuDeviceCanAccessPeer(answer := ctypes.c_int(), self.handle, peer.handle)
        return peer == self or bool(answer.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and (self._cu, self.handle) == (other._cu, other.handle)

    def __hash__(self) -> int:
        return hash((self._cu, self.handle))

    def __repr__(self) -> str:
        return f"<Device {self.ordinal}: {self.name}>"


def devices(*, driver: str | raw.Driver | None = None) -> list[Device]:
    """Return every device that the driver sees."""
    return [Device(ordinal, driver=driver) for ordinal in range(_device_count(raw.load(driver)))]


def as_device(device: int | Device, driver: str | raw.Driver | None) -> Device:
    """Return the device that a user gave as an ordinal or as a `Device`."""
    if not isinstance(device, Device):
        return Device(device, driver=driver)
    if driver is not None and raw.load(driver) is not device._cu:
        raise ArgumentError(f"{device!r} belongs to another driver than {driver!r}")
    return device


def api_of(device: Device) -> raw.Api:
    """Return the driver that a device belongs to."""
    return device._cu


def attribute_of(device: Device, code: int) -> int:
    """Return one `CU_DEVICE_ATTRIBUTE_*`."""
    device._cu.cuDeviceGetAttribute(value := ctypes.c_int(), code, device.handle)
    return value.value


def primary_handle(cu: raw.Api, device: int) -> int | None:
    """Return the handle of a device's primary context if that is active. This never starts one."""
    calls, is_active, handle = cu.unchecked, ctypes.c_int(), raw.CUcontext()
    if calls.cuDevicePrimaryCtxGetState(device, ctypes.c_uint(), is_active) or not is_active.value:
        return None
    if calls.cuDevicePrimaryCtxRetain(handle, device):
        return None
    calls.cuDevicePrimaryCtxRelease(device)
    return handle.value


def _device_count(cu: raw.Api) -> int:
    cu.cuInit(0)
    cu.cuDeviceGetCount(count := ctypes.c_int())
    return count.value
