"""The CPU driver's reports on the mistakes of kernels."""

import re

import numpy as np
import pytest

import rawcuda
from tests.support import KERNELS, in_child, load, once, refused


@pytest.fixture
def kernels(cpu):
    return load(cpu, "mistakes").kernels


@pytest.fixture
def fault(cpu, kernels):
    """Return a function that launches a kernel, and returns the name of its error and the report."""

    def fault(name, *arguments, **options):
        once(kernels[name], *arguments, **options)
        with pytest.raises(rawcuda.CudaError) as caught:
            cpu.synchronize()
        return caught.value.name.removeprefix("CUDA_ERROR_"), re.search(
            r": (kernel .*)\. A kernel", str(caught.value)
        )[1]

    return fault


def test_the_whole_report(cpu, fault):
    x = cpu.alloc(1000, np.int32)
    lines = (KERNELS / "mistakes.ptx").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "st.global" in text)
    assert fault("store", x, 2, grid=4, block=250) == (
        "ILLEGAL_ADDRESS",
        "kernel store, block (3, 0, 0), thread (248, 0, 0): "
        f"the 4-byte write at {x.address + 4000:#x} is 0 bytes "
        f"past the end of an allocation (4,000 bytes at {x.address:#x}), "
        f"at PTX line {line} (mistakes.cu:7): {' '.join(lines[line - 1].split())[:-1]}",
    )
    with refused(rawcuda.CudaError, "This repeats an earlier fault"):
        x.download()


def test_a_bad_thread_in_a_later_batch_is_named(cpu, fault):
    _, report = fault("store", cpu.alloc(100_000, np.int32), 0, grid=400, block=256)
    assert "block (390, 0, 0), thread (160, 0, 0)" in report


