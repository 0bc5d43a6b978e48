"""Staged, queued and three-dimensional copies, and memory that the host shares."""

import gc
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rawcuda
from rawcuda import raw
from rawcuda.core.transfer import copy, small_copy, staged_copy
from rawcuda.cpu import CpuDriver
from tests.support import Spy, in_child, is_allocated, load, once, only_gpu, refused


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.fixture
def small_chunks(monkeypatch, spy):
    """A context of its own, in which anything from 1,000 bytes up is staged, 256 bytes at a time."""
    for module in (copy, small_copy):
        monkeypatch.setattr(module, "MIN_STAGED_BYTES", 1000)
    monkeypatch.setattr(staged_copy, "CHUNK_BYTES", 256)
    monkeypatch.setattr(staged_copy, "_thread_count", lambda: 3)
    with rawcuda.Context(driver=spy) as context:
        yield context
    assert (
        spy.calls.count("cuMemFreeHost") == len(context._resource.state.part(staged_copy.Staging).pairs) <= 3
    )


def test_staging_at_any_size_and_pitch(small_chunks, spy):
    @settings(max_examples=25)
    @given(st.integers(5, 40), st.integers(200, 300), st.booleans(), st.sampled_from("CF"))
    def round_trip(rows, columns, pitched, order):
        array = noise(rows, columns) if order == "C" else noise(columns, rows)
        buffer = small_chunks.upload(array, pitched=pitched, order=order)
        assert np.array_equal(buffer.download(), array)
        assert np.array_equal(buffer[::-1].download(np.empty_like(array)), array[::-1])

    round_trip()
    assert {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpy2DAsync"} <= set(spy.calls)
    spy.calls.clear()
    small_chunks.upload(noise(5000)).download()
    assert not {"cuMemcpyHtoD", "cuMemcpyDtoH"} & set(spy.calls)


def test_threads_share_the_chunks(small_chunks):
    def round_trip(seed):
        array = noise(3000) + seed
        return np.array_equal(small_chunks.upload(array).download(), array)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(round_trip, range(24)))


@pytest.mark.parametrize("call", ["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"])
@pytest.mark.parametrize("trouble", ["error", "Ctrl-C"])
def test_a_staged_copy_stops_cleanly(small_chunks, spy, call, trouble):
    array = noise(200_000)
    buffer, count = small_chunks.upload(array), iter(range(10**6))

    def hook():
        if (number := next(count)) != 20:
            return time.sleep(0.01 * (number > 20))  # or the others may finish before the news is out
        return (
            raw.CUDA_ERROR_UNKNOWN
            if trouble == "error"
            else signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        )

    spy.hooks[call] = hook
    with pytest.raises(rawcuda.CudaError if trouble == "error" else KeyboardInterrupt):
        buffer.write(array) if "HtoD" in call else buffer.download()
    spy.hooks[call] = lambda: next(count) and None
    stopped_at = next(count)
    small_chunks.synchronize()
    assert next(count) == stopped_at + 1 < 700
    assert len(small_chunks._resource.state.part(staged_copy.Staging)._idle) == 3
    assert np.array_equal(buffer.download(), array)


def test_with_no_pinned_memory_the_driver_copies(small_chunks, spy):
    spy.hooks["cuMemHostAlloc"] = lambda: raw.CUDA_ERROR_OUT_OF_MEMORY
    assert np.array_equal(small_chunks.upload(noise(5000)).download(), noise(5000))


def test_a_large_copy_at_real_sizes_and_at_exit(cu):
    printed = in_child("""
        import atexit
        array = np.arange(5_000_001)
        buffer = rawcuda.shared_context().upload(array)
        atexit.register(lambda: print(np.array_equal(buffer.download(), array)))
        staging = buffer._resource.state.part(rawcuda.core.transfer.staged_copy.Staging)
        print(np.array_equal(buffer.download(), array), bool(staging.pairs))
    """)
    assert printed == "True True\nTrue\n"


