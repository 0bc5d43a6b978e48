"""More Triton kernels, which the tests compile where Triton is installed.

Each changes 64 ints for each block.
"""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def varied(x, WHICH: tl.constexpr):
    lanes = tl.arange(0, 64)
    places = x + tl.program_id(0) * 64 + lanes
    v = tl.load(places)
    if WHICH == 0:
        v = tl.cumsum(v, 0)
    elif WHICH == 1:
        v = tl.sort(v)
    elif WHICH == 2:
        v = v - tl.max(v, 0) + tl.argmin(v, 0)
    elif WHICH == 3:
        v = tl.reshape(tl.trans(tl.reshape(v, (8, 8))), (64,))
    elif WHICH == 4:
        v = tl.where(v % 3 == 0, v // 3, tl.abs(v) << 2)
    elif WHICH == 5:
        v = (v.to(tl.float16) * 0.25).to(tl.bfloat16).to(tl.int32)
    elif WHICH == 6:
        v = tl.randint(7, v).to(tl.int32)
    elif WHICH == 7:
        v = tl.sqrt_rn(tl.abs(v).to(tl.float32)).to(tl.int32) + tl.sum(v.to(tl.int64), 0).to(tl.int32)
    elif WHICH == 8:
        v = tl.histogram(v & 63, 64)
    else:
        for step in range(tl.program_id(0) + 2):
            v = v * 3 + step
    tl.store(places, v)


def compiled():
    """Each one's PTX, and its dynamic shared memory."""
    for which in range(10):
        source = triton.compiler.ASTSource(varied, {"x": "*i32", "WHICH": "constexpr"}, {"WHICH": which})
        kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 2})
        yield kernel.asm["ptx"].encode(), kernel.metadata.shared
