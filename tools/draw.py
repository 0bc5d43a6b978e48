"""Draws the README's picture: `python -m tools.draw`. It needs Graphviz."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import rawcuda
from rawcuda.shipped import ptx_path
from rawcuda.trees import Pointer, Struct

DOCS = Path(__file__).parents[1] / "docs"


class Node(Struct):
    """A node of the linked list in the picture."""

    id: np.int32
    next: Pointer[Node]
    samples: Pointer[np.float32]


def draw_diagram(ctx: rawcuda.Context) -> str:
    """Return the SVG of a tree and a module global that share a matrix, with one dangling pointer."""
    module, matrix = ctx.load(ptx_path("population")), ctx.upload(np.ones((1024, 20), np.float32))
    module.globals["population"].point_to(matrix)
    with ctx.alloc(64, np.float32) as scratch:
        nodes = ctx.upload_tree([Node(1, Node(2, None, scratch), matrix), np.array([4, 8, 15], np.int32)])
    return rawcuda.diagram(nodes, population=module.globals["population"]).svg()


if __name__ == "__main__":
    with rawcuda.Context(driver="auto") as context:
        (DOCS / "diagram.svg").write_text(draw_diagram(context), encoding="utf-8", newline="\n")
