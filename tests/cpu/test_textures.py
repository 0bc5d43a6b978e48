"""Compares both drivers' textures with results from a real GPU, and checks the CPU driver's faults."""

import numpy as np
import pytest

import rawcuda
from tests.support import load, once, refused
from tools.record import FOLDER, textures

RECORD = np.load(FOLDER / "textures.npz")


def allowed_error(case, expected):
    """Return 0, but for the two kinds of blend whose last bit is not modelled."""
    if case.filter == "linear" and case.dtype == "int8":
        return 1.01 / 32767
    if case.filter == "linear" and case.dtype.startswith("float") and len(case.shape) == 3:
        return np.abs(np.spacing(expected.astype(case.dtype)))
    return 0


def test_the_record_has_every_case():
    assert RECORD["cases"].tolist() == [str(case) for case in textures.cases()]


def test_textures_give_what_the_gpu_gave(ctx):
    module, complaints = load(ctx, "textures"), []
    for case, bits in zip(textures.cases(), RECORD["results"], strict=True):
        found = textures.run(ctx, module, case)
        expected = bits.view(found.dtype)
        with np.errstate(all="ignore"):
            agrees = (found.view(bits.dtype) == bits) | (np.isnan(found) & np.isnan(expected))
            agrees |= (found != expected) & (np.abs(found - expected) <= allowed_error(case, expected))
        if len(wrong := np.flatnonzero(~agrees.all(axis=1))):
            at = textures.inputs_of(case)[1][wrong[0]]
            complaints.append(
                f"{case}: {len(wrong)} differ; {at} gives {found[wrong[0]]}, not {expected[wrong[0]]}"
            )
    assert not complaints, "\n".join(complaints)


@pytest.mark.parametrize(
    ("make", "dimensions", "message"),
    [
        (lambda ctx: ctx.texture(np.zeros(4, "f4")), 0, "tex1Dfetch can read only a texture over a 1-dim"),
        (lambda ctx: ctx.texture(ctx.zeros(4, "f4")), 1, "can be read only with tex1Dfetch"),
        (
            lambda ctx: ctx.texture(np.zeros((2, 2), "f4")),
            3,
            "a 2-dimensional texture is read with 3 coordinates",
        ),
        (
            lambda ctx: ctx.texture(np.zeros(4, "u1")),
            1,
            "uint8 is read as floats, which it gives only with as_f",
        ),
        (lambda ctx: ctx.surface(4, "f4"), 1, "is used as a texture, and is a surface"),
        (lambda ctx: 0, 1, "the handle 0x0 is used as a texture, and is no live object of this context"),
    ],
)
@pytest.mark.filterwarnings("ignore::rawcuda.CleanupWarning")
def test_a_read_that_would_give_nonsense_is_a_fault(cpu, make, dimensions, message):
    at, out = cpu.zeros(3, np.float32), cpu.zeros(4, np.float32)
    once(load(cpu, "textures").kernels["sample"], handle := make(cpu), dimensions, at, out)
    with refused(rawcuda.CudaError, message):
        cpu.synchronize()
    del handle


@pytest.mark.parametrize(
    ("dimensions", "place", "message"),
    [
        (2, (4, 1, 0), "the 4-byte read of a surface at (16, 1) is outside its size of (16, 3)"),
        (2, (0, -1, 0), "at (0, -1) is outside"),
        (1, (0, 0, 0), "has the wrong number of coordinates for its 2 dimensions"),
    ],
)
def test_a_bad_access_to_a_surface_is_a_fault(cpu, dimensions, place, message):
    surface, at, out = cpu.surface((3, 4), np.float32), cpu.upload(place, np.int32), cpu.zeros(1, np.float32)
    once(load(cpu, "textures").kernels["move_4_trap"], surface, dimensions, False, at, out)
    with refused(rawcuda.CudaError, message):
        cpu.synchronize()
