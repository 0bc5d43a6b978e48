"""Names a place in a structure, as `root[3].next.samples`. It is worked out only for an error."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator

from rawcuda.trees.declare import Struct

_MOST_STEPS = 24


def find(root: object, is_wanted: Callable[[object], bool]) -> tuple[object, str] | None:
    """The nearest wanted value that the root leads to, and its path."""
    came_from: dict[int, tuple[object, str] | None] = {id(root): None}
    queue = deque([root])
    while queue:
        if is_wanted(value := queue.popleft()):
            steps, link = [], came_from[id(value)]
            while link:
                steps.append(link[1])
                link = came_from[id(link[0])]
            return value, _abridged(steps[::-1])
        for step, child in _children(value):
            if id(child) not in came_from:
                came_from[id(child)] = value, step
                queue.append(child)
    return None


def path_to(root: object, target: object) -> str:
    found = find(root, lambda value: value is target)
    return found[1] if found else "root"


def _children(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Struct):
        yield from ((f".{name}", getattr(value, name, None)) for name in value._names)
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))


def _abridged(steps: list[str]) -> str:
    runs = [(step, sum(1 for _ in run)) for step, run in itertools.groupby(steps)]
    parts = [step * count if count < 4 else f"({step} x {count:,})" for step, count in runs]
    if len(parts) > _MOST_STEPS:
        parts[_MOST_STEPS // 2 : -_MOST_STEPS // 2] = ["(...)"]
    return "root" + "".join(parts)
