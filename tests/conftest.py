"""The fixtures that every test can use."""

import gc
import signal
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import rawcuda
from tests import support

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

# A shell starts background jobs with Ctrl-C ignored. Child processes would inherit that, and the tests
# of Ctrl-C would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def _keep_collections_quick():
    """Hide earlier modules' objects from the garbage collector, or each collection would take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cuda", "cpu"])
def cu(request, monkeypatch):
    """The driver under test, which is also the default here and in child processes.

    Its primary context stays up, since a GPU takes a third of a second to make one.
    """
    monkeypatch.setenv("RAWCUDA_DRIVER", request.param)
    if request.param == "cuda" and not support.has_gpu():
        pytest.skip("needs a GPU")
    rawcuda.shared_context()
    return rawcuda.raw.load()


@pytest.fixture
def on_gpu(cu):
    return cu is not rawcuda.raw.load("cpu")


@pytest.fixture
def ctx(cu):
    """A context that must leave nothing unreleased, and the thread's context stack as it was."""
    state = rawcuda.shared_context()._resource.state
    before = dict(state.unreleased)
    with rawcuda.Context() as context:
        yield context
    if state.unreleased.keys() - before:
        gc.collect()  # a caught exception's frames may still hold a lease
        rawcuda.shared_context().synchronize()
    assert [release.label for key, release in state.unreleased.items() if key not in before] == []
    assert support.current_context(cu) is None


@pytest.fixture(autouse=True)
def keeper_path(monkeypatch):
    """The socket path of this test's own keeper daemon. It avoids tmp_path, which can be too long."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "keeper")
        monkeypatch.setenv("RAWCUDA_KEEPER", str(path))
        yield path
        if path.is_socket():
            support.stop_daemon(path)


@pytest.fixture(autouse=True)
def compile_cache(monkeypatch, tmp_path_factory):
    """This test's own cache folder for `ctx.compile`, here and in child processes. It does not exist yet."""
    path = tmp_path_factory.getbasetemp() / f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("RAWCUDA_CACHE", str(path))
    return path


@pytest.fixture
def keeper(ctx):
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    return rawcuda.Keeper(ctx)


@pytest.fixture
def debugger(cu):
    return rawcuda.debug.Debugger(cu.driver)


@pytest.fixture
def debugged(debugger):
    """A context in debug mode, on the primary context that the other fixtures have too."""
    with rawcuda.Context(driver=debugger) as context:
        yield context


@pytest.fixture
def spy(cu):
    return support.Spy(cu.driver)


@pytest.fixture
def other_ctx(cu):
    with rawcuda.Context.create() as context:
        yield context


@pytest.fixture
def latch(ctx):
    with support.Latch(ctx) as gate:
        yield gate
