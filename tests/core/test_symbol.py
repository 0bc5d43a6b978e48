import ctypes

import numpy as np
import pytest

import rawcuda
from tests.support import HEADER, is_allocated, load, once, refused

SETTINGS = np.dtype([("samples", "u8"), ("count", "i4"), ("gain", "f4"), ("flags", "u8")])


@pytest.fixture
def module(ctx):
    return load(ctx, "symbols")


@pytest.fixture
def pointed(ctx, module):
    """Point a global at a buffer that nothing else holds, and give the address."""

    def point(name, value=0, **options):
        buffer = ctx.upload(np.full(4, value, np.float32))
        module.globals[name].point_to(buffer, **options)
        return buffer.address

    return point


def test_kernels_see_what_is_written_to_each_kind_of_global(ctx, module):
    values = {"counter": -3, "ratio": 0.25, "shared_with_host": 6, "hidden": np.int64(9), "sim::coeff": 2}
    for name, value in values.items():
        module.globals[name].write(value)
    module.globals["weights"].write(np.float32([5, 6, 7, 8]))
    once(module.kernels["report"], out := ctx.alloc(8, np.float32))
    assert out.download().tolist() == [-3, 0.25, 7, 6, 9, 2, 13, 0]


def test_reading(module):
    counter, weights = module.globals["counter"], module.globals["weights"]
    counter.write(-1)
    assert repr(counter.read()) == repr(np.uint32(2**32 - 1))  # PTX has lost the sign
    assert repr(counter.read(np.int32)) == repr(np.int32(-1))
    assert (weights.nbytes, weights.read().dtype, weights.read().shape) == (16, np.uint8, (16,))
    assert weights.read(np.float32).tolist() == [1, 2, 3, 4]
    assert weights.read(np.float32, (2, 2)).tolist() == [[1, 2], [3, 4]]
    assert weights.read(np.float32, offset=8) == 3
    assert weights.read(np.float32, 2, offset=4).tolist() == [2, 3]
    assert module.globals["preset"].read(SETTINGS).tolist() == (0, 2, 0.5, counter.address)
    assert repr(counter) == f"<Global counter: u32 at {counter.address:#x}>"


def test_structs_and_their_parts(module):
    class Settings(ctypes.Structure):
        _fields_ = [
            ("samples", ctypes.c_void_p),
            ("count", ctypes.c_int),
            ("gain", ctypes.c_float),
            ("flags", ctypes.c_void_p),
        ]

    for name in ("settings", "preset"):
        variable = module.globals[name]
        variable.write(Settings(None, 1, 2.0, None))
        variable.write(np.float32(4), offset=12)
        assert variable.read(SETTINGS).tolist() == (0, 1, 4, 0)
        variable.write(np.array((0, 5, 6, 0), SETTINGS.newbyteorder(">")))
        assert variable.read(np.int32, offset=8) == 5


def test_an_array_that_ptx_types_takes_lists(ctx):
    grid = ctx.load(f"{HEADER}.visible .global .f32 grid[2][2];".encode()).globals["grid"]
    grid.write([[1, 2], [3, 4]])
    grid.write(9, offset=4)
    assert grid.read().tolist() == [[1, 9], [3, 4]]
    with refused(rawcuda.ArgumentError, "global 'grid' (f32[2][2]) takes float32, got an array of int32"):
        grid.write(np.zeros(4, np.int32))


@pytest.mark.parametrize(
    ("name", "value", "options", "message"),
    [
        ("counter", 1.0, {}, "global 'counter' (u32) takes an integer, got the float 1.0"),
        ("counter", np.float32(1), {}, "takes an integer, got the float32 1.0"),
        ("counter", ctypes.c_float(1), {}, "takes an integer, got the float 1.0"),
        ("counter", 2**32, {}, "takes -2147483648 to 4294967295, got 4294967296"),
        ("sim::coeff", 1e300, {}, "takes float32, which 1e+300 overflows"),
        (
            "weights",
            [1, 2, 3, 4],
            {},
            "global 'weights' (16 bytes) cannot tell which C type a list stands for",
        ),
        (
            "weights",
            np.zeros(4),
            {},
            "global 'weights' has 16 bytes, but a host array (float64[4]) takes 32 bytes",
        ),
        ("weights", np.float32(1), {}, "takes 4 bytes; give an offset to reach a part of it"),
        ("weights", np.float32(1), {"offset": 13}, "takes 4 bytes from offset 13"),
        ("weights", np.float32(1), {"offset": -4}, "from offset -4"),
        ("weights", np.float32(1), {"offset": 4.0}, "an offset is a whole number of bytes"),
        ("current", np.zeros(9, np.float32), {}, "if it is a pointer, upload that and use point_to"),
    ],
)
def test_a_refused_write_changes_nothing(module, name, value, options, message):
    variable = module.globals[name]
    before = variable.read().tobytes()
    with refused(rawcuda.ArgumentError, message):
        variable.write(value, **options)
    assert variable.read().tobytes() == before


def test_a_read_must_fit(module):
    with refused(
        rawcuda.ArgumentError, "global 'ratio' has 8 bytes, but reading complex128[] takes 16 bytes"
    ):
        module.globals["ratio"].read(np.complex128)
    with refused(IndexError, "from offset 8"):
        module.globals["ratio"].read(offset=8)


def test_writes_are_ordered_with_launches(ctx, module):
    stream = ctx.create_stream(non_blocking=True)
    bump = module.kernels["bump"].prepare(grid=1, block=1, stream=stream)
    for start in range(0, 500, 100):
        for _ in range(20):
            bump()
        module.globals["counter"].write(start)
        bump()
        assert module.globals["counter"].read() == start + 1


