import subprocess
from typing import Annotated

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import rawcuda
from rawcuda import trees
from rawcuda.trees import Array, Pointer, Struct, alignas, float4, layout
from tests.support import needs_program, refused
from tests.trees.types import Node, Path

SCALARS = {"bool": bool, "char": np.int8, "short": np.int16, "unsigned": np.uint32, "long long": np.int64}
SCALARS |= {"__half": np.float16, "float": np.float32, "double": np.float64, "cuFloatComplex": np.complex64}
SCALARS |= {"cuDoubleComplex": np.complex128, "void*": Pointer[None]}
BASES = [
    "char",
    "uchar",
    "short",
    "ushort",
    "int",
    "uint",
    "long",
    "ulong",
    "longlong",
    "ulonglong",
    "float",
    "double",
]
C_TYPES = SCALARS | {
    name: getattr(trees, name) for name in ["half2", *(f"{b}{n}" for b in BASES for n in (1, 2, 3, 4))]
}


def declare(name, hints, **options):
    return type(name, (Struct,), {"__annotations__": hints}, **options)


@st.composite
def declarations(draw):
    """Random structs, which may embed earlier ones, as C++ that asserts our layout of them."""
    types, lines = dict(C_TYPES), []
    for number in range(40):
        hints, members, least = {}, [], draw(st.sampled_from([1, 1, 1, 64]))
        for index in range(draw(st.integers(0, 5))):
            name = draw(st.sampled_from(list(types)))
            length, extra = draw(st.sampled_from([0, 0, 3])), draw(st.sampled_from([0, 0, 0, 64]))
            hint = Array[types[name], length] if length else types[name]
            hints[f"f{index}"] = Annotated[hint, alignas(extra)] if extra else hint
            members.append(f"alignas({extra}) {name} f{index}{f'[{length}]' * bool(length)};")
        found = layout(types.setdefault(name := f"S{number}", declare(name, hints, alignas=least)))
        lines.append(f"struct alignas({least if least > 1 else 0}) {name} {{ {' '.join(members)} }};")
        claims = [f"sizeof({name}) == {found.nbytes}", f"alignof({name}) == {found.alignment}"]
        claims += [f"offsetof({name}, {field}) == {offset}" for field, offset in found.offsets.items()]
        lines += [f"static_assert({claim});" for claim in claims]
        assert found.dtype.itemsize == found.nbytes
    return lines


@needs_program("nvcc")
@settings(max_examples=4, phases=[Phase.generate])
@given(declarations())
def test_layouts_match_nvcc(tmp_path, lines):
    for name, hint in C_TYPES.items():
        alone = layout(declare("Alone", {"only": hint}))
        lines.append(
            f"static_assert(sizeof({name}) == {alone.nbytes} && alignof({name}) == {alone.alignment});"
        )
    source = tmp_path / "layouts.cu"
    source.write_text(
        "\n".join(["#include <cstddef>", "#include <cuComplex.h>", "#include <cuda_fp16.h>", *lines])
    )
    done = subprocess.run(
        ["nvcc", "-w", "-ptx", source, "-o", tmp_path / "out"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_layout_prints_as_a_table():
    class Particle(Struct):
        alive: bool
        position: float4
        weights: Array[np.float32, 2, 3]
        next: Pointer["Particle"]
        count: np.int16

    assert str(layout(Particle)).splitlines() == [
        "struct Particle: 80 bytes, aligned to 16",
        "offset  size",
        "     0     1  alive: bool",
        "     1    15  (padding)",
        "    16    16  position: float4",
        "    32    24  weights: float32[2][3]",
        "    56     8  next: Particle*",
        "    64     2  count: int16",
        "    66    14  (padding)",
    ]


def test_structs_in_one_function_can_name_each_other():
    class Parent(Struct):
        child: Pointer["Child"]

    class Child(Struct):
        parent: Pointer[Parent]

    assert "child: Child*" in str(layout(Parent))
    assert layout(Path).dtype["corners"].shape == (2,)


@pytest.mark.parametrize(
    ("hint", "message"),
    [
        (int, "Bad.field: int is no C type; use a NumPy number such as np.int32"),
        (Pointer[float], "float is no C type"),
        ("Nowhere", "cannot read the fields of Bad: name 'Nowhere' is not defined"),
        ("Bad", "Bad contains itself; use Pointer['Bad']"),
        (Array[np.int8, 0], "an Array has a type and then positive lengths"),
        (Array[Node, 2, 2], "an Array of pointers or structs has one length"),
        (Annotated[np.int8, alignas(3)], "alignas takes a power of two up to 256, got 3"),
    ],
)
def test_bad_declarations(hint, message):
    bad = declare("Bad", {"field": hint})
    for _ in range(2):
        with refused(rawcuda.ArgumentError, message):
            layout(bad)


def test_instances():
    node = Node(1, samples=[2])
    node.next = node
    assert repr(node) == "Node(value=1, next=<Node>, samples=<list of 1>)"
    for mistake, message in [
        (lambda: setattr(node, "nxt", None), "Node has no field 'nxt'; it has value, next, samples"),
        (lambda: Node(1, value=2), "Node got two values for 'value'"),
        (lambda: Node(1, 2, 3, 4), "Node has 3 fields, got 4 values"),
        (lambda: type("Derived", (Node,), {}), "Derived cannot inherit fields"),
        (Struct, "Struct itself has no fields; declare a subclass"),
        (lambda: layout(node), "layout takes a subclass of Struct"),
    ]:
        with refused(rawcuda.ArgumentError, message):
            mistake()
