"""The host's cost of updating a graph, and of recording an event."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import rawcuda
from rawcuda import raw
from rawcuda.shipped import ptx_path
from tools.benchmark.measure import Result, Target, interleaved

NODES, EVENTS, ROUNDS = 300, 200, 61
RAW = "the raw layer's call, with arguments already packed"
NUMBERS, BUFFERS, OWN_BUFFERS = (
    "all arguments, new numbers",
    "all, and another buffer",
    "all, a buffer for each node",
)
SINGLE, GRID, RAW_GRID = "one argument", "the grid", "the raw layer's call, with another grid"


def run_update() -> Result:
    """Each round updates every node and launches the graph, which is when the driver learns of our updates.

    The time of a launch with no update is taken off. It is measured in the same rounds.
    """
    with rawcuda.Context(driver="cuda") as ctx:
        import torch

        cu, kernel = raw.load("cuda"), ctx.load(ptx_path("vector")).kernels["scale"]
        x, y = ctx.zeros(32, np.float32), ctx.zeros(32, np.float32)
        own = [[ctx.zeros(32, np.float32) for _ in range(NODES)] for _ in range(2)]
        tensors = [[torch.zeros(32, device="cuda")] * NODES for _ in range(2)]

        def captured(nodes: int = NODES) -> rawcuda.Graph:
            with ctx.capture() as graph:
                for _ in range(nodes):
                    kernel.launch(x, 1.0, 32, grid=1, block=32)
            return graph

        def whole(arrays: list[list[Any]], nodes: int = NODES) -> Callable[[], None]:
            graph, turns = captured(nodes), itertools.cycle([(arrays[0], 31), (arrays[1], 32)])
            launches = graph.launches[:NODES]

            def update() -> None:
                chosen, count = next(turns)
                for launch, array in zip(launches, chosen, strict=True):
                    launch.update(array, 1.0, count)
                graph.launch()

            return update

        single_graph, counts = captured(), itertools.cycle([31, 32])
        grid_graph, lengths = captured(), itertools.cycle([1, 2])

        def single() -> None:
            count = next(counts)
            for launch in single_graph.launches:
                launch.update_argument(2, count)
            single_graph.launch()

        def grids() -> None:
            grid = next(lengths)
            for launch in grid_graph.launches:
                launch.update(grid=grid)
            grid_graph.launch()

        candidates = {
            RAW: _raw_updates(ctx, cu.cuGraphExecKernelNodeSetParams, kernel, x),
            "the same, unchecked": _raw_updates(ctx, cu.unchecked.cuGraphExecKernelNodeSetParams, kernel, x),
            RAW_GRID: _raw_updates(ctx, cu.cuGraphExecKernelNodeSetParams, kernel, x, changes_grid=True),
            NUMBERS: whole([[x] * NODES] * 2),
            BUFFERS: whole([[x] * NODES, [y] * NODES]),
            OWN_BUFFERS: whole(own),
            "all, and another tensor": whole(tensors),
            SINGLE: single,
            GRID: grids,
            "launch": captured().launch,
        }
        with ctx.activate():
            seconds = interleaved(candidates, ROUNDS, ctx.synchronize)
    launch = seconds.pop("launch")
    figures = {name: (value - launch) / NODES * 1e6 for name, value in seconds.items()}
    return Result(
        f"Updating one of a graph's {NODES} launches of a kernel with 3 arguments, median of {ROUNDS} rounds",
        "us",
        figures,
        [
            Target(
                f"{name}, over the raw call", figures[name] / figures[RAW_GRID if name == GRID else RAW], 1.5
            )
            for name in list(figures)[3:]
        ],
        [f"a launch of the graph with no update takes {launch * 1e6:.1f} us"],
    )


def _raw_updates(
    ctx: rawcuda.Context,
    set_parameters: Callable[..., object],
    kernel: rawcuda.Kernel,
    x: rawcuda.Buffer,
    *,
    changes_grid: bool = False,
) -> Callable[[], None]:
    """Return a round of updates and a launch through the raw layer. The context frees its graph."""
    cu, stream = raw.load("cuda"), ctx.create_stream(non_blocking=True)
    # The table has only their addresses, so it is `update` that keeps these alive.
    arguments: list[Any] = [ctypes.c_uint64(x.address), ctypes.c_float(1), ctypes.c_int(32)]
    table = (ctypes.c_void_p * 3)(*map(ctypes.addressof, arguments))
    parameters = raw.CUDA_KERNEL_NODE_PARAMS(kernel.handle, 1, 1, 1, 32, 1, 1, 0, table)
    with ctx.activate():
        cu.cuStreamBeginCapture(stream.handle, raw.CU_STREAM_CAPTURE_MODE_RELAXED)
        for _ in range(NODES):
            kernel.launch(x, 1.0, 32, grid=1, block=32, stream=stream)
        cu.cuStreamEndCapture(stream.handle, graph := raw.CUgraph())
        cu.cuGraphInstantiate(executable := raw.CUgraphExec(), graph, 0)
        cu.cuGraphGetNodes(graph, found := (raw.CUgraphNode * NODES)(), ctypes.c_size_t(NODES))
    nodes = list(found)

    def update() -> None:
        if changes_grid:
            parameters.gridDimX = 3 - parameters.gridDimX
        else:
            arguments[2].value = 63 - arguments[2].value
        for node in nodes:
            set_parameters(executable, node, parameters)
        cu.cuGraphLaunch(executable, stream.handle)

    return update


def run_record() -> Result:
    with rawcuda.Context(driver="cuda") as ctx:
        import torch

        # PyTorch's streams are non-blocking, and the driver takes longer to record on a blocking one.
        stream, shared = (ctx.create_stream(non_blocking=True) for _ in range(2))
        theirs = torch.cuda.Stream()
        torch.cuda.ExternalStream(shared.handle)
        timed, untimed = ctx.create_event(), ctx.create_event(timing=False)
        their_timed, their_untimed, new = torch.cuda.Event(True), torch.cuda.Event(), torch.cuda.Event

        def ours(stream: rawcuda.Stream, event: rawcuda.Event | None) -> Callable[[], None]:
            def record() -> None:
                for _ in range(EVENTS):
                    stream.record(event)

            return record

        def pytorchs(event: Any, stream: Any) -> Callable[[], None]:
            def record() -> None:
                for _ in range(EVENTS):
                    event.record(stream)

            return record

        def pytorchs_new() -> None:
            for _ in range(EVENTS):
                new(enable_timing=True).record(theirs)

        candidates = {
            "PyTorch, reused": pytorchs(their_timed, theirs),
            "rawcuda, reused": ours(stream, timed),
            "PyTorch, new": pytorchs_new,
            "rawcuda, new": ours(stream, None),
            "PyTorch, reused, untimed": pytorchs(their_untimed, theirs),
            "rawcuda, reused, untimed": ours(stream, untimed),
            "PyTorch, reused, on its current stream": pytorchs(their_timed, None),
            "rawcuda, reused, on a stream that PyTorch has too": ours(shared, timed),
            "rawcuda, reused, on ctx.stream, which is blocking": ours(ctx.stream, timed),
        }
        seconds = interleaved(candidates, ROUNDS, ctx.synchronize)
    return Result(
        f"Recording an event, median of {ROUNDS} batches of {EVENTS}",
        "us",
        {name: value / EVENTS * 1e6 for name, value in seconds.items()},
        [
            Target(f"{kind}, over PyTorch's", seconds[f"rawcuda, {kind}"] / seconds[f"PyTorch, {kind}"], 1)
            for kind in ("new", "reused", "reused, untimed")
        ],
    )
