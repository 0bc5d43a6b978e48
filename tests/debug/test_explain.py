import ctypes
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawcuda
from rawcuda import explain, raw
from tests.support import ROOT, in_child, in_thread, only_gpu, only_linux, refused


def test_every_spelling_of_an_address(ctx):
    x = ctx.alloc((10, 20), np.float32)
    address = x.address + 80
    spellings = [
        address,
        float(address),
        hex(address),
        f" {address:016X}\n",
        str(address),
        np.uint64(address),
    ]
    spellings += [
        raw.CUdeviceptr(address),
        ctypes.c_void_p(address),
        ctypes.cast(address, ctypes.POINTER(ctypes.c_int)),
    ]
    for spelling in [*spellings, x[1]]:
        found = in_thread(lambda spelling=spelling: explain(spelling, ctx))
        assert (found.kind, found.base, found.offset, found.nbytes, found.device) == (
            "buffer",
            x.address,
            80,
            800,
            0,
        )
    assert str(explain(address, ctx)) == (
        f"{address:#x} is 80 bytes into a buffer of float32[10, 20] (800 bytes at {x.address:#x}), "
        f"on device 0 in context {found.context}"
    )


def test_who_points_to_it(ctx):
    x, module = ctx.alloc(4, np.float32), ctx.load(ROOT / "ptx/population.ptx")
    module.globals["population"].point_to(x)
    module.globals["traits"].point_to(x, offset=16)
    tree = ctx.upload_tree([x])
    ctx.resident["x"] = x
    assert explain(x).holders == (
        f"a tree (uint64[1]) at {tree.address:#x}",
        "ctx.resident['x']",
        "global 'population' of population.ptx",
        "global 'traits' at offset 16 of population.ptx",
    )
    assert f"What it holds, {x.address:#x}, is 0 bytes into a buffer" in str(
        explain(module.globals["population"])
    )
    x.close()
    assert (explain(x).kind, str(explain(x)).endswith("> was closed")) == ("freed", True)


def test_a_global_that_was_never_asked_for(cu, ctx):
    module = ctx.load(ROOT / "ptx/population.ptx")
    with ctx.activate():
        cu.cuModuleGetGlobal(address := raw.CUdeviceptr(), None, module.handle, b"traits")
    found = explain(address.value + 8, ctx)
    assert found.kind == "global"
    assert "8 bytes into global 'traits' of population.ptx (168 bytes" in str(found)


def test_just_outside(ctx):
    x = ctx.alloc(1000, np.uint8)
    found = explain(x.address + 1004, ctx)
    assert (found.kind, found.offset) == ("past_end", 1004)
    assert "is 4 bytes past the end of a buffer of uint8[1000]" in str(found)


@pytest.mark.parametrize("kind", ["device", "managed", "pinned"])
def test_memory_that_we_did_not_allocate(cu, ctx, kind):
    address = ctypes.c_void_p() if kind == "pinned" else raw.CUdeviceptr()
    allocate, free, *flags = {
        "device": (cu.cuMemAlloc, cu.cuMemFree),
        "managed": (cu.cuMemAllocManaged, cu.cuMemFree, raw.CU_MEM_ATTACH_GLOBAL),
        "pinned": (cu.cuMemHostAlloc, cu.cuMemFreeHost, 0),
    }[kind]
    with ctx.activate():
        allocate(address, 4096, *flags)
    found = explain(address.value + 8, ctx)
    with ctx.activate():
        free(address)
    assert (found.kind, found.offset, found.nbytes, found.context) == (kind, 8, 4096, ctx._resource.state.id)


@only_linux
def test_a_kept_entry_whether_or_not_it_is_attached(ctx, keeper):
    keeper.put("weights", np.zeros(4))
    with keeper.get("weights", read_only=True) as kept:
        address = kept.address
        assert (
            f"into kept entry 'weights', a buffer of float64[4] (32 bytes at {address:#x}), read-only"
            in str(explain(kept))
        )
        assert explain(address + 32, ctx).kind == "past_end"
    found = explain(address + 8, ctx)
    assert (found.kind, found.offset) == ("kept", 8)
    assert str(found).endswith("which this process has not got")


