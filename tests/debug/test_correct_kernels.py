"""Real programs, from several compilers, give the same results when rewritten, and no report."""

import pytest

import rawcuda
from tests.cpu import test_programs as programs
from tests.cpu.test_programs import (  # noqa: F401
    test_a_kernel_that_works_in_place,
    test_atomics,
    test_clang,
    test_forms_that_only_hand_written_ptx_has,
    test_malloc_gives_null_when_the_heap_is_full,
    test_numba,
    test_the_shipped_matrix_kernels_at_a_ragged_size,
    test_threads_that_wait_for_each_other,
    test_triton,
)
from tests.debug.support import rewriting
from tests.support import needs_program

_contexts = {}


@pytest.fixture
def ctx(cu):
    """One for each driver, so that each large module is rewritten once."""
    if cu not in _contexts:
        _contexts[cu] = rawcuda.Context(driver=rewriting(cu))
    return _contexts[cu]


@pytest.fixture(params=["nvrtc", pytest.param("nvcc -G", marks=needs_program("nvcc"))])
def kernels(request, ctx):
    return programs.loaded(ctx, request.param).kernels


@needs_program("nvcc")
@pytest.mark.parametrize(
    ("cu", "compiler"), [("cuda", "nvcc -O3"), ("cuda", "nvcc -G"), ("cpu", "nvcc -O3")], indirect=["cu"]
)
def test_the_toolkits_own_headers(ctx, compiler):
    """Without optimisation, the rewritten kernels would take the CPU driver too long."""
    programs.test_the_toolkits_own_headers(ctx, compiler)