def test_a_global_is_a_buffer_to_lookup(ctx, module):
    with ctx.lookup(module.globals["weights"].address) as view:
        assert view.view(np.float32)[1:3].download().tolist() == [2, 3]
    assert module.globals["weights"].read(np.float32)[0] == 1


def test_a_pointer_keeps_its_target_until_it_points_elsewhere(ctx, module, pointed):
    current, address = module.globals["current"], pointed("current", 1)
    ctx.synchronize()
    once(module.kernels["add_to_current"], 2)
    assert current.read() == address
    assert current.target().download().tolist() == [3, 1, 1, 1]
    current.point_to(None)
    assert current.target() is None
    assert not is_allocated(address)


@pytest.mark.parametrize(
    "letting_go", [lambda module: module.globals["current"].write(0), lambda m: m.close()]
)
def test_other_ways_to_let_a_target_go(module, pointed, letting_go):
    address = pointed("current")
    letting_go(module)
    assert not is_allocated(address)


def test_the_way_back_gives_the_view_that_was_stored(ctx, module):
    current, buffer = module.globals["current"], ctx.upload(np.zeros(4, np.float32))
    current.point_to(view := buffer[1:])
    assert current.target() is view
    once(module.kernels["advance"], 1)
    assert current.target().address == buffer.address
    current.point_to(1 << 20)
    with refused(rawcuda.AddressError, "0x100000 is in no live buffer"):
        current.target()


def test_a_bare_address_into_a_buffer_keeps_it_too(ctx, module):
    buffer = ctx.upload(np.float32([1, 2]))
    module.globals["current"].point_to(buffer.address + 4)
    del buffer
    ctx.synchronize()
    assert module.globals["current"].target().download().tolist() == [1, 2]


def test_pointers_in_structs_and_arrays(ctx, module, pointed):
    settings = module.globals["settings"]
    addresses = [pointed("settings", 2, offset=0), *(pointed("table", i, offset=8 * i) for i in range(3))]
    settings.write(np.array((1, 4), "i4,f4"), offset=8)
    once(module.kernels["apply_settings"])
    assert settings.target(offset=0).download().tolist() == [2, 8, 2, 2]
    module.globals["table"].write(bytes(4), offset=12)  # half of a pointer is no pointer
    assert [is_allocated(address) for address in addresses] == [True, True, False, True]


def test_a_target_that_a_kernel_swapped_is_not_let_go(module, pointed):
    first, second = pointed("current", 1), pointed("previous", 2)
    once(module.kernels["swap_pointers"])
    assert module.globals["current"].target().address == second
    module.globals["current"].point_to(None)
    assert (is_allocated(first), is_allocated(second)) == (True, False)
    assert module.globals["previous"].target().download()[0] == 1


def test_a_target_that_a_kernel_stored_elsewhere_is_not_let_go(module, pointed):
    address = pointed("current")
    once(module.kernels["advance"], 4)  # one past the end
    once(module.kernels["stash"])
    module.globals["current"].point_to(None)
    assert is_allocated(address)
    module.globals["spare"].point_to(None)
    assert not is_allocated(address)


def test_closing_a_target_refuses_launches_until_it_is_replaced(ctx, module, pointed):
    add = module.kernels["add_to_current"].prepare(grid=1, block=1)
    ctx.lookup(pointed("current")).close()
    pointed("previous")  # a GPU gives this the same address
    message = "global 'current' points to a buffer (float32[4]) that was closed; point it at a live one"
    for use in (lambda: add(1), lambda: once(module.kernels["bump"]), module.globals["current"].target):
        with refused(rawcuda.ClosedError, message):
            use()
    pointed("current", 1)
    add(1)
    assert module.globals["current"].target().download()[0] == 2


def test_a_closed_target_is_blamed_on_the_global_that_holds_it_now(ctx, module, pointed):
    address = pointed("current")
    once(module.kernels["swap_pointers"])
    ctx.lookup(address).close()
    with refused(rawcuda.ClosedError, "global 'previous' points to"):
        once(module.kernels["bump"])
    module.globals["previous"].point_to(None)
    ctx.lookup(pointed("table", offset=16)).close()
    with refused(rawcuda.ClosedError, "global 'table' at offset 16 points to"):
        once(module.kernels["bump"])


def test_a_pointer_that_a_kernel_cleared_blocks_nothing(ctx, module, pointed):
    address = pointed("current")
    once(module.kernels["forget"])
    ctx.lookup(address).close()
    once(module.kernels["bump"])
    assert module.globals["counter"].read() == 8


def test_what_cannot_be_pointed(ctx, other_ctx, module):
    buffer = ctx.alloc(4, np.float32)
    for name, target, options, message in [
        ("counter", buffer, {}, "global 'counter' (u32) is no pointer and holds none"),
        ("ratio", buffer, {}, "is no pointer"),
        ("weights", buffer, {}, "is no pointer"),
        ("table", buffer, {}, "global 'table' has 24 bytes, but a pointer takes 8 bytes; give an offset"),
        ("table", buffer, {"offset": 4}, "a pointer lies at a multiple of 8 bytes"),
        ("current", buffer[::2], {}, "with gaps or a reversed axis"),
        ("current", other_ctx.alloc(4, np.float32), {}, "of another context"),
        ("current", np.zeros(4), {}, "got a host array (float64[4]); ctx.upload() puts it on the device"),
        (
            "current",
            module.globals["previous"],
            {},
            "pass its .address for the variable itself, or its .target()",
        ),
    ]:
        with refused(rawcuda.ArgumentError, message):
            module.globals[name].point_to(target, **options)
    with refused(rawcuda.ArgumentError, "to store a buffer's address, use point_to"):
        module.globals["current"].write(buffer)
