"""Sizes, shared memory, cooperation, clusters, tensor maps and callbacks."""

import contextlib
import ctypes
import threading
from functools import partial

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from tests.support import HEADER, in_child, load, needs_package, once, only_gpu, refused


@pytest.fixture
def kernels(ctx):
    if ctx.device.compute_capability < (9, 0):
        pytest.skip("needs sm_90")
    return load(ctx, "launching").kernels


@pytest.mark.parametrize("block", [None, 7])
@pytest.mark.parametrize("count", [0, 1, 33, 5000])
def test_a_launch_sized_from_its_elements(ctx, kernels, count, block):
    first, second = (ctx.upload(np.full(count, -1, np.int32)) for _ in range(2))
    kernels["iota"].launch(first, count, elements=count, block=block)
    kernels["iota"].prepare(elements=np.int64(count), block=block)(second, count)
    assert first.download().tolist() == second.download().tolist() == list(range(count))


def test_a_launch_over_no_elements_still_checks_its_arguments(kernels):
    for launch in (kernels["iota"].prepare(elements=0), partial(kernels["iota"].launch, elements=0)):
        with refused(rawcuda.ArgumentError, "takes 2 arguments, got 1"):
            launch(0)


def test_occupancy(ctx, kernels):
    kernel, attributes = kernels["through_shared"], ctx.device.attributes
    assert kernel.occupancy((16, 16)) == attributes["max_threads_per_multiprocessor"] // 256
    assert kernel.occupancy(32, shared_bytes=100_000) == 2
    best = kernel.best_block()
    assert best * kernel.occupancy(best) == attributes["max_threads_per_multiprocessor"]
    exact = ctx.load(f"{HEADER}.entry exact() .reqntid 8, 4 {{ ret; }}".encode()).kernels["exact"]
    exact.launch(elements=100)
    assert exact.best_block() == 32


def test_shared_memory_past_48_kib_needs_no_asking(ctx):
    out, most = ctx.alloc(1, np.int32), ctx.device.attributes["max_shared_memory_per_block_optin"]
    once(load(ctx, "launching").kernels["through_shared"], out, most // 4 - 1, shared_bytes=most)
    assert out.download() == most // 4 - 1
    kernel = load(ctx, "launching").kernels["through_shared"]
    kernel.prepare(grid=1, block=1, shared_bytes=65536)(out, 16000)
    assert out.download() == 16000
    with refused(rawcuda.ArgumentError, f"shared_bytes takes at most {most:,}, got {most + 1:,}"):
        once(kernel, out, 0, shared_bytes=most + 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"elements": 5, "grid": 1}, "elements takes a count, in place of grid"),
        ({"elements": -1}, "elements takes a count"),
        ({"block": 1}, "got grid=None"),
        ({"grid": 3, "block": 1, "cluster": 2.5}, "cluster takes one to three positive integers"),
        ({"grid": 1, "block": 1, "n": 5}, "a launch has no option 'n'"),
        ({"grid": 1, "block": 1, "priority": "high"}, "priority takes an integer"),
    ],
)
def test_bad_options(kernels, options, message):
    once(kernels["iota"], None, 0)
    with refused(rawcuda.ArgumentError, message):
        kernels["iota"].launch(None, 0, **options)


GRID_WIDE = """
#include <cooperative_groups.h>
__global__ void rotate(int* x) {
    int value = x[(blockIdx.x + 1) % gridDim.x];
    cooperative_groups::this_grid().sync();
    x[blockIdx.x] = value;
}
"""


@needs_package("cuda-bindings")
def test_a_cooperative_launch(ctx):
    rotate = ctx.load(rawcuda.compile_ptx(GRID_WIDE, device=ctx.device)).kernels["rotate"]
    x = ctx.upload(np.arange(8, dtype=np.int32))
    rotate.launch(x, grid=8, block=32, cooperative=True)
    rotate.prepare(grid=8, block=32, cooperative=True)(x)
    with ctx.capture() as graph:
        rotate.launch(None, grid=8, block=32, cooperative=True)
    graph.launches[0].update(x)
    graph.launch()
    assert x.download().tolist() == [3, 4, 5, 6, 7, 0, 1, 2]
    most = rotate.occupancy(32) * ctx.device.attributes["multiprocessor_count"]
    with refused(rawcuda.CudaError, f"; {most:,} such blocks can run at once"):
        rotate.launch(x, grid=most + 1, block=32, cooperative=True)


