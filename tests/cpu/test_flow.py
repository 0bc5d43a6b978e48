from hypothesis import given
from hypothesis import strategies as st

from rawcuda.cpu.executor.code import BasicBlock
from rawcuda.cpu.executor.flow import in_running_order


def graph(edges):
    blocks = [BasicBlock(rank=number) for number in range(len(edges))]
    for block, targets in zip(blocks, edges, strict=True):
        block.successors = [blocks[target] for target in targets]
    return blocks


@given(st.lists(st.lists(st.integers(0, 9), max_size=2), min_size=10, max_size=10))
def test_a_block_comes_after_all_that_lead_to_it_from_outside_its_loop(edges):
    entry = graph(edges)[0]
    order = in_running_order(entry)
    assert len(order) == len(set(order))
    assert set(order) == {entry, *entry.reachable}
    for place, block in enumerate(order):
        assert all(block in earlier.reachable for earlier in order[:place] if earlier in block.reachable)


def test_what_follows_an_inner_loop_waits_for_all_of_it():
    order = in_running_order(graph([[1], [2, 5], [4, 3], [2], [1], []])[0])
    assert [block.rank for block in order] == [0, 1, 2, 3, 4, 5]


def test_a_long_function_needs_no_recursion():
    blocks = graph([*([number + 1] for number in range(5000)), []])
    assert in_running_order(blocks[0]) == blocks
