"""What each kernel parameter accepts, from whatever is known about its type."""

from __future__ import annotations

import ctypes
import enum
from typing import Any

import numpy as np

from rawcuda.core.interop.kernel_argument import ParameterSlot, Pointee
from rawcuda.core.types.conversion import array_of, is_untyped, not_a_pointer, plain_bytes, typed_array
from rawcuda.core.types.cxx import CxxType
from rawcuda.core.types.dtypes import PTX_NUMBERS, DType, alignment_of, dtype_name, is_floating, is_same_type
from rawcuda.core.types.numbers import (
    INTEGERS,
    ConversionError,
    integer_bytes,
    integer_range,
    number_bytes,
    unwrapped,
)
from rawcuda.ptx import Parameter as Declared
from rawcuda.text import counted, describe

_ADDRESS = np.dtype(np.uint64)
_INTEGER_TYPES = frozenset({int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])})
_REAL_TYPES = _INTEGER_TYPES | {float, np.float16, np.float32, np.float64}


class Encoding(enum.IntEnum):
    """How a launch stub stores a plain number. The accelerator has the same values."""

    NONE = 0  # The stub knows no plain form, and always calls `Parameter.convert`.
    INTEGER = 1
    FLOAT = 2


class Parameter(ParameterSlot):
    """One parameter of a kernel. `convert` and `check_pointee` are the rules for its arguments.

    The attributes describe the *plain* arguments, for which those rules come down to a type and a range. The
    launch stubs are derived from them, and call `convert` for everything else.
    """

    text: str
    takes_pointers = False  # It takes device arrays, and None as a null pointer.
    encoding = Encoding.NONE
    plain_types: frozenset[type] = frozenset()
    allowed = range(0)  # These are the values of a plain integer.

    def convert(self, value: object) -> bytes:
        """Return a host value as the parameter's bytes. Raises ConversionError if it does not fit."""
        raise NotImplementedError

    def refusal(self, value: object) -> ConversionError:
        try:
            self.convert(value)
        except ConversionError as error:
            return error
        return ConversionError(f"cannot take {describe(value)}")

    def check_pointee(self, pointee: Pointee) -> None:
        if not self.takes_pointers:
            return super().check_pointee(pointee)
        address, layout = pointee.region
        if address % (alignment := self.alignment_for(layout.dtype)):
            raise ConversionError(f"needs {alignment}-byte alignment, got {pointee.label} at {address:#x}")
        return None

    def alignment_for(self, dtype: DType) -> int:
        """Return the alignment that an array of this dtype must have."""
        return alignment_of(dtype)


class Integer(Parameter):
    """An integer or a `bool`. If its sign is unknown and it has 64 bits, it may also be a pointer."""

    encoding = Encoding.INTEGER
    plain_types = _INTEGER_TYPES | {bool}

    def __init__(self, text: str, dtype: DType, *, either_sign: bool = False) -> None:
        self.text, self.nbytes = text, dtype.itemsize
        signed = None if either_sign else dtype.kind == "i"
        self.allowed = range(2) if dtype.kind == "b" else integer_range(self.nbytes, signed=signed)
        self.takes_pointers = either_sign and self.nbytes == 8  # PTX has one type for a pointer and a size_t.

    def convert(self, value: object) -> bytes:
        value = unwrapped(value)
        if self.takes_pointers and not isinstance(value, INTEGERS):
            if value is not None:
                raise not_a_pointer("takes an integer or a Buffer", value)
            value = 0
        return integer_bytes(value, self.nbytes, self.allowed)


class Real(Parameter):
    """A `float`, a `double` or a `__half`."""

    def __init__(self, text: str, dtype: DType) -> None:
        self.text, self.nbytes, self._dtype = text, dtype.itemsize, dtype
        if self.nbytes >= 4:
            self.encoding, self.plain_types = Encoding.FLOAT, _REAL_TYPES

    def convert(self, value: object) -> bytes:
        return number_bytes(unwrapped(value), self._dtype)


class Pointer(Parameter):
    """A pointer. With a C++ type, the dtype of the array behind it is checked."""

    nbytes = 8
    takes_pointers = True
    encoding = Encoding.INTEGER
    plain_types = _INTEGER_TYPES
    allowed = integer_range(8, signed=False)

    def __init__(self, text: str, cxx: CxxType | None, alignment: int) -> None:
        self.text, self._cxx, self._alignment = text, cxx, alignment

    def convert(self, value: object) -> bytes:
        value = 0 if value is None else unwrapped(value)
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise not_a_pointer("takes a Buffer, an address or None", value)
        return integer_bytes(value, 8, self.allowed)

    def check_pointee(self, pointee: Pointee) -> None:
        cxx, dtype = self._cxx, pointee.region.layout.dtype
        if cxx and cxx.stars > 1 and dtype != _ADDRESS:
            raise ConversionError(
                f"takes a table of addresses (uint64), got {pointee.label} of flat data; see upload_tree"
            )
        if cxx and cxx.scalar is not None and cxx.base != "char":  # A `char*` is how C says "bytes".
            wanted = dtype_name(cxx.scalar)
            if (found := pointee.leads_to) and not (found[0] == cxx.stars and _is_element_of(found[1], cxx)):
                raise ConversionError(
                    f"takes {wanted}{'*' * cxx.stars}, got a tree of {dtype_name(found[1])}{'*' * found[0]}"
                )
            if cxx.stars == 1 and not _is_element_of(dtype, cxx):
                spelling = repr(wanted) if cxx.scalar.names else f"np.{wanted}"
                raise ConversionError(
                    f"takes {wanted} data, got {pointee.label}; if its bytes are meant, "
                    f"pass buffer.view({spelling})"
                )
        if cxx and cxx.stars == 1 and cxx.base.endswith("__int128") and is_floating(dtype):
            raise ConversionError(f"takes integers, got {pointee.label}")
        super().check_pointee(pointee)

    def alignment_for(self, dtype: DType) -> int:
        return max(self._alignment, self._cxx.target_alignment if self._cxx else alignment_of(dtype))


