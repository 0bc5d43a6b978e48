"""Resets, forks, faults and stuck kernels. Each would ruin its process, so each has its own."""

import os

import pytest

from tests.support import in_child

pytestmark = pytest.mark.usefixtures("cu")


@pytest.mark.parametrize("retained_again", [False, True])
def test_objects_that_predate_a_reset_say_so_and_are_not_freed(retained_again):
    in_child(f"""
        spy = Spy(raw.load().driver)
        cu, old = raw.load(spy), rawcuda.shared_context(driver=spy)
        buffer, store = old.alloc(1, np.int32), load(old, "timing").kernels["store"]
        prepared = store.prepare(grid=1, block=1)
        address = old.alloc(1, np.int32).detach()
        cu.cuDevicePrimaryCtxReset(0)
        if {retained_again}:
            cu.cuDevicePrimaryCtxRetain(raw.CUcontext(), 0)

        with refused(rawcuda.ClosedError, "module timing.ptx predates a reset"):
            once(store, buffer, 1)
        with refused(rawcuda.ClosedError, "module timing.ptx predates a reset"):
            prepared(buffer, 1)
        with refused(rawcuda.ClosedError, "a buffer (int32[1]) predates a reset"):
            buffer.download()

        new = rawcuda.shared_context(driver=spy)
        fresh = new.upload(np.int32([5]))
        buffer.close()
        assert new is not old and fresh.download() == 5
        assert not {{"cuMemFree", "cuModuleUnload", "cuStreamDestroy"}}.intersection(spy.calls)
    """)


@pytest.mark.parametrize("debug", ["0", "quarantine_bytes=0"])
def test_what_outlasts_a_reset_is_released(debug):
    in_child(
        """
        cu = raw.load()
        with rawcuda.Context() as ctx:
            buffer = ctx.create_pool().alloc(1 << 20, np.int8)
            address = buffer.address
            ctx.synchronize()
            cu.cuDevicePrimaryCtxReset(0)
            is_known = lambda: not cu.unchecked.cuPointerGetAttribute(
                ctypes.byref(ctypes.c_uint()), raw.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address
            )
            assert is_known()
        assert not is_known()
        with refused(rawcuda.CudaError, "CUDA_ERROR_INVALID_CONTEXT"):  # no retain is left
            cu.cuDevicePrimaryCtxRelease(0)
    """,
        RAWCUDA_DEBUG=debug,
    )


def test_a_borrowed_context_that_its_owner_destroys():
    in_child("""
        cu = raw.load()
        cu.cuInit(0)
        cu.cuCtxCreate_v3020(foreign := raw.CUcontext(), 0, 0)
        with rawcuda.Context.current() as ctx:
            buffer = ctx.alloc(1, np.int8)
            cu.cuCtxDestroy(foreign)
            with refused(rawcuda.ClosedError, "predates a reset or destruction of its driver context"):
                buffer.download()
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_spawn_and_frees_nothing():
    in_child("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        spy = Spy(raw.load().driver)
        ctx = rawcuda.Context(driver=spy)
        buffer = ctx.upload(np.int32([5]))
        store = load(ctx, "timing").kernels["store"].prepare(grid=1, block=1)
        if (child := os.fork()) == 0:
            for call in (buffer.download, lambda: store(buffer, 1), rawcuda.Context, rawcuda.shared_context):
                with refused(rawcuda.CudaError, "CUDA was started in the parent process"):
                    call()
            ctx.close()
            os._exit("cuMemFree" in spy.calls)
        assert os.waitpid(child, 0)[1] == 0
        assert buffer.download() == 5
    """)


def test_every_error_after_a_fault_names_it():
    in_child("""
        with rawcuda.Context() as ctx:
            buffer, store = ctx.alloc(1, np.int32), load(ctx, "timing").kernels["store"]
            once(store, 8, 1)
            with pytest.raises(rawcuda.CudaError, match="has faulted. Only a new process") as first:
                ctx.synchronize()
            assert first.value.name == "CUDA_ERROR_ILLEGAL_ADDRESS"
            for call in (buffer.download, lambda: ctx.alloc(1, np.int8), lambda: once(store, buffer, 1)):
                with refused(rawcuda.CudaError, "This repeats an earlier fault, first seen when cu"):
                    call()
            del first
    """)


def test_a_fault_that_only_the_close_sees_is_not_lost():
    in_child("""
        with pytest.warns(rawcuda.CleanupWarning, match="CUDA_ERROR_ILLEGAL_ADDRESS") as warned:
            with rawcuda.Context() as ctx:
                once(load(ctx, "timing").kernels["store"], 8, 1)
        assert len(warned) == 1
    """)


@pytest.mark.parametrize("wait", ["ctx.synchronize()", "gate.download()", "gate.close()"])
def test_ctrl_c_ends_the_wait_for_a_kernel_that_never_does(wait):
    in_child(f"""
        import _thread, threading
        with pytest.raises(KeyboardInterrupt), rawcuda.Context() as ctx:
            gate, latch = ctx.upload(np.int32([0])), load(ctx, "timing").kernels["latch"]
            once(latch, gate)
            threading.Timer(0.1, _thread.interrupt_main).start()
            {wait}
    """)
