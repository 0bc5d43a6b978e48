"""Loads PTX in its checked form, and records modules, their globals and their kernels."""

from __future__ import annotations

import ctypes
import itertools
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rawcuda import raw
from rawcuda.debug.mode.interceptors import contexts
from rawcuda.debug.mode.interceptors.table import Real, intercepts
from rawcuda.debug.mode.ledger import Block, ModuleRecord, freed_here
from rawcuda.debug.mode.places import here
from rawcuda.debug.mode.rewrite import GLOBAL_GAP, WATCH, Rewritten
from rawcuda.debug.mode.watch import Watch
from rawcuda.errors import CudaError, ImageError, UncheckedWarning
from rawcuda.ptx.names import source_name
from rawcuda.ptx.parser import describe
from rawcuda.ptx.source import BINARY_MAGIC, Source
from rawcuda.spans import Span

if TYPE_CHECKING:
    from rawcuda.debug.mode.monitor import Monitor

# What a module counts for in the quarantine, at the least.
_MODULE_BYTES = 2 << 20
_CODE_OPTIONS = (
    raw.CU_JIT_MAX_REGISTERS,
    raw.CU_JIT_OPTIMIZATION_LEVEL,
    raw.CU_JIT_GENERATE_DEBUG_INFO,
    raw.CU_JIT_GENERATE_LINE_INFO,
    raw.CU_JIT_CACHE_MODE,
)
_numbers = itertools.count(1)


@intercepts("cuModuleLoad", "cuModuleLoadData", "cuModuleLoadDataEx", "cuModuleLoadFatBinary")
def _load(monitor: Monitor, real: Real, handle: Any, source: int, *settings: Any) -> int:
    """The image is first loaded as it is, so that refusals and logs are about the user's text."""
    cu = monitor.cu
    count, codes, values = settings or (0, (), ())
    options = {
        codes[i]: values[i] for i in range(count if codes and values else 0) if codes[i] in _CODE_OPTIONS
    }
    is_path = real is cu.unchecked.cuModuleLoad
    if status := real(handle, ctypes.c_char_p(source) if is_path else source, *settings):
        return status
    image = ctypes.string_at(source)
    image = Path(os.fsdecode(image)).read_bytes() if is_path else image
    with monitor.ledger.lock:
        contexts.sweep(monitor)
        context = contexts.record_of(monitor)
    record = ModuleRecord(handle[0].value, context, max(len(image), _MODULE_BYTES), here())
    if monitor.options.check_kernels and b".version" in image and not image.startswith(BINARY_MAGIC):
        try:
            _replace_with_checked(monitor, record, image, options)
        except (ImageError, CudaError) as error:
            warnings.warn(
                f"the module loaded at {record.made} runs unchecked: {error}", UncheckedWarning, stacklevel=1
            )
    with monitor.ledger.lock:
        monitor.ledger.modules[record.handle] = record
        for symbol in record.rewritten.description.globals.by_symbol if record.rewritten else ():
            _global(monitor, cu.unchecked.cuModuleGetGlobal, None, None, record.handle, symbol.encode())
    handle[0] = record.handle
    return status


@intercepts("cuModuleUnload")
def _unload(monitor: Monitor, real: Real, handle: int) -> int:
    ledger = monitor.ledger
    with ledger.lock:
        contexts.sweep(monitor)
        record = ledger.modules.get(handle)
        if record is None:
            return real(handle)
        if record.unloaded:
            return raw.CUDA_ERROR_INVALID_HANDLE
        with contexts.current(monitor.cu, record.context):
            monitor.cu.cuCtxGetLimit(ctypes.c_size_t(), raw.CU_LIMIT_STACK_SIZE)  # fails after a fault

        def release() -> None:
            if not record.context.is_gone:
                for block in record.globals:
                    ledger.forget(block)
                del ledger.modules[handle]
                ledger.functions = {
                    key: kept for key, kept in ledger.functions.items() if kept[0] is not record
                }
                with contexts.current(monitor.cu, record.context):
                    real(handle)

        record.unloaded = here()
        for block in record.globals:
            block.freed = freed_here("unloaded")
        ledger.version += 1
        ledger.hold_back(record.nbytes + sum(block.nbytes for block in record.globals), release)
    return raw.CUDA_SUCCESS


