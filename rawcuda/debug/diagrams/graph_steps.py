"""A diagram of a graph's work, as text and in Graphviz's DOT language."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rawcuda.debug.diagrams.as_dot import FONT, escaped
from rawcuda.debug.diagrams.boxes import tidy

if TYPE_CHECKING:
    from rawcuda.core.graphs.outline import Step

_MORE = "... and more; raise max_boxes to see it"


def as_text(steps: list[Step], has_more: bool) -> str:
    """Return one numbered line for each step, indented under the block that it is in."""
    numbers = {step: number for number, step in enumerate(steps, 1)}
    depths: dict[Step | None, int] = {None: -1}
    lines = []
    for step in steps:
        depths[step] = depths[step.parent] + 1
        earlier = " and ".join(f"#{number}" for number in sorted({numbers[each] for each in step.after}))
        after = [f"after {earlier}"] if earlier else []
        details = "; ".join([*map(tidy, step.details), *after])
        lines.append(
            f"{'    ' * depths[step]}#{numbers[step]} {tidy(step.title)}{': ' * bool(details)}{details}"
        )
    return "\n".join([*lines, *[_MORE] * has_more]) or "an empty graph"


def as_dot(steps: list[Step], has_more: bool) -> str:
    """Return a box for each step. A block is a frame around its own box and the steps in it."""
    names = {step: f"step{number}" for number, step in enumerate(steps)}
    lines = [
        "digraph work {",
        f'graph [compound=true, bgcolor=white, ranksep=0.35, color="#6e7781", style=rounded, {FONT}]',
        f'node [shape=box, style="filled,rounded", fillcolor="#d2e8c0", {FONT}, fontsize=11]',
        'edge [color="#30363d", arrowsize=0.7]',
    ]
    frames: list[Step] = []
    edges, last_steps = [], {step: step for step in steps}
    for step in steps:
        while frames and frames[-1] is not step.parent:
            frames.pop()
            lines.append("}")
        last_steps.update(dict.fromkeys(frames, step))
        if step.has_body:
            frames.append(step)
            lines.append(f"subgraph cluster_{names[step]} {{")
        details = "".join(f'<br/><font point-size="9">{escaped(detail)}</font>' for detail in step.details)
        look = ', fillcolor="#d3e1f7"' * step.has_body
        lines.append(f"{names[step]} [label=<<b>{escaped(step.title)}</b>{details}>{look}]")
        for earlier in step.after:
            # An arrow from a block starts at the edge of its frame.
            frame = f" [ltail=cluster_{names[earlier]}]" * earlier.has_body
            edges.append(f"{names[last_steps[earlier]]} -> {names[step]}{frame}")
        if step.parent and not step.after:
            edges.append(f"{names[step.parent]} -> {names[step]} [style=dashed]")
    more = [f'label="{_MORE}"'] * has_more
    return "\n".join([*lines, *"}" * len(frames), *edges, *more, "}", ""])
