"""How a number that is no address probably came about."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

import numpy as np

from rawcuda.spans import Span, nearest

_LOW = 1 << 32
_LARGEST_COUNT = 4096  # smaller numbers are too common to be taken for a part of an address
_POISON = 0xCDCD_CDCD_CDCD_CDCD


def mangled_addresses(number: int, live: Sequence[Span]) -> Iterator[str]:
    """What may have happened to a live address. A negative number is given as its 64 bits."""
    if number >> 32 == 0 or number >> 31 == (1 << 33) - 1:
        # Some of a large allocation ends in any 32 bits, so the one whose start is closest is the likeliest.
        cuts = [((number - span.start) % _LOW, span) for span in live if span.start >= _LOW]
        offset, span = min(cuts, key=lambda cut: cut[0], default=(0, None))
        if span and offset < max(span.nbytes, 1) and (number >= _LARGEST_COUNT or not offset):
            yield (
                f"It is the low 32 bits of {span.start + offset:#x}, which "
                f"{span.relation_to(span.start + offset)}: "
                "it went through a 32-bit int, as it does in a ctypes call without argtypes"
            )
    if number >= _LOW and int(np.float32(number)) == number:
        rounded = [span for span in live if np.float32(span.start) == number and span.start != number]
        if span := nearest(rounded, number):
            others = f" or of {len(rounded) - 1:,} more" if rounded[1:] else ""
            yield (
                f"It is what a float32 makes of the address of {span}{others}: "
                "keep an address in an int or a double"
            )
    [double] = struct.unpack("<d", number.to_bytes(8, "little"))
    if span := next((span for span in live if double.is_integer() and span.holds(int(double))), None):
        held = int(double)
        yield f"Its bits are a double that holds {held:#x}, which {span.relation_to(held)}: convert it"


def data_in(number: int) -> Iterator[str]:
    """What the bits are, if they read as something that a program would have."""
    data = number.to_bytes(8, "little")
    floats, [double], integers = (
        np.frombuffer(data, "<f4"),
        struct.unpack("<d", data),
        struct.unpack("<ii", data),
    )
    readings = []
    if number == _POISON:
        yield "It is what the CPU driver fills new memory with: this pointer was never set"
        return
    if all(32 <= byte < 127 for byte in data):
        readings.append(f"the text {data.decode()!r}")
    if all(map(_is_usual, floats.tolist())) and integers[0]:
        readings.append("the two float32 values {!s} and {!s}".format(*floats))
    elif _is_usual(double):
        readings.append(f"the float64 value {double!r}")
        if _is_usual(float(floats[1])) and not integers[0]:
            readings.append(f"the two float32 values 0.0 and {floats[1]!s}")
    if integers[1] and all(abs(integer) < 1 << 12 for integer in integers):
        readings.append("the two int32 values {} and {}".format(*integers))
    if readings:
        yield f"Its bits are {', or '.join(readings)}: data was probably copied in place of its address"


def _is_usual(value: float) -> bool:
    return value == 0 or 1e-12 < abs(value) < 1e12
