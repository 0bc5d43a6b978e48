"""The host's cost of one launch. All candidates queue the same kernel on the same stream."""

from __future__ import annotations

import ctypes
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rawcuda
from rawcuda import raw
from rawcuda.shipped import ptx_path
from tools.benchmark.measure import Result, Target, interleaved

BATCH, ROUNDS, THREADS = 200, 301, 32
SYMBOL = "_Z4axpyPfPKffi"
C_LOOP, PREPARED, ONE_SHOT = "C loop", "rawcuda, prepared", "rawcuda, one-shot"

GRAPH = "rawcuda, a graph"

Candidates = Iterator[tuple[str, Callable[[], object]]]


def run() -> Result:
    with rawcuda.Context(driver="cuda") as ctx, ctx.activate():
        kernel = ctx.load(ptx_path("vector")).kernels["axpy"]
        buffers = [ctx.upload(np.random.default_rng(seed).random(THREADS, np.float32)) for seed in (0, 1)]
        ours = dict([*_c_loop(ctx, kernel, buffers), *_rawcuda(kernel, buffers)])
        peers, notes = {}, []
        for peer in (_cuda_core, _cuda_bindings, _cupy):
            try:
                peers.update(dict(peer(ctx, kernel, buffers)))
            except ModuleNotFoundError as error:
                notes.append(f"not measured: {error.name} is not installed")
        candidates = ours | peers
        for name, candidate in candidates.items():
            before = buffers[0].download()
            candidate()
            if np.array_equal(buffers[0].download(), before):
                raise SystemExit(f"{name} launched nothing")
        seconds = interleaved(candidates, ROUNDS, ctx.synchronize)

    targets = [
        Target("prepared over the C loop", seconds[PREPARED] / seconds[C_LOOP], 1.3),
        Target("one-shot over the C loop", seconds[ONE_SHOT] / seconds[C_LOOP], 1.6),
    ]
    if peers:
        best = min(peers, key=seconds.__getitem__)
        targets.append(Target(f"prepared over the best peer ({best})", seconds[PREPARED] / seconds[best], 1))
    figures = {name: value / BATCH * 1e6 for name, value in seconds.items()}
    return Result(
        f"Launch of a four-argument kernel, median of {ROUNDS} batches of {BATCH}",
        "us",
        figures,
        targets,
        notes,
    )


def run_graph() -> Result:
    with rawcuda.Context(driver="cuda") as ctx, ctx.activate():
        kernel = ctx.load(ptx_path("vector")).kernels["axpy"]
        buffers = [ctx.upload(np.ones(THREADS, np.float32)) for _ in range(2)]
        queuers = dict([*_c_loop(ctx, kernel, buffers), *_rawcuda(kernel, buffers)])
        with ctx.capture() as graph:
            queuers[PREPARED]()
        cu, stream = raw.load("cuda").unchecked, ctx.stream.handle

        def to_completion(queue: Callable[[], object]) -> Callable[[], object]:
            return lambda: (queue(), cu.cuStreamSynchronize(stream))

        queuers = {C_LOOP: queuers[C_LOOP], PREPARED: queuers[PREPARED], GRAPH: graph.launch}
        seconds = interleaved({name: to_completion(queue) for name, queue in queuers.items()}, ROUNDS)
    return Result(
        f"{BATCH} launches, to completion, median of {ROUNDS}",
        "us",
        {name: value * 1e6 for name, value in seconds.items()},
        [Target("the graph over the C loop", seconds[GRAPH] / seconds[C_LOOP], 0.45)],
    )


def _batch(pointers: list[Any], real: Any = float, integer: Any = int) -> list[tuple[Any, Any, Any, Any]]:
    """The arguments of one batch, as in launch_loop.c. They are made before the clock starts."""
    return [(pointers[1 - i % 2], pointers[i % 2], real(i * 1e-6), integer(1 + i % 32)) for i in range(BATCH)]


def _c_loop(ctx: rawcuda.Context, kernel: rawcuda.Kernel, buffers: list[rawcuda.Buffer]) -> Candidates:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("launch_loop.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", f"{folder}/loop.so"], check=True)
        loop = ctypes.CDLL(f"{folder}/loop.so").launch_loop
    loop.argtypes = [*[ctypes.c_void_p] * 5, ctypes.c_int]
    config = raw.CUlaunchConfig(1, 1, 1, THREADS, 1, 1, 0, ctx.stream.handle)
    launch = raw.load("cuda").driver.resolve("cuLaunchKernelEx", 11060, None)
    assert launch
    arguments = launch, ctypes.byref(config), kernel.handle, *(buffer.address for buffer in buffers), BATCH
    yield C_LOOP, lambda: loop(*arguments)

    y, x, a, n = _batch([buffer.address for buffer in buffers])[1]
    values = ctypes.c_void_p(y), ctypes.c_void_p(x), ctypes.c_float(a), ctypes.c_int(n)
    table = struct.pack("4P", *map(ctypes.addressof, values))
    ready_config, function = bytes(config), ctypes.c_void_p.from_param(kernel.handle)

    def bare(_alive: object = values) -> None:
        for _ in range(BATCH):
            launch(ready_config, function, table, None)

    yield "bare ctypes, fixed unchecked arguments", bare


