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
NEED_SM_90 = ("asynchronous", "modern_libraries")
# In those two files, the kind of a report is a race unless the kernel's name ends in one of these.
ENDINGS = ("out_of_bounds", "uninitialized", "misaligned", "freed", "barrier")
# Each build is a file, the options of nvcc or None for NVRTC, and the block that has the first role.
BUILDS = [
    *((name, options, 0) for name in ("barriers", "messages", *KINDS) for options in (None, "-G")),
    ("messages", None, 1),
    ("libraries", "-lineinfo", 0),
    *((name, "-lineinfo", 0) for name in NEED_SM_90),
]
CASES = [
    pytest.param(build, name, int(grid), int(block), words, id="-".join(map(str, [*build, name])))
    for build in BUILDS
    for grid, block, words, name in re.findall(
        r"// (\d+) x (\d+): (.*)\nKERNEL\((\w+)", (PAIRS / f"{build[0]}.cu").read_text()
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
        [
            "nvcc",
            "-w",
            "-ptx",
            f"-arch=sm_{'90a' if name in NEED_SM_90 else 80}",
            options,
            *defines,
            source,
            "-o",
            "-",
        ]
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


def kind_of(file, kernel):
    if file in NEED_SM_90:
        return next((ending for ending in ENDINGS if kernel.endswith(ending)), "race")
    return "barrier" if "mask" in kernel else KINDS.get(file, "race")


def test_every_kernel_has_its_comment():
    kernels = sum(path.read_text().count("\nKERNEL(") for path in PAIRS.glob("*.cu"))
    assert len({(case.values[0][0], case.values[1]) for case in CASES}) == kernels


@pytest.mark.parametrize(("build", "name", "grid", "block", "words"), CASES)
def test_a_pair(ctx, versions_of, monkeypatch, build, name, grid, block, words):
    monkeypatch.setattr("rawcuda.cpu.executor.stalls._PATIENCE_SECONDS", 0)
    options = {"grid": grid, "block": block, "cooperative": name.startswith("cooperative")}
    wrong, right = (module.kernels[name] for module in versions_of(build))
    assert mistake_of(right, *three_buffers(ctx), **options) is None
    if words != "correct":
        error = mistake_of(wrong, *three_buffers(ctx), **options)
        assert words in str(error)
        assert error.kind == kind_of(build[0], name)
        assert re.search(rf"{build[0]}\.cu:|sm90\.h:", str(error))
