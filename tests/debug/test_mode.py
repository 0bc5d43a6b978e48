"""The ledger, the leak report, the trace, and the ways to turn it all on."""

import contextlib
import ctypes
import json
import logging
import re
import textwrap

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.cpu import CpuDriver
from rawcuda.debug import Debugger
from tests.support import in_child, load, python, refused
from tools.record import FOLDER

HERE = r"tests/debug/test_mode\.py:(\d+)"


@pytest.fixture
def checked(debugger, debugged):
    with debugged.activate():
        yield raw.load(debugger)


def test_a_double_free_names_both_places(checked):
    checked.cuMemAlloc(address := raw.CUdeviceptr(), 40)
    checked.cuMemFree(address)
    checked.cuMemAlloc(successor := raw.CUdeviceptr(), 40)
    with pytest.raises(rawcuda.CudaError) as caught:
        checked.cuMemFree(address)
    made, freed = re.search(
        rf"which was allocated at {HERE} and freed at {HERE}$", str(caught.value)
    ).groups()
    assert int(freed) == int(made) + 1
    assert checked.unchecked.cuMemFree(address) == raw.CUDA_ERROR_INVALID_VALUE
    checked.cuMemFree(successor)


def test_copies_and_fills_are_held_to_the_true_bounds(checked, debugged):
    x, host = debugged.alloc(16, np.uint8), ctypes.create_string_buffer(64)
    rows = raw.CUDA_MEMCPY2D(
        srcMemoryType=raw.CU_MEMORYTYPE_HOST, srcHost=ctypes.addressof(host), srcPitch=8,
        dstMemoryType=raw.CU_MEMORYTYPE_DEVICE, dstDevice=x.address, dstPitch=12, WidthInBytes=8, Height=2,
    )  # fmt: skip
    for call in (
        lambda: checked.cuMemcpyHtoD(x.address, host, 20),
        lambda: checked.cuMemcpyDtoH(host, x.address + 4, 16),
        lambda: checked.cuMemsetD32(x.address, 0, 5),
        lambda: checked.cuMemsetD2D16Async(x.address, 12, 0, 4, 2, None),
        lambda: checked.cuMemcpy2D(rows),
    ):
        with refused(rawcuda.CudaError, "Device runs 4 bytes over the end of a buffer of uint8[16]"):
            call()
    checked.cuMemGetAddressRange(base := raw.CUdeviceptr(), size := ctypes.c_size_t(), x.address + 15)
    assert (base.value, size.value, x.address % 256) == (x.address, 16, 0)


def test_closed_objects_say_where(debugged):
    x = debugged.alloc(4, np.int32)
    x.close()
    with pytest.raises(rawcuda.ClosedError, match=rf"was closed at {HERE} \(and made at {HERE}\)"):
        x.download()
    address = debugged.alloc(4, np.int32).address
    debugged.synchronize()
    with pytest.raises(rawcuda.AddressError, match=f"let go of earlier, and freed during the call at {HERE}"):
        debugged.lookup(address)


def test_the_quarantine_has_a_budget_and_yields_when_memory_is_short():
    machine = CpuDriver(memory_bytes=1 << 20)
    with rawcuda.Context(driver=Debugger(machine, quarantine_bytes=100_000)) as ctx:
        for _ in range(100):
            ctx.alloc(1000, np.uint8).close()
        assert 90_000 < (1 << 20) - ctx.free_bytes() <= 100_000
        assert ctx.alloc(330_000, np.uint8).nbytes == 330_000  # with its gaps, nearly all there is


def test_the_driver_answers_as_it_does_without_debug_mode(cu):
    done = python("-m", "tools.record.statuses", RAWCUDA_DEBUG="leak_report=0,check_kernels=0")
    assert done.returncode == 0, done.stderr
    expected = json.loads((FOLDER / "statuses.json").read_text())["answers"]
    differing = {
        question for question, answer in json.loads(done.stdout).items() if answer != expected[question]
    }
    assert differing == {"cuLaunchKernel: of a wild write"}  # it is waited for


def test_the_trace(checked, caplog):
    with caplog.at_level(logging.DEBUG, "rawcuda.driver"):
        checked.cuMemAlloc(address := raw.CUdeviceptr(), 40)
        checked.unchecked.cuMemFree(address.value + 8)
        checked.cuMemFree(address)
    assert [re.sub(f"^{HERE}: ", "", message) for message in caplog.messages] == [
        f"cuMemAlloc(dptr=&{address.value:#x}, bytesize=40) -> CUDA_SUCCESS",
        f"cuMemFree(dptr={address.value + 8:#x}) -> CUDA_ERROR_INVALID_VALUE",
        f"cuMemFree(dptr={address.value:#x}) -> CUDA_SUCCESS",
    ]


