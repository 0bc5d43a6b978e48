"""The rewritten PTX decides as the CPU driver's own checks do, and NVIDIA's assembler takes it."""

import re
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rawcuda
from rawcuda.cpu import CpuDriver
from rawcuda.debug.mode.rewrite.module import KernelLimits, RewrittenModule
from rawcuda.debug.mode.rewrite.sites import FromParameter
from rawcuda.ptx.parser import describe
from rawcuda.ptx.source import Source
from tests.debug.support import WithoutOwnChecks
from tests.support import HEADER, KERNELS, ROOT, needs_program, once, refused

KERNEL = """.entry k(.param .u64 pa, .param .u64 pb, .param .u64 pn) {{
    .reg .b64 a, b, n, q<3>; .reg .b32 v, t; .reg .pred p;
    ld.param.u64 a, [pa]; ld.param.u64 b, [pb]; ld.param.u64 n, [pn];
    cvta.to.global.u64 a, a; cvta.to.global.u64 b, b;
    {}
    ret;
}}"""


def rewritten(text):
    source = Source(text, "test.ptx")
    description = describe(source)
    return RewrittenModule(
        source, description, 1, dict.fromkeys(description.kernels.by_symbol, KernelLimits(1024, 64))
    )


@pytest.mark.parametrize(
    ("code", "origin"),
    [
        ("add.s64 q0, a, n;", "pa"),
        ("add.s64 q0, n, b;", "pb"),
        ("mad.lo.s64 q0, n, 4, b;", "pb"),
        ("add.s64 q1, a, 15; and.b64 q0, q1, -16;", "pa"),
        ("mov.u64 q0, 0; @p mov.u64 q0, b;", "pb"),
        ("mov.u64 q0, a; again: add.s64 q0, q0, 4; @p bra again;", "pa"),
        ("add.s64 q1, a, n; sub.s64 q2, q1, a; add.s64 q0, b, q2;", "pb"),
        ("ld.global.u64 q1, [b]; add.s64 q0, a, q1;", "pa"),
        ("{ .reg .b64 q0; mov.u64 q0, a; } mov.u64 q0, b;", "pb"),
        ("selp.b64 q0, a, b, p;", None),
        ("ld.global.u64 q1, [b]; add.s64 q0, q1, n;", None),
        ("sub.s64 q1, b, a; add.s64 q0, a, q1;", None),
        ("sub.s64 q1, b, a; shr.s64 q2, q1, 2; mad.lo.s64 q0, q2, 4, a;", None),
        ("xor.b64 q1, a, b; xor.b64 q0, q1, a;", None),
    ],
)
def test_where_a_pointer_came_from(code, origin):
    bounds = rewritten(HEADER + KERNEL.format(f"{code} st.global.u32 [q0], 1;")).sites[-1].bounds
    assert (bounds.word.parameter.name if isinstance(bounds, FromParameter) else None) == origin


def test_an_address_in_part_of_a_vector_register_is_checked_after_it_is_loaded():
    module = rewritten(
        HEADER + KERNEL.format(".reg .v2 .u64 w; ld.global.v2.u64 w, [a]; st.global.u32 [w.y], 1;")
    )
    assert module.image().count(b"_checked:") == 2


BARRIERS = {
    "bar.sync 0;": "barrier.sync 0;",
    "@p bar.cta.arrive 1, 64;": "@p barrier.cta.arrive 1, 64;",
    "bar.red.popc.u32 v, 0, p;": "barrier.red.popc.u32 v, 0, p;",
    "barrier.sync.aligned 2;": "barrier.sync 2;",
    "bar.warp.sync -1;": "bar.warp.sync -1;",
}


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_warp_that_diverges_in_a_check_need_not_reach_a_barrier_together(barrier):
    module = rewritten(HEADER + KERNEL.format(f"ld.global.u32 v, [a];\n{barrier}\nst.global.u32 [b], v;"))
    assert BARRIERS[barrier] in module.image().decode().split("\n")


pointers, offsets = st.sampled_from(["q0", "q1", "q2"]), st.sampled_from([-8, -4, 0, 2, 4, 8, 12, 28, 32, 40])
guards = st.sampled_from(["", "", "@p ", "@!p "])
instructions = st.one_of(
    st.builds("{}add.s64 {}, {}, {};".format, guards, pointers, pointers, offsets),
    st.builds("mad.wide.u32 {}, t, 4, {};".format, pointers, st.sampled_from(["a", "b"])),
    st.builds("and.b32 t, v, 3; mad.wide.u32 {0}, t, 4, {0};".format, pointers),
    st.builds("setp.lt.u32 p, {}, 2;".format, st.sampled_from("tv")),
    st.builds("ld.global.u32 v, [{}+{}];".format, pointers, offsets),
    st.builds("{}st.global.u32 [{}+{}], 9;".format, guards, pointers, offsets),
    st.builds("{}red.global.add.u32 [{}+{}], v;".format, guards, pointers, offsets),
    st.builds("{{ .reg .b32 u; add.u32 u, v, 1; mov.u32 {}, u; }}".format, st.sampled_from("tv")),
)


