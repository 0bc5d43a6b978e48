"""Finds the precompiled kernels that come with rawcuda."""

from __future__ import annotations

from pathlib import Path


def ptx_path(name: str) -> Path:
    """Return the path of `name`.ptx: in rawcuda/kernels when installed, and in ptx/ in a checkout."""
    package = Path(__file__).parent
    installed = package / "kernels"
    return (installed if installed.is_dir() else package.parent / "ptx") / f"{name}.ptx"
