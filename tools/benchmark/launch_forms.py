"""The ways to launch one small kernel, from rawcuda and from its peers."""

from __future__ import annotations

import ctypes
import os
import runpy
import struct
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import rawcuda
from rawcuda import raw

BATCH, THREADS = 100, 32

Forms = Iterator[tuple[str, Callable[[], object]]]


class Workload:
    """A kernel that takes `float` pointers and then `int`s, and stores its last argument through its first.

    Every form launches it `BATCH` times, and all of the arguments change from one launch to the next.
    """

    def __init__(self, ctx: rawcuda.Context, pointers: int, integers: int, folder: Path) -> None:
        self.ctx, self.pointers, self.integers, self.folder = ctx, pointers, integers, folder
        self.names = [f"a{index}" for index in range(pointers + integers)]
        # The name is mangled as a C++ compiler would, so that rawcuda checks each array's dtype.
        self.symbol = f"_Z5storePf{'S_' * (pointers - 1)}{'i' * integers}"
        parameters = ", ".join(f".param .u{64 if i < pointers else 32} {a}" for i, a in enumerate(self.names))
        self.path = folder / "store.ptx"
        self.path.write_text(
            f".version 8.0\n.target sm_75\n.address_size 64\n.visible .entry {self.symbol}({parameters}) {{\n"
            f".reg .b64 p; .reg .b32 v; ld.param.u64 p, [a0]; ld.param.u32 v, [{self.names[-1]}];\n"
            "st.global.u32 [p], v; ret; }\n"
        )
        self.kernel = ctx.load(self.path).kernels["store"]
        self.buffers = [ctx.zeros(THREADS, np.float32) for _ in range(pointers)]
        self.outputs = [self.buffers[(BATCH - 1) % pointers]]  # A batch's last launch writes to one of these.
        self._last_value = 3 + 2 * (BATCH - 1 + integers - 1)

    def share(self, arrays: Sequence[object]) -> None:
        """Have `has_run` look at another library's arrays too."""
        self.outputs.append(self.ctx.as_buffer(arrays[(BATCH - 1) % self.pointers]))

    def has_run(self, form: Callable[[], object]) -> bool:
        """Return whether a form really does the last launch of its batch."""
        for output in self.outputs:
            output.fill(0)
        self.ctx.synchronize()
        form()
        self.ctx.synchronize()
        return any(output.download().view(np.int32)[0] == self._last_value for output in self.outputs)

    def loop(
        self, call: str, arrays: Sequence[object], integer: Any = int, **names: Any
    ) -> Callable[[], None]:
        """Return a function that runs the statement `call` for a batch, with `{}` replaced by the arguments.

        The arguments are made beforehand, and spelled out in the call as a user would write them.
        """
        batch = [
            (
                *(arrays[(i + k) % self.pointers] for k in range(self.pointers)),
                *(integer(3 + 2 * (i + k)) for k in range(self.integers)),
            )
            for i in range(BATCH)
        ]
        listed = ", ".join(self.names)
        exec(f"def run():\n for {listed} in batch: {call.format(listed)}", names := names | {"batch": batch})
        run: Callable[[], None] = names["run"]
        return run

    def python_kernel(self) -> rawcuda.Kernel:
        """Return a copy of the kernel whose launches do not use the C accelerator."""
        kernel = self.ctx.load(self.path).kernels["store"]
        with mock.patch.dict(os.environ, RAWCUDA_ACCELERATOR="0"):
            kernel.prepare(grid=1, block=THREADS)
        return kernel


def from_c(work: Workload) -> Forms:
    source, library = Path(__file__).with_name("launch_loop.c"), work.folder / "loop.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    loop = ctypes.CDLL(str(library)).launch_loop
    loop.argtypes = [*[ctypes.c_void_p] * 4, *[ctypes.c_int] * 3]
    launch = raw.load("cuda").driver.resolve("cuLaunchKernelEx", 11060, None)
    addresses = (ctypes.c_void_p * work.pointers)(*(buffer.address for buffer in work.buffers))

    def on(stream: int) -> Callable[[], object]:
        config = ctypes.byref(raw.CUlaunchConfig(1, 1, 1, THREADS, 1, 1, 0, stream))
        arguments = launch, config, work.kernel.handle, addresses, work.pointers, work.integers, BATCH
        return lambda: loop(*arguments)

    yield "C loop", on(work.ctx.stream.handle)
    yield "C loop, default stream", on(raw.CU_STREAM_LEGACY)


