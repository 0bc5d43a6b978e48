"""The values that `rawcuda run` reads from the command line."""

from __future__ import annotations

import argparse
import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

import rawcuda
from rawcuda.cli import npy
from rawcuda.core.values import array_of, blame, device_dtype
from rawcuda.errors import ArgumentError

FORMS = """\
A VALUE is one of:
  3, 2.5, 0xff           a number, converted to the type that the kernel declares
  float32:2.5            a number of a stated type, for a cubin or a global that has only a size
  FILE.npy               an array; as an argument or a target, a buffer with a copy of it
  value:FILE.npy         that array's bytes as the argument itself, for a struct or a vector
  zeros:float32:1024x20  a new buffer
  keep:NAME              a kept entry, itself
  null                   a null pointer"""


def value_of(word: str, ctx: rawcuda.Context, *, uploads: bool) -> Any:
    kind, has_kind, rest = word.partition(":")
    if word == "null":
        return None
    if has_kind and kind == "keep":
        return rawcuda.Keeper(ctx).get(rest)
    if has_kind and kind == "value":
        return npy.open_array(Path(rest))[0]
    if has_kind and kind == "zeros":
        dtype, _, shape = rest.partition(":")
        if not re.fullmatch(r"[0-9]{1,18}([x,][0-9]{1,18})*", shape):
            raise ArgumentError(f"{word!r} needs a dtype and a shape, as in zeros:float32:1024x20")
        buffer = ctx.alloc([*map(int, re.split("[x,]", shape))], _dtype(dtype))
        buffer.fill(np.zeros((), buffer.dtype))
        return buffer if uploads else buffer.download()
    if word.lower().endswith(".npy"):
        array, order = npy.open_array(Path(word))
        if not uploads:
            return array
        # A kernel indexes by its own rule, so the order that NumPy happened to save in must not show.
        return _uploaded(ctx, array, word) if order == "C" else ctx.upload(array)
    if (number := _number(rest if has_kind else word)) is None:
        raise ArgumentError(
            f"cannot read {word!r} as a number, a .npy file, zeros:DTYPE:SHAPE, keep:NAME or null"
        )
    with blame(repr(word)):
        return array_of(number, _dtype(kind))[()] if has_kind else number


def escape_negative_number(word: str) -> str:
    """Put a space before a number such as -1e-3, which argparse would otherwise take for an option."""
    is_plain = re.fullmatch(r"-[0-9]*\.?[0-9]+", word)  # argparse knows these, and they may be names too.
    return f" {word}" if word.startswith("-") and not is_plain and _number(word) is not None else word


def dimensions(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,10}([x,][0-9]{1,10}){0,2}", text):
        raise argparse.ArgumentTypeError(f"it takes one to three lengths, such as 256 or 16x16; got {text!r}")
    return tuple(map(int, re.split("[x,]", text)))


def assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"it takes two things with = between them; got {text!r}")
    return name, value


def _dtype(text: str) -> np.dtype[Any]:
    try:
        return device_dtype(text)
    except SyntaxError:  # NumPy reads a part of some names as Python.
        raise ArgumentError(f"{text!r} is not a dtype; use a NumPy name, such as float32") from None


def _uploaded(ctx: rawcuda.Context, array: Any, title: str) -> rawcuda.Buffer:
    buffer = ctx.alloc(array.shape, array.dtype)
    npy.upload(buffer, array, title)
    return buffer


def _number(text: str) -> Any:
    for parse in (int, lambda text: int(text, 0), float, complex):
        with contextlib.suppress(ValueError):
            return parse(text)
    return None
