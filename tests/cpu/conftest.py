import pytest

import rawcuda
from rawcuda.cpu import CpuDriver


@pytest.fixture
def machine():
    """A CPU driver of its own, which a fault may ruin."""
    return CpuDriver(devices=2)


@pytest.fixture
def cpu(machine):
    with rawcuda.Context(driver=machine) as context:
        yield context
