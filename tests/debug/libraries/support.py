"""Runs programs and test files under debug mode, each in a child."""

import importlib.util
import textwrap

import pytest

from tests.support import ROOT, python

CASES = ROOT / "tests/debug/libraries/cases"


def needs_module(name):
    parts = name.split(".")
    is_present = all(importlib.util.find_spec(".".join(parts[: n + 1])) for n in range(len(parts)))
    return pytest.mark.skipif(not is_present, reason=f"needs {name}")


needs_relay = needs_module("rawcuda.debug.libraries.history._relay")


def run_cases(*names, options=("--rawcuda-debug",)):
    """Run some files in `cases` with the pytest plugin. They must pass. Returns the output."""
    files = [CASES / f"{name}.py" for name in names]
    plain = (
        f"--confcutdir={CASES}",
        "-q",
        "--tb=short",
        "-o",
        "filterwarnings=error::rawcuda.errors.UncheckedWarning",
    )
    plugin = "-p", "rawcuda.pytest_plugin", "-p", "no:cacheprovider"
    done = python("-m", "pytest", *plain, *plugin, *options, *files, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def debug_script(folder, script, *options, **variables):
    """Run a script, as `program.py`, with `rawcuda debug`."""
    (folder / "program.py").write_text(textwrap.dedent(script).lstrip("\n"))
    return python("-m", "rawcuda", "debug", *options, "program.py", cwd=folder, **variables)
