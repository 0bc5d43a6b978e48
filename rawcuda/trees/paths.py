"""Names a place in a structure, as `root[3].next.samples`. Only errors need such a path."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator

from rawcuda.trees.kinds import StructBase

_MAX_STEPS = 24
_MAX_CHARACTERS = 400


def find(root: object, is_wanted: Callable[[object], bool]) -> tuple[object, str] | None:
    """Return the nearest wanted value that the root leads to and its path, or None if there is none."""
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
    """Return the shortest path from the root to an object."""
    found = find(root, lambda value: value is target)
    return found[1] if found else "root"


def extended(path: str, step: str) -> str:
    """Add a step to a path. A long path loses its middle, so that each step down a list costs the same."""
    path += step
    if len(path) <= _MAX_CHARACTERS:
        return path
    return f"{path[: _MAX_CHARACTERS // 4]}(...){path[-_MAX_CHARACTERS // 4 :]}"


def _children(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, StructBase):
        yield from ((f".{name}", getattr(value, name, None)) for name in value.__layout__.field_names)
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))


def _abridged(steps: list[str]) -> str:
    """Join the steps of a path, counting those that repeat and leaving out the middle of very many."""
    runs = [(step, sum(1 for _ in run)) for step, run in itertools.groupby(steps)]
    parts = [step * count if count < 4 else f"({step} x {count:,})" for step, count in runs]
    if len(parts) > _MAX_STEPS:
        parts[_MAX_STEPS // 2 : -_MAX_STEPS // 2] = ["(...)"]
    return "root" + "".join(parts)
