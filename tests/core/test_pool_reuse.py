"""How a pool cuts, reuses and gives back its memory."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawcuda
from rawcuda.core.lifetime.address_map import AddressMap
from rawcuda.core.memory.pool_heap import Heap, class_bytes, size_class
from rawcuda.raw.capabilities import CAPABILITIES_SYMBOL
from tests.support import Spy, only_cpu, refused

MIB = 1 << 20


class LikeAGpu(Spy):
    """Declares that it does not check addresses, so that a pool cuts its segments as it does on a GPU."""

    def resolve(self, symbol, version, argtypes):
        if symbol == CAPABILITIES_SYMBOL:
            declared = rawcuda.raw.load(self._driver).capabilities
            return declared._replace(checks_addresses=False, set_usable_bytes=None).report
        return super().resolve(symbol, version, argtypes)


@pytest.fixture
def driver(cu):
    return LikeAGpu(cu.driver)


@pytest.fixture
def cutting(driver):
    with rawcuda.Context(driver=driver) as context:
        yield context


@given(st.one_of(st.integers(0, 40_000), st.integers(0, 2**63)))
def test_a_size_gets_the_smallest_class_that_holds_it(nbytes):
    number = size_class(nbytes)
    assert nbytes <= class_bytes(number) <= max(nbytes + 512, nbytes + nbytes // 16)
    assert number == 0 or class_bytes(number - 1) < nbytes
    assert (size_class(class_bytes(number)), class_bytes(number) % 512) == (number, 0)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 12))))
def test_the_heap_agrees_with_a_map_of_every_byte(steps):
    heap, taken = Heap(), {}
    for start in (0, 10, 20):
        heap.add_segment(start, 10, taken_bytes=0)
    for key, nbytes in steps:
        if key in taken:
            heap.give_back(taken[key].start, len(taken.pop(key)))
        is_free = [not any(byte in each for each in taken.values()) for byte in range(30)]
        runs = itertools.groupby(range(30), [(free, i // 10) for i, free in enumerate(is_free)].__getitem__)
        fitting = [(len(run), run[0]) for (free, _), g in runs if free and len(run := list(g)) >= nbytes]
        assert heap.free_bytes == sum(is_free)
        start = heap.take(nbytes)
        assert start == min(fitting, default=(0, None))[1]
        if start is not None:
            taken[key] = range(start, start + nbytes)
    for each in taken.values():
        heap.give_back(each.start, len(each))
    assert sorted(iter(heap.pop_empty_segment, None)) == [(0, 10), (10, 10), (20, 10)]
    assert (heap.total_bytes, heap.free_bytes) == (0, 0)


def test_changing_sizes_rarely_reach_the_driver(cutting, driver):
    pool = cutting.create_pool()
    for nbytes in random.Random(0).sample(range(8 * MIB), 2000):
        assert pool.alloc(nbytes, np.uint8).nbytes == nbytes
    assert driver.calls.count("cuMemAllocFromPoolAsync") == 1


def test_a_small_buffer_in_a_large_block_gives_the_rest_back(cutting):
    pool = cutting.create_pool()
    address = pool.alloc(20 * MIB, np.uint8).address
    small = pool.upload(np.int32([7]))
    large = pool.alloc(30 * MIB, np.uint8)
    large.fill(0)
    assert (small.address, large.address, small.download()) == (address, address + 512, 7)
    assert (pool.used_bytes, pool.reserved_bytes) == (30 * MIB + 512, 32 * MIB)
    assert [cutting.lookup(address + offset).nbytes for offset in (0, 512)] == [4, 30 * MIB]


@pytest.mark.parametrize("threads", [1, 4])
def test_live_buffers_never_overlap(cutting, threads):
    pool = cutting.create_pool()

    def work(seed):
        rng, live = random.Random(seed), {}
        for step in range(400):
            key, mark = rng.randrange(12), seed * 1000 + step
            if key in live:
                buffer, expected = live.pop(key)
                assert (buffer.download() == expected).all()
                assert cutting.lookup(buffer.address + buffer.nbytes - 1).shape == buffer.shape
                del buffer
            if rng.random() < 0.7:
                live[key] = pool.alloc(int(2 ** rng.uniform(0, 14)), np.int32), mark
                live[key][0].fill(mark)

    with ThreadPoolExecutor(threads) as workers:
        list(workers.map(work, range(threads)))
    assert pool.used_bytes == 0


@pytest.mark.parametrize("keep_bytes", [0, 64 * MIB])
@pytest.mark.parametrize("cuts", [False, True])
def test_keep_bytes_holds_after_a_synchronize(ctx, cutting, cuts, keep_bytes):
    context = cutting if cuts else ctx
    pool = context.create_pool(keep_bytes=keep_bytes)
    buffers = [pool.alloc(32 * MIB, np.uint8) for _ in range(5)]
    assert pool.used_bytes == pool.reserved_bytes == 160 * MIB
    del buffers[1:]
    context.synchronize()
    assert (pool.used_bytes, pool.reserved_bytes) == (32 * MIB, 32 * MIB + keep_bytes)
    buffers.clear()
    pool.trim()
    assert (pool.used_bytes, pool.reserved_bytes) == (0, 0)


def test_growing_sizes_do_not_pile_up(cutting):
    pool = cutting.create_pool()
    for nbytes in range(32 * MIB, 257 * MIB, 32 * MIB):
        pool.alloc(nbytes, np.uint8)
    cutting.stream.synchronize()
    assert pool._resource.blocks._heap.total_bytes == 256 * MIB


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ([2, 3], "f4", (2, 3)),
        (np.array([2]), [("a", "i1")], (2,)),
        ((), ("i2", (3,)), (3,)),
        ((4, 0), "u1", (4, 0)),
    ],
)
def test_any_spelling_of_a_shape_or_dtype(ctx, shape, dtype, expected):
    pool = ctx.create_pool()
    assert [pool.alloc(shape, dtype).download().shape for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize(
    ("shape", "message"),
    [(-1, "no negative"), ([1.5], "a shape is an integer"), ((2**40, 2**40), "more bytes")],
)
def test_a_bad_shape(ctx, shape, message):
    with refused(rawcuda.ArgumentError, message):
        ctx.create_pool().alloc(shape, np.uint8)


@only_cpu
def test_trim_recovers_the_rest_of_a_segment_that_ctrl_c_lost(cutting, monkeypatch):
    pool = cutting.create_pool()
    kept = [pool.upload(np.full(1000, number, np.uint8)) for number in range(3)]
    with monkeypatch.context() as patch:
        patch.setattr(Heap, "_insert", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            pool.alloc(MIB, np.uint8)
    assert pool.used_bytes == 32 * MIB
    pool.trim()
    assert pool.used_bytes == 3 * 1024
    pool.alloc(31 * MIB, np.uint8).fill(9)
    assert [buffer.download().max() for buffer in kept] == [0, 1, 2]
    del kept
    pool.trim()
    assert pool.reserved_bytes == 0


@only_cpu
def test_a_buffer_is_still_found_after_ctrl_c_while_its_block_shrinks(cutting, monkeypatch):
    pool = cutting.create_pool()
    pool.alloc(MIB, np.uint8)
    small = pool.alloc(1, np.uint8)  # It gets the large block, which shrinks when another is needed.
    with monkeypatch.context() as patch:
        patch.setattr(AddressMap, "add", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            pool.alloc(1, np.uint8)
    assert cutting.lookup(small.address).address == small.address
