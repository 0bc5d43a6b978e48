"""Installs rawcuda as a new user would, and runs its demo: `python -m tools.check_install PYTHON...`.

Each interpreter installs the last commit from a wheel, an sdist and a git URL, with and without a C compiler,
each time into a fresh virtual environment. It needs git, a C compiler, each Python's headers, `build` from
the `tools` extra, and a package index.
"""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

_DESCRIBE = """
import platform, numpy, rawcuda
from rawcuda.core.launch.accelerator import describe_launch_path
print(rawcuda.__path__[0])
print(describe_launch_path())
print(f"Python {platform.python_version()}, NumPy {numpy.__version__}")
"""
_NO_COMPILER = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}


class StepError(Exception):
    """A step of an installation that failed."""


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    """Run a command without PYTHONPATH, and return its output. Raises StepError if it fails."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    if done.returncode:
        words = " ".join(map(str, command))
        raise StepError(f"`{words}` exited with {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


def build_sdist(clone: Path, folder: Path) -> Path:
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, clone, cwd=clone.parent)
    [sdist] = folder.glob("*.tar.gz")
    return sdist


def build_wheel(python: str, sdist: Path, folder: Path) -> Path:
    """Build a wheel for one interpreter. With the accelerator in it, it fits no other version of Python."""
    scripts = create_environment(python, folder)
    run(scripts / "python", "-m", "pip", "wheel", "--no-cache-dir", "--no-deps", sdist, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


def create_environment(python: str, folder: Path) -> Path:
    """Create a virtual environment in `folder`, and return the folder of its programs."""
    run(python, "-m", "venv", "venv", cwd=folder)
    return folder / "venv" / ("Scripts" if os.name == "nt" else "bin")


def shipped_files(clone: Path) -> list[str]:
    """Return every file that an installation must have, relative to the installed package."""
    inside = run("git", "ls-files", ":!*.c", cwd=clone / "rawcuda").splitlines()
    kernels = run("git", "ls-files", cwd=clone / "ptx").splitlines()
    return [*inside, *(f"kernels/{name}" for name in kernels)]


def check(python: str, source: str, files: list[str], has_compiler: bool) -> str:
    """Install `source` into a new environment, check its files, run the demo, and return a summary."""
    with tempfile.TemporaryDirectory(prefix="rawcuda é ") as name:
        folder = Path(name).resolve()
        scripts = create_environment(python, folder)
        # pip's cache would give an installation without a compiler the wheel that an earlier one built.
        install = ["-m", "pip", "install", "--no-cache-dir", "--no-compile", source]
        run(scripts / "python", *install, cwd=folder, **({} if has_compiler else _NO_COMPILER))
        described = run(scripts / "python", "-X", "utf8", "-c", _DESCRIBE, cwd=folder)
        package, launch_path, versions = described.splitlines()
        if (launch_path == "the C accelerator") != (has_compiler or source.endswith(".whl")):
            raise StepError(f"launches go through {launch_path}")
        if not Path(package).is_relative_to(folder):
            raise StepError(f"rawcuda was imported from {package}, outside the new environment")
        if missing := [file for file in files if not Path(package, file).is_file()]:
            raise StepError(f"the installed package lacks {', '.join(missing)}")
        first_line = run(scripts / "rawcuda", "demo", cwd=folder).partition("\n")[0]
        return f"{versions}; {launch_path.partition(',')[0]}; all {len(files)} files; {first_line}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.check_install", description=__doc__)
    parser.add_argument("pythons", nargs="+", metavar="PYTHON", help="a command on PATH, or a full path")
    pythons, failures = parser.parse_args().pythons, 0
    with tempfile.TemporaryDirectory() as name:
        clone = Path(name, "clone")
        run("git", "clone", ROOT, clone, cwd=ROOT)
        sdist, files = build_sdist(clone, Path(name, "dist")), shipped_files(clone)
        for python in pythons:
            wheel = build_wheel(python, sdist, Path(tempfile.mkdtemp(dir=name)))
            sources = {"wheel": str(wheel), "sdist": str(sdist), "git": f"git+{clone.as_uri()}"}
            for way, has_compiler in itertools.product(sources, (True, False)):
                try:
                    outcome = f"ok: {check(python, sources[way], files, has_compiler)}"
                except (StepError, OSError) as error:
                    outcome, failures = f"FAILED: {error}", failures + 1
                print(f"{python}, {way}, {'a' if has_compiler else 'no'} compiler: {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
