import atexit
import os
import shutil
import subprocess
import tempfile
import textwrap
from functools import cache
from pathlib import Path

import pytest

from rawcuda.keeper.connection import listing
from tests.support import ROOT, python

RELEASE = "b82b564"

START = "ctx = rawcuda.shared_context(); keeper = rawcuda.Keeper(ctx)\n"


def started(script):
    """A child's script, after a line that gives it `ctx` and `keeper`."""
    indent = script[1 : len(script) - len(script.lstrip())]
    return f"\n{indent}{START}{script}"


@cache
def _unpack_release():
    """Return a temporary folder with the released package, or None if git does not have that commit."""
    if not shutil.which("git"):
        return None
    archive = subprocess.run(["git", "archive", RELEASE, "rawcuda", "ptx"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        return None
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    subprocess.run(["tar", "-x", "-C", folder.name], input=archive.stdout, check=True)
    return folder.name


def release_folder():
    """Return a folder with the code of the released commit, or skip the test."""
    folder = os.environ.get("RAWCUDA_TEST_RELEASE") or _unpack_release()
    if not folder:
        pytest.skip(f"needs commit {RELEASE} in git, or a copy of it in the folder RAWCUDA_TEST_RELEASE")
    return Path(folder).absolute()


def in_release(script):
    """Run a script with the released rawcuda, which has `ctx` and `keeper`, and return what it prints."""
    folder = release_folder()
    preamble = f"import numpy as np, rawcuda\nassert rawcuda.__file__.startswith({str(folder)!r})\n"
    done = python("-c", preamble + START + textwrap.dedent(script), cwd=folder)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def entries(keeper):
    return listing(keeper._connection)["entries"]


def states(keeper):
    return [(entry["name"], entry["state"], len(entry["holders"])) for entry in entries(keeper)]


def daemon_of(keeper):
    keeper.names()
    return keeper._connection.process


def descriptor_count(process="self"):
    return len(list(Path("/proc", str(process), "fd").iterdir()))
