"""The source of numba_*.ptx. Run it where Numba's CUDA target is installed, with the folder to write to."""

import math
import sys
from pathlib import Path

from numba import cuda, float64, int64


def norm(x, total):
    partial = cuda.shared.array(64, float64)
    thread, value = cuda.threadIdx.x, 0.0
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        value += math.hypot(math.sin(x[i]), x[i] % 0.75)
    partial[thread] = value
    cuda.syncthreads()
    if thread == 0:
        for other in range(1, 64):
            value += partial[other]
        cuda.atomic.add(total, 0, value)


def collatz(start, steps):
    i = cuda.grid(1)
    if i < start.size:
        n, steps[i] = start[i], 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps[i] += 1


for kernel, element in [(norm, float64), (collatz, int64)]:
    text, _ = cuda.compile_ptx(kernel, (element[::1], element[::1]), cc=(7, 5))
    Path(sys.argv[1], f"numba_{kernel.__name__}.ptx").write_text(text)