@only_linux
def test_a_reservation_and_a_kept_model_have_addresses(ctx, keeper):
    keeper.put("model", {"w": np.ones(4)})
    cache, model = ctx.reserve(8, np.float32), keeper.get("model")
    assert (explain(cache).nbytes, explain(model).kind) == (0, "kept")
    assert (explain(cache).address, explain(model).address) == (cache.resize(2).address, model["w"].address)
    cache.close()
    assert explain(cache).kind == "freed"


@only_linux
def test_host_memory_and_null(ctx):
    array = np.zeros(4)
    values = [array, array.ctypes.data, ctypes.create_string_buffer(4), 0, None, 16]
    assert [explain(value, ctx).kind for value in values] == ["host"] * 3 + ["null"] * 3


def test_mangled_addresses(ctx):
    pair = [ctx.alloc(1000, np.uint8) for _ in range(2)]
    x = next(buffer for buffer in pair if np.float32(buffer.address).item() != buffer.address)
    for cut in (x.address % 2**32, ctypes.c_int(x.address).value):
        assert f"It is the low 32 bits of {x.address:#x}" in str(explain(cut, ctx))
    assert "It is what a float32 makes of the address of " in str(explain(np.float32(x.address), ctx))
    [bits] = struct.unpack("q", struct.pack("d", x.address))
    assert f"Its bits are a double that holds {x.address:#x}" in str(explain(bits, ctx))


@pytest.mark.parametrize(
    ("data", "story"),
    [
        (
            np.float32([156, 160]),
            "the two float32 values 156.0 and 160.0: data was probably copied in place of its address",
        ),
        (np.float64([2.5]), "the float64 value 2.5"),
        (np.int32([3, -4]), "the two int32 values 3 and -4"),
        (np.frombuffer(b"pointer?", np.uint8), "the text 'pointer?'"),
        (np.full(8, 0xCD, np.uint8), "this pointer was never set"),
    ],
)
def test_data_in_place_of_an_address(ctx, data, story):
    found = explain(int(data.view(np.uint64)[0]), ctx)
    assert found.kind == "unknown"
    assert story in str(found)


def test_the_famous_number():
    assert "156.0 and 160.0" in str(explain(4836866000921821184)) == str(explain(4.836866000921821184e18))


def test_errors_carry_the_explanation(cu, ctx):
    x, host = ctx.alloc(16, np.uint8), np.zeros(64, np.uint8)
    with refused(rawcuda.AddressError, "156.0 and 160.0"):
        ctx.lookup(4836866000921821184)
    with refused(rawcuda.ArgumentError, "156.0 and 160.0"):
        ctx.lookup(4836866000921821184.0)
    with refused(rawcuda.AddressError, "It is the low 32 bits of"):
        ctx.borrow(x.address % 2**32, 1, np.uint8)
    with ctx.activate():
        with refused(rawcuda.CudaError, ". dstDevice runs 48 bytes over the end of a buffer of uint8[16]"):
            cu.cuMemcpyHtoD(x.address, host.ctypes.data, 64)
        with refused(rawcuda.CudaError, ". dptr is 8 bytes into a buffer of uint8[16]"):
            cu.cuMemFree(x.address + 8)


class Hostile:
    @property
    def __cuda_array_interface__(self):
        raise RuntimeError("no")


@given(
    st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | st.sampled_from([Hostile(), True, [1], int, 10**5000])
)
def test_it_never_raises(value):
    assert str(explain(value))


def test_it_starts_no_driver_and_survives_a_fault(cu):
    printed = in_child("""
        print(rawcuda.explain(1 << 44).kind, raw.load().unchecked.cuDeviceGetCount(ctypes.c_int()))
        ctx = rawcuda.Context()
        x, module = ctx.alloc(4, np.int32), load(ctx, "mistakes")
        once(module.kernels["store"], None, 0)
        with pytest.raises(rawcuda.CudaError):
            ctx.synchronize()
        print(rawcuda.explain(x.address + 4).kind, rawcuda.explain(module).kind)
    """)
    assert printed == f"unknown {raw.CUDA_ERROR_NOT_INITIALIZED}\nbuffer other\n"


@only_gpu
def test_other_libraries_arrays(cu):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    tensor, array = torch.ones(4, device="cuda", requires_grad=True), cupy.ones(4)
    assert [explain(value).kind for value in (tensor, array, torch.ones(4), torch.ones(4).pin_memory())] == [
        "device",
        "device",
        "host",
        "pinned",
    ]
    assert explain(array[1:]).address == array.data.ptr + 8
    cu.cuCtxSetCurrent(None)
