"""Records modules with their globals and kernels, and has their kernels checked."""

from __future__ import annotations

import ctypes
import itertools
import os
import warnings
from pathlib import Path
from typing import Any

from rawcuda import raw
from rawcuda.debug.driver_queries import device_attribute, made_current
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.ledger import Block, KernelRecord, ModuleRecord
from rawcuda.debug.mode.monitor import Monitor
from rawcuda.debug.mode.places import freed_here, here
from rawcuda.debug.mode.rewrite.module import GLOBAL_GAP, KernelLimits, RewrittenModule
from rawcuda.errors import CudaError, ImageError, UncheckedWarning
from rawcuda.ptx import Description
from rawcuda.ptx.names import source_name
from rawcuda.ptx.parser import describe
from rawcuda.ptx.source import BINARY_MAGIC, Source
from rawcuda.spans import Span
from rawcuda.user_code import stack_level_of_user

# A module takes at least this much of the quarantine's budget.
_MIN_MODULE_BYTES = 2 << 20
# These options of the JIT compiler affect the code, so they apply to the rewritten PTX too.
_CODE_OPTIONS = (
    raw.CU_JIT_MAX_REGISTERS,
    raw.CU_JIT_OPTIMIZATION_LEVEL,
    raw.CU_JIT_GENERATE_DEBUG_INFO,
    raw.CU_JIT_GENERATE_LINE_INFO,
    raw.CU_JIT_CACHE_MODE,
)
_module_numbers = itertools.count(1)


@intercepts("cuModuleLoad", "cuModuleLoadData", "cuModuleLoadDataEx", "cuModuleLoadFatBinary")
def _load(monitor: Monitor, real: Real, handle: Any, source: int, *settings: Any) -> int:
    """Load the image as it is first, so that the driver's refusals and logs are about the user's text."""
    count, codes, values = settings or (0, (), ())
    options = {
        codes[i]: values[i] for i in range(count if codes and values else 0) if codes[i] in _CODE_OPTIONS
    }
    is_path = real.name == "cuModuleLoad"
    if status := real(handle, ctypes.c_char_p(source) if is_path else source, *settings):
        return status
    image = ctypes.string_at(source)
    image = Path(os.fsdecode(image)).read_bytes() if is_path else image
    monitor.notice_lost_contexts()
    module = ModuleRecord(handle[0].value, monitor.context(), max(len(image), _MIN_MODULE_BYTES), here())
    try:
        description = _add_checks(monitor, module, image, options) if monitor.options.check_kernels else None
    except (ImageError, CudaError) as error:
        description, message = None, f"the module loaded at {module.made} runs unchecked: {error}"
        warnings.warn(message, UncheckedWarning, stacklevel=stack_level_of_user())
    with monitor.ledger.lock:
        monitor.ledger.modules[module.handle] = module
        module.context.modules.add(module)
        for symbol, variable in description.globals.by_symbol.items() if description else ():
            start, size = raw.CUdeviceptr(), ctypes.c_size_t()
            is_in_memory = variable.space in ("global", "const")
            if is_in_memory and not monitor.cu.unchecked.cuModuleGetGlobal(
                start, size, module.handle, symbol.encode()
            ):
                _record_global(monitor, module, symbol, start.value, size.value, variable.space == "global")
    handle[0] = module.handle
    return status


@intercepts("cuModuleUnload")
def _unload(monitor: Monitor, real: Real, handle: int) -> int:
    cu, ledger = monitor.cu, monitor.ledger
    with ledger.lock:
        monitor.notice_lost_contexts()
        module = ledger.modules.get(handle)
        if module is None:
            return real(handle)
        if module.unloaded:
            return raw.CUDA_ERROR_INVALID_HANDLE
        with made_current(cu, module.context.handle):
            cu.cuCtxGetLimit(
                ctypes.c_size_t(), raw.CU_LIMIT_STACK_SIZE
            )  # This fails after a fault, as an unload does.
            if status := real.refusal_in_capture():
                return status

        def release() -> None:
            if not module.context.is_gone:
                for block in module.globals.values():
                    ledger.forget(block)
                ledger.forget_module(module)
                with made_current(cu, module.context.handle):
                    cu.unchecked.cuModuleUnload(handle)

        module.unloaded = here()
        ledger.mark_freed(module.globals.values(), freed_here("unloaded"))
        if monitor.races:
            for block in module.globals.values():
                monitor.races.forget_memory(block.usable)
        ledger.quarantine(module.nbytes + sum(block.nbytes for block in module.globals.values()), release)
    return raw.CUDA_SUCCESS


