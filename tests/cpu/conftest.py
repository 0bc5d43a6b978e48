import pytest

import rawcuda
from rawcuda.cpu import CpuDriver


@pytest.fixture
def machine():
    """Make a new CPU driver for one test, since a kernel fault leaves a driver unusable."""
    return CpuDriver(devices=2)


@pytest.fixture
def cpu(machine):
    with rawcuda.Context(driver=machine) as context:
        yield context
