"""The adapter for CuPy's `RawKernel` and `RawModule`. It was tested with CuPy 14.2.

CuPy has no hook for launches, so the two names are bound to subclasses. CuPy keeps only a cubin, so they
compile the source once more, to PTX, with CuPy's own compiler. CuPy then launches the checked function.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np
from cuda.pathfinder import find_nvidia_header_directory
from cupy.cuda import compiler, nvrtc

from rawcuda import raw
from rawcuda.debug.libraries.checked_module import (
    Argument,
    CannotCheckError,
    CheckedModule,
    gpu_driver,
    refuse_capture,
)
from rawcuda.debug.libraries.history.allocators import MAX_EVENTS, Allocator, AllocatorEvent
from rawcuda.debug.libraries.history.records import HISTORY
from rawcuda.debug.libraries.source_lines import with_line_directive
from rawcuda.debug.mode.places import Place, here
from rawcuda.debug.mode.tally import TALLY
from rawcuda.ptx.source import BINARY_MAGIC

_HEADERS = Path(cupy.__file__).parent / "_core" / "include"
_HEADER_FOLDERS = ("cupy/_cccl/cub", "cupy/_cccl/thrust", "cupy/_cccl/libcudacxx", ".")


def attach() -> None:
    cupy.RawKernel, cupy.RawModule = RawKernel, RawModule
    if HISTORY.is_on:
        # CuPy keeps its hooks for each thread, so this one sees only the thread that imported CuPy.
        HISTORY.allocators["CuPy"] = Allocator(_PoolHook().__enter__().events_at)


class _PoolHook(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """Records the arrays that CuPy's pool hands out and takes back."""

    name = "rawcuda"

    def __init__(self) -> None:
        self._events = deque[AllocatorEvent](maxlen=MAX_EVENTS)

    def malloc_postprocess(self, *, mem_ptr: int, size: int, **_: int) -> None:
        self._events.append(AllocatorEvent(mem_ptr, size, False, here()))

    def free_postprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
        self._events.append(AllocatorEvent(mem_ptr, mem_size, True, here()))

    def events_at(self, address: int) -> list[AllocatorEvent]:
        return [event for event in self._events.copy() if 0 <= address - event.start < event.nbytes]


class _Code(NamedTuple):
    """All that decides which module CuPy loads. Kernels with the same code share its variables."""

    text: str | None
    path: str | None
    options: tuple[str, ...]
    backend: str
    instances: tuple[str, ...]


_modules: dict[_Code, CheckedModule] = {}


class RawKernel(cupy.RawKernel):  # type: ignore[misc]
    """A `cupy.RawKernel` whose launches are checked."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _module_of(self)  # This notes the line that made it.

    def __call__(self, grid: Any, block: Any, args: Any, **options: Any) -> None:
        _launch(self, grid, block, args, options)


class RawModule(cupy.RawModule):  # type: ignore[misc]
    """A `cupy.RawModule` whose kernels are checked."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        _module_of(self)

    def get_function(self, name: str) -> _KernelOfModule:
        return _KernelOfModule(super().get_function(name))

    def get_global(self, name: str) -> Any:
        """Return a pointer to a variable of the checked module, since that is the one that kernels see."""
        pointer, device = super().get_global(name), cupy.cuda.runtime.getDevice()
        with suppress(CannotCheckError):
            cu, address = gpu_driver(device), raw.CUdeviceptr()
            cu.cuModuleGetGlobal(address, None, _module_of(self).load(cu), name.encode())
            pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address.value, 0, self, device), 0)
        return pointer


