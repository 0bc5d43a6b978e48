import pytest

import rawcuda
from tests.core.conftest import torch  # noqa: F401 (This is a fixture.)


@pytest.fixture
def cpu():
    with rawcuda.Context(driver="cpu") as ctx:
        yield ctx
