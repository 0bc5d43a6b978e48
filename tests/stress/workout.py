"""One short program that uses nearly every feature, and checks its own results."""

import numpy as np

from tests.support import KERNELS, ROOT, once


def workout(ctx):
    module, side = ctx.load(ROOT / "ptx/population.ptx"), ctx.create_stream(non_blocking=True)
    matrix, pool = ctx.upload(np.ones((2, 20), np.float32), pitched=True), ctx.create_pool()
    module.globals["population"].point_to(matrix)
    module.globals["increment"].write(2)
    step = module.kernels["step"].prepare(elements=2)
    step(2, matrix.pitch_elements)
    with ctx.capture() as graph:
        step(1, matrix.pitch_elements)
    graph.launches[0].update(2, matrix.pitch_elements)
    side.wait(ctx.stream)
    graph.launch(stream=side)

    pinned, called = ctx.pinned((2, 20), np.float32), []
    matrix.download_async(pinned, stream=side)
    side.call(called.append, 1)
    side.record().synchronize()
    assert (pinned.max(), pinned.min(), called) == (5, 5, [1])

    with pool.upload(np.int32([0])) as cell, ctx.register(np.zeros(1024, np.int32)) as registered:
        linked = ctx.link(KERNELS / "linked_main.ptx", KERNELS / "linked_helper.ptx")
        once(linked.kernels["apply"], cell, 7)
        registered[:1].copy_from(cell)
        assert registered.as_array()[0] == 1121
    managed = ctx.alloc_managed(3, np.float64)
    managed.fill(1.5)
    managed.prefetch()
    assert ctx.upload_tree([managed]).download()[0].download().tolist() == [1.5] * 3
    matrix.__dlpack__()
