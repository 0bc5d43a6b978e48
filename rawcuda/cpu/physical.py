"""Memory that several processes can map: a Linux memfd."""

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

_CLOSE_ON_EXEC = 1


class Physical:
    """As with a GPU's driver, a mapping that has outlived its handle takes no descriptor."""

    def __init__(self, descriptor: int, device: int, *, is_shareable: bool) -> None:
        """It takes over the descriptor. The file's last byte, past the memory, is the device's ordinal."""
        self.descriptor, self.device, self.is_shareable = descriptor, device, is_shareable
        self.close_descriptor = weakref.finalize(self, os.close, descriptor)
        self.nbytes = os.fstat(descriptor).st_size - 1
        self.uses = 1  # its handle and its mappings
        # Not Python's mmap, which keeps a descriptor of its own.
        libc = _libc()
        address = libc.mmap(
            None, self.nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0
        )
        require(address != -1, "the host is out of memory", raw.CUDA_ERROR_OUT_OF_MEMORY)
        self.store = Store(host_bytes(address, self.nbytes))
        weakref.finalize(self.store.bytes.base, libc.munmap, address, self.nbytes).atexit = False

    @classmethod
    def create(cls, nbytes: int, device: int, *, is_shareable: bool) -> Physical:
        descriptor = _libc().memfd_create(b"rawcuda", _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.pwrite(descriptor, bytes([device]), nbytes)
        made = cls(descriptor, device, is_shareable=is_shareable)
        made.store.bytes.fill(POISON)
        return made

    @classmethod
    def open(cls, descriptor: int) -> Physical:
        nbytes = os.fstat(descriptor).st_size - 1
        require(nbytes > 0 and nbytes % GRANULARITY == 0, "the descriptor is not from the CPU driver")
        [device] = os.pread(descriptor, 1, nbytes)
        return cls(os.dup(descriptor), device, is_shareable=True)


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return libc
