"""Tests the parts of the CPU driver's C API that differ from a GPU's, and its declared capabilities."""

import ctypes
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.cpu import CpuDriver
from rawcuda.cpu.calls import IMPLEMENTED
from rawcuda.raw.capabilities import CAPABILITIES_SYMBOL
from tests.raw.test_declarations import DECLARATIONS
from tests.support import HEADER, ROOT, has_gpu, in_child, load, once, refused
from tools.record import statuses


@pytest.fixture
def api(cpu, machine):
    with cpu.activate():
        yield raw.load(machine)


@pytest.fixture
def pinned(api):
    api.cuMemAllocHost(address := ctypes.c_void_p(), 8)
    array = np.ctypeslib.as_array((ctypes.c_int * 2).from_address(address.value))
    array[:] = 0
    return array


def test_the_number_of_devices(monkeypatch):
    monkeypatch.setenv("RAWCUDA_CPU_DEVICES", "3")
    devices = rawcuda.devices(driver=CpuDriver())
    assert len({device.uuid for device in devices}) == 3
    monkeypatch.setenv("RAWCUDA_CPU_DEVICES", "many")
    with refused(rawcuda.ArgumentError, "RAWCUDA_CPU_DEVICES takes 1 to 64, got many"):
        CpuDriver()


def test_memory_runs_out_where_it_is_told_to():
    with rawcuda.Context(driver=CpuDriver(memory_bytes=1000)) as small:
        held = small.alloc(600, np.uint8)
        with refused(MemoryError, "600 bytes asked, 400 of 1,000 free, 600 held"):
            small.alloc(600, np.uint8)
        held.close()
        assert small.free_bytes() == 1000


def test_the_library_never_falls_back_unasked(monkeypatch):
    if has_gpu():
        pytest.skip("there is a GPU")
    monkeypatch.delenv("RAWCUDA_DRIVER", raising=False)
    with refused(rawcuda.Error, "With no GPU, use the CPU driver: driver='cpu', or RAWCUDA_DRIVER=cpu"):
        rawcuda.Context()


def test_auto_takes_the_cpu_when_no_gpu_is_visible():
    assert (
        in_child("print(rawcuda.Device().name)", RAWCUDA_DRIVER="auto", CUDA_VISIBLE_DEVICES="")
        == "CPU device 0\n"
    )


def test_anything_else_is_not_supported_by_name(api):
    with refused(
        rawcuda.CudaError, "CUDA_ERROR_NOT_SUPPORTED: the CPU driver does not implement cuTexRefDestroy"
    ):
        api.cuTexRefDestroy(None)


def test_the_manual_lists_what_is_implemented():
    assert set(IMPLEMENTED) <= set(DECLARATIONS)
    page = (ROOT / "docs" / "cpu-driver.md").read_text()
    assert [
        name for name in IMPLEMENTED if f"`{name.partition('_v')[0].removesuffix('Async')}`" not in page
    ] == []


def test_work_waits_until_something_waits_for_it(cpu, api, pinned):
    first, second = cpu.create_stream(), cpu.create_stream()
    store = load(cpu, "timing").kernels["store"]
    once(store, pinned.ctypes.data, 1, stream=first)
    once(store, pinned.ctypes.data + 4, 2, stream=second)
    assert not first.is_done()
    assert pinned.tolist() == [0, 0]
    second.synchronize()
    assert pinned.tolist() == [0, 2]
    api.cuStreamSynchronize(None)
    assert pinned.tolist() == [1, 2]


def test_a_missing_wait_between_streams_shows(cpu):
    producer, consumer = cpu.create_stream(), cpu.create_stream()
    middle, out = cpu.upload(np.int32(0)), cpu.upload(np.int32(0))
    middle.fill(1, stream=producer)
    out.copy_from(middle, stream=consumer)
    consumer.synchronize()
    assert out.download() == 0


def test_an_async_copy_reads_pinned_memory_late_and_pageable_at_once(cpu, api, pinned):
    pageable, out = np.zeros(1, np.int32), cpu.alloc(2, np.int32)
    api.cuMemcpyHtoDAsync(out.address, pinned.ctypes.data, 4, cpu.stream.handle)
    api.cuMemcpyHtoDAsync(out.address + 4, pageable.ctypes.data, 4, cpu.stream.handle)
    pinned[0] = pageable[0] = 5
    assert out.download().tolist() == [5, 0]


def test_a_free_does_not_wait(cpu, api):
    api.cuMemAlloc(address := raw.CUdeviceptr(), 4)
    api.cuMemsetD32Async(address, 0, 1, None)
    api.cuMemFree(address)
    with refused(rawcuda.CudaError, "memory was freed before a queued copy or fill used it"):
        api.cuCtxSynchronize()


def test_a_full_queue_makes_the_caller_wait(cpu, api, pinned):
    for value in range(1, 1100):
        api.cuMemsetD32Async(pinned.ctypes.data, value, 1, None)
    assert 0 < pinned[0] < 1099


