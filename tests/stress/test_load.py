"""Many threads, many calls, and a fork or an exit in the midst of it all."""

import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import rawcuda
from tests.core.test_pool_reuse import LikeAGpu
from tests.graphs.conftest import adder, integer
from tests.stress.workout import MIB, each_workout
from tests.support import AT_FULL_SIZE, ROOT, in_child, once, only_cpu, only_linux


@contextmanager
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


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


@only_cpu
@each_workout
def test_threads_do_a_workout_at_once(cu, program):
    driver, count = LikeAGpu(cu.driver), 16 if AT_FULL_SIZE else 4

    def work(_number):
        with rawcuda.Context(driver=driver) as own:
            program(own)

    with switching_often(), rawcuda.Context(driver=driver) as ctx:
        unreleased = ctx._resource.state.unreleased
        before = set(unreleased)
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(work, range(2 * count)))
        gc.collect()
        ctx.synchronize()
        assert [release.label for key, release in unreleased.items() if key not in before] == []


@only_cpu
def test_threads_share_a_pool_a_reservation_and_a_graph(cu):
    def work(number):
        chance, x = random.Random(number), integer(ctx, 0)
        for _ in range(200 if AT_FULL_SIZE else 20):
            block, rows = (
                pool.alloc(int(2 ** chance.uniform(0, 20)), np.int8),
                cache.resize(chance.randint(1, 4)),
            )
            for cell in (block[:1], block[-1:], rows[-1, number : number + 1]):
                cell.fill(number)
                graph.launches[0].update(x, 1)
                graph.launch()
                assert cell.download() == number
            if chance.random() < 0.1:
                chance.choice([pool.trim, ctx.synchronize, block.close, rows.close])()
        return x

    with switching_often(), rawcuda.Context(driver=LikeAGpu(cu.driver)) as ctx:
        pool, cache = ctx.create_pool(keep_bytes=MIB), ctx.reserve((4, 2 * MIB), np.int8)
        add, first = adder(ctx), integer(ctx, 0)
        with ctx.capture() as graph:
            add(first, 0)
        with ThreadPoolExecutor(8) as threads:
            counters = list(threads.map(work, range(8)))
        assert sum(x.download()[0] for x in counters) == 8 * 3 * (200 if AT_FULL_SIZE else 20)
        cache.resize(0)
        ctx.synchronize()
        pool.trim()
        assert (pool.reserved_bytes, cache.mapped_bytes) == (0, 0)


@only_linux
def test_memory_stays_flat(on_gpu):
    """The CPU driver does a hundredth of it, unless RAWCUDA_TEST_AT_FULL_SIZE is set."""
    share = 1 if on_gpu or AT_FULL_SIZE else 100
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


# This leaves work of each kind queued, and defines `uses`, which has a call on each object.
BUSY_PROGRAM = """
    import re, warnings
    from tests.core.test_pool_reuse import LikeAGpu
    from tests.graphs.conftest import adder, integer
    spy = LikeAGpu(raw.load().driver)
    ctx = rawcuda.Context(driver=spy)
    add, x, rounds, pool = adder(ctx), integer(ctx, 0), integer(ctx, 50), ctx.create_pool()
    cache, surface = ctx.reserve((4, 1 << 19), np.int32), ctx.surface(1, np.int32)
    keeper = rawcuda.Keeper(ctx)
    keeper.put("model", {"a": np.int32([3])})
    model, texture, rows = keeper.get("model"), ctx.texture(surface), cache.resize(4)
    pool.alloc(1, np.int32)
    with ctx.capture() as graph, graph.while_(rounds):
        pool.alloc(1, np.int32).fill(1)
        add(rounds, -1)
        add(x, 1)
    graph.launch()
    surface.copy_from(x)
    ctx.copy_batch([rows[3, :1], rows[0, :1]], [x, model["a"]])
    cache.resize(1)
    event = ctx.stream.record()
    uses = [
        *(graph.launch, surface.download, event.is_done, ctx.stream.record, model["a"].download, pool.trim),
        *(lambda: cache.resize(2), lambda: ctx.texture(x), lambda: ctx.copy_batch([x], [rounds])),
    ]
"""


@only_cpu
@only_linux
@pytest.mark.parametrize("debug", ["0", "leak_report=0"])
def test_exit_with_every_kind_of_work_queued_is_silent(cu, debug):
    assert in_child(BUSY_PROGRAM, RAWCUDA_DEBUG=debug) == ""


@only_cpu
@only_linux
def test_a_forked_child_is_refused_by_every_object_and_releases_none(cu):
    fork = """
    warnings.simplefilter("ignore", DeprecationWarning)
    if (child := os.fork()) == 0:
        for use in uses:
            with refused(rawcuda.CudaError, "CUDA was started in the parent process"):
                use()
        spy.calls.clear()
        for each in (texture, surface, graph, event, cache, pool, model, keeper, ctx):
            each.close()
        print(re.findall("Free|Destroy|Unmap|Unload|Release", str(spy.calls)))
        sys.exit()
    status = os.waitpid(child, 0)[1]
    print(status, surface.download(), rows[::3, 0].download(), keeper.get("model")["a"].download())
    """
    assert in_child(BUSY_PROGRAM + fork) == "[]\n0 [50] [ 3 50] [3]\n"
