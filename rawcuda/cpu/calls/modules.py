"""The cuModule and cuFunc functions, which load modules and look up their globals and kernels."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rawcuda import raw
from rawcuda.cpu.calls.allocations import allocate
from rawcuda.cpu.calls.cluster_limits import ClusterLimits
from rawcuda.cpu.calls.devices import MAX_THREADS, SHARED_BYTES, SHARED_BYTES_ON_REQUEST, write_text
from rawcuda.cpu.calls.images import ARCHITECTURE, read_image, select_ptx, target_of
from rawcuda.cpu.calls.table import Out, call, put, put_if_asked
from rawcuda.cpu.context import Context
from rawcuda.cpu.executor.errors import InvalidPtxError
from rawcuda.cpu.executor.program import Kernel, Program
from rawcuda.cpu.memory import Region
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System
from rawcuda.errors import ImageError
from rawcuda.ptx import Variable

_MAX_CONSTANT_BYTES = 64 << 10


@dataclass
class Module:
    """What a CUmodule handle refers to. `functions` has the handles that were given out for its kernels."""

    context: Context
    program: Program
    regions: list[Region]
    functions: dict[str, int] = field(default_factory=dict)


class Function:
    """What a CUfunction handle refers to: a kernel, and the limits that its launches must keep to."""

    def __init__(self, context: Context, kernel: Kernel) -> None:
        self.context = context
        self.kernel = kernel
        self.declaration = kernel.routine.declaration
        self.symbol = self.declaration.name.encode()
        self.dynamic_shared_limit = SHARED_BYTES - kernel.static_shared_bytes
        self.preferred_carveout = -1
        self.clusters = ClusterLimits(self.declaration)
        directives = self.declaration.directives
        self.required_block = (*directives["reqntid"], 1, 1)[:3] if "reqntid" in directives else None
        self.max_threads = min(
            math.prod(self.required_block or directives.get("maxntid", (MAX_THREADS,))), MAX_THREADS
        )


@call()
def cuModuleLoadDataEx(
    system: System, handle: Out, image: int, count: int, options: Out, values: Out
) -> None:
    context = system.context()
    require(handle and image)
    with logging_to(read_jit_options(count, options, values)):
        put(handle, load(system, context, read_image(image)))


@call()
def cuModuleLoadData(system: System, handle: Out, image: int) -> None:
    cuModuleLoadDataEx(system, handle, image, 0, None, None)


@call()
def cuModuleLoadFatBinary(system: System, handle: Out, image: int) -> None:
    cuModuleLoadData(system, handle, image)


@call()
def cuModuleLoad(system: System, handle: Out, path: int) -> None:
    context = system.context()
    require(handle and path)
    try:
        image = Path(os.fsdecode(ctypes.string_at(path))).read_bytes()
    except OSError as error:
        raise StatusError(raw.CUDA_ERROR_FILE_NOT_FOUND, str(error)) from None
    put(handle, load(system, context, image))


@call()
def cuModuleUnload(system: System, handle: int) -> None:
    module = system.find(handle, Module)
    for owned in (handle, *module.functions.values()):
        system.unregister(owned, object)
    _free_all(system, module.regions)


@call()
def cuModuleGetGlobal(system: System, address: Out, nbytes: Out, handle: int, name: int) -> None:
    program, symbol = system.find(handle, Module).program, _read_symbol(name)
    require(symbol not in program.kernels, f"{symbol} is a kernel, not a global; use cuModuleGetFunction")
    require(symbol in program.globals, status=raw.CUDA_ERROR_NOT_FOUND)
    put_if_asked(address, program.globals[symbol].start)
    put_if_asked(nbytes, program.globals[symbol].nbytes)


@call()
def cuModuleGetFunction(system: System, function: Out, handle: int, name: int) -> None:
    put(function, _function_handle(system, system.find(handle, Module), _read_symbol(name)))


@call()
def cuModuleGetFunctionCount(system: System, count: Out, handle: int) -> None:
    put(count, len(system.find(handle, Module).program.kernels))


@call()
def cuModuleEnumerateFunctions(system: System, functions: Out, count: int, handle: int) -> None:
    module = system.find(handle, Module)
    require(functions)
    for index, symbol in zip(range(count), module.program.kernels, strict=False):
        functions[index] = _function_handle(system, module, symbol)


@call()
def cuFuncGetName(system: System, name: Out, handle: int) -> None:
    put(name, system.find(handle, Function).symbol)


@call()
def cuFuncGetParamInfo(system: System, handle: int, index: int, offset: Out, nbytes: Out) -> None:
    parameters = system.find(handle, Function).declaration.parameters
    require(index < len(parameters), f"there is no parameter {index}: the kernel has {len(parameters)}")
    put(offset, parameters[index].offset)
    put_if_asked(nbytes, parameters[index].nbytes)


@call()
def cuFuncGetAttribute(system: System, value: Out, attribute: int, handle: int) -> None:
    function = system.find(handle, Function)
    kernel = function.kernel
    require(attribute in range(raw.CU_FUNC_ATTRIBUTE_MAX), f"there is no function attribute {attribute}")
    answers = {
        raw.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: function.max_threads,
        raw.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: kernel.static_shared_bytes,
        raw.CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES: _constant_bytes(kernel.program),
        raw.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: kernel.routine.frame_bytes,
        raw.CU_FUNC_ATTRIBUTE_NUM_REGS: min(kernel.routine.register_count, 255),
        raw.CU_FUNC_ATTRIBUTE_PTX_VERSION: target_of(kernel.program.source)[0],
        raw.CU_FUNC_ATTRIBUTE_BINARY_VERSION: ARCHITECTURE,
        raw.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: max(function.dynamic_shared_limit, 0),
        raw.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: function.preferred_carveout,
        **function.clusters.attributes,
    }
    put(value, answers.get(attribute, 0))


@call()
def cuFuncSetAttribute(system: System, handle: int, attribute: int, value: int) -> None:
    function = system.find(handle, Function)
    if attribute == raw.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
        limit = SHARED_BYTES_ON_REQUEST - function.kernel.static_shared_bytes
        require(0 <= value <= limit, f"dynamic shared memory must be 0 to {limit:,} bytes, got {value:,}")
        function.dynamic_shared_limit = value
    elif attribute in function.clusters.attributes:
        function.clusters.set_attribute(attribute, value)
    else:
        require(attribute == raw.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT and -1 <= value <= 100)
        function.preferred_carveout = value


def read_jit_options(count: int, options: Out, values: Out) -> dict[int, int]:
    """Return the values of a caller's JIT options, by their CU_JIT_* codes."""
    require(not count or (options and values))
    settings = {options[index]: values[index] or 0 for index in range(count)}
    for code in settings:
        require(code in range(raw.CU_JIT_NUM_OPTIONS), f"there is no JIT option {code}")
    return settings


