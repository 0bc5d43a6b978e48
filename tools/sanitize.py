"""Runs the GPU tests under compute-sanitizer: `python -m tools.sanitize [pytest's paths]`.

Child processes are not followed, since that is where the tests put deliberate faults. Nor are refused driver
calls reported, which the tests also make on purpose.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
SANITIZER = [
    "compute-sanitizer",
    "--target-processes=application-only",
    "--report-api-errors=no",
    "--show-backtrace=no",  # to make one of Python it keeps the frames, and so every buffer in them
    "--error-exitcode=9",
]


def check(file: Path) -> bool:
    command = [*SANITIZER, sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "cuda", os.fspath(file)]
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
    places = [Path(word).resolve() for word in sys.argv[1:]] or [ROOT / "tests"]
    files = [
        file for place in places for file in (sorted(place.rglob("test_*.py")) if place.is_dir() else [place])
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(not all(list(pool.map(check, files))))
