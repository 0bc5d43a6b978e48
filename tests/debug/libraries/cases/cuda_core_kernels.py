"""The launches of cuda.core are checked."""

import ctypes

import cupy
import numpy as np
import pytest
from cuda.core import Device, LaunchConfig, ObjectCode, Program, ProgramOptions, launch

from tests.debug.libraries.cases.support import checks, line_marked, reasons_for, reported

SOURCE = r"""
extern "C" __global__ void fill(double* out, double a, float b, int c, bool d, long e) {
    out[blockIdx.x * blockDim.x + threadIdx.x] = a + b + c + d + e;  // no bound
}
"""
NUMBERS = 0.5, np.float32(2), ctypes.c_int(4), True, -16


@pytest.fixture(scope="module")
def stream():
    Device().set_current()
    return Device().create_stream()


@pytest.fixture(scope="module")
def code(stream):
    return Program(SOURCE, "c++", ProgramOptions(arch=f"sm_{Device().arch}")).compile("cubin")


@pytest.mark.parametrize("cluster", [None, 2])
def test_a_correct_launch_gives_its_result(stream, code, cluster):
    x = cupy.zeros(64)
    cupy.cuda.runtime.deviceSynchronize()
    config = LaunchConfig(grid=2 // (cluster or 1), block=32, cluster=cluster)
    with checks(1):
        launch(stream, config, code.get_kernel("fill"), x.data.ptr, *NUMBERS)
    assert x.tolist() == [-8.5] * 64


def test_the_overrun_of_a_buffer_is_reported(stream, code):
    buffer, kernel = Device().allocate(80, stream=stream), code.get_kernel("fill")
    places = f"{line_marked(__file__, 'no bound')})", f"{line_marked(__file__, 'overrun')}\n"
    with reported("out_of_bounds", "argument 1, a Buffer (80 bytes", *places):
        launch(stream, LaunchConfig(grid=1, block=11), kernel, buffer, *NUMBERS)  # overrun


def test_a_kernel_of_unknown_origin_runs_and_is_counted(stream, code):
    x, kernel = cupy.zeros(1), ObjectCode.from_cubin(code.code).get_kernel("fill")
    cupy.cuda.runtime.deviceSynchronize()
    with checks(0):
        launch(stream, LaunchConfig(grid=1, block=1), kernel, x.data.ptr, *NUMBERS)
    stream.sync()
    assert (x[0], "did not come" in reasons_for("fill")[-1]) == (-8.5, True)
