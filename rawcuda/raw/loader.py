"""Chooses a driver, and gives each driver one `Api`."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from rawcuda.errors import ArgumentError
from rawcuda.raw.libcuda import Libcuda

if TYPE_CHECKING:
    from rawcuda.raw.api import Api, Driver

# The function that makes each named driver. `rawcuda.drivers` adds those that live in higher layers.
DRIVERS: dict[str, Callable[[], Driver]] = {"cuda": Libcuda}

# A named driver stays loaded. Any other is forgotten once no context or caller refers to its Api.
_by_name: dict[str, Api] = {}
_by_driver_id: weakref.WeakValueDictionary[int, Api] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def load(driver: str | Driver | None = None) -> Api:
    """Return the C API of a driver, which is given by name or as an object.

    The default is the name in `RAWCUDA_DRIVER`, or else "cuda". Call `cuInit` yourself: only "auto" calls it,
    to learn whether there is a GPU. Raises DriverError if the driver is missing or too old.
    """
    choice = (os.environ.get("RAWCUDA_DRIVER") or "cuda") if driver is None else driver
    if isinstance(choice, str) and choice in DRIVERS:
        # If two threads load the same name at once, `setdefault` gives both of them the first result.
        return _by_name.get(choice) or _by_name.setdefault(choice, _api_of(DRIVERS[choice]()))
    if isinstance(choice, str) or not hasattr(choice, "resolve"):
        source = "RAWCUDA_DRIVER" if driver is None else "driver"
        raise ArgumentError(f"{source} is {choice!r}; it takes {', '.join(map(repr, DRIVERS))}")
    if isinstance(choice, type):
        raise ArgumentError(f"driver is the class {choice.__name__}; pass an instance of it")
    return _api_of(choice)


def name_of(api: Api) -> str | None:
    """Return the name by which another process gets the same kind of driver, or None if it has no name."""
    return next((name for name, named in _by_name.copy().items() if named is api), None)


def loaded() -> list[Api]:
    """Return the `Api` of every driver in use, with those that were loaded by name first."""
    apis = (reference() for reference in _by_driver_id.valuerefs())
    return sorted(filter(None, apis), key=lambda api: name_of(api) is None)


def forget_name(api: Api) -> None:
    """Make the next `load` of this driver's name create a new driver. Existing objects keep the old one."""
    while name := name_of(api):
        del _by_name[name]


def wrap_named(wrap: Callable[[Driver], Driver]) -> None:
    """Replace each named driver with `wrap(driver)`, even for callers that already have its `Api`."""
    for api in set(_by_name.values()):
        # The wrapper may load the inner driver, and must then get a separate Api for it.
        del _by_driver_id[id(api.driver)]
        api._change_driver(wrap(api.driver))
        _by_driver_id[id(api.driver)] = api


def _api_of(driver: Driver) -> Api:
    from rawcuda.raw.api import Api

    # An Api keeps its driver alive, so the id cannot be reused while the entry exists.
    if api := _by_driver_id.get(id(driver)):
        return api
    with _lock:
        return _by_driver_id.setdefault(id(driver), Api(driver))
