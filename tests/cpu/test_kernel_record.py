"""Compares both drivers with whole kernels that were recorded on a GPU, such as those of the tensor cores."""

import json
from functools import partial

import numpy as np
import pytest

import rawcuda
from rawcuda.cpu import CpuDriver
from tools.record import FOLDER
from tools.record.kernels import FAMILIES, statuses
from tools.record.kernels.agreement import disagreements
from tools.record.kernels.case import run
from tools.record.kernels.record import recorded


@pytest.fixture
def ctx(ctx):
    if ctx.device.compute_capability != (9, 0):
        pytest.skip("the record is that of sm_90")
    return ctx


def complaints(cases, outputs, expected, runner):
    found = []
    for case, ours, theirs in zip(cases, outputs, expected, strict=True):
        if not np.array_equal(ours, theirs) and len(wrong := disagreements(case, ours, theirs, runner)):
            found.append(f"{case.name}: {len(wrong)} differ, the first at byte {wrong[0]}")
    return found


def assert_as_recorded(ctx, cu, family, most):
    """Run the cases of a family, or an even sample of them if there are more than `most`."""
    runner, cases = partial(run, ctx, cu), list(FAMILIES[family]())
    sample = slice(None, None, -(-len(cases) // most))
    assert not complaints(cases[sample], map(runner, cases[sample]), recorded(family)[sample], runner)


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_match_the_record(ctx, cu, family):
    """A GPU takes long to compile each case, so it runs only a sample."""
    assert_as_recorded(ctx, cu, family, 1000 if isinstance(cu.driver, CpuDriver) else 4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_checks_find_nothing_and_change_nothing(family):
    driver = rawcuda.debug.Debugger(CpuDriver(), races=True, uninitialized=True, launch_wait_ms=600_000)
    with rawcuda.Context(driver=driver) as ctx:
        assert_as_recorded(ctx, rawcuda.raw.load(driver), family, 30)


@pytest.mark.parametrize("warp", [0, 1])
def test_a_slightly_wrong_product_would_be_noticed(cpu, machine, warp):
    """The first warp's sums must be exact. The second's are changed by a little more than is allowed."""
    outputs = recorded("mma")
    for output in outputs:
        output.view(np.uint32).reshape(3, -1)[warp] ^= 1 << 6 * warp
    runner = partial(run, cpu, rawcuda.raw.load(machine))
    assert len(complaints(FAMILIES["mma"](), outputs, recorded("mma"), runner)) == len(outputs)


def test_clusters_and_tensor_maps_get_the_recorded_statuses(ctx, cu):
    assert statuses.answers(ctx, cu) == json.loads((FOLDER / "clusters_and_maps.json").read_text())["answers"]
