"""Compiles CUDA C++ with NVRTC, which the extra `nvrtc` installs.

A `Request` says what to compile, and `compiler.py` turns it into a `Compiled`. `cache.py` keeps that on disk
for as long as its `Dependencies` are unchanged, and `modules.py` loads it into a context.
"""

from rawcuda.nvrtc.modules import compile_module, compile_ptx, is_cuda_source, load_file, newest_ptx_version
from rawcuda.nvrtc.request import read_request

__all__ = [
    "compile_module",
    "compile_ptx",
    "is_cuda_source",
    "load_file",
    "newest_ptx_version",
    "read_request",
]
