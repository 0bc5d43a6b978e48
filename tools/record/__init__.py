"""Records what a real GPU does, so that the tests can compare the CPU driver with it on any machine.

Run `python -m tools.record` on a GPU after changing a case.
"""

from pathlib import Path

FOLDER = Path(__file__).parents[2] / "tests" / "cpu" / "record"