@contextmanager
def logging_to(settings: dict[int, int]) -> Iterator[None]:
    """Copy the reason of any StatusError into the caller's JIT error log, if its options give one."""
    try:
        yield
    except StatusError as error:
        log, size = map(settings.get, (raw.CU_JIT_ERROR_LOG_BUFFER, raw.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES))
        if log and size:
            write_text(log, size, error.reason.encode())
        raise


def load(system: System, context: Context, image: bytes) -> int:
    """Load an image into a context, and return the module's handle. If that fails, no memory is kept."""
    source = select_ptx(image)
    regions: list[Region] = []

    def allocate_variable(variable: Variable) -> Region:
        kind = "managed" if variable.managed else {"const": "constant"}.get(variable.space, "global")
        regions.append(
            allocate(system, context, variable.nbytes or 0, f"global {variable.source_name!r}", kind)
        )
        return regions[-1]

    try:
        program = Program(source, allocate_variable)
        if (nbytes := _constant_bytes(program)) > _MAX_CONSTANT_BYTES:
            raise InvalidPtxError(
                f"the module uses too much constant memory: {nbytes:,} bytes, "
                f"and the limit is {_MAX_CONSTANT_BYTES:,}"
            )
    except BaseException as error:
        _free_all(system, regions)
        if isinstance(error, InvalidPtxError | ImageError):
            raise StatusError(raw.CUDA_ERROR_INVALID_PTX, _as_jit_log(error)) from None
        raise
    return system.register(Module(context, program, regions))


def _as_jit_log(error: InvalidPtxError | ImageError) -> str:
    """Format an error as ptxas would, so that code which reads a GPU's JIT log can read this one too."""
    if isinstance(error, InvalidPtxError):
        return f"ptx input{f', line {error.line}' if error.line else ''}; error: {error}"
    return str(error).partition("\n")[0].replace(":", "; error:", 1)


def _constant_bytes(program: Program) -> int:
    return sum(region.nbytes for region in program.globals.values() if region.kind == "constant")


def _free_all(system: System, regions: list[Region]) -> None:
    for region in regions:
        system.free(region)


def _function_handle(system: System, module: Module, symbol: str) -> int:
    require(symbol in module.program.kernels, status=raw.CUDA_ERROR_NOT_FOUND)
    if symbol not in module.functions:
        kernel = Kernel(module.program, module.program.kernels[symbol])
        module.functions[symbol] = system.register(Function(module.context, kernel))
    return module.functions[symbol]


def _read_symbol(address: int) -> str:
    require(address, "the name is NULL")
    return ctypes.string_at(address).decode(errors="replace")
