"""The adapter for cuda.core's `launch`. It was tested with cuda.core 1.2.

cuda.core has no hook for launches, and its `Kernel` does not lead back to any source. So `Program` is bound
to a subclass that remembers what it compiled, and `launch` to a function that finds a kernel among those.
"""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ctypes import _SimpleCData
from functools import partial
from typing import Any

import cuda.core as core
import numpy as np

from rawcuda import raw
from rawcuda.core.extension import LaunchOptions
from rawcuda.debug.libraries.checked_module import (
    Argument,
    CannotCheckError,
    CheckedModule,
    gpu_driver,
    refuse_capture,
    start_launch,
)
from rawcuda.debug.libraries.source_lines import with_line_directive
from rawcuda.debug.mode.kernels.bounds import Bounds
from rawcuda.debug.mode.places import Place, here
from rawcuda.debug.mode.tally import TALLY

_Program, _launch = core.Program, core.launch
_NUMBER_TYPES = {bool: np.bool_, float: np.float64, complex: np.complex128}
# Object code is kept for good, because its kernels may outlive it. Asking for its handle would load it, so
# that waits for the first launch of an unknown kernel.
_compiled: list[tuple[Any, CheckedModule]] = []
_by_library: dict[int, tuple[Any, CheckedModule]] = {}


def attach() -> None:
    core.Program, core.launch = Program, launch


class Program(_Program):  # type: ignore[misc, valid-type]
    """A `cuda.core.Program` whose kernels can be checked."""

    def __init__(self, code: Any, code_type: Any, options: Any = None) -> None:
        super().__init__(code, code_type, options)
        self._get_ptx = partial(_ptx, code, str(code_type).lower(), options or core.ProgramOptions(), here())

    def compile(self, target_type: Any, name_expressions: Any = (), *rest: Any, **options: Any) -> Any:
        result = super().compile(target_type, name_expressions, *rest, **options)
        if result.code_type in ("cubin", "ptx"):
            _compiled.append((result, CheckedModule(partial(self._get_ptx, tuple(name_expressions)))))
        return result


def launch(stream: Any, config: Any, kernel: Any, *kernel_args: Any) -> None:
    """Do what `cuda.core.launch` does, with debug mode's checks."""
    symbol = "a kernel of cuda.core"
    try:
        cu, handle = gpu_driver(core.Device().device_id), int(kernel.handle)
        cu.cuKernelGetName(name := ctypes.c_char_p(), handle)
        symbol = (name.value or b"").decode()
        if not isinstance(stream, core.Stream):
            raise CannotCheckError("cuda.core was given a graph builder or another library's stream")
        refuse_capture(cu, queue := int(stream.handle))
        (module := _module_of(cu, handle)).load(cu)
        if module.has_variables:
            raise CannotCheckError("the module has variables, which cuda.core would not find in a copy of it")
        cu.cuKernelGetFunction(original := raw.CUfunction(), handle)
        start = partial(start_launch, cu, _options(config), queue)
        module.launch(cu, symbol, list(_arguments(kernel_args)), queue, start, int(original))
        return
    except CannotCheckError as reason:
        TALLY.add_launch(symbol, str(reason))
    _launch(stream, config, kernel, *kernel_args)


def _module_of(cu: raw.Api, kernel: int) -> CheckedModule:
    cu.cuKernelGetLibrary(library := raw.CUlibrary(), kernel)
    while int(library) not in _by_library and _compiled:
        code, _ = entry = _compiled.pop()
        with suppress(Exception):  # Code for another GPU, or code that needs linking, does not load.
            _by_library[int(code.handle)] = entry
    if int(library) not in _by_library:
        raise CannotCheckError("the kernel did not come straight from a cuda.core.Program")
    return _by_library[int(library)][1]


def _options(config: Any) -> LaunchOptions:
    # With clusters, cuda.core counts the grid in clusters.
    grid = [count * size for count, size in zip(config.grid, config.cluster or (1, 1, 1), strict=True)]
    return LaunchOptions(
        grid, config.block, config.shmem_size, cooperative=config.is_cooperative, cluster=config.cluster
    )


def _arguments(values: Sequence[Any]) -> Iterator[Argument]:
    for number, value in enumerate(values, 1):
        name = str(number)
        if isinstance(value, core.Buffer):
            bounds = Bounds(int(value.handle), value.size, f"argument {name}, a Buffer")
            yield Argument.of_address(name, bounds.start)._replace(bounds=bounds)
        elif type(value) in _NUMBER_TYPES:
            yield Argument(name, _NUMBER_TYPES[type(value)](value).tobytes())
        elif isinstance(value, int):
            yield Argument.of_address(name, value)
        elif isinstance(value, np.number | np.bool_):
            yield Argument(name, value.tobytes())
        elif isinstance(value, _SimpleCData):
            yield Argument(name, bytes(value))
        else:
            raise CannotCheckError(f"rawcuda does not know how cuda.core passes a {type(value).__name__}")


def _ptx(code: Any, code_type: str, options: Any, made: Place, instances: Sequence[str]) -> bytes:
    if code_type == "ptx":
        return code.encode() if isinstance(code, str) else bytes(code)
    if code_type != "c++":
        raise CannotCheckError("the program is neither CUDA C++ nor PTX")
    options = dataclasses.replace(options, lineinfo=not options.debug)
    try:
        return bytes(_Program(with_line_directive(code, made), "c++", options).compile("ptx", instances).code)
    except Exception as error:  # cuda.core does not export the class of its compiler's errors.
        raise CannotCheckError("the kernel does not compile to PTX") from error
