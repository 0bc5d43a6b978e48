import sys
from importlib.util import find_spec

import pytest

from tests.support import ROOT, python

LAST_LINES = {
    "array_of_pointers": "sorted 3000 rows without moving one",
    "pointer_from_kernel_malloc": "the kernel's memory holds [-1, 1, 4, 9, 16, 25]",
    "pointers_to_objects": "the follower came back at [2.0, 1.0, 0.0] after 1 step",
    "struct_of_pointers_in_global": "the first individual's traits sum to 194560.0",
    "pointer_between_calls": "the second found a (48, 64) image there, whose last pixel is now 61420.0",
    "pointer_in_global": "after 100 steps every element is 300.0",
    "keeper_on_dask": "each node uploaded once",
    "triton_on_torch": "the Triton kernel's result matches",
    "resident_matrix_across_processes": "the product sums to 3.3",
    "resident_matrix": "the product sums to 3.3",
}


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_runs_from_anywhere(on_gpu, example, tmp_path):
    if "triton" in example.stem and not (on_gpu and find_spec("torch") and find_spec("triton")):
        pytest.skip("needs a GPU, PyTorch and Triton")
    if "Keeper" in example.read_text() and sys.platform != "linux":
        pytest.skip("needs Linux")
    if "dask" in example.stem and not (find_spec("distributed") and find_spec("safetensors")):
        pytest.skip("needs the packages distributed and safetensors")
    done = python(example, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[-1].startswith(LAST_LINES[example.stem])
