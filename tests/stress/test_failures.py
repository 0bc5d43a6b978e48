"""Each driver call of each workout fails in turn."""

import gc
import warnings
from collections import Counter

import pytest

import rawcuda
from rawcuda import raw
from rawcuda.core.extension import STATES
from tests.stress.workout import conditional_graphs, each_workout, like_a_gpu, workout
from tests.support import AT_FULL_SIZE, Spy, current_context

UNDONE_BY = {
    "cuMemFree": ["cuMemAlloc", "cuMemAllocPitch", "cuMemAllocManaged"],
    "cuMemFreeAsync": ["cuMemAllocFromPoolAsync"],
    "cuMemFreeHost": ["cuMemHostAlloc"],
    "cuMemHostUnregister": ["cuMemHostRegister"],
    "cuMemPoolDestroy": ["cuMemPoolCreate"],
    "cuMemRelease": ["cuMemCreate", "cuMemImportFromShareableHandle"],
    "cuMemAddressFree": ["cuMemAddressReserve"],
    "cuArrayDestroy": ["cuArray3DCreate"],
    "cuTexObjectDestroy": ["cuTexObjectCreate"],
    "cuSurfObjectDestroy": ["cuSurfObjectCreate"],
    "cuModuleUnload": ["cuModuleLoadData", "cuModuleLoadDataEx"],
    "cuLinkDestroy": ["cuLinkCreate"],
    "cuStreamDestroy": ["cuStreamCreate", "cuStreamCreateWithPriority"],
    "cuEventDestroy": ["cuEventCreate"],
    "cuGraphExecDestroy": ["cuGraphInstantiateWithFlags"],
    "cuDevicePrimaryCtxRelease": ["cuDevicePrimaryCtxRetain"],
    "cuCtxPopCurrent": ["cuCtxPushCurrent"],
}
# These cannot fail and leave things as they were, so a pretence that they did would itself be the leak.
SPARED = {
    *UNDONE_BY,
    "cuGraphDestroy",
    "cuMemUnmap",
    "cuStreamEndCapture",
    "cuLogsDumpToMemory",
    "cuThreadExchangeStreamCaptureMode",
}


class Saboteur:
    """A driver whose nth call fails. It counts those that succeed."""

    location = "the saboteur"

    def __init__(self, driver, nth):
        self.done, self.left, self.failed, self._driver = Counter(), nth, None, driver

    def resolve(self, symbol, version, argtypes):
        real = self._driver.resolve(symbol, version, argtypes)

        def call(*arguments):
            self.left -= symbol not in SPARED
            if not self.left and not self.failed:
                self.failed = symbol
                return raw.CUDA_ERROR_UNKNOWN
            status = real(*arguments)
            self.done[symbol] += not status
            return status

        return real and call


def sabotaged(driver, program, nth):
    """Return what failed, and what was then left behind with no warning."""
    saboteur = Saboteur(driver, nth)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            with rawcuda.Context(driver=saboteur) as ctx:
                program(ctx)
        except rawcuda.Error:
            pass
        ctx, saboteur.left = None, -1
        if any(api.driver is saboteur for api, _ in STATES):
            gc.collect()
            rawcuda.Context(driver=saboteur).close()
    done = saboteur.done
    left = [undo for undo, makers in UNDONE_BY.items() if done[undo] != sum(done[name] for name in makers)]
    assert {warning.category for warning in warned} <= {rawcuda.CleanupWarning}
    return saboteur.failed, [] if warned else left


@each_workout
def test_a_failure_at_each_driver_call_leaves_nothing_behind(cu, on_gpu, program):
    """Below full size, only every fifth call fails."""
    if on_gpu and program is not workout:
        pytest.skip("a GPU would take minutes over all the workouts")
    driver, step = like_a_gpu(cu), 1 if AT_FULL_SIZE else 5
    outcomes, nth = {}, 1
    while True:
        failed, left = outcomes[nth] = sabotaged(driver, program, nth)
        assert current_context(cu) is None, (nth, failed, left)
        if not failed:
            break
        nth += step
    assert len(outcomes) * step > 40
    assert {nth: (failed, left) for nth, (failed, left) in outcomes.items() if left} == {}


@each_workout
def test_nothing_newer_than_cuda_12_0_is_needed(cu, on_gpu, program):
    if program is conditional_graphs or (on_gpu and program is not workout):
        pytest.skip("conditions need CUDA 12.4, and the other workouts need no GPU to show this")
    spy = Spy(cu.driver)
    spy.newest = 12000
    with rawcuda.Context(driver=spy) as ctx:
        program(ctx)
    with rawcuda.Context(driver=rawcuda.debug.Debugger(spy)) as ctx:
        program(ctx)
    assert "cuCtxPushCurrent" in spy.calls
