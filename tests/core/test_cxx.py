import pytest

import rawcuda
from rawcuda import trees
from rawcuda.core.types.cxx import read_parameter_list, read_type
from tests.support import refused


@pytest.mark.parametrize(
    ("text", "stars", "scalar", "lanes"),
    [
        ("float const*", 1, "float32", 0),
        ("const float * __restrict__ x", 1, "float32", 0),
        ("float x[]", 1, "float32", 0),
        ("double (*) [4]", 1, "float64", 0),
        ("int&", 1, "int32", 0),
        ("int const* const*", 2, "int32", 0),
        ("long long unsigned int n", 0, "uint64", 0),
        ("unsigned n", 0, "uint32", 0),
        ("signed char", 0, "int8", 0),
        ("std::size_t n", 0, "uint64", 0),
        ("uchar4", 0, "uint8", 4),
        ("ulonglong2*", 1, "uint64", 2),
        ("__half2", 0, "float16", 2),
        ("ulonglong4_32a", 0, "uint64", 4),
        ("half4", 0, None, 0),
        ("ufloat2", 0, None, 0),
        ("long double", 0, None, 0),
        ("Span<float*, 3> span", 0, None, 0),
        ("(anonymous namespace)::Node*", 1, None, 0),
        ("float (*)(float*)", 1, None, 0),
    ],
)
def test_types(text, stars, scalar, lanes):
    found = read_type(text)
    assert (found.stars, None if found.scalar is None else found.scalar.name, found.lanes) == (
        stars,
        scalar,
        lanes,
    )


def test_the_alignment_that_a_vectors_name_states():
    names = ["double4", "double4_16a", "double4_32a"]
    assert [getattr(trees, name).alignment for name in names] == [16, 16, 32]


def test_parameter_lists():
    assert [cxx.text for cxx in read_parameter_list("Pair<int, int> p,  int (*f)(int, int)")] == [
        "Pair<int, int> p",
        "int (*f)(int, int)",
    ]
    assert read_parameter_list("") == read_parameter_list("void") == []
    for text in ("int,", "Pair<int", "*"):
        with refused(rawcuda.ArgumentError, "as C++ parameters"):
            read_parameter_list(text)
