import ctypes
import threading

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from tests.support import (
    current_context,
    in_child,
    in_thread,
    is_allocated,
    load,
    needs_prompt_frees,
    once,
    refused,
)


def test_devices_and_their_attributes(ctx):
    device = rawcuda.devices()[0]
    assert device == ctx.device == rawcuda.Device(0)
    assert repr(device) == f"<Device 0: {device.name}>"
    assert len(device.uuid) == 36
    assert device.total_bytes >= ctx.free_bytes() > 0
    attributes = dict(device.attributes)
    assert attributes["warp_size"] == 32
    assert device.compute_capability == (
        attributes["compute_capability_major"],
        attributes["compute_capability_minor"],
    )
    with refused(rawcuda.SymbolError, "did you mean 'warp_size'?"):
        device.attributes["warpsize"]


@pytest.mark.parametrize("ordinal", [99, -1, "0", 0.0])
def test_a_device_that_is_not_there(cu, ordinal):
    with refused(rawcuda.ArgumentError, f"there is no device {ordinal!r}"):
        rawcuda.Context(ordinal)


def test_a_context_is_the_primary_one(ctx, cu):
    cu.cuDevicePrimaryCtxRetain(primary := raw.CUcontext(), 0)
    cu.cuDevicePrimaryCtxRelease(0)
    assert ctx.handle == primary.value == rawcuda.shared_context().handle


def test_two_contexts_on_one_driver_context_share_everything(ctx):
    with rawcuda.Context() as twin:
        buffer = ctx.resident["shared"] = ctx.upload(np.zeros(1, np.int32))
        once(load(twin, "timing").kernels["store"], twin.resident["shared"], 9)
        assert twin.lookup(buffer.address).download() == 9
        assert twin.stream.handle == ctx.stream.handle
    assert buffer.download() == 9


def test_a_private_context(ctx, other_ctx, cu):
    assert other_ctx.handle != ctx.handle
    assert current_context(cu) is None
    buffer = other_ctx.upload(np.arange(3))
    assert buffer.download().tolist() == [0, 1, 2]
    with pytest.raises(rawcuda.AddressError):
        ctx.lookup(buffer.address)


def test_flags_of_a_private_context(cu):
    with rawcuda.Context.create(flags=raw.CU_CTX_SCHED_YIELD) as private, private.activate():
        cu.cuCtxGetFlags(flags := ctypes.c_uint())
    assert flags.value & raw.CU_CTX_SCHED_MASK == raw.CU_CTX_SCHED_YIELD


def test_a_borrowed_context_is_left_alive_and_current(cu):
    with refused(rawcuda.CudaError, "this thread has no current context"):
        rawcuda.Context.current()
    cu.cuCtxCreate_v3020(foreign := raw.CUcontext(), 0, 0)
    with rawcuda.Context.current() as borrowed:
        assert borrowed.handle == foreign.value
        assert borrowed.upload(np.arange(2)).download().tolist() == [0, 1]
    assert current_context(cu) == foreign.value
    cu.cuCtxDestroy(foreign)


def test_activation_nests_and_survives_errors(ctx, other_ctx, cu):
    with ctx.activate():
        with pytest.raises(ZeroDivisionError), other_ctx.activate():
            _ = current_context(cu) / 0
        assert current_context(cu) == ctx.handle


@pytest.mark.parametrize("with_another_current", [False, True])
def test_every_call_works_from_a_new_thread_and_leaves_its_context(ctx, other_ctx, cu, with_another_current):
    def work():
        if with_another_current:
            cu.cuCtxSetCurrent(other_ctx.handle)
        before = current_context(cu)
        with ctx.upload(np.zeros(1, np.int32)) as out, load(ctx, "timing") as module:
            module.kernels["store"].prepare(grid=1, block=1)(out, 4)
            ctx.create_stream().wait(ctx.stream.record())
            ctx.synchronize()
            return out.download().tolist(), current_context(cu) == before

    assert in_thread(work) == ([4], True)


