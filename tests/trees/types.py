from __future__ import annotations

import numpy as np

from rawcuda.trees import Array, Pointer, Struct


class Node(Struct):
    value: np.int32
    next: Pointer[Node] = None
    samples: Pointer[np.float32] = None


class Path(Struct):
    origin: Point
    points: Pointer[Point]
    count: np.int32
    corners: Array[Point, 2]


class Point(Struct):
    x: np.float32
    y: np.float32


class Span(Struct):
    data: Pointer[np.float32]
    count: np.int32
