"""Parses the kernel arguments, sizes and assignments on the command line of `rawcuda run`."""

from __future__ import annotations

import argparse
import contextlib
import re
from pathlib import Path
from typing import Any

import rawcuda
from rawcuda.cli import npy, options
from rawcuda.core.types.conversion import array_of
from rawcuda.core.types.dtypes import device_dtype
from rawcuda.core.types.numbers import error_prefix
from rawcuda.errors import ArgumentError

VALUE_HELP = """\
A VALUE is one of:
  3, 2.5, 0xff           a number, converted to the type that the kernel declares
  float32:2.5            a number of this type, for a cubin or a global whose type is unknown
  FILE.npy               a new buffer with a copy of this array; for --set, the array itself
  bfloat16:FILE.npy      the same, for a file with the bits of bfloat16 or of an 8-bit float
  value:FILE.npy         this array's bytes, passed by value, for a struct or a vector
  zeros:float32:1024x20  a new buffer of zeros
  keep:NAME              the memory of this kept entry, which the kernel may change
  null                   a null pointer"""


def parse_value(word: str, ctx: rawcuda.Context, *, on_device: bool) -> Any:
    """Return what a VALUE stands for. An array is copied to a new buffer only if `on_device` is true."""
    prefix, has_prefix, rest = word.partition(":")
    if word == "null":
        return None
    if has_prefix and prefix == "keep":
        return rawcuda.Keeper(ctx).get(rest)
    if has_prefix and prefix == "value":
        return npy.open_array(Path(rest))[0]
    if has_prefix and prefix == "zeros":
        buffer = _zeros(ctx, word)
        return buffer if on_device else buffer.download()
    if word.lower().endswith(".npy"):
        array, order = npy.open_array(Path(word))
        return _upload_in_c_order(ctx, array, order, word) if on_device else array
    if (number := _number(rest if has_prefix else word)) is None:
        raise ArgumentError(
            f"cannot read {word!r} as a number, a .npy file, zeros:DTYPE:SHAPE, keep:NAME or null"
        )
    with error_prefix(repr(word)):
        return array_of(number, device_dtype(prefix))[()] if has_prefix else number


def escape_negative_number(word: str) -> str:
    """Put a space before a number such as -1e-3, which argparse would otherwise take for an option."""
    is_plain = re.fullmatch(r"-[0-9]*\.?[0-9]+", word)  # argparse knows these, and they may be names too.
    return f" {word}" if word.startswith("-") and not is_plain and _number(word) is not None else word


def parse_dimensions(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,10}([x,][0-9]{1,10}){0,2}", text):
        raise argparse.ArgumentTypeError(f"expected one to three lengths, as in 256 or 16x16, got {text!r}")
    return tuple(map(int, re.split("[x,]", text)))


def parse_assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected a name, then =, then a value, got {text!r}")
    return name, value


def _zeros(ctx: rawcuda.Context, word: str) -> rawcuda.Buffer:
    dtype, _, shape = word.removeprefix("zeros:").partition(":")
    if not re.fullmatch(r"[0-9]{1,18}([x,][0-9]{1,18})*", shape):
        raise ArgumentError(f"{word!r} needs a dtype and a shape, as in zeros:float32:1024x20")
    return ctx.zeros([*map(int, re.split("[x,]", shape))], device_dtype(dtype))


def _upload_in_c_order(ctx: rawcuda.Context, array: Any, order: str, title: str) -> rawcuda.Buffer:
    """Upload a file's array, so that the kernel sees the same buffer whichever order NumPy saved it in."""
    if order != "C":
        return ctx.upload(array)
    buffer = ctx.alloc(array.shape, array.dtype)
    npy.upload(buffer, array, options.printable(title))
    return buffer


def _number(text: str) -> Any:
    """Return the int, float or complex number that the text spells, or None."""
    for parse in (int, lambda text: int(text, 0), float, complex):
        with contextlib.suppress(ValueError):
            return parse(text)
    return None
