"""Which programs `rawcuda debug` takes."""

import py_compile
import sys
import zipfile

import pytest

from tests.support import only_linux, python

pytestmark = only_linux

SCRIPT = "print('ran')\n"


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (sys.executable, "is an executable or other binary file, not a Python script"),
        ("job.sh", "job.sh is a script for another interpreter, not a Python script"),
        ("sh", "sh is a command on the PATH, not a Python script"),
        ("wide.py", "wide.py is in UTF-16"),
    ],
)
def test_what_is_not_python_is_refused_in_one_line(tmp_path, program, message):
    (tmp_path / "job.sh").write_text("#!/bin/sh\necho hello\n")
    (tmp_path / "wide.py").write_text(SCRIPT, "utf-16")
    done = python("-m", "rawcuda", "debug", program, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (1, 1, True)


@pytest.mark.parametrize("program", ["wrapper", "compiled.pyc", "app.pyz"])
def test_all_that_python_runs_is_taken(tmp_path, program):
    (tmp_path / "wrapper").write_text(f"#!/bin/sh\n{SCRIPT}")
    py_compile.compile(tmp_path / "wrapper", tmp_path / "compiled.pyc")
    with zipfile.ZipFile(tmp_path / "app.pyz", "w") as archive:
        archive.writestr("__main__.py", SCRIPT)
    assert python("-m", "rawcuda", "debug", program, cwd=tmp_path).stdout == "ran\n"


def test_the_options_reach_the_program(tmp_path):
    (tmp_path / "show.py").write_text("import os; print(os.environ['RAWCUDA_DEBUG'])")
    for options, expected in [
        (["--all"], "exact_views=1,races=1,uninitialized=1"),
        (["--races", "--launch-wait-ms", "9"], "races=1,launch_wait_ms=9"),
    ]:
        assert python("-m", "rawcuda", "debug", *options, "show.py", cwd=tmp_path).stdout == f"{expected}\n"
