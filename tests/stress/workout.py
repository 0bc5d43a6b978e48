"""Short programs that use nearly every feature between them. Each checks its own results."""

import asyncio
import threading

import numpy as np
import pytest

import rawcuda
from tests.core.test_pool_reuse import LikeAGpu
from tests.graphs.conftest import adder, integer
from tests.support import KERNELS, ROOT, kernel_of, load, needs_package, once, only_linux

MIB = 1 << 20
# This takes 0.1 s, which is longer than the CPU driver works on a kernel when it is only polled.
DELAY = """.reg .b64 end; .reg .pred is_early; mov.u64 end, %globaltimer; add.u64 end, end, 100000000;
again: mov.u64 %p, %globaltimer; setp.lt.u64 is_early, %p, end; @is_early bra again;"""


def like_a_gpu(cu):
    """Return a driver on which pools cut their segments, and blocks are reused, as they are on a GPU."""
    return LikeAGpu(cu.driver) if cu.capabilities.checks_addresses else cu.driver


def workout(ctx):
    """Use modules, copies, a graph, callbacks and each ordinary kind of memory."""
    module, side = ctx.load(ROOT / "ptx/population.ptx"), ctx.create_stream(non_blocking=True)
    matrix, pool = ctx.upload(np.ones((2, 20), np.float32), pitched=True), ctx.create_pool()
    module.globals["population"].point_to(matrix)
    module.globals["increment"].write(2)
    step = module.kernels["step"].prepare(elements=2)
    step(2, matrix.pitch_elements)
    with ctx.capture() as graph:
        step(1, matrix.pitch_elements)
    graph.launches[0].update(2, matrix.pitch_elements)
    side.wait(ctx.stream)
    graph.launch(stream=side)

    pinned, called = ctx.pinned((2, 20), np.float32), []
    matrix.download_async(pinned, stream=side)
    side.call(called.append, 1)
    side.record().synchronize()
    assert (pinned.max(), pinned.min(), called) == (5, 5, [1])

    with pool.upload(np.int32([0])) as cell, ctx.register(np.zeros(1024, np.int32)) as registered:
        linked = ctx.link(KERNELS / "linked_main.ptx", KERNELS / "linked_helper.ptx")
        once(linked.kernels["apply"], cell, 7)
        registered[:1].copy_from(cell)
        assert registered.as_array()[0] == 1121
    managed = ctx.alloc_managed(3, np.float64)
    managed.fill(1.5)
    managed.prefetch()
    assert ctx.upload_tree([managed]).download()[0].download().tolist() == [1.5] * 3
    matrix.__dlpack__()


