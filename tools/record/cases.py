"""The instruction cases. Each is a little PTX that computes `d` from the inputs `a`, `b`, `c` and `e`.

A case may use the predicate `p`, the 16-bit `g` and `h`, the 32-bit `t` and the 64-bit `w`.
`global_slot` and `shared_slot` are the generic addresses of 8 bytes that belong to the thread.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple


class Case(NamedTuple):
    """The PTX of one case, and the kinds of its result and operands. `values.py` defines the kinds."""

    text: str
    result: str
    operands: tuple[str, ...]


def expand_braces(pattern: str) -> Iterator[str]:
    """Yield every way to choose one alternative from each pair of braces, as in `add{.sat|}.{s|u}32`."""
    parts = re.split(r"\{([^{}]*\|[^{}]*)\}", pattern)
    choices = [part.split("|") if index % 2 else [part] for index, part in enumerate(parts)]
    return map("".join, itertools.product(*choices))


def cases(pattern: str, kinds: str) -> Iterator[Case]:
    """Yield the cases of a pattern. If it is only an opcode, its operands are added.

    `kinds` lists the kind of the result, and then those of the operands. In it, T stands for the
    instruction's last type, D for the type before that, and W for T at twice the width.
    """
    for text in expand_braces(pattern):
        types = re.findall(r"\.((?:[bsuf]|bf)\d+(?:x2)?)\b", text.split()[0])
        last = types[-1] if types else ""
        wide = re.sub(r"\d+", lambda bits: str(2 * int(bits[0])), last)
        named = {"T": last, "D": types[-2] if len(types) > 1 else "", "W": wide}
        result, *operands = (named.get(kind, kind) for kind in kinds.split())
        instruction = text if " " in text else f"{text} {', '.join('dabce'[: len(operands) + 1])}"
        yield Case(instruction, result, tuple(operands))


INTEGER, BITS, ROUND = "{s|u}{16|32|64}", "b{16|32|64}", "{rn|rz|rm|rp}"
ANY_INTEGER, HALVES = "{s|u}{8|16|32|64}", "{f16|f16x2|bf16|bf16x2}"
FLOAT_TESTS = "{eq|ne|lt|le|gt|ge|equ|neu|ltu|leu|gtu|geu|num|nan}"
# This sets `t` to the mask of the half of its warp that the thread is in.
HALF_WARP = "mov.u32 t, %laneid; setp.lt.u32 p, t, 16; selp.b32 t, 0xffff, 0xffff0000, p;"
# This fills shared memory, and points `w` at one of the 16 rows in this warp's part of it.
MATRIX_ROWS = (
    "st.b64 [shared_slot], a; bar.sync 0; mov.u32 t, %laneid; mad.wide.s32 w, t, -8, shared_slot; "
    "not.b32 t, t; and.b32 t, t, 15; mad.wide.u32 w, t, 16, w;"
)

# These set the carry flag. T is replaced by a type and a result. An instruction that also reads the flag is
# tried after both an addition and a subtraction.
SETS_CARRY = (
    "{add|sub}.cc.T a, b",
    "mad.{lo|hi}.cc.T a, b, c",
    "{add|sub}.cc.T c, e; {addc|subc}.cc.T a, b",
    "{add|sub}.cc.T c, e; madc.{lo|hi}.cc.T a, b, c",
)

FAMILIES: dict[str, list[tuple[str, str]]] = {
    "integer": [
        (f"{{add|sub|mul.lo|mul.hi|div|rem|min|max}}.{INTEGER}", "T T T"),
        ("{add.sat|sub.sat|min.relu|max.relu}.s32", "T T T"),
        ("{add|min|max}.{s|u}16x2", "T T T"),
        ("{min|max}.relu.s16x2", "T T T"),
        ("mul.wide.{s|u}{16|32}", "W T T"),
        ("mad.wide.{s|u}{16|32}", "W T T W"),
        (f"{{mad.lo|mad.hi|sad}}.{INTEGER}", "T T T T"),
        ("{mad|mad24}.hi.sat.s32", "T T T T"),
        ("mul24.{lo|hi}.{s|u}32", "T T T"),
        ("mad24.{lo|hi}.{s|u}32", "T T T T"),
        ("{abs|neg}.s{16|32|64}", "T T"),
        ("{dp4a|dp2a.lo|dp2a.hi}.{s|u}32.{s|u}32", "b32 b32 b32 b32"),
    ],
    "video": [
        (
            "v{add|sub|avrg|absdiff|min|max}{2|4}.{u32.u32.u32|s32.s32.s32.sat|u32.s32.u32.add}",
            "b32 b32 b32 b32",
        ),
        ("vset{2|4}.{u32.u32.lt|s32.s32.ge|u32.s32.ne.add}", "b32 b32 b32 b32"),
    ],
    "carry": [
        ("add.cc.u{32 t|64 w}, a, b; addc.u32 d, 0, 0", "b32 T T"),
        ("sub.cc.u{32 t|64 w}, a, b; subc.u32 d, 0, 0", "b32 T T"),
        ("add.cc.s32 t, a, b; addc.cc.s32 t, c, e; addc.s32 d, t, t", "T T T T T"),
        ("sub.cc.s64 w, a, b; subc.cc.s64 w, c, e; subc.s64 d, w, a", "T T T T T"),
        ("mad.{lo|hi}.cc.{s|u}32 t, a, b, c; madc.{lo|hi}.cc.u32 t, a, e, t; addc.u32 d, t, t", "T T T T T"),
        ("mad.lo.cc.u64 w, a, b, c; madc.hi.{s|u}64 d, a, b, e", "T T T T T"),
        # These pair every instruction that sets the flag with every one that reads it, at both widths.
        *(
            (f"{sets.replace('T', f'{kind} {temporary},')}; {reads}", f"b32 {' '.join([kind] * 4)}")
            for kind, temporary in [("u32", "t"), ("s64", "w")]
            for sets in SETS_CARRY
            for reads in ("{addc|subc}.u32 d, 7, 0", "madc.{lo|hi}.u32 d, 0x10000, 0x10003, 7")
        ),
        *(
            (f"{{add|sub}}.cc.{kind} d, a, b; {reads}", " ".join([kind] * 5))
            for kind in ("s32", "u64")
            for reads in (
                f"{{addc|subc}}{{.cc|}}.{kind} d, c, e",
                f"madc.{{lo|hi}}{{.cc|}}.{kind} d, d, c, e",
            )
        ),
        # An instruction without `.cc`, or one that its guard skips, leaves the flag as it was.
        ("{add|sub}.cc.u32 t, a, b; {addc|subc}.u32 t, c, e; {addc|subc}.u32 d, t, 0", "T T T T T"),
        ("{add|sub}.cc.u32 t, a, b; @e {add|sub}.cc.u32 t, b, c; {addc|subc}.u32 d, t, 0", "T T T T pred"),
    ],
    "literal": [
        ("{add.rn|mul.rn}.f32 d, a, {0.1|-1e39|0d3FB999999999999A|0f3DCCCCCD}", "T T"),
        ("{add.rn|mul.rn}.f64 d, a, {0.1|1.0 / 3.0|0d3FB999999999999A|0f3DCCCCCD}", "T T"),
        ("mov.f64 d, {0f3F800000|0fBF800000|-0.0}", "T T"),
        ("mov.f32 d, {0d3FF0000010000001|0f7F800001|1e-45}", "T T"),
        (
            "{add.s64|xor.b32|mul.hi.s32|min.u16|div.s16} d, a, {~0 >> 1|-1 < 1U|(.s64)~0 >> 1|0x100018005}",
            "T T",
        ),
        ("shl.b32 d, a, {-1|0x100000001}", "T T"),
        ("and.pred d, a, {2|-1|0|0x100000000}", "pred pred"),
    ],
    "bits": [
        (f"{{and|or|xor}}.{BITS}", "T T T"),
        (f"{{not|cnot}}.{BITS}", "T T"),
        ("{and|or|xor}.pred", "pred pred pred"),
        ("{not|mov}.pred", "pred pred"),
        (f"{{shl|shr}}.{BITS}", "T T shift"),
        (f"shr.{INTEGER}", "T T shift"),
        ("shf.{l|r}.{clamp|wrap}.b32", "T T T shift"),
        ("{popc|clz}.b{32|64}", "b32 T"),
        ("bfind{.shiftamt|}.{s|u}{32|64}", "b32 T"),
        ("brev.b{32|64}", "T T"),
        ("bfe.{s|u}{32|64}", "T T shift shift"),
        ("bfi.b{32|64}", "T T T shift shift"),
        ("szext.{clamp|wrap}.{s|u}32", "T T shift"),
        ("bmsk.{clamp|wrap}.b32", "T shift shift"),
        ("sub.s32 t, c, 16; fns.b32 d, a, b, t", "b32 b32 lane lane"),
        ("lop3.b32 d, a, b, c, {0x1a|0x96|0xe8|0xff}", "T T T T"),
        ("prmt.b32{.f4e|.b4e|.rc8|.ecl|.ecr|.rc16|}", "T T T T"),
        ("mov.b64 d, {a, b}", "b64 b32 b32"),
        ("mov.b64 {h, _, g, _}, a; mov.b32 d, {g, h}", "b32 b64"),
    ],
    "comparison": [
        (f"setp.{{eq|ne|lt|le|gt|ge}}.{INTEGER}", "pred T T"),
        ("setp.{lo|ls|hi|hs}.u32", "pred T T"),
        (f"setp.{FLOAT_TESTS}{{.f32|.ftz.f32|.f64|.f16|.bf16}}", "pred T T"),
        ("setp.lt.ftz.f16", "pred T T"),
        ("setp.lt.{and|or|xor}.s32 {d|p#d}, a, b, {!|}c", "pred T T pred"),
        ("setp.gtu.{f|bf}16x2 {d#p|p#d}, a, b", "pred T T"),
        ("set.{le|neu}.{u32|s32|f32|f16|bf16}.{f32|f64}", "D T T"),
        ("set.le.{u32|f16|bf16}.f16", "D T T"),
        ("set.gt.or.{u32|f32}.s64", "D T T pred"),
        ("set.lt.{u32|f16x2}.f16x2", "D T T"),
        ("set.ge.{u32|bf16x2}.bf16x2", "D T T"),
        ("set.eq.{u16|s32}.{f16|bf16}", "D T T"),
        ("selp.{b16|s32|f32|f64}", "T T T pred"),
        ("slct{.ftz|}.b32.f32", "D D D T"),
        ("slct.f64.s32", "D D D T"),
        ("testp.{finite|infinite|number|notanumber|normal|subnormal}.f{32|64}", "pred T"),
    ],
    "float": [
        (f"{{add|sub|mul}}.{ROUND}{{.f32|.ftz.f32|.sat.f32|.f64}}", "T T T"),
        ("{add|mul}{.f32|.ftz.sat.f32|.f64}", "T T T"),
        (f"fma.{ROUND}{{.f32|.ftz.f32|.sat.f32|.f64}}", "T T T T"),
        ("mad.rn.f{32|64}", "T T T T"),
        (f"div.{ROUND}{{.f32|.ftz.f32|.f64}}", "T T T"),
        (f"{{sqrt|rcp}}.{ROUND}{{.f32|.ftz.f32|.f64}}", "T T"),
        ("{abs|neg}{.f32|.ftz.f32|.f64}", "T T"),
        ("{min|max}{.ftz|}{.NaN|}{.xorsign.abs|}.f32", "T T T"),
        ("{min|max}.f64", "T T T"),
        ("copysign.f{32|64}", "T T T"),
    ],
    "half": [
        (f"{{add|sub|mul}}.rn.{HALVES}", "T T T"),
        ("{add|mul}{.ftz|.sat}.f16{x2|}", "T T T"),
        (f"fma.rn{{.relu|}}.{HALVES}", "T T T T"),
        ("fma.rn{.ftz|.sat}.f16", "T T T T"),
        (f"{{abs|neg}}.{HALVES}", "T T"),
        ("{abs|neg}.ftz.f16", "T T"),
        (f"{{min|max}}{{.NaN|.xorsign.abs|}}.{HALVES}", "T T T"),
    ],
    "approximate": [
        ("{sqrt|rcp|rsqrt|sin|cos|lg2|ex2}.approx{.ftz|}.f32", "T T"),
        ("div.{approx|full}{.ftz|}.f32", "T T T"),
        ("{rcp.approx.ftz|rsqrt.approx.ftz|rsqrt.approx}.f64", "T T"),
        (f"tanh.approx.{HALVES}", "T T"),
        ("tanh.approx.f32", "T T"),
        ("ex2.approx.{f16|f16x2|ftz.bf16|ftz.bf16x2}", "T T"),
    ],
    "conversion": [
        (f"cvt.{ANY_INTEGER}.{ANY_INTEGER}", "D T"),
        ("cvt.sat.{s8|u8|s16|u16|u32|u64}.s32", "D T"),
        ("cvt.sat.{s8|u16|s32|u32}.{s|u}64", "D T"),
        ("cvt.sat.s64.u64", "D T"),
        ("cvt.{s8|u16}.s32", "b32 T"),
        (f"cvt.{ROUND}.{{f16|f32|f64}}.{INTEGER}", "D T"),
        (f"cvt.{ROUND}.bf16.{{s32|u64}}", "D T"),
        ("cvt.rn{.sat|}.f32.{s|u}8", "D T"),
        (f"cvt.{ROUND}i.{ANY_INTEGER}.{{f16|f32|f64}}", "D T"),
        ("cvt.{rm|rp}i.ftz.s32.f32", "D T"),
        ("cvt.rzi.{s32|u64}.bf16", "D T"),
        (f"cvt.{ROUND}i.{{f16.f16|bf16.bf16|f32.f32|ftz.f32.f32|sat.f32.f32|f64.f64}}", "D T"),
        (
            f"cvt.{ROUND}.{{f16.f32|f16.f64|f32.f64|ftz.f32.f64|sat.f32.f64|ftz.f16.f32|bf16.f32|bf16.f64}}",
            "D T",
        ),
        ("cvt.{f32.f16|f64.f16|f32.bf16|ftz.f32.bf16|f64.bf16|f64.f32|ftz.f64.f32|sat.f64.f32}", "D T"),
        ("cvt.{f32.f32|ftz.f32.f32|sat.f32.f32|sat.f64.f64|rn.bf16.f16|rn.f16.bf16}", "D T"),
        ("cvt.{rn|rz}{.relu|.satfinite}.{f16|bf16}.f32", "D T"),
        ("cvt.{rn|rz}{.relu|}.{f16|bf16}x2.f32", "D T T"),
        ("cvt.{rna|rna.satfinite|rn|rz|rn.relu}.tf32.f32", "b32 T"),
        ("cvt.rn.satfinite{.relu|}.{e4m3|e5m2}x2.f32", "b16 T T"),
        ("cvt.rn.satfinite.{e4m3|e5m2}x2.f16x2", "b16 T"),
        ("cvt.rn{.relu|}.f16x2.{e4m3|e5m2}x2", "T b16"),
        ("cvt.pack.sat.{s|u}16.s32", "b32 T T"),
        ("cvt.pack.sat.{s|u}{2|4|8}.s32.b32", "b32 s32 s32 b32"),
    ],
    "atomic": [
        *(
            (f"st.b{bits} [{at}], a; atom.{{{operations}}} d, [{at}], b; ld.b{bits} d, [{at}]", "X X X")
            for at in ("global_slot", "shared_slot")
            for bits, operations in [
                (16, "add.noftz.f16|add.noftz.bf16"),
                (
                    32,
                    "add.s32|inc.u32|dec.u32|min.s32|min.u32|max.s32|max.u32|and.b32|or.b32|xor.b32|exch.b32",
                ),
                (32, "add.f32|add.noftz.f16x2|add.noftz.bf16x2"),
                (64, "add.u64|min.s64|max.u64|xor.b64|exch.b64|add.f64"),
            ]
        ),
        (
            "st.b32 [global_slot], a; atom.cas.b32 t, [global_slot], b, c; ld.b32 d, [global_slot]",
            "T few few T",
        ),
        ("st.b32 [global_slot], a; red.add.u32 [global_slot], b; atom.exch.b32 d, [global_slot], 0", "T T T"),
    ],
    "warp": [
        ("shfl.sync.{up|down|bfly|idx}.b32 d, a, b, {0|31|5|0x1807|0x101f|0x1800}, -1", "T T shift"),
        ("shfl.sync.{up|down|bfly|idx}.b32 t#d, a, b, {0x1000|0x181f}, -1", "pred T lane"),
        ("vote.sync.{all|any|uni}.pred d, {!|}a, -1", "pred pred"),
        (f"{HALF_WARP} vote.sync.ballot.b32 d, {{!|}}a, t", "b32 pred"),
        (f"{HALF_WARP} match.{{any|all}}.sync.b32 d, a, t", "b32 few"),
        ("match.{any|all}.sync.b64 d, a, -1", "b32 T"),
        ("shr.u32 t, a, 31; match.all.sync.b32 t#d, t, -1", "pred few"),
        (
            f"{HALF_WARP} redux.sync.{{add.s32|min.s32|min.u32|max.s32|max.u32|or.b32|xor.b32}} d, a, t",
            "b32 b32",
        ),
        ("elect.sync t#p, -1; selp.b32 d, a, t, p", "b32 b32"),
        (f"{MATRIX_ROWS} ldmatrix.sync.aligned.m8n8.x1{{.trans|}}.b16 {{d}}, [w]", "b32 b64"),
        (f"{MATRIX_ROWS} ldmatrix.sync.aligned.m8n8.x2{{.trans|}}.b16 {{t, d}}, [w]", "b32 b64"),
        (
            f"{MATRIX_ROWS} stmatrix.sync.aligned.m8n8.x2{{.trans|}}.b16 [w], {{b, c}}; "
            "bar.sync 0; ld.b64 d, [shared_slot]",
            "b64 b64 b32 b32",
        ),
        ("bar.red.popc.u32 d, 0, {!|}a", "b32 pred"),
        ("barrier.red.{and|or}.pred d, 0, a", "pred pred"),
        ("mov.u32 d, %{laneid|lanemask_eq|lanemask_lt|lanemask_le|lanemask_gt|lanemask_ge}", "b32 b32"),
    ],
}


def family(name: str) -> list[Case]:
    found = [case for pattern, kinds in FAMILIES[name] for case in cases(pattern, kinds)]
    return [_replace_placeholders(case) for case in found]


def _replace_placeholders(case: Case) -> Case:
    """Replace `#` with the `|` between two results, and the kind X with the type of the atomic operation."""
    if case.result == "X":
        kind = re.findall(r"\.(\w+) d,", case.text)[0]
        return Case(case.text, kind, (kind, kind))
    return case._replace(text=case.text.replace("#", "|"))
