"""bfloat16 and the 8-bit floats on the command line."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from rawcuda.core.types.dtypes import NARROW_FLOATS
from tests.support import HEADER, only_linux

VALUES = np.array([1.5, -2], ml_dtypes.bfloat16)
# This is `put(__nv_bfloat16* x, __nv_bfloat16 value)`, which sets `x[0]`.
PTX = f"""{HEADER}.visible .global .align 2 .b8 pair[4];
.visible .entry _Z3putP13__nv_bfloat16S_(.param .u64 x, .param .align 2 .b8 value[2]) {{
    .reg .b64 %x; .reg .b16 %value;
    ld.param.u64 %x, [x]; ld.param.b16 %value, [value]; st.b16 [%x], %value; ret;
}}"""


@pytest.fixture
def put(cu, command):
    Path("k.ptx").write_text(PTX)
    return lambda *words: command("run", "k.ptx", "put", *words)


def saved(name):
    array = np.load(name)
    assert array.dtype == NARROW_FLOATS["bfloat16"]
    return array.view(ml_dtypes.bfloat16).tolist()


@pytest.mark.parametrize("number", ["0.25", "bfloat16:0.25", "float16:0.25"])
def test_numbers_and_new_buffers(put, number):
    assert put("zeros:bfloat16:2", number, "--save", "1=out.npy")[0] == 0
    assert saved("out.npy") == [0.25, 0]


@pytest.mark.parametrize(
    ("array", "word"),
    [
        (VALUES, "bfloat16:in.npy"),
        (VALUES.view(np.uint16), "bfloat16:in.npy"),
        (VALUES.view(np.uint16).astype(">u2"), "bfloat16:in.npy"),
        (VALUES.view(NARROW_FLOATS["bfloat16"]), "bfloat16:in.npy"),
        (VALUES.view(NARROW_FLOATS["bfloat16"]), "in.npy"),
    ],
)
def test_files_go_in_and_come_out_with_their_type(put, array, word):
    np.save("in.npy", array)
    assert put(word, 3, "--set", f"pair={word}", "--save", "1=out.npy", "--save", "pair=pair.npy")[0] == 0
    assert saved("out.npy") == [3, -2]
    assert np.load("pair.npy").tobytes() == VALUES.tobytes()


def test_mistakes_name_their_cause(put):
    np.save("half.npy", np.float16([1]))
    np.save("e5m2.npy", np.ones(1, ml_dtypes.float8_e5m2))
    for words, message in [
        (("half.npy", 1), "takes bfloat16"),
        (("bfloat16:half.npy", 1), "half.npy holds float16, and not the bits of bfloat16"),
        (("e5m2.npy", 1), "name the file as float8_e5m2:FILE.npy"),
        (("zeros:bfloat16:1", "float8_e4m3fn:1e4"), "takes float8_e4m3fn, which 10000.0 overflows"),
    ]:
        status, _, complaint = put(*words)
        assert (status, message in complaint, complaint.count("\n")) == (1, True, 1), complaint


def test_inspect_shows_the_types(put, command):
    (kernel,) = json.loads(command("inspect", "k.ptx", "--json")[1])["kernels"]
    assert (kernel["signature"], kernel["parameter_bytes"]) == ("put(__nv_bfloat16*, __nv_bfloat16)", [8, 2])


@only_linux
def test_a_kept_entry_keeps_its_type(cu, command):
    np.save("in.npy", np.ones(3, ml_dtypes.float8_e5m2).view(np.uint8))
    assert command("keep", "put", "w", "float8_e5m2:in.npy")[0] == 0
    assert "float8_e5m2[3]" in command("keep", "ls")[1]
    assert command("keep", "get", "w", "out.npy")[0] == 0
    assert np.load("out.npy").dtype == NARROW_FLOATS["float8_e5m2"]
    assert np.load("out.npy").view(ml_dtypes.float8_e5m2).tolist() == [1, 1, 1]
