"""Diagrams of graphs."""

import re

import rawcuda
from tests.graphs.conftest import adder, integer
from tests.support import HEADER, in_child, needs_package, needs_program, once, only_gpu, refused

EXPECTED = """\
#1 fill
#2 copy: after #1
#3 add: grid 4x2, block 1; launches[0]; after #1
#4 while_: on a buffer (int32[1]); after #2 and #3
    #5 graph
        #6 add: grid 1, block 1
    #7 if_: on a buffer (int32[1]); after #5
        #8 add: grid 1, block 1; launches[1]
#9 record an event: after #4
#10 host callback: after #9"""


def example(ctx):
    add, x, y, side = adder(ctx), integer(ctx, 0), integer(ctx, 0), ctx.create_stream(non_blocking=True)
    with ctx.capture() as inner:
        add(x, 1)
    with ctx.capture() as graph:
        x.fill(0)
        side.wait(ctx.stream)
        y.copy_from(x, stream=side)
        add(x, 1)
        ctx.stream.wait(side)
        with graph.while_(x):
            inner.launch()
            with graph.if_(y):
                add(x, -1)
        ctx.stream.record()
        ctx.stream.call(print)
    graph.launches[0].update(grid=(4, 2))
    return graph


def test_a_graph_as_text(either):
    graph = example(either)
    assert str(rawcuda.diagram(graph)) == EXPECTED
    *lines, last = str(rawcuda.diagram(graph, max_boxes=5)).splitlines()
    assert (lines, last) == (EXPECTED.splitlines()[:5], "... and more; raise max_boxes to see it")


@needs_program("dot")
def test_a_graph_as_a_picture(ctx):
    graph = example(ctx)
    whole, part = (rawcuda.diagram(graph, max_boxes=count).svg() for count in (10, 6))
    counts = [[svg.count(f'class="{kind}"') for kind in ("node", "edge", "cluster")] for svg in (whole, part)]
    assert (counts, "raise max_boxes" in part) == ([[10, 10, 3], [6, 6, 2]], True)


@needs_program("dot")
def test_a_kernels_name_stays_text(ctx):
    module = ctx.load(f"{HEADER}.visible .entry _Z4stepIiEvv() {{ ret; }}".encode())
    with ctx.capture() as graph:
        once(module.kernels["_Z4stepIiEvv"])
    assert re.search(r">step&lt;int&gt;<", rawcuda.diagram(graph).svg())


def test_empty_unfinished_and_closed_graphs(ctx, x):
    with ctx.capture() as graph, refused(ValueError, "still being captured"):
        rawcuda.diagram(graph)
    assert str(rawcuda.diagram(graph)) == "an empty graph"
    with refused(ValueError, "a graph is drawn alone"):
        rawcuda.diagram(graph, x)
    graph.close()
    with refused(rawcuda.ClosedError, "a graph was closed"):
        rawcuda.diagram(graph)


@only_gpu
@needs_package("torch")
def test_another_librarys_kernels_are_drawn(cu):
    script = """
        import torch
        ctx, x = rawcuda.Context(), torch.ones(4, device="cuda")
        with ctx.capture() as graph, torch.cuda.stream(torch.cuda.ExternalStream(graph.stream.handle)):
            x += 1
        print(rawcuda.diagram(graph))
    """
    assert re.fullmatch(r"#1 .*elementwise_kernel.*: grid 1, block \d+\n", in_child(script))
