import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rawcuda
from rawcuda.cpu import CpuDriver
from tests.support import ROOT, in_thread, load, once, refused


@pytest.fixture
def pool(ctx):
    return ctx.create_pool()


def test_memory_is_reused_in_stream_order_without_waiting(ctx, pool, latch):
    out, first = ctx.alloc(1, np.int32), pool.alloc(1, np.int32)
    address = first.address
    latch.hold()
    once(latch.kernels["store"], first, 1)
    once(latch.kernels["copy"], out, first)
    first.close()
    second = pool.alloc(1, np.int32)
    once(latch.kernels["store"], second, 2)
    assert (second.address, ctx.stream.is_done()) == (address, False)
    latch.open()
    assert (out.download(), second.download(), repr(second)) == (1, 2, f"<Buffer int32[1] at {address:#x}>")


def test_upload_takes_a_dtype_for_python_numbers(pool):
    assert pool.upload([1, 2], np.int16).download().tobytes() == np.int16([1, 2]).tobytes()


def test_an_old_buffer_never_reaches_the_new_one(ctx, pool):
    old = pool.upload(np.int32([1, 2]))
    view, found = old[1:], ctx.lookup(old.address)
    old.close()
    new = pool.upload(np.int32([3, 4]))
    old.close()
    for stale in (old, view, found):
        with refused(rawcuda.ClosedError, "was closed"):
            stale.download()
    assert ctx.lookup(new.address + 4).download().tolist() == [3, 4]


def test_it_comes_back_only_with_its_last_user(ctx, pool):
    buffer, pointer = pool.alloc(4, np.float32), ctx.load(ROOT / "ptx/population.ptx").globals["population"]
    address, view = buffer.address, buffer[1:]
    pointer.point_to(buffer)
    del buffer
    others = [pool.alloc(4, np.float32)]
    del view
    others.append(pool.alloc(4, np.float32))
    assert address not in [other.address for other in others]
    pointer.point_to(None)
    assert pool.alloc(4, np.float32).address == address


def test_closing_a_target_marks_its_holders(ctx, pool):
    module, buffer = ctx.load(ROOT / "ptx/population.ptx"), pool.alloc(20, np.float32)
    module.globals["population"].point_to(buffer)
    buffer.close()
    with refused(rawcuda.ClosedError, "global 'population' points to a buffer (float32[20]) that was closed"):
        once(module.kernels["step"], 1, 20)


def test_a_close_under_another_threads_launch_hands_nothing_out(spy):
    with rawcuda.Context(driver=spy) as ctx:
        pool, store, seen = ctx.create_pool(), load(ctx, "timing").kernels["store"], []
        buffer = pool.alloc(1, np.int32)
        address = buffer.address
        spy.hooks["cuLaunchKernelEx"] = lambda: seen.append(
            in_thread(lambda: buffer.close() or pool.alloc(1, np.int32).address)
        )
        once(store, buffer, 1)
        assert seen != [address]


def test_closing_the_pool_or_the_context(spy, on_gpu):
    with rawcuda.Context(driver=spy) as ctx:
        pools = ctx.create_pool(), ctx.create_pool()
        buffers = [pool.alloc([2, 3], "f4") for pool in pools]
        address = pools[0].upload(np.int8([7])).detach()
        pools[0].close()
        with refused(rawcuda.ClosedError, "was closed with its pool"):
            buffers[0].download()
        assert ctx.lookup(address).download() == 7
        ctx.lookup(address).close()
    with refused(rawcuda.ClosedError, "was closed with its context"):
        buffers[1].download()
    assert [
        spy.calls.count(call) for call in ("cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuMemPoolDestroy")
    ] == ([2, 2, 2] if on_gpu else [3, 3, 2])  # On a GPU, two buffers share a segment.


def test_a_buffer_keeps_its_pool_alive(spy):
    with rawcuda.Context(driver=spy) as ctx:
        buffer = ctx.create_pool(stream=ctx.create_stream()).upload(np.int8([1]))
        gc.collect()
        assert buffer.download() == 1
        del buffer
        ctx.synchronize()
        assert "cuMemPoolDestroy" in spy.calls


def test_unused_memory_is_bounded_and_yields_to_other_needs():
    with rawcuda.Context(driver=CpuDriver(memory_bytes=8 << 20)) as ctx:
        pool = ctx.create_pool(keep_bytes=1 << 20)
        for nbytes in range(100_000, 100_200):
            pool.alloc(nbytes, np.uint8)
        ctx.synchronize()
        assert 7 << 20 <= ctx.free_bytes() < 8 << 20
        assert ctx.alloc(8 << 20, np.uint8)
        with refused(MemoryError, "9,000,000 bytes asked, 8,388,608 of 8,388,608 free, 0 held"):
            pool.alloc(9_000_000, np.uint8)


def test_running_out(ctx, pool):
    with refused(MemoryError, f"{1 << 50:,} bytes asked"):
        pool.alloc(1 << 50, np.uint8)
    pool.alloc(1, np.uint8)
    pool.trim()
    assert pool.reserved_bytes == 0


def test_threads_never_share_a_block(pool):
    def work(number):
        buffers = [pool.upload(np.int32([number])) for _ in range(5)]
        return all(buffer.download() == number for buffer in buffers)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(64)))


def test_debug_mode_sees_each_free(debugged):
    buffer = debugged.create_pool().alloc(4, np.int32)
    address, pool = buffer.address, buffer._resource.parent
    buffer.close()
    with refused(rawcuda.KernelError, "which was freed"):
        once(load(debugged, "timing").kernels["store"], address, 1)
    del pool


@pytest.mark.parametrize(
    ("options", "message"), [({"keep_bytes": -1}, "keep_bytes takes"), ({"stream": 3}, "got the int 3")]
)
def test_bad_options(ctx, options, message):
    with refused(rawcuda.ArgumentError, message):
        ctx.create_pool(**options)
