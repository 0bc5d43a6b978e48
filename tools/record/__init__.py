"""Records what a real GPU does, for the tests that hold the CPU driver to it: `python -m tools.record`."""

from pathlib import Path

FOLDER = Path(__file__).parents[2] / "tests" / "cpu" / "record"
