"""Renders a diagram in Graphviz's DOT language."""

from __future__ import annotations

import html

from rawcuda.debug.diagrams.boxes import Box, Row, tidy

_INK, _FAINT, _ALARM = "#30363d", "#6e7781", "#cf222e"
_BACKGROUNDS = {"host": "#f3f6fb", "device": "#f2f8ee"}
_HEADINGS = {"host": "#d3e1f7", "device": "#d2e8c0"}
_GRID = f'border="0" cellborder="1" cellspacing="0" cellpadding="4" color="{_FAINT}" bgcolor="white"'
FONT = 'fontname="Helvetica,Arial,sans-serif"'


def render(boxes: list[Box]) -> str:
    names = {box: f"box{number}" for number, box in enumerate(boxes)}
    lines = [
        "digraph pointers {",
        f'graph [rankdir=LR, bgcolor=white, nodesep=0.2, {FONT}, fontsize=13, fontcolor="{_FAINT}"]',
        f'node [shape=plain, {FONT}, fontsize=11, fontcolor="{_INK}"]',
        f'edge [color="{_INK}", arrowsize=0.7, {FONT}, fontsize=9, fontcolor="{_FAINT}"]',
    ]
    for side, background in _BACKGROUNDS.items():
        lines.append(
            f'subgraph cluster_{side} {{ label="{side}"; labeljust=l; style=filled; color="{background}"'
        )
        for box in (box for box in boxes if box.side == side):
            lines.append(f"{names[box]} [label=<{_table(box)}>]")
            lines += (
                _dangling_end(names[box], index, row) for index, row in enumerate(box.rows) if row.is_dangling
            )
        lines.append("}")
    drawn: set[Box] = set()
    for box in boxes:
        for index, row in enumerate(box.rows):
            tail = f"{names[box]}:{'head' if _is_one_arrow(box) else f'row{index}'}"
            if row.is_dangling:
                lines.append(f'{tail}:e -> {names[box]}_dangling{index}:w [color="{_ALARM}", style=dashed]')
            elif row.target in drawn and _leads_to(row.target, box):
                # This arrow closes a cycle, so it is drawn from right to left.
                lines.append(f'{names[row.target]}:head:e -> {tail}:w [dir=back, label="{row.note}"]')
            elif row.target:
                head = f"{names[row.target]}:head:{'e' if row.target is box else 'w'}"
                lines.append(f'{tail}:e -> {head} [label="{row.note}"]')
        drawn.add(box)
    return "\n".join([*lines, "}", ""])


def _leads_to(start: Box, goal: Box) -> bool:
    seen, frontier = {start}, [start]
    while frontier and goal not in seen:
        targets = {row.target for row in frontier.pop().rows if row.target} - seen
        seen |= targets
        frontier += targets
    return goal in seen


def _is_one_arrow(box: Box) -> bool:
    """Return whether a box holds one unnamed pointer, whose arrow can start at the box's heading."""
    return len(box.rows) == 1 and not box.rows[0].name and bool(box.rows[0].target or box.rows[0].is_dangling)


def _dangling_end(name: str, index: int, row: Row) -> str:
    detail = "<br/>".join(map(escaped, row.note.split(", ", 1)))
    look = f'shape=box, style="dashed,rounded", color="{_ALARM}", fontcolor="{_ALARM}", fontsize=9'
    return f"{name}_dangling{index} [{look}, label=<<b>dangling</b><br/>{detail}>]"


def _table(box: Box) -> str:
    address = (
        "" if box.address is None else f'<br/><font point-size="9" color="{_FAINT}">{box.address:#x}</font>'
    )
    cells = [f'<td port="head" bgcolor="{_HEADINGS[box.side]}"><b>{escaped(box.title)}</b>{address}</td>']
    if not _is_one_arrow(box):
        cells += (
            f'<td port="row{index}" align="left">{_content(row)}</td>' for index, row in enumerate(box.rows)
        )
    rows = "".join(f"<tr>{cell}</tr>" for cell in cells)
    return f"<table {_GRID}>{rows}</table>"


def _content(row: Row) -> str:
    name = escaped(row.name)
    if row.target or row.is_dangling:
        return name or "&#8226;"
    detail = f"{'= ' * bool(name)}{escaped(row.value)}" if row.value else f"&#8594; {escaped(row.note)}"
    return f'{name} <font color="{_FAINT}">{detail}</font>'


def escaped(text: str) -> str:
    """Escape text for an HTML label. Graphviz would read a backslash as the start of a substitution."""
    return html.escape(tidy(text)).replace("\\", "\\\\")
