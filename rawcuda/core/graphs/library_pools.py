"""Keeps the memory that PyTorch and CuPy allocate during a capture for the graph.

A captured operation's temporaries are freed as soon as it is recorded, but the graph writes to them at every
launch. If they went back to the library's common pool, a launch would overwrite whatever was allocated next.
"""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.ordering.capture import Capture
from rawcuda.user_code import stack_level_of_user


class _PyTorchPool:
    """A private pool of PyTorch's allocator. PyTorch may free its unused memory once this object is gone."""

    def __init__(self, torch: Any, ordinal: int, begin: Any, cleanup: ExitStack) -> None:
        pool = torch.cuda.graph_pool_handle()
        begin(ordinal, pool)
        cleanup.callback(torch._C._cuda_endAllocateToPool, ordinal, pool)
        weakref.finalize(self, torch._C._cuda_releasePool, ordinal, pool).atexit = False


@contextmanager
def private_pools(capture: Capture) -> Iterator[None]:
    """Have the libraries that the program has imported allocate from pools that the graph keeps."""
    state = capture.state
    with ExitStack() as cleanup:
        if state.is_primary and not state.capabilities.host_address:  # Only there do the libraries run.
            if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
                _use_pytorch_pools(torch, capture, cleanup)
            if cupy := sys.modules.get("cupy"):
                capture.held.append(pool := cupy.cuda.MemoryPool(_CuPyAllocator(cupy, state)))
                cleanup.enter_context(cupy.cuda.using_allocator(pool.malloc))
        yield


def _use_pytorch_pools(torch: Any, capture: Capture, cleanup: ExitStack) -> None:
    """These are the calls behind `torch.cuda.use_mem_pool`.

    That function is not used, because destroying its `MemPool` frees memory, which is forbidden while any
    other capture is going on.
    """
    if torch.cuda.get_allocator_backend() != "native":
        return  # The other backend calls cudaMallocAsync, which the driver records in the graph itself.
    if not hasattr(torch._C, "_cuda_beginAllocateCurrentThreadToPool"):
        warnings.warn(
            f"PyTorch {torch.__version__} cannot give a capture a memory pool of its own, so a graph with "
            "its operations may overwrite other tensors. Upgrade PyTorch, or use torch.cuda.graph for those",
            RuntimeWarning,
            stacklevel=stack_level_of_user(),
        )
        return
    ordinal = capture.state.device.ordinal
    with capture.activated(), torch.cuda.stream(torch.cuda.ExternalStream(capture.stream, ordinal)):
        torch.cuda.init()
        # The first pool serves a backward pass, which has its own thread. The second serves other streams.
        for begin in (
            torch._C._cuda_beginAllocateCurrentStreamToPool,
            torch._C._cuda_beginAllocateCurrentThreadToPool,
        ):
            capture.held.append(_PyTorchPool(torch, ordinal, begin, cleanup))


class _CuPyAllocator:
    """Allocates for CuPy in relaxed capture mode, so that an allocation does not invalidate the capture."""

    def __init__(self, cupy: Any, state: ContextState) -> None:
        self._cuda, self._state = cupy.cuda, state

    def __call__(self, nbytes: int) -> Any:
        with self._state.activated():
            return self._cuda.MemoryPointer(self._cuda.Memory(nbytes), 0)
