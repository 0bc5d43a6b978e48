"""Guesses how a number that is not a valid address came about."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from rawcuda.spans import BEYOND_ANY_MEMORY, Span, nearest

# It takes an address and a margin in bytes, and returns the live memory that comes that close.
FindNear: TypeAlias = Callable[[int, int], Iterable[Span]]

_TWO_TO_THE_32 = 1 << 32
# Smaller numbers are too common to be taken for the low bits of an address inside an allocation.
_MIN_TRUNCATED_ADDRESS = 4096
_CPU_DRIVER_FILL = 0xCDCD_CDCD_CDCD_CDCD


def of_mangled_address(number: int, live_near: FindNear) -> Iterator[str]:
    """Yield a sentence for each way in which a live address could have turned into `number`.

    A negative number must be given as its 64 bits.
    """
    if number >> 32 == 0 or number >> 31 == (1 << 33) - 1:
        # A large allocation has addresses with any low bits, so the one that starts closest is the likeliest.
        high_spans = (span for span in live_near(0, BEYOND_ANY_MEMORY) if span.start >= _TWO_TO_THE_32)
        offsets = (((number - span.start) % _TWO_TO_THE_32, span) for span in high_spans)
        offset, span = min(offsets, key=lambda pair: pair[0], default=(0, None))
        if span and offset < max(span.nbytes, 1) and (number >= _MIN_TRUNCATED_ADDRESS or not offset):
            yield (
                f"It is the low 32 bits of {span.start + offset:#x}, which "
                f"{span.relation_to(span.start + offset)}: "
                "it went through a 32-bit int, as it does in a ctypes call without argtypes"
            )
    if number >= _TWO_TO_THE_32 and int(np.float32(number)) == number:
        nearby = live_near(number, int(np.spacing(np.float32(number))))
        rounded = [span for span in nearby if np.float32(span.start) == number and span.start != number]
        if span := nearest(rounded, number):
            others = len({span.start for span in rounded}) - 1
            more = f" or of {others:,} more" if others else ""
            yield (
                f"It is what a float32 makes of the address of {span}{more}: "
                "keep an address in an int or a double"
            )
    [double] = struct.unpack("<d", number.to_bytes(8, "little"))
    if double.is_integer() and (span := nearest(live_near(held := int(double), 0), held)):
        yield f"Its bits are a double that holds {held:#x}, which {span.relation_to(held)}: convert it"


def of_data(number: int) -> Iterator[str]:
    """Yield a sentence if the number's bits look like text, or like numbers that a program would have."""
    if number == _CPU_DRIVER_FILL:
        yield "It is what the CPU driver fills new memory with: this pointer was never set"
        return
    data = number.to_bytes(8, "little")
    floats, [double], integers = (
        np.frombuffer(data, "<f4"),
        struct.unpack("<d", data),
        struct.unpack("<ii", data),
    )
    readings = []
    if all(32 <= byte < 127 for byte in data):
        readings.append(f"the text {data.decode()!r}")
    if all(map(_is_plausible, floats.tolist())) and integers[0]:
        readings.append("the two float32 values {!s} and {!s}".format(*floats))
    elif _is_plausible(double):
        readings.append(f"the float64 value {double!r}")
        if _is_plausible(float(floats[1])) and not integers[0]:
            readings.append(f"the two float32 values 0.0 and {floats[1]!s}")
    if integers[1] and all(abs(integer) < 1 << 12 for integer in integers):
        readings.append("the two int32 values {} and {}".format(*integers))
    if readings:
        yield f"Its bits are {', or '.join(readings)}: data was probably copied in place of its address"


def _is_plausible(value: float) -> bool:
    return value == 0 or 1e-12 < abs(value) < 1e12