@intercepts("cuModuleGetGlobal")
def _global(monitor: Monitor, real: Real, address: Any, nbytes: Any, handle: int, name: Any) -> int:
    record = monitor.ledger.modules.get(handle)
    if record and record.unloaded:
        return raw.CUDA_ERROR_INVALID_HANDLE
    start, size = raw.CUdeviceptr(), ctypes.c_size_t()
    if status := real(start, size, handle, name := ctypes.c_char_p(name)):
        return status
    symbol, rewritten = os.fsdecode(name.value or b""), record and record.rewritten
    gap = GLOBAL_GAP if rewritten and symbol in rewritten.padded else 0
    usable = Span(start.value, size.value - gap, f"global {source_name(symbol).short!r}")
    with monitor.ledger.lock:
        if record and usable.nbytes and not any(block.start == usable.start for block in record.globals):
            declared = rewritten.description.globals.by_symbol.get(symbol) if rewritten else None
            is_writable = not declared or declared.space != "const"
            block = Block(
                usable.start, size.value, "", usable, "global", record.context, record.made, "", is_writable
            )
            record.globals.append(monitor.ledger.add(block))
    for output, value in [(address, usable.start), (nbytes, usable.nbytes)]:
        if output:
            output[0] = value
    return status


@intercepts("cuModuleGetFunction")
def _function(monitor: Monitor, real: Real, function: Any, handle: int, name: int) -> int:
    record = monitor.ledger.modules.get(handle)
    if record and record.unloaded:
        return raw.CUDA_ERROR_INVALID_HANDLE
    if not (status := real(function, handle, ctypes.c_char_p(name))) and record:
        with monitor.ledger.lock:
            monitor.ledger.functions[function[0].value] = record, os.fsdecode(ctypes.string_at(name))
    return status


@intercepts("cuModuleEnumerateFunctions")
def _functions(monitor: Monitor, real: Real, functions: Any, count: int, handle: int) -> int:
    if not (status := real(functions, count, handle)) and (record := monitor.ledger.modules.get(handle)):
        monitor.cu.cuModuleGetFunctionCount(present := ctypes.c_uint(), handle)
        for function in functions[: min(count, present.value)]:
            monitor.cu.cuFuncGetName(name := ctypes.c_char_p(), function)
            with monitor.ledger.lock:
                monitor.ledger.functions[function.value] = record, os.fsdecode(name.value or b"")
    return status


def _replace_with_checked(
    monitor: Monitor, record: ModuleRecord, image: bytes, options: dict[int, int]
) -> None:
    cu, source = monitor.cu, Source(image, "the PTX")
    description, most_threads = describe(source), {}
    for symbol, kernel in description.kernels.by_symbol.items():
        if kernel.has_body:
            cu.cuModuleGetFunction(function := raw.CUfunction(), record.handle, symbol.encode())
            cu.cuFuncGetAttribute(
                most := ctypes.c_int(), raw.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function
            )
            most_threads[symbol] = most.value
    rewritten = Rewritten(source, description, next(_numbers), most_threads)
    with monitor.ledger.lock:
        watch = record.context.watch = record.context.watch or Watch(cu)

    count = len(options)
    codes, values = (ctypes.c_int * count)(*options), (ctypes.c_void_p * count)(*options.values())
    cu.cuModuleLoadDataEx(checked := raw.CUmodule(), rewritten.image(), count, codes, values)
    try:
        cu.cuModuleGetGlobal(pointer := raw.CUdeviceptr(), None, checked, WATCH)
        watch.send(pointer.value, watch.address.to_bytes(8, "little"))
    except BaseException:
        cu.unchecked.cuModuleUnload(checked)
        raise
    cu.unchecked.cuModuleUnload(record.handle)
    record.handle, record.rewritten = checked.value or 0, rewritten
