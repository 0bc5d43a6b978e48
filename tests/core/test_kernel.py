import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawcuda
from rawcuda import raw
from tests.support import HEADER, load, once, refused

PARTICLE = np.dtype([("mass", "f8"), ("id", "i4"), ("tag", "i1")], align=True)
INTEGERS = {
    "signed char": np.int8,
    "unsigned char": np.uint8,
    "short": np.int16,
    "unsigned short": np.uint16,
    "int": np.int32,
    "unsigned int": np.uint32,
    "long long": np.int64,
    "unsigned long long": np.uint64,
}


class Particle(ctypes.Structure):
    _fields_ = [("mass", ctypes.c_double), ("id", ctypes.c_int), ("tag", ctypes.c_byte)]


@pytest.fixture
def kernels(ctx):
    return load(ctx, "arguments").kernels


@pytest.fixture
def echo(ctx, kernels):
    def echo(cxx, value, dtype, shape=()):
        with ctx.alloc(shape, dtype) as out:
            once(kernels[f"echo<{cxx}>"], out, value)
            return out.download().tolist()

    return echo


@pytest.mark.parametrize("cxx", INTEGERS)
def test_an_integer_takes_exactly_its_range(echo, cxx):
    dtype = INTEGERS[cxx]
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for value in (low, high, dtype(low), dtype(high), np.int64(5), True):
        assert echo(cxx, value, dtype) == value
    for value in (low - 1, high + 1):
        with refused(rawcuda.ArgumentError, f"argument 2 ({cxx}) takes {low} to {high}, got {value}"):
            echo(cxx, value, dtype)


@pytest.mark.parametrize(
    ("cxx", "value", "dtype", "shape", "expected"),
    [
        ("bool", True, bool, (), True),
        ("bool", np.False_, bool, (), False),
        ("int", ctypes.c_int(-4), "i4", (), -4),
        ("int", np.array(4), "i4", (), 4),
        ("Mode", 1, "i4", (), 1),
        ("float", 0.1, "f4", (), float(np.float32(0.1))),
        ("float", 3, "f4", (), 3),
        ("float", 3.4028235e38, "f4", (), float(np.finfo("f4").max)),
        ("float", np.float16(2), "f4", (), 2),
        ("float", np.float64("-inf"), "f4", (), -np.inf),
        ("double", np.float32(0.5), "f8", (), 0.5),
        ("__half", 1.5, "f2", (), 1.5),
        ("float2", np.complex64(1 + 2j), "c8", (), 1 + 2j),
        ("float3", (1, 2, 3), "f4", 3, [1, 2, 3]),
        ("float4", np.float32([1, 2, 3, 4]), "f4", 4, [1, 2, 3, 4]),
        ("Particle", Particle(1.5, 2, 3), PARTICLE, (), (1.5, 2, 3)),
        ("Particle", np.array([(1.5, 2, 3)], PARTICLE)[0], PARTICLE, (), (1.5, 2, 3)),
        ("Particle", np.array((1.5, 2, 3), PARTICLE.newbyteorder(">")), PARTICLE, (), (1.5, 2, 3)),
        ("Particle", bytes(16), PARTICLE, (), (0, 0, 0)),
    ],
)
def test_values_convert_by_the_cxx_type(echo, cxx, value, dtype, shape, expected):
    assert echo(cxx, value, dtype, shape) == expected


@pytest.mark.parametrize(
    ("cxx", "value", "dtype", "message"),
    [
        ("int", 1.0, "i4", "echo<int>(int*, int): argument 2 (int) takes an integer, got the float 1.0"),
        ("int", np.float32(1), "i4", "takes an integer, got the float32 1.0"),
        ("int", np.array([1]), "i4", "takes an integer, got a host array (int64[1])"),
        ("int", None, "i4", "takes an integer, got None"),
        pytest.param("int", 10**5000, "i4", "got an integer of 16610 bits", id="huge"),
        ("bool", 2, bool, "takes 0 to 1, got 2"),
        ("float", 1e39, "f4", "takes float32, which 1e+39 overflows"),
        ("float", np.complex64(1), "f4", "takes float32, got a complex64"),
        ("float", np.float64(-1e39), "f4", "which -1e+39 overflows"),
        ("float", 10**39, "f4", "overflows"),
        ("float", "1", "f4", "takes float32, got a str"),
        ("double", 10**400, "f8", "overflows"),
        ("__half", 70000, "f2", "takes float16, which 70000 overflows"),
        ("float4", (1, 2, 3), "f4", "takes 16 bytes, got a tuple of 12"),
        ("float4", np.zeros(2), "f4", "takes float32, got an array of float64"),
        ("Particle", (1.5, 2, 3), PARTICLE, "(Particle) cannot tell which C type a tuple stands for"),
        ("Particle", np.zeros((), "f8,i4,i1"), PARTICLE, "takes 16 bytes, got a host array"),
    ],
)
def test_values_that_do_not_convert(echo, cxx, value, dtype, message):
    with refused(rawcuda.ArgumentError, message):
        echo(cxx, value, dtype, 4)


