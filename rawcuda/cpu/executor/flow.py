"""Orders the basic blocks of a function so that threads which have diverged reconverge.

The scheduler always runs the earliest block that has threads. For that to bring threads together, a block
must come after all blocks that lead to it, and the code after a loop must come after the whole loop. The
order in which compilers write blocks does not guarantee either.
"""

from __future__ import annotations

from rawcuda.cpu.executor.code import BasicBlock


def in_running_order(entry: BasicBlock) -> list[BasicBlock]:
    """Return the blocks that can be reached from `entry`, in the order in which they should run."""
    order = []
    pending = [[entry, *(entry.reachable - {entry})]]
    while pending:
        # A loop's first block is its header. Without the header, the rest splits into inner loops and single
        # blocks, which are ordered in the same way.
        header, *rest = pending.pop()
        order.append(header)
        pending += _find_components(header.successors, set(rest))
    return order


def _find_components(roots: list[BasicBlock], inside: set[BasicBlock]) -> list[list[BasicBlock]]:
    """Return the strongly connected components among the blocks `inside`, with the last to run first.

    This is the path-based algorithm. It uses a stack of its own, since a function can be longer than Python's
    recursion limit. It removes the blocks that it has placed from `inside`.
    """
    components = []
    position: dict[BasicBlock, int] = {}
    open_blocks: list[BasicBlock] = []
    boundaries: list[int] = []
    path: list[tuple[BasicBlock | None, list[BasicBlock]]] = [(None, list(roots))]
    while path:
        block, unvisited = path[-1]
        if not unvisited:
            path.pop()
            if block and boundaries[-1] == position[block]:
                start = boundaries.pop()
                components.append(open_blocks[start:])
                inside.difference_update(open_blocks[start:])
                del open_blocks[start:]
        elif (successor := unvisited.pop()) not in inside:
            continue
        elif successor in position:
            while boundaries[-1] > position[successor]:
                boundaries.pop()
        else:
            position[successor] = len(open_blocks)
            boundaries.append(len(open_blocks))
            open_blocks.append(successor)
            path.append((successor, list(successor.successors)))
    return components
