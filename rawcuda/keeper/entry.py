"""What the daemon says about an entry, and the checks on names and dtypes that go into one."""

from __future__ import annotations

from functools import lru_cache
from typing import Literal, NotRequired, TypedDict

from rawcuda import raw
from rawcuda.core.device import Device, devices
from rawcuda.core.types.dtypes import DType, dtype_from_text, dtype_to_text
from rawcuda.core.types.layout import Layout, Order
from rawcuda.errors import ArgumentError, KeeperError
from rawcuda.keeper.keeperd import wire
from rawcuda.text import describe


class Entry(TypedDict):
    """An entry as the daemon's replies describe it. docs/keeper-protocol.md explains each field."""

    name: str
    generation: int
    state: Literal["filling", "kept", "dropped"]
    address: int
    reserved_bytes: int
    mapped_bytes: int
    age_seconds: float
    holders: list[int]
    device: str
    nbytes: int
    is_tree: bool
    offset: int
    shape: list[int]
    dtype: str
    order: Order
    # A daemon of version 1 sends none of these, and a later one leaves out the last three if they are unset.
    offloaded: NotRequired[bool]
    is_mapping: NotRequired[bool]
    source: NotRequired[str]
    fingerprint: NotRequired[str]


def layout_of(entry: Entry) -> Layout:
    """Return the layout of an entry's array, or of its tree's root."""
    return Layout.packed(entry["shape"], dtype_from_text(entry["dtype"]), entry["order"])


def find_device(name: str, uuid: str, driver: str | raw.Driver | None) -> Device:
    """Return the device that the named entry is on. Raise KeeperError if this process does not see it.

    Entries name their device by its UUID, since ordinals differ from one process to the next.
    """
    for device in devices(driver=driver):
        if device.uuid == uuid:
            return device
    raise KeeperError(
        f"kept entry {name!r} is on the device with UUID {uuid}, which this process does not see; "
        "check CUDA_VISIBLE_DEVICES and RAWCUDA_DRIVER"
    )


def checked_name(name: object) -> str:
    """Return the name if an entry can have it, and raise ArgumentError otherwise."""
    if not isinstance(name, str) or not 0 < len(name) <= wire.MAX_NAME_LENGTH:
        found = f"{len(name):,} characters" if isinstance(name, str) else describe(name)
        raise ArgumentError(
            f"an entry's name must be a str of 1 to {wire.MAX_NAME_LENGTH} characters, got {found}"
        )
    return name


@lru_cache(maxsize=256)
def dtype_text(dtype: DType) -> str:
    """Return a dtype as the protocol spells it. Raise ArgumentError if that is too long."""
    text = dtype_to_text(dtype)
    if len(text) > wire.MAX_DTYPE_LENGTH:
        raise ArgumentError(
            f"a kept dtype must be described in {wire.MAX_DTYPE_LENGTH:,} characters, but this one needs "
            f"{len(text):,}; use fewer fields or shorter names, or keep a view as plain numbers"
        )
    return text
