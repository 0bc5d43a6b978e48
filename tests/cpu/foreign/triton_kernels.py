"""The source of triton_*.ptx. Run it where Triton is installed, with the folder to write to."""

import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def gelu(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n).to(tl.float32)
    tl.store(y + i, (v * tl.sigmoid(1.702 * v)).to(tl.float16), mask=i < n)


@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + i, mask=i < n, other=-float("inf"))
    e = tl.exp(row - tl.max(row, axis=0))
    tl.store(y + tl.program_id(0) * n + i, e / tl.sum(e, axis=0), mask=i < n)


@triton.jit
def column_sums(x, y, n, BLOCK: tl.constexpr):
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, BLOCK)
    tile = tl.load(x + rows[:, None] * BLOCK + columns[None, :], mask=rows[:, None] < n, other=0.0)
    tl.atomic_add(y + columns, tl.sum(tile, axis=0))


for kernel, pointer, block in [(gelu, "*fp16", 1024), (softmax, "*fp32", 512), (column_sums, "*fp32", 32)]:
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3 if kernel is gelu else 2)}
    signature = {"x": pointer, "y": pointer, "n": "i32", "BLOCK": "constexpr"}
    compiled = triton.compile(
        ASTSource(kernel, signature, {"BLOCK": block}, aligned), GPUTarget("cuda", 90, 32)
    )
    text = compiled.asm["ptx"].replace(str(Path(__file__).resolve().parent), ".")
    text = text.replace(str(Path(triton.__file__).parents[1]), ".")
    Path(sys.argv[1], f"triton_{kernel.__name__}.ptx").write_text(text)
