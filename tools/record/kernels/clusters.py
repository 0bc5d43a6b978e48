"""The cases of clusters, and of the shared memory that their blocks share."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tools.record.kernels.case import KernelCase, noise, store_registers, wait_for_phase

_SYNC = " barrier.cluster.arrive; barrier.cluster.wait; "
# Each thread gets a word of its block's tile, at `r10`. The next block has the rank `r11`, and its copy of
# that word is at `r12`. Its mbarrier is at `r13`.
_START = f"""mad.lo.u32 r10, t, 4, s; st.shared.b32 [r10], thread; mov.u32 r11, %cluster_ctarank;
    mov.u32 r12, %cluster_nctarank; add.u32 r11, r11, 1; rem.u32 r11, r11, r12;
    mapa.shared::cluster.u32 r12, r10, r11; mapa.shared::cluster.u32 r13, bar, r11;
    @first mbarrier.init.shared.b64 [bar], 1; fence.mbarrier_init.release.cluster; fence.proxy.async;
    mov.b32 r0, 0; mov.b32 r1, 0; {_SYNC}"""
_GENERIC = "cvt.u64.u32 d0, r10; cvta.shared.u64 d0, d0; mapa.u64 d1, d0, r11;"
_RECEIVE = f"""@first mbarrier.arrive.expect_tx.shared.b64 _, [bar], 128; {wait_for_phase(scope="cluster")}
    selp.b32 r1, 1, 0, p;"""
_SIGNAL = "mbarrier::complete_tx::bytes"
_EXCHANGES = {
    "load": "ld.shared::cluster.b32 r0, [r12];",
    "load its own": "ld.shared::cluster.b32 r0, [r10]; getctarank.shared::cluster.u32 r1, r10;",
    "generic load": f"{_GENERIC} ld.b32 r0, [d1]; getctarank.u64 r1, d1;",
    "store": "st.shared::cluster.b32 [r12], block; getctarank.shared::cluster.u32 r1, r12;",
    "atom": "atom.relaxed.cluster.shared::cluster.add.u32 r0, [r12], 1000;",
    "generic red": f"{_GENERIC} red.xor.b32 [d1], 256;",
    "isspacep": f"""{_GENERIC} isspacep.shared p, d1; selp.b32 r0, 1, 0, p;
        isspacep.shared::cluster p, d1; selp.b32 r1, 1, 0, p;
        isspacep.shared::cluster p, d0; @p add.u32 r1, r1, 2;
        isspacep.shared::cluster p, in; @p add.u32 r1, r1, 4; isspacep.global p, d1; @p add.u32 r1, r1, 8;""",
    "cvta": f"""{_GENERIC} cvta.to.shared::cluster.u64 d2, d1; ld.shared::cluster.b32 r0, [d2];
        cvt.u64.u32 d2, r12; cvta.shared::cluster.u64 d2, d2; ld.b32 r1, [d2];""",
    "mapa to itself": """mov.u32 r2, %cluster_ctarank; mapa.shared::cluster.u32 r2, r12, r2;
        sub.u32 r0, r2, r10; ld.shared.b32 r1, [r2];""",
    "remote arrive": f"""st.shared::cluster.b32 [r12], block; bar.sync 0;
        @first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [r13]; {wait_for_phase(scope="cluster")}
        ld.shared.b32 r0, [r10]; selp.b32 r1, 1, 0, p;""",
    "st.async": f"st.async.weak.shared::cluster.{_SIGNAL}.b32 [r12], block, [r13]; {_RECEIVE}",
    "st.async.v4": f"""setp.lt.u32 q, t, 8; mad.lo.u32 r2, t, 12, r12;
        @q st.async.shared::cluster.{_SIGNAL}.v4.b32 [r2], {{t, block, thread, t}}, [r13]; {_RECEIVE}""",
    **{
        f"red.async.{operation}": f"""red.async.relaxed.cluster.shared::cluster.{_SIGNAL}.{operation}
            [r12], 70, [r13]; {_RECEIVE}"""
        for operation in ("add.u32", "inc.u32", "min.s32", "xor.b32")
    },
    "bulk copy": f"""add.u32 r2, r10, 128; st.shared.b32 [r2], block; fence.proxy.async; bar.sync 0;
        @first cp.async.bulk.shared::cluster.shared::cta.{_SIGNAL} [r12], [r2], 128, [r13]; {_RECEIVE}""",
    "bulk reduction": f"""add.u32 r2, r10, 128; st.shared.b32 [r2], block; fence.proxy.async; bar.sync 0;
        @first cp.reduce.async.bulk.shared::cluster.shared::cta.{_SIGNAL}.add.u32 [r12], [r2], 128, [r13];
        {_RECEIVE}""",
    "multicast": f"""setp.eq.and.u32 q, r11, 1, first; mad.wide.u32 d0, block, 16, in;
        {{ .reg .b16 mask; mov.b16 mask, 5;
        @q cp.async.bulk.shared::cluster.global.{_SIGNAL}.multicast::cluster [s], [d0], 128, [bar], mask; }}
        and.b32 r2, r11, 1; setp.eq.u32 q, r2, 0; @q bra skip; {_RECEIVE} skip:""",
}
_REGISTERS = [
    *(
        f"%{name}.{axis}"
        for name in ("clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid")
        for axis in "xyz"
    ),
    "%cluster_ctarank",
    "%cluster_nctarank",
]


def cases() -> Iterator[KernelCase]:
    names = [f"r{index}" for index in range(len(_REGISTERS) + 1)]
    body = " ".join(f"mov.u32 r{index + 1}, {register};" for index, register in enumerate(_REGISTERS))
    body += f" mov.pred p, %is_explicit_cluster; selp.b32 r0, 1, 0, p; {_SYNC} {store_registers(names)}"
    for cluster in (None, (1, 1, 1), (2, 1, 1), (1, 3, 2), (2, 2, 2)):
        outputs = np.zeros((96, len(names)), "u4")
        yield KernelCase(f"registers of {cluster}", body, np.zeros(1), outputs, 1, (4, 6, 4), cluster)

    end = f"{_SYNC} ld.shared.b32 r2, [r10]; {store_registers(['r0', 'r1', 'r2'])}"
    for name, exchange in _EXCHANGES.items():
        outputs = np.zeros((8 * 32, 3), "u4")
        yield KernelCase(name, f"{_START} {exchange} {end}", noise("words", 256), outputs, 32, (4, 2), (2, 2))
