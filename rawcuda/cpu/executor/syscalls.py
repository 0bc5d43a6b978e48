"""PTX's system calls: the functions behind printf, malloc, free and assert, which the driver supplies.

Each function takes one array for each parameter, with a value for each thread, and returns their results.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.printf import Formatter
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes


def _vprintf(threads: ActiveThreads, templates: Lanes, arguments: Lanes) -> list[int]:
    """Print for each thread. As on a GPU, the result is the number of arguments, or -1 for a null format."""
    results = []
    for thread, template, address in zip(_each(threads), templates.tolist(), arguments.tolist(), strict=True):
        if not template:
            results.append(2**32 - 1)
            continue
        formatter = Formatter(address, partial(_read_bytes, thread), partial(_read_string, thread))
        sys.stdout.write(formatter.format(_read_string(thread, template)).decode(errors="replace"))
        results.append(formatter.argument_count)
    sys.stdout.flush()
    return results


def _malloc(threads: ActiveThreads, sizes: Lanes) -> list[int]:
    return [threads.batch.launch.context.heap.allocate(size) for size in sizes.tolist()]


def _free(threads: ActiveThreads, addresses: Lanes) -> list[int]:
    context = threads.batch.launch.context
    for lane, address in zip(threads.lanes, addresses.tolist(), strict=True):
        if address and not context.heap.free(address):
            position = context.space.describe_address(address)
            problem = f"it frees {address:#x}, which is no block from malloc; that address {position}"
            raise FaultError(lane, problem, kind="freed" if context.space.find_freed(address) else "other")
    return [0]


def _assertfail(
    threads: ActiveThreads,
    conditions: Lanes,
    files: Lanes,
    lines: Lanes,
    functions: Lanes,
    _char_sizes: Lanes,
) -> list[int]:
    thread = next(_each(threads))
    condition, file, function = (
        _read_string(thread, int(addresses[0])).decode(errors="replace")
        for addresses in (conditions, files, functions)
    )
    problem = f"the assertion `{condition}` failed in {function} ({file}:{lines[0]})"
    raise FaultError(threads.lanes[0], problem, raw.CUDA_ERROR_ASSERT)


def _set_conditional(threads: ActiveThreads, handles: Lanes, values: Lanes) -> list[int]:
    conditions = threads.batch.launch.context.conditions
    for lane, handle, value in zip(threads.lanes, handles.tolist(), values.tolist(), strict=True):
        if handle not in conditions:
            raise FaultError(lane, f"it sets the conditional handle {handle:#x}, which no graph has")
        conditions[handle] = value
    return [0]


class Syscall(NamedTuple):
    """The implementation of a system call, and the number of parameters that PTX declares it with."""

    run: Callable[..., list[int]]
    parameter_count: int


SYSCALLS = {
    "vprintf": Syscall(_vprintf, 2),
    "malloc": Syscall(_malloc, 1),
    "free": Syscall(_free, 1),
    "__assertfail": Syscall(_assertfail, 5),
    "cudaGraphSetConditional": Syscall(_set_conditional, 2),
}


def _each(threads: ActiveThreads) -> Iterator[ActiveThreads]:
    return (threads.subset(np.array([position])) for position in range(len(threads.lanes)))


def _read_bytes(thread: ActiveThreads, address: int, size: int) -> bytes:
    (value,) = access.load(thread, Access("generic", "read", size), np.array([address], np.uint64))
    return bytes(value.data)


def _read_string(thread: ActiveThreads, address: int) -> bytes:
    """Read a C string. In global memory its start is read in one piece. All else is read byte by byte."""
    region = thread.batch.launch.context.space.find(address)
    text = bytes(region.bytes_at(address, min(region.end - address, 4096)).data) if region else b""
    while 0 not in text:
        text += _read_bytes(thread, address + len(text), 1)
    return text[: text.index(0)]
