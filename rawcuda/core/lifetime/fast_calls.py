"""The driver functions on the busiest paths, and the thread state that those calls depend on."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import byref, c_int, c_void_p
from typing import Any

from rawcuda import raw
from rawcuda.raw.calls import bare, error_for

# This turns an address, a handle or a size into an argument for a bare function.
as_param = c_void_p.from_param

# These threads are running a stream's host callback, in which CUDA must not be called.
CALLBACK_THREADS: set[int] = set()


class FastCalls:
    """Driver functions that are bound without `argtypes`. Each returns a status; see `raw.calls.bare`."""

    def __init__(self, cu: raw.Api) -> None:
        self._cu = cu
        self.get_context_id = bare(cu, "cuCtxGetId")
        self.push_context = bare(cu, "cuCtxPushCurrent")
        self.pop_context = bare(cu, "cuCtxPopCurrent")
        self.exchange_capture_mode = bare(cu, "cuThreadExchangeStreamCaptureMode")
        self.get_capture_status = bare(cu, "cuStreamIsCapturing")
        self.get_stream_context = bare(cu, "cuStreamGetCtx")
        self.synchronize_stream = bare(cu, "cuStreamSynchronize")
        self.record_event = bare(cu, "cuEventRecord")
        self.launch = bare(cu, "cuLaunchKernelEx")
        self.copy_to_device = bare(cu, "cuMemcpyHtoDAsync")
        self.copy_to_host = bare(cu, "cuMemcpyDtoHAsync")
        # These two are only for bookkeeping, and never for a wait that the program has asked for.
        self.query_stream: Callable[..., int] = cu.capabilities.peek_stream or bare(cu, "cuStreamQuery")
        self.query_event: Callable[..., int] = cu.capabilities.peek_event or bare(cu, "cuEventQuery")

    def relax_capture_mode(self) -> object:
        """Put this thread in relaxed capture mode. Return what `restore_capture_mode` needs to undo that.

        While a stream is being captured, the driver forbids allocations, frees, queries and waits on other
        streams, contexts and even threads, and invalidates the capture if it sees one. rawcuda cannot know
        of another library's capture, so it makes all such calls in relaxed mode, where they are allowed.
        """
        mode = byref(c_int(raw.CU_STREAM_CAPTURE_MODE_RELAXED))
        return None if self.exchange_capture_mode(mode) else mode

    def restore_capture_mode(self, previous: object) -> None:
        if previous is not None:
            self.exchange_capture_mode(previous)

    def relaxed(self, function: Callable[[Any], int], argument: object) -> int:
        """Make one call in relaxed capture mode."""
        mode = self.relax_capture_mode()
        try:
            return function(argument)
        finally:
            self.restore_capture_mode(mode)

    def is_capturing(self, stream: int) -> bool:
        """Return whether a stream is being captured, in which case it must not be queried or waited for.

        The default stream counts as captured while any blocking stream is, because using it would invalidate
        that capture.
        """
        capture_status = c_int()
        status = self.get_capture_status(as_param(stream), byref(capture_status))
        if status and status != raw.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            raise error_for(self._cu, "cuStreamIsCapturing", (stream, capture_status), status)
        return bool(status or capture_status.value)
