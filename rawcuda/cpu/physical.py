"""The memory that cuMemCreate allocates. It is a Linux memfd, so that other processes can map it."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from functools import cache
from typing import Any

from rawcuda import raw
from rawcuda.cpu.memory import POISON, Store, host_bytes
from rawcuda.cpu.status import require

GRANULARITY = mmap.ALLOCATIONGRANULARITY

_MFD_CLOEXEC = 1


class PhysicalMemory:
    """What a CUmemGenericAllocationHandle refers to.

    As on a GPU, releasing the handle closes the file descriptor, even if the memory is still mapped.
    """

    def __init__(self, descriptor: int, device: int, *, is_shareable: bool) -> None:
        """Map a memfd, and take over its descriptor. The file has the memory, then a byte for the device."""
        self.descriptor, self.device, self.is_shareable = descriptor, device, is_shareable
        self.close_descriptor = weakref.finalize(self, os.close, descriptor)
        self.nbytes = os.fstat(descriptor).st_size - 1
        self.reference_count = 1  # The handle and each mapping count as one.
        # Python's mmap would keep a duplicate of the descriptor open.
        libc = _libc()
        address = libc.mmap(
            None, self.nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0
        )
        require(address != -1, "the host is out of memory", raw.CUDA_ERROR_OUT_OF_MEMORY)
        self.store = Store(host_bytes(address, self.nbytes))
        weakref.finalize(self.store.bytes.base, libc.munmap, address, self.nbytes).atexit = False

    @classmethod
    def create(cls, nbytes: int, device: int, *, is_shareable: bool) -> PhysicalMemory:
        descriptor = _libc().memfd_create(b"rawcuda", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.pwrite(descriptor, bytes([device]), nbytes)
        memory = cls(descriptor, device, is_shareable=is_shareable)
        memory.store.bytes.fill(POISON)
        return memory

    @classmethod
    def open(cls, descriptor: int) -> PhysicalMemory:
        """Map memory that was exported. The caller keeps its descriptor."""
        nbytes = os.fstat(descriptor).st_size - 1
        require(nbytes > 0 and nbytes % GRANULARITY == 0, "the descriptor was not exported by the CPU driver")
        [device] = os.pread(descriptor, 1, nbytes)
        return cls(os.dup(descriptor), device, is_shareable=True)


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return libc
