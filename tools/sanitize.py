"""Runs the GPU tests under compute-sanitizer: `python -m tools.sanitize [pytest's paths]`.

It does not check child processes, because the tests fault on purpose in those. It does not report failed
driver calls either, which the tests also make on purpose. The exception is the file of correct programs, in
which a failed call could only be one of rawcuda's own.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
CORRECT_PROGRAMS = ROOT / "tests/debug/test_quiet_calls.py"
SANITIZER = [
    "compute-sanitizer",
    "--target-processes=application-only",
    # For backtraces the sanitizer keeps Python's frames alive, and with them every buffer that they refer to.
    "--show-backtrace=no",
    "--error-exitcode=9",
]


def check(file: Path) -> bool:
    """Run one test file under the sanitizer, print a summary, and return whether it was clean."""
    api_errors = f"--report-api-errors={'explicit' if file == CORRECT_PROGRAMS else 'no'}"
    command = [
        *SANITIZER,
        api_errors,
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-k",
        "cuda",
        os.fspath(file),
    ]
    variables = os.environ | {"RAWCUDA_TEST_IN_PROCESS_ONLY": "1"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
    errors = re.findall(r"ERROR SUMMARY: (\d+)", done.stdout)
    # A file whose tests never start CUDA gives the sanitizer nothing to summarise.
    is_clean = errors in ([], ["0"]) and not re.search(r"\d+ (failed|error)s?\b.* in \d", done.stdout)
    counts = re.findall(r"^(\d+ \w+.*) in [\d.]+s", done.stdout, re.MULTILINE)
    is_clean &= bool(counts)
    print(
        f"{file.relative_to(ROOT)}: {', '.join(counts)}; {errors[0] if errors else 'no'} sanitizer errors",
        flush=True,
    )
    if not is_clean:
        print(done.stdout[-3000:], done.stderr[-1000:], flush=True)
    return is_clean


if __name__ == "__main__":
    paths = [Path(word).resolve() for word in sys.argv[1:]] or [ROOT / "tests"]
    files = [
        file for path in paths for file in (sorted(path.rglob("test_*.py")) if path.is_dir() else [path])
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(not all(list(pool.map(check, files))))
