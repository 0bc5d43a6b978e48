"""Uploads objects that point to each other, changes them in a kernel through `Body**`, and downloads them."""

from pathlib import Path

import numpy as np

import rawcuda
from rawcuda.trees import Pointer, Struct, float3


class Body(Struct):
    position: float3
    velocity: float3
    steps: np.int32
    leader: Pointer["Body"]


first = Body((0, 0, 0), (1, 0, 0), 0, None)
bodies = [first, Body((0, 1, 0), (9, 9, 9), 0, first), Body((0, 2, 0), (0, 0, 1), 0, None)]

with rawcuda.Context() as ctx:
    advance = ctx.load(Path(__file__).parents[1] / "ptx" / "objects.ptx").kernels["advance"]
    tree = ctx.upload_tree(bodies)
    advance.launch(tree, len(bodies), 2.0, grid=1, block=32)
    moved = tree.download()

    print(rawcuda.diagram(tree))  # In a notebook, leave out the print to see a picture.

assert moved[1].leader is moved[0]
assert [body.position.tolist() for body in moved] == [[2, 0, 0], [2, 1, 0], [0, 2, 2]]
print(f"the follower came back at {moved[1].position.tolist()} after {moved[1].steps} step")
