"""The fixtures of the tests of graphs, events and streams."""

import numpy as np
import pytest

import rawcuda
from tests.support import load


@pytest.fixture(params=["plain", "debug"])
def either(request, ctx):
    """A context that is in debug mode for one run of the test, and not for the other."""
    return ctx if request.param == "plain" else request.getfixturevalue("debugged")


@pytest.fixture
def add(ctx):
    """Adds an amount to the first element of an int32 buffer."""
    return adder(ctx)


@pytest.fixture
def x(ctx):
    return integer(ctx, 0)


def adder(ctx: rawcuda.Context):
    return load(ctx, "graphs").kernels["add"].prepare(grid=1, block=1)


def integer(ctx: rawcuda.Context, value: int):
    return ctx.upload(np.int32([value]))
