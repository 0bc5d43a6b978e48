"""Launch stubs in Python, whose source is generated from a kernel's `ArgumentLayout`.

A launch costs the driver a few microseconds, and a Python loop over the arguments would cost as much again.
So the checks are unrolled, as `dataclasses` does for `__init__`. `accelerator.c` is the same logic in C.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable
from textwrap import indent
from typing import Any

from rawcuda import raw
from rawcuda.core.adapters import ADAPTERS
from rawcuda.core.buffer import BUFFER_TYPES
from rawcuda.core.launch.arguments import Slot
from rawcuda.core.launch.config import LaunchOptions
from rawcuda.core.launch.launcher import Launch, Launcher
from rawcuda.core.launch.parameters import Encoding, Parameter
from rawcuda.core.lifetime.fast_calls import CALLBACK_THREADS, as_param
from rawcuda.core.ordering.streams import CURRENT
from rawcuda.core.types.numbers import FLOAT_CODES

_MISSING = object()
# These are native formats, in which `n` packs in a fraction of the time that `q` takes.
_SIGNED_CODES = {1: "b", 2: "h", 4: "i", 8: "n"}

# The locals named `held...` are keepalives. While they live, another thread's close() frees nothing.
#
# The driver reads the argument block with the GIL released, so a call takes the spare block for itself, or
# makes a new one. The GIL never changes hands within that one-line swap.
#
# Any exception in the `try` block means that something is not plainly right. The general path then deals with
# it, outside the `except` block, so that its errors are not chained to that exception.
_BODY = """\
library = None
try:
    if extra or captures or CALLBACK_THREADS or (held := module.keepalive) is None:
        raise Unusual
{options}{checks}
    if target is None and library is not None:
        stream_handle = library.current_stream(ordinal) or CU_STREAM_LEGACY
    taken, spare = spare, None
    memory, table, table_param = taken = taken or new_block()
    try:
        pack_into(memory, 0, {values})
    except PACKING_ERRORS:
        pack_into(memory, 0, *repack({values}))
except Exception:
    taken = None
if taken is None:
    return general(*present({arguments}*extra){forwarded})
if target is not None or library is None:
    destination = target or own_stream
    if library is not None or (held_stream := destination.keepalive) is None:
        submit(config, table, destination, library, ({arguments}))
        {put_back}
        return
    stream_handle = destination.handle
packed = config.by_stream.get(stream_handle) or config.packed_for(stream_handle)
if status := launch_kernel(packed, function, table_param, None):
    retry_or_raise(status, config, stream_handle, table)
{put_back}
if stream_handle not in busy:
    mark_busy(stream_handle) if library is None else track_current(library, stream_handle)
"""
_PREPARED = """
def make(config, target, strided, general):
    spare = None
    def launch({parameters}*extra):
        nonlocal spare
{body}
    return launch
"""
_ONE_SHOT = """
def make(general):
    spare = None
    def launch(
        {parameters}*extra,
        grid=None, block=None, shared_bytes=0, stream=None, elements=None, strided=False, **rare,
    ):
        nonlocal spare
{body}
    return launch
"""
_ONE_SHOT_OPTIONS = """\
    if get_context_id(*get_id_arguments) or current_id.value != context_id:
        raise Unusual
    target = own_stream if stream is None else None if stream is CURRENT else resolve(stream)
    key = grid, block, shared_bytes, elements
    if rare:
        key = tuple(LaunchOptions(*key, **rare))
    try:
        config = configs[key]
    except (KeyError, TypeError):
        if (config := configure(*key)) is None:
            raise Unusual
"""
_FORWARDED = (
    ", grid=grid, block=block, shared_bytes=shared_bytes, stream=stream, elements=elements, strided=strided"
    ", **rare"
)

_BUFFER = """\
if kind in BUFFER_TYPES and (held{i} := a{i}._resource.keepalive) is not None and (
    a{i}._type_key in type_keys{i} or (strided and a{i}._type_key in strided_type_keys{i})
):
    v{i} = a{i}._address{as_bytes}
