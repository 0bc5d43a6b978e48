import pickle

from rawcuda import KernelError
from rawcuda.errors import reworded


def test_a_kernel_error_keeps_its_kind_when_pickled_or_reworded():
    error = KernelError("two threads", 700, "CUDA_ERROR_ILLEGAL_ADDRESS", "race")
    for copy, message in [
        (pickle.loads(pickle.dumps(error)), "two threads"),
        (reworded(error, "new"), "new"),
    ]:
        assert (type(copy), str(copy), copy.code, copy.kind) == (KernelError, message, 700, "race")


def test_the_released_constructor_still_works():
    assert KernelError("a fault", 700, "CUDA_ERROR_ILLEGAL_ADDRESS").kind == "other"
