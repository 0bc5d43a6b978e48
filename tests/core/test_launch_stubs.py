"""The C stubs, the Python stubs and the general path must treat every launch alike."""

import ctypes
import gc
import sys
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawcuda
from rawcuda.core.launch.accelerator import describe_launch_path
from tests.support import HEADER, load, refused

needs_accelerator = pytest.mark.skipif(
    describe_launch_path() != "the C accelerator", reason=f"launches go through {describe_launch_path()}"
)

# This maps each C++ type to its PTX type, and the bytes that it has.
TYPES = {
    "bool": ("u8", 1),
    "signed char": ("u8", 1),
    "unsigned short": ("u16", 2),
    "int": ("u32", 4),
    "unsigned": ("u32", 4),
    "long long": ("u64", 8),
    "size_t": ("u64", 8),
    "float": ("f32", 4),
    "double": ("f64", 8),
    "float*": ("u64", 8),
    "const int*": ("u64", 8),
    "void*": ("u64", 8),
    "float4*": ("u64", 8),
}
EDGES = [
    sign * 2**bits + step
    for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)
    for sign in (1, -1)
    for step in (-1, 0)
]
NUMBERS = st.one_of(
    st.integers(0, 1),
    st.sampled_from(EDGES),
    st.floats(),
    st.sampled_from([3.4028235e38, 3.4028236e38, -3.5e38, 1e-50, 2**200, 2**2000, True, None, "1", 1j]),
    st.sampled_from([np.int8(-1), np.uint64(2**63), np.float16(1.5), np.float32("inf"), np.True_]),
    st.sampled_from([ctypes.c_int(5), ctypes.c_void_p(8), ml_dtypes.bfloat16(1.5), np.zeros(1, np.int32)]),
)


def recorder(ctx, types, is_typed):
    """Return a kernel that stores each of its arguments in a global, and that global."""
    declared = ", ".join(f".param .{TYPES[name][0]} a{i}" for i, name in enumerate(types))
    body = "".join(
        f"{{ .reg .b64 v; ld.param.u{8 * TYPES[name][1]} v, [a{i}]; st.global.u64 [seen+{8 * i}], v; }}\n"
        for i, name in enumerate(types)
    )
    text = f"{HEADER}.global .align 8 .u64 seen[{len(types) + 1}];\n.entry k({declared}) {{\n{body}ret; }}"
    module = ctx.load(text.encode())
    return module, module.kernels["k"].typed(", ".join(types)) if is_typed else module.kernels["k"]


def outcome(module, launch, arguments):
    """Return what the kernel got, or else the error."""
    module.globals["seen"].write(np.full_like(module.globals["seen"].read(), 77))
    try:
        launch(*arguments)
    except rawcuda.Error as error:
        return type(error), str(error), module.globals["seen"].read().tolist()
    return module.globals["seen"].read().tolist()


@pytest.fixture
def buffers(ctx):
    floats, closed = ctx.alloc((4, 8), np.float32), ctx.alloc(4, np.float32)
    closed.close()
    return [floats, floats[0, 1:], floats[:, ::2], floats.T, floats[:0], floats.view(np.int32), closed]


@needs_accelerator
@given(data=st.data(), types=st.lists(st.sampled_from(list(TYPES)), max_size=4), strided=st.booleans())
def test_all_paths_agree(ctx, buffers, monkeypatch, data, types, strided):
    options, is_typed, paths = {"grid": 1, "block": 1, "strided": strided}, data.draw(st.booleans()), []
    for setting in ("1", "0"):
        monkeypatch.setenv("RAWCUDA_ACCELERATOR", setting)
        module, kernel = recorder(ctx, types, is_typed)
        paths += [(module, kernel.prepare(**options)), (module, lambda *a, k=kernel: k.launch(*a, **options))]
    assert [type(launch).__name__ for _, launch in paths[::2]] == ["builtin_function_or_method", "function"]
    module, kernel = recorder(ctx, types, is_typed)
    general = module, partial(kernel._launcher.launch, **options)

    # A stub learns from the launches before it, so each gets several. Most arguments are valid, or the first
    # bad one would hide the rest.
    values = st.one_of(st.just(1), st.just(1), NUMBERS, st.sampled_from(buffers))
    exact = st.tuples(*[values] * len(types))
    for arguments in data.draw(st.lists(exact, min_size=3, max_size=6)) * 2 + [(1,) * (len(types) + 1), ()]:
        expected = outcome(*general, arguments)
        assert [outcome(*path, arguments) for path in paths] == [expected] * len(paths)


@pytest.fixture(params=[pytest.param("1", marks=needs_accelerator), "0"], ids=["C", "Python"])
def kernels(request, ctx, monkeypatch):
    monkeypatch.setenv("RAWCUDA_ACCELERATOR", request.param)
    return load(ctx, "arguments").kernels


def test_a_one_shot_launch_notices_each_change_of_options(ctx, kernels):
    out, grid = ctx.alloc(7, np.uint32), [2, 1]
    for options, expected in [
        ({"grid": 1, "block": 2}, [1, 1, 1, 2, 1, 1, 0]),
        ({"block": 1, "grid": 2}, [2, 1, 1, 1, 1, 1, 0]),
        ({"grid": 2, "block": 1, "shared_bytes": 8}, [2, 1, 1, 1, 1, 1, 8]),
        ({"elements": 5, "block": 2}, [3, 1, 1, 2, 1, 1, 0]),
        ({"grid": 2, "block": 1, "cooperative": True}, [2, 1, 1, 1, 1, 1, 0]),
    ]:
        for _ in range(3):
            out.fill(9)
            kernels["dimensions"].launch(out, **options)
            assert out.download().tolist() == expected
    for grid[1] in (1, 2, 3):
        kernels["dimensions"].launch(out, grid=grid, block=1)
        assert out.download()[1] == grid[1]


def test_a_prepared_launch_takes_no_keywords(kernels):
    with pytest.raises(TypeError):
        kernels["nothing"].prepare(grid=1, block=1)(grid=2)


def test_launches_leave_reference_counts_alone(ctx, kernels):
    out, stream, big, kernel = ctx.alloc(2, np.uint64), ctx.create_stream(), 2**40, kernels["address_of"]
    prepared, grid, converted = kernel.prepare(grid=1, block=1), (1, 1), ctypes.c_size_t(5)

    def counts():
        prepared(out, out, big)
        prepared(out, None, converted)
        kernel.launch(out, big, big, grid=grid, block=1, stream=stream)
        kernel.launch(out, big, big, grid=1, block=1, stream="current")
        with refused(rawcuda.ArgumentError, "takes an integer"):
            prepared(out, out, grid)
        ctx.synchronize()
        gc.collect()
        watched = out, stream, big, grid, converted, out._resource.lease, kernel._module.lease
        return [sys.getrefcount(value) for value in watched]

    settled = [counts() for _ in range(3)][-1]
    assert [counts() for _ in range(10)] == [settled] * 10


def test_a_kernel_with_more_arguments_than_the_accelerator_holds(ctx):
    module, kernel = recorder(ctx, ["int"] * 300, is_typed=False)
    assert outcome(module, kernel.prepare(grid=1, block=1), range(300)) == [*range(300), 77]


def test_ctrl_c_in_a_conversion_is_not_lost(ctx, kernels):
    class Interrupting(np.float32):
        def __dlpack_device__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kernels["store"].prepare(grid=1, block=1)(Interrupting(1), 0, 0)
