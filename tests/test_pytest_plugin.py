import pytest

from tests.support import KERNELS, python

SUITE = f"""
import numpy as np, pytest, rawcuda

modules = []

def trap(ctx):
    modules.append(ctx.load({str(KERNELS / "mistakes.ptx")!r}))
    modules[-1].kernels["trap"].launch(grid=1, block=1)

def fault(ctx):
    with pytest.raises(rawcuda.CudaError):
        trap(ctx)
        ctx.synchronize()

def works(ctx):
    assert ctx.upload(np.int8(3)).download() == 3

def test_bad_fault(rawcuda_context):
    trap(rawcuda_context)
    rawcuda_context.synchronize()

def test_after_a_fault(rawcuda_context):
    works(rawcuda_context)

def test_expected_fault(rawcuda_context):
    fault(rawcuda_context)

def test_without_a_fixture_after_a_fault():
    with rawcuda.Context(driver="cpu") as ctx:
        works(ctx)
        fault(ctx)

def test_after_a_fault_without_a_fixture(rawcuda_context):
    works(rawcuda_context)

def test_bad_fault_left_queued(rawcuda_context):
    trap(rawcuda.shared_context())

def test_after_a_queued_fault(rawcuda_context):
    works(rawcuda_context)
"""


@pytest.mark.parametrize("option", ["--rawcuda-driver=auto", "--rawcuda-driver=cpu", "--rawcuda-leaks"])
def test_a_fault_on_the_cpu_driver_fails_only_its_own_test(tmp_path, option):
    (tmp_path / "test_it.py").write_text(SUITE)
    command = ["-m", "pytest", "-q", "-rfE", "-p", "rawcuda.pytest_plugin", option]
    variables = {"CUDA_VISIBLE_DEVICES": "", "RAWCUDA_DRIVER": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = python(*command, cwd=tmp_path, **variables).stdout
    failed = [line.split()[1] for line in printed.splitlines() if line.startswith(("FAILED", "ERROR"))]
    assert failed == ["test_it.py::test_bad_fault", "test_it.py::test_bad_fault_left_queued"], printed


RACY = """
import numpy as np

def test_two_fills(rawcuda_context):
    x = rawcuda_context.alloc(4, np.int32)
    for stream in [rawcuda_context.create_stream() for _ in range(2)]:
        x.fill(1, stream=stream)
"""


@pytest.mark.parametrize(
    ("option", "variable", "expected"),
    [
        ("--rawcuda-debug", "", "1 passed"),
        ("--rawcuda-check=all", "", "KernelError: the fill writes memory"),
        ("--rawcuda-debug", "races", "KernelError: the fill writes memory"),
        (
            "--rawcuda-check=race",
            "",
            "--rawcuda-check takes 0, 1 or options, but debug mode has no option 'race'",
        ),
    ],
)
def test_debug_modes_options(tmp_path, option, variable, expected):
    (tmp_path / "test_it.py").write_text(RACY)
    command = ["-m", "pytest", "-q", "-p", "rawcuda.pytest_plugin", "--rawcuda-driver=cpu", option]
    done = python(*command, cwd=tmp_path, RAWCUDA_DEBUG=variable, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert expected in done.stdout + done.stderr
