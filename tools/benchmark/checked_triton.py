"""Triton kernels for debug.py to time with and without checks. Compiling them needs no GPU."""

# Triton reads the annotations of a kernel itself, and allows none but its own.
# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors

from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def softmax(out, x, width, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * width + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < width
    row = tl.load(x + offsets, inside, -float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + offsets, powers / tl.sum(powers), inside)


@triton.jit
def layer_norm(out, x, weight, bias, width, BLOCK: tl.constexpr):
    columns, start = tl.arange(0, BLOCK), tl.program_id(0) * width
    inside = columns < width
    row = tl.load(x + start + columns, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / width, 0.0)
    scaled = centred * tl.rsqrt(tl.sum(centred * centred) / width + 1e-5)
    result = scaled * tl.load(weight + columns, inside) + tl.load(bias + columns, inside)
    tl.store(out + start + columns, result, inside)


@triton.jit
def product(c, a, b, n, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inner, total = tl.arange(0, 32), tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, n, 32):
        left = tl.load(a + rows * n + start + inner[None, :])
        total = tl.dot(left, tl.load(b + (start + inner[:, None]) * n + columns), total)
    tl.store(c + rows * n + columns, total.to(tl.float16))


def compile_kernel(kernel: Any, element: str, block: int, capability: int, *, aligned: bool = True) -> Any:
    """Compile one of these kernels for arrays of `element`. `aligned` promises multiples of 16."""
    *pointers, size, _ = kernel.arg_names
    signature = {**dict.fromkeys(pointers, f"*{element}"), size: "i32", "BLOCK": "constexpr"}
    hints = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers) + 1) if aligned}
    return triton.compile(
        ASTSource(kernel, signature, {"BLOCK": block}, hints), GPUTarget("cuda", capability, 32)
    )