class Opaque(Parameter):
    """A struct by value, or a parameter of which only the size is known."""

    is_struct = True

    def __init__(self, text: str, nbytes: int, *, may_be_pointer: bool = False) -> None:
        self.text, self.nbytes = text, nbytes
        self.takes_pointers = may_be_pointer and nbytes == 8

    def convert(self, value: object) -> bytes:
        if self.takes_pointers:
            if value is None:
                return bytes(8)
            is_host_array = isinstance(value, np.ndarray) and value.shape and not value.dtype.names
            if is_host_array or isinstance(value, ctypes.Array):
                raise not_a_pointer("takes a Buffer or a typed value", value)
        if (data := plain_bytes(value)) is None:
            data = self._bytes_of(value)
        self.require_size(describe(value), len(data))
        return data

    def _bytes_of(self, value: object) -> bytes:
        return typed_array(value).tobytes()


class WideInteger(Opaque):
    """An `__int128` or an `unsigned __int128`."""

    def __init__(self, cxx: CxxType) -> None:
        super().__init__(cxx.text, 16)
        self._allowed = integer_range(16, signed=not cxx.base.startswith("unsigned"))

    def _bytes_of(self, value: Any) -> bytes:
        if isinstance(value, np.ndarray | np.void) and not is_floating(value.dtype):
            return super()._bytes_of(value)
        return integer_bytes(value, 16, self._allowed)


class Composite(Opaque):
    """A vector such as `float4`, or a class around a number such as `__nv_bfloat16`, by value."""

    def __init__(self, cxx: CxxType, scalar: DType, nbytes: int) -> None:
        super().__init__(cxx.text, nbytes)
        self._cxx, self._scalar = cxx, scalar

    def convert(self, value: object) -> bytes:
        is_number = isinstance(value, ctypes.c_float | ctypes.c_double) and not self._cxx.lanes
        return super().convert(unwrapped(value) if is_number else value)

    def _bytes_of(self, value: Any) -> bytes:
        dtype = None if is_untyped(value) else getattr(value, "dtype", None)
        is_whole = isinstance(dtype, np.dtype) and value.nbytes == self.nbytes
        if is_whole and _is_element_of(value.dtype, self._cxx):
            return super()._bytes_of(value)
        if self._scalar.kind == "c" and isinstance(value, list | tuple):
            return array_of(value, np.dtype(f"f{self.nbytes // 2}")).tobytes()
        return array_of(value, self._scalar).tobytes()


def parameter_for(nbytes: int, declared: Declared | None, cxx: CxxType | None) -> Parameter:
    """Return the parameter that checks the most.

    A C++ type says more than PTX does, and PTX more than a size.
    """
    alignment = declared.target_alignment if declared else None
    if cxx and cxx.stars:
        return Pointer(cxx.text, cxx, alignment or 1)
    if cxx and cxx.scalar is not None:
        if cxx.lanes or (cxx.is_wrapper and cxx.scalar.kind != "u"):
            return Composite(cxx, cxx.scalar, nbytes)
        return _number(cxx.text, cxx.scalar, either_sign=cxx.base == "char" or cxx.is_wrapper)
    if cxx and cxx.base.endswith("__int128"):
        return WideInteger(cxx)

    if declared is None:
        return Opaque(cxx.text if cxx else counted(nbytes, "byte"), nbytes, may_be_pointer=True)
    text = cxx.text if cxx else declared.type + "".join(f"[{length}]" for length in declared.shape)
    if alignment and nbytes == 8:
        return Pointer(cxx.text if cxx else "ptr", None, alignment)
    if declared.type in PTX_NUMBERS and not declared.shape:
        return _number(text, PTX_NUMBERS[declared.type], either_sign=True)
    return Opaque(text, nbytes, may_be_pointer=not declared.shape)


def _number(text: str, dtype: DType, *, either_sign: bool) -> Parameter:
    return Real(text, dtype) if dtype.kind == "f" else Integer(text, dtype, either_sign=either_sign)


def _is_element_of(dtype: DType, cxx: CxxType) -> bool:
    """Return whether an array of `dtype` holds values of a C++ type that is a number or a vector."""
    scalar = cxx.scalar
    assert scalar is not None
    if is_same_type(dtype, scalar):
        return True
    is_whole = dtype.itemsize == cxx.base_bytes
    if scalar.kind == "c":  # A complex array can also be given as its parts, one after another.
        scalar, is_whole = np.dtype(f"f{scalar.itemsize // 2}"), True
    if is_whole and (cxx.lanes or cxx.is_wrapper) and _is_made_of(dtype, scalar):
        return True
    # For a class around a number, integers of its size or plain bytes mean its bits.
    is_bits = (dtype.kind in "iu" or issubclass(dtype.type, np.void)) and not _holds_floats(dtype)
    return cxx.is_wrapper and is_bits and dtype.itemsize in (1, scalar.itemsize, cxx.base_bytes)


def _is_made_of(dtype: DType, scalar: DType) -> bool:
    if is_same_type(dtype, scalar):
        return True
    if dtype.names:
        return all(_is_made_of(dtype[name].base, scalar) for name in dtype.names)
    return dtype.kind == "c" and np.dtype(f"f{dtype.itemsize // 2}") == scalar


def _holds_floats(dtype: DType) -> bool:
    return is_floating(dtype) or any(_holds_floats(dtype[name].base) for name in dtype.names or ())
