"""What debug mode costs: on kernels of many kinds beside compute-sanitizer, and as a program grows."""

from __future__ import annotations

import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rawcuda
from rawcuda.shipped import ptx_path
from tools.benchmark.measure import Result, Target, interleaved

ALLOCATIONS, ROUNDS, SANITIZER_ROUNDS = 1000, 11, 3
# Most kernels work on this many values, as a square matrix or as rows of WIDTH.
SIDE, WIDTH = 1 << 14, 4096
ELEMENTS = SIDE * SIDE


class Case(NamedTuple):
    """One launch to time."""

    name: str
    kernel: rawcuda.Kernel
    arguments: tuple[object, ...]
    options: dict[str, Any]


def cases(ctx: rawcuda.Context) -> Iterator[Case]:
    """Yield the launches, which share three large arrays."""
    out, x, y = (ctx.alloc(ELEMENTS, np.float32) for _ in range(3))
    for buffer in (out, x, y):
        buffer.fill(0.5)
    kernels, halves, rows = (
        ctx.load(_cuda_ptx()).kernels,
        (x.view(np.float16), y.view(np.float16)),
        ELEMENTS // WIDTH,
    )

    def case(name: str, *arguments: object, **options: Any) -> Case:
        return Case(name.replace("_", " "), kernels[name], arguments, {"block": 256, **options})

    yield case("axpy", y, x, 0.0, ELEMENTS, grid=ELEMENTS // 256)
    yield case("naive_product", out, x, y, 2048, grid=(128, 128), block=(16, 16))
    yield case("tiled_product", out, x, y, 2048, grid=(64, 64), block=(32, 32))
    yield case("tensor_core_product", out, *halves, 4096, grid=(64, 64), block=(128, 4))
    yield case("softmax", out, x, WIDTH, grid=rows)
    yield case("layer_norm", out, x, y, y, 768, grid=ELEMENTS // 768 // 8)
    yield case("reduce", out, x, ELEMENTS, grid=4096, shared_bytes=1024)
    yield case("transpose", out, x, SIDE, grid=(SIDE // 32, SIDE // 32), block=(32, 8))
    yield case("convolve", out, x, SIDE, grid=(SIDE // 32, SIDE // 8), block=(32, 8))
    yield case("histogram", out.view(np.uint32), x.view(np.uint8), 1 << 29, grid=4096)
    sparse_rows, row_length = 1 << 21, 16
    starts = ctx.upload(np.arange(sparse_rows + 1, dtype=np.int32) * row_length)
    columns = ctx.upload(
        np.random.default_rng(0).integers(0, sparse_rows, sparse_rows * row_length, np.int32)
    )
    yield case("sparse_product", out, starts, columns, x, y, grid=sparse_rows // 256)
    table = ctx.upload(out.address + 4 * SIDE * np.arange(SIDE, dtype=np.uint64))
    yield case("scale_rows", table, 1.0, SIDE, grid=(4, SIDE))
    if importlib.util.find_spec("triton"):
        yield from _triton_cases(ctx, out, x, y)


def _triton_cases(
    ctx: rawcuda.Context, out: rawcuda.Buffer, x: rawcuda.Buffer, y: rawcuda.Buffer
) -> Iterator[Case]:
    major, minor = ctx.device.compute_capability
    for name, element, block, arguments, grid in [
        ("softmax", "fp32", WIDTH, (out, x, WIDTH), ELEMENTS // WIDTH),
        ("layer_norm", "fp16", WIDTH, (out, x, y, y, WIDTH), 2 * ELEMENTS // WIDTH),
        ("product", "fp16", 128, (out, x, y, 8192), (64, 64)),
    ]:
        compiled = _triton_kernel(name, element, block, 10 * major + minor)
        kernel = ctx.load(compiled.asm["ptx"].encode()).kernels[name]
        options = {
            "grid": grid,
            "block": 32 * compiled.metadata.num_warps,
            "shared_bytes": compiled.metadata.shared,
        }
        # Triton's kernels also take two pointers to scratch memory, which these do not use.
        yield Case(f"Triton's {name.replace('_', ' ')}", kernel, (*arguments, None, None), options)


@cache
def _cuda_ptx() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, ptx = Path(__file__).with_name("checked_kernels.cu"), Path(folder, "kernels.ptx")
        subprocess.run(
            ["nvcc", "-ptx", "-arch=compute_80", "-o", ptx, source], capture_output=True, check=True
        )
        return ptx.read_bytes()


@cache
def _triton_kernel(name: str, element: str, block: int, capability: int) -> Any:
    from tools.benchmark import checked_triton

    return checked_triton.compile_kernel(getattr(checked_triton, name), element, block, capability)


def to_completion(ctx: rawcuda.Context, case: Case) -> Callable[[], None]:
    """Return a function that launches a case, and waits for it."""
    launch = case.kernel.prepare(**case.options)

    def run() -> None:
        launch(*case.arguments)
        ctx.stream.synchronize()

    return run


def run() -> Result:
    """Time each kernel from its launch to its completion, with and without checks."""
    if not shutil.which("nvcc"):
        raise rawcuda.DriverError("it needs nvcc")
    with (
        rawcuda.Context(driver="cuda") as plain,
        rawcuda.Context(driver=rawcuda.debug.Debugger("cuda")) as checked,
    ):
        _others = [checked.alloc(4096, np.uint8) for _ in range(ALLOCATIONS)]
        seconds = {
            ours.name: interleaved(
                {"plain": to_completion(plain, theirs), "checked": to_completion(checked, ours)}, ROUNDS
            )
            for theirs, ours in zip(cases(plain), cases(checked), strict=True)
        }
    ratios = {name: times["checked"] / times["plain"] for name, times in seconds.items()}
    sanitized = {name: time / seconds[name]["plain"] for name, time in _under_sanitizer().items()}
    notes = [
        f"{name}: {times['plain'] * 1e3:.2f} ms plain"
        + (f"; {sanitized[name]:.1f} times under compute-sanitizer" if sanitized else "")
        for name, times in seconds.items()
    ]
    if sanitized:
        mean, worst = statistics.geometric_mean(sanitized.values()), max(sanitized.values())
        notes.append(f"compute-sanitizer: the geometric mean is {mean:.1f}, and the worst {worst:.1f}")
    else:
        notes.append("compute-sanitizer is missing, or cannot run here")
    targets = [
        Target("the geometric mean", statistics.geometric_mean(ratios.values()), 1.5),
        Target("the worst", max(ratios.values()), 2.5),
    ]
    title = f"Debug mode over plain, from launch to completion, with {ALLOCATIONS:,} live allocations"
    return Result(title, "times", ratios, targets, notes, shows_ratios=False)


def _under_sanitizer() -> dict[str, float]:
    if not shutil.which("compute-sanitizer"):
        return {}
    command = ["compute-sanitizer", sys.executable, "-m", __name__]
    printed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return next((dict(json.loads(line)) for line in printed.splitlines() if line.startswith("{")), {})


def run_growth() -> Result:
    """Time some work at ten times its size. This uses the CPU driver, since the work is the host's."""
    figures = {}
    for name, work in [
        ("explain each of 500 borrowed buffers", _explain_borrowed),
        ("launch on each of 500 borrowed buffers", _launch_on_borrowed),
        ("allocate, launch on and free each of 500 buffers", _launch_on_new),
        ("fill each of 500 slices, with races", _fill_slices),
    ]:
        seconds = interleaved({"usual": partial(work, 500), "larger": partial(work, 5000)}, 1)
        figures[name] = seconds["larger"] / seconds["usual"]
    target = Target("the worst growth, where a square law would give 100,", max(figures.values()), 20)
    return Result("Debug mode's growth at ten times the size", "times", figures, [target], shows_ratios=False)


def _debugged(**options: int) -> rawcuda.Context:
    return rawcuda.Context(driver=rawcuda.debug.Debugger("cpu", **options))


def _explain_borrowed(count: int) -> None:
    with rawcuda.Context(driver="cpu") as ctx:
        whole = ctx.alloc((count, 4), np.float32)
        for buffer in [ctx.borrow(whole[index].address, 4, np.float32) for index in range(count)]:
            rawcuda.explain(buffer.address + 4, ctx)


def _launch_on_borrowed(count: int) -> None:
    with rawcuda.Context(driver="cpu") as plain, _debugged() as ctx:
        whole, scale = (
            plain.upload(np.ones((count, 4), np.float32)),
            ctx.load(ptx_path("vector")).kernels["scale"],
        )
        for buffer in [ctx.borrow(whole[index].address, 4, np.float32) for index in range(count)]:
            scale.launch(buffer, 2, 4, grid=1, block=4)


def _launch_on_new(count: int) -> None:
    with _debugged() as ctx:
        scale, buffers = ctx.load(ptx_path("vector")).kernels["scale"], []
        for _ in range(count):
            buffers.append(ctx.alloc(4, np.float32))
            scale.launch(buffers[-1], 2, 4, grid=1, block=4)
        while buffers:
            buffers.pop().close()


def _fill_slices(count: int) -> None:
    with _debugged(races=True) as ctx:
        whole, streams = ctx.alloc(count, np.float32), [ctx.create_stream() for _ in range(2)]
        for index in range(count):
            whole[index].fill(1, stream=streams[index % 2])


if __name__ == "__main__":  # This part runs under compute-sanitizer.
    with rawcuda.Context(driver="cuda") as context:
        runs = {case.name: to_completion(context, case) for case in cases(context)}
        print(json.dumps(interleaved(runs, SANITIZER_ROUNDS)))
