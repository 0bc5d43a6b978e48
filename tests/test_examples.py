import pytest

from tests.support import ROOT, python

LAST_LINES = {
    "pointer_between_calls": "the second found a (48, 64) image there, whose last pixel is now 61420.0",
    "pointer_in_global": "after 100 steps every element is 300.0",
    "resident_matrix": "the product sums to 3.3",
}


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_runs_from_anywhere(cu, example, tmp_path):
    done = python(example, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[-1].startswith(LAST_LINES[example.stem])
