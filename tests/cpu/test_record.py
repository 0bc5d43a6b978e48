"""Compares both drivers with results from a real GPU. `python -m tools.record` records those."""

import json

import numpy as np
import pytest

import rawcuda
from tests.support import only_gpu, only_linux, python
from tools.record import FOLDER, cases, instructions, printing, values
from tools.record.agreement import disagreements

RECORD = np.load(FOLDER / "instructions.npz")


@pytest.fixture
def ctx(ctx):
    if ctx.device.compute_capability < (9, 0):
        pytest.skip("the cases need sm_90")
    return ctx


def complaints(family, results, expected, extra=0):
    found = []
    for case, ours, theirs in zip(family, results, expected, strict=True):
        inputs = instructions.inputs_of(case, extra)
        if len(wrong := np.flatnonzero(disagreements(case, inputs, ours, theirs))):
            lane = wrong[0]
            operands = " ".join(f"{value:#x}" for value in inputs[:, lane])
            found.append(
                f"{case.text}: {len(wrong)} differ; {operands} gives {ours[lane]:#x}, not {theirs[lane]:#x}"
            )
    return found


def recorded(family):
    return [RECORD[f"{case.text} -> {case.result}"].astype(np.uint64) for case in family]


@pytest.mark.parametrize("name", cases.FAMILIES)
def test_instructions_match_the_record(ctx, name):
    family = cases.family(name)
    found = complaints(family, instructions.run(ctx, family), recorded(family))
    assert not found, "\n".join(found)


@only_gpu
@pytest.mark.parametrize("name", cases.FAMILIES)
def test_instructions_match_this_gpu_on_many_more_inputs(ctx, name):
    family, extra = cases.family(name), 2048
    with rawcuda.Context(driver="cpu") as cpu:
        found = complaints(
            family, *(instructions.run(context, family, extra) for context in (cpu, ctx)), extra
        )
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", cases.FAMILIES)
def test_a_wrong_result_would_be_noticed(name):
    family = cases.family(name)
    slips = [2 ** (values.width(case.result) - 4) if name == "approximate" else 1 for case in family]
    flipped = [bits ^ np.uint64(slip) for bits, slip in zip(recorded(family), slips, strict=True)]
    assert len(complaints(family, flipped, recorded(family))) == len(family)


@only_linux
def test_printf_matches_the_record(cu):
    done = python("-m", "tools.record.printing")
    assert done.returncode == 0, done.stderr
    assert printing.record(done.stdout) == json.loads((FOLDER / "printf.json").read_text())["calls"]


def test_statuses_match_the_record(cu):
    done = python("-m", "tools.record.statuses")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads((FOLDER / "statuses.json").read_text())["answers"]