def reservations(ctx):
    add, cache = adder(ctx), ctx.reserve((8, MIB // 4), np.int32)
    first = cache.resize(1)
    first[0, :1].fill(1)
    longer = cache.resize(6)
    longer[5, :1].fill(2)
    cache.resize(2)
    add(longer[5], 5)
    assert longer[5, :1].download() == 7
    longer.close()
    ctx.synchronize()
    assert cache.resize(3)[0, :1].download() == 1


def textures(ctx):
    first_texel, out = load(ctx, "textures").kernels["first_texel"], ctx.alloc(1, np.float32)
    surface = ctx.surface(4, np.float32)
    surface.write(np.float32([2, 0, 0, 0]))
    row = ctx.alloc(4, np.float32)
    surface.copy_to(row)
    surface.copy_from(row)
    with ctx.texture(np.float32([1, 0])) as copied:
        once(first_texel, copied, out)
    assert out.download() == 1
    once(first_texel, ctx.texture(surface), out)
    ctx.texture(row)
    assert out.download() == surface.download()[0] == 2


def tensor_maps(ctx):
    read_box, out = load(ctx, "tensor_maps").kernels["read_box"], ctx.zeros(16, np.uint8)
    tensor_map = ctx.upload(np.arange(64, dtype=np.uint8).reshape(2, 32)).tensor_map((1, 16))
    once(read_box, tensor_map, tensor_map.box_bytes, 16, 1, out)
    del tensor_map
    assert out.download().tolist() == list(range(48, 64))


def conditional_graphs(ctx):
    add, pool, x, rounds = adder(ctx), ctx.create_pool(), integer(ctx, 0), integer(ctx, 2)
    with ctx.capture() as graph, graph.while_(rounds):
        add(rounds, -1)
        with graph.if_(rounds), pool.alloc(1, np.int32) as temporary:
            temporary.fill(3)
            x.copy_from(temporary)
    graph.launch()
    assert x.download() == 3


def graph_updates(ctx):
    add, x, y, end = adder(ctx), integer(ctx, 0), ctx.zeros(2, np.int32), ctx.create_event()
    with ctx.capture() as inner:
        add(x, 1)
    inner.launches[0].update_argument(1, 2)
    inner.launch()
    inner.launches[0].update(y, 10, block=2)
    with ctx.capture() as outer:
        inner.launch()
        ctx.stream.record(end)
    inner.close()
    outer.launch()
    end.synchronize()
    assert (x.download(), y.download().tolist()) == (2, [10, 10])


def events(ctx):
    side, untimed = ctx.create_stream(), ctx.create_event(timing=False)
    delay = kernel_of(ctx, "delay", body=DELAY)

    async def wait_for_all():
        once(delay, None, stream=side)
        await asyncio.gather(side.record(), side.record(untimed), side)

    try:
        asyncio.run(wait_for_all())
    finally:
        for thread in threading.enumerate():  # After an error, one may still be waiting for another event.
            if thread.name == "rawcuda await" and thread.is_alive():
                thread.join()
    ctx.stream.wait(untimed)
    assert untimed.is_done()


def batched_copies(ctx):
    sources, targets = ctx.upload(np.arange(12).reshape(3, 4)), ctx.zeros((3, 4), np.int64)
    ctx.copy_batch(list(targets), list(sources)[::-1])
    ctx.copy_batch([targets[0, ::2]], [sources[0, :2]])
    ctx.copy_batch([targets[1]], [sources[0]], stream=ctx.wrap_stream(0))
    ctx.alloc_managed(1, np.int8).advise(read_mostly=True)
    assert targets[:, 0].download().tolist() == [0, 0, 0]


def pools(ctx):
    pool, kept = ctx.create_pool(keep_bytes=MIB), {}
    for number, nbytes in enumerate([100, 5000, MIB, 700, 3 * MIB, 100, 30 * MIB, 5000]):
        kept[number] = pool.alloc(nbytes, np.uint8)
        kept[number][:100].fill(number)
        kept.pop(number - 3, None)
        if number == 5:
            ctx.synchronize()
    pool.trim()
    assert [buffer[99:100].download() for buffer in kept.values()] == list(kept)


def compiling(ctx):
    module, x = ctx.compile("__global__ void mark(int* x) { *x = 7; }"), integer(ctx, 0)
    mark = module.kernels["mark"].prepare(grid=1, block=1)
    measurement = rawcuda.measure(lambda: mark(x), stream=ctx.stream, runs=2, warmup=False)
    assert (measurement.runs, x.download()) == (2, 7)


def kept_mappings(ctx):
    name = f"model-{threading.get_ident()}"
    with rawcuda.Keeper(ctx) as keeper:
        keeper.put(name, {"a": np.arange(3), "b": integer(ctx, 4)}, replace=True)
        # Another thread may be about to release the hold that `put` took, and then this would be refused.
        if threading.current_thread() is threading.main_thread():
            keeper.offload(name)
        with keeper.get(name) as model:
            assert (model["a"].download().tolist(), model["b"].download()) == ([0, 1, 2], 4)
        keeper.drop(name)


WORKOUTS = [
    *(workout, reservations, textures, tensor_maps, batched_copies, pools),
    *(conditional_graphs, graph_updates, events),
    pytest.param(compiling, marks=needs_package("cuda-bindings")),
    pytest.param(kept_mappings, marks=only_linux),
]
each_workout = pytest.mark.parametrize("program", WORKOUTS)
