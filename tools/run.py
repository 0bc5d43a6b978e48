"""Sets up .venv if need be, then runs the demo or the tests in it. It needs only Python.

python tools/run.py demo
python tools/run.py test [pytest options]
"""

from __future__ import annotations

import importlib.util
import platform
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
MIN_PYTHON = (3, 11)
# Each command has what pip installs for it, and the module and arguments that it runs.
COMMANDS = {
    "demo": (".", ["rawcuda", "demo"]),
    # On a GPU, each process of the tests takes memory for its own context, so their number has a limit.
    "test": (".[test]", ["pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]),
}


def create_environment() -> None:
    """Create .venv, or exit with the reason why this Python cannot."""
    if sys.version_info < MIN_PYTHON:
        sys.exit(f"rawcuda needs Python 3.11 or later, and {sys.executable} is {platform.python_version()}")
    if not importlib.util.find_spec("ensurepip"):
        sys.exit(
            f"cannot create {ENVIRONMENT}: {sys.executable} has no ensurepip module. "
            "On Debian and Ubuntu, install it with `sudo apt install python3-venv`"
        )
    venv.create(ENVIRONMENT, with_pip=True, symlinks=sys.platform != "win32")


def install(name: str, requirement: str) -> None:
    """Install a command's requirement, unless that has been done since the build's inputs changed."""
    stamp = ENVIRONMENT / f"installed-for-{name}"
    wanted = b"".join(path.read_bytes() for path in [ROOT / "pyproject.toml", *ROOT.glob("rawcuda/**/*.c")])
    if PYTHON.exists() and stamp.exists() and stamp.read_bytes() == wanted:
        return
    # A working environment is left as it is, because another Python than this one may have made it.
    if not (PYTHON.exists() and any(PYTHON.parent.glob("pip*"))):
        create_environment()
    print(f"Installing into {ENVIRONMENT}", file=sys.stderr)
    pip = ["pip", "install", "--quiet", "--disable-pip-version-check", "--editable", requirement]
    if status := run_module(pip):
        sys.exit(status)
    stamp.write_bytes(wanted)


def run_module(arguments: list[str]) -> int:
    return subprocess.call([PYTHON, "-m", *arguments], cwd=ROOT)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    requirement, command = COMMANDS[sys.argv[1]]
    install(sys.argv[1], requirement)
    sys.exit(run_module([*command, *sys.argv[2:]]))
