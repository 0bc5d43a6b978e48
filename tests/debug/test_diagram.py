import re
import xml.etree.ElementTree as ET

import numpy as np
import pytest

import rawcuda
from rawcuda import diagram
from tests.support import ROOT, load, needs_program, once, refused
from tests.trees.types import Node, Path, Point


def sides(drawing):
    """Each column's lines, without addresses."""
    rows = [
        line.split(" |", 1) for line in re.sub(r"( at )?0x[0-9a-f]+(, )?", "", str(drawing)).splitlines()[2:]
    ]
    return [[row[side].strip() for row in rows if row[side].strip()] for side in (0, 1)]


def test_handles_globals_tables_and_their_targets(ctx):
    module = ctx.load(ROOT / "ptx/population.ptx")
    matrix = ctx.upload(np.arange(40, dtype=np.float32).reshape(2, 20))
    module.globals["population"].point_to(matrix[1])
    tree = ctx.upload_tree([np.int32([1, 2]), None, matrix])
    assert sides(diagram(module, rows=tree)) == [
        ["module: Module", "population -> #1", "squares -> #2", "rows: Tree -> #3"],
        [
            "#1 global population -> #4 + 80 bytes",
            "#2 global squares -> null",
            "#3 void*[3]",
            "[0] -> #5",
            "[1] -> null",
            "[2] -> #4",
            "#4 float32[2, 20]: 0, 1, 2, 3, ...",
            "#5 int32[2]: 1, 2",
        ],
    ]


def test_it_shows_the_device_as_it_is_now(ctx):
    tree = ctx.upload_tree([Node(1, Node(2))])
    before = diagram(tree)
    once(load(ctx, "structures").kernels["reverse_list"], tree)
    values = [
        [line for line in sides(drawing)[1] if line.startswith("value")]
        for drawing in (before, diagram(tree))
    ]
    assert values == [["value = 1", "value = 2"], ["value = 2", "value = 1"]]


def test_embedded_structs_and_rows_of_them(ctx):
    tree = ctx.upload_tree(Path(Point(1, 2), [Point(3, 4)], 1, [Point(5, 6), Point(7, 8)]))
    assert sides(diagram(tree))[1][:10] == [
        *("#1 Path", "origin (inside) -> #2", "points -> #3", "count = 1"),
        *(
            "corners[0] (inside) -> #4",
            "corners[1] (inside) -> #5",
            "#2 Point",
            "x = 1",
            "y = 2",
            "#3 Point[1]",
        ),
    ]


def test_dangling_pointers_are_marked(ctx):
    live, gone, host = ctx.upload(np.int8([1])), ctx.alloc(2, np.float32), np.zeros(1)
    tree = ctx.upload_tree([gone])
    table = ctx.upload([live.address, host.ctypes.data, 1 << 44], np.uint64)
    gone.close()
    _successor = ctx.alloc(2, np.float32)  # a GPU gives it the same address
    host_side, device_side = sides(diagram(tree, table, gone))
    assert host_side[2] == "gone: Buffer -> DANGLING: closed"
    assert [line for line in device_side if "DANGLING" in line] == [
        "[0] -> DANGLING: closed float32[2]",
        "[1] -> DANGLING: host memory",
        "[2] -> DANGLING: unknown memory",
    ]


def test_large_structures_are_abridged_and_little_is_read(spy):
    head = None
    for value in range(5000):
        head = Node(value, head)
    with rawcuda.Context(driver=spy) as ctx:
        chain, rows = ctx.upload_tree(head), ctx.upload_tree([np.int32([row]) for row in range(5000)])
        spy.calls.clear()
        assert "next -> Node, not drawn" in sides(diagram(chain, max_boxes=3))[1]
        assert sides(diagram(rows, max_rows=4))[1][1:5] == [
            "[0] -> #2",
            "[1] -> #3",
            "... 4,997 more",
            "[4999] -> #4",
        ]
        assert 0 < spy.calls.count("cuMemcpyDtoH") < 30


def test_a_whole_context_and_a_bare_address(other_ctx):
    other_ctx.resident["table"] = other_ctx.upload_tree([other_ctx.upload(np.int8([1]))])
    address = other_ctx.upload(np.int8([2, 3])).detach()
    assert sorted(line.split(" ->")[0] for line in sides(diagram(other_ctx))[0]) == [
        "detached",
        "other_ctx: Context",
        "resident['table']",
    ]
    assert sides(diagram(address + 1)) == [["int -> #1 + 1 byte"], ["#1 int8[2]: 2, 3"]]
    other_ctx.lookup(address).close()


@needs_program("dot")
def test_the_picture_keeps_users_text_as_text(ctx):
    name = '<b>&amp; "\\N" \\ {|}'
    node = Node(1, None, gone := ctx.alloc(1, np.float32))
    node.next = Node(2, node)
    tree = ctx.upload_tree(node)
    gone.close()
    svg = diagram(**{name: tree, "two\nlines": tree})._repr_svg_()
    texts = [element.text.strip() for element in ET.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]
    assert {"host", "device", f"{name}: Tree", "'two\\nlines: Tree'", "Node", "dangling"} <= set(texts)
    assert svg.count('class="edge"') == 5


def test_without_graphviz_a_notebook_shows_the_text(ctx, monkeypatch):
    monkeypatch.setenv("PATH", "")
    drawing = diagram(ctx.alloc(0, np.int8))
    assert (drawing._repr_svg_(), repr(drawing)) == (None, str(drawing))
    with refused(rawcuda.DriverError, "needs Graphviz's `dot`"):
        drawing.svg()


@pytest.mark.parametrize(
    ("things", "options", "message"),
    [((), {}, "takes what to draw"), (("x",), {}, "got a str"), ((8,), {"max_rows": 1}, "take 2 or more")],
)
def test_bad_input(things, options, message):
    with refused(rawcuda.ArgumentError, message):
        diagram(*things, **options)
