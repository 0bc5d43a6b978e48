"""`shared_context` lets go of a driver that can never work again."""

import gc
import weakref

import numpy as np
import pytest

import rawcuda
from rawcuda.cpu import CpuDriver
from tests.support import load, once


def test_a_faulted_driver_is_forgotten_and_a_healthy_one_is_kept():
    healthy, faulted = CpuDriver(), CpuDriver()
    kept = rawcuda.shared_context(driver=healthy)
    kept.resident["x"] = kept.upload(np.ones(1))
    ctx = rawcuda.shared_context(driver=faulted)
    ctx.resident["x"] = ctx.upload(np.ones(1))
    once(load(ctx, "timing").kernels["store"], 8, 1)
    with pytest.raises(rawcuda.CudaError):
        ctx.synchronize()
    reference = weakref.ref(faulted)
    del ctx, faulted

    rawcuda.shared_context(driver=CpuDriver())
    gc.collect()
    rawcuda.Context(driver=healthy).close()  # This runs the releases that are queued.
    gc.collect()
    assert reference() is None
    assert rawcuda.shared_context(driver=healthy).resident.pop("x").download() == [1]
