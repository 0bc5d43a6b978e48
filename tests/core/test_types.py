"""Every element type is checked against a kernel's C++ parameters, behind a pointer and by value."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import rawcuda
from tests.support import kernel_of, once, refused

NUMPY = {np.dtype(code) for code in "?bBhHiIlLqQefdgFDG"}
ML_DTYPES = {
    np.dtype(kind) for kind in vars(ml_dtypes).values() if np.generic in getattr(kind, "__mro__", ())
}
EVERY_DTYPE = sorted(NUMPY | ML_DTYPES, key=str)

# Each C++ type has its mangled name, and the name of the dtype that has the same values.
BUILT_IN = {
    **{"b": "bool", "a": "int8", "h": "uint8", "s": "int16", "t": "uint16", "i": "int32", "j": "uint32"},
    **{"x": "int64", "y": "uint64", "f": "float32", "d": "float64", "6__half": "float16"},
}
WRAPPERS = {
    "13__nv_bfloat16": "bfloat16",
    "13__nv_fp8_e4m3": "float8_e4m3fn",
    "13__nv_fp8_e5m2": "float8_e5m2",
    "13__nv_fp8_e8m0": "float8_e8m0fnu",
    "13__nv_fp6_e2m3": "float6_e2m3fn",
    "13__nv_fp6_e3m2": "float6_e3m2fn",
    "13__nv_fp4_e2m1": "float4_e2m1fn",
    "N3c104HalfE": "float16",
    "N3c108BFloat16E": "bfloat16",
    "N3c1015Float8_e4m3fnuzE": "float8_e4m3fnuz",
    "N3c1015Float8_e5m2fnuzE": "float8_e5m2fnuz",
    "N4cuda3std3__47complexIfEE": "complex64",
    "N6thrust7complexIdEE": "complex128",
}
CXX_TYPES = BUILT_IN | WRAPPERS


def echo_kernel(ctx, symbol, nbytes):
    """A kernel that stores the bytes of its second parameter."""
    body = "".join(f"ld.param.u8 %h, [x+{i}]; st.u8 [%out+{i}], %h;" for i in range(nbytes))
    return kernel_of(ctx, symbol, f".param .align {nbytes} .b8 x[{nbytes}]", body)


def is_accepted(kernel, *arguments):
    try:
        once(kernel, *arguments)
    except rawcuda.ArgumentError:
        return False
    return True


def one_of(dtype):
    """Return the scalar 1, or -1 for the one type that lacks it."""
    return np.array(-1 if dtype.name == "int1" else 1, np.float32).astype(dtype)[()]


@pytest.mark.parametrize(("mangled", "name"), CXX_TYPES.items())
def test_a_pointer_takes_only_its_own_type(ctx, mangled, name):
    kernel, own = kernel_of(ctx, f"_Z1kPK{mangled}"), np.dtype(name)
    memory = ctx.alloc(32, np.uint8)
    accepted = {dtype for dtype in EVERY_DTYPE if is_accepted(kernel, memory.view(dtype))}
    expected = {own}
    if mangled in WRAPPERS:
        # Integers of a wrapper's size, or bytes, mean its bits. A complex number is also a pair of reals.
        sizes = {1, own.itemsize, one_of(own).real.itemsize}
        expected |= {dtype for dtype in NUMPY if dtype.kind in "iu" and dtype.itemsize in sizes}
        expected |= {one_of(own).real.dtype}
    assert accepted == expected


@pytest.mark.parametrize(("mangled", "name"), CXX_TYPES.items())
def test_a_scalar_of_any_type_keeps_its_value_or_is_refused(ctx, mangled, name):
    own = np.dtype(name)
    kernel, out = echo_kernel(ctx, f"_Z1kPv{mangled}", own.itemsize), ctx.alloc(1, own)
    accepted = set()
    for dtype, is_array in itertools.product(EVERY_DTYPE, (False, True)):
        if mangled in WRAPPERS and dtype.kind in "iu" and dtype.itemsize == own.itemsize:
            continue  # These mean the bits, which the next test covers.
        if is_accepted(kernel, out, np.array(one_of(dtype)) if is_array else one_of(dtype)):
            accepted.add(dtype)
            assert complex(out.download()[0]) == complex(one_of(dtype)), dtype
    assert own in accepted


def test_bfloat16_by_value(ctx):
    kernel, out = echo_kernel(ctx, "_Z1kPv13__nv_bfloat16", 2), ctx.alloc((), np.uint16)
    record = np.array((0x3FC0,), [("bfloat16", "u2")])
    for value in (1.5, np.float16(1.5), np.float64(1.5), ml_dtypes.bfloat16(1.5), np.uint16(0x3FC0), record):
        out.fill(0)
        once(kernel, out, value)
        assert out.download() == 0x3FC0
    with refused(rawcuda.ArgumentError, "takes bfloat16, which 1e+39 overflows"):
        once(kernel, out, 1e39)


def test_a_pointer_to_a_vector_of_narrow_floats(ctx):
    pairs, memory = kernel_of(ctx, "_Z1kP14__nv_bfloat162"), ctx.alloc(4, np.uint8)
    assert is_accepted(pairs, memory.view("bfloat16"))
    assert not any(is_accepted(pairs, memory.view(other)) for other in ("f2", "f4", "float8_e5m2"))


@pytest.mark.parametrize(("mangled", "lowest"), [("n", -(2**127)), ("o", 0)])
def test_a_128_bit_integer(ctx, mangled, lowest):
    kernel, out = echo_kernel(ctx, f"_Z1kP{mangled}{mangled}", 16), ctx.alloc(4, np.uint64)
    for value in (lowest, lowest + 2**128 - 1, 5):
        once(kernel, out, value)
        assert int.from_bytes(out[:2].download().tobytes(), "little", signed=bool(lowest)) == value
    for arguments, message in [
        ((out, lowest - 1), "takes"),
        ((out, lowest + 2**128), "takes"),
        ((out, 1.5), "takes an integer"),
        ((out.view(np.float64), 1), "takes integers"),
        ((out[1:], 1), "needs 16-byte alignment"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            once(kernel, *arguments)


# Each kernel takes a float*, then an int*, and then an object of 4 bytes.
HARD_SIGNATURES = {
    "a pack": "_Z1kIJPi4PairEEvPfDpT_",
    "a pack for all": "_Z1kIJPfPi4PairEEvDpT_",
    "an empty pack": "_Z1kIJEEvPfPi4PairDpT_",
    "a lambda": "_Z1kIZ4mainEUliE_EvPfPiT_",
    "a lambda with several parameters": "_Z1kIZ3runPKciEUlifE0_EvPfPiT_",
    "a local class": "_Z1kIZ4mainE5LocalEvPfPiT_",
    "an anonymous namespace": "_Z1kPfPiN12_GLOBAL__N_14PairE",
    "a template with several arguments": "_Z1kPfPi4PairIsLi2EE",
    "a type of another size than ours": "_Z1kPfPil",
}


@pytest.mark.parametrize("symbol", HARD_SIGNATURES.values(), ids=HARD_SIGNATURES)
def test_a_parameter_that_is_hard_to_read_leaves_the_others_checked(ctx, symbol):
    kernel = kernel_of(ctx, symbol, ".param .u64 p, .param .align 4 .b8 x[4]")
    floats, ints, last = ctx.alloc(1, np.float32), ctx.alloc(1, np.int32), np.int32(0)
    once(kernel, floats, ints, last)
    with refused(rawcuda.ArgumentError, "argument 1 (float*) takes float32 data"):
        once(kernel, ints, ints, last)
    with refused(rawcuda.ArgumentError, "argument 2 (int*) takes int32 data"):
        once(kernel, floats, floats, last)
    with refused(rawcuda.ArgumentError, "takes 4 bytes"):
        once(kernel, floats, ints, np.int64(0))
