"""Many threads, many calls, and an exit in the midst of it all."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import rawcuda
from tests.support import ROOT, in_child, once, only_linux


def test_32_threads_launch_allocate_and_close_at_once(ctx, on_gpu):
    scale, pool = ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"], ctx.create_pool()
    double, barrier = scale.prepare(grid=1, block=8), threading.Barrier(32)
    contested = [ctx.upload(np.zeros(8, np.float32)) for _ in range(4)]

    def work(seed):
        chance = random.Random(seed)
        barrier.wait()
        for _ in range(150 if on_gpu else 12):
            with rawcuda.Context() as own, own.create_stream() as stream:
                x = chance.choice([own, pool]).upload(np.full(8, seed, np.float32))
                double(x, 2, 8)
                stream.wait(own.stream)
                once(scale, x, 3, 8, block=8, stream=stream)
                assert x.download().tolist() == [6 * seed] * 8
                if chance.random() < 0.5:
                    x.close()
            place = chance.randrange(4)
            with suppress(rawcuda.ClosedError):
                double(contested[place], 2, 8)
                assert not contested[place].download().any()
            if chance.random() < 0.3:
                contested[place].close()
                contested[place] = ctx.upload(np.zeros(8, np.float32))

    with ThreadPoolExecutor(32) as threads:
        list(threads.map(work, range(32)))


@only_linux
def test_memory_stays_flat(on_gpu):
    """The CPU driver does a hundredth of it, unless RAWCUDA_TEST_AT_FULL_SIZE is set."""
    share = 1 if on_gpu or os.environ.get("RAWCUDA_TEST_AT_FULL_SIZE") else 100
    printed = in_child(
        f"""
        import gc
        ctx = rawcuda.Context()
        store, pool = load(ctx, "timing").kernels["store"], ctx.create_pool()
        x, prepared, state = ctx.alloc(1, np.int32), store.prepare(grid=1, block=1), ctx._resource.state

        def run(launches, allocations):
            for value in range(launches // 2):
                prepared(x, value)
                store.launch(x, value, grid=1, block=1)
            for number in range(allocations):
                buffer = (ctx if number % 2 else pool).alloc(1 + number % 5000, np.int32)
                if number % 3 == 0:
                    buffer.close()
            del buffer
            pool.trim()
            ctx.synchronize()
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            ours = state.addresses.owned_bytes, len(state.unreleased)
            return np.array([sys.getallocatedblocks(), pages * 4096, *ours])

        before = run(2000, 10_000)
        print(*run(1_000_000 // {share}, 100_000 // {share}) - before, x.download()[0])
    """,
        timeout=3600 if share == 1 else 120,
    )
    objects, host_bytes, device_bytes, releases, last = map(int, printed.split())
    assert (device_bytes, releases, last) == (0, 0, 500_000 // share - 1)
    assert objects < 500
    assert host_bytes < 8 << 20


@pytest.mark.parametrize("debug", ["0", "leak_report=0"])
def test_exit_with_live_objects_and_work_in_flight_is_silent(cu, debug):
    printed = in_child(
        """
        import threading
        ctx = rawcuda.Context.create()
        store, side, pool = load(ctx, "timing").kernels["store"], ctx.create_stream(), ctx.create_pool()
        x, tree, pinned = pool.alloc(1, np.int32), ctx.upload_tree([np.ones(3)]), ctx.pinned(1, np.int32)
        with ctx.capture() as graph:
            once(store, x, 1)
        for _ in range(100):
            graph.launch(stream=side)
        x.download_async(pinned, stream=side)
        cycle = [ctx, x, graph, x.__dlpack__(), ctx.alloc_managed(1, np.int8).as_array(), side.record()]
        cycle.append(cycle)

        def busy():
            while True:
                once(store, ctx.alloc(1, np.int32), 2)

        threading.Thread(target=busy, daemon=True).start()
        time.sleep(0.05)
    """,
        RAWCUDA_DEBUG=debug,
    )
    assert printed == ""
