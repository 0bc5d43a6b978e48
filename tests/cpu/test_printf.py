"""A kernel's printf against the C library. `test_record.py` compares it with a GPU."""

import ctypes
import random
import struct

from tests.support import only_linux
from tools.record.printing import Case, parse_output, run

C_TYPES = {"i": ctypes.c_int, "q": ctypes.c_longlong, "d": ctypes.c_double, "s": str.encode}


def random_conversion(rng):
    """Return a conversion that the C standard defines, and the types and values of its arguments."""
    letter = rng.choice("diuoxXfeEgGaAcs")
    allowed = "-" if letter in "cs" else "-+ 0" + "#" * (letter not in "diu")
    flags = "".join(rng.sample(allowed, rng.randint(0, len(allowed))))
    width = rng.choice(["", "1", "9", "150", "*"])
    precision = "" if letter == "c" else rng.choice(["", ".0", ".3", ".17"])
    arguments = [("i", rng.randint(-12, 12))] * (width == "*")
    size = rng.choice(["", "h", "l", "ll"]) if letter in "diuoxX" else ""
    if letter in "cs":
        arguments.append(
            ("i", rng.randrange(32, 127)) if letter == "c" else ("s", "%d words"[: rng.randrange(9)])
        )
    elif letter in "diuoxX":
        kind, bits = ("q", 64) if "l" in size else ("i", 32)
        arguments.append((kind, rng.choice([0, 1, -1, rng.getrandbits(bits) - 2 ** (bits - 1)])))
    else:
        special = rng.choice([0.0, -0.0, 0.5, 2.5, 999999.5, float("inf"), float("nan")])
        arguments.append(
            ("d", rng.choice([special, rng.uniform(-9, 9), *struct.unpack("d", rng.randbytes(8))]))
        )
    return f"%{flags}{width}{precision}{size}{letter}", arguments


def random_case(rng):
    conversions = [random_conversion(rng) for _ in range(6)]
    types, values = zip(*(argument for _, arguments in conversions for argument in arguments), strict=True)
    return Case("|".join(text for text, _ in conversions), "".join(types), values)


def in_c(case):
    output = ctypes.create_string_buffer(4096)
    arguments = [C_TYPES[kind](value) for kind, value in zip(case.types, case.arguments, strict=True)]
    ctypes.CDLL(None).snprintf(output, ctypes.c_size_t(len(output)), case.template.encode(), *arguments)
    return output.value.decode()


@only_linux
def test_random_formats_agree_with_the_c_library(cpu, capsys):
    rng = random.Random(0)
    cases = [random_case(rng) for _ in range(300)]
    run(cpu, cases)
    assert [text for text, _ in parse_output(capsys.readouterr().out)] == [in_c(case) for case in cases]


def test_formats_that_python_treats_differently(cpu, capsys):
    run(cpu, [Case("%08.3d|%.0d|%+u|%#08o|%.3a", "iiiid", (5, 0, 7, 8, 1.0))])
    assert parse_output(capsys.readouterr().out) == [("     005||7|00000010|0x1.000p+0", 5)]
