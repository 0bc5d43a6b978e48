"""Helpers for the tests of the checks that debug mode makes on the CPU driver."""

import numpy as np

import rawcuda
from rawcuda.cpu import CpuDriver

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"


def checked_context(**options):
    """Return a context on a new CPU driver, with the checks for races and uninitialised values on."""
    options = {"races": True, "uninitialized": True, "launch_wait_ms": 600_000} | options
    return rawcuda.Context(driver=rawcuda.debug.Debugger(CpuDriver(), **options))


def mistake_of(kernel, *arguments, **options):
    """Launch a kernel, and return its KernelError, or None if it has made no mistake."""
    try:
        kernel.launch(*arguments, **options)
    except rawcuda.KernelError as error:
        return error.with_traceback(None)
    return None


def three_buffers(ctx):
    """Return the `data`, `flags` and `fresh` that the kernels in the folder `pairs` take."""
    zeros = np.zeros(65536, np.int32)
    return ctx.upload(zeros), ctx.upload(zeros), ctx.alloc(len(zeros), np.int32)
