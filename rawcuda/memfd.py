"""Linux's files in memory, which processes can share by passing a descriptor."""

from __future__ import annotations

import ctypes
import os

_MFD_CLOEXEC = 1


def create_memfd(name: bytes) -> int:
    """Do what `os.memfd_create` does. Some builds of Python, such as conda's, lack that function."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name, _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