def test_a_misaligned_registered_array_is_reached_exactly(ctx, cu):
    array = np.zeros(4096, np.int32)[1:4]
    with ctx.activate():
        cu.cuMemHostRegister(array.ctypes.data, array.nbytes, raw.CU_MEMHOSTREGISTER_DEVICEMAP)
        cu.cuMemHostGetDevicePointer(address := raw.CUdeviceptr(), array.ctypes.data, 0)
        once(load(ctx, "timing").kernels["store"], address.value + 8, 6)
        ctx.synchronize()
        cu.cuMemHostUnregister(array.ctypes.data)
    assert array.tolist() == [0, 0, 6]


def test_arguments_in_one_buffer(ctx, cu):
    out, store = ctx.alloc(1, np.int32), load(ctx, "timing").kernels["store"]
    block, size = np.array((out.address, 8), "u8,i4"), ctypes.c_size_t(12)
    extra = (ctypes.c_void_p * 5)(1, block.ctypes.data, 2, ctypes.addressof(size), 0)
    cu.cuLaunchKernel(store.handle, 1, 1, 1, 1, 1, 1, 0, ctx.stream.handle, None, extra)
    assert out.download() == 8


def test_ctrl_c_stops_a_kernel_that_never_ends():
    in_child(
        """
        import _thread, threading
        with rawcuda.Context() as ctx, ctx.activate():
            gate, kernels = ctx.upload(np.int32([0])), load(ctx, "timing").kernels
            once(kernels["latch"], gate)
            threading.Timer(0.1, _thread.interrupt_main).start()
            with pytest.raises(KeyboardInterrupt):
                raw.load().cuCtxSynchronize()
            once(kernels["store"], gate, 3)
            assert gate.download() == 3
        """,
        RAWCUDA_DRIVER="cpu",
    )


