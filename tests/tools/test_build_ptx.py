import pytest

from rawcuda import ptx
from tests.support import needs_package
from tools import build_ptx

each_source = pytest.mark.parametrize("source", build_ptx.sources(), ids=lambda path: path.stem)


@needs_package(build_ptx.COMPILER_WHEEL)
@each_source
def test_ptx_is_not_stale(source):
    assert source.with_suffix(".ptx").read_text() == build_ptx.compile_file(source), "run tools.build_ptx"


@each_source
def test_a_cuda_12_0_driver_can_load_it(source):
    assert ptx.parse(source.with_suffix(".ptx").read_bytes()).version <= (8, 0)