def test_a_cluster_launch(ctx, kernels):
    out = ctx.alloc(8, np.uint32)
    once(kernels["rank_in_cluster"], out, grid=8, cluster=4)
    assert out.download().tolist() == [0, 1, 2, 3] * 2
    kernels["rank_in_cluster"].prepare(grid=8, block=1, cluster=(2, 1, 1))(out)
    assert out.download().tolist() == [0, 1] * 4
    with refused(rawcuda.ArgumentError, "the grid (7, 1, 1) is no whole number of clusters of (2, 1, 1)"):
        once(kernels["rank_in_cluster"], out, grid=7, cluster=2)


@only_gpu
def test_clusters_of_16_and_their_occupancy(ctx, kernels):
    kernel, out = kernels["rank_in_cluster"], ctx.zeros(32, np.uint32)
    kernel.launch(out, elements=17, block=1, cluster=16)  # The grid is rounded up to two clusters.
    assert out.download().tolist() == [*range(16)] * 2
    blocks = kernel.occupancy(256) * ctx.device.attributes["multiprocessor_count"]
    assert 0 < 16 * kernel.cluster_occupancy(256, 16) <= 2 * kernel.cluster_occupancy(256, 2) <= blocks
    with refused(rawcuda.CudaError, "a cluster holds at most 16 such blocks, got 32"):
        once(kernel, out, grid=32, cluster=32)
    with refused(rawcuda.ArgumentError, "cluster takes one to three positive integers, got None"):
        kernel.cluster_occupancy(256)


def test_a_kernel_that_requires_a_cluster(ctx, kernels):
    body = "(.param .u64 p) .reqnctapercluster 4 { .reg .b64 a; .reg .b32 n; ld.param.u64 a, [p];"
    body += "mov.u32 n, %nctaid.x; st.u32 [a], n; ret; }"
    kernel = ctx.load(f"{HEADER.replace('sm_50', 'sm_90')}.entry k{body}".encode()).kernels["k"]
    kernel.launch(out := ctx.alloc(8, np.uint32), elements=5 * 32, block=32)
    assert (out.download()[0], kernel.cluster_occupancy(32) > 0) == (8, True)
    with refused(rawcuda.ArgumentError, "it requires cluster=(4, 1, 1), got (2, 1, 1)"):
        once(kernel, out, grid=4, cluster=2)

    ranks = kernels["rank_in_cluster"]
    for axis, length in [("width", 2), ("height", 1), ("depth", 1)]:
        ranks.attributes[f"required_cluster_{axis}"] = length
    ranks.launch(out, elements=7, block=1)
    assert out.download().tolist() == [0, 1] * 4


def test_writable_attributes(ctx, kernels):
    kernel, out = kernels["through_shared"], ctx.alloc(1, np.int32)
    kernel.attributes["preferred_shared_memory_carveout"] = 50
    assert kernel.attributes["preferred_shared_memory_carveout"] == 50
    for _ in range(2):  # A launch opts in again to the shared memory that it needs.
        once(kernel, out, 16000, shared_bytes=65536)
        kernel.attributes["max_dynamic_shared_size_bytes"] = 100
    assert out.download() == 16000
    for name, value, kind, message in [
        ("num_regs", 8, rawcuda.ArgumentError, "num_regs is read-only"),
        ("preferred_shared_memory_carveout", 0.5, rawcuda.ArgumentError, "takes a percentage"),
        ("preferred_shared_memory_carveout", 101, rawcuda.CudaError, "takes a percentage"),
        ("preferred_shared_memory_carve_out", 1, rawcuda.SymbolError, "did you mean"),
    ]:
        with refused(kind, message):
            kernel.attributes[name] = value


