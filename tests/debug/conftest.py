import pytest

import rawcuda
from rawcuda.cpu import CpuDriver
from tests.debug.support import WithoutOwnChecks


@pytest.fixture(params=["cuda", "cpu", "cpu, rewritten"])
def driver(request, monkeypatch):
    """Each way in which kernels are checked. The last runs on the CPU what debug mode would give a GPU."""
    name = request.param.partition(",")[0]
    monkeypatch.setenv("RAWCUDA_DRIVER", name)
    if name == "cuda" and rawcuda.raw.load("auto") is rawcuda.raw.load("cpu"):
        pytest.skip("needs a GPU")
    if request.param == "cpu, rewritten":
        return WithoutOwnChecks(CpuDriver())
    rawcuda.shared_context()
    return rawcuda.raw.load().driver


@pytest.fixture
def checking(driver):
    """Return a function that makes a context from debug mode's options. It is closed after the test."""
    contexts = []

    def make(**options):
        contexts.append(rawcuda.Context(driver=rawcuda.debug.Debugger(driver, **options)))
        return contexts[-1]

    yield make
    for context in contexts:
        context.close()
