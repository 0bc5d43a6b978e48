import json
import subprocess
from pathlib import Path

import pytest

from tests.support import HEADER, ROOT, needs_program, python

POPULATION = ROOT / "ptx/population.ptx"


def test_the_listing(command):
    assert command("inspect", POPULATION, "--driver", "cpu") == (
        0,
        "population.ptx: PTX 8.0 for sm_50\n"
        "kernels:\n"
        "  step(u32, u64)\n"
        "  sum_traits(float*)  _Z10sum_traitsPf\n"
        "  make_squares(int)   _Z12make_squaresi\n"
        "globals:\n"
        "  COLUMNS         4 bytes    .global .u32     no instruction uses it, so writing it changes "
        "nothing\n"
        "  population      8 bytes    .global .u64\n"
        "  traits          168 bytes  .const .b8[168]\n"
        "  squares         8 bytes    .global .u64\n"
        "  sim::increment  4 bytes    .const .f32\n"
        "CPU device 0 (the CPU driver) can load it\n",
        "",
    )


def test_an_unused_global_and_ptx_that_is_too_new(cu, command):
    Path("new.ptx").write_text(HEADER.replace("8.0", "99.0") + ".global .u32 folded = 1; // folded")
    status, printed, _ = command("inspect", "new.ptx")
    assert status == 0
    assert "kernels: none\n" in printed
    assert (
        "  folded  4 bytes  .global .u32  no instruction uses it, so writing it changes nothing\n" in printed
    )
    assert " cannot load it: its PTX 99.0 is newer than this driver" in printed


def test_it_needs_no_driver():
    done = python(
        "-m", "rawcuda", "inspect", POPULATION, "--json", "--driver", "cuda", CUDA_VISIBLE_DEVICES=""
    )
    report = json.loads(done.stdout)
    assert (report["kernels"][0]["parameter_bytes"], report["loading"]["loads"]) == ([4, 8], None)


@needs_program("ptxas")
def test_a_cubin(command):
    subprocess.run(["ptxas", "-arch=sm_90", POPULATION, "-o", "p.cubin"], check=True)
    report = json.loads(command("inspect", "p.cubin", "--json", "--driver", "cpu")[1])
    assert {kernel["signature"] for kernel in report["kernels"]} == {
        "step(?)",
        "sum_traits(float*)",
        "make_squares(int)",
    }
    assert {variable["name"]: variable["nbytes"] for variable in report["globals"]}["traits"] == 168
    assert report["loading"]["loads"] is False


@pytest.mark.parametrize(
    ("name", "message"), [("absent.ptx", "No such file"), (".", "Is a directory"), ("x.txt", "is not PTX")]
)
def test_what_is_no_module(command, name, message):
    Path("x.txt").write_text("hello")
    status, _, complaint = command("inspect", name)
    assert (status, complaint.count("\n"), message in complaint) == (1, 1, True)
