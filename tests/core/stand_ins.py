"""Stand-ins for other libraries' arrays, streams and graph captures, which follow the specifications."""

from contextlib import contextmanager

from rawcuda import raw
from rawcuda.core.interop import array_export
from rawcuda.core.types.array_view import array_over


class ByInterface:
    """An array that has only the CUDA array interface."""

    def __init__(self, buffer, **changes):
        self.buffer = buffer
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (buffer.address, False),
            "shape": buffer.shape,
            "strides": buffer.strides,
            "typestr": buffer.dtype.str,
            **changes,
        }


class ByDLPack:
    """An array that has only DLPack. It notes the streams that it is told."""

    def __init__(self, buffer, read_only=False, ordinal=0):
        self.buffer, self.read_only, self.ordinal, self.streams = buffer, read_only, ordinal, []

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream, max_version=None):
        self.streams.append(stream)
        array = array_over(self.buffer.address, self.buffer._layout, self.read_only, self)
        return array_export.make_capsule(array, (2, 0), max_version, False)


class ByOldDLPack(ByDLPack):
    """An array whose library is older than DLPack 1."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class ForeignStream:
    """A stream that has only `__cuda_stream__`."""

    def __init__(self, handle):
        self.handle = handle
        self.__cuda_stream__ = lambda: (0, handle)


class HostTensor:
    """A host array that is not NumPy's, and has only DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__

    def __dlpack_device__(self):
        return 1, 0


@contextmanager
def foreign_capture(ctx, stream, mode=raw.CU_STREAM_CAPTURE_MODE_GLOBAL):
    """Capture a stream with raw calls, as PyTorch does, and then run the graph once.

    This raises CudaError if anything in the block has invalidated the capture.
    """
    cu = raw.load()
    with ctx.activate():
        cu.cuStreamBeginCapture(stream.handle, mode)
        try:
            yield
        finally:
            cu.cuStreamEndCapture(stream.handle, graph := raw.CUgraph())
        cu.cuGraphInstantiateWithFlags(executable := raw.CUgraphExec(), graph, 0)
        cu.cuGraphLaunch(executable, stream.handle)
        cu.cuStreamSynchronize(stream.handle)
        cu.cuGraphExecDestroy(executable)
        cu.cuGraphDestroy(graph)
