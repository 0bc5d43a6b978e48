"""What each kernel parameter accepts, from whatever is known of its type."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

import numpy as np

from rawcuda.core.buffer import Buffer
from rawcuda.core.cxx import CxxType
from rawcuda.core.state import ContextState
from rawcuda.core.symbol import pointer_advice
from rawcuda.core.values import (
    FLOAT_CODES,
    INTEGERS,
    PTX_NUMBERS,
    MisfitError,
    array_of,
    kind_of,
    number_bytes,
    plain_bytes,
    typed_array,
    unwrapped,
)
from rawcuda.errors import counted
from rawcuda.ptx import Parameter as Declared

# Native formats, in which `n` packs in a fraction of the time that `q` takes.
_SIGNED_CODES = {1: "b", 2: "h", 4: "i", 8: "n"}
_ADDRESS = np.dtype(np.uint64)


class Parameter:
    """`convert` gives what the `struct` format `code` packs, and gives that back unchanged."""

    text: str
    code: str
    takes_buffers = False

    def convert(self, value: object) -> Any:
        raise NotImplementedError

    def check_buffer(self, buffer: Buffer, state: ContextState) -> None:
        """Whether it fits depends only on the buffer's `_kind`."""
        buffer._check_as_pointer(state)
        alignment = self._alignment_for(buffer)
        if buffer._address % alignment:
            raise MisfitError(
                f"needs {alignment}-byte alignment, got {buffer._label} at {buffer._address:#x}"
            )

    def _alignment_for(self, buffer: Buffer) -> int:
        return buffer.dtype.alignment


class Number(Parameter):
    def __init__(self, text: str, dtype: np.dtype[Any], *, either_sign: bool = False) -> None:
        self.text, self.dtype, self._either_sign = text, dtype, either_sign
        if dtype.kind == "f":
            self.code = FLOAT_CODES[dtype.itemsize]
        else:
            signed = _SIGNED_CODES[dtype.itemsize]
            self.code = signed if either_sign or dtype.kind == "i" else signed.upper()
        # PTX has one type for a pointer and a size_t.
        self.takes_buffers = either_sign and dtype.itemsize == 8

    def convert(self, value: object) -> Any:
        value = unwrapped(value)
        if self.takes_buffers and not isinstance(value, INTEGERS):
            if value is not None:
                raise MisfitError(f"takes an integer or a Buffer, {pointer_advice(value)}")
            value = 0
        return struct.unpack(self.code, number_bytes(value, self.dtype, either_sign=self._either_sign))[0]


class Pointer(Parameter):
    code = "N"
    takes_buffers = True

    def __init__(self, text: str, cxx: CxxType | None, alignment: int) -> None:
        self.text, self._cxx, self._alignment = text, cxx, alignment

    def convert(self, value: object) -> int:
        value = 0 if value is None else unwrapped(value)
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise MisfitError(f"takes a Buffer, an address or None, {pointer_advice(value)}")
        return int.from_bytes(number_bytes(value, _ADDRESS), "little")

    def check_buffer(self, buffer: Buffer, state: ContextState) -> None:
        buffer._check_context(state)
        cxx, dtype = self._cxx, buffer.dtype
        if cxx and cxx.stars > 1 and dtype != _ADDRESS:
            raise MisfitError(
                f"takes a table of addresses (uint64), got {buffer._label} of flat data; see upload_tree"
            )
        # A `char*` is how C says "bytes".
        if cxx and cxx.scalar is not None and cxx.base != "char":
            if (found := buffer._leads_to()) and found != (cxx.stars, cxx.scalar):
                raise MisfitError(
                    f"takes {cxx.scalar}{'*' * cxx.stars}, got a tree of {found[1]}{'*' * found[0]}"
                )
            is_whole_vector = cxx.lanes and dtype.itemsize == cxx.base_bytes and _made_of(dtype, cxx.scalar)
            if cxx.stars == 1 and dtype != cxx.scalar and not is_whole_vector:
                raise MisfitError(
                    f"takes {cxx.scalar} data, got {buffer._label}; "
                    f"if its bytes are meant, pass buffer.view(np.{cxx.scalar})"
                )
        super().check_buffer(buffer, state)

    def _alignment_for(self, buffer: Buffer) -> int:
        return max(self._alignment, self._cxx.target_alignment if self._cxx else buffer.dtype.alignment)


class Opaque(Parameter):
    """A struct by value, or a parameter of which only the size is known."""

    def __init__(self, text: str, nbytes: int, *, may_be_pointer: bool) -> None:
        self.text, self.nbytes, self.code = text, nbytes, f"{nbytes}s"
        self.takes_buffers = may_be_pointer and nbytes == 8

    def convert(self, value: object) -> bytes:
        if self.takes_buffers:
            if value is None:
                return bytes(8)
            is_host_array = isinstance(value, np.ndarray) and value.shape and not value.dtype.names
            if is_host_array or isinstance(value, ctypes.Array):
                raise MisfitError(f"takes a Buffer or a typed value, {pointer_advice(value)}")
        data = plain_bytes(value)
        if data is None:
            data = self._as_array(value).tobytes()
        if len(data) != self.nbytes:
            raise MisfitError(f"takes {counted(self.nbytes, 'byte')}, got {kind_of(value)} of {len(data):,}")
        return data

    def _as_array(self, value: object) -> Any:
        return typed_array(value)


class Vector(Opaque):
    """A `float4` and its kin, by value."""

    def __init__(self, text: str, nbytes: int, lane: np.dtype[Any]) -> None:
        super().__init__(text, nbytes, may_be_pointer=False)
        self._lane = lane

    def _as_array(self, value: object) -> Any:
        dtype = getattr(value, "dtype", None)
        if isinstance(dtype, np.dtype) and dtype.kind in "Vc" and _made_of(dtype, self._lane):
            return typed_array(value)
        return array_of(value, self._lane)


def parameter_for(nbytes: int, declared: Declared | None, cxx: CxxType | None) -> Parameter:
    """The C++ type says the most, then the PTX declaration, then the size alone."""
    alignment = declared.target_alignment if declared else None
    if cxx and cxx.stars:
        return Pointer(cxx.text, cxx, alignment or 1)
    if cxx and cxx.scalar is not None:
        if cxx.lanes:
            return Vector(cxx.text, nbytes, cxx.scalar)
        return Number(cxx.text, cxx.scalar, either_sign=cxx.base == "char")

    if declared is None:
        return Opaque(cxx.text if cxx else counted(nbytes, "byte"), nbytes, may_be_pointer=True)
    text = cxx.text if cxx else declared.type + "".join(f"[{length}]" for length in declared.shape)
    if alignment and nbytes == 8:
        return Pointer(cxx.text if cxx else "ptr", None, alignment)
    if declared.type in PTX_NUMBERS and not declared.shape:
        dtype = PTX_NUMBERS[declared.type]
        return Number(text, dtype, either_sign=dtype.kind != "f")
    return Opaque(text, nbytes, may_be_pointer=not declared.shape)


def _made_of(dtype: np.dtype[Any], scalar: np.dtype[Any]) -> bool:
    if dtype.names:
        return all(_made_of(dtype[name].base, scalar) for name in dtype.names)
    return (np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype) == scalar
