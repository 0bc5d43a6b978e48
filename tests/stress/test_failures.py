"""Each driver call fails in turn, and Ctrl-C comes at random moments."""

import gc
import warnings
from collections import Counter

import rawcuda
from rawcuda import raw
from rawcuda.core.extension import STATES
from tests.stress.workout import workout
from tests.support import Spy, current_context, in_child, only_linux

UNDONE_BY = {
    "cuMemFree": ["cuMemAlloc", "cuMemAllocPitch", "cuMemAllocManaged"],
    "cuMemFreeAsync": ["cuMemAllocFromPoolAsync"],
    "cuMemFreeHost": ["cuMemHostAlloc"],
    "cuMemHostUnregister": ["cuMemHostRegister"],
    "cuMemPoolDestroy": ["cuMemPoolCreate"],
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


def sabotaged(cu, nth):
    """What failed, and what was then left behind with no warning."""
    saboteur = Saboteur(cu.driver, nth)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            with rawcuda.Context(driver=saboteur) as ctx:
                workout(ctx)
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


def test_a_failure_at_each_driver_call_leaves_nothing_behind(cu):
    outcomes = []
    while (outcome := sabotaged(cu, len(outcomes) + 1))[0]:
        outcomes.append(outcome)
        assert current_context(cu) is None, outcome
    assert len({symbol for symbol, _ in outcomes}) > 40
    assert [(nth, *outcome) for nth, outcome in enumerate([*outcomes, outcome], 1) if outcome[1]] == []


def test_nothing_newer_than_cuda_12_0_is_needed(cu):
    spy = Spy(cu.driver)
    spy.newest = 12000
    with rawcuda.Context(driver=spy) as ctx:
        workout(ctx)
    with rawcuda.Context(driver=rawcuda.debug.Debugger(spy)) as ctx:
        workout(ctx)
    assert "cuGraphLaunch" in spy.calls


@only_linux
def test_ctrl_c_at_random_moments(cu):
    """It may leak, in doubt. It must not hang, corrupt, warn, or turn into another error."""
    printed = in_child("""
        import gc, random, signal, threading, warnings
        from tests.stress.workout import workout
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", ResourceWarning)  # Ctrl-C can land between any open() and its `with`
        # Python can only print a Ctrl-C that lands in a weak reference's callback.
        sys.unraisablehook = lambda problem: problem.exc_type is KeyboardInterrupt or print(problem)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        shared, large, chance = rawcuda.shared_context(), np.arange(5_000_000), random.Random(0)
        target = shared.upload(large)

        def brief():
            with rawcuda.Context() as ctx:
                workout(ctx)

        for program, interruptions in [(brief, 120), (lambda: target.write(target.download()), 15)]:
            program()
            usual = 60  # until a run has been timed
            while interruptions:
                start = time.perf_counter()
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 1.2 * usual))
                    program()
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    usual = time.perf_counter() - start
                except KeyboardInterrupt:
                    interruptions -= 1
                gc.collect(1)
            program()
        print(np.array_equal(target.download(), large))
    """)
    assert printed == "True\n"
