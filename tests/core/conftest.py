"""The fixtures that several tests of the core use."""

import pytest

from rawcuda import raw
from tests.core.stand_ins import ForeignStream


@pytest.fixture
def their_stream(cu, ctx):
    """Another library's non-blocking stream."""
    with ctx.activate():
        cu.cuStreamCreate(handle := raw.CUstream(), raw.CU_STREAM_NON_BLOCKING)
    yield ForeignStream(handle.value)
    cu.cuStreamDestroy(handle)


@pytest.fixture
def torch(cu, ctx):
    yield pytest.importorskip("torch")
    cu.cuCtxSetCurrent(None)  # PyTorch leaves its context current, for which `ctx` would blame rawcuda.
