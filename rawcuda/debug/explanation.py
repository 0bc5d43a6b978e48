"""`rawcuda.explain`: what an address is or, if it is none, how it came about."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rawcuda import raw
from rawcuda.core.buffer import Buffer
from rawcuda.core.context import BaseContext
from rawcuda.core.extension import ProcessBound
from rawcuda.core.global_variable import Global
from rawcuda.core.types.numbers import unwrapped
from rawcuda.debug import inventory
from rawcuda.debug.extents import extents, names_memory
from rawcuda.debug.identify import Finding, MemorySnapshot, of_item
from rawcuda.errors import Error
from rawcuda.raw import loader
from rawcuda.raw.arguments import reader
from rawcuda.raw.declare import Declaration
from rawcuda.spans import BEYOND_ANY_MEMORY
from rawcuda.text import describe


@dataclass(frozen=True, repr=False)
class Explanation:
    """`str()` of it is for people, and its wording may change. The fields are for programs.

    `kind` is one of "buffer", "global", "kept", "device", "managed", "pinned", "host", "freed", "past_end",
    "before_start", "null", "unknown" and, for a value that holds no address, "other".
    """

    kind: str
    text: str
    address: int | None = None
    base: int | None = None  # of the memory that the address is in, or is next to
    nbytes: int | None = None
    device: int | None = None
    context: int | None = None  # as `cuCtxGetId` has it
    holders: tuple[str, ...] = ()

    @property
    def offset(self) -> int | None:
        return None if self.address is None or self.base is None else self.address - self.base

    def __repr__(self) -> str:
        return self.text


def explain(value: object, ctx: BaseContext | None = None) -> Explanation:
    """What an int, a float, a hex string, one of our objects or another library's array is. It never raises.

    Every loaded driver is asked, or only that of `ctx`.
    """
    if isinstance(ctx, BaseContext):
        return explain_for(value, [ctx._resource.state.cu])
    with contextlib.suppress(Error, OSError):
        raw.load()  # another library may be using it. This does not start it.
    return explain_for(value, loader.loaded())


def explain_for(value: object, apis: Sequence[raw.Api]) -> Explanation:
    try:
        return _explained(value, apis)
    except Exception as error:  # a foreign object's properties can raise anything
        return Explanation("other", f"{describe(value)} cannot be explained: {type(error).__name__}: {error}")


def about_call(api: raw.Api, declaration: Declaration, arguments: Sequence[object]) -> str:
    """Sentences on those addresses that may be why a call was refused."""
    if not names_memory(declaration):
        return ""
    sentences, survey = [], MemorySnapshot([api])
    for extent in extents(declaration, reader(declaration)(arguments)):
        found = survey.identify(extent.address, extent.nbytes)
        expected = ("host", "pinned", "managed") if extent.is_for_the_host else survey.DEVICE_KINDS
        is_whole = found.kind == "host" or (found.span and found.span.holds(extent.address, extent.nbytes))
        if found.kind not in expected or not is_whole or declaration.name.startswith(("cuMemFree", "cuIpc")):
            sentences.append(f"{extent.parameter} {found}")
    return ". ".join(sentences)


def _explained(value: Any, apis: Sequence[raw.Api]) -> Explanation:
    if isinstance(value, Buffer | Global):
        return _of_ours(value)
    if isinstance(value, ProcessBound):
        return Explanation("other", f"{value!r} is an object of the driver's, with no address on the device")
    subject, number = _number_in(value)
    if number is None:
        return Explanation("other", f"{subject} holds no address")
    found = MemorySnapshot(apis).identify(number % 2**64, was_float32=isinstance(value, np.float32))
    return _from(found, number % 2**64, f"{subject} {found}")


def _of_ours(value: Buffer | Global) -> Explanation:
    memory, address = (
        (value._resource, value._address)
        if isinstance(value, Buffer)
        else (value._allocation, value._place.address)
    )
    if fate := (value._closed_reason if isinstance(value, Buffer) else memory.closed_reason):
        kind = "freed" if memory.closed_reason else "other"
        return Explanation(kind, f"{value!r} {fate}", address, memory.address, memory.nbytes)
    found = of_item(inventory.item_for(memory), address, min(memory.address + memory.nbytes - address, 1))
    text = f"{value!r} {found}"
    if isinstance(value, Global) and value.nbytes == 8 and value._place.may_hold_pointers:
        with contextlib.suppress(Error):
            stored = int(value.read(np.uint64))
            text += f". What it holds, {stored:#x}, {MemorySnapshot([memory.state.cu]).identify(stored)}"
    return _from(found, address, text)


def _from(found: Finding, address: int, text: str) -> Explanation:
    explanation = Explanation(
        found.kind, text, address, None, None, found.device, found.context, found.holders
    )
    return (
        replace(explanation, base=found.span.start, nbytes=found.span.nbytes) if found.span else explanation
    )


def _number_in(value: Any) -> tuple[str, int | None]:
    """How to speak of a value, and the address that it holds."""
    if value is None:
        return "None", 0
    if isinstance(value, str):
        number = next(_parsed(value.strip()), None)
        return (f"the text {value!r:.80}", None) if number is None else _number_in(number)
    if isinstance(value, ctypes._Pointer | ctypes.c_char_p):
        value = ctypes.cast(value, ctypes.c_void_p)
    value = unwrapped(value)
    if isinstance(value, float | np.floating):
        return _number_in(int(value)) if float(value).is_integer() else (describe(value), None)
    if (address := _data_address(value)) is not None:
        return f"the data of {describe(value)}, at {address:#x},", address
    if not isinstance(value, bool) and (hasattr(value, "__index__") or hasattr(value, "getPtr")):
        number = operator.index(value) if hasattr(value, "__index__") else int(value)
        if -(2**63) <= number < 2**64:
            may_be_address = 0 <= number < BEYOND_ANY_MEMORY
            return f"{number:#x}" if may_be_address else f"{number} ({number % 2**64:#x})", number
    return describe(value), None


def _parsed(text: str) -> Iterator[float]:
    """Digits alone are decimal, unless they have the leading zeros of a printed pointer."""
    for parse in (lambda: int(text, 0), lambda: int(text, 16), lambda: float(text)):
        with contextlib.suppress(ValueError):
            yield parse()


def _data_address(array: Any) -> int | None:
    if isinstance(array, np.generic):
        return None
    if isinstance(array, ctypes.Array | ctypes.Structure):
        return ctypes.addressof(array)
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return int(array.data_ptr())  # its interface is refused when it has a gradient
    for name in ("__cuda_array_interface__", "__array_interface__"):
        if isinstance(interface := getattr(array, name, None), dict):
            return int(interface["data"][0])
    return int(array.unsafe_buffer_pointer()) if hasattr(array, "unsafe_buffer_pointer") else None
