"""Renders a diagram as two columns of text. Boxes are numbered, and a pointer gives its target's number."""

from __future__ import annotations

from rawcuda.debug.diagrams.boxes import Box, Row, tidy


def render(boxes: list[Box]) -> str:
    numbers = {box: number for number, box in enumerate((box for box in boxes if box.address is not None), 1)}
    columns: dict[str, list[str]] = {"host": [], "device": []}
    for box in boxes:
        lines = [_line(row, numbers) for row in box.rows]
        title = (
            tidy(box.title)
            if box.address is None
            else f"#{numbers[box]} {tidy(box.title)} at {box.address:#x}"
        )
        if len(box.rows) == 1 and not box.rows[0].name:
            columns[box.side].append(f"{title}{':' * bool(box.rows[0].value)} {lines[0]}")
        else:
            columns[box.side] += [title, *(f"    {line}" for line in lines)]
    height = max(map(len, columns.values()))
    host, device = (
        [side, "-" * len(side), *lines, *[""] * (height - len(lines))] for side, lines in columns.items()
    )
    width = max(map(len, host))
    return "\n".join(f"{left:{width}} | {right}".rstrip() for left, right in zip(host, device, strict=True))


def _line(row: Row, numbers: dict[Box, int]) -> str:
    if row.value:
        return f"{tidy(row.name)} = {tidy(row.value)}".removeprefix(" = ")
    target = (
        f"#{numbers[row.target]} {row.note}"
        if row.target
        else "DANGLING: " * row.is_dangling + tidy(row.note)
    )
    return f"{tidy(row.name)} -> {target}".strip()
