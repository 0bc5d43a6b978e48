"""Launch a kernel once or many times, print its time, and save results."""

from __future__ import annotations

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

import rawcuda
from rawcuda.cli import npy, options, words
from rawcuda.errors import ArgumentError
from rawcuda.nvrtc import image_at

FORMAT = 1

_EXAMPLE = """
For example:
  rawcuda run vector.ptx axpy y.npy x.npy 2.5 1000 --elements 1000 --save 1=result.npy"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, f"{words.FORMS}\n{_EXAMPLE}"
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="PTX, a cubin, a fatbin or, with NVRTC, a .cu file")
    add("kernel", metavar="KERNEL")
    add("values", metavar="VALUE", nargs="*", default=[], help="the kernel's arguments")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--grid", type=words.dimensions, metavar="X[xY[xZ]]", help="default: 1")
    size.add_argument("--elements", type=int, metavar="N", help="have at least N threads")
    add("--block", type=words.dimensions, metavar="X[xY[xZ]]", help="default: 1, or with --elements the best")
    add("--shared-bytes", type=int, default=0, metavar="N", help="dynamic shared memory")
    add(
        "--types",
        metavar="TEXT",
        help='the C++ parameters of an extern "C" kernel, such as "float* x, int n"',
    )
    each: dict[str, Any] = {"type": words.assignment, "action": "append", "default": []}
    add("--set", metavar="GLOBAL=VALUE", help="write a global", **each)
    add("--point", metavar="GLOBAL=VALUE", help="point a global at a buffer", **each)
    add(
        "--save",
        metavar="WHAT=FILE.npy",
        help="save argument number WHAT, from 1, or a global or its --point target",
        **each,
    )
    add("--repeat", type=int, default=1, metavar="N", help="launch N times")
    add("--timeout", type=float, metavar="SECONDS", help="give up on a kernel that does not end")
    options.add_debug(parser)
    options.add_device(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.repeat < 1:
        raise ArgumentError(f"--repeat takes 1 or more, got {arguments.repeat}")
    paths = [Path(path) for _, path in arguments.save]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ArgumentError("--save names one file twice")
    # No file is replaced until all of them have been written.
    with ExitStack() as outputs, options.open_context(arguments) as ctx:
        files = [outputs.enter_context(npy.replacing(path)) for path in paths]
        module = ctx.load(image_at(arguments.file, ctx.device))
        kernel = module.kernels[arguments.kernel]
        kernel = kernel.typed(arguments.types) if arguments.types else kernel
        values = [words.value_of(word, ctx, uploads=True) for word in arguments.values]
        for name, word in arguments.set:
            module.globals[name].write(words.value_of(word, ctx, uploads=False))
        for name, word in arguments.point:
            module.globals[name].point_to(words.value_of(word, ctx, uploads=True))
        pointed = [module.globals[name] for name, _ in arguments.point]
        results = [_result(what, values, module) for what, _ in arguments.save]

        milliseconds = _launch(ctx, kernel, values, arguments) / arguments.repeat
        for result, file, path in zip(results, files, paths, strict=True):
            _save(result.target() if result in pointed else result, file, path)
            file.flush()

    if arguments.json:
        report = {"kernel": kernel.signature, "launches": arguments.repeat, "milliseconds_each": milliseconds}
        print(json.dumps({"format": FORMAT, **report, "saved": [*map(str, paths)]}, indent=2))
    else:
        print(
            f"{kernel.signature}: {milliseconds:.4g} ms"
            + f" each, over {arguments.repeat:,} launches" * (arguments.repeat > 1)
        )


def _launch(
    ctx: rawcuda.Context, kernel: rawcuda.Kernel, values: list[Any], arguments: argparse.Namespace
) -> float:
    size: dict[str, Any] = {"elements": arguments.elements, "block": arguments.block}
    if arguments.elements is None:
        size = {"grid": arguments.grid or 1, "block": arguments.block or 1}
    launch = kernel.prepare(**size, shared_bytes=arguments.shared_bytes)
    start = ctx.stream.record()
    for _ in range(arguments.repeat):
        launch(*values)
    end = ctx.stream.record()
    ctx.synchronize(arguments.timeout)
    return end.milliseconds_since(start)


def _result(what: str, values: list[Any], module: rawcuda.Module) -> rawcuda.Buffer | rawcuda.Global:
    """Checked now, so that a mistake costs no run."""
    if not what.isdecimal():
        return module.globals[what]
    value = values[int(what) - 1] if 0 < int(what) <= len(values) else None
    if type(value) is not rawcuda.Buffer:
        raise ArgumentError(
            f"--save {what}: argument {what} is no buffer of numbers, of the {len(values)} given"
        )
    return value


def _save(result: rawcuda.Buffer | rawcuda.Global | None, file: IO[bytes], path: Path) -> None:
    if isinstance(result, rawcuda.Global):
        np.save(file, result.read())
    elif type(result) is rawcuda.Buffer:
        npy.download(result, file, path.name)
    else:
        raise ArgumentError(f"{path} cannot hold what its global points to now, which is {result!r}")
