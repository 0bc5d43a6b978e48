"""List a module's kernels and globals, and say whether the driver can load it. It needs no GPU."""

from __future__ import annotations

import argparse
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import rawcuda
from rawcuda.cli import options
from rawcuda.core.extension import api_of
from rawcuda.core.loading.image import Binary, identify, read_source
from rawcuda.nvrtc import compile_ptx, is_cuda_source
from rawcuda.ptx import Function
from rawcuda.ptx.names import source_name
from rawcuda.ptx.parser import describe
from rawcuda.ptx.source import ELF_MAGIC, Source
from rawcuda.ptx.variables import IDENTIFIER
from rawcuda.text import counted

JSON_FORMAT = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", type=Path, help="PTX, a cubin, a fatbin or, with NVRTC, a .cu file"
    )
    options.add_device(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    file = arguments.file
    _, data = read_source(compile_ptx(file, options=["-lineinfo"]) if is_cuda_source(file) else file)
    image = identify(arguments.file.name, data)
    report = {
        "format": JSON_FORMAT,
        **(_binary_report(image) if isinstance(image, Binary) else _ptx_report(image)),
    }
    report["loading"] = _try_loading(arguments, data)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(image.name, report)


def _print_report(name: str, report: dict[str, Any]) -> None:
    print(f"{options.printable(name)}: {report['kind']}")
    for heading, row in [("kernels", _kernel_row), ("globals", _global_row)]:
        members = report[heading]
        if members is None:
            print(f"{heading}: they are compressed, and cannot be listed")
        else:
            print(f"{heading}:" if members else f"{heading}: none")
        options.print_table([[*map(options.printable, row(member))] for member in members or ()], "  ")
    driver, loads, problem = report["loading"].values()
    if not driver:
        print(f"not tried: {problem}")
    else:
        print(f"{driver} can load it" if loads else f"{driver} cannot load it: {problem}")


def _ptx_report(source: Source) -> dict[str, Any]:
    description = describe(source)
    # Debug sections mention every global, so they are left out. A used global has a second mention besides
    # its declaration.
    mentions = Counter(re.findall(IDENTIFIER, source.code.partition(".section")[0]))
    return {
        "kind": "PTX {}.{} for {}".format(*description.version, ", ".join(description.target)),
        "kernels": [
            _kernel_report(symbol, kernel)
            for symbol, kernel in description.kernels.by_symbol.items()
            if kernel.has_body
        ],
        "globals": [
            _global_report(variable.name, variable.nbytes)
            | {
                "type": f".{variable.space} .{variable.type}"
                + "".join(f"[{n or ''}]" for n in variable.shape),
                "is_used": mentions[variable.name] > 1,
            }
            for variable in description.globals.by_symbol.values()
        ],
    }


def _binary_report(image: Binary) -> dict[str, Any]:
    return {
        "kind": "a cubin" if image.data.startswith(ELF_MAGIC) else "a fatbin",
        "kernels": image.kernels and [_kernel_report(symbol, None) for symbol in image.kernels],
        "globals": None
        if image.variables is None
        else [_global_report(*pair) for pair in image.variables.items()],
    }


def _kernel_report(symbol: str, declared: Function | None) -> dict[str, Any]:
    """Describe a kernel by the C++ types in its mangled name, or else by its PTX declaration, if any."""
    name = source_name(symbol)
    parameters = name.parameters
    if parameters is None and declared:
        parameters = tuple(p.type + "".join(f"[{length}]" for length in p.shape) for p in declared.parameters)
    return {
        "name": name.short,
        "symbol": symbol,
        "signature": f"{name.short}({'?' if parameters is None else ', '.join(parameters)})",
        "parameter_bytes": declared and [parameter.nbytes for parameter in declared.parameters],
    }


def _global_report(symbol: str, nbytes: int | None) -> dict[str, Any]:
    return {
        "name": source_name(symbol).short,
        "symbol": symbol,
        "nbytes": nbytes,
        "type": None,
        "is_used": None,
    }


def _kernel_row(kernel: dict[str, Any]) -> list[str]:
    return [kernel["signature"], "" if kernel["symbol"] == kernel["name"] else kernel["symbol"]]


def _global_row(variable: dict[str, Any]) -> list[str]:
    size = counted(variable["nbytes"], "byte") if variable["nbytes"] else "no size"
    remark = "no instruction uses it, so writing it changes nothing" if variable["is_used"] is False else ""
    return [variable["name"], size, variable["type"] or "", remark]


def _try_loading(arguments: argparse.Namespace, data: bytes) -> dict[str, Any]:
    """Report whether the driver loads the image. `loads` is None if there is no driver to ask."""
    try:
        ctx = rawcuda.Context(arguments.device, driver=arguments.driver)
    except (rawcuda.DriverError, rawcuda.CudaError) as error:
        return {"driver": None, "loads": None, "problem": str(error)}
    driver = f"{ctx.device.name} ({api_of(ctx.device).driver.location})"
    with ctx:
        try:
            ctx.load(data)
        except rawcuda.CudaError as error:
            return {
                "driver": driver,
                "loads": False,
                "problem": str(error).removeprefix("cannot load the image: "),
            }
    return {"driver": driver, "loads": True, "problem": None}
