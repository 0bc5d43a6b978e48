"""Draws the README's chart from a benchmark run: `python -m tools.chart benchmark.json`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

# Each panel has a benchmark, a title, and the rows to draw. With no rows named, it has them all.
PANELS = [
    (
        "launch",
        "Queueing a launch on PyTorch's tensors, µs (less is better)",
        [
            "C loop",
            "rawcuda, tensors",
            "rawcuda, tensors, no accelerator",
            "Triton's compiled launcher",
            "Triton's JIT",
        ],
    ),
    (
        "launch",
        "Queueing a launch on other arrays, µs (less is better)",
        ["C loop", "rawcuda, buffers", "cuda.core, unchecked addresses", "rawcuda, CuPy arrays", "CuPy"],
    ),
    ("upload", "Upload of 1 GiB, GB/s (more is better)", []),
    ("download", "Download of 1 GiB into a new array, GB/s (more is better)", []),
]
OURS, OTHERS = "#2f7d32", "#b4bcc4"


def draw(run: Path, picture: Path) -> None:
    report = json.loads(run.read_text(encoding="utf-8"))
    tables = []
    for benchmark, _, rows in PANELS:
        figures = report["results"][benchmark]["figures"]
        tables.append({name: figures[name] for name in rows or figures})
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rawcuda", "font.size": 9})
    heights = [len(table) for table in tables]
    figure, panels = plt.subplots(len(tables), figsize=(8, 5.6), height_ratios=heights, layout="constrained")
    for panel, (_, title, _), table in zip(panels, PANELS, tables, strict=True):
        names = sorted(table, key=table.__getitem__, reverse="less" in title)
        colours = [OURS if name.startswith("rawcuda") else OTHERS for name in names]
        panel.bar_label(
            panel.barh(names, [table[name] for name in names], color=colours), fmt="%.1f", padding=3
        )
        panel.set_title(title, loc="left", fontsize=9, fontweight="bold")
        panel.set_xticks([])
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    figure.supxlabel(f"{report['machine']['device']}, {report['machine']['driver']}", fontsize=8)
    figure.savefig(picture, metadata={"Date": None, "Creator": None} if picture.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(__file__).parents[1] / "docs/speed.svg")
