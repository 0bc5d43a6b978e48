"""Chooses a driver, and loads each one once."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from rawcuda.errors import ArgumentError
from rawcuda.raw.libcuda import Libcuda

if TYPE_CHECKING:
    from rawcuda.raw.api import Api, Driver

DRIVERS: dict[str, Callable[[], Driver]] = {"cuda": Libcuda}

_named: dict[str, Driver] = {}
_apis: dict[Driver, Api] = {}


def load(driver: str | Driver | None = None) -> Api:
    """The C API of a driver, given by name or as an object; by default, of `RAWCUDA_DRIVER` or "cuda".

    `cuInit` is yours to call. Only "auto" calls it, to learn whether there is a GPU.
    """
    from rawcuda.raw.api import Api

    choice = (os.environ.get("RAWCUDA_DRIVER") or "cuda") if driver is None else driver
    if not hasattr(choice, "resolve") and choice not in list(DRIVERS):
        source = "RAWCUDA_DRIVER" if driver is None else "driver"
        raise ArgumentError(f"{source} is {choice!r}; it takes {', '.join(map(repr, DRIVERS))}")
    # Threads may race here; `setdefault` gives all of them the winner's.
    if isinstance(choice, str):
        choice = _named.get(choice) or _named.setdefault(choice, DRIVERS[choice]())
    return _apis.get(choice) or _apis.setdefault(choice, Api(choice))


def name_of(api: Api) -> str | None:
    """The name by which another process gets the same kind of driver, if it was loaded by name."""
    return next((name for name, driver in _named.items() if driver is api.driver), None)


def loaded() -> list[Api]:
    """Those that were loaded by name come first."""
    return sorted(_apis.values(), key=lambda api: name_of(api) is None)


def wrap_named(wrap: Callable[[Driver], Driver]) -> None:
    """Put something in front of each driver that was loaded by name, even for those who have its `Api`."""
    for driver in set(_named.values()):
        api = _apis.pop(driver)
        api._change_driver(wrapped := wrap(driver))
        _apis[wrapped] = api
        _named.update({name: wrapped for name in _named if _named[name] is driver})