"""
_LIBRARY_ARRAY = """\
if kind in array_types{n}:
    if (
        (v{i} := a{i}.{probes.address}) & address_masks{i}_{n}[a{i}.{probes.dtype}]
        or a{i}.{probes.device} != ordinal
        or not (strided or a{i}.{probes.is_contiguous}){or_lazy}
    ):
        raise Unusual
    if library is not adapter{n}:
        if library is not None:
            raise Unusual
        library = adapter{n}
    {to_bytes}
"""
_NULL = "if a{i} is None:\n    v{i} = {null}\n"
_PLAIN_NUMBER = "if (type(a{i}) is {usual} or type(a{i}) in plain_types{i}){in_range}:\n    v{i} = a{i}\n"
_CONVERSION = "held{i} = convert({i}, a{i}, strided)\nv{i} = decode{i}(held{i}.data)[0]\n"


class _Unusual(Exception):
    """Makes a stub leave a launch to the general path."""


class PythonStubs:
    """Makes the Python stubs of one kernel."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._namespace = launcher, stub_namespace(launcher)
        self._factories: dict[tuple[str, bool], Callable[..., Callable[..., None]]] = {}

    def prepared(self, launch: Launch, name: str) -> Callable[..., None]:
        make = self._factory(_PREPARED, expects_libraries=launch.target is None)
        return self._named(make(launch.config, launch.target, launch.is_strided, launch.run), name)

    def one_shot(self, name: str) -> Callable[..., None]:
        return self._named(self._factory(_ONE_SHOT, expects_libraries=False)(self._launcher.launch), name)

    def _factory(self, template: str, *, expects_libraries: bool) -> Callable[..., Callable[..., None]]:
        # Kernels do not share these, because they would spoil each other's inline caches.
        if (key := (template, expects_libraries)) not in self._factories:
            source = _source(template, self._launcher.arguments.slots, expects_libraries)
            # Among its own globals, the function would be a cycle that keeps the module loaded.
            exec(compile(source, "<rawcuda launch>", "exec"), self._namespace, defined := dict[str, Any]())
            self._factories[key] = defined["make"]
        return self._factories[key]

    def _named(self, stub: Callable[..., None], name: str) -> Callable[..., None]:
        stub.__name__ = stub.__qualname__ = name
        stub.__doc__ = self._launcher.arguments.signature
        return stub


def _source(template: str, slots: list[Slot], expects_libraries: bool) -> str:
    indices, is_one_shot = range(len(slots)), template is _ONE_SHOT
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    checks = "".join(
        argument_checks(index, slot.parameter, expects_libraries) for index, slot in enumerate(slots)
    )
    body = _BODY.format(
        options=_ONE_SHOT_OPTIONS * is_one_shot,
        forwarded=_FORWARDED * is_one_shot,
        checks=indent(checks, " " * 4),
        arguments="".join(f"a{index}, " for index in indices),
        values="".join(f"v{index}, " for index in indices),
        put_back="spare = taken" if has_gil else "",
    )
    parameters = "".join(f"a{index}=MISSING, " for index in indices) + ("/, " if slots else "")
    return template.format(parameters=parameters, body=indent(body, " " * 8))


def argument_checks(index: int, parameter: Parameter, expects_libraries: bool) -> str:
    """Return the statements that set `v{index}` to the value that is packed for argument `a{index}`."""
    start, branches, is_bytes = "", [], parameter.encoding is Encoding.NONE
    if parameter.takes_pointers:
        start, as_bytes = f"kind = type(a{index})\n", ".to_bytes(8, 'little')" if is_bytes else ""
        branches = [
            _LIBRARY_ARRAY.format(
                i=index,
                n=number,
                probes=adapter.probes,
                or_lazy=f" or a{index}.{adapter.probes.is_lazy}" if adapter.probes.is_lazy else "",
                to_bytes=f"v{index} = v{index}{as_bytes}" if is_bytes else "",
            )
            for number, adapter in enumerate(ADAPTERS)
        ]
        branches.insert(len(branches) if expects_libraries else 0, _BUFFER.format(i=index, as_bytes=as_bytes))
        branches.append(_NULL.format(i=index, null=bytes(8) if is_bytes else 0))
    if not is_bytes:
        # Packing checks most ranges, but not that of a bool, and it turns a huge float into infinity.
        in_range = ""
        if parameter.allowed == range(2):
            in_range = f" and 0 <= a{index} <= 1"
        elif parameter.encoding is Encoding.FLOAT and parameter.nbytes == 4:
            in_range = f" and -3.4e38 < float(a{index}) < 3.4e38"
        usual = "float" if parameter.encoding is Encoding.FLOAT else "int"
        branches.append(_PLAIN_NUMBER.format(i=index, usual=usual, in_range=in_range))
    conversion = _CONVERSION.format(i=index)
    return f"{start}{'el'.join(branches)}else:\n{indent(conversion, ' ' * 4)}" if branches else conversion


