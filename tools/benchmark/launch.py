"""The host's cost of one launch, and the device memory that launching on tensors keeps in use."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rawcuda
from rawcuda import raw
from rawcuda.core.launch.accelerator import describe_launch_path
from rawcuda.shipped import ptx_path
from tools.benchmark.launch_forms import ALL_FORMS, BATCH, Workload, from_c, on_buffers
from tools.benchmark.measure import Result, Target, interleaved

ROUNDS = 101
C_LOOP, BUFFERS, TENSORS, CUPY = "C loop", "rawcuda, buffers", "rawcuda, tensors", "rawcuda, CuPy arrays"
TRITON = "Triton's compiled launcher"

# For each number of arguments, this has how many are pointers, and the targets for buffers and for tensors.
SIZES = {4: (3, 1.15, 1.45), 20: (8, 1.3, 1.9), 60: (24, None, None)}


def run(arguments: int) -> Result:
    pointers, buffer_target, tensor_target = SIZES[arguments]
    forms: dict[str, Callable[[], object]] = {}
    notes = [f"rawcuda's launches go through {describe_launch_path()}"]
    with _workload(pointers, arguments - pointers) as work:
        for make_forms in ALL_FORMS:
            try:
                forms.update(make_forms(work))
            except ModuleNotFoundError as error:
                notes.append(f"not measured: {error.name} is not installed")
        if idle := [name for name, form in forms.items() if not work.has_run(form)]:
            raise SystemExit(f"{idle} launched nothing")
        seconds = interleaved(forms, ROUNDS, work.ctx.synchronize)

    ratios = [
        (BUFFERS, C_LOOP, buffer_target),
        (TENSORS, C_LOOP, tensor_target),
        (CUPY, "CuPy", 1),
        (f"{TENSORS}, no accelerator", TRITON, 1),
        (f"{CUPY}, no accelerator", TRITON, 1),
        (f"{TENSORS}, stream object", "Triton's JIT", 1.5),
    ]
    targets = [
        Target(f"({ours}) over ({other})", seconds[ours] / seconds[other], at_most)
        for ours, other, at_most in ratios
        if at_most and ours in seconds and other in seconds
    ]
    for ours in filter(seconds.__contains__, (BUFFERS, TENSORS, CUPY)):
        extra = (seconds[f"{ours}, one-shot"] - seconds[ours]) / seconds[C_LOOP]
        targets.append(Target(f"what one-shot adds to ({ours}), in C launches,", extra, 0.15))
    title = f"A launch with {arguments} arguments, {pointers} of them pointers; {ROUNDS} batches of {BATCH}"
    return Result(title, "us", {name: value / BATCH * 1e6 for name, value in seconds.items()}, targets, notes)


def run_graph() -> Result:
    with _workload(3, 1) as work:
        forms = dict([*from_c(work), *on_buffers(work)])
        with work.ctx.capture() as graph:
            forms[BUFFERS]()
        cu, stream = raw.load("cuda").unchecked, work.ctx.stream.handle

        def to_completion(queue: Callable[[], object]) -> Callable[[], object]:
            return lambda: (queue(), cu.cuStreamSynchronize(stream))

        forms = {C_LOOP: forms[C_LOOP], BUFFERS: forms[BUFFERS], "rawcuda, a graph": graph.launch}
        seconds = interleaved({name: to_completion(queue) for name, queue in forms.items()}, ROUNDS)
    return Result(
        f"{BATCH} launches, to completion, median of {ROUNDS}",
        "us",
        {name: value * 1e6 for name, value in seconds.items()},
        [Target("the graph over the C loop", seconds["rawcuda, a graph"] / seconds[C_LOOP], 0.45)],
    )


def run_memory() -> Result:
    """Measure PyTorch's peak in a loop that launches on each new activation and then drops it."""
    import torch

    with rawcuda.Context(driver="cuda") as ctx:
        scale = ctx.load(ptx_path("vector")).kernels["scale"]
        weight = torch.eye(1024, device="cuda")

        def peak_mib(argument: Callable[[Any], object], stream: Callable[[], object]) -> float:
            ctx.synchronize()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            h = torch.ones(1 << 16, 1024, device="cuda")
            for _ in range(64):
                h = h @ weight
                scale.launch(argument(h), 1.0, h.numel(), elements=h.numel(), stream=stream())
            return float(torch.cuda.max_memory_reserved() / 2**20)

        figures = {
            "data_ptr()": peak_mib(torch.Tensor.data_ptr, torch.cuda.current_stream),
            'the tensor, stream="current"': peak_mib(lambda h: h, lambda: "current"),
            "the tensor, a stream object": peak_mib(lambda h: h, torch.cuda.current_stream),
            "the tensor, ctx.stream": peak_mib(lambda h: h, lambda: None),
        }
    worst = Target("the worst over data_ptr()", max(figures.values()) / figures["data_ptr()"], 1)
    return Result("PyTorch's peak over 64 layers with activations of 256 MiB", "MiB", figures, [worst])


@contextmanager
def _workload(pointers: int, integers: int) -> Iterator[Workload]:
    with rawcuda.Context(driver="cuda") as ctx, ctx.activate(), tempfile.TemporaryDirectory() as folder:
        yield Workload(ctx, pointers, integers, Path(folder))
