"""The number of multiprocessors of a simulated device, and what the driver says about a running kernel."""

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.cpu import CpuDriver
from tests.support import once, refused

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"
# Every thread counts itself, and waits until all threads of the grid have done so.
MEET = f"""{HEADER}.entry meet(.param .u64 counter, .param .u32 total) {{
    .reg .b64 p; .reg .b32 seen, wanted, id; .reg .pred is_early;
    ld.param.u64 p, [counter]; ld.param.u32 wanted, [total];
    red.add.u32 [p], 1;
    mov.u32 id, %smid; red.max.u32 [p+4], id;
    mov.u32 id, %nsmid; st.u32 [p+8], id;
again:
    ld.volatile.u32 seen, [p]; setp.lt.u32 is_early, seen, wanted; @is_early bra again;
}}""".encode()


def test_a_grid_that_fits_on_the_multiprocessors_runs_all_at_once():
    with rawcuda.Context(driver=CpuDriver(multiprocessors=20)) as ctx:
        counts = ctx.upload(np.zeros(3, np.uint32))
        ctx.load(MEET).kernels["meet"].launch(counts, 40 * 1024, grid=40, block=1024)
        ctx.synchronize(timeout=20)
        assert counts.download().tolist() == [40 * 1024, 19, 20]


def test_the_count_limits_a_cooperative_launch(monkeypatch):
    monkeypatch.setenv("RAWCUDA_CPU_MULTIPROCESSORS", "3")
    with rawcuda.Context(driver=CpuDriver()) as ctx:
        meet, counts = ctx.load(MEET).kernels["meet"], ctx.upload(np.zeros(3, np.uint32))
        meet.launch(counts, 6 * 1024, grid=6, block=1024, cooperative=True)
        assert counts.download().tolist() == [6 * 1024, 2, 3]
        with pytest.raises(rawcuda.Error, match=r"(?i)cooperative"):
            meet.launch(counts, 0, grid=7, block=1024, cooperative=True)


@pytest.mark.parametrize("count", [0, 257, 1.5, "many"])
def test_a_bad_count_is_refused(count):
    with refused(rawcuda.ArgumentError, f"multiprocessors takes 1 to 256, got {count}"):
        CpuDriver(multiprocessors=count)


def test_the_driver_says_where_a_running_kernel_is(machine, cpu):
    describe = raw.load(machine).capabilities.describe_running_kernel
    counts = cpu.pinned(3, np.uint32)
    counts[:] = 0
    once(cpu.load(MEET).kernels["meet"], cpu.as_buffer(counts), 2)
    assert describe() == ""
    with pytest.raises(rawcuda.WaitTimeoutError):
        cpu.synchronize(timeout=0.05)
    where = describe()
    counts[0] = 2
    cpu.synchronize()
    assert where.startswith("kernel meet is running, with block (0, 0, 0), thread (0, 0, 0) at PTX line 11: ")
    assert describe() == ""
