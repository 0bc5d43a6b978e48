"""From Python 3.14, an annotation may name a class that is not defined yet without quotes."""

import sys

import numpy as np
import pytest

import rawcuda
from rawcuda.trees import Array, Pointer, Struct, layout
from tests.support import refused

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")

# ruff: noqa: F821


def test_a_struct_points_to_itself_each_time_that_it_is_defined(ctx):
    for _ in range(2):

        class Link(Struct):
            value: np.int32
            next: Pointer[Link]

        assert ctx.upload_tree(Link(1, Link(2, None))).download().next.value == 2
        assert not hasattr(Link, "Link")


def test_two_structs_point_to_each_other(ctx):
    class Parent(Struct):
        child: Pointer[Child]

    class Child(Struct):
        age: np.int32
        parents: Array[Pointer[Parent], 2]

    assert ctx.upload_tree(Parent(Child(7, [None, None]))).download().child.age == 7


def test_a_length_is_read_when_the_struct_is_defined():
    rows = []
    for length in (1, 2):

        class Row(Struct):
            values: Array[np.int64, length]
            next: Pointer[Later]

        rows.append(Row)

    class Later(Struct):
        value: np.int32

    assert [layout(row).nbytes for row in rows] == [16, 24]


def test_a_name_that_is_never_defined_is_reported():
    class Broken(Struct):
        next: Pointer[Missing]

    with refused(rawcuda.ArgumentError, "cannot read the fields of Broken: name 'Missing' is not defined"):
        layout(Broken)
