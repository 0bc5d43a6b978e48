"""The precompiled kernels that come with rawcuda."""

from __future__ import annotations

from pathlib import Path


def ptx_path(name: str) -> Path:
    """A wheel has them inside the package; a checkout has them in ptx/, beside it."""
    package = Path(__file__).parent
    installed = package / "kernels"
    return (installed if installed.is_dir() else package.parent / "ptx") / f"{name}.ptx"
