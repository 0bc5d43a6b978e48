"""The folder that `rawcuda debug` puts first on PYTHONPATH, so that Python runs its `sitecustomize`."""

from __future__ import annotations

import os
from pathlib import Path

# This names the process that `rawcuda debug` started, as opposed to its children.
PROGRAM_VARIABLE = "_RAWCUDA_DEBUG_PROCESS"


def variables() -> dict[str, str]:
    """Return the environment variables that make a Python process, and its children, attach at start-up."""
    search_path = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(search_path), PROGRAM_VARIABLE: str(os.getpid())}
