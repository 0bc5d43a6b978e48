"""Advice about managed memory."""

import ctypes

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from tests.support import refused

HOST, NOWHERE = raw.CU_DEVICE_CPU, raw.CU_DEVICE_INVALID
MAX_PAGE_BYTES = 1 << 16


@pytest.fixture
def managed(ctx):
    if not ctx.device.attributes["concurrent_managed_access"]:
        pytest.skip("needs concurrent managed access")
    # A smaller buffer can share pages, and so advice, with other tests' buffers.
    return ctx.alloc_managed((4, 1 << 19), np.uint8)


def advice_on(ctx, buffer):
    """Return what the driver says: whether it is read mostly, where it is preferred, and who accesses it."""
    answers = []
    for attribute, count in [("READ_MOSTLY", 1), ("PREFERRED_LOCATION", 1), ("ACCESSED_BY", 2)]:
        code, values = getattr(raw, f"CU_MEM_RANGE_ATTRIBUTE_{attribute}"), (ctypes.c_int * count)()
        with ctx.activate():
            raw.load().cuMemRangeGetAttribute(values, 4 * count, code, buffer.address, buffer.nbytes)
        answers.append(values[0] if count == 1 else set(values) - {NOWHERE})
    return answers


def test_each_option_is_set_kept_and_cleared(ctx, managed):
    device = ctx.device.handle
    for options, expected in [
        ({}, [0, NOWHERE, set()]),
        ({"read_mostly": True}, [1, NOWHERE, set()]),
        ({"preferred_location": "host", "accessed_by": ["device", "host"]}, [1, HOST, {device, HOST}]),
        ({"preferred_location": ctx.device, "accessed_by": "host"}, [1, device, {HOST}]),
        ({"read_mostly": False, "preferred_location": False, "accessed_by": []}, [0, NOWHERE, set()]),
    ]:
        managed.advise(**options)
        assert advice_on(ctx, managed) == expected


def test_a_view_advises_only_its_own_pages(ctx, managed):
    managed[1:3].advise(read_mostly=True)
    managed[:0].advise(read_mostly=True)
    inner = managed[:, MAX_PAGE_BYTES:-MAX_PAGE_BYTES]  # A page can lie in two rows.
    assert [advice_on(ctx, inner[row])[0] for row in range(4)] == [0, 1, 1, 0]


def test_advice_does_not_spoil_a_capture(ctx, managed):
    with ctx.capture() as graph:
        managed.advise(preferred_location="device")
        managed.fill(3)
    graph.launch()
    assert (managed.as_array() == 3).all()


def test_a_mistake_is_named_and_changes_nothing(ctx, managed):
    with refused(rawcuda.ArgumentError, "a buffer (uint8[4]) is not managed memory"):
        ctx.alloc(4, np.uint8).advise(read_mostly=True)
    with refused(rawcuda.ArgumentError, "read_mostly is True, False or None, got a str"):
        managed.advise(read_mostly="no")
    with refused(
        rawcuda.ArgumentError, "accessed_by takes 'host', 'device' or a Device of this driver, got 0"
    ):
        managed.advise(read_mostly=True, accessed_by=["host", 0])
    assert advice_on(ctx, managed) == [0, NOWHERE, set()]


def test_it_works_in_debug_mode(managed, debugged):
    (buffer := debugged.alloc_managed(100, np.uint8)).advise(read_mostly=True)
    assert advice_on(debugged, buffer)[0] == 1
