"""For pytest: a context fixture, a choice of driver and a leak check. Unasked, it does nothing."""

from __future__ import annotations

import os
from collections.abc import Iterator

import pytest

import rawcuda
from rawcuda.raw import loader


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
        "--rawcuda-leaks",
        action="store_true",
        help="also fail a test that leaves an allocation, a module or a context open",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.option.rawcuda_debug or config.option.rawcuda_leaks:
        rawcuda.debug.enable(leak_report=False)
    if config.option.rawcuda_leaks:
        config.pluginmanager.register(_LeakCheck())
    if drivers := config.option.rawcuda_driver:
        os.environ["RAWCUDA_DRIVER"] = drivers[0]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    drivers = list(dict.fromkeys(metafunc.config.option.rawcuda_driver or ()))
    if len(drivers) > 1 and "rawcuda_driver" in metafunc.fixturenames:
        metafunc.parametrize("rawcuda_driver", drivers, indirect=True)


@pytest.fixture
def rawcuda_driver(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """The name of the driver, which is the default during the test. With no GPU, "cuda" skips it."""
    name: str = getattr(request, "param", None) or os.environ.get("RAWCUDA_DRIVER") or "auto"
    if name == "cuda" and rawcuda.raw.load("auto") is rawcuda.raw.load("cpu"):
        pytest.skip("needs a GPU")
    monkeypatch.setenv("RAWCUDA_DRIVER", name)
    return name


@pytest.fixture
def rawcuda_context(rawcuda_driver: str) -> Iterator[rawcuda.Context]:
    """A `Context` that is closed after the test, with all that was made through it."""
    rawcuda.shared_context()  # keeps the driver's context up, which is slow to start
    with rawcuda.Context() as context:
        yield context


class _LeakCheck:
    @pytest.fixture(autouse=True)
    def _rawcuda_leaks(self) -> Iterator[None]:
        """It is torn down after the test's other fixtures, and set up after those of a wider scope."""
        from rawcuda.debug.mode.leaks import summary

        before = set(_leaks())
        yield
        if leaks := [leak for leak in _leaks() if leak not in before]:
            pytest.fail("\n  ".join(["never closed:", *summary(leaks)]), pytrace=False)


def _leaks() -> list[rawcuda.debug.Leak]:
    drivers = [api.driver for api in loader.loaded() if isinstance(api.driver, rawcuda.debug.Debugger)]
    return [leak for driver in drivers for leak in rawcuda.debug.leaks(driver=driver)]