def _rawcuda(kernel: rawcuda.Kernel, buffers: list[rawcuda.Buffer]) -> Candidates:
    batch, axpy = _batch(buffers), kernel.prepare(grid=1, block=THREADS)

    def prepared() -> None:
        for y, x, a, n in batch:
            axpy(y, x, a, n)

    def one_shot() -> None:
        for y, x, a, n in batch:
            kernel.launch(y, x, a, n, grid=1, block=THREADS)

    yield PREPARED, prepared
    yield ONE_SHOT, one_shot


def _cuda_core(ctx: rawcuda.Context, _kernel: rawcuda.Kernel, buffers: list[rawcuda.Buffer]) -> Candidates:
    from cuda.core import Buffer, Device, LaunchConfig, ObjectCode, Stream, launch

    Device().set_current()
    kernel = ObjectCode.from_ptx(ptx_path("vector").read_bytes()).get_kernel(SYMBOL)
    stream, config = Stream.from_handle(ctx.stream.handle), LaunchConfig(grid=1, block=THREADS)
    addresses = [buffer.address for buffer in buffers]
    theirs = [Buffer.from_handle(buffer.address, buffer.nbytes) for buffer in buffers]

    def ready_made(batch: list[Any]) -> Callable[[], None]:
        def candidate() -> None:
            for y, x, a, n in batch:
                launch(stream, config, kernel, y, x, a, n)

        return candidate

    def from_numbers(batch: list[Any] = _batch(theirs)) -> None:  # noqa: B008
        for y, x, a, n in batch:
            launch(stream, config, kernel, y, x, np.float32(a), np.int32(n))

    yield "cuda.core, ready-made NumPy scalars", ready_made(_batch(theirs, np.float32, np.int32))
    yield "cuda.core, ready-made ctypes scalars", ready_made(_batch(addresses, ctypes.c_float, ctypes.c_int))
    yield "cuda.core, from Python numbers", from_numbers


def _cuda_bindings(ctx: rawcuda.Context, kernel: rawcuda.Kernel, buffers: list[rawcuda.Buffer]) -> Candidates:
    from cuda.bindings import driver

    config = driver.CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.hStream = THREADS, driver.CUstream(ctx.stream.handle)
    function, launch = driver.CUfunction(kernel.handle), driver.cuLaunchKernelEx
    batch = _batch([buffer.address for buffer in buffers])
    types = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_float, ctypes.c_int
    block, pack_into = ctypes.create_string_buffer(24), struct.Struct("QQfi").pack_into
    table = (ctypes.c_void_p * 4)(*(ctypes.addressof(block) + offset for offset in (0, 8, 16, 20)))

    def with_types() -> None:
        for y, x, a, n in batch:
            launch(config, function, ((y, x, a, n), types), 0)

    def packed_by_hand() -> None:
        address = ctypes.addressof(table)
        for y, x, a, n in batch:
            pack_into(block, 0, y, x, a, n)
            launch(config, function, address, 0)

    yield "cuda.bindings, values and types", with_types
    yield "cuda.bindings, packed by hand", packed_by_hand


def _cupy(ctx: rawcuda.Context, _kernel: rawcuda.Kernel, buffers: list[rawcuda.Buffer]) -> Candidates:
    import cupy

    raw_kernel = cupy.RawModule(path=str(ptx_path("vector"))).get_function(SYMBOL)
    memories = [cupy.cuda.UnownedMemory(buffer.address, buffer.nbytes, buffer) for buffer in buffers]
    arrays = [cupy.ndarray(THREADS, np.float32, cupy.cuda.MemoryPointer(memory, 0)) for memory in memories]
    batch, grid, block = _batch(arrays, np.float32, np.int32), (1,), (THREADS,)
    handle = ctx.stream.handle
    stream = cupy.cuda.Stream.from_external(type("Ours", (), {"__cuda_stream__": lambda _: (0, handle)})())

    def through(launch: Any) -> Callable[[], None]:
        def candidate() -> None:
            with stream:
                for arguments in batch:
                    launch(grid, block, arguments)

        return candidate

    yield "CuPy RawKernel, ready-made scalars", through(raw_kernel)
    yield "CuPy Function, ready-made scalars", through(raw_kernel.kernel)
