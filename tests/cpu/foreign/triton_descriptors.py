"""A Triton kernel for sm_90, with tensor maps that it makes itself, a pipeline of copies and `mma.sync`."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def add_square(total, matrix, side):
    left = tl.make_tensor_descriptor(matrix, [side, side], [side, 1], [32, 32])
    right = tl.make_tensor_descriptor(matrix, [side, side], [side, 1], [32, 64])
    row, column, tile = 32 * tl.program_id(0), 64 * tl.program_id(1), tl.zeros((32, 64), tl.float32)
    for k in tl.range(0, side, 32, num_stages=3):
        tile = tl.dot(left.load([row, k]), right.load([k, column]), tile)
    tl.make_tensor_descriptor(total, [side, side], [side, 1], [32, 64]).atomic_add([row, column], tile)


def compiled():
    source = triton.compiler.ASTSource(add_square, {"total": "*fp32", "matrix": "*fp16", "side": "i32"})
    return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 4})
