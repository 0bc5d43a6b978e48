import contextlib
import re
import struct
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rawcuda
from rawcuda import ptx
from rawcuda.ptx.syntax import Block, Directive, Group, Instruction, Label, Location, Memory, Name
from tests.support import HEADER, KERNELS, ROOT, needs_program, refused

SAMPLE = Path(__file__).with_name("syntax.ptx")
TEXT = SAMPLE.read_text()


@pytest.fixture(scope="module")
def sample():
    return ptx.parse(TEXT)


def read_everything(module):
    for function in [*module.kernels.values(), *module.functions.values()]:
        assert function.has_body == (function._body is not None)
        yield function.parameters, function.results, function.directives
    for variable in module.globals.values():
        yield variable.nbytes, variable.initializer


@needs_program("ptxas")
def test_the_sample_is_real_ptx(tmp_path):
    assert subprocess.call(["ptxas", "-arch=sm_90a", SAMPLE, "-o", tmp_path / "out"]) == 0


def test_header(sample):
    assert sample[:3] == ((8, 1), ("sm_90a",), 64)
    assert sample.files == {1: "/src/a{b.cu"}
    assert ptx.parse(".version 3.1\n.target sm_30, debug\n")[:3] == ((3, 1), ("sm_30", "debug"), None)


@pytest.mark.parametrize(
    ("name", "space", "kind", "shape", "nbytes", "initializer"),
    [
        ("dynamic", "shared", "b8", (0,), None, None),
        ("managed", "global", "u32", (), 4, (5,)),
        ("tentative", "global", "u32", (), 4, None),
        ("one", "const", "f32", (), 4, (1.0,)),
        ("texture", "global", "texref", (), None, None),
        ("_$_str", "global", "b8", (4,), 4, (104, 105)),
        ("$str$1", "global", "b8", (3,), 3, (1, 2, 3)),
        ("grid", "global", "s32", (3, 2), 24, (1, 0, -2, 16)),
        ("half", "global", "f64", (), 8, (0.5,)),
        ("quarter", "global", "f64", (), 8, (0.25,)),
        ("pair", "global", "u16", (2,), 4, (8, 3)),
        ("pointers", "global", "u64", (3,), 24, (Name("managed", 4, generic=True), Name("twice"), 22)),
        (
            "packed",
            "global",
            "u8",
            (2,),
            2,
            tuple(Name("managed", generic=True, mask=m) for m in (255, 65280)),
        ),
    ],
)
def test_globals(sample, name, space, kind, shape, nbytes, initializer):
    found = sample.globals[name]
    assert (found.space, found.type, found.shape, found.nbytes) == (space, kind, shape, nbytes)
    assert found.initializer == initializer


def test_what_else_a_declaration_says(sample):
    variables = sample.globals
    assert [name for name in variables if variables[name].managed] == ["managed"]
    assert [name for name in variables if variables[name]._holds_addresses] == ["pointers", "packed"]
    linkages = [variables[name].linkage for name in ("dynamic", "tentative", "one", "grid", "half")]
    assert linkages == ["extern", "common", "weak", "visible", None]
    assert [variables[name].alignment for name in ("dynamic", "grid", "pair")] == [16, 4, 4]


def test_parameter_layout(sample):
    found = [
        (p.name, p.type, p.offset, p.nbytes, p.alignment, p.target_alignment)
        for p in sample.kernels["everything"].parameters
    ]
    assert found == [
        ("plain", "u64", 0, 8, 8, None),
        ("pointer", "u64", 8, 8, 8, 1),
        ("small", "u8", 16, 1, 1, None),
        ("vector", "b8", 32, 16, 16, None),
        ("real", "f32", 48, 4, 4, None),
    ]
    assert sample.kernels["empty"].parameters == sample.kernels["listless"].parameters == ()


def test_functions(sample):
    assert list(sample.kernels) == ["everything", "empty", "listless"]
    assert sample.kernels["everything"].directives == {"maxntid": (256, 1, 1), "minnctapersm": (2,)}
    assert sample.kernels["empty"].directives == {"reqntid": (32,)}
    assert {name: function.has_body for name, function in sample.functions.items()} == {
        "vprintf": False,
        "twice": True,
    }
    assert [result.name for result in sample.functions["twice"].results] == ["result"]


@pytest.mark.parametrize("ending", [";", ""])
def test_a_bodiless_kernel(ending):
    module = ptx.parse(f"{HEADER}.extern .entry far(.param .u32 n){ending}\n.entry near() {{ ret; }}")
    assert {name: kernel.has_body for name, kernel in module.kernels.items()} == {"far": False, "near": True}