def on_buffers(work: Workload) -> Forms:
    for suffix, kernel in [("", work.kernel), (", no accelerator", work.python_kernel())]:
        prepared = kernel.prepare(grid=1, block=THREADS)
        yield f"rawcuda, buffers{suffix}", work.loop("prepared({})", work.buffers, prepared=prepared)
        yield (
            f"rawcuda, buffers, one-shot{suffix}",
            work.loop("kernel.launch({}, grid=1, block=32)", work.buffers, kernel=kernel),
        )


def _on_current_stream(work: Workload, what: str, arrays: Sequence[object]) -> Forms:
    work.share(arrays)
    for suffix, kernel in [("", work.kernel), (", no accelerator", work.python_kernel())]:
        prepared = kernel.prepare(grid=1, block=THREADS, stream="current")
        yield f"rawcuda, {what}{suffix}", work.loop("prepared({})", arrays, prepared=prepared)
        yield (
            f"rawcuda, {what}, one-shot{suffix}",
            work.loop("kernel.launch({}, grid=1, block=32, stream='current')", arrays, kernel=kernel),
        )


def on_tensors(work: Workload) -> Forms:
    import torch

    tensors = [torch.zeros(THREADS, device="cuda") for _ in range(work.pointers)]
    yield from _on_current_stream(work, "tensors", tensors)
    for suffix, kernel in [("", work.kernel), (", no accelerator", work.python_kernel())]:
        call = "kernel.launch({}, grid=1, block=32, stream=torch.cuda.current_stream())"
        yield f"rawcuda, tensors, stream object{suffix}", work.loop(call, tensors, kernel=kernel, torch=torch)
    call = "kernel.launch({}, grid=1, block=32)"
    yield "rawcuda, tensors, ctx.stream", work.loop(call, tensors, kernel=work.kernel)

    # Triton reads a kernel's source from its file.
    (path := work.folder / "store.py").write_text(
        f"import triton, triton.language as tl\n@triton.jit\ndef store({', '.join(work.names)}):\n"
        f"    tl.store(a0, {work.names[-1]}.to(tl.float32, bitcast=True))\n"
    )
    store = runpy.run_path(str(path))["store"]
    compiled = store[(1,)](*tensors, *[3] * work.integers, num_warps=1)
    yield "Triton's compiled launcher", work.loop("run_it({})", tensors, run_it=compiled[(1, 1, 1)])
    yield "Triton's JIT", work.loop("store[(1,)]({}, num_warps=1)", tensors, store=store)


def on_cupy_arrays(work: Workload) -> Forms:
    import cupy

    arrays = [cupy.zeros(THREADS, np.float32) for _ in range(work.pointers)]
    yield from _on_current_stream(work, "CuPy arrays", arrays)
    kernel = cupy.RawModule(path=str(work.path)).get_function(work.symbol)
    yield "CuPy", work.loop("kernel((1,), (32,), ({}))", arrays, np.int32, kernel=kernel)


def from_cuda_core(work: Workload) -> Forms:
    from cuda.core import Device, LaunchConfig, ObjectCode, Stream, launch

    Device().set_current()
    names = {
        "launch": launch,
        "kernel": ObjectCode.from_ptx(work.path.read_bytes()).get_kernel(work.symbol),
        "stream": Stream.from_handle(work.ctx.stream.handle),
        "config": LaunchConfig(grid=1, block=THREADS),
    }
    addresses = [buffer.address for buffer in work.buffers]
    call = "launch(stream, config, kernel, {})"
    yield "cuda.core, unchecked addresses", work.loop(call, addresses, np.int32, **names)


def from_cuda_bindings(work: Workload) -> Forms:
    from cuda.bindings import driver

    config = driver.CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.hStream = THREADS, driver.CUstream(work.ctx.stream.handle)
    block = (ctypes.c_uint64 * len(work.names))()
    table = (ctypes.c_void_p * len(block))(*(ctypes.addressof(block) + 8 * i for i in range(len(block))))
    names = {
        "pack_into": struct.Struct("N" * work.pointers + "i4x" * work.integers).pack_into,
        "launch": driver.cuLaunchKernelEx,
        "function": driver.CUfunction(work.kernel.handle),
        "address": ctypes.addressof(table),
    }
    addresses = [buffer.address for buffer in work.buffers]
    call = "pack_into(block, 0, {}); launch(config, function, address, 0)"
    yield (
        "cuda.bindings, packed by hand",
        work.loop(call, addresses, config=config, block=block, table=table, **names),
    )


ALL_FORMS = (from_c, on_buffers, on_tensors, on_cupy_arrays, from_cuda_core, from_cuda_bindings)
