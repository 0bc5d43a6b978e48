"""Installs rawcuda as a new user would, and runs its demo: `python -m tools.check_install PYTHON...`.

Each interpreter installs the last commit from a wheel, an sdist and a git URL, each into a fresh virtual
environment. It needs git, `build` from the `tools` extra, and a package index.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

_DESCRIBE = """
import platform, numpy, rawcuda
print(rawcuda.__path__[0])
print(f"Python {platform.python_version()}, NumPy {numpy.__version__}")
"""


class StepError(Exception):
    """A step of an installation that failed."""


def run(*command: str | Path, cwd: Path) -> str:
    """Run a command without PYTHONPATH, and return its output. Raises StepError if it fails."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode:
        words = " ".join(map(str, command))
        raise StepError(f"`{words}` exited with {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


def build(clone: Path, folder: Path) -> dict[str, str]:
    """Build the wheel and the sdist, and return the argument to give pip for each way of installing."""
    run(sys.executable, "-m", "build", "--outdir", folder, clone, cwd=clone.parent)
    [wheel], [sdist] = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": str(wheel), "sdist": str(sdist), "git": f"git+{clone.as_uri()}"}


def shipped_files(clone: Path) -> list[str]:
    """Return every file that an installation must have, relative to the installed package."""
    inside = run("git", "ls-files", cwd=clone / "rawcuda").splitlines()
    kernels = run("git", "ls-files", cwd=clone / "ptx").splitlines()
    return [*inside, *(f"kernels/{name}" for name in kernels)]


def check(python: str, source: str, files: list[str]) -> str:
    """Install `source` into a new environment, check its files, run the demo, and return a summary."""
    with tempfile.TemporaryDirectory(prefix="rawcuda é ") as name:
        folder = Path(name).resolve()
        scripts = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
        run(python, "-m", "venv", "venv", cwd=folder)
        run(scripts / "python", "-m", "pip", "install", "--no-compile", source, cwd=folder)
        package, versions = run(scripts / "python", "-X", "utf8", "-c", _DESCRIBE, cwd=folder).splitlines()
        if not Path(package).is_relative_to(folder):
            raise StepError(f"rawcuda was imported from {package}, outside the new environment")
        if missing := [file for file in files if not Path(package, file).is_file()]:
            raise StepError(f"the installed package lacks {', '.join(missing)}")
        first_line = run(scripts / "rawcuda", "demo", cwd=folder).partition("\n")[0]
        return f"{versions}; all {len(files)} files; {first_line}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.check_install", description=__doc__)
    parser.add_argument("pythons", nargs="+", metavar="PYTHON", help="a command on PATH, or a full path")
    pythons, failures = parser.parse_args().pythons, 0
    with tempfile.TemporaryDirectory() as name:
        clone = Path(name, "clone")
        run("git", "clone", ROOT, clone, cwd=ROOT)
        sources, files = build(clone, Path(name, "dist")), shipped_files(clone)
        for python in pythons:
            for way, source in sources.items():
                try:
                    outcome = f"ok: {check(python, source, files)}"
                except (StepError, OSError) as error:
                    outcome, failures = f"FAILED: {error}", failures + 1
                print(f"{python}, {way}: {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
