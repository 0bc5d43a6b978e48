"""Orders basic blocks so that threads which have diverged meet again.

The batch always runs the earliest block that has threads. That works if a block comes after all that
lead to it, and what follows a loop comes after the whole loop. Compilers do not lay code out so.
"""

from __future__ import annotations

from rawcuda.cpu.executor.code import BasicBlock


def in_running_order(entry: BasicBlock) -> list[BasicBlock]:
    order = []
    pending = [[entry, *(entry.reachable - {entry})]]
    while pending:
        # Each loop is entered at its first block. Without the edges back to that, it falls into smaller ones.
        head, *rest = pending.pop()
        order.append(head)
        pending += _components(head.successors, set(rest))
    return order


def _components(roots: list[BasicBlock], inside: set[BasicBlock]) -> list[list[BasicBlock]]:
    """Strongly connected components, the last to run first. This is the path-based algorithm, unrolled."""
    components = []
    place: dict[BasicBlock, int] = {}
    open_blocks: list[BasicBlock] = []
    boundaries: list[int] = []
    path: list[tuple[BasicBlock | None, list[BasicBlock]]] = [(None, list(roots))]
    while path:
        block, unvisited = path[-1]
        if not unvisited:
            path.pop()
            if block and boundaries[-1] == place[block]:
                start = boundaries.pop()
                components.append(open_blocks[start:])
                inside.difference_update(open_blocks[start:])
                del open_blocks[start:]
        elif (successor := unvisited.pop()) not in inside:
            continue
        elif successor in place:
            while boundaries[-1] > place[successor]:
                boundaries.pop()
        else:
            place[successor] = len(open_blocks)
            boundaries.append(len(open_blocks))
            open_blocks.append(successor)
            path.append((successor, list(successor.successors)))
    return components
