import atexit
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from rawcuda.keeper.connection import listing
from tests.support import ROOT, eventually, is_running, python, running_child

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
    done = python("-c", _release_script(script), cwd=release_folder())
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def running_release(script):
    """Do as `running_child` does, with the released rawcuda."""
    command = [sys.executable, "-u", "-c", _release_script(script)]
    return running_child(f"os.chdir({str(release_folder())!r}); os.execv(sys.executable, {command!r})")


def _release_script(script):
    check = f"assert rawcuda.__file__.startswith({str(release_folder())!r})"
    return f"import numpy as np, rawcuda\n{check}\n{START}{textwrap.dedent(script)}"


def keeper_processes(socket):
    """Return the ids of all running processes of the keeper on this socket."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            words = (folder / "cmdline").read_bytes().split(b"\0")
            if bytes(socket) in words and any(b"keeperd" in word for word in words):
                found.append(int(folder.name))
    return sorted(found)


def entries(keeper):
    return listing(keeper._connection)["entries"]


def states(keeper):
    return [(entry["name"], entry["state"], len(entry["holders"])) for entry in entries(keeper)]


def daemon_of(keeper):
    keeper._connection.greet()
    return keeper._connection.process


def processes_of(keeper):
    """Return the process ids of the daemon and of its standby, once it has one."""
    connection = keeper._connection
    eventually(lambda: connection.greet() or is_running(connection.standby_process))
    return connection.process, connection.standby_process


def kill(process):
    os.kill(process, signal.SIGKILL)
    eventually(lambda: not is_running(process))


def kill_both(keeper):
    daemon, standby = processes_of(keeper)
    os.kill(daemon, signal.SIGSTOP)  # Otherwise it would replace the standby.
    eventually(lambda: Path(f"/proc/{daemon}/stat").read_text().rpartition(") ")[2][0] == "T")
    kill(standby)
    kill(daemon)


def descriptor_count(process="self"):
    return len(list(Path("/proc", str(process), "fd").iterdir()))