def struct_code(parameter: Parameter) -> str:
    if parameter.encoding is Encoding.NONE:
        return f"{parameter.nbytes}s"
    if parameter.encoding is Encoding.FLOAT:
        return FLOAT_CODES[parameter.nbytes]
    signed = _SIGNED_CODES[parameter.nbytes]
    return signed if parameter.allowed.start < 0 else signed.upper()


def stub_namespace(launcher: Launcher) -> dict[str, Any]:
    """Return the global names of a kernel's stubs."""
    state, arguments = launcher.state, launcher.arguments
    parameters = [slot.parameter for slot in arguments.slots]
    codes = [struct.Struct(struct_code(parameter)) for parameter in parameters]

    def new_block() -> tuple[object, int, object]:
        memory, table = arguments.new_block()
        return memory, ctypes.addressof(table), ctypes.byref(table)

    def repack(*values: Any) -> list[object]:
        """Packing fails for the upper half of an integer whose sign is unknown, although that is allowed."""
        return [
            code.unpack(parameter.convert(value))[0] if parameter.encoding is Encoding.INTEGER else value
            for parameter, code, value in zip(parameters, codes, values, strict=True)
        ]

    namespace: dict[str, Any] = {
        "BUFFER_TYPES": BUFFER_TYPES,
        "CALLBACK_THREADS": CALLBACK_THREADS,
        "CU_STREAM_LEGACY": raw.CU_STREAM_LEGACY,
        "CURRENT": CURRENT,
        "LaunchOptions": LaunchOptions,
        "MISSING": _MISSING,
        "PACKING_ERRORS": (struct.error, OverflowError),
        "Unusual": _Unusual,
        "busy": state.streams.busy,
        "captures": state.streams.captures,
        "configs": launcher.limits.configs,
        "configure": launcher.configure_and_cache,
        "context_id": state.id,
        "convert": arguments.convert,
        "current_id": state.current_id,
        "function": as_param(launcher.function),
        "get_context_id": state.calls.get_context_id,
        "get_id_arguments": state.get_id_arguments,
        "launch_kernel": state.calls.launch,
        "mark_busy": state.streams.mark_busy,
        "module": launcher.module,
        "new_block": new_block,
        "ordinal": state.device.ordinal,
        "own_stream": launcher.own_stream,
        "pack_into": struct.Struct("".join(f"{code.format}{-code.size % 8}x" for code in codes)).pack_into,
        "present": lambda *values: [value for value in values if value is not _MISSING],
        "repack": repack,
        "resolve": launcher.resolve,
        "retry_or_raise": launcher.retry_or_raise,
        "submit": launcher.submit,
        "track_current": launcher.track_current,
    }
    for number, adapter in enumerate(ADAPTERS):
        namespace |= {f"adapter{number}": adapter, f"array_types{number}": adapter.array_types}
    for index, (slot, code) in enumerate(zip(arguments.slots, codes, strict=True)):
        namespace |= {
            f"decode{index}": code.unpack,
            f"plain_types{index}": slot.parameter.plain_types,
            f"strided_type_keys{index}": slot.strided_type_keys,
            f"type_keys{index}": slot.type_keys,
            **{f"address_masks{index}_{number}": masks for number, masks in enumerate(slot.address_masks)},
        }
    return namespace