def test_a_box_is_one_call(spy):
    volume = noise(6, 7, 8)
    with rawcuda.Context(driver=spy) as ctx:
        pitched, plain = ctx.upload(volume, pitched=True), ctx.upload(np.zeros_like(volume))
        spy.calls.clear()
        plain[1:5, 2:6, 1:].copy_from(pitched[:4, :4, :7])
        part = plain[1:5, 2:6, 1:].download()
        pitched[2:, 3:, 1:].write(part)
        assert [call for call in spy.calls if "cpy" in call] == [
            "cuMemcpy3DAsync",
            "cuMemcpy3D",
            "cuMemcpy3D",
        ]
        volume[2:, 3:, 1:] = volume[:4, :4, :7].copy()
        assert np.array_equal(pitched.download(), volume)


def test_queued_copies_hold_both_ends_until_they_finish(ctx, latch):
    side, source, out = ctx.create_stream(), ctx.pinned(4, np.int32), ctx.pinned(4, np.int32)
    buffer, result = ctx.alloc(4, np.int32), out[:]
    source[:], out[:] = [1, 2, 3, 4], 0
    address, watched = buffer.address, weakref.ref(source)
    latch.hold(side)
    buffer.write_async(source, stream=side)
    buffer.download_async(out, stream=side)
    del source, out, buffer
    ctx.free_bytes()
    assert (watched() is not None, is_allocated(address), result.tolist()) == (True, True, [0] * 4)
    latch.open()
    ctx.synchronize()
    assert (watched(), is_allocated(address), result.tolist()) == (None, False, [1, 2, 3, 4])


