"""Memory that grows and shrinks in place."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawcuda
from rawcuda import raw
from rawcuda.core.memory import virtual
from rawcuda.cpu import CpuDriver
from tests.support import is_allocated, kernel_of, load, once, only_gpu, only_linux, refused

pytestmark = only_linux


@pytest.fixture
def granule(ctx):
    return virtual.granularity(ctx.device)


@pytest.fixture
def reservation(ctx, granule):
    """A reservation in which each row is one granule."""
    return ctx.reserve((1000, granule // 4), np.int32)


def mapped_rows(ctx, reservation):
    ctx.synchronize()
    return reservation.mapped_bytes // (4 * reservation.max_shape[1])


def test_it_grows_in_place_and_keeps_its_content(ctx, reservation):
    assert (reservation.rows, reservation.mapped_bytes, reservation.dtype) == (0, 0, np.int32)
    buffers = [reservation.resize(0)]
    for rows in (1, 2, 5):
        buffers.append(reservation.resize(rows))
        buffers[-1][len(buffers[-2]) :].fill(rows)
    assert len({buffer.address for buffer in buffers}) == 1
    assert [buffer[:, -1].download().tolist() for buffer in buffers] == [[], [1], [1, 2], [1, 2, 5, 5, 5]]
    assert (reservation.rows, mapped_rows(ctx, reservation)) == (5, 5)


def test_far_more_can_be_reserved_than_the_device_has(ctx, granule):
    with ctx.reserve(4 * ctx.device.total_bytes, np.uint8) as reservation:
        reservation.resize(3).write([1, 2, 3])
        assert reservation.resize(4).download()[:3].tolist() == [1, 2, 3]
        assert reservation.mapped_bytes == granule


def test_copies_fills_and_kernels_cross_mappings(ctx, granule):
    width = granule // 4 * 3 // 8 + 1
    reservation = ctx.reserve((8, width), np.int32)
    buffer = [reservation.resize(rows) for rows in range(9)][-1]
    expected = np.arange(8 * width, dtype=np.int32).reshape(8, width)
    buffer.write(expected)
    buffer[:, 3:9].fill(-1)
    buffer[1:7, 20:30].copy_from(buffer[2:, 40:50].copy())
    once(load(ctx, "timing").kernels["store"], buffer[7, -1:], 5)
    expected[:, 3:9], expected[1:7, 20:30], expected[7, -1] = -1, expected[2:, 40:50], 5
    np.testing.assert_array_equal(buffer.copy().download(), expected)
    np.testing.assert_array_equal(buffer[::3, 1::2].download(), expected[::3, 1::2])


def test_shrinking_unmaps_only_what_no_buffer_covers(ctx, reservation):
    small, middle, large = (reservation.resize(rows) for rows in (1, 3, 6))
    view = large[5]
    large.fill(7)
    del large
    reservation.resize(1)
    assert mapped_rows(ctx, reservation) == 6
    assert view[-1].download() == 7
    del view
    assert mapped_rows(ctx, reservation) == 3
    middle.close()
    assert mapped_rows(ctx, reservation) == 1
    assert not is_allocated(small.address + small.nbytes)
    assert (small.download() == 7).all()


def test_the_rows_outlive_their_buffers(ctx, reservation):
    with reservation.resize(2) as buffer:
        buffer.fill(4)
    assert mapped_rows(ctx, reservation) == 2
    assert (reservation.resize(2).download() == 4).all()


def test_one_large_step_can_be_given_back_in_part(ctx, reservation):
    reservation.resize(200)[39].fill(1)
    kept = reservation.resize(40)
    assert 40 <= mapped_rows(ctx, reservation) < 80
    assert (kept[39].download() == 1).all()
    del kept
    reservation.resize(0)
    assert mapped_rows(ctx, reservation) == 0


def test_queued_work_keeps_its_memory(ctx, reservation, latch):
    out = ctx.zeros(1, np.int32)
    reservation.resize(1)
    with latch.holding(ctx.stream):
        last = reservation.resize(2)[1, -1:]
        once(latch.kernels["store"], last, 9)
        once(latch.kernels["copy"], out, last)
        del last
        reservation.resize(1)
        assert reservation.mapped_bytes == 8 * reservation.max_shape[1]
    assert out.download() == 9
    assert mapped_rows(ctx, reservation) == 1


def test_growing_again_takes_back_memory_that_was_about_to_go(ctx, reservation, latch):
    for rows in (1, 2, 3):
        reservation.resize(rows)
    with latch.holding(ctx.stream):
        reservation.resize(1)
        again = reservation.resize(2)
        again.fill(6)
    assert mapped_rows(ctx, reservation) == 2
    assert (again.download() == 6).all()


def test_growing_never_waits(ctx, reservation, latch):
    garbage = ctx.alloc(80 << 20, np.uint8)
    with latch.holding(ctx.stream):
        del garbage  # This is enough for `ctx.alloc` to wait.
        for rows in range(1, 40):
            reservation.resize(rows)


def test_dropped_buffers_make_nothing_else_wait(ctx, latch):
    reservation = ctx.reserve(1 << 30, np.uint8)
    reservation.resize(80 << 20)
    with latch.holding(ctx.stream):
        for extra in range(300):
            reservation.resize((80 << 20) + extra)
        ctx.free_bytes()


def test_a_tensor_keeps_its_rows_through_growing_shrinking_and_closing(ctx, reservation, torch):
    reservation.resize(1)
    first = torch.from_dlpack(reservation.resize(2)).fill_(1)
    second = torch.from_dlpack(reservation.resize(4))
    second[1:] += 1
    assert first[:, -1].tolist() == [1, 2]
    del second
    reservation.resize(0)
    assert mapped_rows(ctx, reservation) == 2
    reservation.close()
    assert (first * 2)[:, 0].tolist() == [2, 4]
    address = first.data_ptr()
    del first
    ctx.synchronize()
    assert not is_allocated(address)


@only_gpu
def test_a_tensor_over_several_mappings_comes_back_as_an_argument(ctx, reservation, torch):
    reservation.resize(1)
    tensor = torch.from_dlpack(reservation.resize(3))
    once(load(ctx, "timing").kernels["store"], tensor[2], 8, stream="current")
    assert ctx.as_buffer(tensor).download()[2, 0] == 8


def test_a_graph_keeps_its_rows_and_sees_new_ones(ctx, reservation):
    reservation.resize(1)
    early, out = reservation.resize(2), ctx.zeros(1, np.int32)
    with ctx.capture() as graph:
        once(load(ctx, "timing").kernels["copy"], out, early[1])
        with refused(rawcuda.CudaError, "so it cannot resize a reservation"):
            reservation.resize(3)
    del early
    reservation.resize(5).fill(3)
    reservation.resize(0)
    assert mapped_rows(ctx, reservation) == 2
    graph.launch()
    assert out.download() == 3
    reservation.close()
    with refused(rawcuda.ClosedError, "was closed with its reservation"):
        graph.launch()


@pytest.mark.parametrize("mode", ["ctx", "debugged"])
def test_a_graph_can_reach_rows_that_came_after_its_capture(request, cu, granule, mode):
    context = request.getfixturevalue(mode)
    reservation = context.reserve((4, granule // 4), np.int32)
    kernel = kernel_of(context, "store_in_row_2", body=f"st.global.u32 [%out+{2 * granule}], 5;")
    first = reservation.resize(1)
    with context.capture() as graph:
        once(kernel, first)
    grown = reservation.resize(3)
    graph.launch()
    assert grown[2, 0].download() == 5


def test_growing_does_not_spoil_another_librarys_capture(cu, reservation, their_stream):
    cu.cuStreamBeginCapture(their_stream.handle, raw.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        assert [len(reservation.resize(rows)) for rows in (1, 3, 1)] == [1, 3, 1]
    finally:
        cu.cuStreamEndCapture(their_stream.handle, graph := raw.CUgraph())
    cu.cuGraphDestroy(graph)


def test_running_out_of_memory_loses_nothing():
    with rawcuda.Context(driver=CpuDriver(memory_bytes=1 << 20)) as ctx:
        reservation = ctx.reserve((1000, 1024), np.int32)
        reservation.resize(10).fill(5)
        free = ctx.free_bytes()
        with refused(rawcuda.OutOfMemoryError, "no room for int32[290, 1024]"):
            reservation.resize(300)
        assert (reservation.rows, ctx.free_bytes()) == (10, free)
        ctx.alloc(free, np.uint8)  # This is garbage, which is freed when the memory is needed.
        assert (reservation.resize(200)[:10].download() == 5).all()


@pytest.mark.parametrize("failing", ["cuMemCreate", "cuMemMap", "cuMemSetAccess"])
@pytest.mark.parametrize("error", [rawcuda.OutOfMemoryError, KeyboardInterrupt])
def test_a_step_that_fails_is_undone(spy, granule, failing, error):
    def fail():
        if error is KeyboardInterrupt:
            raise KeyboardInterrupt
        return raw.CUDA_ERROR_OUT_OF_MEMORY

    with rawcuda.Context(driver=spy) as ctx:
        reservation = ctx.reserve((40, granule), np.uint8)
        (buffer := reservation.resize(1)).fill(2)
        spy.hooks[failing] = fail
        with refused(error, ""):
            reservation.resize(40)
        spy.hooks.clear()
        assert (reservation.rows, reservation.mapped_bytes) == (1, granule)
        assert not is_allocated(buffer.address + granule)
        assert (reservation.resize(40)[0].download() == 2).all()


def test_lookup_and_explain_know_it(ctx, granule):
    reservation = ctx.reserve((1000, granule), np.uint8)
    early = reservation.resize(1)
    reservation.resize(3)
    for offset in (0, 3 * granule - 1):
        assert ctx.lookup(early.address + offset).shape == (3, granule)
        assert rawcuda.explain(early.address + offset, ctx).nbytes == 3 * granule
    ctx.lookup(early.address).close()
    longer = reservation.resize(3)
    reservation.resize(2)
    assert [len(ctx.lookup(longer[row].address)) for row in range(3)] == [2, 2, 3]
    longer.close()
    unused = early.address + 500 * granule
    assert rawcuda.explain(unused, ctx).kind == "past_end"
    with refused(rawcuda.AddressError, f"past the end of a reservation for uint8[1000, {granule}]"):
        ctx.lookup(unused)


def test_explain_knows_the_mapped_bytes_after_the_last_row(ctx):
    address = (reservation := ctx.reserve(1 << 20, np.uint8)).resize(10).address + 20
    assert "10 bytes past the end of a reservation for uint8[1048576]" in rawcuda.explain(address, ctx).text
    reservation.close()


def test_closing_and_dropping(ctx, reservation):
    address = (buffer := reservation.resize(2)).address
    reservation.close()
    assert not is_allocated(address)
    with refused(rawcuda.ClosedError, "was closed with its reservation"):
        buffer.download()
    with refused(rawcuda.ClosedError, "a reservation for int32[1000, "):
        reservation.resize(1)

    (buffer := ctx.reserve(10, np.int32).resize(3)).fill(1)
    ctx.synchronize()
    assert buffer.download().tolist() == [1, 1, 1]
    address = buffer.address
    del buffer
    ctx.synchronize()
    assert not is_allocated(address)


def test_thousands_of_mappings_are_let_go_without_recursion():
    with rawcuda.Context(driver=CpuDriver()) as ctx:
        free, reservation = ctx.free_bytes(), ctx.reserve((3000, virtual.granularity(ctx.device)), np.uint8)
        for rows in range(3000):
            reservation.resize(rows)
        reservation.resize(0)
        assert (reservation.mapped_bytes, ctx.free_bytes()) == (0, free)


def test_another_device_keeps_its_access_as_it_grows():
    driver = CpuDriver(devices=2)
    with rawcuda.Context(0, driver=driver) as home, rawcuda.Context(1, driver=driver) as peer:
        reservation = home.reserve(1 << 20, np.int32)
        start = peer.admit(reservation.resize(1)).address
        grown = reservation.resize(1 << 16)
        once(load(peer, "timing").kernels["store"], start + grown.nbytes - 4, 3)
        peer.synchronize()
        assert grown[-1].download() == 3


def test_threads_can_resize_at_once(ctx, reservation):
    def work(rows):
        for _ in range(10):
            (last := reservation.resize(rows)[-1, :1]).fill(rows)
            seen.append(last.download()[0] == rows)

    seen = []
    threads = [threading.Thread(target=work, args=[rows]) for rows in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [True] * 30


@given(st.lists(st.tuples(st.integers(0, 60), st.booleans(), st.booleans()), max_size=8))
def test_every_row_that_something_covers_keeps_its_value(steps):
    with rawcuda.Context(driver="cpu") as ctx:
        reservation, kept, valid = ctx.reserve((60, 700), np.int32), [], 0
        for rows, keeps, drops_oldest in steps:
            buffer = reservation.resize(rows)
            buffer[valid:, 0].write(np.arange(valid, rows, dtype=np.int32))
            kept = kept[drops_oldest:] + [buffer] * keeps
            del buffer
            valid = max([rows, *map(len, kept)])
            ctx.synchronize()
            assert all(each[:, 0].download().tolist() == list(range(len(each))) for each in kept)
            assert valid * 2800 <= reservation.mapped_bytes <= max(2 * valid * 2800 + 8192, 1 << 17)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (11, "has 0 to 10 rows, got the int 11"),
        (-1, "got the int -1"),
        (2.0, "takes a number of rows, got the float 2.0"),
    ],
)
def test_a_bad_size_is_refused(ctx, rows, message):
    with refused(rawcuda.ArgumentError, message):
        ctx.reserve((10, 4), np.int32).resize(rows)


def test_other_mistakes_are_named(ctx):
    with refused(rawcuda.ArgumentError, "its shape needs at least one"):
        ctx.reserve((), np.int32)
    with refused(rawcuda.CudaError, "cannot reserve addresses for uint8[1125899906842624]"):
        ctx.reserve(1 << 50, np.uint8)
    with refused(rawcuda.ArgumentError, "pass the buffer that its resize() gives"):
        once(load(ctx, "timing").kernels["store"], ctx.reserve(4, np.int32), 1)
    with refused(rawcuda.ArgumentError, "belongs to a reservation, so it cannot be detached"):
        ctx.reserve(4, np.int32).resize(1).detach()
    assert ctx.reserve((5, 0), np.int32).resize(5).download().shape == (5, 0)


def test_it_works_in_debug_mode(debugged, granule):
    reservation = debugged.reserve(granule, np.int32)
    buffer = [reservation.resize(rows * granule // 4) for rows in (1, 2, 3)][-1]
    buffer.fill(1)
    body = f"st.global.u32 [%out+{buffer.nbytes - 4}], 5;"
    once(kernel_of(debugged, "store_last", body=body), buffer)
    assert buffer.copy().download()[-2:].tolist() == [1, 5]


@pytest.mark.parametrize("is_unmapped", [False, True], ids=["before the call", "after it"])
def test_ctrl_c_while_rows_are_unmapped_leaves_no_mapping_behind(spy, cu, granule, is_unmapped):
    with rawcuda.Context(driver=spy) as ctx:
        reservation = ctx.reserve((2, granule // 4), np.int32)
        address = reservation.resize(1).address
        reservation.resize(2)

        def interrupt():
            del spy.hooks["cuMemUnmap"]
            if is_unmapped:
                cu.cuMemUnmap(address + granule, granule)
            raise KeyboardInterrupt

        def shrink():
            reservation.resize(1)
            ctx.synchronize()

        spy.hooks["cuMemUnmap"] = interrupt
        with pytest.raises(KeyboardInterrupt):
            shrink()
        ctx.synchronize()
        assert reservation.mapped_bytes == granule
        (last := reservation.resize(2)[1, :1]).fill(7)
        assert last.download() == 7


def test_ctrl_c_while_a_mapping_is_unmapped_lets_its_addresses_be_freed(spy, granule):
    with rawcuda.Context(driver=spy) as ctx:
        with virtual.released(ctx.device, virtual.create(ctx.device, granule)) as handle:
            mapping = virtual.Mapping(ctx.device, handle, granule, granule)

        def interrupt():
            del spy.hooks["cuMemUnmap"]
            raise KeyboardInterrupt

        spy.hooks["cuMemUnmap"] = interrupt
        with pytest.raises(KeyboardInterrupt):
            mapping.unmap()
        mapping.close()
        assert spy.calls[-1] == "cuMemAddressFree"
