"""The accelerator's calls to a driver that is written in C. With the CPU driver it takes another path.

`.ci/sanitize` runs these under AddressSanitizer and UndefinedBehaviorSanitizer.
"""

import ctypes
import gc
import os
import struct
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.core.interop.kernel_argument import KernelArgument, PackedArgument
from tests.core.test_launch_stubs import needs_accelerator
from tests.support import AT_FULL_SIZE, Spy, kernel_of, needs_program, only_cpu, refused

pytestmark = [needs_accelerator, needs_program("cc"), only_cpu]


class NativeLaunches(Spy):
    """A driver whose launches go to native_launch.c, which only notes what it was given."""

    def __init__(self, driver, library):
        super().__init__(driver)
        self._library = library
        library.get_last_config.restype = library.get_last_arguments.restype = ctypes.c_void_p
        self._argument_bytes = (ctypes.c_int * 257).in_dll(library, "argument_bytes")
        self.next_status = ctypes.c_int.in_dll(library, "next_status")
        self.launches = ctypes.c_longlong.in_dll(library, "launches")
        self.launches.value = 0
        ctypes.c_ulonglong.in_dll(library, "context_id").value = rawcuda.shared_context()._resource.state.id

    def resolve(self, symbol, version, argtypes):
        if argtypes is None and symbol in ("cuLaunchKernelEx", "cuCtxGetId"):
            return self._library[symbol]
        return self._driver.resolve(symbol, version, argtypes)

    def load_kernel(self, ctx, sizes):
        """Return a kernel that takes a pointer, and then integers or structs of these sizes."""
        self._argument_bytes[: len(sizes) + 2] = [8, *sizes, 0]
        declared = (
            f".param .u{8 * n} a{i}" if n <= 8 else f".param .b8 a{i}[{n}]" for i, n in enumerate(sizes)
        )
        return kernel_of(ctx, "k", ", ".join(declared))

    def last_launch(self, layout):
        """Return this thread's last grid width, stream and arguments. `layout` is a format for `struct`."""
        config = struct.unpack("7IP", ctypes.string_at(self._library.get_last_config(), 40))
        data = ctypes.string_at(self._library.get_last_arguments(), struct.calcsize(layout))
        return config[0], config[-1], *struct.unpack(layout, data)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, source = (
        tmp_path_factory.mktemp("native") / "launch.so",
        Path(__file__).with_name("native_launch.c"),
    )
    flags = os.environ.get("CFLAGS", "").split()
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def driver(cu, library):
    return NativeLaunches(cu.driver, library)


@pytest.fixture
def ctx(driver):
    with rawcuda.Context(driver=driver) as context:
        yield context


@pytest.mark.parametrize("sizes", [[], [1, 2, 4, 8], [8] * 255, [4088], [9] * 255], ids=len)
def test_the_driver_gets_every_byte_up_to_the_accelerators_limits(ctx, driver, sizes):
    kernel, x, side = driver.load_kernel(ctx, sizes), ctx.alloc(1, np.int32), ctx.create_stream()
    data = [bytes([1 + i % 127]) * n for i, n in enumerate(sizes)]
    values = [each if len(each) > 8 else int.from_bytes(each, "little") for each in data]
    prepared, layout = kernel.prepare(grid=2, block=1), f"=Q{sum(sizes)}s"
    assert type(prepared) is type(len)
    for grid in (3, 3, 3, [4], [4]):
        prepared(x, *values)
        assert driver.last_launch(layout) == (2, ctx.stream.handle, x.address, b"".join(data))
        kernel.launch(x, *values, grid=grid, block=1, stream=side)
        assert driver.last_launch(layout) == (np.prod(grid), side.handle, x.address, b"".join(data))


def test_a_launch_holds_as_many_buffers_as_it_can_have_arguments(ctx, driver):
    kernel, side = driver.load_kernel(ctx, [8] * 255), ctx.create_stream()
    buffers = [ctx.alloc(1, np.int8) for _ in range(256)]
    for _ in range(3):
        driver.next_status.value = raw.CUDA_ERROR_INVALID_CONTEXT  # The result of the retry is held too.
        kernel.launch(*buffers, grid=[1], block=1, stream=side)
    assert driver.last_launch("256Q")[2:] == tuple(buffer.address for buffer in buffers)
    assert driver.launches.value == 3


def test_a_conversion_may_close_things_and_launch_the_same_kernel(ctx, driver):
    kernel, side = driver.load_kernel(ctx, [4]), ctx.create_stream()
    handle, x = side.handle, ctx.alloc(1, np.int32)
    lease = weakref.ref(x._resource.lease)

    class Meddling(KernelArgument):
        def _as_argument(self, *_details):
            for grid in (5, 5, 5):  # This replaces the configuration that the stub remembers.
                kernel.launch(None, 0, grid=grid, block=1)
            x.close()
            gc.collect()
            assert lease()
            return PackedArgument(struct.pack("i", 9), ())

    address = x.address
    for _ in range(3):
        kernel.launch(x, 1, grid=2, block=1, stream=side)
    kernel.launch(x, Meddling(), grid=2, block=1, stream=side)
    assert (driver.last_launch("=Qi"), lease()) == ((2, handle, address, 9), None)


def test_threads_share_a_stub_while_its_arguments_are_closed(ctx, driver):
    kernel, shared = driver.load_kernel(ctx, [4]), [ctx.alloc(1, np.int32)]

    def work(number):
        for count in range(2000):
            with suppress(rawcuda.ClosedError):
                address = (x := shared[0]).address
                kernel.launch(x, count, grid=number, block=1)
                assert driver.last_launch("=Qi") == (number, ctx.stream.handle, address, count)
            if count % 500 == number:
                x.close()
                shared[0] = ctx.alloc(1, [np.int32, np.float32][number % 2])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(1, 9)))
    assert driver.launches.value > 2000


def test_a_million_launches_leave_reference_counts_alone(ctx, driver):
    """Below full size, there are fifty thousand."""
    kernel, x, side = driver.load_kernel(ctx, [8]), ctx.alloc(1, np.int32), ctx.create_stream()
    big, grid, converted = 2**40, (1, 1), ctypes.c_size_t(5)
    prepared, on_side = kernel.prepare(grid=1, block=1), kernel.prepare(grid=1, block=1, stream=side)
    watched = [x, side, big, grid, converted, x._resource.lease, side._target.lease, kernel._module.lease]

    def counts_after(launches):
        for number in range(launches // 5):
            prepared(x, big)
            on_side(None, converted)
            kernel.launch(x, big, grid=grid, block=1, stream=side)
            kernel.launch(x, x, grid=1, block=1, stream="current")
            kernel.launch(big, number, elements=1000 + number % 7, block=32)
            if number % 100 == 0:
                with refused(rawcuda.ArgumentError, "takes an integer"):
                    prepared(x, grid)
                driver.next_status.value = raw.CUDA_ERROR_INVALID_VALUE
                with refused(rawcuda.CudaError, "cannot launch"):
                    prepared(x, big)
        ctx.synchronize()
        gc.collect()
        # A reference that leaks to any other object shows in the sum, and a leaked object in the blocks.
        held = gc.get_referents(prepared.__self__, on_side.__self__)
        others = sum(map(sys.getrefcount, [*held, None, True, False]))
        return [sys.getrefcount(value) for value in watched], others, sys.getallocatedblocks()

    launches, before = 1_000_000 if AT_FULL_SIZE else 50_000, counts_after(1000)
    after = counts_after(launches)
    assert (after[0], driver.launches.value) == (before[0], launches + 1000)
    assert np.abs(np.subtract(after[1:], before[1:])).max() < 500
