"""bfloat16 and the smaller floats are ordinary types, in both of their spellings."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import rawcuda
from rawcuda.core.interop import dlpack
from rawcuda.core.types.dtypes import NARROW_FLOATS
from tests.core.stand_ins import ByDLPack
from tests.support import HEADER, in_child, kernel_of, once, refused

every_narrow_float = pytest.mark.parametrize("name", NARROW_FLOATS)
VALUES = [0.5, 1, 4]


def spellings(name):
    return np.dtype(getattr(ml_dtypes, name)), NARROW_FLOATS[name]


def values_of(buffer, name):
    return buffer.download().view(getattr(ml_dtypes, name)).astype(np.float64).tolist()


@every_narrow_float
def test_python_numbers_are_converted(ctx, name):
    for dtype in (name, *spellings(name)):
        buffer = ctx.upload(VALUES, dtype)
        assert values_of(buffer, name) == VALUES
        buffer.write(VALUES[::-1])
        assert values_of(buffer, name) == VALUES[::-1]
        for value in (2, 2.0, np.float32(2), ml_dtypes.bfloat16(2), getattr(ml_dtypes, name)(2)):
            buffer.fill(1)
            buffer[1:].fill(value)
            assert values_of(buffer, name) == [1, 2, 2]


@every_narrow_float
def test_the_two_spellings_are_one_type(ctx, name):
    array = np.array(VALUES, getattr(ml_dtypes, name))
    for ours, theirs in itertools.permutations(spellings(name)):
        written, copied, out = ctx.zeros(3, ours), ctx.zeros(3, ours), np.zeros(3, theirs)
        written.write(array.view(theirs))
        copied.copy_from(ctx.upload(array.view(theirs)))
        assert values_of(written, name) == values_of(copied, name) == VALUES
        assert copied.download(out).tobytes() == array.tobytes()


@every_narrow_float
def test_a_number_rounds_to_the_nearest_and_never_overflows_in_silence(ctx, name):
    limits, buffer = ml_dtypes.finfo(getattr(ml_dtypes, name)), ctx.alloc(1, name)
    largest, step = float(limits.max), float(limits.eps)
    for value, rounded in [(1 + 0.4 * step, 1), (1 + 0.6 * step, 1 + step), (largest, largest)]:
        buffer.fill(value)
        assert values_of(buffer, name) == [rounded]
    for value in (2 * largest, -2 * largest, 1e300, 10**400):
        with refused(rawcuda.ArgumentError, "overflows"):
            buffer.fill(value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("float8_e4m3fn", np.inf), ("float4_e2m1fn", np.nan), ("float8_e8m0fnu", -1), ("float8_e8m0fnu", 0)],
)
def test_a_value_that_the_type_lacks_is_refused(ctx, name, value):
    with refused(rawcuda.ArgumentError, f"takes {name}, which cannot represent"):
        ctx.alloc(1, name).fill(value)


@pytest.mark.parametrize("dtype", spellings("bfloat16"), ids=["ml_dtypes", "record"])
def test_an_array_of_another_float_is_refused_with_advice_that_works(ctx, dtype):
    buffer = ctx.alloc(1, dtype)
    for other in (np.float16, np.float32, ml_dtypes.float8_e5m2):
        with refused(rawcuda.ArgumentError, "convert it with .astype(ml_dtypes.bfloat16)"):
            buffer.write(array := np.array([1.5], other))
        with refused(rawcuda.ArgumentError, "shape and dtype must match"):
            buffer.copy_from(ctx.upload(array))
        buffer.write(array.astype(ml_dtypes.bfloat16))
        assert buffer.download().view(np.uint16) == 0x3FC0


@pytest.mark.parametrize("dtype", spellings("bfloat16"), ids=["ml_dtypes", "record"])
def test_globals(ctx, dtype):
    declared = {"as_bytes": ".b8 as_bytes[2]", "as_bits": ".u16 as_bits", "single": ".f32 single"}
    text = HEADER + "".join(f".visible .global .align 4 {line};\n" for line in declared.values())
    variables = ctx.load(text.encode()).globals
    value = np.array(1.5, ml_dtypes.bfloat16).view(dtype)[()]
    for name in ("as_bytes", "as_bits"):
        variables[name].write(value)
        assert (variables[name].read(np.uint16), variables[name].read("bfloat16")) == (0x3FC0, 1.5)
    variables["single"].write(value)
    assert variables["single"].read() == 1.5


def test_a_narrow_scalar_is_a_number_to_a_float_parameter(ctx):
    body = "ld.param.b32 %r, [x]; st.b32 [%out], %r;"
    kernel, out = kernel_of(ctx, "_Z1kPff", ".param .f32 x", body), ctx.alloc(1, np.float32)
    for name in NARROW_FLOATS:
        out.fill(0)
        once(kernel, out, getattr(ml_dtypes, name)(2))
        assert out.download() == 2


# These are the values of DLDataTypeCode in dlpack.h.
DLPACK_CODES = {
    "bfloat16": 4,
    **{f"float8_{form}": code for code, form in enumerate(["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn"], 7)},
    **{f"float8_{form}": code for code, form in enumerate(["e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"], 11)},
}


@every_narrow_float
def test_dlpack(ctx, name):
    for dtype in spellings(name):
        buffer = ctx.upload(VALUES, dtype)
        if name not in DLPACK_CODES:  # DLPack packs these types more tightly than one to a byte.
            with pytest.raises(BufferError):
                buffer.__dlpack__()
            continue
        capsule = buffer.__dlpack__(max_version=(1, 1))
        tensor, versioned = dlpack.inside(capsule)
        assert (tensor.code, tensor.bits, versioned.minor >= 1) == (DLPACK_CODES[name], 8 * dtype.itemsize, 1)
        imported = ctx.as_buffer(ByDLPack(buffer[::2]))
        assert (imported.dtype, values_of(imported, name)) == (NARROW_FLOATS[name], VALUES[::2])


def test_ml_dtypes_is_imported_only_when_a_number_is_converted():
    in_child("""
        buffer = rawcuda.Context(driver="cpu").zeros(1, [("bfloat16", "u2")])
        buffer.copy().download()
        assert "ml_dtypes" not in sys.modules
        buffer.fill(1.5)
        assert "ml_dtypes" in sys.modules
    """)
