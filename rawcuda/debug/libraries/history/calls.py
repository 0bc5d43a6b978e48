"""Decodes the driver calls that the relay has copied, and finds the line and the library that made each."""

from __future__ import annotations

import ctypes
import enum
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from ctypes import _Pointer
from functools import cache
from pathlib import PurePath
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from rawcuda.debug.mode.places import Place, is_library_code
from rawcuda.raw.declare import Declaration
from rawcuda.user_code import is_our_file

# This has the code, the globals and the line of each Python frame, the innermost first.
Stack: TypeAlias = Iterable[tuple[CodeType, Mapping[str, Any], int]]

_MAX_POINTEE_BYTES = 256
_LIBRARY_NAMES = {
    "torch": "PyTorch",
    "cupy": "CuPy",
    "cupy_backends": "CuPy",
    "jaxlib": "JAX",
    "jax_plugins": "JAX",
    "cuda": "cuda-python",
    "__triton_launcher": "Triton",
    "cuda_utils": "Triton",
    "_ctypes": "ctypes",
}
# The program calls these through some other library, which is the one to name.
_GO_BETWEENS = re.compile(r"nvidia|rawcuda|_relay|lib(cu|nv|ffi|c$).*")


class Interest(enum.IntEnum):
    """Which calls of a function the relay passes on."""

    FAILURES = 0
    ALL_CALLS = 1
    LAUNCHES = 2  # This is all calls, each with its kernel's symbol.


class Caller(NamedTuple):
    """Who made a call. As text it is a phrase such as "by CuPy at train.py:12"."""

    place: Place | None
    is_ours: bool  # rawcuda made the call, or had a library make it.
    native_stack: bytes = b""

    @classmethod
    def of(cls, stack: Stack | None, native_stack: bytes) -> Caller:
        place, is_ours = None, False
        for code, variables, line in stack or ():
            if is_our_file(code.co_filename):
                is_ours = True
            elif not is_library_code(code, variables):
                return cls(Place(code.co_filename, line, ""), is_ours, native_stack)
            place = place or Place(code.co_filename, line, "")
        return cls(place, is_ours, native_stack)

    @property
    def library(self) -> str:
        """The name of the innermost library on the native stack, or ""."""
        if self.is_ours:
            return "rawcuda"
        names = map(_library_at, memoryview(self.native_stack).cast("P"))
        found = next((name for name in names if name and not _GO_BETWEENS.fullmatch(name)), "")
        return _LIBRARY_NAMES.get(found, found)

    def __str__(self) -> str:
        where = f"at {self.place}" if self.place else "at an unknown line"
        return f"by {library} {where}" if (library := self.library) else where


class Function:
    """A driver function, and the layout in which CUPTI passes its parameters.

    Without a `declaration`, as for an old version of a function, only its name is known.
    """

    def __init__(self, name: str, declaration: Declaration | None) -> None:
        self.name, self.declaration = name, declaration
        argtypes = declaration.argtypes if declaration else ()
        # The pointers are stale by the time that they are decoded, so ctypes must not follow them.
        fields = [
            (f"_{i}", ctypes.c_void_p if _is_pointer(kind) else kind) for i, kind in enumerate(argtypes)
        ]
        self._struct: Any = type(name, (ctypes.Structure,), {"_fields_": fields})
        self.parameter_bytes = ctypes.sizeof(self._struct)
        self.pointee_bytes = (*map(_pointee_bytes, argtypes[:2]), 0, 0)[:2]

    def decode(self, parameters: bytes, pointees: tuple[bytes, bytes]) -> dict[str, Any]:
        """Return the arguments by name. A pointer whose target was not copied becomes `...`."""
        if not (self.declaration and parameters):
            return {}
        values = self._values(self.declaration, self._struct.from_buffer_copy(parameters), pointees)
        return dict(zip(self.declaration.parameters, values, strict=True))

    @staticmethod
    def _values(declaration: Declaration, struct: Any, pointees: tuple[bytes, bytes]) -> Iterator[Any]:
        for index, kind in enumerate(declaration.argtypes):
            value = getattr(struct, f"_{index}")
            if index < len(pointees) and pointees[index]:
                yield ctypes.pointer(kind._type_.from_buffer_copy(pointees[index]))
            else:
                yield ... if value and _is_pointer(kind) else value


class Call(NamedTuple):
    """One finished driver call. `context` is the handle of the one that was current, or 0."""

    function: Function
    arguments: dict[str, Any]
    status: int
    context: int
    thread: int
    caller: Caller


def _is_pointer(kind: Any) -> bool:
    return issubclass(kind, _Pointer | ctypes.c_char_p)


def _pointee_bytes(kind: Any) -> int:
    nbytes = ctypes.sizeof(kind._type_) if issubclass(kind, _Pointer) else 0
    return nbytes if nbytes <= _MAX_POINTEE_BYTES else 0


@cache
def _library_at(address: int) -> str:
    """Return the Python package that has the code at an address, or else the name of its file."""
    info = (ctypes.c_char_p * 4)()  # This is a `Dl_info`, which begins with the path.
    if not ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info) or not info[0]:
        return ""
    path = os.fsdecode(info[0])
    package = re.search(r".*/(?:site|dist)-packages/(\w+)", os.path.normpath(path))
    return package[1] if package else PurePath(path).name.partition(".")[0]