def test_a_vast_grid_is_not_laid_out_in_memory(cpu):
    nothing = cpu.load(f"{HEADER}.entry nothing() {{ ret; }}".encode()).kernels["nothing"]
    tracemalloc.start()
    try:
        nothing.launch(grid=(2**31 - 1, 65535, 65535), block=1024)
        with pytest.raises(rawcuda.WaitTimeoutError):
            cpu.synchronize(timeout=0.1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        raw.load(cpu._resource.state.cu.driver).cuDevicePrimaryCtxReset(0)
    assert peak < 16 << 20


def test_freed_heap_blocks_are_used_again(cpu):
    cpu.limits["malloc_heap_size"] = 64 * 3 * 16
    lists, x = load(cpu, "programs").kernels["lists"], cpu.alloc(64, np.int32)
    for _ in range(3):
        x.fill(3)
        lists.launch(x, grid=1, block=64)
        assert set(x.download()) == {12}


@pytest.fixture
def capabilities(machine):
    machine.resolve(CAPABILITIES_SYMBOL, 0, None)(answers := [])
    return answers[0]


@pytest.fixture(params=["own stream", "default stream"])
def block(request, machine, capabilities):
    """Allocate 64 bytes from a driver's pool. This uses only the raw API, so that kernels may fault."""
    cu = raw.load(machine)
    cu.cuInit(0)
    cu.cuCtxCreate_v3020(context := raw.CUcontext(), 0, 0)
    cu.cuModuleLoadData(module := raw.CUmodule(), statuses.MODULE)
    cu.cuModuleGetFunction(kernel := raw.CUfunction(), module, b"store")
    stream, location = raw.CUstream(), raw.CUmemLocation(raw.CU_MEM_LOCATION_TYPE_DEVICE, 0)
    if request.param == "own stream":
        cu.cuStreamCreate(stream, raw.CU_STREAM_NON_BLOCKING)
    properties = raw.CUmemPoolProps(raw.CU_MEM_ALLOCATION_TYPE_PINNED, location=location)
    cu.cuMemPoolCreate(pool := raw.CUmemoryPool(), properties)
    cu.cuMemAllocFromPoolAsync(address := raw.CUdeviceptr(), 64, pool, stream)

    def resize(nbytes):
        cu.cuCtxSetCurrent(None)
        capabilities.set_usable_bytes(address.value, nbytes, stream.value or 0)
        cu.cuCtxSetCurrent(context)

    def store_at(offset):
        to = ctypes.c_void_p(address.value + offset)
        cu.cuLaunchKernel(
            kernel, 1, 1, 1, 1, 1, 1, 0, stream, (ctypes.c_void_p * 1)(ctypes.addressof(to)), None
        )

    return SimpleNamespace(
        cu=cu, pool=pool, stream=stream, address=address.value, resize=resize, store_at=store_at
    )


def test_a_block_of_an_idle_stream_shrinks_at_once(block):
    block.resize(16)
    assert block.cu.unchecked.cuStreamQuery(block.stream) == raw.CUDA_SUCCESS
    block.store_at(16)
    with refused(rawcuda.CudaError, "0 bytes past the end of an allocation (16 bytes"):
        block.cu.cuCtxSynchronize()


def test_a_block_shrinks_after_the_kernels_that_are_queued(block):
    block.store_at(60)
    block.resize(16)
    with refused(rawcuda.CudaError, "runs 1 byte over the end of an allocation (16 bytes"):
        block.cu.cuMemsetD8Async(block.address, 0, 17, block.stream)
    block.store_at(20)
    with refused(rawcuda.CudaError, "is 4 bytes past the end of an allocation (16 bytes"):
        block.cu.cuCtxSynchronize()


@pytest.mark.parametrize("last_size", [8, 32, 64])
def test_a_later_size_supersedes_a_pending_shrink(block, last_size):
    for size in (64, 16, 48, last_size):
        block.resize(size)
        block.store_at(size - 4)
    block.cu.cuCtxSynchronize()
    block.store_at(last_size)
    with refused(rawcuda.CudaError, f"0 bytes past the end of an allocation ({last_size} bytes"):
        block.cu.cuCtxSynchronize()


@pytest.mark.parametrize("usable", [0, 16])
def test_a_block_is_counted_and_freed_at_its_full_size(block, usable):
    def bytes_in_use():
        free, total, reserved, used = (ctypes.c_size_t() for _ in range(4))
        block.cu.cuMemGetInfo(free, total)
        block.cu.cuMemPoolGetAttribute(
            block.pool, raw.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, ctypes.byref(reserved)
        )
        block.cu.cuMemPoolGetAttribute(block.pool, raw.CU_MEMPOOL_ATTR_USED_MEM_CURRENT, ctypes.byref(used))
        return {total.value - free.value, reserved.value, used.value}

    block.resize(usable)
    assert bytes_in_use() == {64}
    block.cu.cuMemFreeAsync(block.address, block.stream)
    block.cu.cuCtxSynchronize()
    assert bytes_in_use() == {0}


def test_waiting_for_all_streams_leaves_a_capture_alone(api, pinned, capabilities):
    api.cuStreamCreate(captured := raw.CUstream(), 0)
    api.cuStreamCreate(destroyed := raw.CUstream(), raw.CU_STREAM_NON_BLOCKING)
    api.cuMemsetD32Async(pinned.ctypes.data, 1, 1, destroyed)
    api.cuStreamDestroy(destroyed)
    api.cuMemsetD32Async(pinned.ctypes.data + 4, 2, 1, captured)
    api.cuStreamBeginCapture(captured, raw.CU_STREAM_CAPTURE_MODE_GLOBAL)
    api.cuMemsetD32Async(pinned.ctypes.data + 4, 3, 1, captured)
    assert capabilities.wait_for_all_streams() == raw.CUDA_SUCCESS
    api.cuStreamEndCapture(captured, raw.CUgraph())
    assert pinned.tolist() == [1, 2]


def test_waiting_for_all_streams_returns_and_logs_a_fault(block, capabilities):
    block.store_at(64)
    assert capabilities.wait_for_all_streams() == raw.CUDA_ERROR_ILLEGAL_ADDRESS
    log = ctypes.create_string_buffer(4096)
    block.cu.cuLogsDumpToMemory(None, log, ctypes.c_size_t(len(log)), 0)
    assert log.value.endswith(b"(CUDA_ERROR_ILLEGAL_ADDRESS) from cuCtxSynchronize\n")


def test_the_default_stream_follows_blocking_streams_through_its_earlier_work(api, pinned):
    api.cuStreamCreate(blocking := raw.CUstream(), 0)
    api.cuMemsetD32Async(pinned.ctypes.data, 1, 1, blocking)
    api.cuMemsetD32Async(pinned.ctypes.data + 4, 2, 1, None)
    api.cuMemcpyAsync(pinned.ctypes.data + 4, pinned.ctypes.data, 4, None)
    api.cuStreamSynchronize(None)
    assert pinned.tolist() == [1, 1]


def test_idle_streams_and_other_allocations_add_no_work_to_a_call(block):
    cu = block.cu

    def count_steps():
        steps = []

        def trace(*_details):
            steps.append(None)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            cu.cuStreamCreate(raw.CUstream(), 0)
            cu.cuMemsetD8Async(block.address, 0, 8, None)
            cu.cuCtxSynchronize()
            cu.unchecked.cuPointerGetAttribute(ctypes.byref(ctypes.c_uint()), 2, 1 << 30)
            cu.cuCtxCreate_v3020(context := raw.CUcontext(), 0, 0)
            cu.cuCtxDestroy(context)
        finally:
            sys.settrace(previous)
        return len(steps)

    count_steps()  # The first calls also look the functions up.
    with_few = count_steps()
    for _ in range(1000):
        cu.cuStreamCreate(stream := raw.CUstream(), 0)
        cu.cuMemAlloc(address := raw.CUdeviceptr(), 8)
        cu.cuMemsetD8Async(address, 0, 8, stream)
    cu.cuCtxSynchronize()
    assert count_steps() < with_few + 500