class _KernelOfModule:
    """A kernel from `RawModule.get_function`. CuPy makes that object itself, so this one stands in for it."""

    def __init__(self, kernel: Any) -> None:
        vars(self).update(_kernel=kernel)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return RawKernel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._kernel, name, value)

    def __call__(self, grid: Any, block: Any, args: Any, **options: Any) -> None:
        _launch(self._kernel, grid, block, args, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _KernelOfModule, (self._kernel,)


def _module_of(owner: Any) -> CheckedModule:
    """Return the checked module of a RawKernel or a RawModule."""
    is_module = isinstance(owner, RawModule)
    instances = owner.name_expressions if is_module else owner.__getstate__()["name_expressions"]
    code = _Code(owner.code, owner.file_path, owner.options, owner.backend, instances or ())
    return _modules.get(code) or _modules.setdefault(code, CheckedModule(partial(_ptx, code, here())))


def _launch(kernel: Any, grid: Any, block: Any, args: Any, options: Any) -> None:
    original = kernel.kernel  # This compiles the kernel, and raises CuPy's own errors.
    module, stream = _module_of(kernel), (options.get("stream") or cupy.cuda.get_current_stream()).ptr

    def start(address: int, _table: object = None) -> None:
        function = cupy.cuda.Function(original.module, kernel.name)
        function.ptr = address
        function(grid, block, args, enable_cooperative_groups=kernel.enable_cooperative_groups, **options)

    args = tuple(args)
    try:
        module.load(cu := gpu_driver(cupy.cuda.runtime.getDevice()))
        if not module.has_variables:  # Otherwise a graph needs the checked kernel too, to see their values.
            refuse_capture(cu, stream)
        module.launch(cu, kernel.name, list(_arguments(args)), stream, start, original.ptr)
        return
    except CannotCheckError as reason:
        TALLY.add_launch(kernel.name, str(reason))
    start(original.ptr)


def _arguments(values: Sequence[Any]) -> Iterator[Argument]:
    """Yield each argument, with those of its bytes that can hold an address."""
    for number, value in enumerate(values, 1):
        name = str(number)
        if isinstance(value, cupy.ndarray):
            yield Argument.of_array(name, value, value.data.ptr, value.strides)
        elif isinstance(value, cupy.cuda.MemoryPointer | int):
            yield Argument.of_address(name, int(value))
        else:
            yield Argument(name, value.tobytes() if isinstance(value, np.generic | np.ndarray) else b"")


def _ptx(code: _Code, made: Place) -> bytes:
    if code.text is None:
        image = Path(code.path or "").read_bytes()
        if image.startswith(BINARY_MAGIC):
            raise CannotCheckError("the module is a cubin or a fatbin, and only PTX can be checked")
        return image
    # These are the options that CuPy adds.
    options = [*code.options, "-ftz=true", *(f"-I{_HEADERS / folder}" for folder in _HEADER_FOLDERS)]
    options += [f"-I{folder}"] if (folder := find_nvidia_header_directory("cudart")) else []
    options += [] if any("-std=" in option for option in options) else ["--std=c++17"]
    options += ["-lineinfo"] if {"-G", "--device-debug", "-lineinfo"}.isdisjoint(options) else []
    text = with_line_directive(code.text, made)
    try:
        if code.backend == "nvcc":
            return bytes(compiler.compile_using_nvcc(text, tuple(options), code_type="ptx"))
        return _compile_with_nvrtc(text, options, code.instances)
    except compiler.CompileException as error:
        raise CannotCheckError("the kernel does not compile to PTX") from error


def _compile_with_nvrtc(text: str, options: list[str], instances: Sequence[str]) -> bytes:
    architecture = min(int(cupy.cuda.Device().compute_capability), max(nvrtc.getSupportedArchs()))
    options = [*options, f"-arch=compute_{architecture}", "--device-as-default-execution-space"]
    program = nvrtc.createProgram(text, "kernel.cu", (), ())
    try:
        for instance in instances:
            nvrtc.addNameExpression(program, instance)
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getPTX(program))
    except nvrtc.NVRTCError:
        raise compiler.CompileException(nvrtc.getProgramLog(program), text, "", options, "nvrtc") from None
    finally:
        nvrtc.destroyProgram(program)
