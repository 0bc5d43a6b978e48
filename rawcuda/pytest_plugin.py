"""The pytest plugin: a context fixture, a choice of driver and a leak check.

pytest loads it wherever rawcuda is installed, so it does nothing until an option or a fixture asks.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

import pytest

import rawcuda
from rawcuda.raw import loader
from rawcuda.raw.calls import has_faulted


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rawcuda")
    group.addoption(
        "--rawcuda-driver",
        action="append",
        choices=list(loader.DRIVERS),
        help="by default RAWCUDA_DRIVER, or auto; given twice, tests that take a context run on both",
    )
    group.addoption("--rawcuda-debug", action="store_true", help="run in rawcuda's debug mode")
    group.addoption(
        "--rawcuda-check",
        action="append",
        default=[],
        metavar="OPTIONS",
        help="run in debug mode with these options, spelled as in RAWCUDA_DEBUG: all, or races,exact_views",
    )
    group.addoption(
        "--rawcuda-leaks",
        action="store_true",
        help="also fail a test that leaves an allocation, a module or a context open",
    )


def pytest_configure(config: pytest.Config) -> None:
    if drivers := config.option.rawcuda_driver:
        os.environ["RAWCUDA_DRIVER"] = drivers[0]
    if config.option.rawcuda_debug or config.option.rawcuda_check or config.option.rawcuda_leaks:
        _enable_debug_mode(config.option.rawcuda_check)
        _check_other_libraries(config)
    if config.option.rawcuda_leaks:
        config.pluginmanager.register(_LeakCheck())


def _enable_debug_mode(checks: list[str]) -> None:
    """Turn debug mode on, with the options in RAWCUDA_DEBUG and those from the command line."""
    from rawcuda.debug.mode.options import Options

    text = ",".join(["leak_report=0", os.environ.get("RAWCUDA_DEBUG", ""), *checks])
    try:
        options = Options.from_text(text, "--rawcuda-check" if checks else "RAWCUDA_DEBUG")
    except rawcuda.ArgumentError as error:
        raise pytest.UsageError(str(error)) from None
    rawcuda.debug.enable(**options._asdict())


def _check_other_libraries(config: pytest.Config) -> None:
    from rawcuda.debug.libraries.attach import attach
    from rawcuda.debug.libraries.pytest_summary import PytestSummary

    attach("auto")
    config.pluginmanager.register(PytestSummary())


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    drivers = list(dict.fromkeys(metafunc.config.option.rawcuda_driver or ()))
    if len(drivers) > 1 and "rawcuda_driver" in metafunc.fixturenames:
        metafunc.parametrize("rawcuda_driver", drivers, indirect=True)


@pytest.fixture
def rawcuda_driver(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    """The name of the driver, which is also the default driver during the test.

    With no GPU, "cuda" skips the test. After a kernel faults on the CPU driver, later tests get a new one.
    """
    name: str = getattr(request, "param", None) or os.environ.get("RAWCUDA_DRIVER") or "auto"
    if name == "cuda" and rawcuda.raw.load("auto") is rawcuda.raw.load("cpu"):
        pytest.skip("needs a GPU")
    monkeypatch.setenv("RAWCUDA_DRIVER", name)
    _forget_faulted_cpu_driver()
    yield name
    _forget_faulted_cpu_driver()


@pytest.fixture
def rawcuda_context(rawcuda_driver: str) -> Iterator[rawcuda.Context]:
    """A `Context` that is closed after the test, with everything that was made through it."""
    # The shared context keeps the driver's primary context alive between tests, because it is slow to start.
    shared, api = rawcuda.shared_context(), rawcuda.raw.load()
    with rawcuda.Context() as context:
        yield context
    # The CPU driver runs a kernel only when something waits for it. Without this wait, the fault of a kernel
    # that this test left queued would be raised in the next test.
    if loader.name_of(api) == "cpu" and not has_faulted(api):
        shared.synchronize()


def _forget_faulted_cpu_driver() -> None:
    """Make "cpu" mean a new CPU driver if a kernel has faulted, after which the old one refuses all work."""
    for api in loader.loaded():
        if loader.name_of(api) == "cpu" and has_faulted(api):
            loader.forget_name(api)


class _LeakCheck:
    """The plugin that `--rawcuda-leaks` registers."""

    _has_failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_failed = report.failed

    @pytest.fixture(autouse=True)
    def _rawcuda_leaks(self) -> Iterator[None]:
        """Fail a test that leaves something open.

        As an autouse fixture, this is set up after fixtures of a wider scope, and torn down after the test's
        other fixtures. So what those own is not reported.
        """
        from rawcuda.debug.mode.leaks import summary

        before = set(_leaks())
        yield
        # The traceback of a failed test keeps its objects alive, and it may have had no chance to close them.
        if not self._has_failed and (leaks := [leak for leak in _leaks() if leak not in before]):
            pytest.fail("\n  ".join(["never closed:", *summary(leaks)]), pytrace=False)


def _leaks() -> list[rawcuda.debug.Leak]:
    # A driver frees nothing after a fault, so what it still holds is not the test's mistake.
    drivers = [api.driver for api in loader.loaded() if not has_faulted(api)]
    debuggers = [driver for driver in drivers if isinstance(driver, rawcuda.debug.Debugger)]
    return [leak for debugger in debuggers for leak in rawcuda.debug.leaks(driver=debugger)]
