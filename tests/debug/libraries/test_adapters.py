"""The real Triton, PyTorch (torch), CuPy and cuda.core, under the pytest plugin and under `rawcuda debug`."""

import re

import pytest

from tests.debug.libraries.support import debug_script, needs_module, needs_relay, run_cases
from tests.support import ROOT, only_gpu, only_linux, python

pytestmark = only_linux
needs_triton, needs_torch, needs_cupy = map(needs_module, ["triton", "torch", "cupy"])

OVERRUN = """
    import torch, triton, triton.language as tl

    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 1.0)

    driver = triton.runtime.driver.active
    x = torch.zeros(128, device=driver.get_active_torch_device())
    compiled = fill[(1,)](x, 128)
    print(x.sum().item(), compiled.metadata.target.arch)
    fill[(1,)](x[:100], 128)
    fill[(1,)](x[:100].clone(), 128)
"""


@needs_triton
@needs_torch
def test_tritons_kernels(cu):
    printed = run_cases("triton_results", "triton_mistakes", options=["--rawcuda-check=all"])
    assert re.search(r"rawcuda: checked [\d,]+ launches, and reported \d+ mistakes", printed)


@needs_triton
@needs_torch
def test_an_unchanged_triton_script(cu, on_gpu, tmp_path):
    done = debug_script(tmp_path, OVERRUN)
    assert (done.returncode, done.stdout[: 6 if on_gpu else None]) == (
        1,
        "128.0 " if on_gpu else "128.0 80\n",
    )
    assert re.search(
        r"KernelError: kernel fill, .*program.py:5\): .*\n  launched at program.py:12\n", done.stderr
    )
    assert "\nrawcuda: checked 3 launches, and reported 1 mistake\n" in done.stderr
    assert "never closed" not in done.stderr


@only_gpu
@needs_triton
@needs_torch
def test_torch_compile(cu):
    run_cases("torch_compile")


@only_gpu
@needs_cupy
@pytest.mark.parametrize(
    "name",
    [
        "cupy_kernels",
        pytest.param("cuda_core_kernels", marks=needs_module("cuda.core")),
        pytest.param("history_on_gpu", marks=[needs_relay, needs_torch]),
    ],
)
def test_cupy_and_the_libraries_beside_it(cu, name):
    run_cases(name)


@needs_triton
@needs_torch
def test_the_manuals_test_and_its_workflows_command(tmp_path):
    page = (ROOT / "docs/triton-in-ci.md").read_text()
    [code], [command] = re.findall(r"```py\n(.*?)```", page, re.DOTALL), re.findall(r"run: python (.*)", page)
    (tmp_path / "test_right.py").write_text(code)
    (tmp_path / "test_wrong.py").write_text(code.replace("index < n), index < n)", "index < n))"))
    plugin = "-p", "rawcuda.pytest_plugin"
    printed = python(*command.split(), *plugin, cwd=tmp_path, TRITON_OVERRIDE_ARCH="sm89").stdout
    for phrase in ["1 failed, 1 passed", "test_wrong.py:11): ", "checked 2 launches, and reported 1 mistake"]:
        assert phrase in printed
