import json
import re

import pytest

from rawcuda import ptx
from tests.support import in_child, needs_package
from tools import build_ptx

each_source = pytest.mark.parametrize("source", build_ptx.sources(), ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def compiled():
    """The PTX of each source. A child compiles, so that later tests do not find its old NVRTC loaded."""
    script = """
        import json
        from tools.build_ptx import compile_file, sources
        print(json.dumps({str(source): compile_file(source) for source in sources()}))
    """
    return json.loads(in_child(script))


def without_call_numbers(text):
    """NVRTC numbers calls with one counter for the whole process, so the numbers depend on earlier files."""
    return re.sub(r"(// callseq |\bprototype_)\d+", r"\1", text)


@needs_package(build_ptx.COMPILER_WHEEL)
@each_source
def test_ptx_is_not_stale(source, compiled):
    committed = source.with_suffix(".ptx").read_text()
    assert without_call_numbers(committed) == without_call_numbers(compiled[str(source)]), (
        "run tools.build_ptx"
    )


@each_source
def test_a_cuda_12_0_driver_can_load_it(source):
    assert ptx.parse(source.with_suffix(".ptx").read_bytes()).version <= (8, 0)
