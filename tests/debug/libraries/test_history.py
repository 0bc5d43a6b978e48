"""The history of other libraries' driver calls, as far as it can be tested with no GPU."""

import ctypes

import pytest
from cuda import pathfinder

from rawcuda import raw
from rawcuda.debug.libraries.history import cupti
from rawcuda.debug.libraries.history.records import RECORDED_FUNCTIONS
from tests.debug.libraries.support import debug_script, needs_relay, run_cases
from tests.support import has_gpu, needs_package, needs_program, only_gpu, only_linux, python

pytestmark = [only_linux, needs_relay]


@needs_program("cc")
def test_with_a_stand_in_for_cupti():
    run_cases("history", options=())


def test_another_subscriber_is_reported():
    script = """if True:
        from rawcuda.debug.libraries.history.cupti import subscribe
        from tests.debug.libraries.fake_cupti import FakeCupti
        print(subscribe(FakeCupti(39)))
    """
    done = python("-c", script)
    assert done.stdout == "another tool was using CUPTI\n"
    assert done.stderr == "rawcuda: another tool is using CUPTI, so there is no history of calls\n"


@only_gpu
def test_the_history_does_not_start_cuda(cu, tmp_path):
    """So a program can still choose its GPUs, or fork, before its first use of CUDA."""
    script = """
        import ctypes, os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print(ctypes.CDLL("libcuda.so.1").cuInit(0))
    """
    done = debug_script(tmp_path, script)
    assert (done.stdout, "not counted" in done.stderr) == (f"{raw.CUDA_ERROR_NO_DEVICE}\n", False), (
        done.stderr
    )


@needs_package("nvidia-cuda-cupti")
def test_the_real_cupti_names_every_function_that_is_recorded():
    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cupti").abs_path)
    names = dict(cupti._callback_names(library))
    if not names and not has_gpu():
        pytest.skip("this version of CUPTI answers nothing without a driver")
    watched = {names[number] for number, function in cupti._functions(names) if cupti._interest_in(function)}
    exported = {
        "cuMemAlloc_v2",
        "cuMemHostAlloc",
        "cuMemAllocAsync_ptsz",
        "cuLaunchKernelEx",
        "cuGraphLaunch",
    }
    assert watched >= exported
    assert "cuMemAlloc" not in watched  # That version has 32-bit parameters.
    assert {name.partition("_")[0] for name in watched} >= set(RECORDED_FUNCTIONS)