def test_priority_and_programmatic_launches_give_the_same_result(ctx, kernels):
    out = ctx.zeros(6, np.int32)
    for _ in range(2):
        kernels["iota"].launch(out[:3], 3, elements=3, priority=-1)
        kernels["iota"].launch(out[3:], 3, elements=3, programmatic=True)
    assert out.download().tolist() == [0, 1, 2] * 2


@only_gpu
def test_a_priority_reaches_the_driver(cu, ctx, kernels):
    last, value = ctypes.POINTER(raw.CUgraphNode)(), raw.CUlaunchAttributeValue()
    with ctx.capture() as graph:
        once(kernels["iota"], None, 0, priority=-2)
        cu.cuStreamGetCaptureInfo_v11030(
            graph.stream.handle, ctypes.c_int(), None, None, last, ctypes.c_size_t()
        )
        cu.cuGraphKernelNodeGetAttribute(last[0], raw.CU_LAUNCH_ATTRIBUTE_PRIORITY, value)
    assert value.priority == -2


@only_gpu
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_programmatic_launch_overlaps_the_kernel_before_it(ctx, kernels, in_graph):
    lead, follow, cells = kernels["lead"], kernels["follow"], ctx.zeros(3, np.int32)
    once(follow, cells)  # Loading a kernel later could wait for the device.
    for programmatic in (False, True):
        cells.fill(0)
        with ctx.capture() if in_graph else contextlib.nullcontext() as graph:
            once(lead, cells)
            once(follow, cells, programmatic=programmatic)
        if graph:
            graph.launch()
        assert cells.download().tolist() == [1, 1 + programmatic, 1 + programmatic]


@only_gpu
def test_a_tensor_map_as_an_argument(cu, ctx, kernels):
    grid = np.arange(16 * 32, dtype=np.float32).reshape(16, 32)
    source, out, tensor_map = ctx.upload(grid), ctx.alloc((4, 8), np.float32), raw.CUtensorMap()
    sizes, strides, box, steps = (
        (ctypes.c_uint64 * 2)(32, 16),
        (ctypes.c_uint64 * 1)(128),
        *((ctypes.c_uint32 * 2)(*pair) for pair in [(8, 4), (1, 1)]),
    )
    with ctx.activate():
        kind = raw.CU_TENSOR_MAP_DATA_TYPE_FLOAT32
        cu.cuTensorMapEncodeTiled(tensor_map, kind, 2, source.address, sizes, strides, box, steps, 0, 0, 0, 0)
    once(kernels["fetch_tile"], out, tensor_map, 8, 3)
    assert np.array_equal(out.download(), grid[3:7, 8:16])


def test_callbacks_run_in_stream_order(ctx, latch):
    seen, cell = [], ctx.pinned(1, np.int32)
    buffer, cell[0] = ctx.as_buffer(cell), 0
    latch.hold()
    for value in (1, 2):
        once(latch.kernels["store"], buffer, value)
        ctx.stream.call(lambda tag: seen.append((tag, int(cell[0]))), f"after {value}")
    assert seen == []
    latch.open()
    ctx.stream.synchronize()
    assert seen == [("after 1", 1), ("after 2", 2)]


def test_a_callbacks_error_is_raised_by_the_next_wait(ctx):
    later = threading.Event()
    ctx.stream.call(int, "no number")
    ctx.stream.call(later.set)
    with refused(ValueError, "no number"):
        ctx.synchronize()
    ctx.synchronize()
    assert later.is_set()
    with refused(rawcuda.ArgumentError, "call takes a function"):
        ctx.stream.call(5)


def test_a_callback_that_is_still_queued_at_exit_runs(cu):
    assert (
        in_child(
            "stream = rawcuda.shared_context().stream; stream.call(time.sleep, 0.2); stream.call(print, "
            "'ran')"
        )
        == "ran\n"
    )
