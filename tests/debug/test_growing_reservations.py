"""With exact_views, a graph may use the rows that a reservation has gained since the capture."""

import numpy as np
import pytest

import rawcuda
from tests.support import load, once, only_linux

pytestmark = only_linux


@pytest.fixture
def exact(cu):
    with rawcuda.Context(driver=rawcuda.debug.Debugger(cu.driver, exact_views=True)) as ctx:
        yield ctx


def graph_that_pokes(ctx, buffer, index):
    poke = load(ctx, "bounds").kernels["poke"]
    with ctx.capture() as graph:
        once(poke, buffer, index)
    return graph


def test_a_graph_may_use_exactly_the_present_rows(exact):
    reservation = exact.reserve(1 << 22, np.int32)
    graph = graph_that_pokes(exact, reservation.resize(1), 1 << 20)
    reservation.resize(1 << 20)
    with pytest.raises(rawcuda.KernelError, match=r"0 bytes past the end of .* grown to int32\[1048576\]"):
        graph.launch()
    rows = reservation.resize((1 << 20) + 1)
    graph.launch()
    assert rows[-1].download() == 7


def test_a_part_of_the_rows_does_not_grow(exact):
    reservation = exact.reserve(100, np.int32)
    graph = graph_that_pokes(exact, reservation.resize(4)[:2], 2)
    reservation.resize(100)
    with pytest.raises(rawcuda.KernelError, match="0 bytes past the end"):
        graph.launch()


def test_a_plain_launch_is_held_to_the_buffer_that_it_was_given(exact):
    reservation = exact.reserve(100, np.int32)
    short = reservation.resize(2)
    reservation.resize(100)
    with pytest.raises(rawcuda.KernelError, match="0 bytes past the end"):
        once(load(exact, "bounds").kernels["poke"], short, 2)
