"""The adapter for `torch.compile`, whose kernels are Triton's. It was tested with PyTorch 2.11.

Its compiler, Inductor, normally launches them with a launcher of its own. One of its settings makes it use
Triton's launcher, and so Triton's adapter.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

import platformdirs

_FOLDER_NAME = "rawcuda-debug"


def attach() -> None:
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
    if config := sys.modules.get("torch._inductor.config"):  # It has read the variable already.
        config.use_static_cuda_launcher = False  # type: ignore[attr-defined]
    usual = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or platformdirs.user_cache_dir("torchinductor", False)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = own_cache_folder(usual)


def own_cache_folder(usual: str) -> str:
    """Return the folder that a compiler's cache should use in debug mode, in place of its usual one.

    Autotuners store their choices there. Those that were timed with checks must not reach an ordinary run.
    """
    return usual if _FOLDER_NAME in Path(usual).parts else str(Path(usual, _FOLDER_NAME))
