import pytest

import rawcuda
from rawcuda import ptx
from tests.support import HEADER, KERNELS, refused

SYMBOLS = ptx.parse((KERNELS / "symbols.ptx").read_bytes())
ARGUMENTS = ptx.parse((KERNELS / "arguments.ptx").read_bytes())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("counter", 7),
        ("_ZN3sim5coeffE", 1.5),
        ("sim::coeff", 1.5),
        ("other :: coeff", 2.5),
        ("depth", 2),
        ("inner::depth", 2),
        ("hidden", 11),
        ("nameless", 13),
    ],
)
def test_a_global_is_found_by_any_unambiguous_name(name, value):
    assert SYMBOLS.globals[name].initializer == (value,)


def test_templates_and_overloads():
    assert SYMBOLS.globals["zero_of"] is SYMBOLS.globals["zero_of<int>"]
    assert SYMBOLS.kernels["overloaded(float *)"].name == "_Z10overloadedPf"
    assert ARGUMENTS.kernels["echo<unsigned int>"].parameters[1].type == "u32"


def test_keys_are_the_shortest_whole_names_that_work():
    assert {"sim::tick", "overloaded(int*)", "overloaded(float*)", "bump"} <= set(SYMBOLS.kernels)
    assert len({id(SYMBOLS.kernels[name]) for name in SYMBOLS.kernels}) == len(SYMBOLS.kernels)


def test_a_whole_name_beats_part_of_a_longer_one():
    module = ptx.parse(f"{HEADER}.global .u32 _ZN1a1xE; .global .u32 _ZN1b1a1xE; .global .u32 x;")
    assert [module.globals[name].name for name in ("x", "a::x")] == ["x", "_ZN1a1xE"]


@pytest.mark.parametrize(
    ("table", "name", "message"),
    [
        (
            SYMBOLS.globals,
            "coeff",
            "'coeff' is ambiguous in the text; it may mean 'sim::coeff', 'other::coeff'",
        ),
        (SYMBOLS.kernels, "overloaded", "it may mean 'overloaded(int*)', 'overloaded(float*)'"),
        (ARGUMENTS.kernels, "echo", "and 9 more"),
        (SYMBOLS.globals, "depth2", "no global 'depth2' in the text; did you mean 'sim::inner::depth'?"),
        (SYMBOLS.globals, "qqq", "A compiler may drop a variable that is static, const or unused"),
        (SYMBOLS.globals, 3, "no global 3 in the text"),
    ],
)
def test_a_name_that_does_not_work_is_explained(table, name, message):
    assert name not in table
    with refused(rawcuda.SymbolError, message):
        table[name]
