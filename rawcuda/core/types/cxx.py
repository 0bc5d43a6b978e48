"""Reads C++ parameter types, from a demangled name or from a user, and says which values they hold."""

from __future__ import annotations

import ctypes
import re
from typing import NamedTuple

from rawcuda.core.types.dtypes import DType, dtype_named
from rawcuda.errors import ArgumentError
from rawcuda.ptx.names import split_parameters

_LONG = 8 * ctypes.sizeof(ctypes.c_long)
_SCALARS = {
    "bool": "bool",
    "signed char": "int8",
    "unsigned char": "uint8",
    "char": "int8",
    "short": "int16",
    "unsigned short": "uint16",
    "int": "int32",
    "unsigned": "uint32",
    "long": f"int{_LONG}",
    "unsigned long": f"uint{_LONG}",
    "long long": "int64",
    "unsigned long long": "uint64",
    **{f"{u}int{bits}_t": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("size_t", "uintptr_t"), "uint64"),
    **dict.fromkeys(("cudaTextureObject_t", "cudaSurfaceObject_t", "CUtexObject", "CUsurfObject"), "uint64"),
    **dict.fromkeys(("ptrdiff_t", "intptr_t", "ssize_t"), "int64"),
    **dict.fromkeys(("__half", "half", "_Float16"), "float16"),
    "float": "float32",
    "double": "float64",
}
# These are CUDA's own vector types. A `half4` is some user's struct, whose layout is unknown.
_VECTOR = re.compile(
    r"(u?(char|short|int|long|longlong)|float|double)[1-4]|(u?long|u?longlong|double)4_(16|32)a|(__)?half2"
)
_FLOAT8 = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e8m0": "float8_e8m0fnu"}
# These types wrap a number's bits, and come from CUDA, PyTorch (c10), CUTLASS or Eigen. Each has the name of
# a dtype and a count of lanes.
_WRAPPERS = {
    **dict.fromkeys(
        (
            *("__nv_bfloat16", "nv_bfloat16", "__nv_bfloat16_raw", "__bf16", "bfloat16_t"),
            *("c10::BFloat16", "at::BFloat16", "cutlass::bfloat16_t", "Eigen::bfloat16"),
        ),
        ("bfloat16", 0),
    ),
    **dict.fromkeys(("__nv_bfloat162", "nv_bfloat162", "__nv_bfloat162_raw"), ("bfloat16", 2)),
    **dict.fromkeys(
        ("__half_raw", "c10::Half", "at::Half", "cutlass::half_t", "Eigen::half"), ("float16", 0)
    ),
    "__half2_raw": ("float16", 2),
    **{
        f"__nv_fp8{suffix}_{form}": (name, lanes)
        for form, name in _FLOAT8.items()
        for suffix, lanes in [("", 0), ("x2", 2), ("x4", 4)]
    },
    **{f"__nv_fp6_{form}": (f"float6_{form}fn", 0) for form in ("e2m3", "e3m2")},
    "__nv_fp4_e2m1": ("float4_e2m1fn", 0),
    **{
        f"c10::Float8_{form}": (f"float8_{form}", 0)
        for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    },
    **{f"cutlass::float_{form}_t": (_FLOAT8[form], 0) for form in ("e4m3", "e5m2")},
    **dict.fromkeys(("cuComplex", "cuFloatComplex"), ("complex64", 0)),
    "cuDoubleComplex": ("complex128", 0),
    "char8_t": ("uint8", 0),
    "char16_t": ("uint16", 0),
    "char32_t": ("uint32", 0),
}
_COMPLEX = re.compile(r"(?:\w+::)*complex ?< ?(float|double) ?>|(float|double) (?:_Complex|complex)\b")
_QUALIFIERS = {"const", "volatile", "restrict", "__restrict", "__restrict__", "__grid_constant__", "struct"}
_INTEGER_WORDS = {"signed", "unsigned", "char", "short", "int", "long", "__int128"}


