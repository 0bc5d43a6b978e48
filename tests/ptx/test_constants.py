"""Constant expressions have the values that ptxas gives them."""

import random
import struct
import subprocess

import pytest

import rawcuda
from rawcuda import ptx
from tests.support import HEADER, needs_program, refused

ALL_ONES = 2**64 - 1


def values_of(expressions):
    text = f"{HEADER}.global .u64 x[] = {{{', '.join(expressions)}}};"
    return [value % 2**64 for value in ptx.parse(text).globals["x"].initializer]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("~0 >> 1", ALL_ONES >> 1),
        ("-1 >> 1", ALL_ONES),
        ("-1 < 1U", 0),
        ("-1 < 1", 1),
        ("-7 / 2U", (2**64 - 7) // 2),
        ("-2 % -1 < 0", 0),
        ("-8 >> 1U", 2**64 - 4),
        ("-(1U) >> 1", ALL_ONES >> 1),
        ("-(1U < 2U) >> 1", ALL_ONES),
        ("-9223372036854775808 >> 1", 2**62),
        ("(.s64)0xffffffffffffffff >> 1", ALL_ONES),
        ("( .u64 ) - 1 / 2", ALL_ONES >> 1),
        ("(1 ? -1 : 0U) >> 1", ALL_ONES),
        ("1 << 65", 2),
        ("1.5 < 2.0", 1),
    ],
)
def test_signed_and_unsigned_types(expression, value):
    assert values_of([expression]) == [value]


@pytest.mark.parametrize("expression", ["1.5 + 1", "!1.5", "(.s64)1.5", "(.u32)1", "1.5 ? 1 : 2", "2 * name"])
def test_a_type_error_is_refused(expression):
    with refused(rawcuda.ImageError, "cannot read the operands"):
        values_of([expression])


def random_expression(rng, depth):
    if not depth:
        return rng.choice(
            ["0", "1", "3", "63", "017", "0x7fffffffffffffff", str(2**63), str(ALL_ONES)]
        ) + rng.choice(["", "", "U"])
    a, b, c = (random_expression(rng, rng.randrange(depth)) for _ in range(3))
    binary = rng.choice("|| && | ^ & == != < <= > >= << >> + - *".split())  # noqa: SIM905
    unary = rng.choice(["-", "+", "~", "!", "(.s64)", "(.u64)"])
    # The divisor is neither 0 nor -1, since ptxas crashes if a quotient overflows.
    quotient = f"({a} {rng.choice('/%')} (({b}) & -2 | 4))"
    return rng.choice(
        [f"{a} {binary} {b}", f"({a} {binary} {b})", f"{unary} {a}", f"({a} ? {b} : {c})", quotient]
    )


@needs_program("ptxas")
def test_random_expressions_agree_with_ptxas(tmp_path):
    rng, marker = random.Random(0), 0x1122334455667788
    expressions = [random_expression(rng, 4) for _ in range(2000)]
    (tmp_path / "in.ptx").write_text(
        f"{HEADER}.visible .global .u64 x[] = {{{marker}, {', '.join(expressions)}}};"
    )
    subprocess.run(["ptxas", "-arch=sm_90", "in.ptx", "-o", "out"], cwd=tmp_path, check=True)
    after_marker = (tmp_path / "out").read_bytes().partition(struct.pack("<Q", marker))[2]
    theirs = struct.unpack_from(f"<{len(expressions)}Q", after_marker)
    pairs = zip(expressions, values_of(expressions), theirs, strict=True)
    assert [expression for expression, ours, expected in pairs if ours != expected] == []
