"""The host memory behind the virtual memory functions.

What cuMemCreate allocates is a Linux memfd, so that other processes can map it. A reservation has a range of
host addresses of its own, so that mappings which are neighbours on the device are neighbours on the host too.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from functools import cache
from typing import Any

from rawcuda import raw
from rawcuda.cpu.memory import POISON, Lanes, host_bytes
from rawcuda.cpu.status import require
from rawcuda.memfd import create_memfd

GRANULARITY = mmap.ALLOCATIONGRANULARITY

# Python has no names for these constants of Linux.
_MAP_FIXED, _PROT_NONE = 0x10, 0


class PhysicalMemory:
    """What a CUmemGenericAllocationHandle refers to.

    As on a GPU, releasing the handle closes the file descriptor, even if the memory is still mapped.
    """

    def __init__(self, descriptor: int, device: int, *, is_shareable: bool) -> None:
        """Take over the descriptor of a memfd. The file has the memory, and then a byte for the device."""
        self.descriptor, self.device, self.is_shareable = descriptor, device, is_shareable
        self.close_descriptor = weakref.finalize(self, os.close, descriptor)
        self.nbytes = os.fstat(descriptor).st_size - 1
        self.reference_count = 1  # The handle and each mapping count as one.

    @classmethod
    def create(cls, nbytes: int, device: int, *, is_shareable: bool) -> PhysicalMemory:
        descriptor = create_memfd(b"rawcuda")
        os.pwrite(descriptor, bytes([device]), nbytes)
        memory = cls(descriptor, device, is_shareable=is_shareable)
        memory.map_over(content := reserve_host_addresses(nbytes))
        content.fill(POISON)
        return memory

    @classmethod
    def open(cls, descriptor: int) -> PhysicalMemory:
        """Open memory that was exported. The caller keeps its descriptor."""
        nbytes = os.fstat(descriptor).st_size - 1
        require(nbytes > 0 and nbytes % GRANULARITY == 0, "the descriptor was not exported by the CPU driver")
        [device] = os.pread(descriptor, 1, nbytes)
        return cls(os.dup(descriptor), device, is_shareable=True)

    def map_over(self, addresses: Lanes) -> None:
        """Make this the memory of a slice of what `reserve_host_addresses` returned."""
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        _mmap(addresses.ctypes.data, self.nbytes, protection, flags, self.descriptor)


def reserve_host_addresses(nbytes: int) -> Lanes:
    """Return a uint8 array that has no memory yet. Its addresses are given back with its last view."""
    address = _mmap(None, nbytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    addresses = host_bytes(address, nbytes)
    weakref.finalize(addresses.base, _libc().munmap, address, nbytes).atexit = False
    return addresses


def unmap(addresses: Lanes) -> None:
    """Undo `map_over`. Blank pages take the memory's place, so that a stale array cannot crash Python."""
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    _mmap(addresses.ctypes.data, len(addresses), protection, flags)


def _mmap(address: int | None, nbytes: int, protection: int, flags: int, descriptor: int = -1) -> int:
    # Python's mmap cannot choose an address, and it would keep a duplicate of the descriptor open.
    start: int = _libc().mmap(address, nbytes, protection, flags, descriptor, 0)
    require(start != -1, "the host is out of memory", raw.CUDA_ERROR_OUT_OF_MEMORY)
    return start


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return libc
