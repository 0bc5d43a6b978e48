"""Addresses that leave rawcuda, and addresses that come into it."""

import ctypes
import weakref

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from tests.support import in_child, is_allocated, load, once, refused


@pytest.fixture
def foreign(ctx, cu):
    """Sixteen int32 values that rawcuda did not allocate."""
    with ctx.activate():
        cu.cuMemAlloc(address := raw.CUdeviceptr(), 64)
        cu.cuMemcpyHtoD(address, np.arange(16, dtype=np.int32).tobytes(), 64)
    yield address.value
    with ctx.activate():
        cu.unchecked.cuMemFree(address)


@pytest.mark.parametrize("kind", [int, float, np.uint64, np.float64, ctypes.c_void_p])
def test_lookup_gives_the_whole_buffer_around_an_address(ctx, kind):
    buffers = [ctx.upload(np.full((2, 5), index, np.int16)) for index in range(5)]
    for offset in (0, 19):
        found = ctx.lookup(kind(buffers[3].address + offset))
        assert (found.address, found.shape, found.dtype) == (buffers[3].address, (2, 5), np.int16)


def test_lookup_refuses_what_is_not_a_live_address(ctx):
    buffer = ctx.alloc(5, np.int32)
    address = buffer.address
    for wrong in (0, address + 20):
        with refused(KeyError, f"{wrong:#x} is in no live buffer of this context"):
            ctx.lookup(wrong)
    for wrong, message in [
        (address + 0.5, "a double holds only whole ones"),
        (float("nan"), "nan is no address"),
        (np.float32(address), "a float32 is too narrow for an address"),
        (-1, "an address is an integer from 0 to 2**64 - 1, got the int -1"),
        (hex(address), "got a str"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            ctx.lookup(wrong)
    del buffer
    with refused(rawcuda.AddressError, "unless its address came from buffer.detach()"):
        ctx.lookup(address)


def test_detached_memory_stays_until_it_is_looked_up_and_closed(ctx):
    with rawcuda.Context() as brief, brief.upload(np.arange(4)) as buffer:
        address = buffer.detach()
    with refused(rawcuda.ClosedError, f"was detached; ctx.lookup({address:#x}) gives it back"):
        buffer.download()
    del buffer, brief
    assert ctx.lookup(address).download().tolist() == [0, 1, 2, 3]
    ctx.synchronize()
    assert is_allocated(address)
    ctx.lookup(address).close()
    assert not is_allocated(address)


def test_a_view_cannot_be_detached(ctx):
    with refused(rawcuda.ArgumentError, "owns no memory to give up; detach the whole buffer"):
        ctx.alloc(4, np.int8)[1:].detach()


def test_the_driver_context_lasts_until_the_last_detached_address(cu):
    in_child("""
        def is_active():
            raw.load().cuDevicePrimaryCtxGetState(0, ctypes.c_uint(), active := ctypes.c_int())
            return bool(active.value)

        with rawcuda.Context() as ctx:
            address = float(ctx.upload(np.arange(3)).detach())
        assert is_active()
        with rawcuda.Context() as ctx:
            found = ctx.lookup(address)
        assert found.download().tolist() == [0, 1, 2]
        found.close()
        assert not is_active()
    """)


def test_adopted_memory_is_freed(ctx, foreign):
    with ctx.adopt(foreign, (4, 4), np.int32) as buffer:
        assert buffer.download()[1].tolist() == [4, 5, 6, 7]
        with refused(rawcuda.ArgumentError, f"rawcuda owns {foreign:#x} already"):
            ctx.adopt(foreign, 1, np.int32)
    assert not is_allocated(foreign)


def test_borrowed_memory_is_not_freed(ctx, foreign):
    with ctx.borrow(foreign + 8, 2, np.int32) as part:
        assert ctx.lookup(foreign + 12).download().tolist() == [2, 3]
    assert part.closed
    assert is_allocated(foreign)


def test_wrapped_memory_keeps_its_owner(ctx, foreign):
    owner = type("Owner", (), {})()
    view, alive = ctx.wrap(foreign, 16, np.int32, owner=owner)[2:], weakref.ref(owner)
    del owner
    ctx.synchronize()
    assert alive()
    del view
    ctx.synchronize()
    assert not alive()
    assert is_allocated(foreign)


def test_foreign_memory_must_be_there(ctx, foreign):
    for take in (ctx.adopt, ctx.borrow):
        with refused(
            rawcuda.ArgumentError, f"int32[17] is 68 bytes, but the memory at {foreign:#x} ends after 64"
        ):
            take(foreign, 17, np.int32)
        with refused(rawcuda.AddressError, "the driver knows no device memory at"):
            take(np.zeros(4).ctypes.data, 1, np.int32)
    with refused(rawcuda.ArgumentError, "is 4 bytes into an allocation"):
        ctx.adopt(foreign + 4, 1, np.int32)
    assert is_allocated(foreign)


def test_another_contexts_buffer_must_be_admitted(ctx, other_ctx):
    store, theirs = load(ctx, "timing").kernels["store"], other_ctx.upload(np.zeros(2, np.int32))
    with refused(rawcuda.ArgumentError, "(int32[2]) of another context; ctx.admit(buffer) lets it through"):
        once(store, theirs, 1)
    admitted = ctx.admit(theirs[1:])
    once(store, admitted, 5)
    ctx.synchronize()
    assert theirs.download().tolist() == [0, 5]
    theirs.close()
    with refused(rawcuda.ClosedError, "was closed with its buffer"):
        once(store, admitted, 1)


def test_an_admitted_buffer_keeps_the_original_alive(ctx, other_ctx):
    admitted = ctx.admit(other_ctx.upload(np.arange(3)))
    other_ctx.synchronize()
    assert admitted.download().tolist() == [0, 1, 2]
