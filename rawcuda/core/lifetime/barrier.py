"""Waits for all work in a context without invalidating a stream capture."""

from __future__ import annotations

from rawcuda import raw
from rawcuda.errors import OutOfMemoryError
from rawcuda.raw.calls import error_for


class ContextBarrier:
    """Stands in for cuCtxSynchronize, which invalidates every capture in its context, on any thread.

    The driver cannot say whether a context has a capture, and documents no safe way to wait for all its
    streams. But cuMemFree does wait for them, and is allowed in relaxed capture mode. So this frees one byte.
    It always keeps another byte allocated, which spares the driver from mapping and unmapping a page each
    time.

    Callers must be in relaxed capture mode, and have made the context current.
    """

    def __init__(self, cu: raw.Api) -> None:
        self._cu = cu
        self._scratch: list[int] = []

    def wait(self) -> None:
        cu = self._cu
        if wait_for_all_streams := cu.capabilities.wait_for_all_streams:
            if status := wait_for_all_streams():
                raise error_for(cu, "cuCtxSynchronize", (), status)
            return
        try:
            for _ in range(1 if self._scratch else 2):
                cu.cuMemAlloc(address := raw.CUdeviceptr(), 1)
                self._scratch.append(address.value)
        except OutOfMemoryError:
            cu.cuCtxSynchronize()  # Risking a capture is better than never freeing the memory that is needed.
        else:
            cu.cuMemFree(self._scratch.pop())

    def close(self) -> None:
        while self._scratch:
            self._cu.unchecked.cuMemFree(self._scratch.pop())