@intercepts("cuModuleGetGlobal")
def _get_global(monitor: Monitor, real: Real, address: Any, nbytes: Any, handle: int, name: int) -> int:
    module = monitor.ledger.modules.get(handle)
    if module and module.unloaded:
        return raw.CUDA_ERROR_INVALID_HANDLE
    start, size = raw.CUdeviceptr(), ctypes.c_size_t()
    if status := real(start, size, handle, ctypes.c_char_p(name)):
        return status
    if module and size.value:
        with monitor.ledger.lock:
            symbol = os.fsdecode(ctypes.string_at(name))
            block = module.globals.get(start.value) or _record_global(
                monitor, module, symbol, start.value, size.value
            )
        size.value = block.usable.nbytes
    for output, value in [(address, start.value), (nbytes, size.value)]:
        if output:
            output[0] = value
    return status


@intercepts("cuModuleGetFunction")
def _get_function(monitor: Monitor, real: Real, function: Any, handle: int, name: int) -> int:
    module = monitor.ledger.modules.get(handle)
    if module and module.unloaded:
        return raw.CUDA_ERROR_INVALID_HANDLE
    if not (status := real(function, handle, ctypes.c_char_p(name))) and module:
        _record_kernel(monitor, module, function[0].value, ctypes.string_at(name))
    return status


@intercepts("cuModuleEnumerateFunctions")
def _enumerate_functions(monitor: Monitor, real: Real, functions: Any, count: int, handle: int) -> int:
    if not (status := real(functions, count, handle)) and (module := monitor.ledger.modules.get(handle)):
        monitor.cu.cuModuleGetFunctionCount(present := ctypes.c_uint(), handle)
        for function in functions[: min(count, present.value)]:
            monitor.cu.cuFuncGetName(name := ctypes.c_char_p(), function)
            _record_kernel(monitor, module, function.value, name.value or b"")
    return status


def _record_kernel(monitor: Monitor, module: ModuleRecord, function: int, name: bytes) -> None:
    with monitor.ledger.lock:
        if function not in module.functions:
            symbol = os.fsdecode(name)
            monitor.ledger.kernels[function] = KernelRecord(module, symbol, source_name(symbol).short)
            module.functions.add(function)


def _record_global(
    monitor: Monitor, module: ModuleRecord, symbol: str, start: int, nbytes: int, is_writable: bool = True
) -> Block:
    gap = GLOBAL_GAP if module.rewritten and symbol in module.rewritten.padded else 0
    usable = Span(start, nbytes - gap, f"global {source_name(symbol).short!r}")
    block = Block(start, nbytes, "", usable, "global", module.context, module.made, is_writable=is_writable)
    if nbytes:
        module.globals[start] = monitor.ledger.add(block)
    return block


def _add_checks(
    monitor: Monitor, module: ModuleRecord, image: bytes, options: dict[int, int]
) -> Description | None:
    """Have a module's kernels checked if that is possible, and return the description of its PTX."""
    runner, is_ptx = (
        monitor.runner(module.context),
        b".version" in image and not image.startswith(BINARY_MAGIC),
    )
    if check_module := monitor.cu.capabilities.check_module:
        check_module(module.handle, runner.checker)
        module.is_checked = True
    if not is_ptx:
        return None
    source = Source(image, "the PTX")
    description = describe(source)
    if not module.is_checked:
        _replace_with_rewritten(monitor, module, source, description, options)
    return description


def _replace_with_rewritten(
    monitor: Monitor, module: ModuleRecord, source: Source, description: Description, options: dict[int, int]
) -> None:
    cu, kernels = monitor.cu, description.kernels.by_symbol
    rewritten = RewrittenModule(
        source,
        description,
        next(_module_numbers),
        {symbol: _limits_of(cu, module, symbol) for symbol, kernel in kernels.items() if kernel.has_body},
        reserved_shared_bytes=device_attribute(cu, raw.CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK),
        records_footprint=monitor.options.races,
    )
    count = len(options)
    codes, values = (ctypes.c_int * count)(*options), (ctypes.c_void_p * count)(*options.values())
    cu.cuModuleLoadDataEx(checked := raw.CUmodule(), rewritten.image(), count, codes, values)
    try:
        module.slots_address = monitor.runner(module.context).watch().connect(checked.value or 0)
    except BaseException:
        cu.unchecked.cuModuleUnload(checked)
        raise
    cu.unchecked.cuModuleUnload(module.handle)
    module.handle, module.rewritten, module.is_checked = checked.value or 0, rewritten, True


def _limits_of(cu: raw.Api, module: ModuleRecord, symbol: str) -> KernelLimits:
    cu.cuModuleGetFunction(function := raw.CUfunction(), module.handle, symbol.encode())
    cu.cuFuncGetAttribute(threads := ctypes.c_int(), raw.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
    cu.cuFuncGetAttribute(registers := ctypes.c_int(), raw.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
    return KernelLimits(threads.value, registers.value)
