"""The functions that a driver gives to kernels: printf, malloc, free and assert."""

from __future__ import annotations

import re
import struct
import sys
from collections.abc import Callable, Iterator

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.wave import FaultError, Wave
from rawcuda.cpu.memory import Lanes

_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d*)(\.(?:\*|\d*))?(hh|h|ll|l|z|j|t)?([diouxXcfFeEgGaAsp%])")


def _print(wave: Wave, formats: Lanes, arguments: Lanes) -> list[int]:
    counts = []
    for thread, text, address in zip(_one_by_one(wave), formats.tolist(), arguments.tolist(), strict=True):
        formatter = _Formatter(thread, address)
        sys.stdout.write(_CONVERSION.sub(formatter.convert, _string(thread, text)) if text else "")
        counts.append(formatter.count if text else 2**32 - 1)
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
    claim, file, function = (_string(thread, int(addresses[0])) for addresses in (claims, files, functions))
    problem = f"the assertion `{claim}` failed in {function} ({file}:{lines[0]})"
    raise FaultError(wave.lanes[0], problem, raw.CUDA_ERROR_ASSERT)


SERVICES: dict[str, Callable[..., list[int]]] = {
    "vprintf": _print,
    "malloc": _allocate,
    "free": _free,
    "__assertfail": _fail_assertion,
}


class _Formatter:
    """C's conversions, on one thread's arguments. Each of those is aligned to its size."""

    def __init__(self, thread: Wave, address: int) -> None:
        self.count = 0
        self._thread = thread
        self._address = address

    def convert(self, match: re.Match[str]) -> str:
        flags, width, precision, size, letter = match.groups("")
        if letter == "%":
            return "%"
        width = str(self._take("i")) if width == "*" else width
        precision = f".{max(self._take('i'), 0)}" if precision == ".*" else precision
        padding = f"%{'-' * ('-' in flags)}{width}s"
        if letter in "fFeEgG":
            value = self._take("d")
            return (
                f"%{flags if np.isfinite(value) else flags.replace('0', '')}{width}{precision}{letter}"
                % value
            )
        if letter in "aA":
            text = re.sub(r"\.?0*p", "p", float(self._take("d")).hex())
            return padding % (text.upper() if letter == "A" else text)
        if letter == "s":
            address = int(self._take("Q"))
            return padding % (f"%{precision}s" % (_string(self._thread, address) if address else "(null)"))
        if letter == "p":
            return padding % (hex(address) if (address := int(self._take("Q"))) else "(nil)")
        if letter == "c":
            return padding % chr(int(self._take("I")) % 256)
        bits = {"": 32, "h": 16, "hh": 8}.get(size, 64)
        number = int(self._take("Q" if bits == 64 else "I")) % 2**bits
        if letter in "di" and number >> bits - 1:
            number -= 2**bits
        if letter == "o" and "#" in flags:  # Python's prefix would be 0o
            return padding % (f"0{number:o}" if number else "0")
        flags = flags if number else flags.replace("#", "")
        return str(f"%{flags}{width}{precision}{letter}" % number)

    def _take(self, code: str) -> float:
        size = struct.calcsize(code)
        self._address += -self._address % size + size
        self.count += 1
        value: float = struct.unpack(code, _read(self._thread, self._address - size, size))[0]
        return value


def _one_by_one(wave: Wave) -> Iterator[Wave]:
    return (wave.subset(np.array([place])) for place in range(len(wave.lanes)))


def _read(thread: Wave, address: int, size: int) -> bytes:
    (value,) = access.load(thread, Access("generic", "read", size), np.array([address], np.uint64))
    return bytes(value.data)


def _string(thread: Wave, address: int) -> str:
    region = thread.batch.launch.host.space.find(address)
    text = bytes(region.bytes_at(address, min(region.end - address, 4096)).data) if region else b""
    while 0 not in text:
        text += _read(thread, address + len(text), 1)
    return text[: text.index(0)].decode(errors="replace")
