"""`rawcuda.explain`, which says what is at an address, or how a number that is not an address came about."""

from __future__ import annotations

import contextlib
import ctypes
import operator
from collections.abc import Iterator, Sequence
from ctypes import _Pointer
from dataclasses import dataclass
from typing import Any

import numpy as np

from rawcuda import raw
from rawcuda.core.buffer import Buffer
from rawcuda.core.context import BaseContext
from rawcuda.core.extension import (
    Allocation,
    Closeable,
    ProcessBound,
    closed_reason,
    parts_of_global,
    region_of,
    resource_of,
)
from rawcuda.core.global_variable import Global
from rawcuda.core.types.numbers import unwrapped
from rawcuda.debug import inventory
from rawcuda.debug.extents import extents, names_memory
from rawcuda.debug.foreign_arrays import data_address, label_of_array, storage_of
from rawcuda.debug.identify import DEVICE_KINDS, AddressIdentifier, Finding, finding_for
from rawcuda.errors import Error
from rawcuda.raw import loader
from rawcuda.raw.arguments import reader
from rawcuda.raw.declare import Declaration
from rawcuda.spans import BEYOND_ANY_MEMORY
from rawcuda.text import counted, describe


@dataclass(frozen=True, repr=False)
class Explanation:
    """The answer of `explain`. Its text is for people, and may be reworded. Its fields are for programs.

    `kind` is one of "buffer", "global", "kept", "device", "managed", "pinned", "host", "freed", "past_end",
    "before_start", "null" and "unknown", or "other" for a value that holds no address. `base` and `nbytes`
    describe the memory that the address is in or next to, and `context` is the id that `cuCtxGetId` gives.
    """

    kind: str
    text: str
    address: int | None = None
    base: int | None = None
    nbytes: int | None = None
    device: int | None = None
    context: int | None = None
    holders: tuple[str, ...] = ()

    @property
    def offset(self) -> int | None:
        """The distance in bytes from `base` to `address`."""
        return None if self.address is None or self.base is None else self.address - self.base

    def __repr__(self) -> str:
        return self.text


def explain(value: object, ctx: BaseContext | None = None) -> Explanation:
    """Say what is at an address. This never raises.

    `value` is an int, a float, a hex string, one of rawcuda's objects or another library's array. Every
    loaded driver is asked, or only the driver of `ctx` if that is given.
    """
    if isinstance(ctx, BaseContext):
        return explain_for(value, [resource_of(ctx).state.cu])
    with contextlib.suppress(Error, OSError):
        raw.load()  # Another library may be using the default driver. Loading it does not initialise it.
    return explain_for(value, loader.loaded())


def explain_for(value: object, apis: Sequence[raw.Api]) -> Explanation:
    """Do what `explain` does, and ask only the given drivers."""
    try:
        return _explain(value, apis)
    except Exception as error:  # The properties of another library's object can raise anything.
        return Explanation("other", f"{describe(value)} cannot be explained: {type(error).__name__}: {error}")


def about_call(api: raw.Api, declaration: Declaration, arguments: Sequence[object]) -> str:
    """Return a sentence about each address that may be the reason why a driver call failed."""
    if not names_memory(declaration):
        return ""
    sentences, identifier = [], AddressIdentifier([api])
    for extent in extents(declaration, reader(declaration)(arguments)):
        found = identifier.identify(extent.address, extent.nbytes)
        expected = ("host", "pinned", "managed") if extent.is_for_the_host else DEVICE_KINDS
        is_whole = found.kind == "host" or (found.span and found.span.holds(extent.address, extent.nbytes))
        if found.kind not in expected or not is_whole or declaration.name.startswith(("cuMemFree", "cuIpc")):
            sentences.append(f"{extent.parameter} {found}")
    return ". ".join(sentences)


