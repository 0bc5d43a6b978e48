"""Checks that both drivers invalidate a stream capture exactly when a real GPU does."""

import ctypes
import json

import pytest

from rawcuda import raw
from tests.support import python
from tools.record import FOLDER

RELAXED = raw.CU_STREAM_CAPTURE_MODE_RELAXED


@pytest.fixture
def make_stream(ctx, cu):
    streams = []

    def make():
        cu.cuStreamCreate(stream := raw.CUstream(), raw.CU_STREAM_NON_BLOCKING)
        streams.append(stream)
        return stream

    with ctx.activate():
        yield make
        for stream in streams:
            cu.cuStreamDestroy(stream)


def capture_info(cu, stream):
    status, capture_id = ctypes.c_int(), ctypes.c_uint64()
    cu.cuStreamGetCaptureInfo_v11030(stream, status, capture_id, None, None, None)
    return status.value, capture_id.value


def test_captures_match_the_record(cu):
    done = python("-m", "tools.record.captures")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads((FOLDER / "captures.json").read_text())["answers"]


def test_an_invalidated_capture_refuses_work_until_it_is_ended(ctx, cu, make_stream):
    stream, out = make_stream(), ctx.alloc(1, "i4")
    cu.cuStreamBeginCapture(stream, RELAXED)
    cu.unchecked.cuStreamQuery(stream)
    found = [
        capture_info(cu, stream)[0],
        cu.unchecked.cuMemsetD32Async(out.address, 1, 1, stream),
        cu.unchecked.cuStreamEndCapture(stream, raw.CUgraph()),
    ]
    assert found == [
        raw.CU_STREAM_CAPTURE_STATUS_INVALIDATED,
        *[raw.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED] * 2,
    ]
    cu.cuMemsetD32Async(out.address, 2, 1, stream)
    cu.cuStreamSynchronize(stream)
    assert out.download() == 2


def test_each_capture_has_one_id_for_all_its_streams(cu, make_stream):
    origin, branch, ids = make_stream(), make_stream(), []
    cu.cuEventCreate(event := raw.CUevent(), 0)
    for _ in range(5):
        cu.cuStreamBeginCapture(origin, RELAXED)
        for signalling, waiting in [(origin, branch), (branch, origin)]:
            cu.cuEventRecord(event, signalling)
            cu.cuStreamWaitEvent(waiting, event, 0)
        ids += {capture_info(cu, stream)[1] for stream in (origin, branch)}
        cu.cuStreamEndCapture(origin, graph := raw.CUgraph())
        cu.cuGraphDestroy(graph)
    cu.cuEventDestroy(event)
    assert len(ids) == len(set(ids)) == 5


@pytest.mark.parametrize("destroyed", ["stream", "context"])
def test_a_capture_that_nobody_can_end_forbids_nothing(cpu, machine, destroyed):
    cu = raw.load(machine)
    with cpu.activate():
        cu.cuCtxCreate_v3020(context := raw.CUcontext(), 0, 0)
        cu.cuStreamCreate(stream := raw.CUstream(), 0)
        cu.cuStreamBeginCapture(stream, raw.CU_STREAM_CAPTURE_MODE_GLOBAL)
        if destroyed == "stream":
            cu.cuStreamDestroy(stream)
            cu.cuCtxPopCurrent(context)
        else:
            cu.cuCtxDestroy(context)
        assert cu.unchecked.cuMemAlloc(raw.CUdeviceptr(), 8) == raw.CUDA_SUCCESS