def test_leaks_can_be_asked_for(debugger, debugged):
    assert rawcuda.debug.leaks(driver=debugger) == []
    address, module = debugged.alloc(4, np.int32).detach(), load(debugged, "timing")
    debugged.alloc(8, np.int32)
    assert [leak[:3] for leak in rawcuda.debug.leaks(driver=debugger)] == [
        ("allocation", address, 16),
        ("module", module.handle, 0),
    ]
    debugged.lookup(address).close()
    module.close()
    assert rawcuda.debug.leaks(driver=debugger) == []


LEAKY = """\
    import sys, numpy as np, rawcuda
    shared = rawcuda.shared_context()
    shared.resident["meant"] = shared.upload_tree([shared.alloc(4, np.int8)])
    for _ in range(3):
        shared.alloc(100, np.int8).detach()
    private = rawcuda.Context.create()
    with rawcuda.Context() as tidy:
        tidy.alloc(5, np.int8)
    print(sys.argv[1:], __name__)
    sys.exit(3)
"""


def test_an_unchanged_script_gets_a_leak_report(cu, tmp_path):
    (tmp_path / "my script.py").write_text(textwrap.dedent(LEAKY))
    done = python("-m", "rawcuda", "debug", "my script.py", "--trace", "é", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "['--trace', 'é'] __main__\n")
    assert done.stderr.startswith(
        "rawcuda: never closed:\n"
        "  3 allocations (300 bytes) made at my script.py:5\n"
        "  1 context made at my script.py:6\n"
        "rawcuda: NO LAUNCH WAS CHECKED"
    )
    done = python("-m", "rawcuda", "debug", "--trace", "--no-leak-report", "-m", "my script", cwd=tmp_path)
    assert "my script.py:5: cuMemAlloc(dptr=&0x" in done.stderr
    assert "never closed" not in done.stderr


def test_it_can_be_turned_on_until_a_context_is_made(cu):
    printed = in_child("""
        device, api = rawcuda.Device(), raw.load()
        assert not [name for name in sys.modules if name.startswith("rawcuda.debug")]
        with refused(rawcuda.DriverError, "is not in debug mode"):
            rawcuda.debug.leaks()
        rawcuda.debug.declare(4096, 1).close()
        rawcuda.debug.enable(quarantine_bytes=5)
        with rawcuda.Context(device) as ctx:
            rawcuda.debug.enable(quarantine_bytes=5)
            with refused(rawcuda.DriverError, "before any context is made"):
                rawcuda.debug.enable()
            with pytest.raises(rawcuda.KernelError):
                once(load(ctx, "mistakes").kernels["store"], None, 0)
        print(api is raw.load(), api.driver.location.endswith(", in debug mode"), os.environ["RAWCUDA_DEBUG"])
    """)
    assert printed == "True True quarantine_bytes=5\n"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("yes", "has no option 'yes'"),
        ("trace=on", "trace takes a flag"),
        ("guard_alignment=3", "a power of two"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    done = python("-m", "rawcuda", "demo", "--driver", "cpu", RAWCUDA_DEBUG=setting)
    assert done.stderr.startswith("rawcuda: RAWCUDA_DEBUG takes 0, 1 or options, but ")
    assert message in done.stderr


SUITE = """
import sys, numpy as np, pytest, rawcuda

@pytest.fixture(scope="module")
def lasting():
    return rawcuda.shared_context(driver="cpu").alloc(7, np.int8)

def test_inert():
    assert "rawcuda.debug" not in sys.modules and not rawcuda.raw.loader.loaded()

def test_tidy(rawcuda_context, lasting):
    assert rawcuda_context.upload(np.int8(3)).download() == 3

def test_leaky(rawcuda_context):
    rawcuda_context.alloc(9, np.int8).detach()
"""


def test_the_pytest_plugin(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)

    def run(*options):
        command = ["-m", "pytest", "-q", "-p", "rawcuda.pytest_plugin", *options]
        return python(
            *command, cwd=tmp_path, CUDA_VISIBLE_DEVICES="", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
        ).stdout

    assert "3 passed in" in run()
    assert "3 passed, 2 skipped in" in run("--rawcuda-driver=cpu", "--rawcuda-driver=cuda")
    printed = run("--rawcuda-leaks", "-k", "not inert")
    assert "never closed:\n  1 allocation (9 bytes) made at test_it.py:15\n" in printed
    assert "2 passed, 1 deselected, 1 error in" in printed


def test_what_was_closed_by_an_error_is_no_leak():
    debugger = Debugger(CpuDriver(), races=True)
    with contextlib.suppress(ZeroDivisionError), rawcuda.Context(driver=debugger) as ctx:
        ctx.alloc(4, np.int32).fill(1)
        raise ZeroDivisionError
    assert rawcuda.debug.leaks(driver=debugger) == []


def test_a_mistake_that_nothing_waited_for_is_reported_at_exit():
    script = "import rawcuda; c = rawcuda.Context(); x, host = c.alloc(1, 'i4'), c.pinned(1, 'i4')"
    script += "; host[0] = 1; x.write_async(host); host[0] = 2"
    done = python("-c", script, RAWCUDA_DRIVER="cpu", RAWCUDA_DEBUG="races")
    assert done.stderr.startswith("rawcuda: the host changed pinned memory")