def _explain(value: Any, apis: Sequence[raw.Api]) -> Explanation:
    if isinstance(value, Buffer):
        return _explain_object(value, resource_of(value), region_of(value).address, closed_reason(value))
    if isinstance(value, Global):
        return _explain_global(value)
    if isinstance(value, Closeable) and isinstance(memory := resource_of(value), Allocation):
        return _explain_object(value, memory, memory.address, memory.closed_reason)
    if isinstance(value, ProcessBound):
        return Explanation("other", f"{value!r} is an object of the driver's, with no address on the device")
    subject, number = _subject_and_number(value)
    if number is None:
        return Explanation("other", f"{subject} holds no address")
    address = number % 2**64
    found = AddressIdentifier(apis).identify(address, was_float32=isinstance(value, np.float32))
    if (storage := storage_of(value)) and storage.holds(address):
        where = f"is {counted(address - storage.start, 'byte')} into its storage"
        size = f"({counted(storage.nbytes, 'byte')} at {storage.start:#x})"
        found = found._replace(predicate=f"{where} {size}, and {found.predicate}", span=storage)
    return _explanation_of(found, address, f"{subject} {found}")


def _explain_object(
    value: object, memory: Allocation, address: int, reason: str, more: str = ""
) -> Explanation:
    """Explain an object that has memory. `reason` says how it was closed, and is empty if it is open."""
    if reason:
        kind = "freed" if memory.closed_reason else "other"
        return Explanation(kind, f"{value!r} {reason}", address, memory.address, memory.nbytes)
    found = finding_for(inventory.item_for(memory), address, min(memory.address + memory.nbytes - address, 1))
    return _explanation_of(found, address, f"{value!r} {found}{more}")


def _explain_global(variable: Global) -> Explanation:
    _, symbol, memory = parts_of_global(variable)
    about_target = ""
    if symbol.nbytes == 8 and symbol.may_hold_pointers:
        with contextlib.suppress(Error):
            stored = int(variable.read(np.uint64))
            target = AddressIdentifier([memory.state.cu]).identify(stored)
            about_target = f". What it holds, {stored:#x}, {target}"
    return _explain_object(variable, memory, symbol.address, memory.closed_reason, about_target)


def _explanation_of(found: Finding, address: int, text: str) -> Explanation:
    base, nbytes = (found.span.start, found.span.nbytes) if found.span else (None, None)
    return Explanation(found.kind, text, address, base, nbytes, found.device, found.context, found.holders)


def _subject_and_number(value: Any) -> tuple[str, int | None]:
    """Return the words that name a value, and the address that it holds or None."""
    if value is None:
        return "None", 0
    if isinstance(value, str):
        number = next(_numbers_in(value.strip()), None)
        return (f"the text {value!r:.80}", None) if number is None else _subject_and_number(number)
    if isinstance(value, _Pointer | ctypes.c_char_p):
        value = ctypes.cast(value, ctypes.c_void_p)
    value = unwrapped(value)
    if isinstance(value, float | np.floating):
        return _subject_and_number(int(value)) if float(value).is_integer() else (describe(value), None)
    if (address := data_address(value)) is not None:
        return f"the data of {label_of_array(value)}, at {address:#x},", address
    if not isinstance(value, bool) and (hasattr(value, "__index__") or hasattr(value, "getPtr")):
        number = operator.index(value) if hasattr(value, "__index__") else int(value)
        if -(2**63) <= number < 2**64:
            may_be_address = 0 <= number < BEYOND_ANY_MEMORY
            return f"{number:#x}" if may_be_address else f"{number} ({number % 2**64:#x})", number
    return describe(value), None


def _numbers_in(text: str) -> Iterator[float]:
    """Yield the numbers that a text can be read as, the likeliest first.

    Digits alone are decimal, unless they have the leading zeros of a printed pointer.
    """
    for parse in (lambda: int(text, 0), lambda: int(text, 16), lambda: float(text)):
        with contextlib.suppress(ValueError):
            yield parse()
