"""Sets up .venv if need be, then runs the demo or the tests in it. Needs only Python.

python tools/run.py demo
python tools/run.py test [pytest options]
"""

from __future__ import annotations

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
COMMANDS = {"demo": (".", ["rawcuda", "demo"]), "test": (".[test]", ["pytest"])}


def install(name: str, requirement: str) -> None:
    """Skipped if it was done for pyproject.toml as that now stands."""
    stamp, wanted = ENVIRONMENT / f"installed-for-{name}", (ROOT / "pyproject.toml").read_bytes()
    if PYTHON.exists() and stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}", file=sys.stderr)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=sys.platform != "win32")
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
