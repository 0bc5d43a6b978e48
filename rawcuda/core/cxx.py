"""What a C++ parameter type, demangled or written by a user, says about its values."""

from __future__ import annotations

import ctypes
import re
from typing import Any, NamedTuple

import numpy as np

from rawcuda.errors import ArgumentError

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
    **dict.fromkeys(("ptrdiff_t", "intptr_t", "ssize_t"), "int64"),
    **dict.fromkeys(("__half", "half", "_Float16"), "float16"),
    "float": "float32",
    "double": "float64",
}
# Only CUDA's own. A `half4` is some user's struct, whose layout is unknown.
_VECTOR = re.compile(
    r"(u?(char|short|int|long|longlong)|float|double)[1-4]|(u?long|u?longlong|double)4_(16|32)a|(__)?half2"
)
_QUALIFIERS = {"const", "volatile", "restrict", "__restrict", "__restrict__", "__grid_constant__", "struct"}
_TYPE_WORDS = {"signed", "unsigned", "char", "short", "int", "long"}


class CxxType(NamedTuple):
    text: str
    base: str  # the type at the end of all its pointers, less qualifiers
    stars: int
    scalar: np.dtype[Any] | None  # the base's type, or that of its lanes
    lanes: int  # 0 if it is no vector

    @property
    def base_bytes(self) -> int | None:
        return None if self.scalar is None else self.scalar.itemsize * max(self.lanes, 1)

    @property
    def nbytes(self) -> int | None:
        return 8 if self.stars else self.base_bytes

    @property
    def target_alignment(self) -> int:
        if self.stars > 1:
            return 8
        if self.scalar is None:
            return 1
        most = 32 if self.base.endswith("_32a") else 16
        return self.scalar.itemsize if self.lanes == 3 else min(self.base_bytes or 1, most)


def read_type(text: str) -> CxxType:
    """Read `float const*`, or `const float* x`."""
    text = " ".join(text.split())
    bare = text
    while (shorter := re.sub(r"<[^<>]*>|\(anonymous namespace\)", "", bare)) != bare:
        bare = shorter
    if re.search(r"\)\s*\(", bare):
        return CxxType(text, "function", 1, None, 0)
    base, declarator = re.fullmatch(r"([^*&(\[]*)(.*)", bare).groups()  # type: ignore[union-attr]
    # `T x[]` is a pointer, but in `T (*x)[4]` the brackets belong to what it points to.
    stars = declarator.count("*") + ("&" in declarator) + ("[" in declarator and "(" not in declarator)
    words = [word for word in base.split() if word not in _QUALIFIERS]
    name = _scalar_name([word for word in words if word in _TYPE_WORDS]) or "".join(words[:1])
    name = name.removeprefix("std::")

    lanes = 0
    scalar = _SCALARS.get(name)
    if _VECTOR.fullmatch(name):
        sign, lane, count = re.findall(r"(u?)(\D+)(\d)", name)[0]
        scalar, lanes = sign + _SCALARS[lane.replace("longlong", "long long")], int(count)
    if "double" in words and "long" in words:
        scalar = None
    return CxxType(text, name, stars, np.dtype(scalar) if scalar in np.sctypeDict else None, lanes)


def read_parameter_list(text: str) -> list[CxxType]:
    """Read the inside of a C++ parameter list, with or without names."""
    if not isinstance(text, str):
        raise ArgumentError(f"types are stated in a str such as 'float* x, int n', not {type(text).__name__}")
    pieces, depth, start = [], 0, 0
    for mark in re.finditer(r"[<(\[\])>,]|$", text):
        depth += (mark[0] in ("<", "(", "[")) - (mark[0] in (">", ")", "]"))
        if mark[0] in (",", "") and not depth:
            pieces.append(text[start : mark.start()].strip())
            start = mark.end()
    if pieces in ([""], ["void"]):
        return []
    types = [read_type(piece) for piece in pieces]
    if depth or not all(cxx.base for cxx in types):
        raise ArgumentError(f"cannot read {text!r} as C++ parameters, such as 'float* x, int n'")
    return types


def _scalar_name(words: list[str]) -> str:
    """One spelling for each integer type: `long unsigned int` is `unsigned long`."""
    if not words:
        return ""
    size = " ".join(word for word in words if word in ("char", "short", "long"))
    if "unsigned" in words:
        return f"unsigned {size}".strip()
    return "signed char" if size == "char" and "signed" in words else size or "int"
