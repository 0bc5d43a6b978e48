"""Launches a kernel that Triton compiled on PyTorch's tensors, and on PyTorch's stream. It needs a GPU."""

import torch
import triton
import triton.language as tl

import rawcuda

N, BLOCK = 100_000, 1024


@triton.jit  # type: ignore[untyped-decorator]
def softplus(x, y, n, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, tl.log(1 + tl.exp(tl.load(x + index, index < n))), index < n)


x = torch.randn(N, device="cuda")
y = torch.empty_like(x)
compiled = softplus.warmup(x, y, N, BLOCK, grid=(1,))  # This compiles, and launches nothing.
ptx = compiled.asm["ptx"]

with rawcuda.Context() as ctx:
    kernel = ctx.load(ptx.encode()).kernels["softplus"]
    # Triton adds pointers to scratch memory, of which this kernel needs none.
    scratch = [None] * (len(rawcuda.ptx.parse(ptx).kernels["softplus"].parameters) - 3)
    kernel.launch(
        *(x, y, N, *scratch),
        grid=triton.cdiv(N, BLOCK),
        block=kernel.best_block(),  # This is the size that its PTX requires.
        shared_bytes=compiled.metadata.shared,
        stream=torch.cuda.current_stream(),
    )
    torch.testing.assert_close(y, torch.nn.functional.softplus(x))
print(f"the Triton kernel's result matches PyTorch's, for all {N:,} values")
