from tests.core.conftest import torch  # noqa: F401 (This is a fixture.)
