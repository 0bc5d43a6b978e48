"""What several test files need."""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest

import rawcuda
from rawcuda import raw

ROOT = Path(__file__).parents[1]
KERNELS = ROOT / "tests" / "kernels"
HEADER = ".version 8.0\n.target sm_50\n.address_size 64\n"
PREAMBLE = "import numpy as np, rawcuda\nfrom rawcuda import raw\nfrom tests.support import *\n"


only_gpu = pytest.mark.parametrize("cu", ["cuda"], indirect=True)
only_cpu = pytest.mark.parametrize("cu", ["cpu"], indirect=True)

# The heaviest checks run, or do all of their work, only if this is set. `.ci/run` sets it.
AT_FULL_SIZE = bool(os.environ.get("RAWCUDA_TEST_AT_FULL_SIZE"))
only_at_full_size = pytest.mark.skipif(not AT_FULL_SIZE, reason="needs RAWCUDA_TEST_AT_FULL_SIZE=1")

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
needs_prompt_frees = pytest.mark.skipif(IS_FREE_THREADED, reason="free-threaded Python frees this later")


@cache
def has_gpu():
    return raw.load("auto") is not raw.load("cpu")


def needs_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"needs {name}")


def needs_package(name):
    return pytest.mark.skipif(not list(metadata.distributions(name=name)), reason=f"needs the package {name}")


def load(ctx, name):
    return ctx.load(KERNELS / f"{name}.ptx")


def once(kernel, *arguments, **options):
    kernel.launch(*arguments, **{"grid": 1, "block": 1, **options})


def kernel_of(ctx, symbol, parameters="", body="", before="", directives=""):
    """Load a kernel from pieces of PTX. Its first parameter is a pointer, which the body finds in %out."""
    text = f""".version 8.0\n.target sm_90\n.address_size 64\n{before}
    .visible .entry {symbol}(.param .u64 out{", " * bool(parameters)}{parameters}) {directives}
    {{ .reg .b64 %out, %p; .reg .b32 %r; .reg .b16 %h; ld.param.u64 %out, [out]; {body} ret; }}"""
    return ctx.load(text.encode()).kernels[symbol]


@contextmanager
def refused(kind, message):
    """Expect an error whose message contains this text."""
    with pytest.raises(kind) as caught:
        yield
    assert message in str(caught.value)
    caught.value.__traceback__ = caught.value.__context__ = None


def current_context(cu):
    cu.cuCtxGetCurrent(handle := raw.CUcontext())
    return handle.value


def is_allocated(address):
    """Whether the driver, not our registry, has memory there."""
    with rawcuda.shared_context().activate():
        return not raw.load().unchecked.cuMemGetAddressRange(raw.CUdeviceptr(), ctypes.c_size_t(), address)


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def environment(**extra):
    """For a child that imports this checkout."""
    if os.environ.get("RAWCUDA_TEST_IN_PROCESS_ONLY"):
        pytest.skip("its work is done in a child process")
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": search_path} | extra


def python(*arguments, cwd=ROOT, timeout=120, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=timeout
    )


def in_child(script, **variables):
    """Run a script in a process that it may ruin. It must end well and say nothing on stderr."""
    done = python("-c", PREAMBLE + textwrap.dedent(script), **variables)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


@contextmanager
def running_child(script, **variables):
    """A process that runs beside the test, and is killed after it. Its `input()` waits for `go_on`."""
    command = [sys.executable, "-u", "-c", PREAMBLE + textwrap.dedent(script)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(**variables), cwd=ROOT, **pipes) as child:
        child.says = lambda: child.stdout.readline().rstrip("\n")
        child.go_on = lambda: print(file=child.stdin, flush=True)
        try:
            yield child
        finally:
            child.kill()


def eventually(condition):
    """For what another process does in its own time."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def stop_daemon(path):
    from rawcuda.keeper.connection import Connection

    with suppress(rawcuda.KeeperError), closing(Connection(path, may_start=False)) as connection:
        connection.ask("stop", force=True)
        eventually(lambda: not is_running(connection.process))


class Spy:
    """A driver in front of another, which records calls and lets a test step in."""

    location = "the spy"

    def __init__(self, driver):
        self.calls = []
        self.hooks = {}  # symbol -> function; a status that it returns replaces the call
        self.missing = set()
        self.newest = 10**6
        self._driver = driver

    def resolve(self, symbol, version, argtypes):
        real = self._driver.resolve(symbol, version, argtypes)
        if real is None or symbol in self.missing or version > self.newest:
            return None

        def call(*arguments):
            self.calls.append(symbol)
            status = self.hooks[symbol]() if symbol in self.hooks else None
            return real(*arguments) if status is None else status

        return call

    def fail_once(self, symbol, status):
        self.hooks[symbol] = lambda: self.hooks.pop(symbol) and status


class Latch:
    """Holds a stream with a kernel that spins on pinned host memory, so that no test depends on timing."""

    def __init__(self, ctx):
        # A test may close the primary context's hold before the latch is done with.
        self._home = rawcuda.shared_context() if ctx._resource.state.is_primary else ctx
        self.kernels = load(ctx, "timing").kernels
        for name in ("latch", "store", "copy"):  # loading one later could wait for the latch
            self.kernels[name]
        self._cu, self._timers = raw.load(), []
        self._gate = ctypes.c_void_p()
        with ctx.activate():
            self._cu.cuMemHostAlloc(self._gate, 4, raw.CU_MEMHOSTALLOC_DEVICEMAP)

    def shut(self):
        """The latch kernel's argument."""
        ctypes.c_int.from_address(self._gate.value).value = 0
        return self._gate

    def hold(self, stream=None):
        once(self.kernels["latch"], self.shut().value, stream=stream)

    def open(self):
        ctypes.c_int.from_address(self._gate.value).value = 1

    def open_soon(self):
        """Open the latch once this thread has had the time to start waiting for it."""
        self._timers.append(threading.Timer(0.05, self.open))
        self._timers[-1].start()

    @contextmanager
    def holding(self, stream):
        """Keep a stream busy for the length of a block, and fail if the block waited for it."""
        self.hold(stream)
        (watchdog := threading.Timer(5, self.open)).start()
        try:
            yield
            assert not ctypes.c_int.from_address(self._gate.value).value, "the block waited for the latch"
        finally:
            watchdog.cancel()
            watchdog.join()
            self.open()

    def __enter__(self):
        return self

    def __exit__(self, *_details):
        self.open()
        for timer in self._timers:
            timer.join()
        with self._home.activate():
            self._cu.cuCtxSynchronize()
            self._cu.cuMemFreeHost(self._gate)


def ctrl_c_can_land(event, argument):
    """Return whether a real Ctrl-C can be raised at this event of a profile function.

    From Python 3.14 on, a profile function also sees a lock's `__enter__` return, where none can.
    """
    return event == "call" or (event == "c_return" and argument.__name__ != "__enter__")
