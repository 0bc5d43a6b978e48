"""The adapter for PyTorch. It was tested with PyTorch 2.11.

The kernels of `torch.compile` are Triton's, but PyTorch normally launches them with a launcher of its own.
One of its settings makes it use Triton's launcher, and so Triton's adapter. The lines that made and freed
each tensor come from PyTorch's memory snapshots, whose functions are documented despite their underscores.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
import torch

from rawcuda.debug.libraries.checked_module import own_cache_folder
from rawcuda.debug.libraries.history.allocators import MAX_EVENTS, Allocator, AllocatorEvent
from rawcuda.debug.libraries.history.records import HISTORY
from rawcuda.debug.mode.places import Place
from rawcuda.user_code import is_our_file


def attach() -> None:
    os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"
    if config := sys.modules.get("torch._inductor.config"):  # It has read the variable already.
        config.use_static_cuda_launcher = False  # type: ignore[attr-defined]
    usual = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or platformdirs.user_cache_dir("torchinductor", False)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = own_cache_folder(usual)
    HISTORY.allocators["PyTorch"] = Allocator(_events_at, _start_recording)


def _start_recording() -> None:
    """Turn the snapshots on. This would start CUDA, which is why it waits for the first allocation."""
    if _has_own_allocator():
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=MAX_EVENTS)  # noqa: SLF001


def _has_own_allocator() -> bool:
    """Return whether the caching allocator is in use. The others have no snapshots."""
    return bool(torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native")


def _events_at(address: int) -> Iterator[AllocatorEvent]:
    traces = torch.cuda.memory._snapshot()["device_traces"] if _has_own_allocator() else []  # noqa: SLF001
    for entry in (entry for trace in traces for entry in trace):
        if entry["action"] in ("alloc", "free_requested") and 0 <= address - entry["addr"] < entry["size"]:
            place = _users_line(entry.get("frames", []))
            yield AllocatorEvent(entry["addr"], entry["size"], entry["action"] != "alloc", place)


def _users_line(frames: list[dict[str, Any]]) -> Place | None:
    generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "<")
    skipped = f"{Path(torch.__file__).parent}{os.sep}", generated, "<eval_with_key>"
    places = (Place(frame["filename"], frame["line"], "") for frame in frames)
    return next((one for one in places if not (one.file.startswith(skipped) or is_our_file(one.file))), None)