def test_limits(other_ctx):
    other_ctx.limits["malloc_heap_size"] = 16 << 20
    assert other_ctx.limits["malloc_heap_size"] == 16 << 20
    assert dict(other_ctx.limits)["stack_size"] > 0
    once(load(other_ctx, "timing").kernels["allocate"], other_ctx.alloc(1, np.uint64))
    other_ctx.synchronize()
    with refused(rawcuda.CudaError, "Set malloc_heap_size before any kernel uses malloc"):
        other_ctx.limits["malloc_heap_size"] = 32 << 20


def test_the_shared_context_is_one_object_that_stays_open(cu):
    with rawcuda.shared_context() as shared:
        shared.close()
    assert not shared.closed
    assert shared is rawcuda.shared_context(0) is in_thread(rawcuda.shared_context)


def test_resident_holds_things_alive_by_name(ctx):
    ctx.resident["a"] = ctx.upload(np.arange(3))
    ctx.resident["m"] = load(ctx, "timing")
    address = ctx.resident["a"].address
    ctx.synchronize()
    assert list(ctx.resident) == ["a", "m"]
    assert ctx.resident["a"].download().tolist() == [0, 1, 2]
    del ctx.resident["a"]
    ctx.synchronize()
    assert not is_allocated(address)
    with refused(KeyError, "nothing is resident as 'a'; the names are ['m']"):
        ctx.resident["a"]


def test_a_closed_resident_is_absent_and_says_why(ctx):
    with rawcuda.Context() as brief:
        brief.resident["a"] = brief.alloc(1, np.int8)
    assert "a" not in ctx.resident
    assert len(ctx.resident) == 0
    with refused(rawcuda.SymbolError, "resident 'a' was closed with its context"):
        ctx.resident["a"]


def test_resident_takes_only_its_own_contexts_objects(ctx, other_ctx):
    with refused(rawcuda.ArgumentError, "resident holds buffers and modules, not ndarray"):
        ctx.resident["a"] = np.zeros(3)
    with refused(rawcuda.ArgumentError, "belongs to another context"):
        ctx.resident["a"] = other_ctx.alloc(1, np.int8)


@needs_prompt_frees
def test_threads_that_race_to_make_contexts_share_one_state(cu):
    in_child("""
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            contexts = list(pool.map(lambda _: rawcuda.Context(), range(8)))
            assert len({context.stream.handle for context in contexts}) == 1
            list(pool.map(rawcuda.Context.close, contexts))
        raw.load().cuDevicePrimaryCtxGetState(0, ctypes.c_uint(), active := ctypes.c_int())
        assert not active.value
    """)


def test_a_wait_is_not_starved_by_a_thread_that_keeps_launching(ctx):
    out, stop = ctx.alloc(1, np.int32), threading.Event()
    store = load(ctx, "timing").kernels["store"].prepare(grid=1, block=1)
    store(out, 1)

    def keep_launching():
        while not stop.is_set():
            store(out, 1)

    thread = threading.Thread(target=keep_launching)
    thread.start()
    try:
        assert [out.download()[0] for _ in range(3)] == [1, 1, 1]
    finally:
        stop.set()
        thread.join()


def test_the_owning_layer_needs_nothing_after_cuda_12_0(spy):
    spy.newest = 12000
    with rawcuda.Context.create(driver=spy) as old:
        module, stream = load(old, "symbols"), old.create_stream()
        data = old.upload(np.ones((2, 3), np.float32), pitched=True)
        module.globals["current"].point_to(data)
        start = stream.record()
        once(module.kernels["add_to_current"], 2, stream=stream)
        assert stream.record().milliseconds_since(start) >= 0
        assert data.download()[0, 0] == 3


@pytest.mark.parametrize("status", [raw.CUDA_ERROR_UNKNOWN, raw.CUDA_ERROR_DEVICE_UNAVAILABLE])
def test_a_context_that_the_compute_mode_forbids(spy, status):
    for symbol, make in [
        ("cuDevicePrimaryCtxRetain", rawcuda.Context),
        ("cuCtxCreate", rawcuda.Context.create),
    ]:
        spy.fail_once(symbol, status)
        with refused(rawcuda.CudaError, "compute mode may forbid a context"):
            make(driver=spy)
