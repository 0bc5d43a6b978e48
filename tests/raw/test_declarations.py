"""The generated declarations, against the header, a C compiler and cuda-python."""

import ctypes
import enum
import re
import subprocess

import pytest

from rawcuda import raw
from rawcuda.raw.declare import Declaration
from rawcuda.raw.generated import constants, enums, structs
from rawcuda.raw.generated.functions import Functions
from tests.support import needs_package, needs_program

DECLARATIONS = {name: value for name, value in vars(Functions).items() if isinstance(value, Declaration)}
RECORDS = {
    name: value
    for name in structs.__all__
    if issubclass(value := getattr(structs, name), ctypes.Structure | ctypes.Union)
}


@needs_package("libclang")
@needs_package("nvidia-cuda-runtime")
def test_generated_files_have_not_drifted():
    from tools.bindings import generate

    stale = [path.name for path, source in generate().items() if path.read_text() != source]
    assert not stale, "run `python -m tools.bindings`"


def members(record, path="", offset=0):
    """Yield each member's C designator, offset and size, through nested records."""
    for name, kind in record._fields_:
        start = offset + getattr(record, name).offset
        anonymous = name in getattr(record, "_anonymous_", ())
        if not anonymous:
            yield path + name, start, ctypes.sizeof(kind)
        if issubclass(kind, ctypes.Structure | ctypes.Union):
            yield from members(kind, path if anonymous else f"{path}{name}.", start)


@needs_program("gcc")
@needs_package("nvidia-cuda-runtime")
def test_layouts_and_constants_match_gcc(tmp_path):
    from importlib import metadata

    claims = [f"sizeof({name}) == {ctypes.sizeof(getattr(structs, name))}" for name in structs.__all__]
    for name, record in RECORDS.items():
        claims.append(f"_Alignof({name}) == {getattr(record, '_alignment_', ctypes.alignment(record))}")
        for member, offset, size in members(record):
            claims.append(
                f"offsetof({name}, {member}) == {offset} && sizeof((({name}*)0)->{member}) == {size}"
            )
    claims += [f"sizeof({name}) == sizeof(int)" for name in enums.__all__]
    # pytest rewrites a plugin's whole package, and leaves names such as "@pytest_ar" in it.
    claims += [f"(long long)({name}) == {n}" for name, n in vars(constants).items() if name[0].isalpha()]
    assert len(claims) > 2500

    source = tmp_path / "claims.c"
    lines = [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    source.write_text("\n".join(["#include <stddef.h>", "#include <cuda.h>", *lines]))
    include = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    done = subprocess.run(["gcc", "-fsyntax-only", f"-I{include}", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_enum_values_match_cuda_python():
    theirs = pytest.importorskip("cuda.bindings.driver")
    compared = 0
    for name in enums.__all__:
        # They leave out `_v1` aliases, and their 13.0 has lost the members of one enum.
        their_enum = getattr(theirs, name, None)
        if not getattr(their_enum, "__members__", None):
            continue
        for member, value in getattr(raw, name).__members__.items():
            # The counts grow with each release.
            if not re.search("_(MAX|COUNT|NUM_OPTIONS|NUM_INPUT_TYPES)$", member):
                assert int(getattr(their_enum, member)) == value, member
                compared += 1
    assert compared > 850


def test_function_names_match_cuda_python():
    theirs = pytest.importorskip("cuda.bindings.driver")
    from importlib.metadata import version

    their_names = {name for name in dir(theirs) if re.match(r"cu[A-Z]", name)}
    ours = {name for name in DECLARATIONS if not re.search(r"_v\d{4,}$", name)}
    assert ours - their_names <= {"cuGraphInstantiateWithFlags", "cuCtxGetDevice_v2", "cuCtxSynchronize_v2"}
    if version("cuda-bindings").startswith("13.0."):
        other_headers = re.compile(
            r"cu(Graphics)?(GL|EGL|VDPAU|Profiler|ResourceGetMappedEgl)|cuEventCreateFromEGL"
        )
        assert {name for name in their_names - ours if not other_headers.match(name)} == set()


@pytest.mark.parametrize(
    ("name", "symbol", "version", "count"),
    [
        ("cuMemAlloc", "cuMemAlloc", 3020, 2),
        ("cuCtxCreate", "cuCtxCreate", 12050, 4),
        ("cuCtxCreate_v11040", "cuCtxCreate", 11040, 5),
        ("cuCtxCreate_v3020", "cuCtxCreate", 3020, 3),
        ("cuCtxSynchronize", "cuCtxSynchronize", 2000, 0),
        ("cuCtxSynchronize_v2", "cuCtxSynchronize", 13000, 1),
        ("cuMemAdvise_v8000", "cuMemAdvise", 8000, 4),
        ("cuEventElapsedTime_v2000", "cuEventElapsedTime", 2000, 3),
        ("cuGraphInstantiate", "cuGraphInstantiateWithFlags", 11040, 3),
    ],
)
def test_a_declaration_is_tied_to_its_version(name, symbol, version, count):
    declared = DECLARATIONS[name]
    assert (declared.symbol, declared.version, len(declared.argtypes)) == (symbol, version, count)


def test_handles_and_uuids_keep_their_zero_bytes():
    data = bytes([1, 0, 2]).ljust(64, b"\7")
    assert bytes(raw.CUipcMemHandle.from_buffer_copy(data).reserved) == data
    assert bytes(raw.CUuuid.from_buffer_copy(data).bytes) == data[:16]


def test_a_misspelled_field_is_an_error():
    with pytest.raises(AttributeError):
        raw.CUlaunchConfig().gridDimx = 1


def test_anonymous_members_are_reached_as_in_c():
    parameters = raw.CUstreamBatchMemOpParams()
    parameters.waitValue.value64 = 2**32 + 5
    assert parameters.waitValue.value == 5


def test_a_tensor_map_is_allocated_aligned():
    maps = [raw.CUtensorMap() for _ in range(20)]
    assert {ctypes.addressof(tensor_map) % 128 for tensor_map in maps} == {0}


def test_every_name_is_an_attribute_of_raw():
    assert issubclass(raw.CUresult, enum.IntEnum)
    assert raw.CUresult(raw.CUDA_ERROR_NOT_FOUND).name == "CUDA_ERROR_NOT_FOUND"
    assert {"load", "Api", "CUlimit", "CUDA_MEMCPY2D", "CU_STREAM_LEGACY"} <= set(dir(raw))
    assert all(hasattr(raw, name) for name in raw.__all__)
    assert not hasattr(raw, "CUnothing")