class CxxType(NamedTuple):
    """A C++ type, reduced to what an argument can be checked against."""

    text: str
    base: str  # This is the type at the end of all the pointers, without qualifiers.
    stars: int
    scalar: DType | None  # This is the dtype of the base or of its lanes, if it is a number or a vector.
    lanes: int  # This is 0 unless the base is a vector.
    is_wrapper: bool = False  # The base is a class around a number's bits, such as `__nv_bfloat16`.

    @property
    def base_bytes(self) -> int | None:
        """The size of the base type, if it is known."""
        if self.scalar is None:
            return 16 if self.base.endswith("__int128") else None
        return self.scalar.itemsize * max(self.lanes, 1)

    @property
    def nbytes(self) -> int | None:
        """The size of a parameter of this type, if it is known."""
        return 8 if self.stars else self.base_bytes

    @property
    def target_alignment(self) -> int:
        """The alignment that a pointer of this type needs."""
        if self.stars > 1:
            return 8
        if self.scalar is not None and (self.lanes == 3 or self.scalar.kind == "c"):
            return self.scalar.alignment
        return min(self.base_bytes or 1, 32 if self.base.endswith("_32a") else 16)


def read_type(text: str) -> CxxType:
    """Read one type, with or without a name, such as `float const*` or `const float* x`."""
    text = " ".join(text.split())
    bare = _COMPLEX.sub(
        lambda match: "cuFloatComplex" if "float" in match.groups() else "cuDoubleComplex", text
    )
    while (shorter := re.sub(r"<[^<>]*>|\(anonymous namespace\)", "", bare)) != bare:
        bare = shorter
    # A type that is declared inside a function, as a lambda is, has that function's parameters in its name.
    bare = re.sub(
        r"^.*\)(?: const)?::('\w+'\(.*\)|\{lambda\(.*\)#\d+\}|\w+)|^decltype ?\(.*\)", "local", bare
    )
    if re.search(r"\)\s*\(", bare):
        return CxxType(text, "function", 1, None, 0)
    base, declarator = re.fullmatch(r"([^*&(\[]*)(.*)", bare).groups()  # type: ignore[union-attr]
    # `T x[]` is a pointer, but in `T (*x)[4]` the brackets belong to what it points to.
    stars = declarator.count("*") + ("&" in declarator) + ("[" in declarator and "(" not in declarator)
    words = [word for word in base.split() if word not in _QUALIFIERS]
    name = _integer_name([word for word in words if word in _INTEGER_WORDS]) or "".join(words[:1])
    name = name.removeprefix("cuda::").removeprefix("std::")

    scalar, lanes = _WRAPPERS.get(name, (_SCALARS.get(name), 0))
    if _VECTOR.fullmatch(name):
        sign, lane, count = re.findall(r"(u?)(\D+)(\d)", name)[0]
        scalar, lanes = sign + _SCALARS[lane.replace("longlong", "long long")], int(count)
    if "double" in words and "long" in words:
        scalar = None
    return CxxType(text, name, stars, dtype_named(scalar) if scalar else None, lanes, name in _WRAPPERS)


def read_parameter_list(text: str) -> list[CxxType]:
    """Read the inside of a C++ parameter list, with or without names."""
    if not isinstance(text, str):
        raise ArgumentError(f"types are stated in a str such as 'float* x, int n', not {type(text).__name__}")
    pieces = split_parameters(text)
    if pieces in ([""], ["void"]):
        return []
    types = [read_type(piece) for piece in pieces or ()]
    if not types or not all(cxx.base for cxx in types):
        raise ArgumentError(f"cannot read {text!r} as C++ parameters, such as 'float* x, int n'")
    return types


def _integer_name(words: list[str]) -> str:
    """Return one spelling for each integer type. For example, `long unsigned int` becomes `unsigned long`."""
    if not words:
        return ""
    size = " ".join(word for word in words if word in ("char", "short", "long", "__int128"))
    if "unsigned" in words:
        return f"unsigned {size}".strip()
    return "signed char" if size == "char" and "signed" in words else size or "int"
