"""Runs every case on a GPU, and writes the results to `tests/cpu/record`."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import rawcuda
from tools.record import FOLDER, cases, instructions, printing, textures, values
from tools.record.kernels import record as kernels

FORMAT = 1

parser = argparse.ArgumentParser(prog="python -m tools.record", description="Needs a GPU of sm_90 or later.")
parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
folder = parser.parse_args().folder

with rawcuda.Context(driver="cuda") as ctx:
    origin = {"format": FORMAT, "device": ctx.device.name, "cuda": rawcuda.raw.load("cuda").version}
    results = {"origin": np.array(json.dumps(origin))}
    for name in cases.FAMILIES:
        family = cases.family(name)
        for case, found in zip(family, instructions.run(ctx, family), strict=True):
            results[f"{case.text} -> {case.result}"] = found.astype(f"<u{values.width(case.result) // 8}")
np.savez_compressed(folder / "instructions.npz", allow_pickle=False, **results)
textures.record(folder)
kernels.record(folder)

on_gpu = os.environ | {"RAWCUDA_DRIVER": "cuda"}
output = subprocess.check_output(
    [sys.executable, "-m", "tools.record.printing"], env=on_gpu, encoding="utf-8"
)
(folder / "printf.json").write_text(json.dumps({**origin, "calls": printing.record(output)}, indent=1) + "\n")

for name in ("statuses", "captures"):
    answers = json.loads(subprocess.check_output([sys.executable, "-m", f"tools.record.{name}"], env=on_gpu))
    (folder / f"{name}.json").write_text(json.dumps({**origin, "answers": answers}, indent=1) + "\n")
print(f"recorded {len(results) - 1} instruction cases, and printf, statuses and captures, in {folder}")