@pytest.mark.parametrize(
    "following",
    ['.file 1 "a.cu"', ".common .global .u32 x;", ".section .debug_str { .b8 0 }", ".alias g, f;", ""],
)
def test_a_prototype_needs_no_semicolon(following):
    """The compilers of CUDA 3.1 to 4.0 write none, and ptxas still accepts that."""
    head = ".visible .func (.param .s32 r) f (.param .s32 a)"
    module = ptx.parse(f"{HEADER}{head}\n{following}\n{head} {{ ret; }}\n.entry k {{ exit; }}")
    assert (list(module.kernels), module.functions["f"].has_body) == (["k"], True)
    assert module.files == ({1: "a.cu"} if ".file" in following else {})
    assert [x.linkage for x in module.globals.values()] == ["common"] * (".common" in following)


def test_no_regex_has_a_possessive_group():
    """CPython before 3.11.5 matches those wrongly. An atomic group around a greedy one means the same."""
    possessive_group = re.compile(r"(?<!\\)\)(?:[*+?]|\{+[\d,]+\}+)\+")
    assert possessive_group.search("(?:ab)*" + "+")
    sources = [path for folder in ("rawcuda", "tools", "examples") for path in (ROOT / folder).rglob("*.py")]
    assert [path for path in sources if possessive_group.search(path.read_text())] == []


def test_a_body(sample):
    statements = sample.kernels["everything"]._body.statements
    declared = [(v.name, v.space, v._register_count) for v in statements if isinstance(v, ptx.Variable)]
    assert declared == [
        ("%p", "reg", 3),
        ("%r", "reg", 4),
        ("%rd", "reg", 3),
        ("named", "reg", None),
        ("tile", "shared", None),
    ]
    _, load, store, shuffle, branch, *_ = (s for s in statements if isinstance(s, Instruction))
    vector = Group("{", (Name("%r1"), Name("%r2")))
    assert load[:6] == (
        "ld",
        ("global", "v2", "u32"),
        (vector, Memory("%rd2", -108)),
        None,
        47,
        Location(1, 12),
    )
    assert (store.modifiers, store.location) == (("shared::cta", "u32"), (1, 13))
    assert shuffle.operands == (Group("|", (Name("%r1"), Name("%p2"))), Name("%r2"), 1, 31, -1)
    assert branch.guard == Name("%p2", negated=True)
    assert statements[-3:-1] == (Directive("pragma", '"nounroll"'), Label("$L__done"))
    call = next(s for s in statements if isinstance(s, Block)).statements[-1]
    assert call.operands == (
        Group("(", (Name("retval0"),)),
        Name("named"),
        Group("(", (Name("param0"),)),
        Name("shape"),
    )


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("-7 / 2", -3),
        ("1 + 2 << 3", 24),
        ("~0 & 6 | 1", 7),
        ("2 > 1 ? 10 : 20", 10),
        ("1.5e1", 15),
        ("7U", 7),
    ],
)
def test_constant_expressions(expression, value):
    assert ptx.parse(f"{HEADER}.global .s32 x = {expression};").globals["x"].initializer == (value,)


def test_a_signalling_nan_keeps_its_bits():
    (value,) = ptx.parse(f"{HEADER}.global .f32 x = 0f7F800001;").globals["x"].initializer
    assert struct.pack(">I", value.bits).hex() == "7f800001"


def test_bodies_are_read_only_when_asked():
    kernel = ptx.parse(f"{HEADER}.entry k(.param .u32 n) {{\n ? }}").kernels["k"]
    assert kernel.parameters[0].nbytes == 4
    with refused(rawcuda.ImageError, "line 5: expected an instruction"):
        _ = kernel._body


