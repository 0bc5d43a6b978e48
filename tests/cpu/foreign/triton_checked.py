"""Correct Triton kernels that use shared memory, masks, atomics and a lock. The checks must pass them all."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def masked_softmax(data, flags, fresh):
    columns = tl.arange(0, 512)
    row = tl.load(data + 300 * tl.program_id(0) + columns, columns < 300, -100).to(tl.float32)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(
        fresh + 300 * tl.program_id(0) + columns, (powers / tl.sum(powers, 0)).to(tl.int32), columns < 300
    )


@triton.jit
def masked_with_no_default(data, flags, fresh):
    places = 256 * tl.program_id(0) + tl.arange(0, 256)
    tl.store(fresh + places, tl.load(data + places, places < 700) + 1, places < 700)


@triton.jit
def transpose_and_sum(data, flags, fresh):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 64)[None, :]
    for step in range(3):
        start = 2048 * (3 * tl.program_id(0) + step)
        tile = tl.load(data + start + 64 * rows + columns)
        tl.store(fresh + start + 32 * columns + rows, tile + tl.sum(tile, 0)[None, :] + tl.cumsum(tile, 1))


@triton.jit
def pipelined_product(data, flags, fresh):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    total = tl.zeros((32, 32), tl.float32)
    floats = data.to(tl.pointer_type(tl.float32))
    for step in range(5):
        tile = floats + 1024 * step + 32 * rows + columns
        total += tl.dot(tl.load(tile), tl.load(tile + 8192), input_precision="ieee")
    tl.store(fresh + 1024 * tl.program_id(0) + 32 * rows + columns, total.to(tl.int32))


@triton.jit
def atomic_sums(data, flags, fresh):
    columns = tl.arange(0, 128)
    ticket = tl.atomic_add(flags, 1)
    tl.atomic_add(data + columns, columns)
    tl.store(fresh + 128 * ticket + columns, tl.histogram(columns % 7, 128))


@triton.jit
def sum_under_a_lock(data, flags, fresh):
    columns = tl.arange(0, 256)
    part = columns + tl.program_id(0)
    while tl.atomic_cas(flags, 0, 1) == 1:
        pass
    is_first = tl.load(flags + 1) == 0
    tl.debug_barrier()
    if is_first:
        tl.atomic_xchg(flags + 1, 1)
    else:
        part += tl.load(fresh + columns)
    tl.store(fresh + columns, part)
    tl.debug_barrier()
    tl.atomic_xchg(flags, 0)


@triton.jit
def in_place_with_few_elements(data, flags, fresh):
    places = 16 * tl.program_id(0) + tl.arange(0, 16)
    row = tl.load(data + places).to(tl.float32)
    tl.store(data + places, (100 * tl.sin(row) / tl.max(row, 0)).to(tl.int32))
    tl.store(flags + tl.program_id(0), tl.load(flags + tl.program_id(0)) + 1)


@triton.jit
def scalar_that_every_thread_needs(data, flags, fresh):
    count = tl.load(flags + tl.program_id(0))
    tl.debug_barrier()
    tl.store(flags + tl.program_id(0), count + 1)
    tl.store(fresh + 128 * tl.program_id(0) + tl.arange(0, 128), count)


@triton.jit
def scalar_that_decides_a_branch(data, flags, fresh):
    is_first = tl.load(flags + tl.program_id(0)) == 0
    tl.debug_barrier()
    if is_first:
        tl.store(flags + tl.program_id(0), 1)
        tl.store(fresh + 128 * tl.program_id(0) + tl.arange(0, 128), 0)


KERNELS = (
    masked_softmax,
    masked_with_no_default,
    transpose_and_sum,
    pipelined_product,
    atomic_sums,
    sum_under_a_lock,
    in_place_with_few_elements,
    scalar_that_every_thread_needs,
    scalar_that_decides_a_branch,
)


def compiled(function):
    """Return a kernel's PTX for blocks of 128 threads, and its dynamic shared memory."""
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}
    source = triton.compiler.ASTSource(function, dict.fromkeys(function.arg_names, "*i32"), attrs=aligned)
    kernel = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 4})
    return kernel.asm["ptx"].encode(), kernel.metadata.shared
