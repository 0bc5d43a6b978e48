"""The cases of the tensor cores.

A product runs in three warps. The first has small integers, whose sums are exact in any order. The second has
random values, and the third has a few infinities, NaNs and very small values among them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from tools.record.cases import expand_braces
from tools.record.kernels.case import Array, KernelCase, load_registers, noise, store_registers, vector

WARPS = 3
# These are the numbers of exponent bits and of fraction bits in each float type.
FLOATS = {"f16": (5, 10), "bf16": (8, 7), "tf32": (8, 23), "f32": (8, 23), "f64": (11, 52)}
FLOATS |= {"e4m3": (4, 3), "e5m2": (5, 2)}

_MMA = [
    "m8n8k4.{row|col}.{row|col}.{f16.f16.f16.f16|f32.f16.f16.f32}",
    "m8n8k4.row.col.f32.f16.f16.f16",
    "m16n8k{8|16}.row.col.{f16.f16.f16.f16|f32.f16.f16.f32|f32.bf16.bf16.f32}",
    "m16n8k{4|8}.row.col.f32.tf32.tf32.f32",
    "m16n8k32.row.col.f32.{e4m3|e5m2}.{e4m3|e5m2}.f32",
    "m16n8k16.row.col.f32.e4m3.e5m2.f32",
    "m16n8k{16|32}.row.col.f16.e5m2.e4m3.f16",
    "{m8n8k4|m16n8k4|m16n8k8|m16n8k16}.row.col.f64.f64.f64.f64",
    "{m8n8k4|m16n8k8}.row.col.{rz|rm|rp}.f64.f64.f64.f64",
    "{m8n8k16|m16n8k16|m16n8k32}.row.col.{s32.s8.s8|s32.u8.s8|satfinite.s32.s8.u8}.s32",
    "{m8n8k32|m16n8k32|m16n8k64}.row.col.{s32.s4.u4|satfinite.s32.u4.s4}.s32",
    "{m8n8k128|m16n8k128|m16n8k256}.row.col.s32.b1.b1.s32.{xor|and}.popc",
]
_SHAPES = "{m16n16k16|m8n32k16|m32n8k16}"
_WMMA = [
    f".sync.aligned.{{row.col|col.row}}.{_SHAPES}.{{f16.f16|f32.f32|f32.bf16.bf16.f32|s32.s8.s8.s32}}",
    ".sync.aligned.{row.row|col.col}.m16n16k16.{f16.f32|f32.f16}",
    f".sync.aligned.row.row.{_SHAPES}.s32.u8.u8.s32.satfinite",
    ".sync.aligned.{row.col|col.row}.m16n16k8.f32.tf32.tf32.f32",
    ".sync.aligned.{row.col.m8n8k4|col.row.m8n8k4.rz}.f64.f64.f64.f64",
    ".sync.aligned.row.col.m8n8k32.{s32.s4.s4.s32|s32.u4.u4.s32.satfinite}",
    ".{xor|and}.popc.sync.aligned.row.col.m8n8k128.s32.b1.b1.s32",
]
_FRAGMENTS = [
    f"{{a|b}}.sync.aligned.{{row|col}}.{_SHAPES}.{{f16|bf16|s8}}",
    f"c.sync.aligned.{{row|col}}.{_SHAPES}.{{f16|f32|s32}}",
    "{a|b}.sync.aligned.{row|col}.{m16n16k8.tf32|m8n8k4.f64}",
    "{a.sync.aligned.row|b.sync.aligned.col}.{m8n8k32.u4|m8n8k128.b1}",
    "c.sync.aligned.{row|col}.{m16n16k8.f32|m8n8k4.f64|m8n8k32.s32|m8n8k128.s32}",
]


def mma_cases() -> Iterator[KernelCase]:
    for pattern in _MMA:
        yield from map(product, expand_braces(f"mma.sync.aligned.{pattern}"))


def wmma_cases() -> Iterator[KernelCase]:
    for pattern in _WMMA:
        yield from map(product, expand_braces(f"wmma.mma{pattern}"))


def fragment_cases() -> Iterator[KernelCase]:
    """Yield the loads and stores of `wmma`. Each element is its own index, so the results show the layout."""
    for pattern in _FRAGMENTS:
        for form in expand_braces(pattern):
            kind = form.split(".")[-1]
            count, size = _register_count(f"wmma.{form}", form[0], kind), max(bits_of(kind) // 8, 1)
            names = [f"{'d' if kind == 'f64' else 'r'}{index}" for index in range(count)]
            # An index may not fit in one byte, so the second warp gets the rest of it.
            indices = np.array([np.arange(512), np.arange(512) >> 8]).astype(f"u{size}")
            start = f"shr.u32 r30, t, 5; mad.wide.u32 d30, r30, {512 * size}, in;"
            body = f"{start} wmma.load.{form} {vector(names)}, [d30]; {store_registers(names)}"
            fragments = np.zeros((64, count), "u8" if kind == "f64" else "u4")
            yield KernelCase(f"wmma.load.{form}", body, indices, fragments, 64)
            if form[0] == "c":
                name = f"wmma.store.d{form[1:]}"
                body = f"{load_registers(names)} {name} [out], {vector(names)};"
                yield KernelCase(name, body, indices, np.zeros_like(indices[0]))
    body = f"{load_registers(['r0'])} movmatrix.sync.aligned.m8n8.trans.b16 r1, r0; {store_registers(['r1'])}"
    yield KernelCase("movmatrix", body, np.arange(128, dtype="u2"), np.zeros(64, "u4"), 64)


def types_of(opcode: str) -> list[str]:
    """Return the types of D, A, B and C in a product."""
    types = re.findall(r"\.((?:[bsuf]|bf|tf)\d+|e\dm\d)\b", opcode)
    return types if len(types) == 4 else [types[0], "f16", "f16", types[1]]


def bits_of(kind: str) -> int:
    return 1 + sum(FLOATS[kind]) if kind in FLOATS else int(kind[1:])


def _register_count(opcode: str, matrix: str, kind: str) -> int:
    m, n, k = map(int, re.findall(r"\.m(\d+)n(\d+)k(\d+)", opcode)[0])
    if opcode.startswith("wmma") and kind == "f16" and matrix in "ab":
        return 8
    threads = 8 if (m, k) == (8, 4) and kind != "f64" else 32
    return {"a": m * k, "b": k * n}.get(matrix, m * n) * min(bits_of(kind), 32) // 32 // threads


def product(opcode: str, has_signs: bool = True) -> KernelCase:
    """Return the case of a product. Without signs, a result is the sum of the magnitudes of its terms."""
    kinds = types_of(opcode)
    letter, word = ("d", "u8") if kinds[0] == "f64" else ("r", "u4")
    names = (f"{letter}{index}" for index in range(32))
    counts = [_register_count(opcode, matrix, kind) for matrix, kind in zip("dabc", kinds, strict=True)]
    d, a, b, c = ([next(names) for _ in range(count)] for count in counts)
    operands = [
        _values(matrix, kind, 32 * count * int(word[1]), has_signs).view(word).reshape(-1, count)
        for matrix, kind, count in zip("abc", kinds[1:], counts[1:], strict=True)
    ]
    body = (
        f"{load_registers(a + b + c)} {opcode} {', '.join(map(vector, (d, a, b, c)))}; {store_registers(d)}"
    )
    return KernelCase(opcode, body, np.hstack(operands), np.zeros((32 * WARPS, len(d)), word), 32 * WARPS)


def _values(matrix: str, kind: str, size: int, has_signs: bool) -> Array:
    """Return `size` bytes of values for each warp."""
    if kind not in FLOATS:
        words = noise(matrix, WARPS * size // 4, "u4").reshape(WARPS, -1)
        if matrix == "c":  # The last warp's sums overflow.
            words[0] %= 100
            words[2] = 2**31 - 256 + words[2] % 512
        return words.ravel()
    exponent_bits, fraction_bits = FLOATS[kind]
    count, bias = 8 * size // bits_of(kind), 2 ** (exponent_bits - 1) - 1
    choice, fraction = noise(matrix, 2 * WARPS * count, "u8").reshape(2, WARPS, count)
    fraction >>= 64 - fraction_bits
    exponent = bias - 3 + (choice >> 8) % 7
    exponent[0], fraction[0] = bias + 1, fraction[0] >> fraction_bits - 1 << fraction_bits - 1
    rare = (choice[2] >> 16) % 128
    exponent[2] = np.where(rare < 2, 2 * bias + 1, np.where(rare < 32, 0, exponent[2]))
    fraction[2] = np.where(rare == 0, 0, np.where(rare == 1, 2**fraction_bits - 1, fraction[2]))
    bits = ((choice & int(has_signs)) << exponent_bits | exponent) << fraction_bits | fraction
    return bits.astype(f"u{bits_of(kind) // 8}").ravel()
