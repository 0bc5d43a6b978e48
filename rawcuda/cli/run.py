"""Launch a kernel once or many times, print its time, and save results."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

import rawcuda
from rawcuda import atomic_file
from rawcuda.cli import npy, options
from rawcuda.cli.values import VALUE_HELP, parse_assignment, parse_dimensions, parse_value
from rawcuda.core.types.dtypes import canonical
from rawcuda.errors import ArgumentError
from rawcuda.nvrtc import load_file

JSON_FORMAT = 1
# A timed launch takes about twice as long, which must not use up the --timeout of a long run.
_MAX_TIMED_LAUNCHES = 4096

_EXAMPLE = """
For example:
  rawcuda run vector.ptx axpy y.npy x.npy 2.5 1000 --elements 1000 --save 1=result.npy"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = f"{VALUE_HELP}\n{_EXAMPLE}"
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="PTX, a cubin, a fatbin or, with NVRTC, a .cu file")
    add("kernel", metavar="KERNEL")
    add("values", metavar="VALUE", nargs="*", default=[], help="the kernel's arguments")
    size = parser.add_mutually_exclusive_group()
    size.add_argument(
        "--grid", type=parse_dimensions, metavar="X[xY[xZ]]", help="the number of blocks (default: 1)"
    )
    size.add_argument("--elements", type=int, metavar="N", help="choose a grid with at least N threads")
    add(
        "--block",
        type=parse_dimensions,
        metavar="X[xY[xZ]]",
        help="the threads in a block (default: 1, or with --elements the size of highest occupancy)",
    )
    add("--shared-bytes", type=int, default=0, metavar="N", help="the bytes of dynamic shared memory")
    add(
        "--types",
        metavar="TEXT",
        help='the C++ parameters of an extern "C" kernel, such as "float* x, int n"',
    )
    repeatable: dict[str, Any] = {"type": parse_assignment, "action": "append", "default": []}
    add("--set", metavar="GLOBAL=VALUE", help="write a global", **repeatable)
    add("--point", metavar="GLOBAL=VALUE", help="point a global at a buffer", **repeatable)
    add(
        "--save",
        metavar="WHAT=FILE.npy",
        help="save an argument (WHAT is its number, from 1) or a global (WHAT is its name)",
        **repeatable,
    )
    add("--repeat", type=int, default=1, metavar="N", help="launch N times")
    add("--timeout", type=float, metavar="SECONDS", help="fail if the launches take longer than this")
    options.add_debug(parser)
    options.add_device(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    paths = [Path(path) for _, path in arguments.save]
    _check_options(arguments, paths)
    with options.open_context(arguments) as ctx:
        module = load_file(ctx, arguments.file)
        kernel = module.kernels[arguments.kernel]
        kernel = kernel.typed(arguments.types) if arguments.types else kernel
        values = [parse_value(word, ctx, on_device=True) for word in arguments.values]
        for name, word in arguments.set:
            module.globals[name].write(parse_value(word, ctx, on_device=False))
        targets = {}
        for name, word in arguments.point:
            targets[module.globals[name]] = target = parse_value(word, ctx, on_device=True)
            module.globals[name].point_to(target)
        results = [_find_result(what, values, module, targets) for what, _ in arguments.save]

        milliseconds = _launch(ctx, kernel, values, arguments)
        with ExitStack() as outputs:  # No file is replaced until all of them have been written.
            for result, path in zip(results, paths, strict=True):
                file = outputs.enter_context(atomic_file.replacing(path))
                _save(result.target() if result in targets else result, file, path)
                file.flush()

    if arguments.json:
        report = {"kernel": kernel.signature, "launches": arguments.repeat, "milliseconds_each": milliseconds}
        print(json.dumps({"format": JSON_FORMAT, **report, "saved": [*map(str, paths)]}, indent=2))
    else:
        each = f" each, over {arguments.repeat:,} launches" if arguments.repeat > 1 else ""
        print(f"{kernel.signature}: {milliseconds:.4g} ms{each}")


def _launch(
    ctx: rawcuda.Context, kernel: rawcuda.Kernel, values: list[Any], arguments: argparse.Namespace
) -> float:
    """Launch the kernel --repeat times, wait for it, and return the device's milliseconds for each launch."""
    size: dict[str, Any] = {"elements": arguments.elements, "block": arguments.block}
    if arguments.elements is None:
        size = {"grid": arguments.grid or 1, "block": arguments.block or 1}
    launch = partial(kernel.prepare(**size, shared_bytes=arguments.shared_bytes), *values)
    timed = min(arguments.repeat, _MAX_TIMED_LAUNCHES)
    with nullcontext() if arguments.timeout is None else _time_limit(arguments.timeout, kernel.name):
        for _ in range(arguments.repeat - timed):
            launch()
        # The saved results depend on the number of launches, so there can be no more for a warm-up.
        measurement = rawcuda.measure(launch, stream=ctx.stream, runs=timed, warmup=False)
        ctx.synchronize()
    return measurement.mean_ms


@contextmanager
def _time_limit(seconds: float, kernel_name: str) -> Iterator[None]:
    """End the process with status 1 if the block takes longer than this.

    An exception cannot do that, since a launch blocks inside the driver once the launch queue is full.
    """

    def give_up() -> None:
        try:
            options.print_error(
                f"the device is still busy after {seconds:g} s with {kernel_name}, so no file was saved"
            )
            sys.stdout.flush()
        finally:
            os._exit(1)

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()  # If it has just fired, we must not start on the output files.


def _check_options(arguments: argparse.Namespace, paths: list[Path]) -> None:
    if arguments.repeat < 1:
        raise ArgumentError(f"--repeat takes 1 or more, got {arguments.repeat}")
    if arguments.timeout is not None and not arguments.timeout >= 0:
        raise ArgumentError(f"--timeout takes 0 or more seconds, got {arguments.timeout:g}")
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise ArgumentError("--save names one file twice; give each result its own file")
    for path in paths:
        atomic_file.check_replaceable(path)


def _find_result(
    what: str, values: list[Any], module: rawcuda.Module, targets: dict[rawcuda.Global, Any]
) -> rawcuda.Buffer | rawcuda.Global:
    """Return what `--save WHAT=` names. Call this before the launch, so that a mistake changes nothing."""
    if not re.fullmatch("[0-9]{1,9}", what):
        variable = module.globals[what]
        if isinstance(targets.get(variable), rawcuda.trees.Tree):
            raise ArgumentError(f"--save {what}: it points to a tree, which a .npy file cannot hold")
        return variable
    value = values[int(what) - 1] if 0 < int(what) <= len(values) else None
    if type(value) is not rawcuda.Buffer:
        raise ArgumentError(
            f"--save {what}: argument {what} is no buffer of numbers; the kernel was given {len(values)}"
        )
    return value


def _save(result: rawcuda.Buffer | rawcuda.Global | None, file: IO[bytes], path: Path) -> None:
    if isinstance(result, rawcuda.Global):
        value = np.asarray(result.read())
        np.save(file, value.view(canonical(value.dtype)))
    elif type(result) is rawcuda.Buffer:
        npy.download(result, file, path.name)
    else:
        raise rawcuda.Error(
            f"the kernel ran, but no file was saved: {options.printable(str(path))} cannot hold what its "
            f"global points to now, which is {result!r}"
        )
