"""`rawcuda.diagram`, which draws what points to what on the host and on the device."""

from __future__ import annotations

import shutil
import subprocess

from rawcuda.core.extension import outline_if_graph
from rawcuda.debug.diagrams import as_dot, as_text, graph_steps
from rawcuda.debug.diagrams.walk import PointerWalk
from rawcuda.errors import ArgumentError, DriverError
from rawcuda.user_code import our_frames


class Diagram:
    """A snapshot of some pointers and what they point to, or of a graph's work.

    `str()` gives it as text. A notebook shows it as a picture, if Graphviz is installed.
    """

    def __init__(self, text: str, dot: str) -> None:
        self._text, self._dot = text, dot

    def dot(self) -> str:
        """Return the diagram in Graphviz's DOT language."""
        return self._dot

    def svg(self) -> str:
        """Return the diagram as an SVG picture. Raises DriverError if Graphviz's `dot` is not installed."""
        if not shutil.which("dot"):
            raise DriverError(
                "a picture needs Graphviz's `dot` on the PATH; print() shows the diagram as text"
            )
        done = subprocess.run(
            ["dot", "-Tsvg"], input=self.dot(), capture_output=True, encoding="utf-8", check=False
        )
        if done.returncode:
            raise DriverError(f"Graphviz could not draw the diagram: {done.stderr.strip()}")
        return done.stdout

    def __repr__(self) -> str:
        return self._text

    def _repr_svg_(self) -> str | None:
        return self.svg() if shutil.which("dot") else None


def diagram(*things: object, max_boxes: int = 24, max_rows: int = 8, **named: object) -> Diagram:
    """Draw buffers, trees, globals, modules, addresses or all of a context, as the device has them now.

    Each is shown under its keyword, or else under the name of the caller's variable. A graph is drawn
    alone, as its nodes and their order.
    """
    if not all(isinstance(limit, int) and limit > 1 for limit in (max_boxes, max_rows)):
        raise ArgumentError(f"max_boxes and max_rows each take 2 or more, got {max_boxes!r} and {max_rows!r}")
    if not things and not named:
        raise ArgumentError("diagram takes what to draw, such as a tree, a module or a context")
    caller = [*our_frames()][-1].f_back
    variables = caller.f_globals | dict(caller.f_locals) if caller else {}
    names = {id(value): name for name, value in variables.items() if name[:1].isalpha()}
    handles = [*((names.get(id(thing), ""), thing) for thing in things), *named.items()]
    for _, thing in handles:
        if outline := outline_if_graph(thing, max_boxes):
            if len(handles) > 1:
                raise ArgumentError("a graph is drawn alone, so give it a call of diagram to itself")
            return Diagram(graph_steps.as_text(*outline), graph_steps.as_dot(*outline))
    boxes = PointerWalk(max_boxes, max_rows).from_handles(handles)
    return Diagram(as_text.render(boxes), as_dot.render(boxes))
