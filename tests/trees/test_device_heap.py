"""Memory that a kernel got from `malloc`."""

import ctypes

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from tests.support import load, once, refused

ARRAY = np.arange(100_001, dtype=np.int32).reshape(11, -1)


@pytest.fixture
def address(ctx):
    holder, stream = ctx.alloc((), np.uint64), ctx.create_stream(non_blocking=True)
    once(load(ctx, "structures").kernels["allocate"], holder, ARRAY.nbytes, stream=stream)
    return int(holder.download())


def test_an_array_is_written_and_read_back(ctx, address):
    ctx.write_heap(address, ARRAY.T)
    assert np.array_equal(ctx.read_heap(address, ARRAY.T.shape, np.int32), ARRAY.T)
    assert ctx.read_heap(address + 4, (), np.int32) == ARRAY[1, 0]
    ctx.write_heap(address, np.int32([]))
    assert ctx.read_heap(address, 0, np.int32).shape == (0,)


def test_bad_arguments_write_nothing(ctx, address):
    ctx.write_heap(address, np.int32([7]))
    with refused(rawcuda.AddressError, "the address is null; malloc gives that when"):
        ctx.read_heap(0, 1, np.int8)
    with refused(rawcuda.ArgumentError, "write_heap would lose a masked array's mask"):
        ctx.write_heap(address, np.ma.array(np.int32([1]), mask=True))
    with refused(rawcuda.ArgumentError, "write_heap cannot tell which C type a list stands for"):
        ctx.write_heap(address, [1])
    assert ctx.read_heap(address, (), np.int32) == 7


def test_a_copy_comes_after_our_work_on_other_streams(ctx, address, latch):
    store, stream = latch.kernels["store"], ctx.create_stream(non_blocking=True)
    ctx.write_heap(address, np.int32([1]))
    once(store, address, 2, stream=stream)
    assert ctx.read_heap(address, (), np.int32) == 2
    once(store, address, 3, stream=stream)
    ctx.write_heap(address, np.int32([4]))
    assert ctx.read_heap(address, (), np.int32) == 4


def test_a_copy_does_not_wait_for_another_librarys_stream(ctx, cu, address, latch):
    ctx.write_heap(address, ARRAY)  # Loading the copy kernel may wait for everything.
    with ctx.activate():
        cu.cuStreamCreate(stream := raw.CUstream(), raw.CU_STREAM_NON_BLOCKING)
        gate = latch.shut()
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(gate))
        cu.cuLaunchKernel(latch.kernels["latch"].handle, 1, 1, 1, 1, 1, 1, 0, stream, arguments, None)
        ctx.write_heap(address, ARRAY + 1)
        assert np.array_equal(ctx.read_heap(address, ARRAY.shape, np.int32), ARRAY + 1)
        assert cu.unchecked.cuStreamQuery(stream) == raw.CUDA_ERROR_NOT_READY
        latch.open()
        cu.cuStreamDestroy(stream)


def test_a_copy_is_refused_in_a_capture_without_spoiling_it(ctx, address):
    counter = ctx.upload(np.int32([0]))
    with ctx.capture() as graph:
        with refused(rawcuda.CudaError, "capture"):
            ctx.read_heap(address, 1, np.int32)
        counter.fill(5)
    graph.launch()
    assert counter.download() == [5]
