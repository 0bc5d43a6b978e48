"""Writes the results of the kernel cases to the record, and reads them back."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

import rawcuda
from tools.record import FOLDER
from tools.record.kernels import FAMILIES, statuses
from tools.record.kernels.case import Array, run

FORMAT = 1


def record(folder: Path) -> None:
    """Run every case on a GPU. The outputs of a family are joined, so that they compress well."""
    cu = rawcuda.raw.load("cuda")
    with rawcuda.Context(driver="cuda") as ctx:
        outputs = {
            name: np.concatenate([run(ctx, cu, case) for case in cases()]) for name, cases in FAMILIES.items()
        }
        origin = {"format": FORMAT, "device": ctx.device.name, "cuda": cu.version}
        answers = statuses.answers(ctx, cu)
    np.savez_compressed(folder / "kernels.npz", allow_pickle=False, origin=json.dumps(origin), **outputs)
    (folder / "clusters_and_maps.json").write_text(
        json.dumps({**origin, "answers": answers}, indent=1) + "\n"
    )


def recorded(family: str) -> list[Array]:
    """Return the recorded output of each case of a family."""
    with np.load(FOLDER / "kernels.npz") as families:
        joined = families[family]
    ends = np.cumsum([case.outputs.nbytes for case in FAMILIES[family]()])
    if ends[-1] != len(joined):
        raise ValueError(f"the cases of {family!r} have changed; record them again")
    return np.split(joined, ends[:-1])
