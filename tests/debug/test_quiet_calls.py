"""In a correct program no driver call fails, since compute-sanitizer would report each as an error."""

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.core.transfer.staged_copy import MIN_STAGED_BYTES
from tests.debug.support import PassThrough
from tests.stress.workout import workout
from tests.support import load, needs_package, once


class FailureLog(PassThrough):
    """A driver that lists the calls that fail. A query that finds work unfinished has not failed."""

    def __init__(self, driver):
        super().__init__(driver)
        self.failures = []

    def resolve(self, symbol, version, argtypes):
        def call(*arguments):
            if (status := real(*arguments)) not in (raw.CUDA_SUCCESS, raw.CUDA_ERROR_NOT_READY):
                self.failures.append((symbol, status))
            return status

        return (real := super().resolve(symbol, version, argtypes)) and call


def large_copies(ctx):
    array = np.arange(MIN_STAGED_BYTES // 4, dtype=np.int32)
    buffer = ctx.upload(array)
    buffer.write_async(array)
    np.testing.assert_array_equal(buffer.download(), array)


def lookups(ctx):
    x = ctx.alloc(4, np.int32)
    assert ctx.borrow(x.address, 2, np.int32).nbytes == 8
    assert [rawcuda.explain(value, ctx).kind for value in (x.address, 1 << 44)] == ["buffer", "unknown"]
    assert list(load(ctx, "symbols").globals)


def compiled_kernels(ctx):
    x = ctx.upload(np.zeros(2, np.int32))
    module = ctx.compile(
        '__global__ void a(int* x) { x[0] = 1; } extern "C" __global__ void b(int* x) { x[1] = 2; }'
    )
    for name in "ab":
        once(module.kernels[name], x)
    assert x.download().tolist() == [1, 2]


@pytest.mark.parametrize(
    "program",
    [workout, large_copies, lookups, pytest.param(compiled_kernels, marks=needs_package("cuda-bindings"))],
)
def test_no_call_fails(cu, program):
    driver = FailureLog(cu.driver)
    with rawcuda.Context(driver=driver) as ctx:
        program(ctx)
    assert driver.failures == []


@pytest.mark.parametrize("program", [workout, large_copies])
def test_a_correct_program_gets_no_report(cu, program):
    with rawcuda.Context(driver=rawcuda.debug.Debugger(cu.driver, all=True)) as ctx:
        program(ctx)