@pytest.fixture(scope="module")
def both_ways():
    drivers = [CpuDriver(), WithoutOwnChecks(CpuDriver())]
    contexts = [rawcuda.Context(driver=rawcuda.debug.Debugger(driver)) for driver in drivers]
    yield contexts
    for context in contexts:
        context.close()


@settings(max_examples=30)
@given(st.lists(instructions, min_size=4, max_size=16))
def test_random_code_skips_the_same_accesses(both_ways, code):
    start = "mov.u32 t, %tid.x; mov.u32 v, 1; setp.eq.u32 p, t, 0;"
    start += "mov.u64 q0, a; mov.u64 q1, b; add.s64 q2, a, 16;"
    outcomes = []
    for ctx in both_ways:
        a, b = (ctx.upload(np.arange(8, dtype=np.int32)) for _ in range(2))
        with ctx.load((HEADER + KERNEL.format("\n".join([start, *code]))).encode()) as module:
            try:
                once(module.kernels["k"], a, b, 0)
                skipped = None
            except rawcuda.KernelError as error:
                skipped = re.search(r"(the access was|\d+ accesses were) skipped", str(error))[0]
        outcomes.append((skipped, a.download().tolist(), b.download().tolist()))
    assert outcomes[0] == outcomes[1]


RARE_FORMS = """.version 8.4
.target sm_90
.address_size 64
.const .b8 full[65536];
.extern .shared .align 128 .b8 dynamic[];
.entry k(.param .align 8 .b8 pair[16]) {
    .reg .b64 a, b; .reg .b32 s, r<4>; .reg .b8 c; .reg .b16 h; .reg .f16x2 g; .reg .b128 w; .reg .pred p;
    .reg .v2 .u32 vector;
    ld.param.v2.u64 {a, b}, [pair];
    mov.u32 s, dynamic; setp.eq.u64 p, a, b;
    ld.global.u8 c, [a]; ld.u16 h, [b+2]; atom.global.add.noftz.f16x2 g, [a], g; ld.global.b128 w, [a];
    ld.global.v2.u32 vector, [a]; ld.const.u32 r0, [full+4]; ld.global.u64 a, [a];
    ld.shared::cluster.u32 r1, [s];
    cp.async.cg.shared.global [s], [b], 16, p;
    cp.async.ca.shared::cta.global.L2::cache_hint [s], [b], 8, r0, a;
    ldmatrix.sync.aligned.m8n8.x2.shared.b16 {r0, r1}, [s]; @p stmatrix.sync.aligned.m8n8.x1.b16 [a], {r0};
    wmma.load.a.sync.aligned.row.m8n8k32.shared.s4 {r2}, [s], 64;
    wmma.store.d.sync.aligned.col.m8n8k32.s32 [b], {r2, r3};
    cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
        [s], [b], 64, [s+64], h;
    cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [b], [dynamic], r1;
    bar.sync 0; @p bar.cta.arrive 1, 64; bar.red.popc.u32 r0, 0, p; bar.warp.sync -1;
    barrier.cluster.arrive.release.aligned; barrier.cluster.wait.aligned;
    cp.async.bulk.prefetch.L2.global [b], 64;
    st.global.u8 [b], c; st.global.b128 [b], w; st.global.v2.u32 [b], vector;
    ret;
}"""
SAMPLES = {path.stem: path for path in sorted([*KERNELS.glob("*.ptx"), *ROOT.glob("tests/cpu/**/*.ptx")])}


@needs_program("ptxas")
@pytest.mark.parametrize("name", ["rare forms", *SAMPLES])
def test_nvidias_assembler_takes_what_is_rewritten(name, tmp_path):
    module = rewritten(SAMPLES[name].read_bytes() if name in SAMPLES else RARE_FORMS)
    (tmp_path / "checked.ptx").write_bytes(image := module.image())
    lines = image.decode().split("\n")
    assert all(site.instruction.opcode in lines[site.instruction.line - 1] for site in module.sites)
    architecture = "sm_90a" if "sm_90a" in module.description.target else "sm_90"
    is_part = any(not f.has_body for f in module.description.functions.by_symbol.values()) or "linked" in name
    command = ["ptxas", "-O0", *["--compile-only"] * is_part, f"-arch={architecture}", "checked.ptx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_element_by_name_is_not_rewritten():
    with refused(rawcuda.ImageError, "names an array's element, which cannot be checked"):
        rewritten(f"{HEADER}.global .u32 a[2]; .entry k() {{ .reg .u32 s; ld.global.u32 s, a[0]; ret; }}")
