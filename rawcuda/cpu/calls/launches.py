"""Launches."""

from __future__ import annotations

import ctypes
import itertools
import math

from rawcuda import raw
from rawcuda.cpu.calls.devices import MAX_BLOCK, MAX_GRID
from rawcuda.cpu.calls.modules import Function
from rawcuda.cpu.calls.table import Out, call
from rawcuda.cpu.executor.grid import Launch
from rawcuda.cpu.executor.instructions.calls import MOST_LOCAL_BYTES
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System


@call()
def cuLaunchKernelEx(system: System, config: Out, handle: int, table: Out, extra: Out) -> None:
    require(config)
    *dimensions, stream, _, attribute_count = (
        getattr(config[0], field[0]) for field in raw.CUlaunchConfig._fields_
    )
    require(not attribute_count, "the CPU driver takes no launch attributes", raw.CUDA_ERROR_NOT_SUPPORTED)
    cuLaunchKernel(system, handle, *dimensions, stream.value or 0, table, extra)


@call()
def cuLaunchKernel(system: System, handle: int, *rest: Out) -> None:
    grid, block, (shared_bytes, stream_handle, table, extra) = rest[:3], rest[3:6], rest[6:]
    stream, function = system.stream(stream_handle), system.find(handle, Function)
    kernel, context = function.kernel, function.context
    require(stream.context is context, "the kernel belongs to another context", raw.CUDA_ERROR_INVALID_HANDLE)
    for name, lengths, limits in [("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)]:
        fits = all(1 <= length <= limit for length, limit in zip(lengths, limits, strict=True))
        require(fits, f"the {name} {lengths} is outside (1, 1, 1) to {limits}")
    require(math.prod(block) <= function.most_threads, f"a block may have {function.most_threads} threads")
    require(function.required_block in (None, block), f"the block must be {function.required_block}")
    require(shared_bytes <= function.dynamic_shared_limit, "it asks for too much shared memory")
    require(kernel.routine.frame_bytes <= MOST_LOCAL_BYTES, "it asks for too much local memory")
    if kernel.unsupported:
        name = ".".join([kernel.unsupported.opcode, *kernel.unsupported.modifiers])
        reason = f"the CPU driver does not run {name}, at {kernel.program.place_of(kernel.unsupported)}"
        raise StatusError(raw.CUDA_ERROR_NOT_SUPPORTED, reason)

    launch = Launch(kernel, context, grid, block, shared_bytes, _arguments(function, table, extra))
    context.services_used |= kernel.services
    system.worker.submit(stream, launch.run())


def _arguments(function: Function, table: Out, extra: Out) -> bytes:
    """A copy of them, laid out as the kernel declares."""
    parameters = function.declaration.parameters
    block = bytearray(parameters[-1].offset + parameters[-1].nbytes if parameters else 0)
    require(not (table and extra), "kernelParams and extra are both given")
    if extra:
        keys = itertools.takewhile(lambda place: extra[place], range(0, 6, 2))
        given = {extra[place]: extra[place + 1] for place in keys}
        start, size = (
            given.get(raw.CU_LAUNCH_PARAM_BUFFER_POINTER),
            given.get(raw.CU_LAUNCH_PARAM_BUFFER_SIZE),
        )
        fits = start and size and ctypes.c_size_t.from_address(size).value == len(block)
        require(fits, f"extra must give a buffer of {len(block)} bytes")
        return ctypes.string_at(start or 0, len(block))
    for place, parameter in enumerate(parameters):
        require(table and table[place], f"argument {place + 1} is missing")
        block[parameter.offset : parameter.offset + parameter.nbytes] = ctypes.string_at(
            table[place], parameter.nbytes
        )
    return bytes(block)
