"""Each kernel in the folder `pairs` gets the right report, and none once its mistake is corrected."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import rawcuda
from tests.cpu.checking import checked_context, mistake_of, three_buffers
from tests.support import needs_package

PAIRS = Path(__file__).with_name("pairs")
KINDS = {"uninitialized": "uninitialized", "bounds": "out_of_bounds"}
# Each build is a file, the options of nvcc or None for NVRTC, and the block that has the first role.
BUILDS = [
    *((name, options, 0) for name in ("barriers", "messages", *KINDS) for options in (None, "-G")),
    ("messages", None, 1),
    ("libraries", "-lineinfo", 0),
]
CASES = [
    pytest.param(build, name, int(grid), int(block), words, id="-".join(map(str, [*build, name])))
    for build in BUILDS
    for grid, block, words, name in re.findall(
        r"// (\d+) x (\d+): (.*)\nKERNEL\((\w+)\)", (PAIRS / f"{build[0]}.cu").read_text()
    )
]
pytestmark = needs_package("cuda-bindings")


def compiled(name, options, first, *defines):
    source, defines = PAIRS / f"{name}.cu", [f"-DFIRST={first}", *defines]
    if options is None:
        return rawcuda.compile_ptx(source, options=["-arch=compute_80", "-lineinfo", *defines])
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    return subprocess.check_output(
        ["nvcc", "-w", "-ptx", "-arch=sm_80", options, *defines, source, "-o", "-"]
    )


@pytest.fixture(scope="module")
def ctx():
    with checked_context() as context:
        yield context


@pytest.fixture(scope="module")
def versions_of(ctx):
    """Return a function that gives the module with the mistakes and the corrected one, for a build."""
    loaded = {}

    def versions_of(build):
        if build not in loaded:
            loaded[build] = ctx.load(compiled(*build)), ctx.load(compiled(*build, "-DFIXED"))
        return loaded[build]

    return versions_of


def test_every_kernel_has_its_comment():
    kernels = sum(path.read_text().count("\nKERNEL(") for path in PAIRS.glob("*.cu"))
    assert len({(case.values[0][0], case.values[1]) for case in CASES}) == kernels


@pytest.mark.parametrize(("build", "name", "grid", "block", "words"), CASES)
def test_a_pair(ctx, versions_of, build, name, grid, block, words):
    options = {"grid": grid, "block": block, "cooperative": name.startswith("cooperative")}
    wrong, right = (module.kernels[name] for module in versions_of(build))
    assert mistake_of(right, *three_buffers(ctx), **options) is None
    if words != "correct":
        error = mistake_of(wrong, *three_buffers(ctx), **options)
        assert words in str(error)
        assert error.kind == ("barrier" if "mask" in name else KINDS.get(build[0], "race"))
        assert f"{build[0]}.cu:" in str(error)
