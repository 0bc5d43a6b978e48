"""The functions that launch kernels and calculate their occupancy."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rawcuda import raw
from rawcuda.cpu.calls.devices import (
    MAX_BLOCK,
    MAX_GRID,
    RESIDENT_BLOCKS,
    RESIDENT_SHARED_BYTES,
    RESIDENT_THREADS,
)
from rawcuda.cpu.calls.modules import Function
from rawcuda.cpu.calls.table import Out, call, put
from rawcuda.cpu.executor.clusters import FIRST_REMOTE_ADDRESS
from rawcuda.cpu.executor.grid import Launch
from rawcuda.cpu.executor.instructions.calls import MAX_LOCAL_BYTES
from rawcuda.cpu.executor.module_symbols import RESERVED_SHARED
from rawcuda.cpu.status import StatusError, require
from rawcuda.cpu.system import System

# These attributes only affect when and where a kernel starts, so ignoring them gives a valid order.
_SCHEDULING_HINTS = (
    raw.CU_LAUNCH_ATTRIBUTE_PRIORITY,
    raw.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
    raw.CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
)


class Attributes(NamedTuple):
    """The launch attributes that change what a kernel does."""

    is_cooperative: bool = False
    cluster: tuple[int, ...] | None = None


@dataclass
class KernelWork:
    """A checked launch, in the form of `Work` that a stream or a graph can run."""

    make_launch: Callable[[], Launch]
    attributes: Attributes

    def __call__(self) -> Iterator[None]:
        return self.make_launch().run()


@call()
def cuLaunchKernelEx(system: System, config: Out, handle: int, table: Out, extra: Out) -> None:
    dimensions, stream, attributes = _read_config(config)
    _launch(system, handle, dimensions, stream, table, extra, attributes)


def _read_config(config: Out) -> tuple[list[int], int, Attributes]:
    """Return the dimensions, the stream and the attributes of a `CUlaunchConfig`."""
    require(config)
    *dimensions, stream, given, count = (
        getattr(config[0], field[0]) for field in raw.CUlaunchConfig._fields_
    )
    attributes = Attributes()
    for attribute in given[:count]:
        if attribute.id == raw.CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
            attributes = attributes._replace(is_cooperative=bool(attribute.value.cooperative))
        elif attribute.id == raw.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            size = attribute.value.clusterDim
            attributes = attributes._replace(cluster=(size.x, size.y, size.z))
        else:
            reason = f"the CPU driver does not support launch attribute {attribute.id}"
            require(attribute.id in _SCHEDULING_HINTS, reason, raw.CUDA_ERROR_NOT_SUPPORTED)
    return dimensions, stream.value or 0, attributes


@call()
def cuLaunchKernel(system: System, handle: int, *rest: Out) -> None:
    _launch(system, handle, rest[:7], rest[7], rest[8], rest[9], Attributes())


@call()
def cuLaunchCooperativeKernel(system: System, handle: int, *rest: Out) -> None:
    _launch(system, handle, rest[:7], rest[7], rest[8], None, Attributes(is_cooperative=True))


@call()
def cuOccupancyMaxActiveBlocksPerMultiprocessor(
    system: System, count: Out, handle: int, threads: int, shared_bytes: int
) -> None:
    require(threads > 0)
    put(count, _occupancy(system.find(handle, Function), threads, shared_bytes))


@call()
def cuOccupancyMaxPotentialBlockSize(
    system: System, grid: Out, block: Out, handle: int, shared_callback: int, shared_bytes: int, limit: int
) -> None:
    require(
        not shared_callback,
        "the CPU driver does not support a callback for the size of shared memory",
        raw.CUDA_ERROR_NOT_SUPPORTED,
    )
    function = system.find(handle, Function)
    put(block, min(function.max_threads, limit or function.max_threads))
    put(grid, _resident_blocks(function, block[0], shared_bytes))


@call()
def cuOccupancyMaxActiveClusters(system: System, count: Out, handle: int, config: Out) -> None:
    function = system.find(handle, Function)
    cluster, blocks = _cluster_and_resident_blocks(function, config)
    size = math.prod(cluster or (0,))
    # The blocks of one cluster always run together, even if the device has too few multiprocessors.
    put(count, max(blocks // size, 1) if blocks and 0 < size <= function.clusters.max_size else 0)


@call()
def cuOccupancyMaxPotentialClusterSize(system: System, size: Out, handle: int, config: Out) -> None:
    function = system.find(handle, Function)
    _, blocks = _cluster_and_resident_blocks(function, config)
    put(size, function.clusters.max_size if blocks else 0)


def _cluster_and_resident_blocks(function: Function, config: Out) -> tuple[tuple[int, ...] | None, int]:
    dimensions, _, attributes = _read_config(config)
    require(threads := math.prod(dimensions[3:6]), "the block is empty")
    cluster = function.clusters.resolve(attributes.cluster, tuple(dimensions[:3]))
    return cluster, _resident_blocks(function, threads, dimensions[6])


def _resident_blocks(function: Function, threads: int, shared_bytes: int) -> int:
    """Return how many blocks of this size fit on the whole device at once."""
    return function.context.multiprocessors * _occupancy(function, threads, shared_bytes)


def _occupancy(function: Function, threads: int, shared_bytes: int) -> int:
    """Return how many blocks of this size fit on one multiprocessor at once."""
    if threads > function.max_threads or shared_bytes > function.dynamic_shared_limit:
        return 0
    shared_bytes += function.kernel.static_shared_bytes + RESERVED_SHARED.nbytes
    return min(
        RESIDENT_BLOCKS, RESIDENT_THREADS // (threads + -threads % 32), RESIDENT_SHARED_BYTES // shared_bytes
    )


def _launch(
    system: System,
    handle: int,
    dimensions: Sequence[int],
    stream_handle: int,
    table: Out,
    extra: Out,
    attributes: Attributes,
) -> None:
    stream = system.stream(stream_handle)
    try:
        function = system.find(handle, Function)
        reason = "the kernel and the stream belong to different contexts"
        require(stream.context is function.context, reason, raw.CUDA_ERROR_INVALID_HANDLE)
        launch = checked_launch(function, dimensions, table, extra, attributes)
    except StatusError as error:
        if (
            stream.capture
        ):  # On a GPU a refused launch invalidates a capture, although a refused copy does not.
            stream.capture.invalidate(f"a launch was refused, because {error.reason}")
        raise
    stream.enqueue(launch)


def checked_launch(
    function: Function, dimensions: Sequence[int], table: Out, extra: Out, attributes: Attributes
) -> KernelWork:
    """Check a launch, and copy its arguments. `dimensions` has the grid, the block and the shared bytes."""
    grid, block, shared_bytes = tuple(dimensions[:3]), tuple(dimensions[3:6]), dimensions[6]
    kernel, context = function.kernel, function.context
    for name, lengths, limits in [("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)]:
        fits = all(1 <= length <= limit for length, limit in zip(lengths, limits, strict=True))
        require(fits, f"the {name} {lengths} is outside (1, 1, 1) to {limits}")
    require(
        math.prod(block) <= function.max_threads,
        f"a block of this kernel may have at most {function.max_threads} threads, got {math.prod(block)}",
    )
    require(
        function.required_block in (None, block),
        f"the kernel requires a block of {function.required_block}, got {block}",
    )
    require(
        shared_bytes <= function.dynamic_shared_limit,
        f"the launch asks for too much shared memory: {shared_bytes:,} bytes, "
        f"and the kernel's limit is {function.dynamic_shared_limit:,}",
    )
    require(
        kernel.routine.frame_bytes <= MAX_LOCAL_BYTES,
        f"the kernel asks for too much local memory: the limit is {MAX_LOCAL_BYTES:,} bytes for each thread",
    )
    if kernel.unsupported:
        name = ".".join([kernel.unsupported.opcode, *kernel.unsupported.modifiers])
        reason = (
            f"the CPU driver does not run {name}, at {kernel.program.describe_location(kernel.unsupported)}"
        )
        raise StatusError(raw.CUDA_ERROR_NOT_SUPPORTED, reason)

    is_cooperative, cluster = attributes.is_cooperative, function.clusters.resolve(attributes.cluster, grid)
    if cluster:
        function.clusters.require_fit(cluster)
        require(
            all(variable.address < FIRST_REMOTE_ADDRESS for variable in kernel.static_shared),
            "the CPU driver runs clusters only if a module has at most 253 shared variables",
            raw.CUDA_ERROR_NOT_SUPPORTED,
        )
    resident = max(_resident_blocks(function, math.prod(block), shared_bytes), math.prod(cluster or (0,)))
    is_resident = math.prod(grid) <= resident
    require(
        is_resident or not is_cooperative,
        "the blocks of this cooperative launch cannot all run at once",
        raw.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
    )

    arguments = _pack_arguments(function, table, extra)
    context.syscalls_used |= kernel.syscalls
    return KernelWork(
        lambda: Launch(
            kernel, context, grid, block, cluster, shared_bytes, arguments, is_cooperative, is_resident
        ),
        attributes,
    )


def _pack_arguments(function: Function, table: Out, extra: Out) -> bytes:
    """Copy the arguments from `kernelParams` or `extra` into one block, laid out as the kernel declares."""
    parameters = function.declaration.parameters
    block = bytearray(parameters[-1].offset + parameters[-1].nbytes if parameters else 0)
    require(not (table and extra), "only one of kernelParams and extra may be given")
    if extra:
        keys = itertools.takewhile(lambda index: extra[index], range(0, 6, 2))
        given = {extra[index]: extra[index + 1] for index in keys}
        start, size = (
            given.get(raw.CU_LAUNCH_PARAM_BUFFER_POINTER),
            given.get(raw.CU_LAUNCH_PARAM_BUFFER_SIZE),
        )
        fits = start and size and ctypes.c_size_t.from_address(size).value == len(block)
        require(fits, f"extra must give a buffer of {len(block)} bytes")
        return ctypes.string_at(start or 0, len(block))
    for index, parameter in enumerate(parameters):
        require(table and table[index], f"argument {index + 1} is missing")
        block[parameter.offset : parameter.offset + parameter.nbytes] = ctypes.string_at(
            table[index], parameter.nbytes
        )
    return bytes(block)
