"""Connects a kernel's `ArgumentLayout` to the launch stubs in `accelerator.c`, if those were compiled."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from rawcuda.core.adapters import ADAPTERS, Adapter
from rawcuda.core.buffer import BUFFER_TYPES, Buffer
from rawcuda.core.launch.arguments import Slot
from rawcuda.core.launch.config import LaunchOptions
from rawcuda.core.launch.launcher import Launch, Launcher
from rawcuda.core.launch.python_stub import PythonStubs
from rawcuda.core.lifetime.closeable import Closeable
from rawcuda.core.lifetime.fast_calls import CALLBACK_THREADS
from rawcuda.core.lifetime.resource import Resource

# Raise this here and in accelerator.c whenever what they exchange changes, so that a stale build is not used.
_INTERFACE_VERSION = 2


class AcceleratedStubs:
    """Makes the C stubs of one kernel."""

    def __init__(self, extension: Any, launcher: Launcher) -> None:
        state, self._extension, self._launcher = launcher.state, extension, launcher
        # accelerator.c reads these by name.
        self._plan = SimpleNamespace(
            slots=tuple(map(_describe_slot, launcher.arguments.slots)),
            adapters=tuple(map(_describe_adapter, ADAPTERS)),
            signature=launcher.arguments.signature.encode(errors="replace"),
            module=launcher.module,
            own_stream=launcher.own_stream,
            busy=state.streams.busy,
            captures=state.streams.captures,
            callback_threads=CALLBACK_THREADS,
            buffer_types=BUFFER_TYPES,
            configs=launcher.limits.configs,
            option_names=LaunchOptions._fields,
            option_defaults=tuple(LaunchOptions()),
            configure=launcher.configure_and_cache,
            convert=launcher.arguments.convert,
            resolve=launcher.resolve,
            submit=launcher.submit,
            try_call=launcher.try_call,
            retry_or_raise=launcher.retry_or_raise,
            mark_busy=state.streams.mark_busy,
            track_current=launcher.track_current,
            is_alive=state.is_alive,
            ordinal=state.device.ordinal,
            function=launcher.function,
            context=state.handle,
            context_id=state.id,
            launch_address=_address_of(state.calls.launch),
            get_id_address=_address_of(state.calls.get_context_id),
        )

    def prepared(self, launch: Launch, name: str) -> Callable[..., None]:
        return self._stub(name, launch.run, (launch.config, launch.target, launch.is_strided))

    def one_shot(self, name: str) -> Callable[..., None]:
        return self._stub(name, self._launcher.launch, None)

    def _stub(self, name: str, general: Callable[..., None], fixed: object) -> Callable[..., None]:
        stub: Callable[..., None] = self._extension.make_stub(
            self._plan, name.encode(errors="replace"), general, fixed
        )
        return stub


def stubs_for(launcher: Launcher) -> AcceleratedStubs | PythonStubs:
    """Return the fastest maker of stubs that can serve a kernel."""
    extension, arguments = None if _is_turned_off() else _extension(), launcher.arguments
    if extension and len(arguments.slots) <= extension.MAX_SLOTS and arguments.nbytes <= extension.MAX_BYTES:
        return AcceleratedStubs(extension, launcher)
    return PythonStubs(launcher)


def describe_launch_path() -> str:
    """Say which kind of stub launches use, and why."""
    if _is_turned_off():
        return "Python, because RAWCUDA_ACCELERATOR=0"
    if _extension() is None:
        return "Python, because the C accelerator is not built; reinstall rawcuda with a C compiler to get it"
    return "the C accelerator"


def _is_turned_off() -> bool:
    return os.environ.get("RAWCUDA_ACCELERATOR", "").strip() == "0"


@cache
def _extension() -> Any:
    try:
        extension = importlib.import_module("rawcuda.core.launch._accelerator")
    except ImportError:
        return None
    if extension.INTERFACE_VERSION != _INTERFACE_VERSION:
        return None
    extension.locate_slots(Closeable, Buffer, Resource)
    return extension


def _address_of(function: object) -> int:
    """Return the address of a C function, or 0 for a function of a driver that is written in Python."""
    is_native = isinstance(function, ctypes._CFuncPtr)  # type: ignore[attr-defined]
    return (ctypes.cast(function, ctypes.c_void_p).value or 0) if is_native else 0  # type: ignore[arg-type]


def _describe_slot(slot: Slot) -> tuple[object, ...]:
    parameter, allowed = slot.parameter, slot.parameter.allowed
    return (
        *(parameter.encoding, slot.offset, parameter.nbytes, parameter.takes_pointers),
        *(allowed.start, min(allowed.stop - 1, 2**63 - 1), parameter.plain_types),
        *(slot.type_keys, slot.strided_type_keys, slot.address_masks),
    )


def _describe_adapter(adapter: Adapter) -> tuple[object, ...]:
    """Each probe becomes a tuple of steps, and each step a name and whether to call it."""
    probes = (
        tuple((sys.intern(step.removesuffix("()")), step.endswith("()")) for step in probe.split("."))
        if probe
        else ()
        for probe in adapter.probes
    )
    return adapter, adapter.array_types, adapter.dlpack_device_type, *probes