ILLEGAL = "ILLEGAL_ADDRESS"
HOST = np.zeros(4, np.int32)
CASES = {
    "before": (
        lambda x: ("store", x, -3),
        ILLEGAL,
        "is 12 bytes before the start of an allocation (256 bytes",
    ),
    "null": (lambda x: ("store", None, 1), ILLEGAL, "the 4-byte write at 0x4 goes through a null pointer"),
    "host": (lambda x: ("store", HOST.ctypes.data, 0), ILLEGAL, "looks like a host address"),
    "misaligned": (
        lambda x: ("load4", x, x.address + 4),
        "MISALIGNED_ADDRESS",
        "is misaligned; it is 4 bytes into an",
    ),
    "straddling": (lambda x: ("load4", x, x.address + 252), ILLEGAL, "runs 12 bytes over the end of"),
    "atomic": (lambda x: ("count", x.address + 256), ILLEGAL, "the 4-byte atomic update at"),
    "global": (
        lambda x: ("past_a_global", 5),
        ILLEGAL,
        "is 4 bytes past the end of global 'table' (16 bytes",
    ),
    "constant": (lambda x: ("to_a_constant",), ILLEGAL, "into global 'fixed' (16 bytes at 0x"),
    "shared": (
        lambda x: ("past_shared", x, 8),
        ILLEGAL,
        "past the end of shared variable 'past_shared(int*, int)::first'",
    ),
    "dynamic": (
        lambda x: ("past_shared", x, 101),
        ILLEGAL,
        "is 4 bytes past the end of the dynamic shared memory (0 bytes",
    ),
    "local": (
        lambda x: ("past_local", x, 9),
        ILLEGAL,
        "is 4 bytes past the end of the thread's local memory (32 bytes)",
    ),
    "below local": (
        lambda x: ("past_local", x, -2),
        ILLEGAL,
        "is 8 bytes before the start of the thread's local",
    ),
    "heap": (
        lambda x: ("misuse_heap", x, 0),
        ILLEGAL,
        "past the end of a block from a kernel's malloc (16 bytes",
    ),
    "heap freed": (lambda x: ("misuse_heap", x, 1), ILLEGAL, "which was freed"),
    "heap freed twice": (lambda x: ("misuse_heap", x, 2), ILLEGAL, "which is no block from malloc"),
    "recursion": (lambda x: ("endless_recursion", x), ILLEGAL, "its stack overflows, 131 calls deep"),
    "function": (lambda x: ("call", 64), "INVALID_PC", "it calls 0x40, which is no function of its module"),
    "trap": (lambda x: ("trap",), "LAUNCH_FAILED", "it reached a trap, at PTX line"),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_mistake(cpu, fault, case):
    launch, status, message = CASES[case]
    x = cpu.upload(np.ones(64, np.int32))
    name, report = fault(*launch(x))
    assert name == status
    assert message in report


def test_freed_memory_stays_freed(cpu, fault):
    with cpu.alloc(4, np.int32) as gone:
        address = gone.address
    _successor = cpu.alloc(4, np.int32)
    assert (
        f"is 8 bytes into an allocation (16 bytes at {address:#x}), which was freed"
        in fault("store", address, 2)[1]
    )


def test_another_devices_memory_needs_admitting(cpu, machine, kernels, fault):
    with rawcuda.Context(1, driver=machine) as far:
        theirs, module = far.upload(np.int32([0])), load(far, "mistakes")
        once(module.kernels["store"], far.admit(ours := cpu.upload(np.int32([0]))), 0)
        far.synchronize()
        assert ours.download() == 1
        assert "which is on device 1, and peer access is not enabled" in fault("store", theirs.address, 0)[1]


@pytest.mark.parametrize(
    ("name", "extra", "message"),
    [
        (
            "skip_barrier",
            (),
            "thread (0, 0, 0): not all threads of its block reach this barrier: thread (16, 0, 0) went",
        ),
        ("uneven_loop", (100,), "thread (36, 0, 0) went round it and on to write memory"),
        ("two_barriers", None, "is at another barrier instruction"),
        (
            "crossed_waits",
            None,
            "not all threads of its block reach this barrier: thread (1, 0, 0) waits elsewhere",
        ),
    ],
)
def test_barriers_that_not_all_threads_reach(cpu, fault, name, extra, message):
    arguments = () if extra is None else (cpu.alloc(64, np.int32), *extra)
    status, report = fault(name, *arguments, grid=2, block=64)
    assert status == "LAUNCH_FAILED"
    assert message in report
    assert "(mistakes.cu:" in report


def test_a_failed_assertion(cpu):
    once(load(cpu, "programs").kernels["check"], 5, block=8)
    with refused(
        rawcuda.CudaError, "thread (5, 0, 0): the assertion `threadIdx.x < limit` failed in void check(int)"
    ):
        cpu.synchronize()


def test_an_assertion_has_the_same_status_on_both_drivers(cu):
    done = in_child("""
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a GPU prints it there
        with rawcuda.Context() as ctx, pytest.raises(rawcuda.CudaError) as caught:
            once(load(ctx, "programs").kernels["check"], 5, block=8)
            ctx.synchronize()
        print(caught.value.name)
    """)
    assert done == "CUDA_ERROR_ASSERT\n"


def test_what_was_never_written_or_waited_for_is_junk(cpu, kernels):
    x = cpu.alloc(3, np.int32)
    x[:2].write([7, 0])
    once(kernels["copy_without_waiting"], x)
    assert x.view(np.uint32).download().tolist() == [7, 0xCDCDCDCD, 0xCDCDCDCD]


def test_an_unsupported_instruction_refuses_only_its_kernel(cpu, kernels):
    out = cpu.alloc(1, np.int32)
    with pytest.raises(
        rawcuda.CudaError, match=r"does not run tex\.a1d\.v4\.f32\.s32, at PTX line \d+ \(mistakes"
    ) as caught:
        once(kernels["fetch"], out.view(np.float32), 0)
    assert caught.value.name == "CUDA_ERROR_NOT_SUPPORTED"
    once(kernels["store"], out, 0)
    assert out.download() == 1
