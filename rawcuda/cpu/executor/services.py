"""The functions that a driver gives to kernels: printf, malloc, free and assert."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.printf import Formatter
from rawcuda.cpu.executor.wave import FaultError, Wave
from rawcuda.cpu.memory import Lanes


def _print(wave: Wave, formats: Lanes, arguments: Lanes) -> list[int]:
    counts = []
    for thread, text, address in zip(_one_by_one(wave), formats.tolist(), arguments.tolist(), strict=True):
        formatter = Formatter(address, partial(_read, thread), partial(_string, thread))
        sys.stdout.write(formatter.format(_string(thread, text)).decode(errors="replace") if text else "")
        counts.append(formatter.argument_count if text else 2**32 - 1)
    sys.stdout.flush()
    return counts


def _allocate(wave: Wave, sizes: Lanes) -> list[int]:
    return [wave.batch.launch.host.heap.allocate(size) for size in sizes.tolist()]


def _free(wave: Wave, addresses: Lanes) -> list[int]:
    host = wave.batch.launch.host
    for lane, address in zip(wave.lanes, addresses.tolist(), strict=True):
        if address and not host.heap.free(address):
            problem = (
                f"it frees {address:#x}, which is no block from malloc; that {host.space.position(address)}"
            )
            raise FaultError(lane, problem)
    return [0]


def _fail_assertion(
    wave: Wave, claims: Lanes, files: Lanes, lines: Lanes, functions: Lanes, _sizes: Lanes
) -> list[int]:
    thread = next(_one_by_one(wave))
    claim, file, function = (
        _string(thread, int(addresses[0])).decode(errors="replace")
        for addresses in (claims, files, functions)
    )
    problem = f"the assertion `{claim}` failed in {function} ({file}:{lines[0]})"
    raise FaultError(wave.lanes[0], problem, raw.CUDA_ERROR_ASSERT)


SERVICES: dict[str, Callable[..., list[int]]] = {
    "vprintf": _print,
    "malloc": _allocate,
    "free": _free,
    "__assertfail": _fail_assertion,
}


def _one_by_one(wave: Wave) -> Iterator[Wave]:
    return (wave.subset(np.array([place])) for place in range(len(wave.lanes)))


def _read(thread: Wave, address: int, size: int) -> bytes:
    (value,) = access.load(thread, Access("generic", "read", size), np.array([address], np.uint64))
    return bytes(value.data)


def _string(thread: Wave, address: int) -> bytes:
    region = thread.batch.launch.host.space.find(address)
    text = bytes(region.bytes_at(address, min(region.end - address, 4096)).data) if region else b""
    while 0 not in text:
        text += _read(thread, address + len(text), 1)
    return text[: text.index(0)]