BANNER = "\nFatbin ptx code:\n================\narch = sm_52\ncode version = [8,0]\nhost = linux\n\n"
SAVED = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "bom in a str": "\ufeff" + TEXT,
    "terminated": TEXT.encode() + b"\0",
    "no last newline": TEXT.rstrip(),
    "latin-1 comment": TEXT.replace("a comment", "déjà vu").encode("latin-1"),
    "no-break spaces": TEXT.replace("    ", "\xa0 "),
    "cuobjdump": BANNER + TEXT + BANNER.replace("ptx", "elf"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(sample, form):
    module = ptx.parse(SAVED[form])
    assert list(read_everything(module)) == list(read_everything(sample))
    last = module.kernels["everything"]._body.statements[-1]
    assert last.line == 66 + (BANNER.count("\n") if form == "cuobjdump" else 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the text is not PTX, a cubin or a fatbin: it is empty"),
        ("__global__ void k() {}", "it looks like CUDA C++; compile it first"),
        (HEADER.encode("utf-16"), "it looks like PTX saved as UTF-16; save it as UTF-8"),
        ("// .version 8.0", "it has no .version directive"),
        (".version 8.0\n", "line 1: expected .version and then .target"),
        (HEADER + HEADER, "line 4: a second module begins here"),
        (BANNER + HEADER + BANNER + HEADER, "line 18: a second module begins here"),
        (HEADER + ".entry k() {\n{ ret; }", "line 4: this brace is never closed; was the file cut short?"),
        (HEADER + ".entry k(.param .u32 a", "line 4: expected the body of k"),
        (HEADER + ".global .u32 x\n.global .u32 y;", "line 5: expected ';' after the declaration of x"),
        (HEADER + ".global x;", "line 4: expected a declaration"),
        (HEADER + ".global .u32 x[n];", "line 4: cannot read the length of x"),
        (HEADER + ".global .u32 x[1] = {1, 2};", "line 4: the initialiser does not fit x"),
        (HEADER + ".entry k(.param a) {}", "line 4: cannot read this parameter"),
        (HEADER + ".entry k() { add.u32 a, b c; }", "cannot read the operands: unexpected 'c'"),
        (HEADER + ".global .u32 x = 1 / 0;", "cannot read the operands"),
        (HEADER + ".global .u32 x = " + "(" * 999 + "1;", "they nest more than 100 deep"),
        (HEADER + ".entry k() " + "{" * 999 + "}" * 999, "scopes nest more than 100 deep"),
    ],
)
def test_bad_text_is_explained(text, message):
    with refused(rawcuda.ImageError, message):
        list(read_everything(ptx.parse(text)))


def test_a_path_is_not_text():
    with refused(rawcuda.ArgumentError, "parse takes PTX text as str or bytes, not "):
        ptx.parse(SAMPLE)


@given(st.integers(0, len(TEXT)), st.integers(0, 12), st.text('{}()[];,."/*=@|-0x%a \n', max_size=4))
def test_damage_gives_only_our_own_error(start, length, insert):
    with contextlib.suppress(rawcuda.ImageError):
        assert list(read_everything(ptx.parse(TEXT[:start] + insert + TEXT[start + length :]))) is not None


@needs_program("nvcc")
@pytest.mark.parametrize("flags", [["-O3", "-lineinfo"], ["-G"], ["-rdc=true"]])
def test_nvcc_output_has_the_same_names_as_nvrtcs(flags, tmp_path):
    subprocess.run(
        ["nvcc", "-w", "-ptx", *flags, KERNELS / "symbols.cu", "-o", tmp_path / "out.ptx"], check=True
    )
    ours, theirs = (ptx.parse(path.read_bytes()) for path in (KERNELS / "symbols.ptx", tmp_path / "out.ptx"))
    assert list(read_everything(theirs))
    assert set(theirs.kernels) == set(ours.kernels)
    assert {name: theirs.globals[name].nbytes for name in ours.globals} == {
        n: v.nbytes for n, v in ours.globals.items()
    }


@pytest.mark.parametrize(("literal", "value"), [("0x80", 128), ("128U", 128), ("010", 8), ("0b100", 4)])
def test_integers_are_spelled_as_in_c_everywhere(literal, value):
    module = ptx.parse(
        f"{HEADER}.global .align {literal} .u8 x[{literal}][WARP_SZ]; .entry k() .reqntid {literal}, 2 "
        f"{{ ret; }}"
    )
    assert (module.globals["x"].shape, module.globals["x"].alignment) == ((value, 32), value)
    assert module.kernels["k"].directives == {"reqntid": (value, 2)}


@pytest.mark.parametrize(
    ("written", "path"),
    [
        (r"/home/Jos\303\251/k.cu", "/home/José/k.cu"),
        (r"C:\2023\\303\\251\k.cu", r"C:\2023\\303\\251\k.cu"),
        ("C:\\kernels\\", "C:\\kernels\\"),
    ],
)
def test_escapes_in_the_path_of_a_file(written, path):
    description = ptx.parse(f'{HEADER}.file 1 "{written}"\n.global .u32 after;')
    assert (description.files, list(description.globals)) == ({1: path}, ["after"])