def either_sign(bits):
    return st.integers(-(2 ** (bits - 1)), 2**bits - 1)


@given(
    st.tuples(*map(either_sign, (8, 16, 32, 64))),
    st.floats(width=32, allow_nan=False),
    st.floats(allow_nan=False),
)
def test_ptx_types_take_either_sign(ctx, kernels, integers, single, double):
    with ctx.alloc(6, np.int64) as out:
        once(kernels["plain"], out, *integers, single, double)
        result = out.download()
    assert all(
        (int(got) - sent) % 2**bits == 0
        for got, sent, bits in zip(result, integers, (8, 16, 32, 64), strict=False)
    )
    assert result[4:].view(float).tolist() == [single, double]


def test_a_kernel_with_only_ptx_types(ctx, kernels):
    plain, out = kernels["plain"], ctx.alloc(6, np.int64)
    assert plain.signature == "plain(u64, u8, u16, u32, u64, f32, f64)"
    for arguments, message in [
        ((out, 0, 0, 2**32, 0, 0, 0), "argument 4 (u32) takes -2147483648 to 4294967295, got 4294967296"),
        ((out, 0, 0, out, 0, 0, 0), "argument 4 (u32) is no pointer, but got a buffer (int64[6])"),
        (
            (np.zeros(6), 0, 0, 0, 0, 0, 0),
            "(u64) takes an integer or a Buffer, got a host array (float64[6]); ctx.up",
        ),
        (
            (float(out.address), 0, 0, 0, 0, 0, 0),
            "ctx.lookup(number) gives the buffer at an address kept in a double",
        ),
        ((out,), "plain(u64, u8, u16, u32, u64, f32, f64) takes 7 arguments, got 1"),
        ((0,) * 8, "takes 7 arguments, got 8"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            once(plain, *arguments)
    once(kernels["plain_struct"], particle := ctx.alloc((), PARTICLE), Particle(1, 2, 3))
    assert particle.download().tolist() == (1, 2, 3)


def test_no_parameters(ctx, kernels):
    kernels["nothing"].prepare(grid=1, block=1)()
    with refused(rawcuda.ArgumentError, "nothing() takes 0 arguments, got 1"):
        once(kernels["nothing"], 1)


def test_what_passes_for_a_pointer(ctx, kernels):
    out, matrix = ctx.alloc(2, np.uint64), ctx.alloc((4, 5), np.float32, pitched=True)
    fortran = ctx.alloc((4, 5), np.int8, order="F")
    buffers = [
        (buffer, buffer.address) for buffer in (matrix, matrix[1:3], matrix[2], fortran, fortran[:, 1:])
    ]
    for pointer, address in [
        *buffers,
        (None, 0),
        (2**63, 2**63),
        (ctypes.c_void_p(16), 16),
        (np.uint64(8), 8),
    ]:
        once(kernels["address_of"], out, pointer, 7)
        assert out.download().tolist() == [address, 7]


def test_buffers_that_would_mislead_the_kernel(ctx, kernels):
    ints, out = ctx.upload(np.arange(8, dtype=np.int32)), ctx.alloc(2, np.uint64)
    floats = ints.view(np.float32)
    for name, arguments, message in [
        (
            "echo<float>",
            (ctx.alloc(2, np.float64), 1),
            "echo<float>(float*, float): argument 1 (float*) takes float32 data, got a buffer (float64[2]); "
            "if its bytes are meant, pass buffer.view(np.float32)",
        ),
        ("echo<unsigned int>", (ints, 1), "takes uint32 data, got a buffer (int32[8])"),
        (
            "first_of_rows",
            (ints, ints),
            "(int**) takes a table of addresses (uint64), got a buffer (int32[8])",
        ),
        ("address_of", (out, None, ints), "argument 3 (unsigned long) is no pointer, but got a buffer"),
        ("echo<int>", (ints[::2], 1), "got a view (int32[4]) with gaps or a reversed axis"),
        ("echo<int>", (ints[::-1], 1), "with gaps or a reversed axis"),
        (
            "echo<int>",
            (np.zeros(1, np.int32), 1),
            "got a host array (int32[1]); ctx.upload() puts it on the device",
        ),
        (
            "echo<int>",
            (ctypes.pointer(ctypes.c_int()), 1),
            "takes a Buffer, an address or None, got a LP_c_int",
        ),
        ("echo<float4>", (floats[1:], (0,) * 4), "needs 16-byte alignment, got a view (float32[7])"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            once(kernels[name], *arguments)
    assert ints.download().tolist() == list(range(8))


def test_a_view_of_another_dtype_overrides(ctx, kernels):
    bits = ctx.alloc(1, np.uint32)
    once(kernels["echo<float>"], bits.view(np.float32), 1)
    assert bits.download() == 0x3F800000


def test_a_table_of_addresses(ctx, kernels):
    rows, out = [ctx.upload(np.int32([value])) for value in (4, 5)], ctx.alloc(2, np.int32)
    once(kernels["first_of_rows"], out, ctx.upload([row.address for row in rows], np.uint64), block=2)
    assert out.download().tolist() == [4, 5]


def test_having_accepted_a_buffer_does_not_excuse_the_next(ctx, other_ctx, kernels):
    store = kernels["store"].prepare(grid=1, block=1)
    good, closed, detached = (ctx.alloc(4, np.int32) for _ in range(3))
    view = good[:]
    for buffer in (good, closed, detached, view):
        store(buffer, 0, 1)
    closed.close(), view.close(), ctx.lookup(detached.detach()).close()
    for buffer, kind, message in [
        (
            closed,
            rawcuda.ClosedError,
            "store(int*, int, int): argument 1 (int*) is unusable: a buffer (int32[4]) was",
        ),
        (view, rawcuda.ClosedError, "a view (int32[4]) was closed"),
        (detached, rawcuda.ClosedError, "was detached"),
        (good[::2], rawcuda.ArgumentError, "with gaps"),
        (good.view(np.float32), rawcuda.ArgumentError, "takes int32 data"),
        (other_ctx.alloc(4, np.int32), rawcuda.ArgumentError, "of another context"),
    ]:
        with refused(kind, message):
            store(buffer, 0, 1)


def test_a_prepared_launch_notices_its_module_or_stream_closing(ctx):
    module, stream = load(ctx, "arguments"), ctx.create_stream()
    nothing = module.kernels["nothing"].prepare(grid=1, block=1, stream=stream)
    for owner, message in [(stream, "a stream was closed"), (module, "module arguments.ptx was closed")]:
        owner.close()
        with refused(rawcuda.ClosedError, message):
            nothing()


def test_stated_types(ctx, kernels):
    plain, out = kernels["plain"], ctx.alloc(6, np.int64)
    typed = plain.typed("long long* out, char, short, unsigned c, size_t d, float, double")
    once(typed, out, -1, 2, 3, 4, 0, 0)
    assert out.download()[1:4].tolist() == [2, 3, 4]
    with refused(rawcuda.ArgumentError, "argument 4 (unsigned c) takes 0 to 4294967295, got -1"):
        once(typed, out, 0, 0, -1, 0, 0, 0)
    with refused(rawcuda.ArgumentError, "argument 5 (size_t d) is no pointer"):
        once(typed, out, 0, 0, 0, out, 0, 0)
    for types, message in [
        ("int*", "the stated types do not fit plain: it has 7 parameters, not 1"),
        ("int*, char, short, size_t, size_t, float, double", "parameter 4 has 4 bytes, but size_t has 8"),
        ("int*, char, short, float, size_t, float, double", "parameter 4 is .u32, which float is not"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            plain.typed(types)


def test_ptr_and_untyped_parameters(ctx):
    text = HEADER + ".entry k(.param .u64 .ptr .global .align 16 p, .param .b32 bits) .reqntid 32 { ret; }"
    kernel, buffer = ctx.load(text.encode()).kernels["k"], ctx.alloc(8, np.float32)
    once(kernel, buffer, np.float32(1), block=32)
    for arguments, block, message in [
        ((buffer[1:], np.float32(1)), 32, "k(ptr, b32): argument 1 (ptr) needs 16-byte alignment"),
        ((buffer, 1), 32, "cannot tell which C type the int 1 stands for"),
        ((buffer, np.float32(1)), 64, "it was compiled for block=(32, 1, 1), got (64, 1, 1)"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            once(kernel, *arguments, block=block)


@pytest.mark.parametrize(
    ("grid", "block", "expected"),
    [
        (2, 3, [2, 1, 1, 3, 1, 1]),
        ((2, 3), [4, 5, 6], [2, 3, 1, 4, 5, 6]),
        (np.int64(2), np.array([1, 2]), [2, 1, 1, 1, 2, 1]),
    ],
)
def test_dimensions(ctx, kernels, grid, block, expected):
    kernels["dimensions"].launch(out := ctx.alloc(7, np.uint32), grid=grid, block=block, shared_bytes=128)
    assert out.download().tolist() == [*expected, 128]


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": 0}, "cannot launch narrow(int*): grid.x takes 1 to 2147483647, got 0"),
        ({"grid": (1, 70000)}, "grid.y takes 1 to 65535, got 70000"),
        ({"block": 2048}, "block.x takes 1 to 1024, got 2048"),
        ({"block": 128}, "a block of it holds at most 64 threads, got 128; each thread takes"),
        ({"shared_bytes": 1 << 20}, ", got 1,048,576"),
        (
            {"grid": 1000 / 256},
            "one to three positive integers, and shared_bytes a count of bytes; got grid=3.9",
        ),
        ({"grid": -1}, "one to three positive integers"),
        ({"block": (1, 1, 1, 1)}, "one to three positive integers"),
        ({"block": ()}, "one to three positive integers"),
    ],
)
def test_bad_dimensions(kernels, prepared, options, message):
    options = {"grid": 1, "block": 1} | options
    with refused(rawcuda.ArgumentError, message):
        _ = kernels["narrow"].prepare(**options) if prepared else kernels["narrow"].launch(None, **options)


def test_a_launch_that_lacks_resources_says_what_it_asked_for(spy):
    with rawcuda.Context(driver=spy) as ctx:
        greedy = load(ctx, "timing").kernels["greedy"]
        spy.fail_once("cuLaunchKernelEx", raw.CUDA_ERROR_OUT_OF_MEMORY)
        with refused(
            MemoryError, f"registers and {greedy.attributes['local_size_bytes']:,} bytes of local memory"
        ):
            once(greedy, None, 0)
        assert greedy.attributes["local_size_bytes"] >= 480_000


def test_a_launch_is_tried_again_with_its_context_current(spy):
    with rawcuda.Context(driver=spy) as ctx:
        store, out = load(ctx, "timing").kernels["store"].prepare(grid=1, block=1), ctx.alloc(1, np.int32)
        spy.fail_once("cuLaunchKernelEx", raw.CUDA_ERROR_INVALID_CONTEXT)
        spy.calls.clear()
        store(out, 5)
        store(out, 6)
        assert [call for call in spy.calls if call != "cuCtxGetId"] == [
            "cuLaunchKernelEx",
            "cuCtxPushCurrent",
            "cuLaunchKernelEx",
            "cuCtxPopCurrent",
            "cuLaunchKernelEx",
        ]
        assert out.download() == 6


def test_many_threads_share_one_prepared_launch(ctx, kernels):
    out, store = ctx.upload(np.zeros(4000, np.int32)), kernels["store"].prepare(grid=1, block=1)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda start: [store(out, i, i + 1) for i in range(start, 4000, 16)], range(16)))
    assert out.download().tolist() == list(range(1, 4001))


def test_a_launch_inside_a_launch_has_its_own_arguments(spy):
    with rawcuda.Context(driver=spy) as ctx:
        out, store = ctx.alloc(2, np.int32), load(ctx, "arguments").kernels["store"].prepare(grid=1, block=1)
        spy.hooks["cuLaunchKernelEx"] = lambda: spy.hooks.clear() or store(out, 1, 20)
        store(out, 0, 10)
        assert out.download().tolist() == [10, 20]