def test_queued_copies_of_any_layout(ctx):
    array = noise(5, 6)
    buffer, out = ctx.alloc((5, 6), np.uint8, pitched=True), np.zeros((5, 6), np.uint8)
    buffer.write_async(np.asfortranarray(array))
    buffer.download_async(out)
    ctx.stream.synchronize()
    assert np.array_equal(out, array)
    for room, message in [
        (np.asfortranarray(out), "whose axes run as"),
        (out[1:], "into an array of that shape and dtype"),
        (np.broadcast_to(np.uint8(0), (5, 6)), "read-only array"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            buffer.download_async(room)


def test_a_pinned_array_outlives_its_context(spy):
    with rawcuda.Context.create(driver=spy) as ctx:
        array = ctx.pinned((2, 3), np.int32, order="F")[1]
        once(load(ctx, "timing").kernels["store"], ctx.as_buffer(array[:1]), 8)
    array[1:] = 9
    assert (array.tolist(), array.strides, "cuMemFreeHost" in spy.calls) == ([8, 9, 9], (8,), False)
    del array
    rawcuda.shared_context().synchronize()
    assert spy.calls.index("cuMemFreeHost") < spy.calls.index("cuCtxDestroy")


def test_registering_an_array(ctx):
    array = np.zeros(4096, np.int32)
    for _ in range(2):
        with ctx.register(array) as buffer:
            once(load(ctx, "timing").kernels["store"], buffer[5:], 7)
            assert np.shares_memory(buffer[5:].as_array(), array)
            assert array[5] == 7
            with refused(rawcuda.CudaError, "is some of it pinned already?"):
                ctx.register(array[100:])
    with refused(rawcuda.ArgumentError, "that is not pinned; ctx.upload copies it, and ctx.register pins it"):
        ctx.as_buffer(array)
    for bad in (array[::2], [1], np.zeros(3, ">i4")):
        with pytest.raises(rawcuda.ArgumentError):
            ctx.register(bad)


def test_an_array_that_is_only_partly_pinned(ctx):
    array = noise(300, 100)
    expected = array.copy()
    with ctx.register(array[:100]), ctx.register(array[200:]):
        for pitched in (False, True):
            buffer = ctx.upload(array, pitched=pitched)
            array[:] = 0
            assert np.array_equal(buffer.download(out=array), expected)
        for call in (buffer.write_async, buffer.download_async):
            with refused(rawcuda.CudaError, "needs its array pinned in one piece, or not at all"):
                call(array)
        with refused(rawcuda.ArgumentError, "is not pinned in one piece; register all of it at once"):
            ctx.as_buffer(array)
        assert ctx.as_buffer(array[:0]).shape == (0, 100)


def test_a_registered_array_lives_until_it_is_surely_unregistered(cu):
    spy, arrays = Spy(cu.driver), [np.zeros(1 << 16), np.zeros(1 << 16)]
    watched = [weakref.ref(array) for array in arrays]
    with rawcuda.Context(driver=spy) as ctx:
        released, stuck = ctx.register(arrays.pop(0)), ctx.register(arrays.pop())
        released.close()
        spy.fail_once("cuMemHostUnregister", raw.CUDA_ERROR_UNKNOWN)
        with pytest.warns(rawcuda.CleanupWarning):
            stuck.close()
    gc.collect()
    assert [array() is None for array in watched] == [True, False]


def test_managed_memory(ctx):
    buffer = ctx.alloc_managed((2, 4), np.int32)
    buffer.as_array()[:] = 5
    buffer.prefetch()
    once(load(ctx, "timing").kernels["store"], buffer[1], 6)
    buffer[1].prefetch(to_host=True)
    column = buffer[:, 0].as_array()
    buffer.close()
    assert column.tolist() == [5, 6]
    del column
    plain = ctx.alloc(1, np.int8)
    with refused(rawcuda.ArgumentError, "is not managed memory"):
        plain.prefetch()
    with refused(rawcuda.ArgumentError, "is in memory that the host cannot use"):
        plain.as_array()


def test_peers():
    machine = CpuDriver(devices=2)
    with rawcuda.Context(0, driver=machine) as near, rawcuda.Context(1, driver=machine) as far:
        assert near.device.can_access(far.device)
        out, copy = near.alloc(1, np.int32), load(near, "timing").kernels["copy"]
        once(copy, out, near.admit(far.create_pool().upload(np.int32([4]))))
        assert out.download() == 4
        out.copy_from(near.admit(far.upload(np.int32([5]))))
        assert out.download() == 5


@only_gpu
@pytest.mark.parametrize("debug", ["0", "1"])
def test_an_ipc_handle_keeps_its_offset(ctx, debugged, debug):
    owner = debugged if debug == "1" else ctx
    _neighbour, grid = owner.alloc(100, np.int8), owner.upload(np.arange(24).reshape(4, 6))
    handles = [grid[1:].ipc_handle(), grid[::-1, 2].ipc_handle()]
    printed = in_child(f"""
        rows, column = map(rawcuda.shared_context().open_ipc, {handles!r})
        print(rows[0].download(), column.download())
        with refused(rawcuda.CudaError, "Only one context of this process can open its handles"):
            rawcuda.Context.create().open_ipc({handles[0]!r})
        lent = type("Lent", (), {{"__cuda_array_interface__": rows.__cuda_array_interface__}})()
        assert rawcuda.shared_context().as_buffer(lent).address == rows.address
        column.close()
        rows[0].fill(-1)
        rows.close()
    """)
    assert printed == "[ 6  7  8  9 10 11] [20 14  8  2]\n"
    assert grid[:, 0].download().tolist() == [0, -1, 12, 18]
    with refused(rawcuda.ArgumentError, "cannot be opened in the process that made it"):
        ctx.open_ipc(handles[0])


@only_gpu
def test_an_ipc_handle_of_a_process_that_has_ended(ctx):
    handle = in_child("print(rawcuda.shared_context().upload(np.ones(3)).ipc_handle().decode())")
    with refused(rawcuda.CudaError, "ended, or closed the buffer? A Keeper outlives both"):
        ctx.open_ipc(handle.encode())


def test_what_has_no_ipc_handle(ctx):
    for buffer in (
        ctx.upload_tree([None]),
        ctx.create_pool().alloc(1, np.int8),
        ctx.alloc_managed(1, np.int8),
    ):
        with refused(rawcuda.ArgumentError, "has no IPC handle"):
            buffer.ipc_handle()
    for data in (b"", b"{}", b'{"format": 2}', 5):
        with refused(rawcuda.ArgumentError, "is not what buffer.ipc_handle() gives"):
            ctx.open_ipc(data)
    gc.collect()
